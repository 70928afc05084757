"""Export scenes, and compare them with the synthetic colon's exact geometry."""

import numpy as np
from PIL import Image

from c3vd_build.synthetic.colon import cast_rays, compute_camera_pose
from support.commands import run_cli
from support.files import read_rows

DEMO_VIDEO = "c1_synthetic_t1_v1"
NEAR_PATCH_DEPTHS_MM = {2: 0.21, 3: 0.6}  # by frame index, in the `extreme_depth_dataset` fixture


def export_demo_scene(demo_directory, output_directory, format_name):
    """Export DEMO_VIDEO, and return the scene's directory."""
    run_cli("export", demo_directory / "out", output_directory, "--format", format_name, "--include", "*_t1_*")
    assert [path.name for path in output_directory.iterdir()] == [DEMO_VIDEO]
    return output_directory / DEMO_VIDEO


def assert_points_on_surface(points_mm, max_median_error_mm):
    """Bound the median error along the first camera's rays, which is at least the distance to the surface."""
    world_from_camera = compute_camera_pose(0, 0)
    camera_from_world = np.linalg.inv(world_from_camera)
    sample_mm = points_mm[:: 1 + len(points_mm) // 5000]
    x, y, z = (sample_mm @ camera_from_world[:3, :3].T + camera_from_world[:3, 3]).T
    relative_errors = np.abs(cast_rays(x, y, z, world_from_camera).depth_mm / z - 1)
    median_error_mm = np.median(relative_errors * np.linalg.norm([x, y, z], axis=0))
    print(f"{len(points_mm)} points, {median_error_mm:.4f} mm from the surface")
    assert median_error_mm < max_median_error_mm


def unproject_depth(depth, fx, fy, cx, cy, world_from_camera):
    """Return the world points of every 199th pixel with nonzero `depth`."""
    v, u = np.nonzero(depth)
    points = np.stack([(u - cx) / fx, (v - cy) / fy, np.ones(len(u))], -1) * depth[v, u, None]
    return points[::199] @ world_from_camera[:3, :3].T + world_from_camera[:3, 3]


def read_point_cloud(path):
    """Return a PLY file's positions and colors. Other tests use pycolmap, which is slow on the demo's files."""
    points = np.frombuffer(path.read_bytes().split(b"end_header\n", 1)[1], "(3,)<f4,(3,)u1")
    return points["f0"].astype(float), points["f1"]


def iterate_expected_frames(dataset_directory):
    """Yield each frame's index, color and depth in mm, with 100 for far pixels and 0 for empty ones."""
    field_mask = np.array(Image.open(next(dataset_directory.glob("assets/mask-*")))) > 0
    for row in read_rows(dataset_directory):
        depth_mm = np.array(row["depth"]) / 655.35
        is_far = field_mask & (depth_mm == 0)
        assert is_far.any() and not field_mask.all()
        yield row["frame_idx"], np.array(row["rgb"]), np.where(is_far, 100, depth_mm)
