"""Scoring a reconstructed surface against the coverage mesh."""

import gzip
import shutil

import numpy as np
import pytest
import trimesh
from msgspec.structs import replace
from PIL import Image
from scipy.spatial.transform import Rotation

from c3vd_build.core.poses import Trajectory
from c3vd_build.errors import (
    BadInput,
    C3VDError,
    IncompatibleDatasetError,
    MissingDependencyError,
)
from c3vd_build.evaluation import surface
from c3vd_build.evaluation.surface import estimate_sim3_from_poses, score_surface
from c3vd_build.loaders.video import StoredVideo
from c3vd_build.storage.manifest import create_file_entry
from c3vd_build.storage.migrations import read_manifest
from c3vd_build.synthetic import colon
from support.constants import TEST_VIDEO
from support.files import read_raw_poses
from support.reference_geometry import SMALL_CAMERA, decode_depth_mm

FRAMES = list(range(10))


ROTATION, SCALE, TRANSLATION = Rotation.from_rotvec([0.4, -2, 1]).as_matrix(), 0.037, np.array([3, -1, 2])


def to_predicted_world(points_mm):
    return SCALE * points_mm @ ROTATION.T + TRANSLATION


def to_predicted_poses(poses_mm):
    poses = poses_mm.copy()
    poses[:, :3, :3], poses[:, :3, 3] = ROTATION @ poses[:, :3, :3], to_predicted_world(poses[:, :3, 3])
    return dict(enumerate(poses))


class SurfaceScene:
    """The test video, and a reconstruction of it in a different world frame and unit."""

    def __init__(self, raw_directory, dataset_directory, directory):
        self.raw_directory, self.ply_path = raw_directory / TEST_VIDEO, directory / "surface.ply"
        root = shutil.copytree(dataset_directory, directory / "out")
        self.video = StoredVideo(root, read_manifest(root), TEST_VIDEO)
        self.poses_mm = read_raw_poses(self.raw_directory)
        self.predicted_poses = to_predicted_poses(self.poses_mm)

    def store_mesh(self, obj):
        compressed = gzip.compress(obj, 1)
        (self.video.root / "mesh.obj.gz").write_bytes(compressed)
        self.video.entry = replace(self.video.entry, mesh=create_file_entry("mesh.obj.gz", compressed))

    def save_prediction(self, points_mm, faces=None, **options):
        points = to_predicted_world(points_mm)
        geometry = trimesh.PointCloud(points) if faces is None else trimesh.Trimesh(points, faces, process=False)
        geometry.export(self.ply_path, **options)

    def compute_scores(self, frames=FRAMES):
        return score_surface(self.ply_path, self.video, frames, self.predicted_poses)

    def create_panels(self, *spans):
        """Return the vertices and faces of rectangles that face the first camera. A span is (left, right, z) in mm."""
        corners = np.array([(x, y, z) for left, right, z in spans for x in (left, right) for y in (-5, 5)], float)
        faces = np.concatenate([4 * index + np.array([[0, 1, 2], [1, 3, 2]]) for index in range(len(spans))])
        return corners @ self.poses_mm[0, :3, :3].T + self.poses_mm[0, :3, 3], faces


@pytest.fixture
def scene(raw_template, dataset_template, tmp_path, monkeypatch):
    monkeypatch.setattr(surface, "_SAMPLE_COUNT", 5000)
    return SurfaceScene(raw_template, dataset_template, tmp_path)


def test_true_mesh_is_perfect_and_offset_points_score_their_offset(scene):
    vertices, faces = colon.build_surface_mesh(5)
    scene.save_prediction(vertices, faces)
    perfect = {"accuracy_mm": 0, "completeness_mm": 0, "chamfer_mm": 0, "f_1mm": 1, "f_2mm": 1}
    assert scene.compute_scores() == pytest.approx(perfect, abs=0.001)
    mesh = trimesh.Trimesh(vertices, faces, process=False)
    scene.save_prediction(mesh.triangles_center + 0.3 * mesh.face_normals)
    assert scene.compute_scores()["accuracy_mm"] == pytest.approx(0.3, abs=0.01)


@pytest.mark.parametrize("encoding", ["binary", "ascii"])
def test_offset_plane_scores_its_offset(scene, encoding):
    scene.store_mesh(colon.format_obj(*scene.create_panels((-10, 10, 30)), [True] * 2).encode())
    scene.save_prediction(*scene.create_panels((-10, 10, 31.5)), encoding=encoding)
    expected = {"accuracy_mm": 1.5, "completeness_mm": 1.5, "chamfer_mm": 1.5, "f_1mm": 0, "f_2mm": 1}
    assert scene.compute_scores() == pytest.approx(expected, abs=0.002)


def test_completeness_is_area_weighted_over_visible_observed_faces(scene):
    visible = [(-10, 0, 30), (0, 1, 30), (1, 2, 30), (2, 10, 30)]
    occluded, outside_view, behind, too_far, unobserved = (
        (-5, 5, 40),
        (35, 45, 30),
        (-5, 5, -30),
        (50, 60, 101),
        (20, 28, 30),
    )
    truth = scene.create_panels(*visible, occluded, outside_view, behind, too_far, unobserved)
    scene.store_mesh(colon.format_obj(*truth, [True] * 16 + [False] * 2).encode())
    scene.save_prediction(*scene.create_panels((-10, 0, 30), occluded, outside_view, unobserved))
    recalls = 11 / 20, 12 / 20
    f_1mm, f_2mm = (2 * recall / (1 + recall) for recall in recalls)
    expected = {"accuracy_mm": 0, "completeness_mm": 2.5, "chamfer_mm": 1.25, "f_1mm": f_1mm, "f_2mm": f_2mm}
    assert scene.compute_scores([0]) == pytest.approx(expected, rel=0.03, abs=0.002)


