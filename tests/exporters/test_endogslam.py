"""The endogslam format, decoded with EndoGSLAM's conventions."""

import numpy as np
import yaml
from PIL import Image

from c3vd_build.synthetic.colon import compute_camera_pose
from exporters.scene_helpers import (
    assert_points_on_surface,
    export_demo_scene,
    iterate_expected_frames,
    unproject_depth,
)
from support.commands import run_cli
from support.constants import TRAIN_VIDEO


def test_depth_and_poses_match_synthetic_geometry(demo_directory, tmp_path):
    scene = export_demo_scene(demo_directory, tmp_path, "endogslam")
    config = yaml.safe_load((scene / "camera.yaml").read_text())
    camera = config["camera_params"]
    assert (config["dataset_name"], camera["png_depth_scale"], camera["crop_edge"]) == ("c3vd", 2.55, 0)
    assert config["use_dep"] is True  # a top-level key, not one of camera_params
    colors, depths = sorted(scene.glob("color/*.png")), sorted(scene.glob("depth/*.tiff"))
    poses = np.loadtxt(scene / "pose.txt", delimiter=",").reshape(-1, 4, 4).swapaxes(-1, -2)
    assert len(colors) == len(depths) == len(poses) == 8
    assert Image.open(colors[0]).size == (camera["image_width"], camera["image_height"])
    for frame, (path, pose) in enumerate(zip(depths, poses, strict=True)):
        np.testing.assert_allclose(pose, compute_camera_pose(0, frame), atol=1e-5)
        depth_mm = np.array(Image.open(path)) / camera["png_depth_scale"]
        assert_points_on_surface(
            unproject_depth(depth_mm, *(camera[key] for key in ("fx", "fy", "cx", "cy")), pose), 0.003
        )


def test_depth_is_255_for_far_pixels_and_0_for_empty_pixels(extreme_depth_dataset, tmp_path):
    run_cli("export", extreme_depth_dataset, tmp_path, "--format", "endogslam")
    for frame, _, depth_mm in iterate_expected_frames(extreme_depth_dataset):
        values = np.array(Image.open(tmp_path / TRAIN_VIDEO / f"depth/{frame:06d}.tiff"))
        np.testing.assert_allclose(values / 2.55, depth_mm, atol=1e-4)
        assert (values.astype(np.uint16)[depth_mm == 100] == 255).all()  # EndoGSLAM's metric rounds down
