"""Signatures are equal exactly when scores are comparable."""

import json
import re
import shutil

import cv2
import numpy as np
import pytest

from c3vd_build import compare, evaluate
from c3vd_build.core.undistortion import Undistorter
from c3vd_build.evaluation.signature import Signature
from c3vd_build.synthetic.writer import write_raw_videos
from support.commands import build_dataset, run_cli
from support.constants import PROJECT_ROOT, TEST_VIDEO, TRAIN_VIDEO
from support.files import read_manifest, read_raw_poses, write_raw_poses
from support.predictions import (
    add_drift,
    perturb_depth,
    read_true_depths_mm,
    read_true_trajectory,
    run_evaluate,
    save_depths,
    save_tum,
)
from support.reference_geometry import SMALL_CAMERA


@pytest.fixture
def depth_and_pose_directory(dataset_template, prediction_directory):
    save_tum(prediction_directory / f"{TEST_VIDEO}.txt", add_drift(read_true_trajectory(dataset_template)))
    return prediction_directory


def evaluate_signatures(dataset_directory, predictions, *options):
    signatures = run_evaluate(dataset_directory, predictions, *options)["signatures"]
    return signatures["depth"]["median"], signatures["pose"]


def test_each_table_has_signature_independent_of_layout(dataset_template, frames_template, depth_and_pose_directory):
    result = run_evaluate(dataset_template, depth_and_pose_directory)
    split = r"split:test\(1 video, 10 frames\)"
    assert re.fullmatch(
        rf"view:pinhole-89 \| size:64x64 \| {split} \| mask:valid \| resize:prediction \| align:none\+median \| "
        r"clip:0.001-100mm \| scoring:2 \| truth:\w{8}",
        result["signature"],
    )
    assert result["signatures"]["depth"]["median"] == result["signature"].replace("none+", "")
    assert re.fullmatch(rf"{split} \| scoring:2 \| truth:\w{{8}}", result["signatures"]["pose"])
    assert evaluate_signatures(
        frames_template, depth_and_pose_directory, "--align=median", "--unit=cm", "--pose-unit=mm"
    ) == evaluate_signatures(dataset_template, depth_and_pose_directory)
    assert any("44" in note and "16,461" in note for note in result["notes"])


def test_rounding_differences_do_not_change_signature(
    raw_directory, output_directory, dataset_template, depth_and_pose_directory, monkeypatch
):
    resample_depth = Undistorter.resample_depth
    monkeypatch.setattr(
        Undistorter, "resample_depth", lambda self, codes: (depth := resample_depth(self, codes)) + (depth > 0)
    )
    write_raw_poses(raw_directory / TEST_VIDEO, read_raw_poses(raw_directory / TEST_VIDEO) * (1 + 1e-12))
    build_dataset(raw_directory, output_directory, "--include", TEST_VIDEO, "--layout=frames", "--shard-rows=3")
    assert (
        run_evaluate(output_directory, depth_and_pose_directory)["depth"]
        != run_evaluate(dataset_template, depth_and_pose_directory)["depth"]
    )
    assert evaluate_signatures(output_directory, depth_and_pose_directory) == evaluate_signatures(
        dataset_template, depth_and_pose_directory
    )


def test_format_2_has_same_signature(raw_directory, output_directory):
    format_2_directory = PROJECT_ROOT / "tests/data/formats/2"
    write_raw_videos(raw_directory.with_name("demo"), SMALL_CAMERA, frame_count=6)
    run_cli(raw_directory.with_name("demo"), output_directory, "--size=24", "--fov=110", "--workers=1")
    old_result, new_result = (
        evaluate(directory, lambda rgb: np.ones((24, 24)), split="train", align="median")
        for directory in (format_2_directory, output_directory)
    )
    assert old_result["signatures"] == new_result["signatures"]


