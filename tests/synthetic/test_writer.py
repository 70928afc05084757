import numpy as np
import pytest
from PIL import Image
from scipy.spatial import KDTree

from c3vd_build.core.triangles import compute_nearest_distances
from c3vd_build.errors import OutputConflictError
from c3vd_build.storage.mesh import parse_mesh
from c3vd_build.synthetic.writer import write_raw_videos
from support.files import read_raw_poses
from support.reference_geometry import V2_CAMERA, decode_depth_mm


def test_demo_mesh_matches_rendered_depth(demo_directory):
    video = demo_directory / "raw/c1_synthetic_t3_v1"
    mesh = parse_mesh((video / "coverage_mesh.obj").read_bytes(), "")
    triangles_mm = 1000 * mesh.vertices[mesh.faces]
    rays = np.stack(V2_CAMERA.rays(*np.meshgrid(np.arange(0, 1350, 5), np.arange(0, 1080, 5))), axis=-1)
    points_mm = []
    for frame, pose in enumerate(read_raw_poses(video)):
        depth = decode_depth_mm(Image.open(video / f"depth/{frame:04d}_depth.tiff"))[::5, ::5]
        camera_points_mm = (rays / rays[..., 2:] * depth[..., None])[(depth > 0) & (depth < 100)]
        points_mm.append(camera_points_mm @ pose[:3, :3].T + pose[:3, 3])
    points_mm = np.concatenate(points_mm)

    distances = compute_nearest_distances(points_mm[::499], triangles_mm[mesh.observed])
    assert np.median(distances) < 0.02 and np.percentile(distances, 99) < 0.1
    nearest_point_distances, _ = KDTree(points_mm).query(triangles_mm.mean(axis=1), distance_upper_bound=2)
    assert 0.2 < mesh.observed.mean() < 0.8
    is_within_range = np.linalg.norm(triangles_mm[:, 0] - pose[:3, 3], axis=1) < 90
    assert np.mean(nearest_point_distances[mesh.observed & is_within_range] < 1) > 0.98
    assert np.mean(nearest_point_distances[~mesh.observed] < 0.2) < 0.01


def test_write_raw_videos_rejects_directory_with_other_files(tmp_path):
    (tmp_path / "notes.txt").touch()
    with pytest.raises(OutputConflictError):
        write_raw_videos(tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]
