"""The colmap and 3dgs formats, read with pycolmap and compared with the synthetic geometry."""

import json

import cv2
import numpy as np
import pytest
from PIL import Image

from c3vd_build.synthetic.colon import cast_rays, compute_camera_pose
from exporters.scene_helpers import NEAR_PATCH_DEPTHS_MM, export_demo_scene, iterate_expected_frames
from support.commands import build_dataset, run_cli
from support.constants import TRAIN_VIDEO
from support.files import hash_files, read_rows, read_shard
from support.optional_imports import import_test_library

HELD_OUT_IMAGES = ["000000.png", "000007.png", "000008.png"]  # of a scene of 10 frames


def test_model_matches_synthetic_geometry(demo_directory, tmp_path):
    pycolmap = import_test_library("pycolmap")
    scene = export_demo_scene(demo_directory, tmp_path, "colmap")
    model = pycolmap.Reconstruction(scene / "sparse/0")
    assert model.num_images() == 8 and model.num_points3D() == pytest.approx(100_000, rel=0.01)
    for image in model.images.values():
        pose = compute_camera_pose(0, int(image.name[:-4]))
        np.testing.assert_allclose(image.cam_from_world().inverse().matrix(), pose[:3], atol=1e-5)
        pixels = np.array(Image.open(scene / "images" / image.name))
        for observation in list(image.points2D)[::200]:
            point = model.points3D[observation.point3D_id]
            u, v = image.project_point(point.xyz)
            np.testing.assert_allclose((u, v), observation.xy, atol=0.01)
            if image.name not in HELD_OUT_IMAGES:
                assert (u % 1, v % 1) == pytest.approx((0.5, 0.5), abs=0.01)
                assert (pixels[int(v), int(u)] == point.color).all()
    # Viewed from the first camera, every image's points lie on the surface.
    world_points = np.array([[*point.xyz, 1] for point in model.points3D.values()])
    x, y, z, _ = np.linalg.inv(compute_camera_pose(0, 0)) @ world_points.T
    assert np.median(np.abs(cast_rays(x, y, z, compute_camera_pose(0, 0)).depth_mm - z)) < 0.003
    stored_png = read_shard(next(demo_directory.glob("out/data/train/*/*")))["rgb_prev"][0]["bytes"].as_py()
    assert (scene / "images/000000.png").read_bytes() == stored_png


def test_binary_and_text_models_agree_with_depth_images(dataset_template, tmp_path):
    pycolmap = import_test_library("pycolmap")
    run_cli("export", dataset_template, tmp_path, "--format", "colmap", "--unit", "cm", "--include", TRAIN_VIDEO)
    binary, text = pycolmap.Reconstruction(), pycolmap.Reconstruction()
    binary.read_binary(tmp_path / TRAIN_VIDEO / "sparse/0")
    text.read_text(tmp_path / TRAIN_VIDEO / "sparse/0")
    assert binary.num_images() == 10 and binary.num_points3D() == text.num_points3D()
    for image_id, image in binary.images.items():
        np.testing.assert_allclose(image.cam_from_world().matrix(), text.images[image_id].cam_from_world().matrix())
        depth_codes = np.array(Image.open(tmp_path / TRAIN_VIDEO / "depths" / image.name))
        assert image.num_points3D > 1000  # gsplat's depth loss needs points in every image
        relative_errors = []
        for index, observation in list(enumerate(image.points2D))[::50]:
            np.testing.assert_allclose(text.images[image_id].points2D[index].xy, observation.xy)
            for model in (binary, text):
                point = model.points3D[observation.point3D_id]
                assert (image_id, index) in [(entry.image_id, entry.point2D_idx) for entry in point.track.elements]
            depth_cm = depth_codes[int(observation.y()), int(observation.x())] / 6553.5
            relative_errors.append(abs((image.cam_from_world() * point.xyz)[2] / depth_cm - 1))
        if image.name in HELD_OUT_IMAGES:
            assert np.median(relative_errors) < 0.02
        else:
            assert max(relative_errors) < 1e-5


@pytest.mark.parametrize(("unit", "mm_per_unit"), [("mm", 1), ("cm", 10)])
def test_3dgs_inverse_depth_decodes_correctly(extreme_depth_dataset, output_directory, tmp_path, unit, mm_per_unit):
    raw = extreme_depth_dataset.with_name("raw")
    build_dataset(raw, output_directory, "--fov", "auto", "--include", TRAIN_VIDEO, "--layout", "frames")
    output = run_cli("export", output_directory, tmp_path / "scenes", "--format", "3dgs", "--unit", unit)
    assert "-d depths" in output and "--no-depth" in output.splitlines()[-1]
    scene = tmp_path / "scenes" / TRAIN_VIDEO
    params = json.loads((scene / "sparse/0/depth_params.json").read_text())
    median_scale = np.median([entry["scale"] for entry in params.values()])
    assert len(params) == 10
    for row in read_rows(output_directory):
        frame, stored_mm = row["frame_idx"], np.array(row["depth"]) / 655.35
        assert not stored_mm.all()
        entry = params[f"{frame:06d}"]
        assert 0.2 * median_scale <= entry["scale"] <= 5 * median_scale  # otherwise the reader drops the depth
        inverse = cv2.imread(str(scene / f"depths/{frame:06d}.png"), -1) / 65536 * entry["scale"] + entry["offset"]
        tolerance = 0.004 if frame in NEAR_PATCH_DEPTHS_MM else 0.0008
        np.testing.assert_allclose(mm_per_unit / inverse, np.where(stored_mm > 0, stored_mm, 100), rtol=tolerance)
        if frame in NEAR_PATCH_DEPTHS_MM:
            expected_mm = round(NEAR_PATCH_DEPTHS_MM[frame] * 655.35) / 655.35
            assert mm_per_unit / inverse.max() == pytest.approx(expected_mm, rel=1e-6)


def test_wide_3dgs_scene_has_alpha_and_no_depth_target(extreme_depth_dataset, tmp_path):
    pycolmap = import_test_library("pycolmap")
    output = run_cli("export", extreme_depth_dataset, tmp_path, "--format", "3dgs")
    assert TRAIN_VIDEO in output and "--fov auto" in output and "-d depths" not in output
    scene = tmp_path / TRAIN_VIDEO
    assert not list(scene.rglob("depth*")) and (scene / "points.ply").exists()
    for frame, rgb, depth_mm in iterate_expected_frames(extreme_depth_dataset):
        image = np.array(Image.open(scene / f"images/{frame:06d}.png"))
        assert (image == np.dstack([rgb, (depth_mm > 0) * 255])).all()
    mask = np.array(Image.open(scene / "mask.png"))
    model = pycolmap.Reconstruction(scene / "sparse/0")
    for name in HELD_OUT_IMAGES:
        columns, rows = np.array([point.xy for point in model.find_image_with_name(name).points2D]).T
        assert np.mean(mask[rows.astype(int), columns.astype(int)] > 0) > 0.999  # xy is rounded


def test_colmap_suggests_3dgs_which_has_same_model_and_images(dataset_template, tmp_path):
    output = run_cli("export", dataset_template, tmp_path / "a", "--format", "colmap", "--include", TRAIN_VIDEO)
    assert "--format 3dgs" in output
    run_cli("export", dataset_template, tmp_path / "b", "--format", "3dgs", "--include", TRAIN_VIDEO)
    for pattern in ("*/images/*", "*/sparse/0/*.bin"):
        assert hash_files(tmp_path / "a", pattern) == hash_files(tmp_path / "b", pattern) != {}
