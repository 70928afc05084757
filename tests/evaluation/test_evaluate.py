"""The `evaluate` function and command."""

import re
import shutil
from typing import get_type_hints

import msgspec
import numpy as np
import pytest
import trimesh

from c3vd_build import FrameDataset, evaluate
from c3vd_build.errors import BadInput
from fakes.hub import REPO_ID
from support.commands import run_cli
from support.constants import TEST_VIDEO, VAL_VIDEO
from support.files import read_rows
from support.predictions import read_true_trajectory, run_evaluate, run_failing_evaluate, save_depths

LAST_FILE = "model2_0009.npy"


def test_default_alignments_and_printed_table(dataset_template, prediction_directory):
    assert list(run_evaluate(dataset_template, prediction_directory)["depth"]) == ["none", "median"]
    assert list(run_evaluate(dataset_template, prediction_directory, "--inverse")["depth"]) == ["median", "scale-shift"]
    result = evaluate(dataset_template, prediction_directory)
    output = run_cli("evaluate", dataset_template, prediction_directory)
    assert re.search(rf"median +{result['depth']['median']['over_frames']['abs_rel']:.4f}", output)
    assert result["signature"] in output
    assert len(result["notes"]) == 1  # the split is partial
    assert len(output.splitlines()) == 6  # a header, two rows, a blank line, the note and the signature


def test_model_function_scores_like_its_saved_predictions(dataset_template, frames_template, tmp_path):
    def predict_depth(rgb):
        return 1 / (1 + rgb.mean(axis=2))[None]

    rows = read_rows(frames_template, TEST_VIDEO)
    save_depths(tmp_path / TEST_VIDEO, {row["frame_idx"]: predict_depth(np.array(row["rgb"])) for row in rows})
    assert evaluate(dataset_template, predict_depth) == run_evaluate(dataset_template, tmp_path)


def test_video_without_predictions_is_rejected(dataset_template, prediction_directory):
    with pytest.raises(BadInput, match=VAL_VIDEO):
        evaluate(dataset_template, prediction_directory, split=["val", "test"])


def test_unknown_keyword_is_rejected(dataset_template, prediction_directory):
    with pytest.raises(TypeError, match="'algin'"):
        evaluate(dataset_template, prediction_directory, algin="median")


def test_result_matches_its_type_annotation(dataset_template, prediction_directory):
    shutil.copy(dataset_template / f"trajectories/{TEST_VIDEO}.txt", prediction_directory)
    result = evaluate(dataset_template, prediction_directory)
    assert msgspec.convert(result, get_type_hints(evaluate)["return"]) == result
    assert result == run_evaluate(dataset_template, prediction_directory)


def insert_nan(path):
    depth = np.load(path)
    depth[30, 30] = np.nan
    np.save(path, depth)


@pytest.mark.parametrize(
    ("corrupt", "expected_texts"),
    [
        (lambda path: path.unlink(), ["frame 9"]),
        (insert_nan, [LAST_FILE, "NaN", "30"]),
        (lambda path: np.save(path, np.ones((64, 64, 3))), [LAST_FILE, "(64, 64, 3)"]),
        (lambda path: shutil.copy(path, path.with_name("9.npy")), [LAST_FILE, "frame 9"]),
        (lambda path: np.save(path, np.array([{}], object)), [LAST_FILE]),
        (lambda path: path.write_bytes(path.read_bytes()[:999]), [LAST_FILE]),
        (lambda path: np.save(path, np.zeros((64, 64))), [LAST_FILE, "--align scale-shift"]),
        (lambda path: shutil.rmtree(path.parent), ["{directory}"]),
    ],
    ids=["missing", "nan", "three-channels", "duplicate", "pickled", "truncated", "zeros", "empty-directory"],
)
def test_invalid_prediction_is_rejected(dataset_template, prediction_directory, corrupt, expected_texts):
    corrupt(prediction_directory / TEST_VIDEO / LAST_FILE)
    output = run_failing_evaluate(dataset_template, prediction_directory)
    for text in expected_texts:
        assert text.format(directory=prediction_directory) in output


def test_revision_selects_hub_commit(fake_hub, dataset_template, fisheye_template, prediction_directory):
    fake_hub.commit_dataset(dataset_template)
    first_commit = fake_hub.refs["main"]
    fake_hub.commit_dataset(fisheye_template)
    expected = run_evaluate(dataset_template, prediction_directory)
    assert run_evaluate(REPO_ID, prediction_directory, "--revision", first_commit) == expected


def test_surface_is_scored_with_its_trajectory(demo_directory, tmp_path):
    dataset_directory = demo_directory / "out"
    item = FrameDataset(dataset_directory, "test", size=64)[0]
    name = item["sequence"]
    v, u = np.indices((64, 64))
    rays = np.linalg.inv(item["K"]) @ np.stack([u, v, np.ones_like(u)])[:, item["valid"]]
    scale = 7
    trimesh.PointCloud(scale * (rays * item["depth"][item["valid"]]).T).export(tmp_path / f"{name}.ply")
    assert f"{tmp_path / name}.txt" in run_failing_evaluate(dataset_directory, tmp_path)

    world_from_camera = read_true_trajectory(dataset_directory, name)
    first_from_camera = np.linalg.inv(world_from_camera[0]) @ world_from_camera
    first_from_camera[:, :3, 3] *= scale
    np.save(tmp_path / name, np.linalg.inv(first_from_camera))
    arguments = [dataset_directory, tmp_path, "--poses=world2cam", "--pose-unit=cm", "--step=4"]
    result = run_evaluate(*arguments, "--report", tmp_path / "report.html")
    scores = result["surface"]["videos"][name]
    assert scores == result["surface"]["over_videos"]
    assert scores["accuracy_mm"] < 0.1 < scores["completeness_mm"]
    for text in (run_cli("evaluate", *arguments), (tmp_path / "report.html").read_text()):
        assert result["signatures"]["surface"] in text
        assert f"{scores['chamfer_mm']:.4f}" in text
