"""The sampling rules for frames, triplets and clips, shared by the build and the loaders.

A discontinuity is the first frame after a break in the trajectory. No triplet or clip spans one.
"""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Collection, Iterable, Mapping, Sequence
from itertools import compress, pairwise

import numpy as np
from numpy.typing import ArrayLike

from c3vd_build.core.poses import Trajectory
from c3vd_build.utils.types import Array

Triplet = tuple[int, int, int]  # the previous, center and next frame


def make_triplet(center: int, stride: int) -> Triplet:
    return center - stride, center, center + stride


def sample_frames(frames: Sequence[int], step: int) -> list[int]:
    """Return those of the ascending `frames` whose distance from the first is a multiple of `step`."""
    return [frame for frame in frames if (frame - frames[0]) % step == 0]


def sample_triplets(frames: Collection[int], stride: int, step: int = 1) -> list[Triplet]:
    """Return the triplets within `frames` at `stride`, with centers every `step` frames from the first possible one."""
    present = set(frames)
    centers = sorted(frame for frame in present if frame - stride in present and frame + stride in present)
    return [make_triplet(center, stride) for center in sample_frames(centers, step)]


def filter_by_min_motion(triplets: list[Triplet], trajectory: Trajectory | None, min_mm: float) -> list[Triplet]:
    """Return the triplets whose camera moves at least `min_mm` to each neighbor, and those that lack a pose."""
    if trajectory is None or min_mm <= 0 or not triplets:
        return triplets
    previous, centers, following = np.transpose(triplets)
    return list(compress(triplets, ~_is_below_min_motion(trajectory, centers, [previous, following], min_mm)))


def compute_clip_lengths(
    frames: Sequence[int], next_frames: Mapping[int, int], trajectory: Trajectory | None, min_mm: float
) -> dict[int, int]:
    """Return the length of the longest clip that starts at each of the ascending `frames`.

    `next_frames` maps a frame to its successor. A clip ends where that is absent, or the camera moves less than
    `min_mm` to it.
    """
    low_motion_frames: set[int] = set()
    continued_frames = [frame for frame in frames if frame in next_frames]
    if trajectory is not None and min_mm > 0:
        posed_frames = [frame for frame in continued_frames if trajectory.has_pose(frame, next_frames[frame])]
        successors = [next_frames[frame] for frame in posed_frames]
        is_low_motion = _is_below_min_motion(trajectory, posed_frames, [successors], min_mm)
        low_motion_frames.update(compress(posed_frames, is_low_motion))
    lengths = dict.fromkeys(frames, 1)
    for frame in reversed(continued_frames):
        if frame not in low_motion_frames:
            lengths[frame] = 1 + lengths.get(next_frames[frame], 0)
    return lengths


def find_neighbors_at_baseline(
    frames: Sequence[int], trajectory: Trajectory, baseline_mm: float, direction: int
) -> dict[int, int]:
    """Map each frame to the nearest frame in `direction` (-1 or 1) whose camera is at least `baseline_mm` away.

    Frames without such a neighbor are omitted. Frames without a pose are ignored.
    """
    frames = [frame for frame in frames if trajectory.has_pose(frame)]
    positions_mm = trajectory.get_values(frames)[:, :3] * 1000
    neighbors: dict[int, int] = {}
    indices = neighbor_indices = np.arange(len(frames))
    while len(indices):
        neighbor_indices = neighbor_indices + direction
        is_in_range = (neighbor_indices >= 0) & (neighbor_indices < len(frames))
        indices, neighbor_indices = indices[is_in_range], neighbor_indices[is_in_range]
        is_reached = np.linalg.norm(positions_mm[indices] - positions_mm[neighbor_indices], axis=1) >= baseline_mm
        index_pairs = zip(indices[is_reached].tolist(), neighbor_indices[is_reached].tolist(), strict=True)
        neighbors |= {frames[index]: frames[neighbor_index] for index, neighbor_index in index_pairs}
        indices, neighbor_indices = indices[~is_reached], neighbor_indices[~is_reached]
    return neighbors


def spans_discontinuity(frames: Sequence[int], discontinuities: Sequence[int]) -> bool:
    """Return whether one of the ascending `discontinuities` separates the first of `frames` from the last."""
    return bisect_right(discontinuities, frames[0]) < bisect_right(discontinuities, frames[-1])


def find_isolated_frames(frames: Collection[int], discontinuities: Iterable[int]) -> set[int]:
    """Return the frames, between the first and last of `frames`, that are alone in their continuous segment."""
    segments = split_into_segments(list(range(min(frames), max(frames) + 1)), discontinuities)
    return {segment[0] for segment in segments if len(segment) == 1}


def compute_sampled_spacing(stride: int, step: int) -> int:
    """Return the spacing of the frames that triplets at `stride` and `step` use."""
    return math.gcd(stride, step)


def split_into_segments(frames: list[int], boundaries: Iterable[int]) -> list[list[int]]:
    """Split the ascending `frames` into nonempty segments, starting a new one at each of `boundaries`."""
    bounds = [0, *(bisect_left(frames, boundary) for boundary in sorted(boundaries)), len(frames)]
    return [frames[start:end] for start, end in pairwise(bounds) if start < end]


def find_valid_strides(centers: Iterable[int], frames: Collection[int]) -> set[int]:
    """Return every stride at which at least one of `centers` has both neighbors in `frames`."""
    present = np.array(sorted(frames))
    strides: set[int] = set()
    for center in centers:
        offsets = present[present > center] - center
        strides.update(offsets[np.isin(center - offsets, present)].tolist())
    return strides


def compute_frame_spacing(frames: Iterable[int]) -> int:
    """Return the greatest common divisor of the gaps between `frames`: 30 if only every 30th frame is present."""
    return max(1, math.gcd(*(later - earlier for earlier, later in pairwise(sorted(frames)))))


def _is_below_min_motion(trajectory: Trajectory, frames: ArrayLike, neighbors: ArrayLike, min_mm: float) -> Array:
    """Test n `frames` against their `neighbors`, of shape (k, n). A missing pose gives False."""
    return np.asarray(trajectory.compute_distance_mm(frames, neighbors).min(axis=0) < min_mm)
