"""Detection of timestamps that were assigned to the wrong frames: 0.1 s may be three frames, or one at 10 Hz."""

import logging
import math
from collections.abc import Iterator, Mapping
from enum import Enum
from typing import NamedTuple

import numpy as np

from c3vd_build.errors import BadInput, format_option
from c3vd_build.evaluation.ground_truth import GroundTruth, GroundTruthVideo
from c3vd_build.evaluation.pose.motion import MotionError, compute_motion_error
from c3vd_build.evaluation.predictions.timestamps import Timestamps, match_frames, round_fps
from c3vd_build.evaluation.predictions.trajectory_io import PredictedTrajectory
from c3vd_build.evaluation.protocol import Protocol
from c3vd_build.utils.text import format_list
from c3vd_build.utils.types import Array

_logger = logging.getLogger(__name__)

_FRAME_STRIDES = (1, 2, 3, 4, 5, 6, 8, 10)  # of a method that numbers its input frames consecutively
_INTEGER_SECOND_FPS = 30  # whole seconds look like frame indices
_ERROR_FLOOR = 0.002  # smaller errors count as equal
_MAX_ERROR_RATIO = 0.4
_MAX_COMPONENT_RATIO = 1.25
_MAX_TRANSLATION_ERROR = 0.3
_MAX_ROTATION_ERROR = 0.2
_MAX_RATIO_TO_CONSTANT_MOTION = 0.5
_RELIABLE_POSE_COUNT = 20
_TIE_RATIO = 1.5  # an error within this factor of another is not clearly worse


class _Origin(Enum):
    """The frame of a file's earliest timestamp. The values are used in messages."""

    TIMESTAMP = "the timestamp's frame"
    FIRST_SCORED_FRAME = "the first scored frame"
    FIRST_VIDEO_FRAME = "the first frame of the video"


class _Clock(NamedTuple):
    """A hypothesis on how timestamps map to frame indices."""

    fps: float
    origin: _Origin


class _TimedTrajectory(NamedTuple):
    """A trajectory from a TUM file, with its error under the current assignment of frames."""

    video: GroundTruthVideo
    timestamps: Timestamps
    poses: dict[int, Array]  # by frame index, in the order of the timestamps
    error: MotionError

    @property
    def frame_stride(self) -> int:
        first_frame = min(self.poses)
        return math.gcd(*(frame - first_frame for frame in self.poses))


class _Evidence(NamedTuple):
    """The errors with and without a hypothesis, averaged over videos."""

    clock: _Clock
    baseline: MotionError
    alternative: MotionError
    pose_count: float
    is_plausible: bool  # whether the timestamps alone suggest the hypothesis

    @property
    def translation_ratio(self) -> float:
        return (self.alternative.translation + _ERROR_FLOOR) / (self.baseline.translation + _ERROR_FLOOR)

    @property
    def rotation_ratio(self) -> float:
        return (self.alternative.rotation + _ERROR_FLOOR) / (self.baseline.rotation + _ERROR_FLOOR)

    @property
    def error_ratio(self) -> float:
        return self.translation_ratio * self.rotation_ratio

    @property
    def confidence(self) -> float:
        """The factor that lowers the error limits for a few poses, which may fit by chance."""
        return math.sqrt(min(1, self.pose_count / _RELIABLE_POSE_COUNT))


