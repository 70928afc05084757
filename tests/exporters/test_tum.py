"""The tum format, read with evo and with SplaTAM's pairing rule."""

from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from c3vd_build.synthetic.colon import cast_rays, compute_camera_pose
from exporters.scene_helpers import (
    DEMO_VIDEO,
    assert_points_on_surface,
    export_demo_scene,
    read_point_cloud,
    unproject_depth,
)
from support.commands import run_cli
from support.optional_imports import read_tum_trajectory_file
from support.reference_geometry import compute_pinhole_rays


def test_scene_and_dataset_trajectories_match_synthetic_geometry(demo_directory, tmp_path):
    scene = export_demo_scene(demo_directory, tmp_path, "tum")
    expected_poses = np.array([compute_camera_pose(0, frame) for frame in range(8)])
    expected_poses[:, :3, 3] /= 1000
    for path in (scene / "groundtruth.txt", demo_directory / f"out/trajectories/{DEMO_VIDEO}.txt"):
        trajectory = read_tum_trajectory_file(path)
        assert trajectory.check()[0]
        np.testing.assert_allclose(trajectory.poses_se3, expected_poses, atol=1e-8)
        np.testing.assert_allclose(trajectory.timestamps, np.arange(8) / 29.97, atol=1e-6)
    color, depth = (dict(np.loadtxt(scene / name, str, skiprows=3)) for name in ("rgb.txt", "depth.txt"))
    assert list(map(float, color)) == trajectory.timestamps.tolist()
    assert np.loadtxt(scene / "associations.txt", str).tolist() == [[t, color[t], t, depth[t]] for t in depth]
    *_, cx, _, codes_per_meter = np.loadtxt(scene / "camera.txt")
    depth_mm = np.array(Image.open(scene / depth["0.033367"])) / codes_per_meter * 1000
    assert cx == 255.5
    expected_mm = cast_rays(*compute_pinhole_rays(512, 512, 89), compute_camera_pose(0, 1)).depth_mm
    assert np.median(np.abs(depth_mm - expected_mm)) < 0.003


@pytest.mark.parametrize(("unit", "mm_per_unit"), [("m", 1000), ("cm", 10), ("mm", 1)])
def test_timestamp_pairing_gives_surface_points_in_each_unit(demo_directory, tmp_path, unit, mm_per_unit):
    output = run_cli("export", demo_directory / "out", tmp_path, "--format", "tum", "--unit", unit, "--split", "train")
    assert ("--unit cm" in output) == (unit == "m")
    (scene,) = tmp_path.iterdir()
    *_, fx, fy, cx, cy, depth_scale = np.loadtxt(scene / "camera.txt")
    color, depth = (np.loadtxt(scene / name, str, skiprows=3) for name in ("rgb.txt", "depth.txt"))
    trajectory = read_tum_trajectory_file(scene / "groundtruth.txt")
    for timestamp, color_file in color:
        depth_file = depth[np.abs(depth[:, 0].astype(float) - float(timestamp)).argmin(), 1]
        assert Path(depth_file).name == Path(color_file).name
        pose = trajectory.poses_se3[np.abs(trajectory.timestamps - float(timestamp)).argmin()]
        depth_image = np.array(Image.open(scene / depth_file)) / depth_scale
        assert_points_on_surface(mm_per_unit * unproject_depth(depth_image, fx, fy, cx, cy, pose), 0.003)
    assert_points_on_surface(mm_per_unit * read_point_cloud(scene / "points.ply")[0], 0.02)
