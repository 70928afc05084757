"""The summary that a build or a dry run prints."""

from collections.abc import Iterator, Mapping
from pathlib import Path

from c3vd_build.catalog.modalities import MODALITIES
from c3vd_build.catalog.releases import UNKNOWN, V1, find_release_by_lens
from c3vd_build.config.options import DatasetSettings
from c3vd_build.pipeline.build import Report
from c3vd_build.pipeline.changes import format_change_notes
from c3vd_build.pipeline.plan import Plan
from c3vd_build.pipeline.video_plan import VideoPlan
from c3vd_build.storage.diff import find_short_videos, list_missing_videos
from c3vd_build.storage.manifest import RESAMPLING_VERSION, Manifest, VideoEntry
from c3vd_build.utils.text import format_byte_size, format_count, format_list, group_by_label, quote_path

_MAX_NAMED_VIDEOS = 6  # above this size, the largest camera group is only counted


def format_build_summary(report: Report, out: Path, elapsed_s: float) -> Iterator[str]:
    """Yield the summary's lines, or none if the build left no dataset."""
    plan, changes, manifest = report.plan, report.changes, report.manifest
    is_dry_run = plan.settings.dry_run
    if is_dry_run:
        videos = {name: video.entry for name, video in plan.videos.items()}
        yield f"Dry run, nothing written: {format_count(len(changes.to_build), 'video')} to build into {out}."
        yield from _format_planned_splits(plan)
    elif manifest:
        videos = manifest.videos
        built = f"Built {format_count(len(report.built), 'video')}" if report.built else "Nothing new to build"
        yield f"{built} in {_format_duration(elapsed_s)}. {out} contains, under the license {manifest.license}:"
        for name, totals in manifest.splits.items():
            yield _format_split_line(name, totals.videos, totals.rows, format_byte_size(totals.bytes))
        yield from _format_license_notes(plan, manifest)
    else:
        return

    yield _format_settings(plan.dataset_settings if is_dry_run or manifest is None else manifest.settings)
    yield from _format_cameras(plan, [*changes.to_build, *changes.unchanged], videos)
    if changes.unchanged:
        yield f"Already up to date: {format_count(len(changes.unchanged), 'video')}."
    meshes = [name for name in changes.new_meshes if name not in changes.to_build and (is_dry_run or videos[name].mesh)]
    if meshes:
        yield f"Coverage mesh {'to add' if is_dry_run else 'added'}, with no frame converted: {format_list(meshes, 4)}."
    if changes.kept:
        yield f"Kept from earlier builds: {format_count(len(changes.kept), 'video')}."
    dropped = changes.to_drop if is_dry_run else report.dropped
    if dropped:
        yield f"{'To drop' if is_dry_run else 'Dropped'}: {format_list(dropped, len(dropped))}."
    yield from _format_gaps(plan, videos)
    skipped = ((name, decision.detail) for name, decision in plan.skipped.items() if name not in videos)
    for detail, names in group_by_label(skipped).items():
        yield f"Not built: {format_count(len(names), 'video')} ({detail}): {format_list(names, 30)}."
    yield from (f"Ignored: {message}" for message in plan.scan_errors)
    yield from (f"{name}: {note}" for name, video in plan.videos.items() for note in video.source.notes)
    yield from plan.notes
    yield from format_change_notes(plan, changes)
    yield from report.notes
    if report.lack_of_room:
        yield report.lack_of_room
    if manifest and not is_dry_run:
        yield from _format_release_notes(manifest)
        if plan.settings.skip_bad or not report.faults:
            yield f"Next: c3vd-build verify {quote_path(out)}"


def _format_settings(settings: DatasetSettings) -> str:
    size = settings.to_options().get("size", "as in the source")
    return f"Layout {settings.layout}, view {settings.view}, size {size}, stride {settings.stride}."


def _format_planned_splits(plan: Plan) -> Iterator[str]:
    for split in plan.settings.splits:
        shards = [(video, shard) for video in plan.videos.values() for shard in video.shards if shard.split == split]
        if shards:
            video_count = len({video.name for video, _ in shards})
            row_count = sum(len(shard.frames) for _, shard in shards)
            byte_count = sum(video.estimate_bytes(shard) for video, shard in shards)
            yield _format_split_line(split, video_count, row_count, f"about {format_byte_size(byte_count)}")


