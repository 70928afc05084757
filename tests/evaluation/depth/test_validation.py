"""Misinterpreted depth is rejected, while depth that is merely inaccurate is scored."""

import json
import shutil

import cv2
import numpy as np
import pytest
from click.testing import CliRunner

from c3vd_build import Scorer, evaluate
from c3vd_build.cli.main import main
from c3vd_build.errors import BadInput
from support.commands import run_cli
from support.constants import REAL_DATA_DIRECTORY, TEST_VIDEO, requires_real_data
from support.files import read_rows
from support.predictions import read_true_depths_mm, run_evaluate, run_failing_evaluate, save_depths
from support.reference_metrics import read_raw_depth_mm


def simulate_prediction(truth_mm, seed, noise=0.06):
    """Blur the ground truth, multiply it by a smooth log-normal field, and convert it to meters."""
    filled_mm = np.where(truth_mm > 0, truth_mm, np.median(truth_mm)).astype(np.float32)
    noise_field = cv2.resize(np.random.default_rng(seed).normal(0, noise, (5, 5)), filled_mm.shape[::-1])
    return np.float32(cv2.GaussianBlur(filled_mm, (0, 0), len(filled_mm) / 100) * np.exp(noise_field) / 1000)


def save_simulated_predictions(directory, truths_mm, transform=lambda depth: depth):
    predictions = {frame: transform(simulate_prediction(truth, frame)) for frame, truth in truths_mm.items()}
    save_depths(directory / TEST_VIDEO, predictions)


def get_abs_rel(result, alignment="median"):
    return result["depth"][alignment]["over_frames"]["abs_rel"]


def list_warnings_with(result, text):
    return [note for note in result["warnings"] if text in note]


@pytest.fixture
def true_depths_mm(frames_template):
    return read_true_depths_mm(frames_template)


@pytest.mark.parametrize("size", [(270, 216), (96, 96)])
def test_raw_frame_prediction_requires_covers(dataset_template, raw_depths_mm, tmp_path, size):
    save_simulated_predictions(tmp_path, raw_depths_mm, lambda depth: cv2.resize(depth, size))
    output = run_failing_evaluate(dataset_template, tmp_path)
    assert "--covers raw" in output and "abs_rel" in output

    raw_result = run_evaluate(dataset_template, tmp_path, "--covers", "raw")
    view_result = run_evaluate(dataset_template, tmp_path, "--covers", "view")
    assert get_abs_rel(raw_result) < 0.06 and get_abs_rel(view_result) > 0.15
    assert "covers:raw" in raw_result["signature"] and "covers:" not in view_result["signature"]
    assert view_result["warnings"] == [*raw_result["warnings"], *list_warnings_with(view_result, "--covers raw")]
    assert len(view_result["warnings"]) == len(raw_result["warnings"]) + 1


def test_uncropped_fisheye_prediction_requires_covers(fisheye_template, raw_depths_mm, write_crop_config, tmp_path):
    uncropped, cropped = tmp_path / "uncropped", tmp_path / "cropped"
    save_simulated_predictions(uncropped, raw_depths_mm)
    save_simulated_predictions(cropped, raw_depths_mm, lambda depth: depth[36:180, 40:230])
    options = ["--config", write_crop_config([40, 36, 229, 179])]

    assert "--covers raw" in run_failing_evaluate(fisheye_template, uncropped, *options)
    expected = run_evaluate(fisheye_template, cropped, *options)["depth"]
    assert run_evaluate(fisheye_template, uncropped, *options, "--covers=raw")["depth"] == expected
    assert "--config endodac" in run_failing_evaluate(fisheye_template, cropped)
    assert run_evaluate(fisheye_template, uncropped, "--covers=raw") == run_evaluate(fisheye_template, uncropped)


def test_uncropped_pinhole_prediction_is_rejected(dataset_template, true_depths_mm, write_crop_config, tmp_path):
    save_simulated_predictions(tmp_path, true_depths_mm)
    with pytest.raises(BadInput, match="uncropped"):
        evaluate(dataset_template, tmp_path, config=write_crop_config([20, 10, 59, 49]))


