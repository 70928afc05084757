"""The covisibility search over a loader's videos, with its results cached in the user's cache directory."""

import logging
import math
import multiprocessing
import os
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import msgspec

from c3vd_build.catalog.modalities import DEPTH
from c3vd_build.core.covisibility import ClipStep, PosedDepth, find_clip_steps
from c3vd_build.core.poses import scale_translations
from c3vd_build.core.units import FAR_DEPTH_CODE, METERS_PER_CODE
from c3vd_build.errors import BadSettings
from c3vd_build.loaders.items import ItemView
from c3vd_build.loaders.reader import VideoSubset
from c3vd_build.loaders.video import StoredVideo
from c3vd_build.storage.directory import compute_content_digest
from c3vd_build.storage.manifest import hash_json
from c3vd_build.utils.executors import map_in_processes
from c3vd_build.utils.types import Array

_logger = logging.getLogger(__name__)

_CACHE_VERSION = 1  # increment whenever the same frames yield different steps
_MAX_PIXEL_COUNT = 512 * 512  # limits the memory of the frames that await their next frame
_MAX_WORKERS = 8
_MIN_FRAMES_PER_WORKER = 500
_LOCK_TIMEOUT_S = 600
_CACHE_ERRORS = (OSError, RuntimeError)  # RuntimeError: no home directory, or a file system without locks


@dataclass(frozen=True)
class _SearchJob:
    """The search in one segment of a video."""

    video: StoredVideo
    frames: list[int]
    world_from_camera: Array  # n x 4 x 4, in meters
    view: ItemView
    max_covisibility: float

    def compute_cache_key(self) -> str:
        """Return a digest of every input of the search, so that a cached result cannot be stale."""
        content_digest = compute_content_digest(self.video.entry)
        poses = self.world_from_camera.tobytes()
        return hash_json([_CACHE_VERSION, content_digest, self.frames, poses, self.view, self.max_covisibility])


def parse_covisibility_bounds(covisibility: Any) -> tuple[float, float]:
    """Return the `covisibility` argument as (low, high)."""
    with suppress(TypeError, ValueError):
        low, high = map(float, covisibility)
        if 0 <= low < high <= 1 and not isinstance(covisibility, str):
            return low, high
    raise BadSettings(f"Invalid covisibility={covisibility!r}: expected (low, high) with 0 <= low < high <= 1.")


def find_covisible_frames(
    subsets: Sequence[VideoSubset], views: Mapping[str, ItemView], bounds: tuple[float, float]
) -> dict[str, dict[int, int]]:
    """Map each frame, by video, to the first later one with covisibility <= high, unless that is under low.

    Frames without depth or a pose are ignored.
    """
    low, high = bounds
    jobs = [job for subset in subsets for job in _create_jobs(subset, views[subset.video.name], high)]
    keys = [job.compute_cache_key() for job in jobs]
    steps_by_key = _load_steps(dict(zip(keys, jobs, strict=True)))
    next_frames: dict[str, dict[int, int]] = {subset.video.name: {} for subset in subsets}
    for key, job in zip(keys, jobs, strict=True):
        steps = steps_by_key[key]
        next_frames[job.video.name] |= {step.frame: step.next_frame for step in steps if step.covisibility >= low}
    return next_frames


def _create_jobs(subset: VideoSubset, view: ItemView, max_covisibility: float) -> Iterator[_SearchJob]:
    video = subset.video
    width, height = view.resizer.size
    scale = min(1, math.sqrt(_MAX_PIXEL_COUNT / (width * height)))
    view = replace(view, size=(round(width * scale), round(height * scale)))
    for segment in subset.segments:
        frames = [frame for frame in segment if video.has_image(DEPTH, frame) and video.has_pose(frame)]
        if len(frames) > 1 and video.trajectory:
            yield _SearchJob(video, frames, video.trajectory.get_world_from_camera(frames), view, max_covisibility)


def _load_steps(jobs: Mapping[str, _SearchJob]) -> dict[str, list[ClipStep]]:
    """Return the steps of each job by its cache key, and run the jobs that are not cached."""
    steps_by_key = _read_cached_steps(jobs)
    if len(steps_by_key) == len(jobs):
        return steps_by_key
    from filelock import FileLock  # slow to import

    with ExitStack() as stack:
        # The lock only saves work: one rank searches, and the others then read its results.
        with suppress(*_CACHE_ERRORS):
            stack.enter_context(FileLock(_get_cache_path(f"{hash_json(list(jobs))}.lock"), _LOCK_TIMEOUT_S))
        steps_by_key = _read_cached_steps(jobs)
        return steps_by_key | _run_jobs({key: job for key, job in jobs.items() if key not in steps_by_key})


def _run_jobs(jobs: Mapping[str, _SearchJob]) -> dict[str, list[ClipStep]]:
    """Run `jobs` with a progress bar. Each result is cached immediately, so that an interrupted search resumes."""
    from tqdm.auto import tqdm  # slow to import

    frame_count = sum(len(job.frames) for job in jobs.values())
    _logger.debug("Searching %d frames in %d segments by covisibility", frame_count, len(jobs))
    is_daemon = multiprocessing.current_process().daemon  # such as a DataLoader worker, which cannot start processes
    max_workers = 1 if is_daemon else min(_MAX_WORKERS, frame_count // _MIN_FRAMES_PER_WORKER)
    results = map_in_processes(_search_segment, list(jobs.values()), max_workers)
    steps_by_key = {}
    write_error = None
    with tqdm(desc="Measuring covisibility", total=frame_count, unit="frame", disable=not jobs) as progress_bar:
        for (key, job), steps in zip(jobs.items(), results, strict=True):
            steps_by_key[key] = steps
            try:
                _write_cached_steps(key, steps)
            except _CACHE_ERRORS as error:
                write_error = error
            progress_bar.update(len(job.frames))
    if write_error:
        warnings.warn(
            f"Cannot cache the covisibility, so the next call measures it again: {write_error}. "
            "Set XDG_CACHE_HOME to a writable directory.",
            stacklevel=5,
        )
    return steps_by_key


def _search_segment(job: _SearchJob) -> list[ClipStep]:
    # Depth stays in uint16 codes, which take half the memory of meters.
    def read_depth_codes(frame: int) -> Array:
        codes = job.view.resizer.resize_image(DEPTH, job.video.read_pixels(DEPTH, frame))
        codes[codes == FAR_DEPTH_CODE] = 0
        return codes

    poses = scale_translations(job.world_from_camera, 1 / METERS_PER_CODE)
    frames = (PosedDepth(frame, read_depth_codes(frame), pose) for frame, pose in zip(job.frames, poses, strict=True))
    return find_clip_steps(job.view.camera, frames, job.max_covisibility)


def _read_cached_steps(keys: Iterable[str]) -> dict[str, list[ClipStep]]:
    steps_by_key = {}
    for key in keys:
        with suppress(*_CACHE_ERRORS, ValueError):  # a partially written file is invalid JSON
            steps_by_key[key] = msgspec.json.decode(_get_cache_path(f"{key}.json").read_bytes(), type=list[ClipStep])
    return steps_by_key


def _write_cached_steps(key: str, steps: list[ClipStep]) -> None:
    path = _get_cache_path(f"{key}.json")
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(msgspec.json.encode(steps))


def _get_cache_path(file_name: str) -> Path:
    cache_home = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser()
    return cache_home / "c3vd-build" / "covisibility" / file_name
