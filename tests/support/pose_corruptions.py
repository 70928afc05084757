"""Common errors in pose files. Each takes and returns (N, 4, 4) camera-to-world matrices in millimeters."""

import numpy as np


def scale_translations(poses, factor):
    """Multiply the translations by `factor` in place, and return `poses`."""
    poses[:, :3, 3] *= factor
    return poses


def transpose_rotations(poses):
    """Transpose the rotations in place, and return `poses`."""
    poses[:, :3, :3] = poses[:, :3, :3].swapaxes(-1, -2).copy()
    return poses


POSE_CORRUPTIONS = {
    "inverted": np.linalg.inv,
    "in meters": lambda poses: scale_translations(poses, 0.001),
    "in centimeters": lambda poses: scale_translations(poses, 0.1),
    "in micrometers": lambda poses: scale_translations(poses, 1000),
    "transposed rotations": transpose_rotations,
    "scaled by 1.2": lambda poses: scale_translations(poses, 1.2),
    "offset by one frame": lambda poses: np.roll(poses, -1, axis=0),
    "OpenGL axes": lambda poses: poses @ np.diag([1, -1, -1, 1]),
    "reversed order": lambda poses: poses[::-1],
    "constant pose": lambda poses: poses[[0] * len(poses)],
    "one duplicated pose": lambda poses: poses[[0, 1, 2, 3, 4, 4, *range(6, len(poses))]],
}
