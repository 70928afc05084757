"""Running a plan's shard jobs, and committing each video when it is complete."""

import logging
import shutil
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace

from c3vd_build.catalog.modalities import ImageKey
from c3vd_build.errors import BadInput, C3VDError, ResourceError, format_option
from c3vd_build.pipeline.changes import Changes, check_data_loss, confirm_drops, format_data_loss, log_decisions
from c3vd_build.pipeline.commit import DatasetCommitter
from c3vd_build.pipeline.plan import Plan
from c3vd_build.pipeline.selection import Action, Decision, Reason
from c3vd_build.pipeline.shard_job import ShardFailure, ShardJob, run_shard_job
from c3vd_build.pipeline.staging import StagedVideo, stage_meshes
from c3vd_build.pipeline.video_plan import VideoFailure, VideoPlan, plan_video
from c3vd_build.storage.directory import DatasetDirectory
from c3vd_build.storage.manifest import Manifest
from c3vd_build.utils.executors import WorkerPool
from c3vd_build.utils.text import format_byte_size
from c3vd_build.utils.types import ProgressCallback

_logger = logging.getLogger(__name__)

# Each commit rewrites the manifest, so commits are batched to take at most this fraction of the run time.
_MAX_COMMIT_TIME_FRACTION = 0.05
_MESH_DIRECTORY = ".meshes"


@dataclass(frozen=True)
class RunResult:
    plan: Plan  # updated with the failures found during the run
    manifest: Manifest | None  # after the last commit
    built: list[str]
    dropped: list[str]
    mesh_errors: list[str]
    notes: list[str]


