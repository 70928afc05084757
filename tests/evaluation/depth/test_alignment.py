"""Matching predictions to the ground truth: alignment, coverage and the mask of scored pixels."""

import cv2
import numpy as np
import pytest
from scipy.ndimage import zoom

from support.constants import TEST_VIDEO
from support.predictions import (
    assert_metrics_close,
    perturb_depth,
    read_true_depths_mm,
    run_evaluate,
    run_failing_evaluate,
    save_depths,
)
from support.reference_metrics import average_metrics, compute_depth_metrics, read_raw_depth_mm


@pytest.mark.parametrize("inverse", [False, True])
@pytest.mark.parametrize("alignment", ["none", "median", "video-median", "scale-shift", "video-scale-shift"])
def test_alignment_matches_reference(dataset_template, frames_template, tmp_path, alignment, inverse):
    truths = read_true_depths_mm(frames_template, TEST_VIDEO)
    depths = {frame: cv2.resize(perturb_depth(truth, frame), (48, 40)) for frame, truth in truths.items()}
    predictions = {frame: 1 / depth if inverse else depth for frame, depth in depths.items()}
    save_depths(tmp_path / TEST_VIDEO, predictions)

    pairs = [
        (cv2.resize(predictions[frame], (64, 64))[truth > 0].astype(float), truth[truth > 0])
        for frame, truth in truths.items()
    ]
    median_ratios = [np.median(true) / np.median(1 / predicted if inverse else predicted) for predicted, true in pairs]
    expected = []
    for (predicted, true), median_ratio in zip(pairs, median_ratios, strict=True):
        scale = np.median(median_ratios) if alignment == "video-median" else median_ratio
        if alignment.endswith("scale-shift"):
            x, y = (predicted, true) if alignment == "scale-shift" else np.hstack(pairs)
            slope, shift = np.polyfit(x, 1 / y if inverse else y, 1)
            predicted = slope * predicted + shift
            scale = 1 / slope if inverse else slope
        depth = 1 / predicted.clip(1e-12) if inverse else predicted
        if alignment.endswith("median"):
            depth = depth * scale
        expected.append(compute_depth_metrics(depth.clip(0.001, 100), true) | {"scale": scale})

    options = ["--unit=mm", "--covers=view", "--align", alignment, *(["--inverse"] if inverse else [])]
    tables = run_evaluate(dataset_template, tmp_path, *options)["depth"]
    assert list(tables) == [alignment]
    assert_metrics_close(tables[alignment]["over_frames"], average_metrics(expected) | {"frames": 10})


@pytest.mark.parametrize("inverse", [False, True])
@pytest.mark.parametrize("resize", ["prediction", "inverse"])
def test_resize_option_overrides_the_protocol(dataset_template, frames_template, tmp_path, resize, inverse):
    truths = {frame: truth for frame, truth in read_true_depths_mm(frames_template).items() if frame % 4 == 0}
    depths = {frame: cv2.resize(perturb_depth(truth, frame), (16, 16)) for frame, truth in truths.items()}
    directory, config_path = tmp_path / "predictions", tmp_path / "truth.toml"
    save_depths(directory / TEST_VIDEO, {frame: 1 / depth if inverse else depth for frame, depth in depths.items()})
    config_path.write_text('[evaluate]\nresize = "truth"')
    exponent = -1 if inverse or resize == "inverse" else 1
    expected = []
    for frame, truth in truths.items():
        resized = zoom(depths[frame].astype(float) ** exponent, 4, order=1, mode="nearest", grid_mode=True) ** exponent
        expected.append(compute_depth_metrics(resized[truth > 0].clip(0.001, 100), truth[truth > 0]))

    options = ["--unit=mm", "--align=none", "--step=4", "--config", config_path, *(["--inverse"] if inverse else [])]
    result = run_evaluate(dataset_template, directory, *options, "--resize", resize)
    assert_metrics_close(result["depth"]["none"]["over_frames"], average_metrics(expected))


