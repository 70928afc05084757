"""Trajectory error metrics. Poses are N x 4 x 4 camera-to-world matrices, and distances are in the truth's unit."""

import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple, cast

import numpy as np

from c3vd_build.core.poses import compute_nearest_quaternion, invert_pose, scale_translations
from c3vd_build.core.triplet_sampler import split_into_segments
from c3vd_build.core.units import LENGTH_UNITS
from c3vd_build.evaluation.ground_truth import GroundTruthVideo
from c3vd_build.evaluation.predictions.trajectory_io import PredictedTrajectory
from c3vd_build.evaluation.protocol import Protocol
from c3vd_build.evaluation.result import PoseScores, PoseTable, average_metrics
from c3vd_build.utils.text import format_list
from c3vd_build.utils.types import Array

FRAME_ERRORS = ("ate_mm", "ate_all_mm", "ate_rigid_mm", "rotation_degrees")  # the metrics with a value per frame
MIN_POSE_COUNT = 3  # any two positions can be aligned exactly

_RMS_METRICS = (*FRAME_ERRORS, "rpe_mm", "rpe_degrees")
_MEAN_METRICS = ("snippet_ate_mm", "scale")
_SNIPPET_LENGTH = 5
_ORIENTATION_WEIGHT = 1e-11  # only breaks ties in the alignment


@dataclass(frozen=True)
class TrajectoryScore:
    """The metrics of one video's trajectory, and the details that the report and the CSV file show."""

    values: PoseScores
    true_positions_mm: Array  # N x 3
    aligned_positions_mm: Array  # M x 3, of the tracked frames
    has_discontinuities: bool
    errors_by_frame: dict[int, dict[str, float]]  # by frame index, then by the names in FRAME_ERRORS


class Sim3(NamedTuple):
    """A similarity transform from the predicted world to the true one."""

    scale: float
    rotation: Array  # 3 x 3
    predicted_centroid: Array
    true_centroid: Array

    def transform_positions(self, predicted: Array) -> Array:
        """Return the N x 3 positions of the poses `predicted` in the true world."""
        centered = predicted[:, :3, 3] - self.predicted_centroid
        return np.asarray(self.scale * centered @ self.rotation.T + self.true_centroid)


def score_trajectory(video: GroundTruthVideo, trajectory: PredictedTrajectory, protocol: Protocol) -> TrajectoryScore:
    """Align each continuous segment separately, and pool the errors of all segments."""
    poses = trajectory.get_world_from_cameras()
    mm_per_unit = protocol.pose_unit_mm or trajectory.declared_unit_mm or LENGTH_UNITS["m"].length_mm
    segments = split_at_discontinuities(video, video.posed_frames)
    errors: dict[str, list[float]] = defaultdict(list)
    errors_by_frame: dict[int, dict[str, float]] = defaultdict(dict)
    aligned_positions_mm = [np.empty((0, 3))]
    for frames in segments:
        if len(frames) < MIN_POSE_COUNT:
            continue
        tracked_frames = [frame for frame in frames if frame in poses]
        predicted = np.reshape([poses[frame] for frame in tracked_frames], (-1, 4, 4))
        predicted = scale_translations(predicted, mm_per_unit)

        interpolated = _interpolate_positions(frames, tracked_frames, predicted)
        true = video.get_poses_mm(frames)
        segment_errors = {"ate_all_mm": _compute_position_errors(interpolated, true, estimate_sim3(interpolated, true))}
        if len(tracked_frames) >= MIN_POSE_COUNT:
            true = video.get_poses_mm(tracked_frames)
            alignment = estimate_sim3(predicted, true)
            segment_errors |= _compute_tracked_errors(predicted, true, alignment)
            aligned_positions_mm.append(alignment.transform_positions(predicted))

        for metric, metric_errors in segment_errors.items():
            errors[metric] += metric_errors.tolist()
            if metric in FRAME_ERRORS:
                metric_frames = frames if metric == "ate_all_mm" else tracked_frames
                for frame, error in zip(metric_frames, metric_errors.tolist(), strict=True):
                    errors_by_frame[frame][metric] = error

    values = {metric: _compute_rms(errors[metric]) for metric in _RMS_METRICS}
    values |= {metric: float(np.mean(errors[metric])) if errors[metric] else None for metric in _MEAN_METRICS}
    values["tracked"] = sum(frame in poses for frame in video.posed_frames) / len(video.posed_frames)
    return TrajectoryScore(
        values=cast(PoseScores, values),
        true_positions_mm=video.get_poses_mm(video.posed_frames)[:, :3, 3],
        aligned_positions_mm=np.concatenate(aligned_positions_mm),
        has_discontinuities=len(segments) > 1,
        errors_by_frame=dict(errors_by_frame),
    )


def build_pose_table(scores: Mapping[str, TrajectoryScore]) -> PoseTable:
    videos = {name: score.values for name, score in scores.items()}
    return {"over_videos": cast(PoseScores, average_metrics(list(videos.values()))), "videos": videos}


def list_pose_notes(scores: Mapping[str, TrajectoryScore]) -> list[str]:
    """Return a note if the true poses have discontinuities."""
    names = format_list(name for name, score in scores.items() if score.has_discontinuities)
    return [f"The true poses have discontinuities, so each segment is aligned separately: {names}."] if names else []


