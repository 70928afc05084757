"""The error of a trajectory's relative motion, by which alternative interpretations of it are compared."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from c3vd_build.evaluation.ground_truth import GroundTruthVideo
from c3vd_build.evaluation.pose.metrics import (
    MIN_POSE_COUNT,
    compute_angles_degrees,
    compute_relative_poses,
    split_at_discontinuities,
)
from c3vd_build.utils.types import Array

_ROTATION_EPSILON_DEGREES = 0.1  # keeps the rotation error finite if neither camera rotates
_MIN_TRANSLATION_MM = 1e-6


class MotionError(NamedTuple):
    """Relative errors, from 0 to 1, of the motion over a quarter of the trajectory."""

    translation: float  # after the best positive scale
    rotation: float  # as a fraction of the sum of the true and the predicted rotation
    heading: float  # of the mean translation alone
    constant_translation: float  # of the best constant motion, for reference
    pose_count: float


def compute_motion_error(video: GroundTruthVideo, poses: Mapping[int, Array]) -> MotionError | None:
    """Compare the longest continuous segment with the ground truth. Return None if it is too short or stationary."""
    segments = split_at_discontinuities(video, sorted(filter(video.stored.has_pose, poses)))
    frames = max(segments, key=len, default=[])
    if len(frames) < MIN_POSE_COUNT:
        return None
    stride = max(1, len(frames) // 4)
    predicted = compute_relative_poses(np.array([poses[frame] for frame in frames]), stride)
    true = compute_relative_poses(video.get_poses_mm(frames), stride)

    translations, true_translations = predicted[:, :3, 3], true[:, :3, 3]
    if np.abs(true_translations).max() < _MIN_TRANSLATION_MM:
        return None
    true_heading = true_translations.mean(axis=0)
    constant_translations = np.broadcast_to(true_heading, translations.shape)

    rotations, true_rotations = predicted[:, :3, :3], true[:, :3, :3]
    residual_degrees = np.linalg.norm(compute_angles_degrees(true_rotations.swapaxes(1, 2) @ rotations))
    predicted_degrees = np.linalg.norm(compute_angles_degrees(rotations))
    true_degrees = np.linalg.norm(compute_angles_degrees(true_rotations))
    return MotionError(
        translation=_compute_relative_residual(translations, true_translations),
        rotation=float(residual_degrees / (predicted_degrees + true_degrees + _ROTATION_EPSILON_DEGREES)),
        heading=_compute_relative_residual(translations.mean(axis=0), true_heading),
        constant_translation=_compute_relative_residual(constant_translations, true_translations),
        pose_count=len(frames),
    )


def _compute_relative_residual(predicted: Array, true: Array) -> float:
    """Return the minimum of |true - scale * predicted| / |true| over all scales >= 0."""
    cosine = np.sum(predicted * true) / (np.linalg.norm(predicted) * np.linalg.norm(true) or 1)
    return float(np.sqrt(1 - np.clip(cosine, 0, 1) ** 2))
