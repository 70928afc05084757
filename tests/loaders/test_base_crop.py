"""`crop=True` and the `points` column, compared with the exact synthetic geometry."""

import numpy as np
import pytest

from c3vd_build import BadSettings, ClipDataset, FrameDataset, TripletDataset, augment, decode_row, flip, warp
from c3vd_build.synthetic import colon
from c3vd_build.synthetic.colon import cast_rays, compute_camera_pose
from support.commands import build_dataset
from support.constants import TRAIN_VIDEO
from support.files import read_rows
from support.reference_geometry import SMALL_CAMERA


def measure_surface_errors_mm(points, world_from_camera, is_flipped=False):
    """Return the depth error of each of n x 3 `points` along its own ray."""
    mirror = np.diag([-1 if is_flipped else 1, 1, 1, 1])
    world_from_camera_mm = mirror @ world_from_camera
    world_from_camera_mm[:3, 3] *= 1000
    x, y, z = points.T.astype(float) * 1000
    return np.abs(cast_rays(x, y, z, world_from_camera_mm).depth_mm - z)


def measure_surface_distances_mm(points, world_from_camera):
    """Return the distance from each of n x 3 `points` to the nearest ellipsoid (to first order) or to the polyp."""
    world_mm = (points @ world_from_camera[:3, :3].T + world_from_camera[:3, 3]) * 1000 - colon.ORIGIN_MM
    normalized = (world_mm[:, None] - colon.POUCH_CENTERS_MM) / colon.POUCH_RADII_MM
    radii = np.linalg.norm(normalized, axis=-1)
    to_pouches_mm = np.abs(radii - 1) * radii / np.linalg.norm(normalized / colon.POUCH_RADII_MM, axis=-1)
    to_polyp_mm = np.abs(np.linalg.norm(world_mm - colon.POLYP_CENTER_MM, axis=1) - colon.POLYP_RADIUS_MM)
    return np.minimum(to_pouches_mm.min(axis=1), to_polyp_mm)


def assert_points_project_to_their_pixels(points, valid, K):
    projected = points[valid] @ K.T
    np.testing.assert_allclose(projected[:, :2] / projected[:, 2:], np.argwhere(valid)[:, ::-1], atol=1e-3)
    assert valid.any() and not points[~valid].any()


@pytest.mark.parametrize("size", [(518, 294), (101, 200), (224, 224)])
def test_cropped_item_has_square_pixels_and_matches_ground_truth(demo_directory, size):
    dataset = FrameDataset(demo_directory / "out", columns=["rgb", "points"], size=size, crop=True)
    item, (width, height) = dataset[3], size
    focal_px = max(size) / 2 / np.tan(np.radians(89 / 2))
    expected_K = [[focal_px, 0, (width - 1) / 2], [0, focal_px, (height - 1) / 2], [0, 0, 1]]
    np.testing.assert_allclose(item["K"], expected_K, atol=1e-4)
    assert item["K"][0, 0] == item["K"][1, 1] and item["points"].dtype == np.float32
    assert_points_project_to_their_pixels(item["points"], item["valid"], item["K"])

    v, u = np.indices((height, width))
    expected = cast_rays(u - (width - 1) / 2, v - (height - 1) / 2, focal_px, compute_camera_pose(0, 3))
    assert np.median(np.abs(item["points"][..., 2] * 1000 - expected.depth_mm)) < 0.002
    assert np.abs(item["rgb"].astype(float) - expected.rgb).mean() < 1.5


@pytest.mark.parametrize("size", [(20, 64), (21, 64), (50, 33), (75, 100)])
def test_cropped_color_has_no_subpixel_offset(size):
    ramps = np.dstack([*np.indices((48, 64))[::-1] * 4, np.zeros((48, 64))]).astype(np.uint8)
    rgb = decode_row({"rgb": ramps}, size, crop=True)["rgb"]
    scale = max(size[0] / 64, size[1] / 48)
    v, u = np.indices(size[::-1])
    expected = np.dstack([(u - (size[0] - 1) / 2) / scale + 31.5, (v - (size[1] - 1) / 2) / scale + 23.5]) * 4
    errors = (rgb[..., :2] - expected)[2:-2, 2:-2]
    assert np.abs(errors).max() < 1.5 and np.abs(errors.mean((0, 1))).max() <= 0.5  # a source pixel is 4


