"""The HTML report and the CSV of per-frame scores."""

import base64
import csv
import re
import shutil

import cv2
import numpy as np
import pytest

from c3vd_build import FrameDataset, evaluate
from c3vd_build.errors import OutputConflictError
from support.commands import run_cli
from support.constants import TEST_VIDEO, VAL_VIDEO
from support.predictions import (
    add_drift,
    read_true_depths_mm,
    read_true_trajectory,
    run_evaluate,
    run_failing_evaluate,
    save_depths,
    save_tum,
)

JPEG_MAGIC = b"\xff\xd8"


def read_csv(path):
    return list(csv.DictReader(path.read_text().splitlines()))


def test_report_lists_worst_frame_per_segment_in_descending_order(long_video_dataset, tmp_path):
    errors = {3: 0.3, 4: 0.2, 12: 0.25, 17: 0.1, 22: 0.15, 31: 0.35, 38: 0.05}
    truths = read_true_depths_mm(long_video_dataset)
    predictions = {frame: truth * (1 - errors.get(frame, 0.01)) / 1000 for frame, truth in truths.items()}
    save_depths(tmp_path / TEST_VIDEO, predictions)
    run_evaluate(long_video_dataset, tmp_path, "--align", "none", "--report", tmp_path / "report.html")
    frames = re.findall(rf"{TEST_VIDEO}, frame (\d+)", (tmp_path / "report.html").read_text())
    assert frames == ["31", "3", "12", "22", "17", "38"]


def test_report_embeds_tables_charts_and_frames(dataset_template, prediction_directory, tmp_path):
    shutil.copy(dataset_template / f"trajectories/{TEST_VIDEO}.txt", prediction_directory)
    result = run_evaluate(dataset_template, prediction_directory, "--report", tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text()
    assert all(link.startswith("data:") for link in re.findall(r'(?:src="|href="|url\()([^")]*)', page))
    assert result["signature"] in page
    assert f"{result['depth']['none']['over_frames']['rmse_mm']:.4f}" in page
    images = re.findall(r'base64,([^"]*)"', page.partition("<svg")[2])
    assert len(images) == 24
    assert all(base64.b64decode(image).startswith(JPEG_MAGIC) for image in images)
    assert page.count("<polyline") == 3


def test_csv_has_scores_of_every_frame(dataset_template, prediction_directory, tmp_path):
    save_tum(prediction_directory / f"{TEST_VIDEO}.txt", add_drift(read_true_trajectory(dataset_template))[:8])
    csv_path = tmp_path / "new/frames.csv"
    result = run_evaluate(dataset_template, prediction_directory, "--csv", csv_path)
    rows = read_csv(csv_path)
    keys = [(row["sequence"], int(row["frame_idx"]), row["alignment"]) for row in rows]
    assert keys == [(TEST_VIDEO, frame, alignment) for frame in range(10) for alignment in ("none", "median")]
    depth_means = result["depth"]["median"]["over_frames"]
    for metric in depth_means.keys() - {"frames"}:
        assert np.mean([float(row[metric]) for row in rows[1::2]]) == pytest.approx(depth_means[metric])
    for metric, frame_count in (("ate_mm", 8), ("ate_all_mm", 10), ("rotation_degrees", 8)):
        errors = [float(row[metric]) for row in rows[::2] if row[metric]]
        assert len(errors) == frame_count
        assert np.sqrt(np.mean(np.square(errors))) == pytest.approx(result["pose"]["over_videos"][metric])

    shutil.rmtree(prediction_directory / TEST_VIDEO)
    run_evaluate(dataset_template, prediction_directory, "--csv", csv_path)
    assert len(read_csv(csv_path)) == 10


def test_image_scores_are_in_terminal_csv_and_report(frames_template, tmp_path):
    expected_psnr = {}
    for item in FrameDataset(frames_template, ["val", "test"], columns=["rgb"]):
        name, frame = item["sequence"], item["frame_idx"]
        if frame % 4 == 1:
            (tmp_path / name).mkdir(exist_ok=True)
            error = 1 if name == TEST_VIDEO else 2  # flipping one bit changes every value by this amount
            cv2.imwrite(str(tmp_path / name / f"{frame:04}.png"), item["rgb"][..., ::-1] ^ error)
            expected_psnr[name, frame] = 20 * np.log10(255 / error)
    files = ["--csv", tmp_path / "frames.csv", "--report", tmp_path / "report.html"]
    output = run_cli("evaluate", frames_template, tmp_path, "--split=val", "--split=test", "--held-out=1::4", *files)

    assert re.search(rf"(?s){VAL_VIDEO} +42.1102 +\S+ +- +3\n.*frames +45.1205.*Signature of the images: ", output)
    rows = read_csv(tmp_path / "frames.csv")
    assert {(row["sequence"], int(row["frame_idx"])): float(row["psnr"]) for row in rows} == pytest.approx(
        expected_psnr
    )
    assert {row["ms_ssim"] for row in rows} == {""}
    page = (tmp_path / "report.html").read_text()
    assert "<td>45.1205" in page and "<code>image: " in page and page.count("<polyline") == 2


def test_csv_does_not_overwrite_unrelated_file(dataset_template, prediction_directory, tmp_path):
    csv_path = tmp_path / "frames.csv"
    csv_path.write_text("unrelated,table")
    output = run_failing_evaluate(dataset_template, prediction_directory, "--csv", csv_path)
    assert str(csv_path) in output and "--csv" in output
    with pytest.raises(OutputConflictError) as error:
        evaluate(dataset_template, prediction_directory, csv=csv_path)
    assert "csv=" in error.value.hint
    assert csv_path.read_text() == "unrelated,table"
