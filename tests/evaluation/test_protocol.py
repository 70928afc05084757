"""Resolving the protocol from the dataset, a config and the options."""

import re

import cv2
import pytest

from c3vd_build import evaluate
from c3vd_build.errors import BadSettings, IncompatibleDatasetError
from support import reference_metrics
from support.commands import build_dataset, run_cli
from support.constants import REAL_DATA_DIRECTORY, TEST_VIDEO, requires_real_data
from support.predictions import assert_metrics_close, perturb_depth, read_true_depths_mm, run_evaluate, save_depths
from support.reference_metrics import average_metrics, read_raw_depth_mm


def test_config_for_another_view_is_rejected(dataset_template, prediction_directory):
    with pytest.raises(IncompatibleDatasetError, match=r"endodac.*fisheye.*pinhole"):
        evaluate(dataset_template, prediction_directory, config="endodac")


def test_crop_outside_the_frame_is_rejected(dataset_template, prediction_directory, write_crop_config):
    with pytest.raises(IncompatibleDatasetError, match=r"\[0, 0, 64, 63\].*64 x 64"):
        evaluate(dataset_template, prediction_directory, config=write_crop_config([0, 0, 64, 63]))


@pytest.mark.parametrize("unit", ["0", "-1", "nan", "inf", "inch"])
def test_unit_must_be_a_symbol_or_a_positive_number(dataset_template, prediction_directory, unit):
    output = run_cli("evaluate", dataset_template, prediction_directory, f"--unit={unit}", exit_code=2)
    assert "--unit" in output and repr(unit) in output


@pytest.mark.parametrize("keyword", ["align", "metric", "covers", "poses", "unit", "pose_unit"])
def test_invalid_value_error_names_the_keyword(dataset_template, prediction_directory, keyword):
    with pytest.raises(BadSettings) as error:
        evaluate(dataset_template, prediction_directory, **{keyword: "bogus"})
    assert f"{keyword}=" in error.value.message and "'bogus'" in error.value.message


def test_config_overrides_stored_protocol(raw_template, output_directory, raw_depths_mm, write_crop_config, tmp_path):
    config_path = write_crop_config([40, 36, 229, 179])
    build_options = ["--view=fisheye", "--include", TEST_VIDEO, "--workers=1", "--config", config_path]
    run_cli(raw_template, output_directory, *build_options)
    predictions = {
        frame: cv2.resize(perturb_depth(truth[36:180, 40:230], frame), (99, 99)) / 1000
        for frame, truth in raw_depths_mm.items()
    }
    save_depths(tmp_path / "predictions" / TEST_VIDEO, predictions)
    arguments = [output_directory, tmp_path / "predictions"]

    assert run_evaluate(*arguments) == run_evaluate(*arguments, "--config", config_path)
    assert "crop-40-36-229-179" in run_evaluate(*arguments, "--config", "well-aligned")["signature"]
    shifted_config_path = write_crop_config([41, 36, 229, 179])
    assert "crop-41-36-229-179" in run_evaluate(*arguments, "--config", shifted_config_path)["signature"]


def test_protocol_takes_only_the_evaluate_table(dataset_template, prediction_directory, tmp_path):
    protocol_path, config_path = tmp_path / "protocol.toml", tmp_path / "config.toml"
    protocol_path.write_text('view = "fisheye"\nsplits.test = ["*_t1_*"]\nexclude = ["*"]\nevaluate.clip_mm = [1, 20]')
    config_path.write_text("evaluate.clip_mm = [1, 20]")
    arguments = [dataset_template, prediction_directory]

    result = run_evaluate(*arguments, "--protocol", protocol_path)
    assert "clip:1-20mm" in result["signature"] and result == run_evaluate(*arguments, "--config", config_path)
    assert run_evaluate(*arguments, "--config", config_path, "--protocol", "default") == run_evaluate(*arguments)
    assert "--config well-aligned" in run_cli("evaluate", *arguments, "--protocol", "well-aligned", exit_code=2)


