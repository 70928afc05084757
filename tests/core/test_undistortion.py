"""Stored values compared with exact ones. The raw frames are rendered with the reference lens."""

import shutil
from dataclasses import asdict

import cv2
import numpy as np
import pytest
from PIL import Image
from scipy.ndimage import map_coordinates, maximum_filter, minimum_filter

from c3vd_build.synthetic.colon import cast_rays, compute_camera_pose
from c3vd_build.synthetic.writer import VIDEO_NAMES
from support.commands import run_cli
from support.constants import REAL_DATA_DIRECTORY, TRAIN_VIDEO, requires_real_data
from support.files import read_rows
from support.reference_geometry import (
    V1_CALIBRATION_TEXT,
    V1_CAMERA,
    V2_CAMERA,
    compute_pinhole_rays,
    compute_row_rays,
    decode_depth_mm,
)


@pytest.fixture(scope="module", params=["v2, built in", "v1, from its file"])
def synthetic_rows(request, get_shared_directory, full_resolution_raw):
    def create(path):
        shutil.copytree(full_resolution_raw / request.param[:2], path / "raw")
        if "v1" in request.param:
            (path / "raw/cfhq190l_omnidirectional_values.txt").write_text(V1_CALIBRATION_TEXT)
        run_cli(path / "raw", path / "out", "--workers", 1)

    dataset = get_shared_directory(f"exact-{request.param[:2]}", create) / "out"
    return [(video, read_rows(dataset, name)[0]) for video, name in enumerate(VIDEO_NAMES)]


def test_depth_and_occlusion_match_ray_casting(synthetic_rows):
    for video, row in synthetic_rows:
        expected, stored = (
            cast_rays(*compute_row_rays(row), compute_camera_pose(video, 1)),
            decode_depth_mm(row["depth"]),
        )
        median_mm, percentile_99_mm = np.percentile(np.abs(stored - expected.depth_mm)[stored > 0], [50, 99])
        print(f"depth: median {median_mm:.4f} mm, 99th percentile {percentile_99_mm:.4f} mm")
        assert median_mm <= 0.001 and percentile_99_mm <= 0.009
        assert np.mean((stored > 0) == (expected.depth_mm < 100)) > 0.999
        assert set(np.unique(row["occlusion"])) == {0, 255}
        assert np.mean((np.array(row["occlusion"]) == 255) == expected.is_occluding) > 0.995


def test_depth_at_edges_belongs_to_nearby_surface(synthetic_rows):
    for video, row in synthetic_rows[:2]:
        (x, y, z), stored = compute_row_rays(row), decode_depth_mm(row["depth"])
        expected = cast_rays(x, y, z, compute_camera_pose(video, 1)).depth_mm
        edge = (maximum_filter(expected, 3) > 1.1 * minimum_filter(expected, 3)) & (stored > 0)
        # Each value must be the depth of a surface that is visible within one pixel.
        offsets = np.linspace(-1, 1, 11) * (x[0, 1] - x[0, 0])
        nearby = cast_rays(
            x[edge, None, None] + offsets, y[edge, None, None] + offsets[:, None], 1.0, compute_camera_pose(video, 1)
        )
        relative_errors = np.abs(nearby.depth_mm / stored[edge, None, None] - 1).min(axis=(1, 2))
        assert edge.sum() > 1000
        assert relative_errors.max() < 0.005


def test_relative_poses_match_synthetic_cameras(synthetic_rows):
    points_mm = np.array([[0, 0, 0, 1], [100, 0, 100, 1], [0, -100, 100, 1]]).T
    for video, row in synthetic_rows:
        for column, frame in (("pose_curr2prev", 0), ("pose_curr2next", 2)):
            expected_mm = np.linalg.solve(compute_camera_pose(video, frame), compute_camera_pose(video, 1) @ points_mm)
            transformed_m = np.reshape(row[column], (4, 4)) @ (points_mm / [[1000], [1000], [1000], [1]])
            error_mm = np.abs(transformed_m[:3] * 1000 - expected_mm[:3]).max()
            print(f"pose: {error_mm:.7f} mm")
            assert error_mm <= 0.002


def test_color_columns_match_ray_casting_of_their_frames(synthetic_rows):
    video, row = synthetic_rows[0]
    for frame, column in enumerate(("rgb_prev", "rgb_curr", "rgb_next")):
        expected = cast_rays(*compute_row_rays(row), compute_camera_pose(video, frame), video).rgb
        assert np.abs(np.array(row[column], float) - expected).mean() < 1


def build_single_row(tmp_path, rgb, depth=None, *options):
    video = tmp_path / "raw" / TRAIN_VIDEO
    video.mkdir(parents=True)
    for frame in range(3):
        Image.fromarray(rgb).save(video / f"{frame}_color.png", compress_level=1)
    if depth is not None:
        Image.fromarray(depth).save(video / "0001_depth.tiff")
        Image.fromarray(np.full(depth.shape, 255, np.uint8)).save(video / "0001_occlusion.png")
    lens_file = tmp_path / "lens.txt"  # an explicit calibration disables the check for dark corners
    lens_file.write_text("".join(f"{key} = {value}\n" for key, value in asdict(V2_CAMERA).items()))
    run_cli(video, tmp_path / "out", "--intrinsics", lens_file, *options)
    return read_rows(tmp_path / "out")[0]