@pytest.mark.parametrize("inverse", [False, True])
@pytest.mark.parametrize(
    ("reorient", "diagnosis"), [(np.transpose, "transposed"), (np.fliplr, "horizontal"), (np.flipud, "vertical")]
)
def test_wrong_orientation_is_rejected(dataset_template, true_depths_mm, tmp_path, reorient, diagnosis, inverse):
    save_simulated_predictions(tmp_path, true_depths_mm, lambda depth: reorient(depth) ** (-1 if inverse else 1))
    options = ["--inverse"] if inverse else []
    assert diagnosis in run_failing_evaluate(dataset_template, tmp_path, *options)
    assert get_abs_rel(run_evaluate(dataset_template, tmp_path, "--covers", "view", *options)) > 0.1


def test_python_caller_gets_keywords_in_hints(dataset_template, true_depths_mm, tmp_path):
    save_simulated_predictions(tmp_path, true_depths_mm, np.fliplr)
    with pytest.raises(BadInput) as error:
        evaluate(dataset_template, tmp_path)
    assert "covers='view'" in error.value.hint

    save_simulated_predictions(tmp_path, true_depths_mm, lambda depth: depth * 1000)
    with pytest.warns(UserWarning, match="unit='mm'"):
        evaluate(dataset_template, tmp_path)
    with pytest.raises(BadInput) as error:
        evaluate(dataset_template, tmp_path, align="none")
    assert "unit='mm'" in error.value.hint and "align='median'" in error.value.hint


def test_one_based_file_numbers_are_rejected(dataset_template, true_depths_mm, tmp_path):
    save_depths(tmp_path / TEST_VIDEO, {frame + 1: truth / 1000 * 1.1 for frame, truth in true_depths_mm.items()})
    assert "frame 0" in run_failing_evaluate(dataset_template, tmp_path)
    # Every frame of this range has a file, so only the depth values reveal the offset.
    assert "from 1" in run_failing_evaluate(dataset_template, tmp_path, "--include", f"{TEST_VIDEO}:2-9")


@pytest.mark.parametrize(("size", "exit_code"), [((66, 64), 0), ((64, 66), 0), ((68, 64), 1), ((64, 68), 1)])
def test_aspect_ratio_tolerates_rounded_sizes(dataset_template, true_depths_mm, tmp_path, size, exit_code):
    save_simulated_predictions(tmp_path, true_depths_mm, lambda depth: cv2.resize(depth, size))
    output = run_cli("evaluate", dataset_template, tmp_path, exit_code=exit_code)
    assert ("--covers" in output) == bool(exit_code)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_no_false_rejection_among_200_models_of_any_quality(dataset_template, frames_template, true_depths_mm):
    coordinates = np.indices((64, 64)).T / 64
    brightness = {row["frame_idx"]: np.mean(row["rgb"], axis=2) for row in read_rows(frames_template, TEST_VIDEO)}
    errors = []
    for seed in range(200):
        rng = np.random.default_rng(seed)
        noise = 0.01 + seed / 200
        power, shift, center = rng.uniform(0.3, 2.5), rng.uniform(-0.005, 0.05), rng.uniform(0.2, 0.8, 2)
        blob = 1 + 4 * np.exp(-10 * ((coordinates - center) ** 2).sum(axis=2))
        predictions = []
        for frame in (0, 4, 8):
            frame_seed = [seed, frame * (seed % 2)]
            noisy = simulate_prediction(true_depths_mm[frame], frame_seed, noise)
            noise_only = simulate_prediction(np.ones((64, 64)), frame_seed, noise)
            variants = [noisy, noisy, noisy**power, noisy + shift, noise_only, blob, (1 + brightness[frame]) ** -power]
            predictions.append(variants[seed % len(variants)])
        result = evaluate(dataset_template, lambda rgb, queue=predictions: queue.pop(0), step=4, align="median")
        errors.append(get_abs_rel(result))
    assert min(errors) < 0.04 and max(errors) > 0.8


def test_tilt_that_a_flip_compensates_is_scored(dataset_template, true_depths_mm, tmp_path):
    predictions = {frame: simulate_prediction(truth, seed=35, noise=0.4) for frame, truth in true_depths_mm.items()}
    save_depths(tmp_path / TEST_VIDEO, predictions)
    assert get_abs_rel(run_evaluate(dataset_template, tmp_path, "--step=8")) > 0.2


