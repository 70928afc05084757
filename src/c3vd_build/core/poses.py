"""Rigid transforms and trajectories, in meters. A transform is named `target_from_source`."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike

from c3vd_build.utils.types import Array

POSE_DECIMALS = 12
MAX_POSE_VALUE = 1e15  # sums of squares of larger values overflow or lose all precision

_ROTATION_TOLERANCE = 0.1  # v2's rotations are not orthonormal, and their maximum error is unknown


@dataclass(frozen=True, eq=False)
class Trajectory:
    """Camera-to-world poses of consecutive frames. `values` is n x 7: `tx ty tz qx qy qz qw`.

    A pose that the tracker lost is NaN, as is everything derived from it: check `has_pose` first.
    """

    first_frame: int
    values: Array

    @classmethod
    def from_matrices(cls, first_frame: int, world_from_camera: Array) -> Self:
        """Convert n x 4 x 4 matrices, keeping each translation and using the nearest rotation."""
        is_finite = np.isfinite(world_from_camera).all(axis=(1, 2))
        poses = world_from_camera[is_finite]
        values = np.full((len(world_from_camera), 7), np.nan)
        values[is_finite] = np.hstack([poses[:, :3, 3], compute_nearest_quaternion(poses[:, :3, :3])])
        # Rounded as in the trajectory file, so that poses derived from that file equal those in the rows.
        rounded = values.round(POSE_DECIMALS)
        rounded[rounded == 0] = 0  # so that the file never contains -0.0
        return cls(first_frame, rounded)

    @property
    def frames(self) -> range:
        return range(self.first_frame, self.first_frame + len(self.values))

    def has_pose(self, *frames: int) -> bool:
        """Return whether all of `frames` have a pose."""
        return all(
            frame in self.frames and not math.isnan(self.values[frame - self.first_frame, 0]) for frame in frames
        )

    def get_values(self, frames: ArrayLike) -> Array:
        return self.values[np.asarray(frames, np.intp) - self.first_frame]

    def get_world_from_camera(self, frames: ArrayLike) -> Array:
        return self._matrices.take(np.asarray(frames, np.intp) - self.first_frame, axis=0)

    @cached_property
    def _matrices(self) -> Array:
        values = self.values
        x, y, z, w = np.moveaxis(values[..., 3:] / np.linalg.norm(values[..., 3:], axis=-1)[..., None], -1, 0)
        zero = np.zeros_like(w)
        matrix = [
            [1 - 2 * (y * y + z * z), 2 * (x * y - z * w), 2 * (x * z + y * w), values[..., 0]],
            [2 * (x * y + z * w), 1 - 2 * (x * x + z * z), 2 * (y * z - x * w), values[..., 1]],
            [2 * (x * z - y * w), 2 * (y * z + x * w), 1 - 2 * (x * x + y * y), values[..., 2]],
            [zero, zero, zero, zero + 1],
        ]
        return np.moveaxis(np.array(matrix), (0, 1), (-2, -1)).copy()

    def select_range(self, first: int, last: int) -> Self:
        """Return the trajectory of the frames from `first` to `last`, inclusive."""
        return type(self)(first, self.get_values(range(first, last + 1)))

    def find_discontinuities(self, first: int, last: int, max_step_mm: float) -> list[int]:
        """Return the frames in (first, last] whose distance from the previous pose exceeds `max_step_mm` per frame."""
        frames = np.arange(first, last + 1)
        posed_frames = frames[np.isfinite(self.get_values(frames)[:, 0])]
        exceeds_max_step = self.compute_distance_mm(posed_frames[1:], posed_frames[:-1]) > max_step_mm * np.diff(
            posed_frames
        )
        return [int(frame) for frame in posed_frames[1:][exceeds_max_step]]

    def compute_distance_mm(self, frames: ArrayLike, other_frames: ArrayLike) -> Array:
        """Return the distances between the camera positions of the frames, which broadcast."""
        offsets_m = self.get_values(frames)[..., :3] - self.get_values(other_frames)[..., :3]
        return np.asarray(np.linalg.norm(offsets_m, axis=-1) * 1000)


class ParsedPoses(NamedTuple):
    """The result of `parse_pose_matrices`."""

    matrices: Array  # n x 4 x 4
    is_rigid: Array  # n booleans: whether each matrix is a rigid transform, within the tolerances
    is_order_ambiguous: bool  # both element orders are valid, and they give different poses


def invert_pose(pose: Array) -> Array:
    inverse = pose.copy()
    inverse[..., :3, :3] = pose[..., :3, :3].swapaxes(-1, -2)
    inverse[..., :3, 3:] = -inverse[..., :3, :3] @ pose[..., :3, 3:]
    return inverse


def compute_orthonormality_errors(matrices: Array) -> Array:
    """Return the largest absolute entry of transpose(M) M - I for each 3 x 3 matrix M."""
    return np.asarray(np.abs(matrices.swapaxes(-1, -2) @ matrices - np.eye(3)).max(axis=(-2, -1)))


def parse_pose_matrices(values: Array, tolerance: float, default_order: Literal["row", "column"]) -> ParsedPoses:
    """Reshape n x 16 `values` to 4 x 4 matrices, in the element order in which more of them end in the row 0 0 0 1.

    `tolerance` is the maximum error in that row. `default_order` decides a tie.
    """
    row_major = values.reshape(-1, 4, 4)
    column_major = row_major.swapaxes(1, 2)
    valid_as_rows = _has_homogeneous_row(row_major, tolerance)
    valid_as_columns = _has_homogeneous_row(column_major, tolerance)
    is_order_ambiguous = bool(
        (valid_as_rows == valid_as_columns).all() and valid_as_rows.any() and not np.allclose(row_major, column_major)
    )

    column_advantage = valid_as_columns.sum() - valid_as_rows.sum()
    is_column_major = column_advantage > 0 or (column_advantage == 0 and default_order == "column")
    matrices = column_major.copy() if is_column_major else row_major.copy()
    is_rigid = valid_as_columns if is_column_major else valid_as_rows
    rotations = matrices[:, :3, :3].clip(-2, 2)  # so that the products cannot overflow
    is_rigid &= compute_orthonormality_errors(rotations) <= _ROTATION_TOLERANCE
    is_rigid &= np.linalg.det(rotations) > 0
    is_rigid &= (np.abs(matrices) < MAX_POSE_VALUE).all(axis=(1, 2))
    return ParsedPoses(matrices, is_rigid, is_order_ambiguous)


def compute_nearest_quaternion(matrices: Array) -> Array:
    """Return the unit quaternion (x, y, z, w) of the rotation nearest to each of n 3 x 3 matrices.

    It maximizes trace(R^T M), a quadratic form in the quaternion, so it is that form's dominant eigenvector.
    """
    (xx, xy, xz), (yx, yy, yz), (zx, zy, zz) = np.moveaxis(matrices, 0, -1)
    quadratic_form = [
        [xx - yy - zz, xy + yx, xz + zx, zy - yz],
        [xy + yx, yy - xx - zz, yz + zy, xz - zx],
        [xz + zx, yz + zy, zz - xx - yy, yx - xy],
        [zy - yz, xz - zx, yx - xy, xx + yy + zz],
    ]
    quaternions = np.linalg.eigh(np.moveaxis(np.array(quadratic_form), -1, 0)).eigenvectors[..., -1]
    return np.where(quaternions[:, 3:] < 0, -quaternions, quaternions)


def scale_translations(poses: Array, factor: float) -> Array:
    """Return a copy of the n x 4 x 4 `poses` with the translations multiplied by `factor`."""
    scaled = poses.copy()
    scaled[:, :3, 3] *= factor
    return scaled


def _has_homogeneous_row(matrices: Array, tolerance: float) -> Array:
    return np.asarray(np.abs(matrices[:, 3] - (0, 0, 0, 1)).max(axis=1) < tolerance)
