"""Reading of predicted trajectories: TUM files, matrices in text or NumPy files, and COLMAP models."""

import logging
import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path, PurePosixPath

import numpy as np

from c3vd_build.config.options import RELATIVE_CONVENTIONS, PoseConvention
from c3vd_build.core.poses import MAX_POSE_VALUE, Trajectory, invert_pose, parse_pose_matrices
from c3vd_build.core.units import LENGTH_UNITS
from c3vd_build.errors import BadInput, format_option
from c3vd_build.evaluation.ground_truth import GroundTruthVideo
from c3vd_build.evaluation.predictions.array_io import SavedArray
from c3vd_build.evaluation.predictions.colmap_io import COLMAP_FILE_NAMES, read_colmap_images
from c3vd_build.evaluation.predictions.numbering import (
    format_expected_counts,
    map_counts_to_frames,
    parse_frame_index,
    suggest_held_out_for_count,
)
from c3vd_build.evaluation.predictions.timestamps import Timestamps, convert_timestamps, estimate_frame_rate
from c3vd_build.utils.text import parse_numbers, split_nonblank_lines
from c3vd_build.utils.types import Array

_logger = logging.getLogger(__name__)

_TUM_COLUMNS = "time tx ty tz qx qy qz qw"
_TUM_COLUMN_COUNT = 8
_VALID_COLUMN_COUNTS = (_TUM_COLUMN_COUNT, 12, 16)
_COMMENT_PATTERN = re.compile(r'"?#(?!N/A|[A-Z/0]+[!?])')  # excludes spreadsheet errors, such as #VALUE!
_LAST_ROW_TOLERANCE = 1e-3
_QUATERNION_NORM_TOLERANCE = 0.05


class PoseCountError(BadInput):
    """The number of poses without timestamps fits no selection of frames."""


@dataclass(frozen=True, eq=False)
class PredictedTrajectory:
    """One video's poses, in the convention and unit in which they were saved."""

    frames: Sequence[int]
    matrices: Array  # N x 4 x 4, NaN for untracked frames; N is len(frames) - 1 in a relative convention
    convention: PoseConvention
    declared_unit_mm: float | None = None
    timestamps: Timestamps | None = None  # of a TUM file
    quaternion_poses: Array | None = None  # N x 7 values of a TUM file, to test another quaternion order

    def get_world_from_cameras(self) -> dict[int, Array]:
        """Map each tracked frame to its 4 x 4 camera-to-world matrix, in the trajectory's unit."""
        poses = self.matrices
        if self.convention in ("world2cam", "curr2next"):
            poses = invert_pose(poses)
        if self.convention == "opengl":
            poses = poses * [1, -1, -1, 1]
        if self.convention in RELATIVE_CONVENTIONS:
            poses = np.array(list(accumulate(poses, np.matmul, initial=np.eye(4))))
        return {frame: pose for frame, pose in zip(self.frames, poses, strict=True) if np.isfinite(pose).all()}


def read_predicted_trajectory(
    source: Path | SavedArray, video: GroundTruthVideo, convention: PoseConvention | None, fps: float | None
) -> PredictedTrajectory:
    """Read a trajectory in any supported format.

    If `convention` is None, the format's default applies. If `fps` is None, it is estimated from the timestamps.
    """
    if isinstance(source, SavedArray):
        values = source.read_values().reshape(source.squeezed_shape[0], -1)
        locations = [f"{source}, matrix {index}" for index in range(len(values))]
        trajectory = _assign_frames_by_count(str(source), to_rigid_transforms(values, locations), video, convention)
    elif source.name in COLMAP_FILE_NAMES:
        trajectory = _read_colmap_model(source, convention)
    else:
        trajectory = _read_text_file(source, video, convention, fps)
    _logger.debug("Read %d poses from %s as %s", len(trajectory.matrices), source, trajectory.convention)

    if trajectory.convention in RELATIVE_CONVENTIONS and len(trajectory.frames) == len(trajectory.matrices):
        option = format_option("poses", convention)
        raise BadInput(f"{source} has an absolute pose for each of its frames, so {option} does not apply.")
    all_frames = video.all_frames
    for frame in trajectory.frames:
        if frame not in all_frames and frame not in video.stored.frames:
            raise BadInput(
                f"{source} has a pose for frame {frame}, outside the video, whose frames are {all_frames[0]} to "
                f"{all_frames[-1]}.",
                "The last number in an image name must be the frame index in the video.",
            )
    return trajectory