@pytest.mark.parametrize("options", [[], ["--size", 100], ["--size", "1200x900"], ["--size", 1400, "--fov", 125]])
def test_interlacing_stripes_are_filtered_out(tmp_path, options):
    stripes = np.full((1080, 1350, 3), 50, np.uint8)
    stripes[::2] = 200
    values = set(np.unique(build_single_row(tmp_path, stripes, None, *options)["rgb_curr"]))
    assert values == ({0, 125} if "--fov" in options else {125})


def test_depth_is_not_interpolated_across_edges_or_invalid_values(tmp_path):
    levels = np.array([0, 20000, 21000, 65400, 65535], np.uint16)
    blocks = np.random.default_rng(0).choice(levels, (108, 135)).repeat(10, 0).repeat(10, 1)
    row = build_single_row(tmp_path, np.zeros((1080, 1350, 3), np.uint8), blocks)
    assert set(np.unique(row["depth"])) == {0, 20000, 21000, 65400}


def test_steep_surface_is_interpolated(tmp_path):
    def compute_depth_codes(u):
        return 5000 * 1.025 ** np.abs(u % 160 - 80)  # 2.5% per pixel

    codes = np.tile(compute_depth_codes(np.arange(1350)).round().astype(np.uint16), (1080, 1))
    row = build_single_row(tmp_path, np.zeros((1080, 1350, 3), np.uint8), codes)
    u, _ = V2_CAMERA.project(*compute_row_rays(row))
    assert np.abs(np.array(row["depth"]) / compute_depth_codes(u) - 1).max() < 0.001  # nearest-neighbor error is 1.2%


def test_wide_view_is_zero_outside_mask_and_unchanged_inside(tmp_path):
    octagon = [(203, 0), (0, 252), (0, 828), (201, 1079), (1147, 1079), (1349, 829), (1349, 250), (1149, 0)]
    rgb = cv2.fillConvexPoly(np.full((1080, 1350, 3), 255, np.uint8), np.array(octagon), (90, 90, 90))
    row = build_single_row(tmp_path, rgb, np.full((1080, 1350), 9000, np.uint16), "--config", "wide")
    filled = np.array(Image.open(tmp_path / "out/assets/mask-v2.png")) == 255
    assert 0.74 < filled.mean() < 0.77
    for column, value in (("rgb_curr", 90), ("depth", 9000), ("occlusion", 255)):
        assert (np.array(row[column])[filled] == value).all()
        assert not np.array(row[column])[~filled].any()


@requires_real_data
@pytest.mark.parametrize(("width", "height"), [(512, 512), (320, 256), (128, 128)])
def test_real_color_has_psnr_of_50_db_against_area_average(tmp_path, width, height):
    run_cli(REAL_DATA_DIRECTORY / "v1/cecum_t1_a", tmp_path, "--stride", 30, "--size", f"{width}x{height}", "--fov", 89)
    supersampling = 2048 // width
    u, v = (
        coordinates.astype(np.float32)
        for coordinates in V1_CAMERA.project(*compute_pinhole_rays(width * supersampling, height * supersampling, 89))
    )
    for column, frame in (("rgb_prev", 0), ("rgb_curr", 30), ("rgb_next", 60)):
        source = np.array(Image.open(REAL_DATA_DIRECTORY / f"v1/cecum_t1_a/{frame}_color.png"), np.float32)
        average = (
            cv2.remap(source, u, v, cv2.INTER_LINEAR)
            .reshape(height, supersampling, width, supersampling, 3)
            .mean(axis=(1, 3))
        )
        psnr_db = 10 * np.log10(255**2 / np.mean((np.array(read_rows(tmp_path)[0][column]) - average) ** 2))
        print(f"{width}x{height}, frame {frame}: {psnr_db:.1f} dB")
        assert psnr_db >= 50


@requires_real_data
def test_real_depth_reprojects_onto_raw_neighbor_depth(tmp_path):
    shutil.copytree(REAL_DATA_DIRECTORY / "v1/cecum_t1_a", tmp_path / "raw/cecum_t1_a")
    shutil.copy(REAL_DATA_DIRECTORY / "calibration/camera_intrinsics.txt", tmp_path / "raw")  # as in the archive
    run_cli(tmp_path / "raw", tmp_path / "out", "--stride", 30)
    (row,) = read_rows(tmp_path / "out")
    depth = decode_depth_mm(row["depth"])
    points_m = np.array(compute_row_rays(row))[:, depth > 0] * depth[depth > 0] / 1000
    for column, frame in (("pose_curr2prev", 0), ("pose_curr2next", 60)):
        pose = np.reshape(row[column], (4, 4))
        x, y, z = pose[:3, :3] @ points_m + pose[:3, 3:]
        u, v = V1_CAMERA.project(x, y, z)
        raw_mm = map_coordinates(
            decode_depth_mm(Image.open(REAL_DATA_DIRECTORY / f"v1/cecum_t1_a/{frame:04d}_depth.tiff")), [v, u], order=1
        )
        error_mm = np.median(np.abs(raw_mm - z * 1000)[raw_mm > 0])
        print(f"frame {frame}: {error_mm:.4f} mm")
        assert (raw_mm > 0).mean() > 0.5
        assert error_mm <= 0.003
