"""A scene's surface points, random initial points and mesh."""

import json
import shutil

import numpy as np
import pytest
import trimesh
from PIL import Image
from scipy.spatial import KDTree

from c3vd_build import export
from c3vd_build.exporters import point_cloud
from c3vd_build.synthetic.colon import cast_rays, compute_camera_pose
from exporters.scene_helpers import assert_points_on_surface, export_demo_scene, read_point_cloud
from support.commands import build_dataset, run_cli
from support.constants import TRAIN_VIDEO, VAL_VIDEO
from support.files import flip_bit, read_raw_poses, write_raw_poses
from support.optional_imports import import_test_library
from support.reference_geometry import compute_pinhole_rays


def test_surface_points_are_evenly_downsampled_and_colored(demo_directory, tmp_path):
    scene = export_demo_scene(demo_directory, tmp_path, "nerfstudio")
    transforms = json.loads((scene / "transforms.json").read_text())
    points, colors = read_point_cloud(scene / transforms["ply_file_path"])
    points_mm = points * transforms["metres_per_unit"] * 1000
    assert_points_on_surface(points_mm, 0.02)
    assert len(np.unique(np.floor(points_mm / 0.3), axis=0)) > 0.99 * len(points_mm)
    red, green, _ = np.mean(colors, axis=0)
    assert red > green > 20
    tree, rays = KDTree(points_mm), compute_pinhole_rays(64, 64, 88)
    assert np.percentile(tree.query(points_mm[::20], k=2)[0][:, 1], 10) > 0.05
    for frame in (1, 6):
        pose = compute_camera_pose(0, frame)
        surface_mm = (np.stack(rays, -1) * cast_rays(*rays, pose).depth_mm[..., None]) @ pose[:3, :3].T + pose[:3, 3]
        assert np.percentile(tree.query(surface_mm)[0], 95) < 0.4


def test_point_count_depends_on_surface_not_video_length(raw_directory, output_directory, dataset_template, tmp_path):
    for path in list((raw_directory / TRAIN_VIDEO).glob("*/*")):
        for repetition in range(1, 5):  # repeat the same ten frames
            shutil.copy(path, path.with_name(f"{int(path.name[:4]) + 10 * repetition:04d}{path.name[4:]}"))
    write_raw_poses(raw_directory / TRAIN_VIDEO, np.tile(read_raw_poses(raw_directory / TRAIN_VIDEO), (5, 1, 1)))
    build_dataset(raw_directory, output_directory)
    for dataset in (dataset_template, output_directory):
        run_cli("export", dataset, tmp_path / "scenes" / dataset.name, "--format", "tum", "--include", TRAIN_VIDEO)
    short_ply, long_ply = (
        tmp_path / "scenes" / dataset.name / TRAIN_VIDEO / "points.ply"
        for dataset in (dataset_template, output_directory)
    )
    # The short video's points come from seven of the ten distinct frames.
    assert long_ply.stat().st_size < 10 / 7 * short_ply.stat().st_size


def test_voxel_size_grows_above_max_point_count(dataset_template, tmp_path, monkeypatch):
    monkeypatch.setattr(point_cloud, "_MAX_SURFACE_POINTS", 2000)
    (scene,) = export(dataset_template, tmp_path, "tum", include=TRAIN_VIDEO).written
    header = (scene / "points.ply").read_bytes().split(b"\n")
    assert 300 < int(header[3].removeprefix(b"element vertex ")) <= 2000


def test_random_points_fill_each_view_and_are_off_the_surface(dataset_without_depth, tmp_path):
    pycolmap = import_test_library("pycolmap")
    run_cli("export", dataset_without_depth, tmp_path, "--format", "colmap")
    model, point_model = pycolmap.Reconstruction(tmp_path / TRAIN_VIDEO / "sparse/0"), pycolmap.Reconstruction()
    point_model.import_PLY(str(tmp_path / TRAIN_VIDEO / "random_points.ply"))
    np.testing.assert_allclose(point_model.compute_centroid(), model.compute_centroid(), atol=1e-3)
    mask = np.array(Image.open(tmp_path / TRAIN_VIDEO / "mask.png"))
    assert model.num_images() == 10
    for image in model.images.values():
        observations = list(image.points2D)[::10]
        pixels = np.array([observation.xy for observation in observations])
        points = np.array([model.points3D[observation.point3D_id].xyz for observation in observations])
        camera_points = image.cam_from_world() * points
        np.testing.assert_allclose(image.camera.img_from_cam(camera_points), pixels, atol=0.01)
        assert mask[pixels[:, 1].astype(int), pixels[:, 0].astype(int)].all()
        x, y, z = camera_points.T
        assert 4.9 < z.min() < 10 and 95 < z.max() < 100.1
        assert np.median(np.abs(cast_rays(x, y, z, compute_camera_pose(0, int(image.name[:-4]))).depth_mm - z)) > 10


@pytest.mark.parametrize(
    ("format_name", "mm_per_unit"), [("colmap", 1), ("tum", 1000), ("nerfstudio", 100_000 / 65535)]
)
def test_mesh_matches_raw_mesh_in_scene_unit(raw_template, dataset_template, tmp_path, format_name, mm_per_unit):
    run_cli("export", dataset_template, tmp_path, "--format", format_name, "--include", TRAIN_VIDEO)
    mesh = trimesh.load(tmp_path / TRAIN_VIDEO / "mesh.ply", process=False)
    lines = (raw_template / TRAIN_VIDEO / "coverage_mesh.obj").read_text().replace("/", " ").splitlines()
    vertices_mm, faces = (np.loadtxt([line[2:] for line in lines if line[:2] == key]) for key in ("v ", "f "))
    np.testing.assert_allclose(mesh.vertices * mm_per_unit, vertices_mm, atol=1e-4)
    assert (mesh.faces + 1 == faces[:, ::2]).all()
    observed = mesh.metadata["_ply_raw"]["face"]["data"]["observed"]
    assert (observed == (faces[:, 1] == 1)).all() and 0 < observed.mean() < 1


def test_only_unsupported_mesh_gets_a_note(raw_directory, output_directory, tmp_path):
    (raw_directory / TRAIN_VIDEO / "coverage_mesh.obj").write_text("solid wall\n")
    (raw_directory / VAL_VIDEO / "coverage_mesh.obj").unlink()
    build_dataset(raw_directory, output_directory, "--include", TRAIN_VIDEO, "--include", VAL_VIDEO)
    result = export(output_directory, tmp_path / "scenes", "tum")
    (note,) = result.notes
    assert TRAIN_VIDEO in note and "mesh.ply" in note
    assert [path.name for path in result.written] == [TRAIN_VIDEO, VAL_VIDEO]
    assert not list(tmp_path.glob("scenes/*/mesh.ply"))
    assert export(output_directory, tmp_path / "scenes", "tum").already_there == result.written


def test_export_rejects_corrupt_mesh(built_dataset, tmp_path):
    flip_bit(built_dataset / f"meshes/{TRAIN_VIDEO}.obj.gz")
    assert f"{TRAIN_VIDEO}.obj.gz" in run_cli(
        "export", built_dataset, tmp_path / "scenes", "--format", "tum", "--include", TRAIN_VIDEO, exit_code=1
    )
    assert not list((tmp_path / "scenes").iterdir())
