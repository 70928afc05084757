"""The staging directory, which holds shards and meshes until they are committed. Complete shards survive a crash."""

import logging
import shutil
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import msgspec
from msgspec.structs import replace

from c3vd_build.errors import BadInput
from c3vd_build.pipeline.shard_job import ShardJob, ShardResult
from c3vd_build.pipeline.video_plan import ShardPlan, VideoPlan
from c3vd_build.sources.base import CopyableFile, SourceVideo
from c3vd_build.storage.directory import flush_to_disk, write_atomically
from c3vd_build.storage.manifest import (
    FORMAT_VERSION,
    NEIGHBORS_DIRECTORY,
    ROWS_DIRECTORY,
    Shard,
    StoredFile,
    VideoEntry,
    create_file_entry,
    get_mesh_path,
    get_shard_path,
    get_trajectory_path,
    hash_json,
)
from c3vd_build.storage.trajectory import format_trajectory
from c3vd_build.utils.executors import WorkerPool
from c3vd_build.utils.file_status import exists
from c3vd_build.utils.text import format_ranges

_logger = logging.getLogger(__name__)


class StagedVideo:
    """The staged shards of one video, by index in `plan.shards`. The constructor writes nothing."""

    def __init__(self, plan: VideoPlan, staging_directory: Path) -> None:
        self.plan = plan
        self.name = plan.name
        entry = plan.entry
        inputs = [plan.source.fingerprint, entry.first_pose_frame, entry.release_key, plan.camera_setup]
        cache_key = _hash_values([FORMAT_VERSION, entry.resampling, plan.dataset_settings, inputs])
        self._directory = staging_directory / self.name / cache_key
        self._result_paths = [self._directory / f"{self._hash_shard(shard)}.json" for shard in plan.shards]
        self._results = {index: result for index in range(len(plan.shards)) if (result := self._load_result(index))}

    @property
    def is_complete(self) -> bool:
        return len(self._results) == len(self.plan.shards)

    @property
    def pending_shards(self) -> dict[int, ShardPlan]:
        return {index: shard for index, shard in enumerate(self.plan.shards) if index not in self._results}

    def prepare_directory(self) -> None:
        """Create the directory, and delete partial files and the shards of other inputs or settings."""
        if not exists(self._directory):
            self.delete_directory()
        self._directory.mkdir(parents=True, exist_ok=True)
        for partial_path in self._directory.glob("*.partial"):
            partial_path.unlink(missing_ok=True)

    def delete_directory(self) -> None:
        shutil.rmtree(self._directory.parent, ignore_errors=True)

    def create_job(self, index: int, *, fail_fast: bool) -> ShardJob:
        plan, source = self.plan, self.plan.source
        shard = plan.shards[index]
        images = dict.fromkeys(plan.list_images(shard))
        frames = [frame for _, frame in images]
        valid_images = [key for key in images if key not in source.image_errors]
        previous_frame = max(frame for _, frame in plan.list_images(plan.shards[index - 1])) if index else -1
        return ShardJob(
            output_paths=self._get_output_paths(index),
            dataset_name=plan.entry.release.dataset_name,
            video_name=self.name,
            shard=shard,
            dataset_settings=plan.dataset_settings,
            reusable_files=plan.find_reusable_files(shard),
            reader_factory=source.create_reader_factory(valid_images, previous_frame),
            available_images=frozenset(valid_images),
            trajectory=source.trajectory.select_range(min(frames), max(frames)) if source.trajectory else None,
            source_camera_setup=source.camera_setup,
            target_camera_setup=plan.camera_setup,
            fail_fast=fail_fast,
        )

    def record_result(self, index: int, result: ShardResult) -> None:
        """Mark a shard as complete, once its files are durable."""
        for path in self._get_output_paths(index):
            flush_to_disk(path)
        write_atomically(self._result_paths[index], msgspec.json.encode(result))
        self._results[index] = result
        _logger.debug("Staged shard %d of %d of %s", index + 1, len(self.plan.shards), self.name)

    def collect_files(self) -> tuple[VideoEntry, dict[str, Path | bytes]]:
        """Return the complete video's manifest entry, and its files by their path in the dataset."""
        files: dict[str, Path | bytes] = {}
        shards: dict[str, list[Shard]] = {ROWS_DIRECTORY: [], NEIGHBORS_DIRECTORY: []}
        shard_counts: Counter[tuple[str, str]] = Counter()
        for index, shard in enumerate(self.plan.shards):
            contents = [(ROWS_DIRECTORY, shard.frames), (NEIGHBORS_DIRECTORY, shard.neighbor_frames)]
            outputs = zip(contents, self._get_output_paths(index), self._results[index].digests, strict=False)
            for (directory, frames), staged_path, digest in outputs:
                path = get_shard_path(directory, shard.split, self.name, shard_counts[directory, shard.split])
                shard_counts[directory, shard.split] += 1
                files[path] = staged_path
                shards[directory].append(Shard(path, digest.sha256, digest.bytes, len(frames), format_ranges(frames)))
        entry = replace(self.plan.entry, shards=shards[ROWS_DIRECTORY], neighbour_shards=shards[NEIGHBORS_DIRECTORY])

        if trajectory := self.plan.source.trajectory:
            content = format_trajectory(trajectory, trajectory.frames, self.plan.dataset_settings.source_fps)
            files[get_trajectory_path(self.name)] = content
            entry = replace(entry, trajectory=create_file_entry(get_trajectory_path(self.name), content))
        return entry, files

    def _hash_shard(self, shard: ShardPlan) -> str:
        """Hash the shard's content, so that it is reused when a bad image in another shard changes the plan."""
        images = dict.fromkeys(self.plan.list_images(shard))
        return _hash_values([shard, [key for key in images if key in self.plan.source.image_errors]])

    def _get_output_paths(self, index: int) -> list[Path]:
        suffixes = [".shard", ".neighbours"] if self.plan.shards[index].neighbor_frames else [".shard"]
        return [self._result_paths[index].with_suffix(suffix) for suffix in suffixes]

    def _load_result(self, index: int) -> ShardResult | None:
        """Return the result of an earlier run, if its files have the recorded sizes."""
        try:
            result = msgspec.json.decode(self._result_paths[index].read_bytes(), type=ShardResult)
            sizes = [path.stat().st_size for path in self._get_output_paths(index)]
        except OSError, msgspec.DecodeError:
            return None
        return result if sizes == [digest.bytes for digest in result.digests] else None


