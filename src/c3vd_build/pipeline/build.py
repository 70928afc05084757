"""The build's entry point: plan, validate, compute the changes, run the jobs and report."""

import dataclasses
import logging
import os
from collections.abc import Callable, Iterator
from concurrent.futures import BrokenExecutor, Executor
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Unpack

from msgspec.structs import replace

from c3vd_build.config.loader import Configs, MergedConfig, merge_configs
from c3vd_build.config.options import Options
from c3vd_build.errors import C3VDError, NotFoundError, OutputConflictError, ResourceError, format_option
from c3vd_build.pipeline.changes import (
    Changes,
    compute_changes,
    format_failures,
    format_license_change,
    log_decisions,
)
from c3vd_build.pipeline.duplicates import compare_duplicates, find_salvaged_replacements
from c3vd_build.pipeline.merge import resolve_chosen_license
from c3vd_build.pipeline.plan import Plan, create_plan, validate_plan
from c3vd_build.pipeline.runner import BuildRunner, check_disk_space
from c3vd_build.pipeline.selection import get_stored_settings
from c3vd_build.pipeline.staging import StagedVideo
from c3vd_build.sources.base import Source
from c3vd_build.sources.dataset import DatasetSource, is_dataset
from c3vd_build.sources.raw.source import RawSource
from c3vd_build.storage.directory import DatasetDirectory, DatasetSnapshot
from c3vd_build.storage.manifest import Manifest
from c3vd_build.utils.executors import (
    WorkerPool,
    count_usable_cores,
    create_process_pool,
    create_thread_pool,
    wrap_executor,
)
from c3vd_build.utils.file_status import exists
from c3vd_build.utils.text import format_list, group_by_label
from c3vd_build.utils.types import ProgressCallback, ignore_progress

_logger = logging.getLogger(__name__)

_MAX_REMOTE_WORKERS = 4  # each opens several connections, which together saturate most links


@dataclass(frozen=True)
class Report:
    """The result of a build, or the planned result of a dry run.

    Attributes:
        plan: The settings, and the rows or the failure of each selected video.
        changes: The planned changes. `changes.decisions` maps each video's name to its action and reason.
        faults: An error message for each bad input.
        manifest: The current manifest of the output dataset, or None if it has none.
        built: The names of the videos that were built. Empty in a dry run.
        dropped: The names of the videos that were deleted. Empty in a dry run.
        notes: Messages about side effects, such as a license change.
        lack_of_room: In a dry run, the disk space error that the build would raise. Otherwise None.
    """

    plan: Plan
    changes: Changes
    faults: list[str]
    manifest: Manifest | None
    built: list[str] = field(default_factory=list)
    dropped: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    lack_of_room: str | None = None


class BuildFailed(C3VDError):
    """At least one video has bad input. The other videos were built. The exception can be pickled.

    Attributes:
        report: The build's `Report`. `report.faults` lists the errors, and `report.built` the videos that were built.
    """

    def __init__(self, report: Report) -> None:
        super().__init__("\n".join(report.faults))
        self.report = report