def join_trajectories(trajectories: Sequence[PredictedTrajectory]) -> PredictedTrajectory:
    """Join the trajectories of one video's scenes. Each keeps its own world, since each is aligned separately."""
    first = trajectories[0]
    if len(trajectories) == 1:
        return first
    if first.convention not in RELATIVE_CONVENTIONS and all(
        part.convention == first.convention for part in trajectories
    ):
        frames = [frame for part in trajectories for frame in part.frames]
        matrices = np.concatenate([part.matrices for part in trajectories])
        return PredictedTrajectory(frames, matrices, first.convention, first.declared_unit_mm)
    poses = {frame: pose for part in trajectories for frame, pose in part.get_world_from_cameras().items()}
    return PredictedTrajectory(
        list(poses), np.reshape(list(poses.values()), (-1, 4, 4)), "cam2world", first.declared_unit_mm
    )


def to_rigid_transforms(values: Array, locations: Sequence[str]) -> Array:
    """Convert N x 12 values, or N x 16 in row- or column-major order, to N x 4 x 4 rigid transforms.

    A row that contains NaN marks an untracked frame, and gives a NaN matrix. `locations` names the rows in errors.
    """
    matrices = np.tile(np.eye(4), (len(values), 1, 1))
    matrices.reshape(-1, 16)[:, : values.shape[1]] = values
    is_untracked = np.isnan(matrices).any(axis=(1, 2))
    matrices[is_untracked] = np.eye(4)

    matrices, is_rigid, _ = parse_pose_matrices(matrices, _LAST_ROW_TOLERANCE, default_order="row")
    if not is_rigid.all():
        raise BadInput(
            f"{locations[int(is_rigid.argmin())]}: not a rigid transform.",
            "Save a rotation, a translation and the row 0 0 0 1, with decimal points.",
        )
    orthonormalized = Trajectory.from_matrices(0, matrices).get_world_from_camera(range(len(matrices)))
    orthonormalized[is_untracked] = np.nan
    return orthonormalized


def parse_w_first_poses(quaternion_poses: Array) -> Array:
    """Convert N x 7 rows of `tx ty tz qw qx qy qz` to N x 4 x 4 matrices."""
    reordered = quaternion_poses[:, [0, 1, 2, 4, 5, 6, 3]]
    return Trajectory(0, reordered).get_world_from_camera(range(len(reordered)))


def _read_text_file(
    path: Path, video: GroundTruthVideo, convention: PoseConvention | None, fps: float | None
) -> PredictedTrajectory:
    hint = "Start a header line with #. In a TUM file, omit the lines of untracked frames."
    comments, rows, locations = [], [], []
    for line_number, line in split_nonblank_lines(path.read_bytes(), str(path)):
        if _COMMENT_PATTERN.match(line):
            comments.append(line)
        else:
            rows.append(parse_numbers(line, str(path), line_number, hint))
            locations.append(f"{path}, line {line_number}")

    column_count = len(rows[0]) if rows else _TUM_COLUMN_COUNT
    for row, location in zip(rows, locations, strict=True):
        if len(row) != column_count or column_count not in _VALID_COLUMN_COUNTS or max(map(abs, row)) > MAX_POSE_VALUE:
            raise BadInput(
                f"{location}: {len(row)} values, expected every line to be `{_TUM_COLUMNS}`, "
                "or the 12 or 16 numbers of a matrix, with decimal points."
            )
    values = np.reshape(rows, (-1, column_count))
    if column_count != _TUM_COLUMN_COUNT:
        return _assign_frames_by_count(str(path), to_rigid_transforms(values, locations), video, convention)

    times, quaternion_poses = values[:, 0], values[:, 1:]
    matrices = _convert_quaternion_poses(quaternion_poses, locations)
    timestamps = Timestamps(path, times, fps or estimate_frame_rate(times, video))
    return PredictedTrajectory(
        frames=convert_timestamps(timestamps, locations, video),
        matrices=matrices,
        convention=convention or "cam2world",
        declared_unit_mm=_parse_declared_unit_mm(" ".join(comments)),
        timestamps=timestamps,
        quaternion_poses=quaternion_poses,
    )


