"""Validation of a raw video's poses and lens, by reprojecting a few pairs of its depth frames before conversion."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cache
from typing import Self

from c3vd_build.catalog.modalities import DEPTH
from c3vd_build.catalog.releases import find_release_by_lens, get_alternative_lenses
from c3vd_build.core.cameras import Fisheye
from c3vd_build.core.pose_hypotheses import (
    MIN_ERROR_RATIO,
    DepthPair,
    PoseHypothesis,
    compute_reprojection_error,
    load_depth_pairs,
)
from c3vd_build.core.pose_validation import (
    PoseValidationResult,
    ValidationPairs,
    describe_validation_failure,
    validate_poses,
)
from c3vd_build.core.units import decode_depth_m
from c3vd_build.errors import BadInput, SourceUnavailableError, format_option
from c3vd_build.sources.base import SourceVideo
from c3vd_build.sources.filesystems.base import File, FileSystem, read_file
from c3vd_build.sources.raw.calibration import Calibration
from c3vd_build.sources.raw.images import decode_image
from c3vd_build.sources.raw.pose_file import RESTORE_HINT, RawPoses, create_ambiguous_first_frame_error
from c3vd_build.sources.raw.video import RawVideo, format_trust_poses_hint
from c3vd_build.utils.executors import WorkerPool
from c3vd_build.utils.types import Array

_logger = logging.getLogger(__name__)


def validate_raw_videos(videos: Mapping[str, RawVideo], workers: WorkerPool) -> dict[str, SourceVideo | BadInput]:
    """Return, for each video with poses, an error or the video with its lens and first frame determined."""
    jobs = ((name, _ValidationJob.from_video(video, video.poses)) for name, video in videos.items() if video.poses)
    results: dict[str, SourceVideo | BadInput] = {}
    for name, outcome in workers.run_jobs(_run_validation_job, jobs):
        results[name] = outcome if isinstance(outcome, BadInput) else _apply_outcome(videos[name], outcome)
    return results


@dataclass(frozen=True)
class _ValidationJob:
    filesystem: FileSystem
    depth_files: dict[int, File]
    pairs: ValidationPairs
    poses: RawPoses
    calibration: Calibration
    is_release_unknown: bool

    @classmethod
    def from_video(cls, video: RawVideo, poses: RawPoses) -> Self:
        depth_frames = sorted(video.get_usable_frames(DEPTH.name))
        pairs = ValidationPairs.from_trajectory(depth_frames, poses.trajectory, video.provenance.jumps)
        depth_files = {frame: video.images[DEPTH.name][frame] for frame in pairs.frames}
        is_release_unknown = video.name.release is None
        return cls(video.filesystem, depth_files, pairs, poses, video.calibration, is_release_unknown)


@dataclass(frozen=True)
class _BestFit:
    """The lens and the first frame with the lowest reprojection error."""

    lens: Fisheye
    is_lens_confirmed: bool  # its error is clearly lower than that of the other release's lens
    first_frame: int
    is_first_frame_confirmed: bool


@dataclass(frozen=True)
class _ValidationOutcome:
    fit: _BestFit
    result: PoseValidationResult | None  # None if no frame pair has enough valid depth


def _run_validation_job(job: _ValidationJob) -> _ValidationOutcome | SourceUnavailableError:
    @cache
    def load_depth_m(frame: int) -> Array | None:
        try:
            data = read_file(job.filesystem, job.depth_files[frame])
            return decode_depth_m(decode_image(data, DEPTH, job.calibration, location=""))
        except SourceUnavailableError:
            raise
        except BadInput:
            return None  # the conversion reports this error if a row needs the frame

    try:
        fit = _find_best_fit(job, load_depth_pairs(job.pairs.quick, load_depth_m))
        if not fit.is_first_frame_confirmed:
            fit = _find_best_fit(job, load_depth_pairs(job.pairs.thorough, load_depth_m))
        hypothesis = PoseHypothesis(fit.lens, job.poses.world_from_camera, fit.first_frame)
        alternative_lenses = get_alternative_lenses(fit.lens)
        result = validate_poses(hypothesis, alternative_lenses, job.pairs, load_depth_m, job.poses.rotation_error)
    except SourceUnavailableError as error:
        return error
    return _ValidationOutcome(fit, result)


def _find_best_fit(job: _ValidationJob, depth_pairs: list[DepthPair]) -> _BestFit:
    """Select the lens, comparing each at its best first frame, and then the first frame for that lens."""
    lens = job.calibration.lens
    first_frames = job.poses.first_frame_candidates
    if not depth_pairs:
        return _BestFit(
            lens, is_lens_confirmed=False, first_frame=first_frames[0], is_first_frame_confirmed=len(first_frames) == 1
        )

    @cache
    def compute_errors_by_first_frame(candidate_lens: Fisheye) -> dict[int, float]:
        errors = {}
        for first_frame in first_frames:
            hypothesis = PoseHypothesis(candidate_lens, job.poses.world_from_camera, first_frame)
            errors[first_frame] = compute_reprojection_error(hypothesis, depth_pairs)
        return errors

    confirmed_lens = None
    if job.is_release_unknown and find_release_by_lens(lens):
        candidates = [lens, *get_alternative_lenses(lens).values()]
        errors_by_lens = {candidate: min(compute_errors_by_first_frame(candidate).values()) for candidate in candidates}
        confirmed_lens = _find_clear_minimum(errors_by_lens)
    if confirmed_lens and job.calibration.is_provisional:
        lens = confirmed_lens
    errors_by_first_frame = compute_errors_by_first_frame(lens)
    return _BestFit(
        lens,
        is_lens_confirmed=lens == confirmed_lens,
        first_frame=min(errors_by_first_frame, key=errors_by_first_frame.__getitem__),
        is_first_frame_confirmed=_find_clear_minimum(errors_by_first_frame) is not None,
    )


def _find_clear_minimum[Key](errors: Mapping[Key, float]) -> Key | None:
    """Return the key with the lowest error if every other error is at least MIN_ERROR_RATIO times as large."""
    best, *others = sorted(errors, key=errors.__getitem__)
    return best if all(errors[other] >= MIN_ERROR_RATIO * errors[best] for other in others) else None


def _apply_outcome(video: RawVideo, outcome: _ValidationOutcome) -> RawVideo | BadInput:
    fit, result, poses = outcome.fit, outcome.result, video.poses
    assert poses
    _logger.debug("%s: pose validation at first frame %d: %s", video.name.name, fit.first_frame, result)
    if result and result.has_failed:
        failure = describe_validation_failure(result, fit.first_frame)
        option = format_option("trust_poses", True) if video.trust_poses else _find_overriding_option(video, result)
        if option is None:
            return _create_validation_error(video, result, failure, fit.first_frame)
        notes = [*video.notes, f"{option} is applied, but {failure}"]
        video = replace(video, is_validation_overridden=video.trust_poses, notes=notes)
    if not fit.is_first_frame_confirmed:
        return create_ambiguous_first_frame_error(poses.location, video.name)

    release = video.release
    if fit.is_lens_confirmed:
        release = find_release_by_lens(fit.lens) or release
    if fit.lens == video.calibration.lens:
        calibration = replace(video.calibration, is_provisional=False)
    else:
        calibration = Calibration(fit.lens, "built in, selected by depth reprojection")
        _logger.debug("%s: the depth selects the built-in %s calibration", video.name.name, release.label)
    poses = replace(poses, first_frame_candidates=(fit.first_frame,))
    return replace(video, release=release, calibration=calibration, poses=poses)


def _find_overriding_option(video: RawVideo, result: PoseValidationResult) -> str | None:
    """Return the option that explicitly sets the value that the alternative hypothesis would change, if any."""
    change = result.alternative.change if result.alternative else None
    if change == "camera" and "intrinsics" in video.override_names:
        return format_option("intrinsics")
    if change == "shifted" and "first_frame" in video.override_names:
        return format_option("first_frame")
    return None


def _create_validation_error(video: RawVideo, result: PoseValidationResult, failure: str, first_frame: int) -> BadInput:
    """Return an error that names the file that is probably wrong. `failure` is the description of `result`."""
    assert video.poses
    alternative = result.alternative
    message = f"{video.poses.location}: {failure}"
    hint = RESTORE_HINT
    if alternative and alternative.change == "camera":
        if video.calibration.file_location:
            message = f"{video.calibration.file_location} is not the calibration of {video.location}: {failure}"
            hint = "Remove that file."
        else:
            message = f"{video.location} is named as a {video.release.label} video, but {failure}"
            hint = f"Correct its name, or pass its calibration with {format_option('intrinsics')}."
    elif alternative and alternative.change == "shifted":
        shifted_first_frame = first_frame + int(alternative.value)
        posed_frames = range(shifted_first_frame, shifted_first_frame + len(video.poses.world_from_camera))
        unposed_frames = [frame for frames in video.images.values() for frame in frames if frame not in posed_frames]
        if unposed_frames:
            message += f" With that offset, frame {min(unposed_frames)} has no pose."
        elif shifted_first_frame >= 0:
            hint = f"Restore the original file, or pass {format_option('first_frame', shifted_first_frame)}."
    return BadInput(message, f"{hint} {format_trust_poses_hint()}")