def build(
    raw: str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    config: Configs = None,
    server: str | None = None,
    executor: Executor | None = None,
    on_start: Callable[[Report], None] = lambda report: None,
    progress: ProgressCallback = ignore_progress,
    **options: Unpack[Options],
) -> Report:
    """Build the videos in `raw` into the dataset `out`, or bring `out` up to date.

    Args:
        raw: A directory, a zip file, a DOI, a built dataset's directory, or `hf://datasets/USER/NAME[@REVISION]`.
        out: The output dataset's directory.
        config: Config files or names, as for `--config`.
        server: The URL of the Dataverse server that hosts a DOI.
        executor: Runs the jobs instead of local processes. Its workers must see `raw` and `out` at the same paths.
        on_start: Called with the planned changes, before any frame is converted.
        progress: Called with the number of processed rows and the total.
        **options: A config's `splits`, and the options that `c3vd-build build --help` describes: `layout`, `view`,
            `size`, `fov`, `intrinsics`, `stride`, `fps`, `step`, `source_fps`, `first_frame`, `min_motion`, `include`,
            `exclude`, `license`, `shard_rows`, `workers`, `dry_run`, `overwrite`, `prune`, `skip_bad` and
            `trust_poses`. For example, `size=256` or `include=["c1_*"]`.

    Returns:
        The videos that were built and dropped, the reasons, and the new manifest. With `dry_run=True`, the plan.

    Raises:
        BuildFailed: A video has bad input, and `skip_bad` is not set or no dataset results. The other videos are
            built first.
        BadSettings: An option or a config file is invalid.
        C3VDError: The build cannot start or continue. For example, `raw` has no usable video, `out` has different
            settings and `overwrite` is not set, another process has locked `out`, or the disk is full.
    """
    merged_config = merge_configs(config, options)
    directory = DatasetDirectory(Path(out).expanduser().absolute())
    location = os.fspath(raw)
    source = DatasetSource(location) if is_dataset(location) and not server else RawSource(location, server)
    if source.directory and directory.root.resolve().is_relative_to(source.directory.resolve()):
        raise OutputConflictError(
            f"The output directory {out} is inside or equal to the source {raw}, which is never modified.",
            "Choose an output directory outside the source.",
        )

    # Lock first, so that a concurrent build is reported as such and not as an inconsistent dataset.
    with (
        directory.acquire_lock()
        if exists(directory.work_directory) and not merged_config.settings.dry_run
        else nullcontext()
    ):
        directory.validate_contents()
        snapshot = DatasetSnapshot.from_directory(directory)
    plan = create_plan(source, _apply_stored_settings(merged_config, snapshot, source), snapshot)
    _logger.debug("Output %s has %d videos; settings: %s", directory.root, len(snapshot.videos), plan.dataset_settings)
    if not plan.videos and (plan.selection.prune_unselected or snapshot.manifest is None):
        log_decisions(plan, plan.skipped)
        raise NotFoundError(_format_empty_plan_error(plan, location))

    if plan.settings.dry_run:
        report = _simulate_plan(plan, source)
        on_start(report)
    else:
        with _translate_worker_errors(), directory.translate_disk_full(), directory.acquire_lock():
            # Another build may have run during planning.
            plan = plan.replace_snapshot(DatasetSnapshot.from_directory(directory))
            report = _execute_plan(plan, source, executor, on_start, progress)
    if report.faults and not (plan.settings.skip_bad and (report.manifest or plan.settings.dry_run)):
        raise BuildFailed(report)
    return report


def _simulate_plan(plan: Plan, source: Source) -> Report:
    """Return the report of a dry run. It finds the source files that are missing or truncated."""
    changes = compute_changes(plan)
    if incomplete_names := [name for name in changes.to_build if plan.videos[name].source.has_incomplete_shards]:
        with create_thread_pool(1) as workers:
            plan = validate_plan(plan, incomplete_names, source, workers)
        changes = compute_changes(plan)
    report = _report_planned_changes(plan, changes)
    mesh_errors = [str(error) for name in changes.new_meshes if (error := plan.videos[name].source.mesh_size_error)]
    work_directory = DatasetDirectory(plan.snapshot.root).work_directory
    staged_videos = [StagedVideo(plan.videos[name], work_directory) for name in changes.to_build]
    disk_space_error = check_disk_space(plan, changes, staged_videos)
    return dataclasses.replace(
        report, faults=report.faults + mesh_errors, lack_of_room=str(disk_space_error) if disk_space_error else None
    )


def _execute_plan(
    plan: Plan,
    source: Source,
    executor: Executor | None,
    on_start: Callable[[Report], None],
    progress: ProgressCallback,
) -> Report:
    changes = compute_changes(plan)
    video_names = changes.to_build + changes.to_compare
    with wrap_executor(executor) if executor else _create_workers(plan, video_names, source) as workers:
        if video_names:  # validation and comparison can change each video's result, and so the changes
            plan = validate_plan(plan, changes.to_build, source, workers)
            plan = compare_duplicates(plan, changes.to_compare + find_salvaged_replacements(plan, changes), workers)
            changes = compute_changes(plan)
        planned = _report_planned_changes(plan, changes)
        on_start(planned)
        result = BuildRunner(plan, changes, workers, progress).run_jobs()
    errors = format_failures(result.plan) + result.mesh_errors
    notes = result.notes + _format_metadata_changes(plan.snapshot.manifest, result.manifest)
    return Report(result.plan, changes, errors, result.manifest, result.built, result.dropped, notes)