def _parse_declared_unit_mm(comments: str) -> float | None:
    """Return the unit in the header of a trajectory file that this package wrote, or None."""
    for unit in LENGTH_UNITS.values():
        if re.search(rf"camera to world, {unit.name}\b", comments):
            return unit.length_mm
    return None


def _convert_quaternion_poses(values: Array, locations: Sequence[str]) -> Array:
    """Validate N x 7 rows of `tx ty tz qx qy qz qw`, and convert them to N x 4 x 4 matrices."""
    norms = np.linalg.norm(values[:, 3:].clip(-2, 2), axis=1)  # clipped to avoid overflow
    is_valid = np.abs(norms - 1) <= _QUATERNION_NORM_TOLERANCE
    is_valid &= (np.abs(values) < MAX_POSE_VALUE).all(axis=1)
    if not is_valid.all():
        location = locations[int(is_valid.argmin())]
        raise BadInput(f"{location}: the rotation is not a unit quaternion.", f"A TUM line is `{_TUM_COLUMNS}`.")
    return Trajectory(0, values).get_world_from_camera(range(len(values)))


def _assign_frames_by_count(
    location: str, matrices: Array, video: GroundTruthVideo, convention: PoseConvention | None
) -> PredictedTrajectory:
    """Create a trajectory from matrices without timestamps, whose count alone determines their frames."""
    matrix_count = len(matrices)
    is_relative = convention in RELATIVE_CONVENTIONS
    frames_by_count = map_counts_to_frames(video, video.posed_frames)
    if frames := frames_by_count.get(matrix_count + 1 if is_relative else matrix_count):
        return PredictedTrajectory(frames, matrices, convention or "cam2world")

    if is_relative:
        option = format_option("poses", convention)
        hint = f"Relative poses need one matrix fewer. If these poses are absolute, omit {option}."
    elif matrix_count + 1 in frames_by_count:
        hint = (
            f"If they are relative poses, pass {format_option('poses', 'curr2next')} (each transforms points from one "
            f"frame's camera to the next frame's) or {format_option('poses', 'next2curr')}."
        )
    else:
        hint = (
            f"If they are for every Nth frame, pass N as {format_option('step')}. "
            "If some frames were not tracked, save a TUM file, which has timestamps."
        )
    if not (is_relative or video.held_out):  # a count is too little evidence to contradict the caller's value
        hint = f"{hint} {suggest_held_out_for_count(matrix_count, video, is_held_out=False)}".rstrip()
    expected_counts = format_expected_counts(video, video.posed_frames)
    raise PoseCountError(
        f"{location} has {matrix_count:,} matrices without timestamps, expected {expected_counts}.", hint
    )


def _read_colmap_model(path: Path, convention: PoseConvention | None) -> PredictedTrajectory:
    poses: dict[int, list[float]] = {}
    for name, (qw, qx, qy, qz, *translation) in read_colmap_images(path):
        frame = parse_frame_index(PurePosixPath(name))
        if frame is None or frame in poses:
            raise BadInput(f"{path}: the last number in the image name {name!r} must be a unique frame index.")
        poses[frame] = [*translation, qx, qy, qz, qw]
    locations = [f"{path}, frame {frame}" for frame in poses]
    matrices = _convert_quaternion_poses(np.reshape(list(poses.values()), (-1, 7)), locations)
    return PredictedTrajectory(list(poses), matrices, convention or "world2cam")
