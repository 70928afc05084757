"""Comparison of a source dataset's video with a stored video of the same name that came from elsewhere."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import batched

import cv2
import numpy as np

from c3vd_build.catalog.modalities import MODALITIES, ImageKey
from c3vd_build.errors import BadInput, format_option
from c3vd_build.loaders.video import StoredVideo
from c3vd_build.pipeline.changes import Changes
from c3vd_build.pipeline.plan import Plan
from c3vd_build.pipeline.shard_job import get_resampler
from c3vd_build.pipeline.video_plan import VideoFailure, VideoPlan
from c3vd_build.sources.base import ImageReaderFactory
from c3vd_build.storage.manifest import CameraSetup, hash_file
from c3vd_build.utils.executors import WorkerPool
from c3vd_build.utils.types import Array

_IMAGES_PER_JOB = 192
_POSE_TOLERANCE = 1e-8  # in meters and quaternion units; the last digits depend on the machine
# Resampling differs slightly between processors and OpenCV versions, so equal videos need not have equal pixels.
_MAX_PIXEL_ERROR = {np.dtype(np.uint8): 4, np.dtype(np.uint16): 66}  # the latter is 0.1 mm of depth
_MAX_MISMATCH_FRACTION = 0.001
# After different resampling steps, such as an intermediate size, only blurred color is comparable.
_BLUR_SIGMA_PX = 2
_MAX_BLURRED_MISMATCH_FRACTION = 0.01
_MAX_RESAMPLED_LABEL_MISMATCH_FRACTION = 0.25


@dataclass(frozen=True)
class _ComparisonJob:
    keys: Sequence[ImageKey]
    reader_factory: ImageReaderFactory
    source_camera_setup: CameraSetup
    stored: StoredVideo
    has_same_resampling: bool


def find_salvaged_replacements(plan: Plan, changes: Changes) -> list[str]:
    """Return the salvaged videos that --overwrite would write over an intact stored video with the same settings."""
    if not plan.settings.overwrite:
        return []
    snapshot = plan.snapshot
    return [
        name
        for name, video in plan.videos.items()
        if video.source.has_losses and name in changes.to_build and name in snapshot.videos
        if name not in changes.invalid
        if all(hash_file(snapshot.root / file.path) == file.sha256 for file in snapshot.videos[name].files)
    ]


def compare_duplicates(plan: Plan, video_names: Sequence[str], workers: WorkerPool) -> Plan:
    """Return `plan` with each of `video_names` either confirmed as equal to the stored video, or failed.

    With --overwrite, a video that differs does not fail, but replaces the stored one.
    """
    if plan.snapshot.manifest is None or not video_names:
        return plan
    differences: dict[str, str | BadInput] = {}
    jobs = []
    for name in video_names:
        video = plan.videos[name]
        stored = StoredVideo(plan.snapshot.root, plan.snapshot.manifest, name)
        if not _has_equal_poses(video, stored):
            differences[name] = "the poses differ"
        elif not _has_equal_shards(video, stored):
            jobs += [(name, job) for job in _create_jobs(video, stored)]
    pending_jobs = ((name, job) for name, job in jobs if name not in differences)
    for name, difference in workers.run_jobs(_find_difference, pending_jobs):
        if difference:
            differences.setdefault(name, difference)

    failures = {name: _create_failure(plan, name, difference) for name, difference in differences.items()}
    if plan.settings.overwrite:
        failures = {}
    equal_videos = frozenset(video_names).difference(differences)
    return replace(plan.replace_results(failures), confirmed_duplicates=equal_videos)


def _has_equal_poses(video: VideoPlan, stored: StoredVideo) -> bool:
    """Compare the frames that have a pose in both."""
    source_trajectory, stored_trajectory = video.source.trajectory, stored.trajectory
    if source_trajectory is None or stored_trajectory is None:
        return True
    frames = [frame for frame in stored.frames if source_trajectory.has_pose(frame) and stored.has_pose(frame)]
    source_poses = source_trajectory.get_world_from_camera(frames)
    return np.allclose(source_poses, stored_trajectory.get_world_from_camera(frames), rtol=0, atol=_POSE_TOLERANCE)


def _has_equal_shards(video: VideoPlan, stored: StoredVideo) -> bool:
    source_digests = {file.fingerprint for shard in video.shards for file in video.find_reusable_files(shard)}
    return source_digests == {shard.sha256 for shard in stored.entry.all_shards}


def _create_jobs(video: VideoPlan, stored: StoredVideo) -> Iterator[_ComparisonJob]:
    source = video.source
    keys = [
        (modality, frame)
        for modality in MODALITIES
        for frame in source.get_usable_frames(modality).intersection(stored.entry.get_stored_frames(modality))
    ]
    keys.sort(key=lambda key: key[1])
    resampling_steps = {(entry.resampling, *entry.resized_from) for entry in (video.entry, stored.entry)}
    for batch in batched(keys, _IMAGES_PER_JOB, strict=False):
        yield _ComparisonJob(
            batch, source.create_reader_factory(batch), source.camera_setup, stored, len(resampling_steps) == 1
        )


def _find_difference(job: _ComparisonJob) -> str | BadInput | None:
    """Describe the first image that differs, or return the error that prevents reading the source."""
    try:
        with job.reader_factory.open() as reader:
            for modality_name, frame in job.keys:
                modality = MODALITIES[modality_name]
                source_pixels = reader.read_pixels((modality_name, frame))
                if job.source_camera_setup != job.stored.camera_setup:
                    resampler = get_resampler(job.source_camera_setup, job.stored.camera_setup)
                    source_pixels = modality.resample(resampler, source_pixels)
                if not _is_image_equal(source_pixels, job.stored.read_pixels(modality, frame), job.has_same_resampling):
                    return f"the {modality.column} image of frame {frame} differs"
    except BadInput as error:
        return error
    return None


def _is_image_equal(first: Array, second: Array, has_same_resampling: bool) -> bool:
    max_fraction = _MAX_MISMATCH_FRACTION
    if not has_same_resampling and first.ndim == 3:
        first, second = (cv2.GaussianBlur(image, (0, 0), _BLUR_SIGMA_PX) for image in (first, second))
        max_fraction = _MAX_BLURRED_MISMATCH_FRACTION
    elif not has_same_resampling:
        max_fraction = _MAX_RESAMPLED_LABEL_MISMATCH_FRACTION
    return bool(np.mean(cv2.absdiff(first, second) > _MAX_PIXEL_ERROR[first.dtype]) <= max_fraction)


def _create_failure(plan: Plan, name: str, difference: str | BadInput) -> VideoFailure:
    if isinstance(difference, BadInput):
        return VideoFailure(str(difference))
    pattern = plan.selection.get_exact_pattern(name)
    return VideoFailure(
        f"{name} in the source is not the video that {plan.snapshot.root} has under that name: {difference}. "
        f"To keep the stored one, add {format_option('exclude', pattern)}. "
        f"To replace it, add {format_option('overwrite', True)} {format_option('include', pattern)}"
    )
