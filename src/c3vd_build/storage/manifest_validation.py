"""Validation of a manifest's references and sizes. A manifest is untrusted, and its counts size allocations."""

from collections.abc import Iterable

import msgspec

from c3vd_build.catalog.modalities import COLOR
from c3vd_build.config.options import DatasetSettings, Settings
from c3vd_build.config.splits import MAX_FRAME_INDEX
from c3vd_build.errors import BadSettings
from c3vd_build.storage.manifest import CameraSetup, Manifest, VideoEntry
from c3vd_build.utils.text import count_range_members, parse_ranges

_MAX_VIDEO_FRAMES = 1_000_000  # the longest published video has 14,200
_MAX_DATASET_FRAMES = 20_000_000
_MAX_IMAGE_SIDE_PX = 4096
_MAX_BYTES = 2**50


def validate_manifest(manifest: Manifest) -> None:
    """Raise ValueError, naming the key, if `manifest` is inconsistent or too large."""
    _validate_settings(manifest)
    for name, camera_setup in manifest.cameras.items():
        _validate_camera(f"cameras.{name}", camera_setup, manifest.settings)

    if not manifest.videos:
        raise ValueError("videos is empty, expected at least one video")
    frame_count = 0
    for name, video in manifest.videos.items():
        _validate_references(f"videos.{name}", video, manifest)
        frame_count += _validate_counts(f"videos.{name}", video)
    _check_bounds("the number of frames in all videos", frame_count, 1, _MAX_DATASET_FRAMES)
    for name, video in manifest.videos.items():  # expands frame ranges, so it follows the size checks
        _validate_stored_frames(f"videos.{name}", video, manifest.settings)

    for name, summary in manifest.splits.items():
        _check_member("a key of splits", name, manifest.split_patterns)
        _check_bounds(f"splits.{name}.videos", summary.videos, 1, len(manifest.videos))
        _check_bounds(f"splits.{name}.rows", summary.rows, 1, _MAX_DATASET_FRAMES)
        _check_bounds(f"splits.{name}.bytes", summary.bytes, 0, _MAX_BYTES)
    for file in manifest.files:
        _check_bounds(f"the size of {file.path}", file.bytes, 0, _MAX_BYTES)


def _validate_settings(manifest: Manifest) -> None:
    """Check the stored settings against the ranges of the options that set them."""
    settings = manifest.settings
    try:
        msgspec.convert(settings.to_options(), Settings).to_dataset_settings()
        msgspec.convert({"step": manifest.chosen_step}, Settings)
    except (msgspec.ValidationError, BadSettings) as error:
        raise ValueError(f"invalid settings: {error}") from error
    if (settings.view == "pinhole") != (settings.size is not None):
        raise ValueError(f"settings.size is {settings.size}, but settings.view is {settings.view}")


def _validate_camera(key: str, camera_setup: CameraSetup, settings: DatasetSettings) -> None:
    fisheye, view = camera_setup.fisheye, camera_setup.view
    _check_image_size(f"{key}.fisheye", (fisheye.width, fisheye.height))
    if not (fisheye.focal_px > 0 and fisheye.c - fisheye.d * fisheye.e > 0):
        raise ValueError(f"{key}.fisheye is not a valid calibration, expected a0 * c > 0 and c - d * e > 0")
    view_size = (view.width, view.height) if view else None
    if view_size != settings.size:
        raise ValueError(f"{key}.view has size {view_size}, but settings.size is {settings.size}")
    if view and not (0 < view.fov_degrees < 180 and view.aspect > 0):
        raise ValueError(f"{key}.view is not a valid camera, expected 0 < fov_degrees < 180 and aspect > 0")


def _validate_references(key: str, video: VideoEntry, manifest: Manifest) -> None:
    _check_member(f"{key}.camera", video.camera, manifest.cameras)
    if not video.shards:
        raise ValueError(f"{key}.shards is empty, expected at least one shard")
    for part in video.parts:
        _check_bounds(f"{key}.parts.first", part.first, 0, part.last)
    part_splits = {part.split for part in video.parts}
    if video.split is not None:
        _check_member(f"{key}.split", video.split, part_splits)
    for shard in video.shards:
        _check_member(f"the split of {shard.path}", shard.split, part_splits.intersection(manifest.splits))
    if missing_keys := {COLOR.name, "pose"}.difference(video.found):
        raise ValueError(f"{key}.found lacks {min(missing_keys)!r}")
    for size in video.resized_from:
        _check_image_size(f"{key}.resized_from", size)


