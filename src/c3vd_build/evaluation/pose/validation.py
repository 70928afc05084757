"""Detection of a wrong pose convention or unit, and of lost tracking.

ATE does not reveal a wrong convention: a straight trajectory aligns well even if inverted.
"""

import logging
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from c3vd_build.config.options import RELATIVE_CONVENTIONS, PoseConvention
from c3vd_build.core.units import LENGTH_UNITS
from c3vd_build.errors import BadInput, format_option
from c3vd_build.evaluation.ground_truth import GroundTruth
from c3vd_build.evaluation.pose.metrics import MIN_POSE_COUNT, TrajectoryScore
from c3vd_build.evaluation.pose.motion import MotionError, compute_motion_error
from c3vd_build.evaluation.predictions.trajectory_io import PredictedTrajectory, parse_w_first_poses
from c3vd_build.evaluation.protocol import Protocol
from c3vd_build.utils.text import format_list

_logger = logging.getLogger(__name__)

_MAX_ERROR_RATIO = 1 / 2  # of an alternative's error to the baseline's
_MIN_ERROR_REDUCTION = 0.1
_MAX_TRANSLATION_ERROR = 0.5
_MAX_ROTATION_ERROR = 0.3
_RELIABLE_POSE_COUNT = 10
_EXACT_HEADING_ERROR = 0.12  # one random direction in 280 is this close to a fixed one
_MAX_RATIO_TO_CONSTANT_MOTION = 0.8
_TIE_MARGIN = 0.2  # in the sum of the translation and rotation errors

# Scales that suggest millimeters read as meters. A monocular method's scale is arbitrary, so few are refused.
_SUSPICIOUS_SCALE_RANGE = (1 / 5000, 1 / 200)
_REFUSED_SCALE_RANGE = (1 / 1250, 1 / 800)
_MAX_RELATIVE_ATE = 0.5  # of the true positions' spread; the best scale of a worse fit shrinks toward 0

# From the most to the least likely.
_CONVENTION_DESCRIPTIONS: dict[PoseConvention, str] = {
    "cam2world": "camera-to-world",
    "world2cam": "world-to-camera",
    "opengl": "in OpenGL axes (y up, z backward)",
    "curr2next": "transforms from each frame's camera to the next frame's",
    "next2curr": "transforms from the next frame's camera to each frame's",
}


class _Hypothesis(NamedTuple):
    """An alternative way to interpret a predicted trajectory."""

    convention: PoseConvention | None = None  # None keeps the trajectory's convention
    is_w_first: bool = False  # whether the quaternions are qw qx qy qz


class _Evidence(NamedTuple):
    """The errors with and without a hypothesis, averaged over videos."""

    hypothesis: _Hypothesis
    baseline: MotionError
    alternative: MotionError
    video_count: int

    @property
    def total_error(self) -> float:
        return self.alternative.translation + self.alternative.rotation


def validate_pose_convention(
    truth: GroundTruth, protocol: Protocol, trajectories: Mapping[str, PredictedTrajectory]
) -> list[str]:
    """Raise BadInput if an alternative hypothesis fits the true motion clearly better.

    Return a warning instead if the fit may be coincidental, or if the caller set `poses` explicitly.
    """
    candidates = list(filter(_is_clearly_better, _collect_evidence(truth, trajectories)))
    if not candidates:
        return []
    min_error = min(evidence.total_error for evidence in candidates)
    best, *ties = (evidence for evidence in candidates if evidence.total_error < min_error + _TIE_MARGIN)
    message = _format_evidence(best, ties)
    if protocol.convention or all(map(_is_possibly_coincidental, candidates)):
        return [message]
    convention = next(iter(trajectories.values())).convention
    raise BadInput(message, f"To score the poses unchanged, pass {format_option('poses', convention)}.")


def validate_pose_unit(
    protocol: Protocol, trajectories: Mapping[str, PredictedTrajectory], scores: Mapping[str, TrajectoryScore]
) -> list[str]:
    """Raise BadInput if trajectories with no stated unit fit the ground truth in millimeters.

    Return a warning instead if the scale is only roughly that, if the fit is poor, or if `pose_unit` is meters.
    """
    scales, relative_ates = [], []
    for name, score in scores.items():
        scale, ate_mm = score.values["scale"], score.values["ate_mm"]
        unit_mm = protocol.pose_unit_mm or trajectories[name].declared_unit_mm
        if scale and ate_mm is not None and unit_mm in (None, LENGTH_UNITS["m"].length_mm):
            scales.append(scale)
            relative_ates.append(ate_mm / (np.linalg.norm(score.true_positions_mm.std(axis=0)) or 1))
    scale = float(np.median(scales)) if scales else 1.0
    if not _SUSPICIOUS_SCALE_RANGE[0] < scale < _SUSPICIOUS_SCALE_RANGE[1]:
        return []

    message = (
        f"In meters, the trajectories are {1 / scale:,.0f} times too long, so ate_rigid_mm is not meaningful. "
        f"If they are in millimeters, pass {format_option('pose_unit', 'mm')}."
    )
    is_metric = _REFUSED_SCALE_RANGE[0] < scale < _REFUSED_SCALE_RANGE[1]
    if is_metric and np.median(relative_ates) < _MAX_RELATIVE_ATE and protocol.pose_unit_mm is None:
        raise BadInput(message, f"If their scale is arbitrary, pass {format_option('pose_unit', 'm')}.")
    return [message]