def test_resizing_as_inverse_keeps_zero_depth_unscored(dataset_template, frames_template, tmp_path):
    truth = read_true_depths_mm(frames_template)[0]
    depth = cv2.resize(perturb_depth(truth, 0), (192, 192))  # at this size, some interpolation weights are 0
    depth[:, 98:] = 0
    directory, config_path = tmp_path / "predictions", tmp_path / "skip.toml"
    save_depths(directory / TEST_VIDEO, {0: depth})
    config_path.write_text("[evaluate]\nskip_nonpositive = true")
    result = run_evaluate(
        dataset_template, directory, "--unit=mm", "--step=10", "--resize=inverse", "--config", config_path
    )
    expected_fraction = np.sum(truth[:, :33] > 0) / np.sum(truth > 0)
    assert result["depth"]["none"]["over_frames"]["scored"] == pytest.approx(expected_fraction)


@pytest.mark.parametrize("score_far", [False, True])
def test_score_far_controls_saturated_pixels(far_depth_directory, tmp_path, score_far):
    depth_paths = (far_depth_directory / "raw" / TEST_VIDEO).glob("depth/*")
    truths = {int(path.name[:4]): read_raw_depth_mm(path) for path in depth_paths}
    predictions = {frame: perturb_depth(truth, frame) / 2 for frame, truth in truths.items()}
    save_depths(tmp_path / TEST_VIDEO, predictions)
    (tmp_path / "far.toml").write_text(f"[evaluate]\nscore_far = {str(score_far).lower()}")
    expected = []
    for frame, truth in truths.items():
        mask = (truth > 0) & ((truth < 100) | score_far)
        expected.append(compute_depth_metrics(predictions[frame][mask].clip(0.001, 100), truth[mask]))
    result = run_evaluate(far_depth_directory / "out", tmp_path, "--unit", "mm", "--config", tmp_path / "far.toml")
    assert_metrics_close(result["depth"]["none"]["over_frames"], average_metrics(expected))


def test_raw_ground_truth_has_near_zero_error(dataset_template, raw_depths_mm, tmp_path):
    save_depths(tmp_path / TEST_VIDEO, {frame: truth / 1000 for frame, truth in raw_depths_mm.items()})
    result = run_evaluate(dataset_template, tmp_path, "--covers", "raw")
    assert result["depth"]["none"]["over_frames"]["abs_rel"] < 0.005


def test_center_crop_requires_covers_and_scores_only_the_crop(dataset_template, frames_template, tmp_path):
    uncropped_truths = read_true_depths_mm(frames_template)
    truths = {frame: truth[8:56] for frame, truth in uncropped_truths.items()}
    predictions = {frame: perturb_depth(truth, frame) for frame, truth in truths.items()}
    save_depths(tmp_path / TEST_VIDEO, predictions)
    output = run_failing_evaluate(dataset_template, tmp_path)
    assert "64 x 48" in output and "64 x 64" in output and "--covers" in output

    result = run_evaluate(dataset_template, tmp_path, "--covers=centre", "--unit=mm")
    expected = [
        compute_depth_metrics(predictions[frame][truth > 0].clip(0, 100), truth[truth > 0])
        | {"scored": np.sum(truth > 0) / np.sum(uncropped_truths[frame] > 0)}
        for frame, truth in truths.items()
    ]
    assert_metrics_close(result["depth"]["none"]["over_frames"], average_metrics(expected))
    assert "covers:centre-64x48 | mask:valid | scored:7" in result["signature"]


def test_skip_nonpositive_lowers_scored_fraction_and_changes_signature(
    dataset_template, prediction_directory, tmp_path
):
    config_path = tmp_path / "skip.toml"
    config_path.write_text("[evaluate]\nskip_nonpositive = true")
    full_result = run_evaluate(dataset_template, prediction_directory, "--config", config_path)
    assert full_result["depth"]["none"]["over_frames"]["scored"] == 1
    assert "| scored:" not in full_result["signature"]

    for path in prediction_directory.glob("*/*"):
        np.save(path, np.load(path) * (np.arange(64) >= 2))
    partial_result = run_evaluate(dataset_template, prediction_directory, "--config", config_path)
    assert partial_result["depth"]["none"]["over_frames"]["scored"] == pytest.approx(62 / 64, abs=0.002)
    assert "| scored:96." in partial_result["signatures"]["depth"]["none"]
