"""Comparison of a video's poses and camera with alternative hypotheses, by depth reprojection error.

A fixed threshold is not sufficient: correct poses with inexact rotations can have as large an error as wrong poses.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from c3vd_build.core.cameras import Camera
from c3vd_build.core.poses import Trajectory, compute_orthonormality_errors
from c3vd_build.utils.types import Array

HypothesisChange = Literal["shifted", "scaled", "inverted", "transposed", "reversed", "camera"]

MIN_ERROR_RATIO = 3  # the factor by which a hypothesis must reduce the error to be preferred

_SAMPLE_COUNT = 400
_MAX_SHIFT_FRAMES = 60
_MIN_OVERLAP_FRACTION = 0.1  # of a pair's samples
_MIN_PAIR_FRACTION = 1 / 3  # of the pairs, which a shifted alternative must have poses for
_MIN_ERROR_M = 5e-7  # smaller errors are quantization noise
_MAX_RELATIVE_ERROR = 0.01  # an alternative with a larger error, as a fraction of the depth, is rejected


@dataclass(frozen=True)
class DepthPair:
    """Sampled pixels (u, v) of `frame` with their depth, and the depth image of `other_frame`.

    Depth is in meters, with 0 where it is invalid.
    """

    frame: int
    other_frame: int
    u: Array
    v: Array
    depth: Array
    other_depth: Array

    @property
    def median_depth_m(self) -> float:
        return float(np.median(self.depth))


@dataclass(frozen=True)
class PoseHypothesis:
    """One interpretation of a video's calibration and poses."""

    camera: Camera
    world_from_camera: Array  # n x 4 x 4, in meters; the rotations may not be orthonormal
    first_frame: int

    def has_poses_for(self, pair: DepthPair) -> bool:
        frames = range(self.first_frame, self.first_frame + len(self.world_from_camera))
        return pair.frame in frames and pair.other_frame in frames

    def get_poses(self, pair: DepthPair) -> Array:
        """Return the pair's 2 x 4 x 4 matrices. Out-of-range frames are clipped: check `has_poses_for` first."""
        indices = np.array([pair.frame, pair.other_frame]) - self.first_frame
        return np.asarray(self.world_from_camera.take(indices, axis=0, mode="clip"))


@dataclass(frozen=True)
class AlternativeHypothesis:
    """A change to the baseline hypothesis, and the reprojection errors with and without it."""

    change: HypothesisChange
    value: float | str  # the offset added to first_frame, the scale factor, or the camera's name; otherwise 0
    error_m: float
    baseline_error_m: float  # on the same pairs


def load_depth_pairs(
    frame_pairs: Sequence[tuple[int, int]], load_depth: Callable[[int], Array | None]
) -> list[DepthPair]:
    """Load the `frame_pairs` whose depth is readable and has enough valid pixels."""
    pairs = []
    for frame, other_frame in frame_pairs:
        depth, other_depth = load_depth(frame), load_depth(other_frame)
        if depth is None or other_depth is None:
            continue
        pixels = np.random.default_rng(0).integers(depth.size, size=4 * _SAMPLE_COUNT)
        v, u = np.divmod(pixels[depth.take(pixels) > 0][:_SAMPLE_COUNT], depth.shape[1])
        if len(u) >= _MIN_OVERLAP_FRACTION * _SAMPLE_COUNT:
            pairs.append(DepthPair(frame, other_frame, u, v, depth[v, u].astype(float), other_depth))
    return pairs


def compute_pair_errors(candidate: PoseHypothesis, pairs: Sequence[DepthPair]) -> Array:
    """Return each pair's median error in meters: the lower of those with raw and with orthonormalized matrices."""
    errors = []
    for pair in pairs:
        raw_poses = candidate.get_poses(pair)
        rigid_poses = Trajectory.from_matrices(0, raw_poses).get_world_from_camera([0, 1])
        errors.append(_compute_median_errors(candidate.camera, pair, np.array([raw_poses, rigid_poses])).min())
    return np.array(errors)