def _format_split_line(split: str, video_count: int, row_count: int, size: str) -> str:
    return f"  {split:6} {format_count(row_count, 'row'):>12}  {format_count(video_count, 'video'):>11}  {size:>10}"


def _format_license_notes(plan: Plan, manifest: Manifest) -> Iterator[str]:
    unknown = [name for name, video in manifest.videos.items() if video.release is UNKNOWN]
    if plan.settings.license not in (None, manifest.license):
        yield f"The license {plan.settings.license} does not apply, because v1 videos are share-alike."
    elif unknown and V1 not in manifest.releases and not manifest.chosen_license:
        yield (
            f"The v1 license applies, because these videos cannot be identified as v2: {format_list(unknown, 4)}. "
            "See --license."
        )


def _format_cameras(plan: Plan, names: list[str], videos: Mapping[str, VideoEntry]) -> Iterator[str]:
    descriptions = []
    for name, video in plan.videos.items():
        # An unchanged video is not validated again, so its planned camera may be a wrong guess.
        if name in names and name in videos and videos[name].camera == video.entry.camera:
            descriptions.append((name, _describe_camera(video)))
    groups = sorted(group_by_label(descriptions).items(), key=lambda group: len(group[1]))
    for index, (description, group_names) in enumerate(groups):
        subject = format_list(group_names, len(group_names))
        if index == len(groups) - 1 and len(group_names) > _MAX_NAMED_VIDEOS:
            subject = f"{'the other' if len(groups) > 1 else 'all'} {len(group_names)} videos"
        yield f"Camera of {subject}: {description}."


def _describe_camera(video: VideoPlan) -> str:
    release = find_release_by_lens(video.camera_setup.fisheye)
    pinhole = video.camera_setup.view
    view = f"view of {pinhole.fov_degrees:g} degrees" if pinhole else "fisheye view"
    return f"{release.label if release else 'custom'} calibration, {video.source.calibration_origin}; {view}"


def _format_gaps(plan: Plan, videos: Mapping[str, VideoEntry]) -> Iterator[str]:
    """Yield a line for each type of missing, skipped or unvalidated data in `videos`."""
    explained = {(name, modality) for name, video in plan.videos.items() for modality in video.source.explained_missing}
    gaps_by_label = {
        "Missing": {name: video.missing for name, video in videos.items()},
        "Unreadable": {name: video.unreadable for name, video in videos.items()},
    }
    for label, gaps_by_video in gaps_by_label.items():
        for modality in (*MODALITIES, "pose"):
            counts = {
                name: gaps[modality].count
                for name, gaps in gaps_by_video.items()
                if modality in gaps and (name, modality) not in explained
            }
            if counts:
                frames = format_count(sum(counts.values()), "frame")
                yield f"{label} {modality}: {frames} of {format_list(counts, 4)} (listed in manifest.json)."
    if discontinuous := [name for name, video in videos.items() if video.jumps]:
        yield f"Pose discontinuities in {format_list(discontinuous, 4)} (listed in manifest.json); no row spans one."
    if trusted := [name for name, video in videos.items() if video.trusted_poses]:
        yield f"Poses accepted by --trust-poses: {format_list(trusted, 4)} (marked in manifest.json)."
    if skipped_count := sum(video.rows_skipped for video in videos.values()):
        yield f"Skipped {format_count(skipped_count, 'row')} for bad input."
    if low_motion_count := sum(video.rows_too_still for video in videos.values()):
        yield f"Dropped {format_count(low_motion_count, 'row')} below --min-motion."


def _format_release_notes(manifest: Manifest) -> Iterator[str]:
    if older := [name for name, video in manifest.videos.items() if video.resampling < RESAMPLING_VERSION]:
        yield (
            f"Built with an older resampling version, and still valid: {format_count(len(older), 'video')}. "
            "--overwrite rebuilds those whose raw data is in RAW."
        )
    if missing := list_missing_videos(manifest):
        yield f"Still missing from the release: {format_count(len(missing), 'video')}. `verify` lists them."
    if shorter := find_short_videos(manifest):
        yield f"Shorter than published: {format_count(len(shorter), 'video')}. `verify` lists them."


def _format_duration(seconds: float) -> str:
    return f"{seconds:.1f} s" if seconds < 120 else f"{seconds / 60:.0f} min"