def _validate_counts(key: str, video: VideoEntry) -> int:
    """Return the length of the longest frame list that opening `video` may expand."""
    for shard in video.all_shards:
        _check_bounds(f"the row count of {shard.path}", shard.rows, 1, _MAX_VIDEO_FRAMES)
        listed_count = _count_frames(f"the frame list of {shard.path}", shard.frames)
        if video.frames and listed_count != shard.rows:  # format 1 lists no frames
            raise ValueError(f"{shard.path} has {shard.rows:,} rows, but lists {listed_count:,} frames")
    row_count = sum(shard.rows for shard in video.shards)
    if video.rows != row_count:
        raise ValueError(f"{key}.rows is {video.rows:,}, but its shards have {row_count:,} rows")
    neighbor_count = sum(shard.rows for shard in video.neighbour_shards)
    _check_bounds(f"{key}.rows", row_count + neighbor_count, 1, _MAX_VIDEO_FRAMES)

    _check_bounds(f"{key}.first_pose_frame", video.first_pose_frame or 0, 0, MAX_FRAME_INDEX)

    counts = [row_count + neighbor_count]
    for modality, frame_list in video.frames.items():
        counts.append(_count_frames(f"{key}.frames.{modality}", frame_list))
    if video.frames and not video.frames.get(COLOR.name):
        raise ValueError(f"{key}.frames.{COLOR.name} is empty, expected at least one frame")
    for modality, frame_set in video.unreadable.items():
        counts.append(_count_frames(f"{key}.unreadable.{modality}", frame_set.numbers))
        _check_bounds(f"{key}.unreadable.{modality}.count", frame_set.count, 0, _MAX_VIDEO_FRAMES)
    for modality, frame_set in video.missing.items():
        _count_frames(f"{key}.missing.{modality}", frame_set.numbers)
        _check_bounds(f"{key}.missing.{modality}.count", frame_set.count, 0, _MAX_VIDEO_FRAMES)
    for modality, count in video.found.items():
        _check_bounds(f"{key}.found.{modality}", count, 0, _MAX_VIDEO_FRAMES)
    return max(counts)


def _validate_stored_frames(key: str, video: VideoEntry, settings: DatasetSettings) -> None:
    row_frames = {frame for shard in video.shards for frame in parse_ranges(shard.frames)}
    neighbor_frames = {frame for shard in video.neighbour_shards for frame in parse_ranges(shard.frames)}
    offsets = (-settings.stride, settings.stride) if settings.layout == "triplets" else ()
    for frame_list in dict.fromkeys(video.frames.values()):
        for frame in set(parse_ranges(frame_list)).difference(row_frames, neighbor_frames):
            if not any(frame + offset in row_frames for offset in offsets):
                raise ValueError(f"{key}.frames lists frame {frame}, which no shard contains")


def _count_frames(key: str, frame_list: str) -> int:
    try:
        count = count_range_members(frame_list)
    except ValueError as error:
        raise ValueError(f"{key}: {error}") from error
    _check_bounds(f"the length of {key}", count, 0, _MAX_VIDEO_FRAMES)
    return count


def _check_image_size(key: str, size: tuple[int, int]) -> None:
    for side_px in size:
        _check_bounds(f"an image side in {key}", side_px, 1, _MAX_IMAGE_SIDE_PX)


def _check_bounds(key: str, value: int, minimum: int, maximum: int) -> None:
    if not minimum <= value <= maximum:
        raise ValueError(f"{key} is {value:,}, expected {minimum:,} to {maximum:,}")


def _check_member(key: str, value: str, allowed_values: Iterable[str]) -> None:
    if value not in allowed_values:
        raise ValueError(f"{key} is {value!r}, expected one of {sorted(allowed_values)[:20]}")