def compute_reprojection_error(candidate: PoseHypothesis, pairs: Sequence[DepthPair]) -> float:
    """Return the geometric mean of the pairs' errors, in meters."""
    return float(_compute_geometric_mean(compute_pair_errors(candidate, pairs)))


def find_best_alternative(
    baseline: PoseHypothesis, other_cameras: Mapping[str, Camera], pairs: Sequence[DepthPair]
) -> AlternativeHypothesis | None:
    """Return the alternative that reduces the error of `baseline` by the largest factor.

    Return None unless one reduces it by MIN_ERROR_RATIO and also has a small error relative to the depth.
    """
    if not pairs:
        return None
    baseline_errors = compute_pair_errors(baseline, pairs)
    baseline_error_m = float(_compute_geometric_mean(baseline_errors))
    if baseline_error_m < MIN_ERROR_RATIO * _MIN_ERROR_M:
        return None

    def evaluate_change(
        change: HypothesisChange, value: float | str, candidate: PoseHypothesis
    ) -> AlternativeHypothesis:
        return AlternativeHypothesis(change, value, compute_reprojection_error(candidate, pairs), baseline_error_m)

    matrices = baseline.world_from_camera
    transposed = matrices.copy()
    transposed[:, :3, :3] = matrices[:, :3, :3].swapaxes(-1, -2)
    alternatives = [
        *_generate_shifted_alternatives(baseline, pairs, baseline_errors),
        *_generate_scaled_alternatives(baseline, pairs, baseline_error_m),
        *(evaluate_change("camera", name, replace(baseline, camera=camera)) for name, camera in other_cameras.items()),
        evaluate_change("inverted", 0, replace(baseline, world_from_camera=np.linalg.inv(matrices))),
        evaluate_change("transposed", 0, replace(baseline, world_from_camera=transposed)),
        evaluate_change("reversed", 0, replace(baseline, world_from_camera=matrices[::-1])),
    ]

    # In a smooth tube, rotation alone also has a small error, so an alternative must improve on that too.
    rotation_only = matrices.copy()
    rotation_only[:, :3, 3] = 0
    rotation_only_error_m = compute_reprojection_error(replace(baseline, world_from_camera=rotation_only), pairs)
    median_depth_m = float(np.median([pair.median_depth_m for pair in pairs]))
    max_error_m = min(_MAX_RELATIVE_ERROR * median_depth_m, rotation_only_error_m / MIN_ERROR_RATIO)
    accepted = [
        alternative
        for alternative in alternatives
        if alternative.error_m <= min(max_error_m, alternative.baseline_error_m / MIN_ERROR_RATIO)
    ]
    return max(accepted, key=lambda alternative: alternative.baseline_error_m / alternative.error_m, default=None)


def _generate_shifted_alternatives(
    baseline: PoseHypothesis, pairs: Sequence[DepthPair], baseline_errors: Array
) -> Iterator[AlternativeHypothesis]:
    """Yield the alternatives with another first frame, each evaluated on the pairs for which it has poses."""
    max_shift = min(_MAX_SHIFT_FRAMES, len(baseline.world_from_camera))
    shifts = [shift for shift in range(-max_shift, max_shift + 1) if shift]
    candidates = [replace(baseline, first_frame=baseline.first_frame + shift) for shift in shifts]
    errors_by_pair = []
    for pair in pairs:
        poses = np.array([candidate.get_poses(pair) for candidate in candidates])
        errors_by_pair.append(_compute_median_errors(baseline.camera, pair, poses))
    errors = np.array(errors_by_pair)
    for shift, candidate, candidate_errors in zip(shifts, candidates, errors.T, strict=True):
        has_poses = np.array([candidate.has_poses_for(pair) for pair in pairs])
        if has_poses.sum() >= _MIN_PAIR_FRACTION * len(pairs):
            error_m = float(_compute_geometric_mean(candidate_errors[has_poses]))
            baseline_error_m = float(_compute_geometric_mean(baseline_errors[has_poses]))
            yield AlternativeHypothesis("shifted", shift, error_m, baseline_error_m)


