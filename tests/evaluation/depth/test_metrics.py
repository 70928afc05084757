"""Compare each depth metric with a direct implementation of its definition."""

import csv
from itertools import pairwise

import numpy as np
import pytest
from scipy.ndimage import map_coordinates

from c3vd_build import FrameDataset
from c3vd_build.evaluation.depth.metrics import compute_depth_errors, compute_median
from support.commands import build_dataset
from support.constants import TEST_VIDEO
from support.files import read_raw_poses, write_raw_poses
from support.predictions import (
    assert_metrics_close,
    perturb_depth,
    read_true_depths_mm,
    read_true_trajectory,
    run_evaluate,
    save_depths,
)
from support.reference_geometry import SMALL_CAMERA
from support.reference_metrics import compute_depth_metrics


def evaluate_unaligned(dataset_directory, prediction_directory, *options):
    """Score predictions in millimeters without alignment, and return the means over frames."""
    result = run_evaluate(dataset_directory, prediction_directory, "--unit=mm", "--align=none", *options)
    return result["depth"]["none"]["over_frames"]


def read_unsaturated_depths_mm(dataset_directory, step):
    depths = read_true_depths_mm(dataset_directory)
    return {frame: np.where(depth < 100, depth, 0) for frame, depth in depths.items() if frame % step == 0}


def list_frames_without_temporal_error(csv_path):
    return [int(row["frame_idx"]) for row in csv.DictReader(csv_path.read_text().splitlines()) if not row["temporal"]]


def compute_reference_boundary_f1(predicted, true):
    thresholds = np.linspace(1.05, 1.25, 10)
    scores = []
    for threshold in thresholds:
        precisions, recalls = [], []
        for rotation_count in range(4):
            images = np.rot90(predicted, rotation_count), np.rot90(true, rotation_count)
            is_scored = (images[1][:, 1:] > 0) & (images[1][:, :-1] > 0)
            predicted_edges, true_edges = ((image[:, 1:] > threshold * image[:, :-1]) & is_scored for image in images)
            true_positives = np.sum(predicted_edges & true_edges)
            precisions.append(true_positives / max(1, np.sum(predicted_edges)))
            recalls.append(true_positives / max(1, np.sum(true_edges)))
        precision, recall = np.mean(precisions), np.mean(recalls)
        scores.append(2 * precision * recall / (precision + recall) if precision + recall else 0)
    return np.sum(scores * thresholds) / np.sum(thresholds)


def compute_reference_reprojected_abs_rel(source, target, target_from_source, rays, project):
    x, y, z = rays
    points = np.stack([x / z, y / z, np.ones_like(x)])[:, source > 0] * source[source > 0]
    x, y, z = target_from_source[:3, :3] @ points + 1000 * target_from_source[:3, 3:]
    u, v = project(x, y, z)
    sampled = map_coordinates(np.where(target > 0, target, np.nan), [v, u], order=1, mode="nearest")
    in_bounds = (z > 0) & (u > -0.5) & (v > -0.5) & (u < target.shape[1] - 0.5) & (v < target.shape[0] - 0.5)
    return np.nanmean(np.abs(z / sampled - 1)[in_bounds])


def compute_reference_temporal_error(depths, poses, rays, project):
    errors = []
    for (depth_a, depth_b), (world_from_a, world_from_b) in zip(pairwise(depths), pairwise(poses), strict=True):
        b_from_a = np.linalg.inv(world_from_b) @ world_from_a
        errors.append(compute_reference_reprojected_abs_rel(depth_a, depth_b, b_from_a, rays, project))
        errors.append(compute_reference_reprojected_abs_rel(depth_b, depth_a, np.linalg.inv(b_from_a), rays, project))
    return np.mean(errors)


@pytest.mark.parametrize("pixel_count", [1, 2, 4, 30_003])
def test_errors_match_reference_for_any_pixel_count(pixel_count):
    predicted, true = np.random.default_rng(0).uniform(5, 90, (2, pixel_count)).astype(np.float32)
    expected = compute_depth_metrics(predicted.astype(float), true.astype(float))
    assert_metrics_close(compute_depth_errors(predicted, true), expected)


def test_band_mean_skips_frames_without_that_band(long_video_dataset, tmp_path):
    config_path = tmp_path / "crop.toml"
    config_path.write_text("[evaluate]\ncrop = [0, 0, 47, 19]")
    truths = {frame: truth[:20] for frame, truth in read_true_depths_mm(long_video_dataset).items()}
    predictions = {frame: perturb_depth(truth, frame).clip(0, 100) for frame, truth in truths.items()}
    save_depths(tmp_path / TEST_VIDEO, predictions)
    expected, frame_counts = {}, []
    for band, (min_mm, max_mm) in {"near": (1e-9, 30), "mid": (30, 70), "far": (70, 101)}.items():
        errors = []
        for frame, truth in truths.items():
            mask = (truth >= min_mm) & (truth < max_mm)
            if mask.any():
                errors.append(np.mean(np.abs(predictions[frame][mask] / truth[mask] - 1)))
        expected[f"abs_rel_{band}"] = np.mean(errors)
        frame_counts.append(len(errors))
    assert 0 < min(frame_counts) < 40
    actual = evaluate_unaligned(long_video_dataset, tmp_path, "--metric=bands", "--config", config_path)
    assert_metrics_close(actual, expected)