def test_poses_frames_lens_and_resize_history_change_signature(
    raw_directory, output_directory, dataset_template, depth_and_pose_directory
):
    depth, pose = evaluate_signatures(dataset_template, depth_and_pose_directory)
    ranges = [
        evaluate_signatures(dataset_template, depth_and_pose_directory, "--include", f"{TEST_VIDEO}:{frames}")
        for frames in ("0-8", "1-9")
    ]
    assert ranges[0][0] != ranges[1][0] and ranges[0][1] != ranges[1][1]
    poses = read_raw_poses(raw_directory / TEST_VIDEO)
    poses[:, 0, 3] += 0.1
    write_raw_poses(raw_directory / TEST_VIDEO, poses)
    build_dataset(raw_directory, output_directory, "--include", TEST_VIDEO)
    assert not {depth, pose} & set(evaluate_signatures(output_directory, depth_and_pose_directory))

    def evaluate_edited_manifest(edit_manifest):
        shutil.copytree(dataset_template, output_directory, dirs_exist_ok=True)
        fields = read_manifest(output_directory)
        edit_manifest(fields)
        (output_directory / "manifest.json").write_text(json.dumps(fields))
        signatures = evaluate_signatures(output_directory, depth_and_pose_directory)
        assert signatures[0] != depth and signatures[1] == pose
        return signatures[0]

    evaluate_edited_manifest(lambda fields: fields["videos"][TEST_VIDEO].update(resampling=1))
    evaluate_edited_manifest(lambda fields: next(iter(fields["cameras"].values()))["fisheye"].update(a0=153.6))
    assert "| resized-from:512x512 |" in evaluate_edited_manifest(
        lambda fields: fields["videos"][TEST_VIDEO].update(resized_from=[[512, 512]])
    )


def test_fisheye_depth_values_change_only_digest(fisheye_template, far_depth_directory):
    signature, far_signature = (
        evaluate(dataset_directory, lambda rgb: np.ones((216, 270)), align="median")["signature"]
        for dataset_directory in (fisheye_template, far_depth_directory / "out")
    )
    assert signature != far_signature and signature[:-8] == far_signature[:-8]


def test_crop_changes_only_depth_signature(dataset_template, frames_template, depth_and_pose_directory, tmp_path):
    _, pose = evaluate_signatures(dataset_template, depth_and_pose_directory)
    (tmp_path / "crop.toml").write_text("[evaluate]\ncrop = [2, 4, 41, 33]")
    save_depths(
        depth_and_pose_directory / TEST_VIDEO,
        {frame: truth[4:34, 2:42] / 1000 for frame, truth in read_true_depths_mm(frames_template).items()},
    )
    cropped = run_evaluate(dataset_template, depth_and_pose_directory, "--config", tmp_path / "crop.toml")
    assert "size:64x64-crop-2-4-41-33 " in cropped["signature"] and cropped["signatures"]["pose"] == pose
    assert cropped["depth"]["none"]["over_frames"]["abs_rel"] < 1e-6


@pytest.mark.parametrize(
    ("resize_options", "expected_modes"),
    [
        ([], {"prediction"}),
        (["--resize=inverse"], {"inverse"}),
        (["--resize=truth"], {"truth-to-32x32", "truth-to-70x70"}),
    ],
)
def test_resize_field_depends_only_on_resize_setting(
    dataset_template, frames_template, tmp_path, resize_options, expected_modes
):
    depths_m = {
        frame: perturb_depth(truth, frame) / 1000 for frame, truth in read_true_depths_mm(frames_template).items()
    }
    options = ["--align=median", "--align=scale-shift", *resize_options]
    results = {}
    for name, size_px, exponent, option in (("depth", 32, 1, "--no-inverse"), ("disparity", 70, -1, "--inverse")):
        predictions = {frame: cv2.resize(depth, (size_px, size_px)) ** exponent for frame, depth in depths_m.items()}
        save_depths(tmp_path / name / TEST_VIDEO, predictions)
        results[name] = run_evaluate(dataset_template, tmp_path / name, option, *options)

    signatures = [result["signatures"]["depth"] for result in results.values()]
    assert {Signature.from_text(by_alignment["median"]).resize for by_alignment in signatures} == expected_modes
    assert signatures[0]["scale-shift"] != signatures[1]["scale-shift"]  # fitted in different spaces
    if len(expected_modes) == 1:
        assert list(compare(results).tables["depth.median"].rows) == ["depth", "disparity"]


