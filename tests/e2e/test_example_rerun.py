"""The Rerun recipe, whose recording is read back with Rerun's own reader."""

import sys
from collections import defaultdict

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from support.commands import run_subprocess
from support.constants import PROJECT_ROOT, TEST_VIDEO
from support.predictions import build_pose_matrices, read_true_depths_mm, read_true_trajectory, save_depths, save_tum


def test_recording_has_the_frames_trajectories_and_predictions(frames_template, tmp_path):
    chunks = pytest.importorskip("rerun.chunk")
    world_from_cameras = read_true_trajectory(frames_template)
    other_from_world = build_pose_matrices(Rotation.from_rotvec([[0.3, -1, 2]]), [[1, 2, 3]])
    predicted_poses = other_from_world @ world_from_cameras
    predicted_poses[:, :3, 3] *= 7
    save_tum(tmp_path / f"{TEST_VIDEO}.txt", predicted_poses)
    save_depths(tmp_path / TEST_VIDEO, read_true_depths_mm(frames_template), "{:04d}.npy")

    command = [sys.executable, PROJECT_ROOT / "scripts/examples/rerun_viewer.py"]
    run_subprocess(frames_template, TEST_VIDEO, tmp_path, "--save", tmp_path / "video.rrd", command=command)

    rows = defaultdict(list)
    for chunk in chunks.RrdReader(tmp_path / "video.rrd").stream():
        rows[chunk.entity_path] += chunk.to_record_batch().to_pylist()
    for entity in ("rgb", "true_depth", "predicted_depth"):
        assert sorted(row["frame"] for row in rows[f"/world/camera/image/{entity}"]) == list(range(10))
    true_positions_m = world_from_cameras[:, :3, 3]
    for entity in ("true_trajectory", "predicted_trajectory"):
        np.testing.assert_allclose(rows[f"/world/{entity}"][0]["LineStrips3D:strips"][0], true_positions_m, atol=1e-6)
    for row in rows["/world/camera"]:
        rotation = np.reshape(row["Transform3D:mat3x3"], (3, 3), order="F")
        np.testing.assert_allclose(rotation, world_from_cameras[row["frame"], :3, :3], atol=1e-6)
    assert max(row["Scalars:scalars"][0] for row in rows["/abs_rel"]) < 1e-6