@dataclass(frozen=True)
class StagedMesh:
    """A coverage mesh in the staging directory. It is not parsed, so an unknown OBJ variant is stored too."""

    path: Path
    file: StoredFile
    fingerprint: str


def stage_meshes(
    videos: Iterable[SourceVideo], directory: Path, workers: WorkerPool
) -> tuple[dict[str, StagedMesh], list[str]]:
    """Copy the meshes of `videos` into `directory`. Return them by video name, and a message for each failure."""
    directory.mkdir(exist_ok=True)
    jobs = ((video.name.name, (video.mesh, directory / video.name.name)) for video in videos if video.mesh)
    results = dict(sorted(workers.run_jobs(_stage_mesh, jobs)))
    errors = [f"{result} The mesh was not stored." for result in results.values() if isinstance(result, BadInput)]
    return {name: result for name, result in results.items() if isinstance(result, StagedMesh)}, errors


def _stage_mesh(job: tuple[CopyableFile, Path]) -> StagedMesh | BadInput:
    mesh, path = job
    path.unlink(missing_ok=True)
    try:
        digest = mesh.write(path)
    except BadInput as error:
        return error
    flush_to_disk(path)
    return StagedMesh(path, StoredFile(get_mesh_path(path.name), digest.sha256, digest.bytes), mesh.fingerprint)


def _hash_values(values: object) -> str:
    return hash_json(values)[:16]
