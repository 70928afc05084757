"""The nerfstudio format, decoded with nerfstudio's conventions."""

import json
from pathlib import Path

import numpy as np
from PIL import Image

from c3vd_build.synthetic.colon import cast_rays, compute_camera_pose
from exporters.scene_helpers import export_demo_scene
from support.commands import build_dataset, run_cli
from support.constants import TRAIN_VIDEO
from support.reference_geometry import compute_pinhole_rays


def test_depth_and_poses_match_synthetic_geometry(demo_directory, tmp_path):
    scene = export_demo_scene(demo_directory, tmp_path, "nerfstudio")
    transforms = json.loads((scene / "transforms.json").read_text())
    assert len(transforms["frames"]) == 8
    assert transforms["depth_unit_scale_factor"] == 0.001  # nerfstudio's default, used regardless of this value
    for frame in transforms["frames"]:
        assert Image.open(scene / frame["file_path"]).size == (transforms["w"], transforms["h"])
        depth = np.array(Image.open(scene / frame["depth_file_path"])) * transforms["depth_unit_scale_factor"]
        # Pixel centers are at half-integers; x is right, y up and z backward.
        u, v = np.meshgrid(np.arange(transforms["w"]) + 0.5, np.arange(transforms["h"]) + 0.5)
        x = (u - transforms["cx"]) / transforms["fl_x"]
        y = -(v - transforms["cy"]) / transforms["fl_y"]
        camera_points = np.stack([x, y, -np.ones_like(x)], -1) * depth[..., None]
        matrix = np.array(frame["transform_matrix"])
        actual_mm = (camera_points @ matrix[:3, :3].T + matrix[:3, 3]) * transforms["metres_per_unit"] * 1000

        pose = compute_camera_pose(0, int(Path(frame["file_path"]).stem))
        rays = [axis[::8, ::8] for axis in compute_pinhole_rays(512, 512, 89)]
        camera_points_mm = np.stack(rays, -1) * cast_rays(*rays, pose).depth_mm[..., None]
        expected_mm = camera_points_mm @ pose[:3, :3].T + pose[:3, 3]
        assert np.median(np.linalg.norm(actual_mm[::8, ::8] - expected_mm, axis=-1)) < 0.003


def test_mask_covers_empty_pixels_of_wide_view(raw_template, output_directory, tmp_path):
    build_dataset(raw_template, output_directory, "--fov", 120)
    run_cli("export", output_directory, tmp_path / "scenes", "--format", "nerfstudio")
    scene = tmp_path / "scenes" / TRAIN_VIDEO
    frame = json.loads((scene / "transforms.json").read_text())["frames"][0]
    mask = np.array(Image.open(scene / frame["mask_path"]))
    image = np.array(Image.open(scene / frame["file_path"]))
    assert ((mask > 0) == image.any(axis=2)).all() and not mask.all()