def list_tracking_warnings(scores: Mapping[str, TrajectoryScore]) -> list[str]:
    """Return warnings on the videos that have only `ate_all_mm` and `tracked`, since the other means omit them."""
    warnings = []
    unaligned = {name: score.values["tracked"] for name, score in scores.items() if score.values["ate_mm"] is None}
    if names := [name for name, tracked in unaligned.items() if not tracked]:
        warnings.append(
            f"The trajectory is empty or has no pose for any scored frame: {format_list(names)}. "
            "ate_all_mm is that of a stationary camera, and the means of the other errors omit each such video."
        )
    if names := [name for name, tracked in unaligned.items() if tracked]:
        warnings.append(
            f"No continuous segment has {MIN_POSE_COUNT} tracked frames: {format_list(names)}. "
            "The means of all errors but ate_all_mm omit each such video."
        )
    return warnings


def _collect_evidence(truth: GroundTruth, trajectories: Mapping[str, PredictedTrajectory]) -> Iterator[_Evidence]:
    error_pairs: dict[_Hypothesis, list[tuple[MotionError, MotionError]]] = defaultdict(list)
    for name, trajectory in trajectories.items():
        video = truth.videos[name]
        baseline = compute_motion_error(video, trajectory.get_world_from_cameras())
        if baseline is None:
            continue
        for hypothesis in _list_hypotheses(trajectory):
            poses = _apply_hypothesis(trajectory, hypothesis).get_world_from_cameras()
            alternative = compute_motion_error(video, poses)
            error_pairs[hypothesis].append((baseline, alternative or baseline))

    for hypothesis, pairs in error_pairs.items():
        baseline_means, alternative_means = np.mean(pairs, axis=0).tolist()
        evidence = _Evidence(hypothesis, MotionError(*baseline_means), MotionError(*alternative_means), len(pairs))
        _logger.debug("Tested an alternative pose convention: %s", evidence)
        yield evidence


def _list_hypotheses(trajectory: PredictedTrajectory) -> list[_Hypothesis]:
    """Return the alternatives to the trajectory's convention, the most likely first."""
    is_relative = trajectory.convention in RELATIVE_CONVENTIONS
    hypotheses = [
        _Hypothesis(convention)
        for convention in _CONVENTION_DESCRIPTIONS
        if convention != trajectory.convention and (convention in RELATIVE_CONVENTIONS) == is_relative
    ]
    if trajectory.quaternion_poses is not None:
        hypotheses.append(_Hypothesis(is_w_first=True))
        if trajectory.convention != "world2cam":
            hypotheses.append(_Hypothesis("world2cam", is_w_first=True))
    return hypotheses


def _apply_hypothesis(trajectory: PredictedTrajectory, hypothesis: _Hypothesis) -> PredictedTrajectory:
    matrices = trajectory.matrices
    if hypothesis.is_w_first:
        assert trajectory.quaternion_poses is not None
        matrices = parse_w_first_poses(trajectory.quaternion_poses)
    return replace(trajectory, matrices=matrices, convention=hypothesis.convention or trajectory.convention)


def _is_clearly_better(evidence: _Evidence) -> bool:
    baseline, alternative = evidence.baseline, evidence.alternative
    # A few poses, or a translation that the rotations do not confirm, may fit by chance, so the limit is lower.
    confidence = math.sqrt(min(1, alternative.pose_count * evidence.video_count / _RELIABLE_POSE_COUNT))
    max_translation_error = _MAX_TRANSLATION_ERROR * confidence * (1 - alternative.rotation / 2)
    has_better_translation = _is_clearly_lower(alternative.translation, baseline.translation)
    # Two mistakes, such as world-to-camera and w first, may cancel in the translations of a straight trajectory.
    has_better_rotation = (
        _is_clearly_lower(alternative.rotation, baseline.rotation)
        and alternative.rotation <= _MAX_ROTATION_ERROR
        and alternative.translation <= baseline.translation
    )
    return alternative.translation <= max_translation_error and (has_better_translation or has_better_rotation)


def _is_clearly_lower(error: float, baseline_error: float) -> bool:
    return error <= min(_MAX_ERROR_RATIO * baseline_error, baseline_error - _MIN_ERROR_REDUCTION)


def _is_possibly_coincidental(evidence: _Evidence) -> bool:
    """Return whether neither rotations, curvature nor an exact heading support the hypothesis.

    If the true trajectory is straight, any straight prediction roughly fits some hypothesis.
    """
    alternative = evidence.alternative
    return (
        alternative.rotation >= _MAX_ERROR_RATIO * evidence.baseline.rotation
        and alternative.translation >= _MAX_RATIO_TO_CONSTANT_MOTION * alternative.constant_translation
        and alternative.heading > _EXACT_HEADING_ERROR
    )


def _format_evidence(best: _Evidence, ties: Sequence[_Evidence]) -> str:
    baseline, alternative = best.baseline, best.alternative
    sentences = [
        f"The predicted poses appear to be {_format_hypothesis(best.hypothesis)}.",
        f"With that convention, the relative translation error is {alternative.translation:.0%} "
        f"instead of {baseline.translation:.0%}, and the rotation error is {alternative.rotation:.0%} "
        f"instead of {baseline.rotation:.0%}.",
    ]
    for index, tie in enumerate(ties):
        prefix = "Or they may be" if index else "The trajectory is nearly straight, so they may equally be"
        sentences.append(f"{prefix} {_format_hypothesis(tie.hypothesis)}.")
    return " ".join(sentences)


def _format_hypothesis(hypothesis: _Hypothesis) -> str:
    """Return a description of `hypothesis`, followed by the fix."""
    if hypothesis.convention is None:
        return "stored with w first: save each quaternion as qx qy qz qw"
    description = _CONVENTION_DESCRIPTIONS[hypothesis.convention]
    fix = f"pass {format_option('poses', hypothesis.convention)}"
    if hypothesis.is_w_first:
        return f"{description} with w first, as in COLMAP: save each quaternion as qx qy qz qw, and {fix}"
    return f"{description}: {fix}"