def _generate_scaled_alternatives(
    baseline: PoseHypothesis, pairs: Sequence[DepthPair], baseline_error_m: float
) -> Iterator[AlternativeHypothesis]:
    """Yield the best translation scale in [0.001, 1000], from a coarse-to-fine grid search, if it is significant."""
    exponents, spacing = np.linspace(-3, 3, 37), 1 / 6
    for _ in range(4):
        errors = []
        for pair in pairs:
            poses = np.tile(baseline.get_poses(pair), (len(exponents), 1, 1, 1))
            poses[:, :, :3, 3] *= 10 ** exponents[:, None, None]
            errors.append(_compute_median_errors(baseline.camera, pair, poses))
        mean_errors = _compute_geometric_mean(np.array(errors))
        best_exponent = exponents[mean_errors.argmin()]
        exponents = best_exponent + np.linspace(-spacing, spacing, 9)
        spacing /= 4
    # Inexact rotations scale the scene slightly, and a factor within their error only compensates for that.
    if (
        abs(math.log(10**best_exponent))
        > 2 * compute_orthonormality_errors(baseline.world_from_camera[:, :3, :3]).max()
    ):
        yield AlternativeHypothesis("scaled", float(10**best_exponent), float(mean_errors.min()), baseline_error_m)


def _compute_geometric_mean(errors: Array) -> Array:
    """Average over the pairs (axis 0), so that no single pair dominates."""
    return np.asarray(np.exp(np.log(errors).mean(axis=0)))


def _compute_median_errors(camera: Camera, pair: DepthPair, poses: Array) -> Array:
    """Return the median depth error for each of the n x 2 x 4 x 4 camera-to-world `poses`, in meters.

    If the frames do not overlap, the error is the median depth. As in a ray caster, rays are transformed by the
    raw matrix, and depth is measured along its third column.
    """
    rotations = poses[..., :3, :3]
    depth_axes = (rotations.swapaxes(-1, -2) @ rotations)[..., 2:, :]
    rays = np.array(camera.rays(pair.u, pair.v))
    other_from_frame = np.linalg.solve(poses[:, 1], poses[:, 0])
    points = rays * (pair.depth / (depth_axes[:, 0] @ rays))
    points = other_from_frame[:, :3, :3] @ points + other_from_frame[:, :3, 3:]

    expected_depth = (depth_axes[:, 1] @ points)[:, 0]
    sampled_depth = _sample_depth(pair.other_depth, *camera.project(points[:, 0], points[:, 1], points[:, 2]))
    is_visible = (sampled_depth > 0) & (expected_depth > 0)
    sorted_errors = np.sort(np.where(is_visible, np.abs(sampled_depth - expected_depth), np.inf), axis=1)
    counts = is_visible.sum(axis=1)
    medians = sorted_errors[np.arange(len(poses)), counts // 2].clip(min=_MIN_ERROR_M)
    return np.asarray(np.where(counts >= _MIN_OVERLAP_FRACTION * len(pair.u), medians, pair.median_depth_m))


def _sample_depth(depth: Array, u: Array, v: Array) -> Array:
    """Interpolate inverse depth bilinearly, which is exact on a plane.

    Return the depth, or 0 outside the image and next to invalid depth.
    """
    height, width = depth.shape
    inside = (u >= 0) & (u < width - 1) & (v >= 0) & (v < height - 1)
    u, v = np.where(inside, u, 0), np.where(inside, v, 0)
    left, top = u.astype(np.intp), v.astype(np.intp)
    weight_u, weight_v = u - left, v - top
    corners = np.array([depth.take(top * width + left + offset) for offset in (0, 1, width, width + 1)])
    a, b, c, d = 1 / np.maximum(corners, 1e-9)
    inverse_depth = (a + (b - a) * weight_u) * (1 - weight_v) + (c + (d - c) * weight_u) * weight_v
    return np.asarray(np.where(inside & corners.all(axis=0), 1 / np.maximum(inverse_depth, 1e-9), 0))