class BuildRunner:
    """Applies `changes` to the output dataset. The caller must hold the dataset's lock."""

    def __init__(self, plan: Plan, changes: Changes, workers: WorkerPool, progress: ProgressCallback) -> None:
        self._plan = plan
        self._changes = changes
        self._workers = workers
        self._progress = progress
        self._staging_directory = DatasetDirectory(plan.snapshot.root).work_directory
        self._committer = DatasetCommitter(plan.snapshot)
        self._uncommitted: list[StagedVideo] = []  # complete videos
        self._committed_names: list[str] = []
        self._notes: list[str] = []
        self._next_commit_time = 0.0
        self._processed_row_count = 0
        self._total_row_count = 0

    def run_jobs(self) -> RunResult:
        mesh_sources = [self._plan.videos[name].source for name in self._changes.new_meshes]
        meshes, mesh_errors = stage_meshes(mesh_sources, self._staging_directory / _MESH_DIRECTORY, self._workers)
        self._committer.pending_meshes = meshes
        videos = [self._plan.videos[name] for name in self._changes.to_build]
        try:
            while videos:
                failures = self._convert_videos(videos)
                videos = [retry for name in failures if (retry := self._replan_video(name, failures[name]))]
        except BaseException:
            with suppress(OSError, C3VDError):  # report the original exception
                self._commit_incrementally()
            raise

        built = [*self._committed_names, *(video.name for video in self._uncommitted)]
        dropped, drop_notes = confirm_drops(self._plan, self._changes, built)
        canceled = set(self._changes.to_drop).difference(dropped)
        log_decisions(self._plan, dict.fromkeys(canceled, Decision(Action.KEEP, Reason.DROP_CANCELED)))
        self._commit_videos(dropped)
        for name in (*self._changes.unchanged, *dropped, _MESH_DIRECTORY):
            shutil.rmtree(self._staging_directory / name, ignore_errors=True)
        notes = [*self._notes, *drop_notes, *self._committer.notes]
        return RunResult(self._plan, self._committer.manifest, built, dropped, mesh_errors, notes)

    def _convert_videos(self, videos: list[VideoPlan]) -> dict[str, dict[int, ShardFailure]]:
        """Run the pending shards of `videos`. Return the failures by video name and shard index."""
        staged_videos = [StagedVideo(video, self._staging_directory) for video in videos]
        for video in staged_videos:
            video.prepare_directory()
        if error := check_disk_space(self._plan, self._changes, staged_videos):
            raise error
        self._uncommitted += [video for video in staged_videos if video.is_complete]
        pending = [(video, index) for video in staged_videos for index in video.pending_shards]
        shard_count = sum(len(video.shards) for video in videos)
        _logger.debug("Running %d shard jobs; %d shards are already staged", len(pending), shard_count - len(pending))
        self._total_row_count += sum(len(video.plan.shards[index].frames) for video, index in pending)
        self._progress(self._processed_row_count, self._total_row_count)
        failures: dict[str, dict[int, ShardFailure]] = defaultdict(dict)

        def generate_jobs() -> Iterator[tuple[tuple[StagedVideo, int], ShardJob]]:
            # Lazy, so that the remaining shards of a failed video are never submitted.
            skip_bad = self._plan.settings.skip_bad
            for video, index in pending:
                if skip_bad or video.name not in failures:
                    yield (video, index), video.create_job(index, fail_fast=not skip_bad)

        for (video, index), result in self._workers.run_jobs(run_shard_job, generate_jobs()):
            if isinstance(result, ShardFailure):
                failures[video.name][index] = result
            else:
                video.record_result(index, result)
                if video.is_complete:
                    self._uncommitted.append(video)
            self._processed_row_count += len(video.plan.shards[index].frames)
            self._progress(self._processed_row_count, self._total_row_count)
            if time.monotonic() >= self._next_commit_time:
                self._commit_incrementally()
        return failures

    def _replan_video(self, name: str, failures: dict[int, ShardFailure]) -> VideoPlan | None:
        """Record `failures` in the plan. Return the video's plan without its bad images, if it can be retried."""
        video = self._plan.videos[name]
        image_errors: dict[ImageKey, BadInput] = {}
        for _, failure in sorted(failures.items()):
            if failure.video_error:
                self._plan = self._plan.replace_results({name: VideoFailure(str(failure.video_error))})
                self._log_failure(name)
                return None
            image_errors |= failure.image_errors
        source = replace(video.source, image_errors={**image_errors, **video.source.image_errors})
        result = plan_video(source, video.entry.parts, self._plan.settings)
        self._plan = self._plan.replace_results({name: result})
        if not isinstance(result, VideoPlan):
            self._log_failure(name)
            return None
        if decision := check_data_loss(self._plan, result):
            log_decisions(self._plan, {name: decision})
            self._notes.append(format_data_loss(name, decision))
            shutil.rmtree(self._staging_directory / name, ignore_errors=True)
            return None
        _logger.debug("Retrying %s without %d bad images", name, len(image_errors))
        return result

    def _log_failure(self, name: str) -> None:
        """Log the decision that replaces BUILD for a video that failed during the run."""
        action = Action.KEEP if name in self._plan.snapshot.videos else Action.SKIP
        log_decisions(self._plan, {name: replace(self._plan.skipped[name], action=action)})

    def _commit_incrementally(self) -> None:
        if self._uncommitted and self._changes.can_commit_incrementally:
            self._commit_videos(dropped=[])

    def _commit_videos(self, dropped: list[str]) -> None:
        start_time = time.monotonic()
        # Clear the list first: after an interrupted commit, the staged files may already have moved.
        videos, self._uncommitted = self._uncommitted, []
        self._committer.commit_videos(self._plan, videos, dropped)
        for video in videos:
            video.delete_directory()
            self._committed_names.append(video.name)
        self._next_commit_time = start_time + (time.monotonic() - start_time) / _MAX_COMMIT_TIME_FRACTION


def check_disk_space(plan: Plan, changes: Changes, videos: Iterable[StagedVideo]) -> ResourceError | None:
    """Return an error if the pending shards of `videos` exceed the free disk space."""
    required_bytes = sum(
        video.plan.estimate_bytes(shard)
        for video in videos
        for shard in video.pending_shards.values()
        if not (plan.can_hard_link and video.plan.find_reusable_files(shard))
    )
    root = plan.snapshot.root
    free_bytes = DatasetDirectory(root).get_free_bytes(stages_all_files=not changes.can_commit_incrementally)
    _logger.debug("Disk space: about %d bytes required, %d free", required_bytes, free_bytes)
    if required_bytes <= free_bytes:
        return None
    return ResourceError(
        f"The build needs about {format_byte_size(required_bytes)}, "
        f"but the disk of {root} has {format_byte_size(free_bytes)} free.",
        f"Free some disk space, or select fewer videos with {format_option('include')}.",
    )