def validate_timestamps(
    truth: GroundTruth, protocol: Protocol, trajectories: Mapping[str, PredictedTrajectory]
) -> list[str]:
    """Raise BadInput if the poses clearly fit the true motion better at another frame rate or from another frame.

    Return a warning instead if the caller set `pose_fps`. Without `pose_fps`, also return one if the poses cannot
    rule out a plausible alternative, or if only their rotations fit another alternative clearly better.
    """
    if protocol.pose_fps and trajectories and not any(trajectory.timestamps for trajectory in trajectories.values()):
        return [f"{format_option('pose_fps')} has no effect, since no trajectory is a TUM file."]
    timed_trajectories = list(_select_timed_trajectories(truth, trajectories))
    evidence_list = list(_collect_evidence(timed_trajectories))
    if not evidence_list:
        return []

    paths = format_list((timed.timestamps.path for timed in timed_trajectories), 3)
    current_fps = timed_trajectories[0].timestamps.fps
    description = f"The timestamps in {paths} were read at {current_fps:g} fps"
    keep_option = format_option("pose_fps", round_fps(current_fps))
    if candidates := list(filter(_is_clearly_better, evidence_list)):
        best = _select_best_evidence(candidates)
        baseline, alternative = best.baseline, best.alternative
        message = (
            f"{description}, but the poses fit other frames clearly better: the relative translation error is "
            f"{alternative.translation:.1%} instead of {baseline.translation:.1%}, and the rotation error is "
            f"{alternative.rotation:.1%} instead of {baseline.rotation:.1%}. {_format_fix(best.clock)}"
        )
        if protocol.pose_fps:
            return [message]
        raise BadInput(message, f"To score the poses unchanged, pass {keep_option}.")

    if protocol.pose_fps:
        return []

    ties = [evidence for evidence in evidence_list if evidence.is_plausible and evidence.error_ratio < _TIE_RATIO]
    if ties:
        fix = _format_fix(ties[0].clock)
        return [f"{description}, but the poses do not rule out other frames. {fix} Otherwise, pass {keep_option}."]

    # A model that underestimates every rotation also fits a lower rate, so this evidence is not an error.
    has_missing_poses = any(set(timed.video.posed_frames) - set(timed.poses) for timed in timed_trajectories)
    if has_missing_poses and (candidates := list(filter(_has_better_rotation, evidence_list))):
        best = _select_best_evidence(candidates)
        return [
            f"{description}, but the rotations fit other frames better: the rotation error is "
            f"{best.alternative.rotation:.1%} instead of {best.baseline.rotation:.1%}. "
            f"{_format_fix(best.clock)} Otherwise, pass {keep_option}."
        ]
    return []


def _select_best_evidence(candidates: list[_Evidence]) -> _Evidence:
    """Return the first, most likely candidate whose `error_ratio` is not clearly above the minimum."""
    min_ratio = min(evidence.error_ratio for evidence in candidates)
    return next(evidence for evidence in candidates if evidence.error_ratio <= _TIE_RATIO * min_ratio)


def _select_timed_trajectories(
    truth: GroundTruth, trajectories: Mapping[str, PredictedTrajectory]
) -> Iterator[_TimedTrajectory]:
    for name, trajectory in trajectories.items():
        if trajectory.timestamps:
            video, poses = truth.videos[name], trajectory.get_world_from_cameras()
            if error := compute_motion_error(video, poses):
                yield _TimedTrajectory(video, trajectory.timestamps, poses, error)


def _collect_evidence(timed_trajectories: list[_TimedTrajectory]) -> Iterator[_Evidence]:
    """Test each clock that is valid for every file, since one method wrote them all. The most likely comes first."""
    rates = dict.fromkeys(fps for timed in timed_trajectories for fps in _list_frame_rates(timed))
    for clock in (_Clock(fps, origin) for origin in _Origin for fps in rates):
        assignments = [(timed, frames) for timed in timed_trajectories if (frames := _assign_frames(timed, clock))]
        if len(assignments) < len(timed_trajectories):
            continue
        if all(frames == list(timed.poses) for timed, frames in assignments):
            continue
        error_pairs = []
        for timed, frames in assignments:
            alternative = compute_motion_error(timed.video, dict(zip(frames, timed.poses.values(), strict=True)))
            error_pairs.append((timed.error, alternative or timed.error))
        baseline, alternative = (MotionError(*means) for means in np.mean(error_pairs, axis=0).tolist())
        pose_count = len(assignments) * min(baseline.pose_count, alternative.pose_count)
        is_plausible = all(_is_plausible(timed, clock, frames) for timed, frames in assignments)
        evidence = _Evidence(clock, baseline, alternative, pose_count, is_plausible)
        _logger.debug("Tested an alternative clock: %s", evidence)
        yield evidence