@pytest.mark.parametrize("is_flipped", [False, True])
def test_cropped_and_augmented_points_are_on_the_surface(demo_directory, is_flipped):
    clip = ClipDataset(demo_directory / "out", length=2, columns=["points"], size=(518, 294), crop=True)[2]
    clip = augment(flip(clip) if is_flipped else clip, 20, 1.2, (5, -3))
    for points, valid, pose in zip(clip["points"], clip["valid"], clip["pose_cam2world"], strict=True):
        assert_points_project_to_their_pixels(points, valid, clip["K"])
        errors_mm = measure_surface_errors_mm(points[valid][::7], pose, is_flipped)
        print(f"points: median {np.median(errors_mm):.4f} mm, {(errors_mm < 0.02).mean():.1%} within 0.02 mm")
        assert np.median(errors_mm) < 0.002 and np.quantile(errors_mm, 0.95) < 0.02


@pytest.mark.parametrize("size", [(518, 294), 224])
def test_cropped_and_augmented_points_have_the_documented_accuracy(demo_directory, size):
    item = FrameDataset(demo_directory / "out", columns=["points"], size=size, crop=True)[3]
    item = augment(item, 20, 1.2, (5, -3))
    distances_mm = measure_surface_distances_mm(item["points"][item["valid"]], item["pose_cam2world"])
    assert distances_mm.mean() < 0.004 and (distances_mm < 0.02).mean() > 0.965


def test_cropped_fisheye_camera_matches_the_item(fisheye_template):
    columns = ["depth", "depth_prev", "points", "filled"]
    dataset = TripletDataset(fisheye_template, columns=columns, size=(135, 75), crop=True)
    item = dataset[2]
    v, u = np.indices((75, 135))
    x, y, z = SMALL_CAMERA.rays(2 * u + 0.5, 2 * v + 33.5)
    expected_mm = np.dstack([x / z, y / z, z / z]) * cast_rays(x, y, z, compute_camera_pose(0, 3)).depth_mm[..., None]
    assert np.median(np.linalg.norm(item["points"] * 1000 - expected_mm, axis=-1)[item["valid"]]) < 0.005
    assert not item["K"].any() and item["filled"].shape == (75, 135)

    flipped = flip(item)
    camera, valid = dataset.camera(flipped["sequence"]), flipped["valid"]
    np.testing.assert_allclose(camera.project(*flipped["points"][valid].T), [u[valid], v[valid]], atol=1e-3)
    warped = warp(flipped["depth_prev"], flipped["depth"], flipped["pose_curr2prev"], camera)
    assert np.median(np.abs(warped.image - warped.depth)[warped.valid]) < 2e-5


def test_derived_columns_of_a_crop_equal_those_of_the_uncropped_image(raw_template, output_directory):
    build_dataset(raw_template, output_directory, "--fov", 120, "--include", TRAIN_VIDEO)
    columns = ["rgb_curr", "depth", "occlusion", "normals", "points", "filled", "flow_next"]
    uncropped = TripletDataset(output_directory, columns=columns)[0]
    item = TripletDataset(output_directory, columns=columns, size=(40, 64), crop=True)[0]
    for column in columns:
        np.testing.assert_allclose(item[column][:, 1:-1], uncropped[column][:, 13:51], atol=1e-3, err_msg=column)
    row_item = decode_row(read_rows(output_directory)[0], (40, 64), crop=True)
    for column in ("rgb_curr", "depth", "K"):
        np.testing.assert_array_equal(row_item[column], item[column])


def test_augmented_flow_and_depth_come_from_the_same_pixel():
    depth = np.random.default_rng(0).choice(np.float32([1, 2, 4, 8]), (300, 300))
    item = {"depth": depth, "flow_prev": np.dstack([depth, depth]), "K": np.diag(np.float32([300, 300, 1]))}
    augmented = augment(item, zoom=1.237, shift_px=(0.3, 0.41), roll_degrees=11)
    np.testing.assert_allclose(np.hypot(*augmented["flow_prev"].T).T, augmented["depth"] * 1.237 * 2**0.5, rtol=1e-5)


@pytest.mark.parametrize(("arguments", "message"), [({"crop": True}, "requires a size"), ({"crop": 32}, "crop=32")])
def test_invalid_crop_is_rejected(dataset_template, arguments, message):
    with pytest.raises(BadSettings, match=message):
        FrameDataset(dataset_template, **arguments)
