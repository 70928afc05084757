"""Differences between two datasets, or between a dataset and the published videos.

A build compares its plan with the output directory, and a push compares that directory with the repo.
The `describe_*` functions return one line per difference, for display only.
"""

import math
from collections.abc import Collection, Mapping

from c3vd_build.catalog import videos
from c3vd_build.catalog.modalities import COLOR, MODALITIES
from c3vd_build.catalog.videos import VideoName
from c3vd_build.config.options import DatasetSettings
from c3vd_build.config.splits import SplitPatterns, SplitRange, assign_splits
from c3vd_build.core.triplet_sampler import compute_sampled_spacing
from c3vd_build.storage.manifest import Manifest, VideoEntry
from c3vd_build.storage.migrations import describe_format_1_losses
from c3vd_build.utils.text import format_list, format_ranges


def describe_data_losses(
    before: VideoEntry, after: VideoEntry, frames_after: Mapping[str, Collection[int]]
) -> list[str]:
    """List the data that `before` has and `after` lacks. `frames_after` maps each modality to `after`'s frames."""
    losses = []
    for modality in MODALITIES:
        if lost_frames := set(before.get_stored_frames(modality)).difference(frames_after[modality]):
            losses.append(f"the {modality} of frames {format_list(format_ranges(lost_frames).split(', '), 5)}")
    losses += describe_format_1_losses(before, after)
    if before.mesh and not after.mesh:
        losses.append("the coverage mesh")
    if before.found["pose"] and not after.found["pose"]:
        losses.append("the poses")
    elif before.found["pose"] and (
        invalid_frames := _get_invalid_pose_frames(after) - _get_invalid_pose_frames(before)
    ):
        losses.append(f"valid poses at frames {format_list(sorted(invalid_frames), 5)}")
    return losses


def describe_settings_changes(before: Manifest, settings: DatasetSettings, splits: SplitPatterns) -> list[str]:
    """List changed settings and split patterns.

    A changed pattern counts even if no stored video changes split, because a later batch's videos could.
    """
    changes = describe_dataset_settings_changes(before.settings, settings)
    for name in {**before.split_patterns, **splits}:
        old_patterns = before.split_patterns.get(name, [])
        new_patterns = splits.get(name, [])
        if set(old_patterns) != set(new_patterns):
            old = format_list(old_patterns, 4) or "none"
            new = format_list(new_patterns, 4) or "none"
            changes.append(f"[splits] {name}: {old} -> {new}")
    return changes


def describe_dataset_settings_changes(before: DatasetSettings, after: DatasetSettings) -> list[str]:
    """List the options whose values differ, as "name: old -> new"."""
    old, new = before.to_options(), after.to_options()
    return [f"{key}: {old[key]} -> {new[key]}" for key in old if key in new and old[key] != new[key]]


def describe_video_changes(
    name: str, before: VideoEntry, after: VideoEntry, undetermined_settings: Collection[str] = ()
) -> list[str]:
    """List changes to a video's split, camera and first pose frame, except for `undetermined_settings`."""
    changes = describe_split_change(name, before.parts, after.parts)
    overrides = {*before.overrides, *after.overrides}
    if "camera" not in undetermined_settings and before.camera != after.camera:
        setting = "intrinsics" if "intrinsics" in overrides else "camera"
        changes.append(f"{setting} of {name}: {before.camera} -> {after.camera}")
    if "first_frame" in overrides and "first_frame" not in undetermined_settings:
        old, new = before.first_pose_frame, after.first_pose_frame
        if old is not None and new is not None and old != new:
            changes.append(f"first_frame of {name}: {old} -> {new}")
    return changes


def describe_split_change(name: str, before: list[SplitRange], after: list[SplitRange]) -> list[str]:
    return [] if before == after else [f"split of {name}: {format_list(before)} -> {format_list(after) or 'none'}"]


def list_expected_videos(manifest: Manifest, splits: SplitPatterns) -> list[VideoName]:
    """Return the published videos that match `splits`, for each release and category present in the dataset."""
    stored_videos = [video for video in map(videos.parse_video_name, manifest.videos) if video.published_frame_count]
    stored_groups = {(video.release, video.category) for video in stored_videos}
    return [
        video
        for video in videos.list_published_videos()
        if (video.release, video.category) in stored_groups and _has_split(video, splits)
    ]


def list_missing_videos(manifest: Manifest) -> list[str]:
    """Return the names of the expected videos that are neither stored nor excluded."""
    expected = (video.name for video in list_expected_videos(manifest, manifest.split_patterns))
    return [name for name in expected if name not in manifest.videos and name not in manifest.excluded]


def find_short_videos(manifest: Manifest) -> dict[str, tuple[int, int]]:
    """Return (usable, published) color frame counts of the videos that have fewer frames than sampling needs."""
    spacing = compute_sampled_spacing(manifest.settings.stride, manifest.settings.step)
    short_videos = {}
    for name, video in manifest.videos.items():
        published_count = videos.parse_video_name(name).published_frame_count
        usable_count = video.count_usable_frames(COLOR.name)
        if published_count and usable_count < math.ceil(published_count / spacing):
            short_videos[name] = (usable_count, published_count)
    return short_videos


def _has_split(video: VideoName, splits: SplitPatterns) -> bool:
    # Test each split separately: matching two splits is not an error for a video that is not being built.
    return any(assign_splits(video, {split: patterns}) for split, patterns in splits.items())


def _get_invalid_pose_frames(video: VideoEntry) -> set[int]:
    return {*video.jumps, *video.get_unreadable_frames("pose")}
