"""Normals, flow, covisibility, resizing and warping of items, compared with the exact synthetic geometry."""

import numpy as np
import pytest
from scipy.ndimage import map_coordinates

from c3vd_build import BadSettings, FrameDataset, TripletDataset, warp
from c3vd_build.synthetic.colon import cast_rays, compute_camera_pose
from support.commands import build_dataset, run_cli
from support.constants import REAL_DATA_DIRECTORY, TRAIN_VIDEO, requires_real_data
from support.reference_geometry import SMALL_CAMERA, compute_pinhole_rays


def compute_true_points_mm(x, y, z, frame):
    """Return the H x W x 3 surface points on the rays (x, y, z), in the camera coordinates of `frame`."""
    return np.stack([x / z, y / z, z / z], -1) * cast_rays(x, y, z, compute_camera_pose(0, frame)).depth_mm[..., None]


def compute_true_normals(x, y, z, frame):
    points = compute_true_points_mm(x, y, z, frame)
    delta = 1e-6 * z
    x_tangents = compute_true_points_mm(x + delta, y, z, frame) - points
    y_tangents = compute_true_points_mm(x, y + delta, z, frame) - points
    normals = np.cross(y_tangents, x_tangents)
    return normals / np.linalg.norm(normals, axis=-1, keepdims=True)


def compute_angle_degrees(a, b):
    return np.degrees(np.arccos((a * b).sum(-1).clip(-1, 1)))


def measure_correspondences(item, side):
    """Return the median flow error in pixels, and the covisibility of the occluded and of the visible pixels."""
    world_from_neighbor = compute_camera_pose(0, item[f"frame_idx_{side}"])
    neighbor_from_center = np.linalg.solve(world_from_neighbor, compute_camera_pose(0, 3))
    center_points = compute_true_points_mm(*compute_pinhole_rays(512, 512, 89), 3)
    points = center_points @ neighbor_from_center[:3, :3].T + neighbor_from_center[:3, 3]
    projected_px = points[..., :2] / points[..., 2:] * 256 / np.tan(np.radians(44.5)) + 255.5
    expected_flow = projected_px - np.stack(np.meshgrid(np.arange(512), np.arange(512)), -1)
    error_px = np.median(np.linalg.norm(item[f"flow_{side}"] - expected_flow, axis=-1)[item["valid"]])

    in_bounds = item["valid"] & (np.abs(projected_px - 255.5) < 256).all(-1)
    occluded = cast_rays(*np.moveaxis(points, -1, 0), world_from_neighbor).depth_mm < points[..., 2] - 0.01
    covisible = item[f"covisible_{side}"]
    assert covisible[~in_bounds].mean() < 0.001
    return error_px, covisible[in_bounds & occluded], covisible[in_bounds & ~occluded]


@pytest.mark.parametrize("size", [512, 256])
def test_pinhole_normals_match_ground_truth(demo_directory, size):
    normals = FrameDataset(demo_directory / "out", columns=["normals"], size=size)[3]["normals"]
    valid = normals.any(-1)
    expected = compute_true_normals(*compute_pinhole_rays(size, size, 89), 3)
    error_degrees = compute_angle_degrees(normals, expected)[valid].mean()
    print(f"{size} px: normals {error_degrees:.2f} degrees, {valid.mean():.1%} valid")
    assert error_degrees < 1 and valid.mean() > 0.9
    np.testing.assert_allclose(np.linalg.norm(normals[valid], axis=-1), 1, atol=1e-5)


def test_fisheye_normals_match_ground_truth(fisheye_template):
    normals = FrameDataset(fisheye_template, columns=["normals"])[3]["normals"]
    rays = SMALL_CAMERA.rays(*np.meshgrid(np.arange(270), np.arange(216)))
    assert np.median(compute_angle_degrees(normals, compute_true_normals(*rays, 3))[normals.any(-1)]) < 0.3


def test_flow_and_covisibility_match_ground_truth(demo_directory):
    columns = ["depth", "flow_prev", "flow_next", "covisible_prev", "covisible_next"]
    item = TripletDataset(demo_directory / "out", stride=3, columns=columns)[0]
    errors_px, occluded, visible = zip(*(measure_correspondences(item, side) for side in ("prev", "next")), strict=True)
    recall = 1 - np.concatenate(occluded).mean()
    false_positive_rate = 1 - np.concatenate(visible).mean()
    print(f"flow {max(errors_px):.5f} px; occlusion recall {recall:.1%}, false positives {false_positive_rate:.2%}")
    assert max(errors_px) < 0.01 and recall >= 0.95 and false_positive_rate < 0.02


