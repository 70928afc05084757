"""Detecting a wrong pose convention, quaternion order or unit."""

import re
import shutil

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from c3vd_build import evaluate
from c3vd_build.errors import BadInput
from support.commands import build_dataset, run_cli
from support.constants import TEST_VIDEO
from support.files import write_raw_poses
from support.prediction_formats import OPENGL_FROM_OPENCV, compute_curr2next
from support.predictions import (
    add_drift,
    build_pose_matrices,
    read_true_trajectory,
    run_evaluate,
    run_failing_evaluate,
    save_tum,
)

QUATERNION_ORDER = "qx qy qz qw"


def list_suggested_fixes(message):
    return re.findall(rf"{QUATERNION_ORDER}|--poses \w+", message)


@pytest.fixture(scope="module")
def straight_video_dataset(get_shared_directory, raw_template):
    """A video without depth, with constant velocity and a slight rotation."""

    def create(directory):
        shutil.copytree(raw_template, directory / "raw", ignore=shutil.ignore_patterns("depth", "occlusions"))
        poses = build_pose_matrices(
            Rotation.from_rotvec(np.outer(range(10), [0, 0.004, 0])), np.outer(range(10), [0, 0, 1])
        )
        write_raw_poses(directory / "raw" / TEST_VIDEO, poses)
        build_dataset(
            directory / "raw", directory / "out", "--include", TEST_VIDEO, "--layout=frames", "--first-frame=0"
        )

    return get_shared_directory("straight-video", create) / "out"


@pytest.mark.parametrize(
    ("convert_poses", "w_first", "expected_fixes"),
    [
        (np.linalg.inv, False, ["--poses world2cam"]),
        (lambda poses: poses @ OPENGL_FROM_OPENCV, False, ["--poses opengl"]),
        (lambda poses: poses, True, [QUATERNION_ORDER]),
        (np.linalg.inv, True, [QUATERNION_ORDER, "--poses world2cam"]),
    ],
)
def test_wrong_convention_is_rejected_unless_poses_is_explicit(
    long_video_dataset, tmp_path, convert_poses, w_first, expected_fixes
):
    poses = add_drift(read_true_trajectory(long_video_dataset), noise_fraction=0.3)
    poses[:, :3, 3] *= 37
    save_tum(tmp_path / f"{TEST_VIDEO}.txt", convert_poses(poses), scalar_first=w_first)
    output = run_failing_evaluate(long_video_dataset, tmp_path)
    assert list_suggested_fixes(output)[: len(expected_fixes)] == expected_fixes
    explicit_result = run_evaluate(long_video_dataset, tmp_path, "--poses=cam2world")
    assert explicit_result["pose"]["over_videos"]["rpe_mm"] > 0.5
    assert list_suggested_fixes(explicit_result["warnings"][-1])[: len(expected_fixes)] == expected_fixes


def test_possibly_coincidental_fit_only_adds_warning(straight_video_dataset, tmp_path):
    save_tum(
        tmp_path / f"{TEST_VIDEO}.txt",
        build_pose_matrices(Rotation.identity(10), np.outer(range(10), [0, 2e-4, -1e-3])),
    )
    assert list_suggested_fixes(run_evaluate(straight_video_dataset, tmp_path)["warnings"][-1])


@pytest.mark.parametrize(
    ("w_first", "expected_fixes"), [(False, ["--poses world2cam"]), (True, [QUATERNION_ORDER, "--poses world2cam"])]
)
def test_inverted_straight_trajectory_is_rejected(straight_video_dataset, tmp_path, w_first, expected_fixes):
    poses = read_true_trajectory(straight_video_dataset)
    poses[:, :3, 3] += np.random.default_rng(0).normal(0, 5e-6, (10, 3))
    save_tum(tmp_path / f"{TEST_VIDEO}.txt", np.linalg.inv(poses), scalar_first=w_first)
    assert ", ".join(expected_fixes) in ", ".join(
        list_suggested_fixes(run_failing_evaluate(straight_video_dataset, tmp_path))
    )


def test_reversed_relative_poses_add_warning(dataset_template, tmp_path):
    np.save(tmp_path / TEST_VIDEO, compute_curr2next(add_drift(read_true_trajectory(dataset_template))))
    assert "--poses curr2next" in run_cli("evaluate", dataset_template, tmp_path, "--poses=next2curr")


def test_correct_convention_is_accepted_at_200_noise_levels(dataset_template, tmp_path):
    true_poses = read_true_trajectory(dataset_template)
    ates_mm = []
    for seed in range(200):
        save_tum(tmp_path / f"{TEST_VIDEO}.txt", add_drift(true_poses, seed, noise_fraction=10 ** (seed / 60 - 2)))
        ates_mm.append(evaluate(dataset_template, tmp_path)["pose"]["over_videos"]["ate_mm"])
    assert min(ates_mm) < 0.05 and max(ates_mm) > 2


def list_suggested_units(result):
    return re.findall(r"--pose-unit (\w+)", " ".join(result["warnings"]))


def test_millimeters_are_rejected_unless_unit_is_explicit(dataset_template, tmp_path):
    poses = add_drift(read_true_trajectory(dataset_template))
    poses[:, :3, 3] *= 1000
    np.save(tmp_path / TEST_VIDEO, poses)
    assert re.findall(r"--pose-unit (\w+)", run_failing_evaluate(dataset_template, tmp_path)) == ["mm", "m"]
    result = run_evaluate(dataset_template, tmp_path, "--pose-unit=mm")
    assert result["pose"]["over_videos"]["ate_rigid_mm"] < 1 and not list_suggested_units(result)
    result = run_evaluate(dataset_template, tmp_path, "--pose-unit=m")
    assert result["pose"]["over_videos"]["ate_rigid_mm"] > 100 and list_suggested_units(result) == ["mm"]


@pytest.mark.parametrize(
    ("scale", "options", "expected_units"), [(400, [], ["mm"]), (37, [], []), (1e6, ["--pose-unit=mm"], [])]
)
def test_arbitrary_scale_is_scored(dataset_template, tmp_path, scale, options, expected_units):
    poses = add_drift(read_true_trajectory(dataset_template))
    poses[:, :3, 3] *= scale
    np.save(tmp_path / TEST_VIDEO, poses)
    assert list_suggested_units(run_evaluate(dataset_template, tmp_path, *options)) == expected_units


def test_error_names_keyword_for_python_caller(long_video_dataset, tmp_path):
    save_tum(tmp_path / f"{TEST_VIDEO}.txt", np.linalg.inv(read_true_trajectory(long_video_dataset)))
    with pytest.raises(BadInput) as caught:
        evaluate(long_video_dataset, tmp_path)
    assert "poses='world2cam'" in caught.value.message
    assert "poses='cam2world'" in caught.value.hint
