"""Validation of stored poses against stored depth."""

import json
import re
import shutil

import numpy as np
import pytest

from c3vd_build import verify
from support.commands import build_dataset, run_cli, run_subprocess
from support.constants import REAL_DATA_DIRECTORY, TRAIN_VIDEO, VAL_VIDEO, requires_real_data
from support.files import read_manifest, read_raw_poses, write_raw_poses
from support.pose_corruptions import POSE_CORRUPTIONS


def run_geometry_check(root, name=TRAIN_VIDEO, exit_code=0):
    output = run_cli("verify", root, "--json", exit_code=exit_code)
    return json.JSONDecoder().raw_decode(output)[0]["videos"][name]


@pytest.fixture
def disable_pose_validation(monkeypatch):
    """Make builds accept any poses, like release 0.1.0."""
    monkeypatch.setattr("c3vd_build.pipeline.build.validate_plan", lambda plan, *rest: plan)
    monkeypatch.setattr("c3vd_build.sources.raw.video.MAX_STEP_MM", np.inf)


def test_demo_errors_are_far_below_no_motion_baseline(demo_directory):
    result = json.loads(run_subprocess("verify", demo_directory / "out", "--json"))
    assert result["ok"] and len(result["videos"]) == 3
    for video in result["videos"].values():
        assert video["verdict"] == "pass"
        assert video["depth_mm"]["warped"] < 0.003 and video["depth_mm"]["no_motion"] > 0.5
        assert video["colour"]["warped"] < video["colour"]["no_motion"] / 2


@pytest.mark.parametrize("case", POSE_CORRUPTIONS)
def test_corrupt_raw_poses_fail(case, raw_directory, output_directory, disable_pose_validation):
    write_raw_poses(raw_directory / TRAIN_VIDEO, POSE_CORRUPTIONS[case](read_raw_poses(raw_directory / TRAIN_VIDEO)))
    build_dataset(raw_directory, output_directory)
    assert run_geometry_check(output_directory, exit_code=1)["verdict"] == "fail"
    assert run_geometry_check(output_directory, VAL_VIDEO, exit_code=1)["verdict"] == "pass"


@pytest.mark.parametrize("options", [[], ["--step", 3], ["--stride", 4], ["--size", 24], ["--fov", 130]])
def test_rotation_noise_of_one_thousandth_passes(raw_directory, output_directory, options):
    poses = read_raw_poses(raw_directory / TRAIN_VIDEO)
    poses[:, :3, :3] += np.random.default_rng(0).uniform(-0.001, 0.001, (10, 3, 3))
    write_raw_poses(raw_directory / TRAIN_VIDEO, poses)
    build_dataset(raw_directory, output_directory, *options)
    assert run_geometry_check(output_directory)["verdict"] == "pass"


@pytest.mark.parametrize("size", [16, 20, 24])
def test_valid_data_passes_at_smallest_sizes(raw_template, output_directory, size):
    build_dataset(raw_template, output_directory, "--size", size)
    assert [result.verdict for result in verify(output_directory).videos.values()] == ["pass"] * 3


@requires_real_data
@pytest.mark.parametrize("size", [16, 20, 24])
@pytest.mark.parametrize(("video", "stride"), [("trans_t1_a", 1), ("cecum_t1_a", 30)])
def test_valid_real_data_does_not_fail_at_smallest_sizes(output_directory, size, video, stride):
    run_cli(REAL_DATA_DIRECTORY / "v1" / video, output_directory, "--size", size, "--stride", stride)
    assert verify(output_directory).ok


def test_unrecorded_discontinuity_fails(raw_directory, output_directory, disable_pose_validation):
    poses = read_raw_poses(raw_directory / TRAIN_VIDEO)
    poses[9, 0, 3] += 467
    write_raw_poses(raw_directory / TRAIN_VIDEO, poses)
    build_dataset(raw_directory, output_directory)
    assert re.search(r"\b8\b.*\b9\b", run_geometry_check(output_directory, exit_code=1)["reason"])


def test_static_camera_is_inconclusive(raw_directory, output_directory):
    for path in (raw_directory / TRAIN_VIDEO).glob("*/000[1-9]*"):
        shutil.copy(path.with_name(f"0000{path.name[4:]}"), path)
    write_raw_poses(raw_directory / TRAIN_VIDEO, read_raw_poses(raw_directory / TRAIN_VIDEO)[[0] * 10])
    build_dataset(raw_directory, output_directory)
    result = run_geometry_check(output_directory)
    assert result["verdict"] == "unknown"
    assert re.search(f"{TRAIN_VIDEO}.*{re.escape(result['reason'])}", run_cli("verify", output_directory))


@requires_real_data
@pytest.mark.parametrize(("video", "stride"), [("trans_t1_a", 1), ("cecum_t1_a", 30)])
@pytest.mark.parametrize(
    "case", ["correct", "inverted", "in micrometers", "transposed rotations", "scaled by 1.2", "offset by one frame"]
)
def test_real_frames_pass_only_with_correct_poses(
    tmp_path, output_directory, video, stride, case, disable_pose_validation
):
    raw = shutil.copytree(REAL_DATA_DIRECTORY / "v1" / video, tmp_path / video, copy_function=shutil.copyfile)
    if case != "correct":
        write_raw_poses(raw, POSE_CORRUPTIONS[case](read_raw_poses(raw)))
    run_cli(raw, output_directory, "--stride", stride)
    (name,) = read_manifest(output_directory)["videos"]
    assert run_geometry_check(output_directory, name, exit_code=int(case != "correct"))["verdict"] == (
        "pass" if case == "correct" else "fail"
    )


@requires_real_data
@pytest.mark.parametrize("options", [["--size", 128], ["--fov", 120]])
def test_single_real_row_passes_with_other_view_settings(output_directory, options):
    run_cli(REAL_DATA_DIRECTORY / "v1/cecum_t1_a", output_directory, "--stride", 30, *options)
    assert run_geometry_check(output_directory, "c0_cecum_t1_v1")["verdict"] == "pass"


def test_trusted_poses_reason_uses_callers_option_style(raw_directory, output_directory):
    write_raw_poses(raw_directory / TRAIN_VIDEO, read_raw_poses(raw_directory / VAL_VIDEO))
    build_dataset(raw_directory, output_directory, "--trust-poses")
    assert "--trust-poses" in run_geometry_check(output_directory)["reason"]
    result = verify(output_directory).videos[TRAIN_VIDEO]
    assert result.verdict == "unknown"
    assert "trust_poses=True" in result.reason
