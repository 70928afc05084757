"""The summary of a dataset that `info` prints. It reads no file but the manifest."""

import os
from collections import Counter
from dataclasses import dataclass

from c3vd_build.catalog.modalities import COLOR
from c3vd_build.catalog.videos import EXCLUDED, parse_video_name
from c3vd_build.config.options import DatasetSettings, ScoringSettings
from c3vd_build.loaders.reader import DatasetReader
from c3vd_build.storage.diff import find_short_videos, list_expected_videos, list_missing_videos
from c3vd_build.storage.manifest import Manifest, VideoEntry

_POSE = "pose"


@dataclass(frozen=True)
class VideoInfo:
    """The stored contents of one video."""

    split: str | None  # None if the video has frames in several splits
    frame_counts_by_split: dict[str, int]
    frame_count: int  # stored color frames, including those that are only a triplet's neighbor
    row_count: int
    labels: dict[str, int]  # the number of stored frames with each label
    has_mesh: bool
    tags: list[str]
    skipped_row_count: int  # rows dropped by `skip_bad`
    low_motion_row_count: int  # rows dropped by `min_motion`
    has_estimated_counts: bool  # a manifest of format 1 lists no frames, so frame and label counts follow from the rows


@dataclass(frozen=True)
class SplitInfo:
    """The patterns and totals of one split."""

    patterns: list[str]
    video_count: int
    frame_count: int
    row_count: int
    byte_count: int


@dataclass(frozen=True)
class DatasetInfo:
    """The output of `info --json`. The field names, here and in the nested classes, are its keys."""

    settings: DatasetSettings
    evaluate: ScoringSettings
    license: str
    byte_count: int
    commit: str | None  # None for a local directory
    splits: dict[str, SplitInfo]
    videos: dict[str, VideoInfo]
    left_out: dict[str, str]  # the reason, by video name
    missing: list[str]  # as in `Verification`
    shorter: dict[str, tuple[int, int]]  # as in `Verification`


def read_dataset_info(path_or_repo_id: str | os.PathLike[str]) -> DatasetInfo:
    """Summarize a dataset in a directory or on the Hub. Whether the listed files exist is not checked."""
    reader = DatasetReader(path_or_repo_id)
    manifest = reader.manifest
    videos = {name: _summarize_video(name, entry, manifest) for name, entry in manifest.videos.items()}
    splits = {
        name: SplitInfo(
            patterns=manifest.split_patterns.get(name, []),
            video_count=totals.videos,
            frame_count=sum(video.frame_counts_by_split.get(name, 0) for video in videos.values()),
            row_count=totals.rows,
            byte_count=totals.bytes,
        )
        for name, totals in manifest.splits.items()
    }
    return DatasetInfo(
        settings=manifest.settings,
        evaluate=manifest.evaluate,
        license=manifest.license,
        byte_count=sum(file.bytes for file in manifest.files),
        commit=reader.root.name if reader.hub_cache else None,
        splits=splits,
        videos=videos,
        left_out=_get_left_out_reasons(manifest),
        missing=list_missing_videos(manifest),
        shorter=find_short_videos(manifest),
    )


def _get_left_out_reasons(manifest: Manifest) -> dict[str, str]:
    """Return the recorded reasons, and one for each expected video that was excluded before any build found it."""
    expected_names = (video.name for video in list_expected_videos(manifest, manifest.split_patterns))
    return {name: EXCLUDED for name in expected_names if name in manifest.excluded} | manifest.left_out


def _summarize_video(name: str, entry: VideoEntry, manifest: Manifest) -> VideoInfo:
    if entry.frames:
        frames = entry.get_stored_frames(COLOR.name)
        labels = {label.column: len(entry.get_stored_frames(label.name)) for label in manifest.label_modalities}
        labels[_POSE] = _count_posed_frames(entry, frames)
    else:
        frames = _estimate_format_1_frames(entry, manifest.settings)
        labels = {  # format 1 stores the labels of center frames only
            label.column: min(entry.rows, entry.count_usable_frames(label.name)) for label in manifest.label_modalities
        }
        labels[_POSE] = min(len(frames), entry.count_usable_frames(_POSE))

    frame_counts: Counter[str] = Counter()
    for frame_range in entry.parts:
        frame_counts[frame_range.split] += len(frame_range.select_frames(frames))
    return VideoInfo(
        split=entry.split,
        frame_counts_by_split=dict(frame_counts),
        frame_count=len(frames),
        row_count=entry.rows,
        labels=labels,
        has_mesh=entry.mesh is not None,
        tags=list_tags(name, entry),
        skipped_row_count=entry.rows_skipped,
        low_motion_row_count=entry.rows_too_still,
        has_estimated_counts=not entry.frames,
    )


def _count_posed_frames(entry: VideoEntry, frames: list[int]) -> int:
    if entry.trajectory is None:
        return 0
    return len(set(frames).difference(entry.get_unreadable_frames(_POSE)))


def _estimate_format_1_frames(entry: VideoEntry, settings: DatasetSettings) -> list[int]:
    """Return the frames of `entry.rows` consecutive triplets. Their count is exact unless a row was dropped."""
    first_frames = range(0, entry.rows * settings.step, settings.step)
    return sorted({frame + index * settings.stride for frame in first_frames for index in range(3)})


def list_tags(name: str, entry: VideoEntry) -> list[str]:
    """Return the tags that follow from the video's name, and those that its manifest entry records."""
    conditions = {
        "debris": entry.debris,
        "misaligned": entry.misaligned,
        "pose_discontinuity": bool(entry.jumps),
        "trusted_poses": entry.trusted_poses,
    }
    stored_tags = [tag for tag, applies in conditions.items() if applies]
    return list(dict.fromkeys([*parse_video_name(name).tags, *stored_tags]))
