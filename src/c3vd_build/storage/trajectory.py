"""Reading and formatting of trajectory files in the TUM format."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np

from c3vd_build.catalog.modalities import COLOR
from c3vd_build.core.poses import POSE_DECIMALS, Trajectory
from c3vd_build.errors import CorruptDatasetError
from c3vd_build.storage.manifest import MANIFEST_FILE, StoredFile, VideoEntry, create_file_entry
from c3vd_build.utils.file_status import is_file
from c3vd_build.utils.types import Array

HEADER_PREFIX = "# time tx ty tz qx qy qz qw:"


def format_timestamp(frame: int, source_fps: float) -> str:
    return f"{frame / source_fps:.6f}"


def format_trajectory(trajectory: Trajectory, frames: Iterable[int], source_fps: float, unit: str = "metres") -> bytes:
    """Return a TUM file with the `frames` that have a pose. `unit` only labels the header."""
    # The header is hashed with the file and parsed by readers, so its text must not change.
    lines = [f"{HEADER_PREFIX} camera to world, {unit}; time is frame number / source fps"]
    for frame in filter(trajectory.has_pose, frames):
        values = " ".join(f"{value:.{POSE_DECIMALS}f}" for value in trajectory.get_values(frame).tolist())
        lines.append(f"{format_timestamp(frame, source_fps)} {values}")
    return "\n".join([*lines, ""]).encode()


def read_trajectory(root: Path, video: VideoEntry) -> Trajectory | None:
    """Read a video's trajectory, with NaN for frames with a tracking error. Return None if it has no poses."""
    if video.trajectory is None or video.first_pose_frame is None:
        return None
    content = _read_intact_file(root, video.trajectory)
    if content is None:
        raise CorruptDatasetError.from_path(root / video.trajectory.path)
    table = np.loadtxt(content.decode().splitlines(), ndmin=2)
    timestamps, stored_values = table[:, 0], table[:, 1:]
    invalid_frames = video.get_unreadable_frames("pose")
    values = np.full((len(stored_values) + len(invalid_frames), stored_values.shape[1]), np.nan)
    valid_frames = np.setdiff1d(video.first_pose_frame + np.arange(len(values)), invalid_frames)
    if not _matches_timestamps(valid_frames, timestamps):
        raise CorruptDatasetError(
            f"{root / MANIFEST_FILE} is corrupt: first_pose_frame ({video.first_pose_frame}) or unreadable.pose "
            f"does not match the timestamps of {video.trajectory.path}.",
            "Restore it, or use another directory.",
        )
    values[valid_frames - video.first_pose_frame] = stored_values
    return Trajectory(video.first_pose_frame, values)


def validate_first_pose_frame(root: Path, video: VideoEntry) -> None:
    """Raise CorruptDatasetError if `first_pose_frame` follows a stored frame and the trajectory contradicts it.

    The manifest alone cannot decide: a salvaged trajectory may start after the first stored frame.
    """
    if not video.first_pose_frame or video.trajectory is None:
        return
    starts_late = video.first_pose_frame > min(video.get_stored_frames(COLOR.name), default=0)
    if starts_late and _read_intact_file(root, video.trajectory) is not None:
        read_trajectory(root, video)


def _read_intact_file(root: Path, file: StoredFile) -> bytes | None:
    content = (root / file.path).read_bytes() if is_file(root / file.path) else b""
    return content if create_file_entry(file.path, content) == file else None


def _matches_timestamps(frames: Array, timestamps: Array) -> bool:
    """Return whether the first and last of `timestamps`, which have 6 decimals, are proportional to `frames`."""
    if len(frames) != len(timestamps):
        return False
    return bool(abs(timestamps[0] * frames[-1] - timestamps[-1] * frames[0]) <= 1e-6 * (frames[0] + frames[-1]))