def split_at_discontinuities(video: GroundTruthVideo, frames: list[int]) -> list[list[int]]:
    """Split `frames` into segments, since no relative pose or alignment may span a discontinuity of the true poses."""
    return split_into_segments(frames, video.stored.entry.jumps)


def estimate_sim3(predicted: Array, true: Array) -> Sim3:
    """Align the positions of `predicted` to those of `true` by Umeyama's least-squares method."""
    predicted_centroid = predicted[:, :3, 3].mean(axis=0)
    true_centroid = true[:, :3, 3].mean(axis=0)
    centered = predicted[:, :3, 3] - predicted_centroid
    covariance = (true[:, :3, 3] - true_centroid).T @ centered
    # Collinear positions leave the rotation about their line undetermined, so the camera orientations break the tie.
    weight = _ORIENTATION_WEIGHT * (np.linalg.norm(covariance) or 1)
    rotation = _project_to_rotation(covariance + weight * _correlate_orientations(predicted, true))
    sum_of_squares = np.sum(centered**2)
    scale = float(np.sum(rotation * covariance) / sum_of_squares) if sum_of_squares > 0 else 1.0
    return Sim3(scale, rotation, predicted_centroid, true_centroid)


def estimate_world_rotation(predicted: Array, true: Array) -> Array:
    """Align the orientations, since nearly collinear positions leave the rotation about their line arbitrary."""
    return _project_to_rotation(_correlate_orientations(predicted, true))


def compute_relative_poses(poses: Array, stride: int) -> Array:
    """Return pose `i + stride` in the coordinates of camera `i`, for each `i`."""
    return np.asarray(invert_pose(poses[:-stride]) @ poses[stride:])


def compute_angles_degrees(rotations: Array) -> Array:
    """Return the rotation angle of each matrix in an N x 3 x 3 array."""
    quaternions = compute_nearest_quaternion(rotations)
    half_angles = np.arctan2(np.linalg.norm(quaternions[:, :3], axis=1), quaternions[:, 3])
    return np.asarray(np.degrees(2 * half_angles))


def _correlate_orientations(predicted: Array, true: Array) -> Array:
    """Return the mean of each camera's true_from_predicted world rotation, which is not itself a rotation."""
    return np.asarray(np.mean(true[:, :3, :3] @ predicted[:, :3, :3].swapaxes(1, 2), axis=0))


def _project_to_rotation(matrix: Array) -> Array:
    """Return the rotation that is nearest to the 3 x 3 `matrix` in the Frobenius norm."""
    u, _, vt = np.linalg.svd(matrix)
    return np.asarray(u * [1, 1, np.sign(np.linalg.det(u @ vt))] @ vt)  # never a reflection


def _interpolate_positions(frames: list[int], tracked_frames: list[int], predicted: Array) -> Array:
    """Return poses for all `frames`: identity rotations, and linearly interpolated positions clamped at the ends."""
    poses = np.tile(np.eye(4), (len(frames), 1, 1))
    if tracked_frames:
        for axis in range(3):
            poses[:, axis, 3] = np.interp(frames, tracked_frames, predicted[:, axis, 3] - predicted[0, axis, 3])
    return poses


def _compute_tracked_errors(predicted: Array, true: Array, alignment: Sim3) -> dict[str, Array]:
    world_rotation = estimate_world_rotation(predicted, true)
    rotation_residuals = true[:, :3, :3].swapaxes(1, 2) @ world_rotation @ predicted[:, :3, :3]
    predicted_steps = scale_translations(compute_relative_poses(predicted, 1), alignment.scale)
    step_residuals = invert_pose(compute_relative_poses(true, 1)) @ predicted_steps
    return {
        "ate_mm": _compute_position_errors(predicted, true, alignment),
        "ate_rigid_mm": _compute_position_errors(predicted, true, alignment._replace(scale=1.0)),
        "rotation_degrees": compute_angles_degrees(rotation_residuals),
        "rpe_mm": np.linalg.norm(step_residuals[:, :3, 3], axis=1),
        "rpe_degrees": compute_angles_degrees(step_residuals[:, :3, :3]),
        "snippet_ate_mm": _compute_snippet_errors(predicted, true),
        "scale": np.full(len(true), alignment.scale),
    }


def _compute_position_errors(predicted: Array, true: Array, alignment: Sim3) -> Array:
    return np.asarray(np.linalg.norm(alignment.transform_positions(predicted) - true[:, :3, 3], axis=1))


def _compute_snippet_errors(predicted: Array, true: Array) -> Array:
    """Return SfMLearner's ATE of each five-pose snippet, in its first camera's coordinates and at its best scale."""
    offsets = _compute_snippet_offsets(predicted)
    true_offsets = _compute_snippet_offsets(true)
    scales = np.sum(offsets * true_offsets, axis=1) / np.sum(offsets**2, axis=1).clip(np.finfo(float).tiny)
    return np.asarray(np.linalg.norm(scales[:, None] * offsets - true_offsets, axis=1) / _SNIPPET_LENGTH)


def _compute_snippet_offsets(poses: Array) -> Array:
    """Return one row per snippet, with the positions of its later cameras relative to its first."""
    snippet_count = max(0, len(poses) - _SNIPPET_LENGTH + 1)
    strides = range(1, _SNIPPET_LENGTH)
    return np.hstack([compute_relative_poses(poses, stride)[:snippet_count, :3, 3] for stride in strides])


def _compute_rms(errors: list[float]) -> float | None:
    return math.sqrt(np.mean(np.square(errors))) if errors else None
