"""The search for the first later frame whose covisibility with each frame is at most a threshold.

Covisibility is the fraction of a frame's valid pixels that another frame sees, in the direction in which it is smaller.
"""

import heapq
from collections.abc import Iterable, Sequence
from functools import lru_cache
from itertools import batched
from typing import NamedTuple

import numpy as np

from c3vd_build.core.cameras import Camera, compute_unit_depth_points, is_inside
from c3vd_build.core.poses import invert_pose
from c3vd_build.core.warping import is_same_surface, sample_bilinear
from c3vd_build.utils.types import Array

# A Fibonacci lattice. Unlike a grid, it has no rows or columns that leave the neighbor's image all at once.
_SAMPLE_COUNT = 1597
_LATTICE_GENERATOR = 987
# The assumed limit on how fast a pair's covisibility falls, relative to the losses between consecutive frames.
_MAX_LOSS_RATIO = 1.25
_BATCH_SIZE = 8  # pairs whose arrays fit in the CPU cache


class PosedDepth(NamedTuple):
    """A frame's H x W depth, with 0 where it is invalid, and its pose in the same unit."""

    frame: int
    depth: Array
    world_from_camera: Array


class ClipStep(NamedTuple):
    """A frame, the frame that follows it in a clip, and their covisibility."""

    frame: int
    next_frame: int
    covisibility: float


def find_clip_steps(camera: Camera, frames: Iterable[PosedDepth], max_covisibility: float) -> list[ClipStep]:
    """Return the step from each of the ascending `frames` to the first with covisibility <= `max_covisibility`.

    Measuring every pair would take quadratic time in slow videos. A pair's covisibility falls by about the sum of the
    losses (1 - covisibility) between the consecutive frames, or less. So a frame is measured again only once that sum
    could have reached the threshold.
    """
    steps = []
    pending: list[tuple[float, int, _SampledFrame]] = []  # a heap, by the `total_loss` at which to measure again
    total_loss = 0.0
    previous = None
    for current in (_sample_frame(camera, posed_depth) for posed_depth in frames):
        if previous is not None:
            due_frames = [previous]
            covisibilities = _estimate_covisibilities(camera, due_frames, current)
            total_loss += 1 - covisibilities[0]
            while pending and pending[0][0] <= total_loss:
                due_frames.append(heapq.heappop(pending)[2])
            for batch in batched(due_frames[1:], _BATCH_SIZE, strict=False):
                covisibilities += _estimate_covisibilities(camera, batch, current)
            for earlier, covisibility in zip(due_frames, covisibilities, strict=True):
                if covisibility <= max_covisibility:
                    steps.append(ClipStep(earlier.frame, current.frame, covisibility))
                else:
                    loss_to_threshold = (covisibility - max_covisibility) / _MAX_LOSS_RATIO
                    heapq.heappush(pending, (total_loss + loss_to_threshold, earlier.frame, earlier))
        previous = current
    return steps


class _SampledFrame(NamedTuple):
    frame: int
    depth: Array
    world_from_camera: Array
    camera_from_world: Array
    points: Array  # 4 x _SAMPLE_COUNT, homogeneous, in camera coordinates; all 0 where the depth is invalid
    valid_count: int


def _sample_frame(camera: Camera, posed_depth: PosedDepth) -> _SampledFrame:
    pixel_indices, x, y = _compute_lattice(camera)
    z = posed_depth.depth.take(pixel_indices)
    points = np.array([x * z, y * z, z, z > 0], np.float32)
    return _SampledFrame(*posed_depth, invert_pose(posed_depth.world_from_camera), points, int(np.count_nonzero(z)))


@lru_cache(maxsize=2)
def _compute_lattice(camera: Camera) -> tuple[Array, Array, Array]:
    """Return the flat indices of the sampled pixels, and their x and y at depth 1."""
    indices = np.arange(_SAMPLE_COUNT)
    rows = (2 * indices + 1) * camera.height // (2 * _SAMPLE_COUNT)
    columns = (2 * (indices * _LATTICE_GENERATOR % _SAMPLE_COUNT) + 1) * camera.width // (2 * _SAMPLE_COUNT)
    x, y = compute_unit_depth_points(camera)
    return rows * camera.width + columns, x[rows, columns], y[rows, columns]


def _estimate_covisibilities(camera: Camera, others: Sequence[_SampledFrame], current: _SampledFrame) -> list[float]:
    """Project each frame's sampled points into the other's complete depth image, in both directions of each pair.

    Downscaling both images instead would underestimate, because interpolated depth does not match near edges.
    """
    pairs = [*((other, current) for other in others), *((current, other) for other in others)]
    points = np.empty((3, len(pairs), _SAMPLE_COUNT), np.float32)
    for index, (source, target) in enumerate(pairs):
        target_from_source = target.camera_from_world[:3] @ source.world_from_camera
        np.matmul(target_from_source.astype(np.float32), source.points, out=points[:, index])
    x, y, z = points
    u, v = (coordinates.astype(np.float32, copy=False) for coordinates in camera.project(x, y, z))
    target_depths = np.empty_like(z)
    for index, (_, target) in enumerate(pairs):
        target_depths[index] = sample_bilinear(target.depth, u[index, None], v[index, None])
    is_covisible = (z > 0) & is_inside(camera, u, v) & is_same_surface(target_depths, z)
    fractions = [
        int(np.count_nonzero(mask)) / max(1, source.valid_count)
        for mask, (source, _) in zip(is_covisible, pairs, strict=True)
    ]
    return list(map(min, fractions[: len(others)], fractions[len(others) :], strict=True))
