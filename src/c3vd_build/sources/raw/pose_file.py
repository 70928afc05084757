"""Parsing of raw pose files, from column-major matrices in millimeters to arrays in meters."""

import re
from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from c3vd_build.catalog.colonoscope import MAX_STEP_MM
from c3vd_build.catalog.videos import VideoName
from c3vd_build.core.poses import Trajectory, compute_orthonormality_errors, parse_pose_matrices
from c3vd_build.core.triplet_sampler import split_into_segments
from c3vd_build.errors import BadInput, format_option
from c3vd_build.utils.text import parse_numbers, split_nonblank_lines
from c3vd_build.utils.types import Array

RESTORE_HINT = "Restore the original file."

_VALUES_PER_POSE = 16
_LAST_ROW_TOLERANCE = 1e-6
_MAX_OUTLIER_FRAMES = 30  # a longer displacement is a discontinuity
_MAX_MISSING_FRACTION = 0.01  # of the lines, at the end; a shorter file may belong to another video
_NON_FINITE_PATTERN = re.compile(r"nan(\(\w*\))?|inf(inity)?|#q?nan0*|#in[df]0*", re.IGNORECASE)


@dataclass(frozen=True, eq=False)
class RawPoses:
    """The contents of a pose file."""

    location: str
    world_from_camera: Array  # N x 4 x 4 in meters, with the file's inexact rotations
    first_frame_candidates: tuple[int, ...]  # the frames that line 1 may belong to, the most likely first

    @cached_property
    def trajectory(self) -> Trajectory:
        return Trajectory.from_matrices(self.first_frame_candidates[0], self.world_from_camera)

    @property
    def rotation_error(self) -> float:
        """The largest orthonormality error of the rotations."""
        errors = compute_orthonormality_errors(self.world_from_camera[:, :3, :3])
        return round(float(np.nanmax(errors)), 6)


def parse_poses(data: bytes, location: str, lost_line_numbers: Collection[int] | None = None) -> Array:
    """Return N x 4 x 4 camera-to-world matrices in meters, one for each nonblank line.

    A comment line is an error, because it might replace a lost pose. With `lost_line_numbers`, the file is a
    tracker's output: those lines, all-zero lines and a minority of non-rigid lines become NaN.
    """
    lines = split_nonblank_lines(data, location)
    if not lines:
        raise BadInput(f"{location} contains no poses.", RESTORE_HINT)
    matrices = np.zeros((len(lines), 4, 4))
    for flat_matrix, (line_number, line) in zip(matrices.reshape(-1, _VALUES_PER_POSE), lines, strict=True):
        if line_number not in (lost_line_numbers or ()):
            flat_matrix[:] = _parse_pose_line(line, location, line_number)

    matrices, is_rigid, is_order_ambiguous = parse_pose_matrices(matrices, _LAST_ROW_TOLERANCE, default_order="column")
    if is_order_ambiguous:
        raise BadInput(
            f"{location} has no translation, so row- and column-major order cannot be distinguished.", RESTORE_HINT
        )
    if lost_line_numbers is None:
        is_invalid = ~is_rigid
        max_invalid_count = 0
    else:
        is_invalid = ~is_rigid & matrices.any(axis=(1, 2))
        max_invalid_count = int(is_rigid.sum()) - 1
    if is_invalid.any() and is_invalid.sum() > max_invalid_count:
        line_number, _ = lines[is_invalid.argmax()]
        raise BadInput(
            f"{location}, line {line_number}: not a rigid transform (a rotation, a translation "
            "and 0 0 0 1, in the same order as the other lines).",
            RESTORE_HINT,
        )
    if not is_rigid.any():
        raise BadInput(f"{location} contains no poses, only NaN or zeros.", RESTORE_HINT)
    matrices[:, :3, 3] /= 1000
    matrices[~is_rigid] = np.nan
    return matrices


def parse_tracked_poses(data: bytes, location: str, required_count: int) -> Array:
    """Parse a tracker's output like `parse_poses`, with NaN for each lost pose and each outlier.

    The result is padded to `required_count` poses if the missing lines can be attributed to frames.
    """
    lines = split_nonblank_lines(data, location)
    lost_line_numbers = {line_number for line_number, line in lines if _has_non_finite_value(line)}
    if len(lines) > 1:
        last_line_number, last_line = lines[-1]
        if len(re.findall(r"[^\s,;]+", last_line)) < _VALUES_PER_POSE:  # the recording stopped within this line
            lost_line_numbers.add(last_line_number)
    matrices = parse_poses(data, location, lost_line_numbers)
    if len(matrices) < required_count:
        line_indices = np.array([line_number - 1 for line_number, _ in lines])
        matrices = _pad_missing_poses(matrices, line_indices, required_count)
    matrices[_find_outliers(matrices)] = np.nan
    return matrices


