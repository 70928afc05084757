"""Generate noisy depth and trajectory predictions, save them, and score them with `c3vd-build evaluate`."""

import json

import cv2
import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from support.commands import run_cli
from support.constants import TEST_VIDEO
from support.files import read_rows

FPS = 29.97


def read_true_depths_mm(dataset_directory, video=TEST_VIDEO):
    """Map each frame index of `video` to its ground-truth depth in millimetres."""
    return {row["frame_idx"]: np.array(row["depth"]) / 655.35 for row in read_rows(dataset_directory, video)}


def perturb_depth(depth_mm, seed):
    """Apply an offset, a smooth multiplicative noise field and a scale error. `seed` selects the last two."""
    noise_field = cv2.resize(np.random.default_rng(seed).uniform(0.5, 1.3, (4, 4)), depth_mm.shape[::-1])
    scale = 1 + seed % 5 / 10
    return ((depth_mm + 2) * noise_field * scale).astype(np.float32)


def save_depths(directory, depths, name_template="model2_{:04d}.npy"):
    """Save `depths`, a dict of arrays by frame index, as one .npy file per frame."""
    directory.mkdir(parents=True, exist_ok=True)
    for frame_index, depth in depths.items():
        np.save(directory / name_template.format(frame_index), depth)


def run_evaluate(dataset_directory, prediction_path, *options):
    """Run `evaluate --json`, and return the parsed result."""
    output = run_cli("evaluate", dataset_directory, prediction_path, "--json", *options)
    return json.JSONDecoder().raw_decode(output)[0]  # the warnings on standard error follow the JSON


def run_failing_evaluate(dataset_directory, prediction_path, *options):
    """Run `evaluate`, assert exit code 1, and return the output."""
    return run_cli("evaluate", dataset_directory, prediction_path, *options, exit_code=1)


def assert_metrics_close(actual, expected):
    """Compare the metrics in `expected` with a tolerance for float32. Ignore other keys of `actual`."""
    assert {key: actual[key] for key in expected} == pytest.approx(expected, rel=5e-5, abs=2e-5)


def read_true_trajectory(dataset_directory, video=TEST_VIDEO):
    """Read the ground-truth trajectory as (N, 4, 4) camera-to-world matrices in metres."""
    tum_rows = np.loadtxt(dataset_directory / f"trajectories/{video}.txt")
    return build_pose_matrices(Rotation.from_quat(tum_rows[:, 4:]), tum_rows[:, 1:4])


def build_pose_matrices(rotations, translations):
    """Combine a SciPy `Rotation` of length N and (N, 3) translations into (N, 4, 4) matrices."""
    poses = np.tile(np.eye(4), (len(translations), 1, 1))
    poses[:, :3, :3] = rotations.as_matrix()
    poses[:, :3, 3] = translations
    return poses


def add_drift(trajectory, seed=0, noise_fraction=0.15):
    """Simulate odometry: start at the identity, and compose the relative poses with Gaussian noise.

    The noise's standard deviation per axis is `noise_fraction` of the mean step length, and of 0.03 rad.
    """
    rng = np.random.default_rng(seed)
    relative_poses = np.linalg.inv(trajectory[:-1]) @ trajectory[1:]
    mean_step_m = np.linalg.norm(relative_poses[:, :3, 3], axis=1).mean()
    rotation_noise, translation_noise = rng.normal(0, noise_fraction, (2, len(relative_poses), 3))
    noise_poses = build_pose_matrices(Rotation.from_rotvec(0.03 * rotation_noise), mean_step_m * translation_noise)
    poses = [np.eye(4)]
    for relative_pose in relative_poses @ noise_poses:
        poses.append(poses[-1] @ relative_pose)
    return np.array(poses)


def save_tum(path, poses, timestamps=None, scalar_first=False):
    """Save (N, 4, 4) `poses` as a TUM file, by default at FPS. `scalar_first` writes w x y z instead of x y z w."""
    if timestamps is None:
        timestamps = np.arange(len(poses)) / FPS
    quaternions = np.roll(Rotation.from_matrix(poses[:, :3, :3]).as_quat(), int(scalar_first), axis=1)
    path.parent.mkdir(parents=True, exist_ok=True)
    np.savetxt(path, np.column_stack([timestamps, poses[:, :3, 3], quaternions]), fmt=["%.6f", *["%.12f"] * 7])
