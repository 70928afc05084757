"""Batching frames, and averaging their scores."""

import re

import pytest

from support.commands import build_dataset, run_cli
from support.constants import TEST_VIDEO, TRAIN_VIDEO, VAL_VIDEO
from support.predictions import assert_metrics_close, perturb_depth, read_true_depths_mm, run_evaluate, save_depths
from support.reference_metrics import average_metrics, compute_depth_metrics

DEBRIS_VIDEO = "c1_cecum_t3_v3"
MISALIGNED_VIDEO = "c1_transverse1_t3_v1"


def test_means_over_frames_videos_and_groups(raw_directory, output_directory, tmp_path):
    (raw_directory / TRAIN_VIDEO).rename(raw_directory / DEBRIS_VIDEO)
    (raw_directory / VAL_VIDEO).rename(raw_directory / MISALIGNED_VIDEO)
    for path in (raw_directory / TEST_VIDEO).glob("*/000[4-9]*"):
        path.unlink()
    build_dataset(raw_directory, output_directory, "--layout", "frames")
    for name, scale in {DEBRIS_VIDEO: 1.1, MISALIGNED_VIDEO: 1.2, TEST_VIDEO: 0.6}.items():
        truths = read_true_depths_mm(output_directory, name)
        save_depths(tmp_path / "predictions" / name, {frame: truth * scale / 1000 for frame, truth in truths.items()})
    (tmp_path / "unclipped.toml").write_text("[evaluate]\nclip_mm = [0, 1000]")
    arguments = [output_directory, tmp_path / "predictions", "--config", tmp_path / "unclipped.toml"]

    table = run_evaluate(*arguments)["depth"]["none"]
    assert table["over_frames"]["abs_rel"] == pytest.approx((1 + 2 + 1.6) / 24, rel=1e-4)
    assert table["over_videos"]["abs_rel"] == pytest.approx(0.7 / 3, rel=1e-4)
    groups = {group: scores["abs_rel"] for group, scores in table["groups"].items()}
    expected_groups = {"debris": 0.1, "clean": 3.6 / 14, "misaligned": 0.2, "aligned": 2.6 / 14}
    assert groups == pytest.approx(expected_groups | {"polyp": 0.1, "fast": 3.6 / 14, "loop": 0.2}, rel=1e-4)
    output = run_cli("evaluate", *arguments, "--align=none", "--report", tmp_path / "report.html")
    assert "loop" not in output
    assert re.search("<th>fast<td>0.2571<.*<td>14<td>2\n", (tmp_path / "report.html").read_text())
    assert re.search("debris videos +0.1000.*frames +0.1917.*videos +0.2333", output, re.DOTALL)


def test_all_batches_of_a_long_video_are_scored(long_video_dataset, tmp_path):
    truths = read_true_depths_mm(long_video_dataset)
    predictions = {frame: perturb_depth(truth, frame) for frame, truth in truths.items()}
    save_depths(tmp_path / TEST_VIDEO, predictions)
    expected = [
        compute_depth_metrics(predictions[frame][truth > 0].clip(0.001, 100), truth[truth > 0])
        for frame, truth in truths.items()
    ]
    actual = run_evaluate(long_video_dataset, tmp_path, "--unit", "mm")["depth"]["none"]["over_frames"]
    assert_metrics_close(actual, average_metrics(expected) | {"frames": 40})