@pytest.mark.parametrize(("center", "expected_warning_count"), [((0.5, 0.65), 1), ((0.45, 0.85), 0)])
def test_misplaced_blob_is_scored(dataset_template, tmp_path, center, expected_warning_count):
    """Reorienting lowers the error of both blobs, but gives only the first a high rank correlation."""
    coordinates = np.indices((64, 64)).transpose(1, 2, 0) / 64
    blob = 1 + np.exp(-3 * ((coordinates - center) ** 2).sum(axis=2))
    predictions = {frame: blob * simulate_prediction(np.ones((64, 64)), frame, noise=0.1) for frame in (0, 8)}
    save_depths(tmp_path / TEST_VIDEO, predictions)
    result = run_evaluate(dataset_template, tmp_path, "--step=8")
    assert len(list_warnings_with(result, "abs_rel")) == expected_warning_count


@pytest.mark.parametrize(("factor", "unit"), [(10, "100"), (100, "cm"), (1000, "mm"), (655350, "0.0015259")])
def test_unaligned_depth_in_another_unit_is_rejected(dataset_template, true_depths_mm, tmp_path, factor, unit):
    save_simulated_predictions(tmp_path, true_depths_mm, lambda depth: factor * depth)
    assert f"--unit {unit}," in run_failing_evaluate(dataset_template, tmp_path, "--align", "none")
    correct_result = run_evaluate(dataset_template, tmp_path, "--align", "none", "--unit", unit)
    forced_result = run_evaluate(dataset_template, tmp_path, "--align", "none", "--unit", "m")
    assert get_abs_rel(correct_result, "none") < 0.08 and get_abs_rel(forced_result, "none") > 1
    assert forced_result["depth"]["none"]["over_frames"]["scale"] == pytest.approx(1 / factor, rel=0.05)


def test_depth_in_another_unit_gets_no_unaligned_table(dataset_template, true_depths_mm, tmp_path):
    directory, csv_path = tmp_path / "predictions", tmp_path / "frames.csv"
    save_simulated_predictions(directory, true_depths_mm, lambda depth: 1000 * depth)
    result = run_evaluate(dataset_template, directory, "--csv", csv_path, "--report", tmp_path / "report.html")
    assert result | {"warnings": []} == run_evaluate(dataset_template, directory, "--align=median")
    assert list_warnings_with(result, "--unit mm") and "--unit mm" in (tmp_path / "report.html").read_text()
    assert ",none," not in csv_path.read_text()
    assert "--unit mm" in run_failing_evaluate(dataset_template, directory, "--align=none", "--align=median")
    assert get_abs_rel(run_evaluate(dataset_template, directory, "--unit=mm"), "none") < 0.08
    assert get_abs_rel(run_evaluate(dataset_template, directory, "--unit=m"), "none") > 1


def test_untrained_model_keeps_its_unaligned_table(dataset_template):
    with pytest.warns(UserWarning, match="unit="):
        result = evaluate(dataset_template, lambda rgb: np.random.default_rng(0).uniform(0.5, 0.9, (64, 64)))
    assert get_abs_rel(result, "none") > 1


def test_warnings_go_to_standard_error(dataset_template, prediction_directory):
    for options in ([], ["--json"]):
        arguments = ["evaluate", str(dataset_template), str(prediction_directory), "--unit=mm", *options]
        process = CliRunner().invoke(main, arguments)
        assert process.exit_code == 0 and process.stderr.count("--unit m,") == 1
    assert len(json.loads(process.stdout)["warnings"]) == 1


@pytest.mark.parametrize(
    ("transform", "options", "expected_text"),
    [
        (lambda depth: depth * 1000, [], "--unit mm"),
        (lambda depth: depth, ["--unit", "mm"], "1,000"),
        (lambda depth: 1 / depth, ["--no-inverse"], "pass --inverse"),
        (lambda depth: depth, ["--inverse"], "pass --no-inverse"),
    ],
)
def test_wrong_unit_or_inversion_warns(dataset_template, prediction_directory, transform, options, expected_text):
    for path in prediction_directory.glob("*/*"):
        np.save(path, transform(np.load(path)))
    assert list_warnings_with(run_evaluate(dataset_template, prediction_directory, *options), expected_text)