def _list_frame_rates(timed: _TimedTrajectory) -> list[float]:
    """Return the current rate, and those at which the closest timestamps are a common number of frames apart."""
    current_fps = timed.timestamps.fps
    strides = (timed.video.step, *_FRAME_STRIDES)
    rates = [current_fps, *(current_fps * stride / timed.frame_stride for stride in strides), _INTEGER_SECOND_FPS]
    return [round_fps(fps) for fps in rates if fps >= 1 or fps == current_fps]


def _assign_frames(timed: _TimedTrajectory, clock: _Clock) -> list[int] | None:
    """Return the frame of each timestamp under `clock`, or None unless all are distinct frames of the video."""
    video, times = timed.video, timed.timestamps.values
    if clock.origin is _Origin.TIMESTAMP:
        return match_frames(times * clock.fps, video)
    first_frame = video.posed_frames[0] if clock.origin is _Origin.FIRST_SCORED_FRAME else video.all_frames[0]
    return match_frames(first_frame + (times - times.min()) * clock.fps, video)


def _is_plausible(timed: _TimedTrajectory, clock: _Clock, frames: list[int]) -> bool:
    """Return whether `frames` are exactly the scored frames, or else consecutive scored frames or whole seconds."""
    scored_frames = set(timed.video.posed_frames)
    if set(frames) == scored_frames:
        return True
    if clock.origin is not _Origin.TIMESTAMP or len(scored_frames & set(frames)) < len(
        scored_frames & set(timed.poses)
    ):
        return False
    is_consecutive = bool(np.diff(sorted(frames)).min() == timed.video.step)
    return is_consecutive or (timed.timestamps.fps, clock.fps) == (1, _INTEGER_SECOND_FPS)


def _is_clearly_better(evidence: _Evidence) -> bool:
    alternative, confidence = evidence.alternative, evidence.confidence
    # A straight prediction fits any straighter part of the true trajectory, so the fit must explain its variation.
    max_translation_error = min(
        _MAX_TRANSLATION_ERROR, _MAX_RATIO_TO_CONSTANT_MOTION * alternative.constant_translation
    )
    has_better_translation = alternative.translation + _ERROR_FLOOR <= confidence * max_translation_error
    # At constant velocity the scale alignment hides a wrong rate, but rotations have no scale. A model that
    # underestimates every rotation fits some lower rate too, so this evidence only counts for a plausible one.
    has_better_rotation = (
        evidence.is_plausible
        and alternative.rotation <= confidence * _MAX_ROTATION_ERROR
        and alternative.translation <= confidence * _MAX_TRANSLATION_ERROR
        and evidence.rotation_ratio <= _MAX_ERROR_RATIO
    )
    return (
        evidence.error_ratio <= confidence * _MAX_ERROR_RATIO
        and max(evidence.translation_ratio, evidence.rotation_ratio) <= _MAX_COMPONENT_RATIO
        and (has_better_translation or has_better_rotation)
    )


def _has_better_rotation(evidence: _Evidence) -> bool:
    """Return whether the rotations fit clearly better, and the translations, however noisy, not clearly worse."""
    return (
        evidence.alternative.rotation <= evidence.confidence * _MAX_ROTATION_ERROR
        and evidence.rotation_ratio <= evidence.confidence * _MAX_ERROR_RATIO
        and evidence.translation_ratio <= _MAX_COMPONENT_RATIO
    )


def _format_fix(clock: _Clock) -> str:
    option = format_option("pose_fps", clock.fps)
    if clock.origin is _Origin.TIMESTAMP:
        return f"If a timestamp is the frame index / {clock.fps:g}, pass {option}."
    return (
        f"If the first pose is for {clock.origin.value}, add a constant to the timestamps so that each is "
        f"its frame index / {clock.fps:g}, and pass {option}."
    )
