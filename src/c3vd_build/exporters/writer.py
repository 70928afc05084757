"""Writing the files of scenes, in worker processes."""

import logging
import pickle
from collections.abc import Generator, Iterator
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from itertools import chain
from typing import Any, NamedTuple

from c3vd_build.exporters.base import MASK_FILE, MESH_FILE, Exporter, Frame, Scene, SceneEncoders, format_stem
from c3vd_build.exporters.directory import SceneDirectory
from c3vd_build.exporters.point_cloud import (
    VoxelDownsampler,
    compute_surface_points,
    encode_initial_points_ply,
    encode_mesh_ply,
    encode_points_ply,
    select_keyframes,
)
from c3vd_build.storage.manifest import hash_json
from c3vd_build.storage.mesh import UnsupportedMeshError
from c3vd_build.utils.executors import map_in_processes
from c3vd_build.utils.types import Array, ProgressCallback

_OUTPUT_VERSION = 2  # increment whenever the same dataset and options produce different files
_FRAMES_PER_JOB = 48  # fixed, so that the output does not depend on the worker count
_MIN_FRAMES_PER_WORKER = 100  # fewer frames take less time than starting a worker

_logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class ScenePlan:
    """One scene's exporter and output directory."""

    exporter: Exporter
    directory: SceneDirectory

    @property
    def scene(self) -> Scene:
        return self.exporter.scene

    @property
    def fingerprint(self) -> str:
        """A hash of every input that determines the scene's files. It is stored, so the order must not change."""
        scene = self.scene
        options = [self.exporter.record_name, scene.unit, scene.frames, scene.has_depth, scene.has_mesh]
        return hash_json([_OUTPUT_VERSION, *options, scene.video.entry.files, scene.video.camera_setup])

    @cached_property
    def file_names(self) -> list[str]:
        """The relative path of every file that the scene will have."""
        stems = [format_stem(frame_index) for frame_index in self.scene.frames]
        file_names = [template.format(stem) for template in self.exporter.get_frame_encoders() for stem in stems]
        file_names += self.get_scene_encoders(VoxelDownsampler())
        if self.scene.has_mesh:
            file_names.append(MESH_FILE)
        return file_names

    def get_scene_encoders(self, surface: VoxelDownsampler) -> SceneEncoders:
        """Return the exporter's scene encoders, plus those of the point cloud and the mask."""
        scene = self.scene
        encoders = self.exporter.get_scene_encoders()
        if scene.surface_frames:
            encoders[scene.point_cloud_file] = lambda: encode_points_ply(surface.downsample_points(), scene.unit)
        else:
            encoders[scene.point_cloud_file] = lambda: encode_initial_points_ply(scene)
        if mask_png := scene.mask_png:
            encoders[MASK_FILE] = lambda: mask_png
        return encoders


class _Job(NamedTuple):
    """Consecutive frames of one scene, for one worker to write."""

    pickled_plan: bytes  # also the key of a worker's cache, which avoids indexing the video again
    frames: list[int]
    keyframes: set[int]  # the subset of `frames` that contributes surface points


class _JobResult(NamedTuple):
    frame_data: list[dict[str, Any]]
    surface_points_m: Array
    mesh_error_message: str | None


def write_scenes(plans: list[ScenePlan], progress: ProgressCallback) -> list[str]:
    """Write the scenes, committing each once it is complete. Return a note for each mesh that could not be read."""
    notes = []
    jobs_by_scene = [list(_create_jobs(plan)) for plan in plans]
    total_frame_count = sum(len(plan.scene.frames) for plan in plans)
    written_frame_count = 0
    progress(written_frame_count, total_frame_count)
    max_workers = total_frame_count // _MIN_FRAMES_PER_WORKER
    results = _run_jobs(list(chain.from_iterable(jobs_by_scene)), max_workers)
    try:
        for plan in plans:
            plan.directory.clear_staging()
        for original_plan, jobs in zip(plans, jobs_by_scene, strict=True):
            # Work on a copy, so that its frame data is freed once the scene is committed.
            plan = pickle.loads(jobs[0].pickled_plan)
            surface = VoxelDownsampler()
            file_names = list(original_plan.file_names)
            for job, result in zip(jobs, results, strict=False):  # consumes only this scene's results
                plan.exporter.frame_data += result.frame_data
                surface.add_points(result.surface_points_m)
                if result.mesh_error_message:
                    notes.append(f"{plan.scene.name} has no {MESH_FILE}. {result.mesh_error_message}")
                    file_names.remove(MESH_FILE)
                written_frame_count += len(job.frames)
                progress(written_frame_count, total_frame_count)
            for file_name, encode in plan.get_scene_encoders(surface).items():
                plan.directory.stage_file(file_name, encode())
            plan.directory.commit_files(file_names, plan.fingerprint)
            _logger.debug("Wrote %d files to %s", len(file_names), plan.directory.path)
    finally:
        results.close()  # stops the workers before their staged files are removed
        for plan in plans:
            plan.directory.clear_staging()
    return notes


def _create_jobs(plan: ScenePlan) -> Iterator[_Job]:
    scene = plan.scene
    pickled_plan = pickle.dumps(replace(plan))  # without the cached `file_names`, which no worker needs
    keyframes = select_keyframes(scene)
    for start in range(0, len(scene.frames), _FRAMES_PER_JOB):
        frames = scene.frames[start : start + _FRAMES_PER_JOB]
        yield _Job(pickled_plan, frames, keyframes.intersection(frames))


def _run_jobs(jobs: list[_Job], max_workers: int) -> Generator[_JobResult]:
    try:
        yield from map_in_processes(_run_job, jobs, max_workers)
    finally:
        _unpickle_plan.cache_clear()


def _run_job(job: _Job) -> _JobResult:
    """Stage the files of the job's frames. A scene's first job also stages the mesh."""
    plan = _unpickle_plan(job.pickled_plan)
    frame_data = []
    surface = VoxelDownsampler()
    for frame_index in job.frames:
        frame = Frame(plan.scene, frame_index)
        for template, encode in plan.exporter.get_frame_encoders().items():
            plan.directory.stage_file(template.format(format_stem(frame_index)), encode(frame))
        frame_data.append(plan.exporter.collect_frame_data(frame))
        if frame_index in job.keyframes:
            surface.add_points(compute_surface_points(frame))
    is_first_job = job.frames[0] == plan.scene.frames[0]
    mesh_error_message = _stage_mesh(plan) if plan.scene.has_mesh and is_first_job else None
    return _JobResult(frame_data, surface.downsample_points(), mesh_error_message)


@lru_cache(maxsize=1)
def _unpickle_plan(pickled_plan: bytes) -> ScenePlan:
    plan: ScenePlan = pickle.loads(pickled_plan)
    return plan


def _stage_mesh(plan: ScenePlan) -> str | None:
    """Stage the mesh. If its format is unsupported, return the error message: the scene is usable without it."""
    try:
        plan.directory.stage_file(MESH_FILE, encode_mesh_ply(plan.scene.video.read_mesh(), plan.scene.unit))
    except UnsupportedMeshError as error:
        return str(error)
    return None
