"""Validation of a video's poses and lens against its depth, shared by the build and `verify`."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import compress
from typing import Self

import numpy as np

from c3vd_build.core import pose_hypotheses
from c3vd_build.core.cameras import Camera
from c3vd_build.core.pose_hypotheses import AlternativeHypothesis, DepthPair, PoseHypothesis
from c3vd_build.core.poses import Trajectory, compute_orthonormality_errors
from c3vd_build.core.triplet_sampler import spans_discontinuity
from c3vd_build.utils.text import format_count
from c3vd_build.utils.types import Array

_logger = logging.getLogger(__name__)

FramePairs = list[tuple[int, int]]
DepthLoader = Callable[[int], Array | None]  # returns a frame's depth in meters, or None if it is unreadable


_QUICK_PAIR_COUNT = 3
_THOROUGH_PAIR_COUNT = 12
_MAX_PAIR_STRIDE = 8
_ROTATION_NOISE = 0.003  # as a fraction of the depth; allows for v2's inexact rotations
_MAX_RESIDUAL_FRACTION = 1 / 4  # correct poses have less than this fraction of the no-motion error


@dataclass(frozen=True)
class ValidationPairs:
    """The frame pairs on which a video is validated."""

    quick: FramePairs
    thorough: FramePairs  # loaded only to confirm a result of the quick pairs
    stationary: FramePairs  # detects a pose that was repeated to fill a gap, which the other pairs can miss

    @classmethod
    def from_trajectory(cls, frames: Sequence[int], trajectory: Trajectory, discontinuities: Sequence[int]) -> Self:
        """Select pairs from the ascending `frames` that have depth. No pair spans a discontinuity."""

        def filter_continuous(pairs: FramePairs) -> FramePairs:
            return [pair for pair in pairs if not spans_discontinuity(pair, discontinuities)]

        if len(frames) < 2:
            return cls([], [], [])
        return cls(
            filter_continuous(_sample_pairs_by_distance(frames, trajectory, _QUICK_PAIR_COUNT)),
            filter_continuous(_sample_pairs_by_distance(frames, trajectory, _THOROUGH_PAIR_COUNT)),
            filter_continuous(_find_stationary_pairs(frames, trajectory)),
        )

    @property
    def frames(self) -> set[int]:
        return {frame for pair in (*self.quick, *self.thorough, *self.stationary) for frame in pair}


@dataclass(frozen=True)
class PoseValidationResult:
    """The result of `validate_poses`. It is inconclusive without overlap and a view change."""

    alternative: AlternativeHypothesis | None  # has a significantly lower error
    inconsistent_pair: tuple[int, int] | None  # frames whose change in depth the poses do not explain
    has_overlap: bool
    has_view_change: bool
    error_m: float
    no_motion_error_m: float

    @property
    def has_failed(self) -> bool:
        return bool(self.alternative or self.inconsistent_pair)


def validate_poses(
    hypothesis: PoseHypothesis,
    other_cameras: Mapping[str, Camera],
    validation_pairs: ValidationPairs,
    load_depth: DepthLoader,
    rotation_error: float,
) -> PoseValidationResult | None:
    """Validate poses by depth reprojection error. Return None if no frame pair has enough valid depth.

    `rotation_error` is the orthonormality error of the raw matrices, which `hypothesis` may have orthonormalized.
    """
    load_depth = cache(load_depth)
    pairs = pose_hypotheses.load_depth_pairs(validation_pairs.quick, load_depth)
    if not pairs:
        return None
    alternative = pose_hypotheses.find_best_alternative(hypothesis, other_cameras, pairs)
    # Orthonormalization adds error, which an alternative may cancel by chance.
    rotation_correction = rotation_error - compute_orthonormality_errors(hypothesis.world_from_camera[:, :3, :3]).max()
    if alternative and alternative.baseline_error_m < rotation_correction * pairs[0].median_depth_m:
        alternative = None
    if alternative:  # one of many alternatives can fit a few pairs by chance, so confirm it on more
        _logger.debug("Confirming %s on %d frame pairs", alternative, len(validation_pairs.thorough))
        thorough_pairs = pose_hypotheses.load_depth_pairs(validation_pairs.thorough, load_depth)
        alternative = pose_hypotheses.find_best_alternative(hypothesis, other_cameras, thorough_pairs)

    pairs += pose_hypotheses.load_depth_pairs(validation_pairs.stationary, load_depth)
    errors = pose_hypotheses.compute_pair_errors(hypothesis, pairs)
    no_motion_errors = pose_hypotheses.compute_pair_errors(
        replace(hypothesis, world_from_camera=np.eye(4)[None]), pairs
    )
    noise_m = np.array([_estimate_noise_m(pair, rotation_error) for pair in pairs])
    has_overlap = errors < [pair.median_depth_m for pair in pairs]
    has_view_change = has_overlap & (no_motion_errors > noise_m)
    is_inconsistent = has_view_change & (errors > np.maximum(noise_m, _MAX_RESIDUAL_FRACTION * no_motion_errors))
    inconsistent_pairs = [(pair.frame, pair.other_frame) for pair in compress(pairs, is_inconsistent)]
    return PoseValidationResult(
        alternative=alternative,
        inconsistent_pair=inconsistent_pairs[0] if inconsistent_pairs else None,
        has_overlap=bool(has_overlap.any()),
        has_view_change=bool(has_view_change.any()),
        error_m=float(np.median(errors)),
        no_motion_error_m=float(np.median(no_motion_errors)),
    )


def describe_validation_failure(result: PoseValidationResult, first_frame: int) -> str:
    """Describe a failed `result`. The text starts in lowercase, so that it can follow a colon or "but"."""
    if result.alternative:
        return _describe_alternative(result.alternative, first_frame)
    assert result.inconsistent_pair
    frame, other_frame = result.inconsistent_pair
    return (
        f"the poses do not explain the depth: frame {frame} does not reproject onto frame {other_frame}. "
        "They may belong to another video, or use axes other than x right, y down and z forward."
    )


def describe_discontinuity(trajectory: Trajectory, frame: int) -> str:
    """Describe the step from the previous pose to `frame`, as a lowercase clause without a period."""
    earlier_frames = reversed(range(trajectory.first_frame, frame))
    previous_frame = next(filter(trajectory.has_pose, earlier_frames))
    distance_mm = trajectory.compute_distance_mm(previous_frame, frame)
    return f"the camera moves {distance_mm:.0f} mm from frame {previous_frame} to frame {frame}"


def _sample_pairs_by_distance(frames: Sequence[int], trajectory: Trajectory, count: int) -> FramePairs:
    """Return up to `count` pairs, evenly spaced by distance traveled so that stationary segments get none."""
    frame_array = np.array(frames)
    stride = max(1, min(_MAX_PAIR_STRIDE, (frames[-1] - frames[0]) // _QUICK_PAIR_COUNT))
    starts = frame_array[frame_array + stride <= frames[-1]]
    steps_mm = trajectory.compute_distance_mm(starts, starts + stride)
    # The upper bound limits the weight of a discontinuity. The lower one spaces a static camera's pairs by time.
    cumulative_mm = np.cumsum(steps_mm.clip(1e-9, max(1e-9, np.quantile(steps_mm, 0.9))))
    targets_mm = cumulative_mm[-1] * (np.arange(count) + 0.5) / count
    first_frames = np.unique(starts[np.searchsorted(cumulative_mm, targets_mm)])
    second_frames = frame_array[np.searchsorted(frame_array, first_frames + stride)]
    return list(zip(first_frames.tolist(), second_frames.tolist(), strict=True))


def _find_stationary_pairs(frames: Sequence[int], trajectory: Trajectory) -> FramePairs:
    """Return the first and last frame of the longest segment with a constant pose, if there is one."""
    motion_indices = np.flatnonzero(np.diff(trajectory.get_values(frames), axis=0).any(axis=1)) + 1
    segment = max(np.split(np.array(frames), motion_indices), key=len)
    return [(int(segment[0]), int(segment[-1]))] if len(segment) > 1 else []


def _estimate_noise_m(pair: DepthPair, rotation_error: float) -> float:
    """Return the error that correct poses can have, from inexact rotations and from depth interpolation."""
    row_step = max(1, len(pair.other_depth) // 32)
    rows = pair.other_depth[::row_step]
    second_differences = np.abs(np.diff(rows, 2))[rows[:, 1:-1] > 0]
    roughness = float(np.median(second_differences)) if second_differences.size else 0.0
    return pair.median_depth_m * (_ROTATION_NOISE + rotation_error) + roughness


def _describe_alternative(alternative: AlternativeHypothesis, first_frame: int) -> str:
    if alternative.change == "shifted":
        shift = int(alternative.value)
        diagnosis = (
            f"the poses are offset by {format_count(abs(shift), 'frame')}: line 1 is frame {first_frame + shift}"
        )
    elif alternative.change == "scaled":
        factor = float(f"{alternative.value:.3g}")
        diagnosis = f"the translations are not in millimeters: they require a scale of {factor:g}"
    else:
        diagnosis = {
            "inverted": "the poses are inverted: expected camera-to-world transforms",
            "transposed": "the poses' rotations are transposed",
            "reversed": "the poses are in reverse order",
            "camera": f"the frames were captured with {alternative.value}'s lens",
        }[alternative.change]
    errors = f"{alternative.error_m * 1000:.4f} mm instead of {alternative.baseline_error_m * 1000:.4f} mm"
    return f"{diagnosis}. With that correction, the depth reprojection error is {errors}."