def _apply_stored_settings(config: MergedConfig, snapshot: DatasetSnapshot, source: Source) -> MergedConfig:
    """Take unspecified settings from the output dataset, or for a new one from the source dataset."""
    if snapshot.manifest:
        return config.merge_with_stored(get_stored_settings(snapshot.manifest, snapshot.state))
    if source.manifest is None:
        return config
    source_settings = get_stored_settings(source.manifest, source.state)
    if config.values.keys() & {"size", "fov"}:  # these imply a pinhole view
        config = dataclasses.replace(config, values={"view": "pinhole"} | config.values)
    if source.manifest.settings.view == "fisheye" and config.values.get("view") == "pinhole":
        del source_settings["layout"]  # the same options give the same layout as from the raw data
    return config.merge_with_stored(source_settings)


def _create_workers(plan: Plan, video_names: list[str], source: Source) -> AbstractContextManager[WorkerPool]:
    default_count = min(count_usable_cores(), _MAX_REMOTE_WORKERS) if source.is_remote else count_usable_cores()
    worker_count = plan.settings.workers or default_count
    shards = [(plan.videos[name], shard) for name in video_names for shard in plan.videos[name].shards]
    if all(video.find_reusable_files(shard) for video, shard in shards):
        _logger.debug("No shard needs conversion; using %d threads", worker_count)
        return create_thread_pool(worker_count)  # hashing and compression release the GIL, and a process starts slowly
    process_count = min(worker_count, len(shards))
    _logger.debug("Using %d processes for %d shards", process_count, len(shards))
    return create_process_pool(process_count)


def _report_planned_changes(plan: Plan, changes: Changes) -> Report:
    log_decisions(plan, changes.decisions)
    manifest = plan.snapshot.manifest
    notes = []
    if manifest:
        videos = manifest.videos | {name: video.entry for name, video in plan.videos.items()}
        for name in changes.to_drop:
            del videos[name]
        chosen_license = resolve_chosen_license(plan)
        expected = replace(manifest, videos=videos, chosen_license=chosen_license, evaluate=plan.settings.evaluate)
        notes = _format_metadata_changes(manifest, expected)
    return Report(plan, changes, format_failures(plan), manifest, notes=notes)


def _format_metadata_changes(old: Manifest | None, new: Manifest | None) -> list[str]:
    """Return notes on the changes that rewrite no shard: the license and the [evaluate] table."""
    if old is None or new is None:
        return []
    notes = format_license_change(old.license, new.license)
    if old.evaluate != new.evaluate:
        notes.append("The [evaluate] table changes, so new scores may not be comparable with earlier ones.")
    return notes


def _format_empty_plan_error(plan: Plan, location: str) -> str:
    if plan.failures:
        return "\n".join(format_failures(plan))
    details = [*plan.notes, *(f"Ignored: {message}" for message in plan.scan_errors)]
    if not plan.skipped:
        hint = "A video is a directory or a zip file with frames such as rgb/0000.png or 0_color.png."
        return "\n  ".join([f"Nothing to build: {location} contains no video. {hint}", *details])
    names_by_detail = group_by_label((name, decision.detail) for name, decision in plan.skipped.items())
    reasons = [f"{format_list(names, 8)}: {detail}" for detail, names in names_by_detail.items()]
    return "\n  ".join([f"Nothing to build in {location}:", *reasons, *details])


@contextmanager
def _translate_worker_errors() -> Iterator[None]:
    try:
        yield
    except (BrokenExecutor, MemoryError) as error:
        raise ResourceError(
            "A worker process died, or memory ran out. Completed work is kept.",
            f"Run the build again to resume, if necessary with a lower {format_option('workers')} value.",
        ) from error