@requires_real_data
def test_real_normals_agree_between_frames_after_rotation(output_directory):
    run_cli(REAL_DATA_DIRECTORY / "v1/cecum_t1_a", output_directory, "--stride", 30)
    item = TripletDataset(output_directory, columns=["normals", "flow_prev", "covisible_prev"])[0]
    v, u = np.mgrid[:512, :512] + np.moveaxis(item["flow_prev"], -1, 0)[::-1]
    prev_normals = FrameDataset(output_directory, columns=["normals"])[0]["normals"]
    sampled_normals = np.stack([map_coordinates(prev_normals[..., axis], [v, u], order=1) for axis in range(3)], -1)
    sampled_normals /= np.linalg.norm(sampled_normals, axis=-1, keepdims=True) + 1e-9
    valid = item["covisible_prev"] & item["normals"].any(-1) & sampled_normals.any(-1)
    rotated_normals = item["normals"] @ item["pose_curr2prev"][:3, :3].T
    error_degrees = np.median(compute_angle_degrees(rotated_normals, sampled_normals)[valid])
    print(f"real normals: {error_degrees:.2f} degrees")
    assert error_degrees < 0.5 and valid.mean() > 0.5


def test_neighbor_depth_and_filled_mask_match_stored_images(raw_template, output_directory):
    build_dataset(raw_template, output_directory, "--fov", 120)
    item = TripletDataset(output_directory, columns=["rgb_curr", "depth", "depth_prev", "depth_next", "filled"])[0]
    frames = FrameDataset(output_directory)
    np.testing.assert_equal([item["depth_prev"], item["depth_next"]], [frames[0]["depth"], frames[2]["depth"]])
    np.testing.assert_array_equal(item["filled"], item["rgb_curr"].any(-1))
    assert not item["filled"].all()


@pytest.mark.parametrize("size", [256, (320, 200), (600, 640)])
def test_resized_depth_and_K_match_ground_truth(demo_directory, size):
    item = TripletDataset(demo_directory / "out", size=size)[0]
    (fx, _, cx), (_, fy, cy), _ = item["K"].astype(float)
    u, v = np.meshgrid(*map(np.arange, np.broadcast_to(size, 2)))
    expected = cast_rays((u - cx) / fx, (v - cy) / fy, 1.0, compute_camera_pose(0, 1))
    assert np.median(np.abs(item["depth"] * 1000 - expected.depth_mm)) < 0.002
    assert np.abs(item["rgb_curr"].astype(float) - expected.rgb).mean() < 1
    assert set(np.unique(item["occlusion"])) == {0, 255}


def test_warp_aligns_neighbor_with_center_frame(demo_directory):
    prev_item, item = TripletDataset(demo_directory / "out")[1:3]
    warped = warp(prev_item["depth"], item["depth"], item["pose_curr2prev"], item["K"])
    assert 0.9 < warped.valid.mean() < 1 and not warped.image[~warped.valid].any()
    assert np.median(np.abs(warped.image - warped.depth)[warped.valid]) < 3e-6


def test_warp_accepts_masks_and_rejects_mismatched_shapes(dataset_template):
    dataset = TripletDataset(dataset_template)
    item, camera = dataset[2], dataset.camera(TRAIN_VIDEO)
    rgb, depth, valid = item["rgb_prev"], item["depth"], item["valid"]
    np.testing.assert_array_equal(warp(valid, depth, np.eye(4), camera).image, valid, strict=True)
    mismatched_pairs = [(np.moveaxis(rgb, -1, 0), depth), (rgb[::2, ::2], depth), (rgb[None], depth[None])]
    for neighbor_image, center_depth in mismatched_pairs:
        with pytest.raises(BadSettings) as error_info:
            warp(neighbor_image, center_depth, np.eye(4), item["K"])
        assert str(neighbor_image.shape) in str(error_info.value)
    with pytest.raises(BadSettings, match=r"resized\(64, 64\)"):
        warp(rgb, depth, np.eye(4), camera.resized(32, 32))


def test_warp_accepts_fisheye_camera_and_rejects_its_zero_K(fisheye_template):
    dataset = TripletDataset(fisheye_template, columns=["depth", "depth_prev"])
    item = dataset[2]
    warped = warp(item["depth_prev"], item["depth"], item["pose_curr2prev"], dataset.camera(TRAIN_VIDEO))
    assert np.median(np.abs(warped.image - warped.depth)[warped.valid]) < 5e-6
    with pytest.raises(BadSettings, match=r"\bK\b"):
        warp(item["depth_prev"], item["depth"], item["pose_curr2prev"], item["K"])