def test_points_from_true_depth_score_well_in_both_views(raw_template, fisheye_template, scene, tmp_path):
    rays = np.stack(SMALL_CAMERA.rays(*np.meshgrid(np.arange(270), np.arange(216))), axis=-1)
    depth = decode_depth_mm(Image.open(scene.raw_directory / "depth/0000_depth.tiff"))
    points = (rays / rays[..., 2:] * depth[..., None])[(depth > 0) & (depth < 100)]
    in_pinhole = (np.abs(points[:, :2]) < points[:, 2:]).all(axis=1)
    points = points @ scene.poses_mm[0, :3, :3].T + scene.poses_mm[0, :3, 3]
    fisheye_scene = SurfaceScene(raw_template, fisheye_template, tmp_path / "wide")
    for view, view_points in ((scene, points[in_pinhole]), (fisheye_scene, points)):
        view.save_prediction(view_points)
        scores = view.compute_scores([0])
        assert scores["accuracy_mm"] < 0.12 and scores["completeness_mm"] < 0.3 and scores["f_2mm"] > 0.99
    fisheye_scene.save_prediction(points[in_pinhole])
    assert fisheye_scene.compute_scores([0])["completeness_mm"] > 1.5 * scores["completeness_mm"]


def test_visibility_uses_all_frames_and_excludes_masked_corners(raw_template, fisheye_template, scene, tmp_path):
    fisheye_scene = SurfaceScene(raw_template, fisheye_template, tmp_path / "wide")
    initially_too_far = scene.create_panels((-5, 5, 101))
    fisheye_scene.store_mesh(colon.format_obj(*initially_too_far, [True] * 2).encode())
    fisheye_scene.save_prediction(*initially_too_far)
    assert fisheye_scene.compute_scores()["f_1mm"] == 1

    corner = np.stack(SMALL_CAMERA.rays(np.array([8, 14, 8]), np.array([8, 8, 14])), axis=1) / 10
    corner = corner @ scene.poses_mm[0, :3, :3].T + scene.poses_mm[0, :3, 3]
    fisheye_scene.store_mesh(colon.format_obj(corner, np.array([[0, 1, 2]]), [True]).encode())
    with pytest.raises(IncompatibleDatasetError, match=TEST_VIDEO):
        fisheye_scene.compute_scores([0])


def test_subsampling_far_points_preserves_scores(scene, monkeypatch):
    vertices, _ = colon.build_surface_mesh(12)
    scene.save_prediction(np.concatenate([vertices, 10 * vertices - 9 * vertices.mean(axis=0)]))
    exact = scene.compute_scores()
    monkeypatch.setattr(surface, "_MAX_FAR_QUERY_COUNT", 3000)
    assert (
        scene.compute_scores() == pytest.approx(exact, rel=0.005) and scene.compute_scores()["f_1mm"] == exact["f_1mm"]
    )


def test_straight_trajectory_determines_roll():
    true = np.tile(np.eye(4), (20, 1, 1))
    true[:, 2, 3] = np.arange(20)
    predicted = np.array(list(to_predicted_poses(true).values()))
    predicted[:, :3, 3] += np.random.default_rng(0).normal(0, 0.01 * SCALE, (20, 3))
    recovered_point = estimate_sim3_from_poses(predicted, true) @ [*to_predicted_world(np.array([15, 0, 30])), 1]
    np.testing.assert_allclose(recovered_point, [15, 0, 30, 1], atol=0.03)


def test_alignment_uses_only_longest_segment(scene):
    scene.save_prediction(*colon.build_surface_mesh(5))
    scene.video.entry = replace(scene.video.entry, jumps=[3])
    for frame in range(3):
        scene.predicted_poses[frame][:3, 3] += 1
    assert scene.compute_scores()["chamfer_mm"] < 0.001


def test_unscorable_surface_raises_specific_error(scene, monkeypatch):
    def assert_error(error_type, pattern):
        with pytest.raises(error_type, match=pattern):
            scene.compute_scores()

    vertices, faces = colon.build_surface_mesh(5)
    trimesh.PointCloud(1000 * to_predicted_world(vertices)).export(scene.ply_path)
    assert_error(BadInput, "surface.ply.*1,000.*large")
    scene.store_mesh(colon.format_obj(vertices, faces, [False] * len(faces)).encode())
    assert_error(IncompatibleDatasetError, TEST_VIDEO)
    scene.predicted_poses = dict.fromkeys(FRAMES, scene.predicted_poses[0])
    assert_error(BadInput, "surface.ply.*predicted")
    scene.video.trajectory = Trajectory.from_matrices(0, np.tile(np.eye(4), (10, 1, 1)))
    assert_error(BadInput, "surface.ply.*true")
    scene.predicted_poses = {0: np.eye(4), 99: np.eye(4)}
    assert_error(BadInput, r"surface.ply.*\b1\b.*\b2\b")
    scene.video.entry = replace(scene.video.entry, mesh=None)
    assert_error(C3VDError, "c3vd-build RAW OUT")
    monkeypatch.setattr(surface, "find_spec", lambda name: None)
    assert_error(MissingDependencyError, "pip install libigl")