def evaluate_shading(dataset_directory, **options):
    """Score an imperfect model that needs no prediction file."""
    return evaluate(dataset_directory, lambda rgb: 1 / (1 + rgb.mean(axis=2)), align="median", inverse=False, **options)


def test_well_aligned_dataset_equals_full_dataset_with_that_config(create_batch, tmp_path):
    raw_directory = create_batch(TEST_VIDEO, "c2_ascending_t3_v1")  # the config excludes the second
    build_dataset(raw_directory, tmp_path / "full")
    build_dataset(raw_directory, tmp_path / "aligned", "--config", "well-aligned")

    expected = evaluate_shading(tmp_path / "aligned")
    assert evaluate_shading(tmp_path / "full", config="well-aligned") == expected
    assert evaluate_shading(tmp_path / "full", include=TEST_VIDEO) == expected
    assert evaluate_shading(tmp_path / "full")["signature"] != expected["signature"]


@pytest.mark.parametrize(
    ("options", "equivalent_options", "config_text"),
    [
        ({"split": ["train", "test"]}, {"split": ["test", "train", "test"]}, ""),
        ({}, {"split": ["val", "test"], "include": TEST_VIDEO}, ""),
        ({}, {}, f'splits.test = ["{TEST_VIDEO}:0-9"]'),
        ({}, {}, "[evaluate]\ncrop = [0, 0, 63, 63]\nscore_far = true"),
        ({"step": 6}, {"include": [f"{TEST_VIDEO}:0-0", f"{TEST_VIDEO}:6-6"]}, ""),
        ({"metric": "temporal"}, {"metric": "temporal", "include": [f"{TEST_VIDEO}:0-4", f"{TEST_VIDEO}:5-9"]}, ""),
    ],
)
def test_equal_frames_and_rules_give_equal_signatures_and_scores(
    dataset_template, tmp_path, options, equivalent_options, config_text
):
    (tmp_path / "config.toml").write_text(config_text)
    expected = evaluate_shading(dataset_template, **options)
    actual = evaluate_shading(dataset_template, config=tmp_path / "config.toml", **equivalent_options)
    for key in ("signature", "signatures", "depth"):
        assert actual[key] == expected[key]


def test_moved_training_frames_are_in_signature_warnings_and_comparison(raw_template, output_directory, tmp_path):
    stored_config, moved_config = tmp_path / "stored.toml", tmp_path / "moved.toml"
    stored_config.write_text(f'splits = {{train = ["{TRAIN_VIDEO}:0-4"], test = ["{TRAIN_VIDEO}:5-9"]}}')
    moved_config.write_text(f'splits.test = ["{TRAIN_VIDEO}:3-9"]')
    build_dataset(raw_template, output_directory, "--config", stored_config, "--layout=frames")

    with pytest.warns(UserWarning, match=rf"{TRAIN_VIDEO}.*3-4"):
        result = evaluate_shading(output_directory, config=moved_config)
    assert Signature.from_text(result["signatures"]["depth"]["median"]).from_train == "1 video, 2 frames"
    comparison = compare({"a": result, "b": result})
    assert "from-train:" in comparison.format() and result["warnings"][0] in comparison.format()

    for options in ({"config": moved_config, "include": f"{TRAIN_VIDEO}:5-9"}, {"split": "train"}):
        result = evaluate_shading(output_directory, **options)
        assert "from-train" not in result["signature"] and not result["warnings"]


@pytest.mark.parametrize(
    "text",
    [
        "view:fisheye | size:8x8 | resized-from:512x512 | split:test(1 video, 10 frames) | scoring:1 | truth:40fd8d87",
        "view:fisheye | future-field:a:b | scoring:2 | truth:40fd8d87",
        "",
    ],
)
def test_text_round_trips(text):
    assert str(Signature.from_text(text)) == text


def test_find_differences_lists_changed_and_absent_fields():
    signature = Signature.from_text("view:fisheye | size:64x64 | resized-from:512x512")
    other = Signature(view="fisheye", size="32x32", step="2")
    assert signature.resized_from == "512x512"
    assert signature.find_differences(other) == [
        ("size", "64x64", "32x32"),
        ("step", None, "2"),
        ("resized-from", "512x512", None),
    ]