def test_default_protocol_applies_to_fisheye_dataset(fisheye_template, raw_depths_mm, tmp_path):
    predictions = {frame: perturb_depth(truth, frame) / 1000 for frame, truth in raw_depths_mm.items()}
    save_depths(tmp_path / TEST_VIDEO, predictions)
    assert "--protocol default" in run_cli("evaluate", fisheye_template, tmp_path, "--config", "default", exit_code=1)
    assert run_evaluate(fisheye_template, tmp_path, "--protocol", "default") == run_evaluate(fisheye_template, tmp_path)


def test_default_config_is_rejected_if_it_changes_splits(create_batch, output_directory, tmp_path):
    holdout_video = "c2_cecum_t1_v1"
    build_options = ["--config", "colon-holdout", "--layout=frames"]
    build_dataset(create_batch(TEST_VIDEO, holdout_video), output_directory, *build_options)
    depths_mm = read_true_depths_mm(output_directory, holdout_video)
    for video in (TEST_VIDEO, holdout_video):  # both link to the same raw files
        predictions = {frame: perturb_depth(truth, frame) / 1000 for frame, truth in depths_mm.items()}
        save_depths(tmp_path / "predictions" / video, predictions)
    arguments = [output_directory, tmp_path / "predictions"]

    output = run_cli("evaluate", *arguments, "--config", "default", exit_code=2)
    assert TEST_VIDEO in output and "--protocol default" in output and "--config splits.toml" in output

    for options in (["--protocol", "default"], ["--config", "default", "--config", "colon-holdout"]):
        result = run_evaluate(*arguments, *options)
        assert list(result["depth"]["median"]["videos"]) == [holdout_video] and not result["warnings"]

    (tmp_path / "splits.toml").write_text(re.search(r"splits = \{.*\}", output)[0])
    result = run_evaluate(*arguments, "--protocol", "default", "--config", tmp_path / "splits.toml")
    assert list(result["depth"]["median"]["videos"]) == [TEST_VIDEO]
    (warning,) = result["warnings"]
    assert TEST_VIDEO in warning and "| from-train:1 video, 10 frames |" in result["signature"]


def test_default_config_is_accepted_if_it_keeps_splits(dataset_template, prediction_directory):
    arguments = [dataset_template, prediction_directory]
    assert run_evaluate(*arguments, "--config", "default") == run_evaluate(*arguments)


def simulate_endodac(truth_mm, seed):
    return 1 / cv2.resize(perturb_depth(truth_mm[180:900, 200:1150], seed), (320, 256))


def simulate_endostreamdepth(truth_mm, seed):
    return cv2.resize(perturb_depth(truth_mm, seed), (518, 518)) - 5  # makes some values negative


@requires_real_data
@pytest.mark.parametrize(
    ("protocol", "videos", "simulate", "option"),
    [
        ("endodac", ["cecum_t1_a", "trans_t1_a"], simulate_endodac, "--inverse"),
        ("endostreamdepth", ["trans_t1_a"], simulate_endostreamdepth, "--unit=mm"),
    ],
)
def test_published_protocol_matches_reference(protocol, videos, simulate, option, output_directory, tmp_path):
    run_cli(REAL_DATA_DIRECTORY / "v1", output_directory, "--config", protocol)
    score_reference = getattr(reference_metrics, f"score_{protocol}")
    metrics_by_video = []
    for video in videos:
        depth_paths = (REAL_DATA_DIRECTORY / "v1" / video).glob("*_depth.tiff")
        truths = {int(path.name[:4]): read_raw_depth_mm(path) for path in depth_paths}
        predictions = {frame: simulate(truth, frame) for frame, truth in truths.items()}
        save_depths(tmp_path / "predictions" / f"{video}_under_review", predictions)
        metrics_by_video.append([score_reference(truths[frame], predictions[frame]) for frame in truths])

    (table,) = run_evaluate(output_directory, tmp_path / "predictions", "--config", protocol, option)["depth"].values()
    assert_metrics_close(table["over_frames"], average_metrics([row for rows in metrics_by_video for row in rows]))
    assert_metrics_close(table["over_videos"], average_metrics([average_metrics(rows) for rows in metrics_by_video]))