@pytest.mark.parametrize(
    "to_disparity",
    [lambda depth: 1 / depth, lambda depth: 1 / depth - 1 / depth.max(), lambda depth: cv2.resize(7 / depth, (42, 42))],
)
def test_disparity_requires_explicit_inverse(dataset_template, true_depths_mm, tmp_path, to_disparity):
    save_simulated_predictions(tmp_path, true_depths_mm, to_disparity)
    output = run_failing_evaluate(dataset_template, tmp_path, "--covers=view")
    assert "--inverse" in output and "--no-inverse" in output

    inverse_result = run_evaluate(dataset_template, tmp_path, "--inverse")
    assert get_abs_rel(inverse_result, "scale-shift") < 0.08 and inverse_result["warnings"] == []
    assert get_abs_rel(run_evaluate(dataset_template, tmp_path, "--no-inverse")) > 0.5


def test_disparity_of_the_raw_frame_is_rejected(dataset_template, raw_depths_mm, tmp_path):
    save_simulated_predictions(tmp_path, raw_depths_mm, lambda depth: cv2.resize(1 / depth, (96, 96)))
    assert "--inverse" in run_failing_evaluate(dataset_template, tmp_path)
    assert "--covers raw" in run_failing_evaluate(dataset_template, tmp_path, "--inverse")


def test_scorer_rejects_disparity_unless_inverse_is_false(dataset_template, true_depths_mm):
    def score_disparity(**options):
        with Scorer(dataset_template, align="median", **options) as scorer:
            for frame, truth in true_depths_mm.items():
                scorer.add(TEST_VIDEO, frame, depth=1 / simulate_prediction(truth, frame))
            return scorer.result()

    with pytest.raises(BadInput) as error:
        score_disparity()
    assert "inverse=True" in error.value.hint and "inverse=False" in error.value.hint
    with pytest.warns(UserWarning, match="inverse=True") as records:
        result = score_disparity(inverse=False)
    assert [(str(record.message), record.filename) for record in records] == [(result["warnings"][0], __file__)]


@pytest.mark.parametrize(
    "model",
    [
        lambda rgb: cv2.GaussianBlur(1 + rgb.mean(axis=2), (0, 0), 3),
        lambda rgb: 1 + np.square(np.indices((64, 64)) - 31.5).sum(axis=0) / 1000,
    ],
    ids=["brightness", "radial"],
)
def test_untrained_model_that_resembles_disparity_is_scored(dataset_template, model):
    with pytest.warns(UserWarning, match="inverse=True"):
        assert get_abs_rel(evaluate(dataset_template, model, align="median")) > 0.4


@requires_real_data
def test_raw_coverage_and_mirroring_are_detected_on_real_frames(output_directory, tmp_path):
    video_directory = shutil.copytree(REAL_DATA_DIRECTORY / "v1/trans_t1_a", tmp_path / "raw/trans_t1_a")
    run_cli(video_directory, output_directory, "--layout=frames", "--size=128", "--workers=1")
    depth_directory = tmp_path / "predictions/trans_t1_a"
    arguments = [output_directory, depth_directory.parent, "--split=train"]

    raw_truths = {int(path.name[:4]): read_raw_depth_mm(path) for path in video_directory.glob("*_depth.tiff")}
    raw_predictions = {
        frame: simulate_prediction(cv2.resize(truth, (128, 128)), frame, noise=0.2)
        for frame, truth in raw_truths.items()
    }
    save_depths(depth_directory, raw_predictions)
    assert "--covers raw" in run_failing_evaluate(*arguments)

    truths = read_true_depths_mm(output_directory, "*")
    for power in (1.5, 1.7, 2):  # a zoom would compensate for this much contrast
        predictions = {frame: simulate_prediction(truth, frame) ** power for frame, truth in truths.items()}
        save_depths(depth_directory, predictions)
        assert get_abs_rel(run_evaluate(*arguments)) > 0.15

    shading = {row["frame_idx"]: (1 + np.mean(row["rgb"], axis=2)) ** -0.7 for row in read_rows(output_directory)}
    save_depths(depth_directory, shading)
    assert get_abs_rel(run_evaluate(*arguments)) < 0.3
    save_depths(depth_directory, {frame: np.fliplr(depth) for frame, depth in shading.items()})
    assert "horizontal" in run_failing_evaluate(*arguments)