def find_first_frame_candidates(
    pose_count: int, frames: range, location: str, explicit_first_frame: int | None
) -> tuple[int, ...]:
    """Return the frames that line 1 may belong to, such that each of `frames` has a pose."""
    if explicit_first_frame is not None and explicit_first_frame > frames.start:
        raise BadInput(
            f"{location}: {format_option('first_frame', explicit_first_frame)} "
            f"leaves frame {frames.start} without a pose.",
            f"Use {format_option('include')} to apply that option only to the videos that need it.",
        )
    first_frames = (0, 1) if explicit_first_frame is None else (explicit_first_frame,)
    candidates = tuple(first for first in first_frames if first <= frames.start and frames[-1] < first + pose_count)
    if not candidates:
        raise BadInput(
            f"{location} is too short: {pose_count} poses, but the last frame is {frames[-1]}.", RESTORE_HINT
        )
    return candidates


def create_ambiguous_first_frame_error(location: str, video: VideoName) -> BadInput:
    if video.category == "screening":
        convention = "screening videos are reported to count from 1"
    else:
        convention = "registered videos count from 0"
    return BadInput(
        f"{location}: line 1 could belong to frame 0 or frame 1, and no depth determines which.",
        f"Specify the frame with {format_option('first_frame')}; C3VD's {convention}.",
    )


def _parse_pose_line(line: str, location: str, line_number: int) -> list[float]:
    values = parse_numbers(line, location, line_number)
    if len(values) != _VALUES_PER_POSE:
        message = f"{location}, line {line_number}: {len(values)} values, expected 16 numbers with decimal points."
        if len(values) == _VALUES_PER_POSE + 1:
            message += " A leading timestamp indicates the robot's log, not camera poses."
        raise BadInput(message, RESTORE_HINT)
    return values


def _has_non_finite_value(line: str) -> bool:
    """Return whether `line` is a list of numbers that includes NaN or infinity, in any common spelling."""
    remainder, match_count = _NON_FINITE_PATTERN.subn("", line)
    return match_count > 0 and re.fullmatch(r'[-+.\deE,;"\s]*', remainder) is not None


def _pad_missing_poses(matrices: Array, line_indices: Array, required_count: int) -> Array:
    """Insert NaN for the blank lines if that gives each frame one line, or for a few missing lines at the end."""
    has_blank_lines = line_indices[-1] >= len(line_indices)
    if has_blank_lines:
        can_pad = line_indices[-1] + 1 == required_count
    else:
        can_pad = required_count - len(line_indices) <= max(1, _MAX_MISSING_FRACTION * required_count)
    if not can_pad:
        return matrices  # find_first_frame_candidates reports the file as too short
    padded = np.full((required_count, 4, 4), np.nan)
    padded[line_indices] = matrices
    return padded


def _find_outliers(matrices: Array) -> list[int]:
    """Return the indices of briefly displaced poses. The longest continuous segment is assumed to be correct."""
    trajectory = Trajectory.from_matrices(0, matrices)
    valid_indices = [index for index in trajectory.frames if trajectory.has_pose(index)]
    discontinuities = trajectory.find_discontinuities(0, len(matrices) - 1, MAX_STEP_MM)
    segments = split_into_segments(valid_indices, discontinuities)
    if 2 * len(segments) > len(valid_indices):
        return []  # discontinuities at most frames indicate a wrong unit
    longest_index = segments.index(max(segments, key=len))
    forward_segments = segments[longest_index:]
    backward_segments = [segment[::-1] for segment in segments[longest_index::-1]]
    return _scan_for_outliers(forward_segments, trajectory) + _scan_for_outliers(backward_segments, trajectory)


def _scan_for_outliers(segments: list[list[int]], trajectory: Trajectory) -> list[int]:
    """Return the outlier poses after `segments[0]`, which is assumed to be correct.

    Segments are outliers if the trajectory soon returns to its position before them. So is a segment of one pose.
    """
    outliers: list[int] = []
    inlier_index = 0
    while inlier_index + 1 < len(segments):
        return_index = _find_return_segment(segments, inlier_index, trajectory)
        if return_index is None:
            inlier_index += 1
            if len(segments[inlier_index]) == 1:
                outliers += segments[inlier_index]
        else:
            for segment in segments[inlier_index + 1 : return_index]:
                outliers += segment
            inlier_index = return_index
    return outliers


def _find_return_segment(segments: list[list[int]], inlier_index: int, trajectory: Trajectory) -> int | None:
    """Return the index of the first later segment that starts close, in time and space, to the inlier segment's end."""
    last_inlier = segments[inlier_index][-1]
    for index in range(inlier_index + 2, len(segments))[:_MAX_OUTLIER_FRAMES]:
        segment_start = segments[index][0]
        if abs(segment_start - last_inlier) > _MAX_OUTLIER_FRAMES:
            continue
        if trajectory.compute_distance_mm(last_inlier, segment_start) <= MAX_STEP_MM:
            return index
    return None