def test_boundary_f1_counts_only_pairs_of_scored_pixels(far_depth_directory, tmp_path):
    truths = read_unsaturated_depths_mm(far_depth_directory / "out", step=4)
    rng = np.random.default_rng(0)
    predictions = {
        frame: np.float32(perturb_depth(truth, frame) * rng.uniform(0.96, 1.04, truth.shape)).clip(0, 100)
        for frame, truth in truths.items()
    }
    save_depths(tmp_path / TEST_VIDEO, predictions)
    expected = np.mean([compute_reference_boundary_f1(predictions[frame], truth) for frame, truth in truths.items()])
    assert 0.1 < expected < 0.9
    actual = evaluate_unaligned(far_depth_directory / "out", tmp_path, "--metric=boundary", "--step=4")
    assert actual["boundary_f1"] == pytest.approx(expected, rel=1e-3)


def test_temporal_error_spans_batches(long_video_dataset, tmp_path):
    truths = read_true_depths_mm(long_video_dataset)
    predictions = {frame: perturb_depth(truth, frame).clip(0, 100) * (truth > 0) for frame, truth in truths.items()}
    save_depths(tmp_path / TEST_VIDEO, predictions)
    focal, _, center = FrameDataset(long_video_dataset, "test")[0]["K"][0].astype(float)
    v, u = np.indices((48, 48))
    expected = compute_reference_temporal_error(
        list(predictions.values()),
        read_true_trajectory(long_video_dataset),
        rays=(u - center, v - center, np.full(u.shape, focal)),
        project=lambda x, y, z: (focal * x / z + center, focal * y / z + center),
    )
    actual = evaluate_unaligned(long_video_dataset, tmp_path, "--metric=temporal", "--csv", tmp_path / "frames.csv")
    assert actual["temporal"] == pytest.approx(expected, rel=1e-3)
    assert list_frames_without_temporal_error(tmp_path / "frames.csv") == [39]

    save_depths(tmp_path / TEST_VIDEO, truths)
    assert evaluate_unaligned(long_video_dataset, tmp_path, "--metric=temporal")["temporal"] < expected / 10


@pytest.mark.parametrize("alignment", ["median", "scale-shift"])
def test_temporal_error_keeps_flicker_under_per_frame_alignment(dataset_template, frames_template, tmp_path, alignment):
    truths = read_true_depths_mm(frames_template)
    disparities = {frame: (1 + 0.2 * (frame % 2)) / (truth + 0.5) for frame, truth in truths.items()}
    save_depths(tmp_path / TEST_VIDEO, disparities)
    per_frame, per_video = (
        run_evaluate(dataset_template, tmp_path, "--inverse", "--metric=temporal", "--align", name)["depth"][name]
        for name in (alignment, f"video-{alignment}")
    )
    assert per_frame["over_frames"]["abs_rel"] < 0.02
    assert per_frame["over_frames"]["temporal"] == per_video["over_frames"]["temporal"]
    assert per_frame["over_frames"]["temporal"] == pytest.approx((0.2 + 0.2 / 1.2) / 2, rel=0.1)


def test_temporal_error_in_cropped_fisheye_view(fisheye_template, far_depth_directory, tmp_path):
    dataset_directory = far_depth_directory / "out"
    uncropped_truths = read_unsaturated_depths_mm(dataset_directory, step=3)
    truths = {frame: truth[30:200, 20:220] for frame, truth in uncropped_truths.items()}
    predictions = {frame: perturb_depth(truth, frame).clip(0, 100) * (truth > 0) for frame, truth in truths.items()}
    save_depths(tmp_path / TEST_VIDEO, predictions)
    config_path = tmp_path / "crop.toml"
    config_path.write_text("[evaluate]\ncrop = [20, 30, 219, 199]")
    v, u = np.mgrid[30:200, 20:220]
    expected = compute_reference_temporal_error(
        list(predictions.values()),
        read_true_trajectory(fisheye_template)[::3],
        rays=SMALL_CAMERA.rays(u, v),
        project=lambda *point: np.array(SMALL_CAMERA.project(*point)) - [[20], [30]],
    )
    actual = evaluate_unaligned(dataset_directory, tmp_path, "--metric=temporal", "--step=3", "--config", config_path)
    assert actual["temporal"] == pytest.approx(expected, rel=2e-3)


def test_temporal_error_skips_discontinuity(raw_directory, output_directory, frames_template, tmp_path):
    poses = read_raw_poses(raw_directory / TEST_VIDEO)
    poses[5:, 2, 3] -= 25
    write_raw_poses(raw_directory / TEST_VIDEO, poses)
    build_dataset(raw_directory, output_directory, "--skip-bad", "--include", TEST_VIDEO)
    save_depths(tmp_path / "predictions" / TEST_VIDEO, read_true_depths_mm(frames_template))
    csv_path = tmp_path / "frames.csv"
    actual = evaluate_unaligned(output_directory, tmp_path / "predictions", "--metric=temporal", "--csv", csv_path)
    assert actual["temporal"] < 0.02
    assert list_frames_without_temporal_error(csv_path) == [4, 9]


@pytest.mark.parametrize("dtype", [np.uint16, np.float32, np.float64])
@pytest.mark.parametrize("count", [1, 2, 61, 5000, 250_001, 250_002])
def test_median_is_exact(count, dtype):
    values = np.random.default_rng(count).uniform(0, 60_000, count).astype(dtype)
    periodic = np.where(np.arange(count) % 61, values, 0).astype(dtype)  # makes a strided sample unrepresentative
    for array in (values, periodic, np.sort(values), values // 20_000):
        assert compute_median(array) == np.median(array.astype(float))
