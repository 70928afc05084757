"""Trajectory error metrics."""

import copy
import shutil

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from c3vd_build import evaluate
from support.commands import build_dataset
from support.constants import TEST_VIDEO, VAL_VIDEO
from support.files import read_raw_poses, write_raw_poses
from support.optional_imports import import_test_library, read_tum_trajectory_file
from support.prediction_formats import convert_to_millimeters
from support.predictions import (
    FPS,
    add_drift,
    build_pose_matrices,
    read_true_trajectory,
    run_evaluate,
    save_tum,
)


@pytest.fixture
def prediction_path(dataset_template, tmp_path):
    """A TUM file of a noisy trajectory with a different world frame and scale, and two untracked frames."""
    rows = np.loadtxt(dataset_template / f"trajectories/{TEST_VIDEO}.txt")
    rng = np.random.default_rng(0)
    world, noise = Rotation.from_rotvec([1, -2, 0.5]), Rotation.from_rotvec(rng.normal(0, 0.01, (10, 3)))
    rows[:, 1:4] = 1.7 * world.apply(rows[:, 1:4] + rng.normal(0, 2e-4, (10, 3))) + 3
    rows[:, 4:] = (world * Rotation.from_quat(rows[:, 4:]) * noise).as_quat()
    np.savetxt(tmp_path / f"{TEST_VIDEO}.txt", np.delete(rows, [4, 9], axis=0))
    return tmp_path / f"{TEST_VIDEO}.txt"


def evaluate_pose_errors(dataset_directory, directory, *options):
    return run_evaluate(dataset_directory, directory, *options)["pose"]["over_videos"]


def compute_interpolated_ate_mm(true, predicted):
    geometry = import_test_library("evo.core.geometry")
    frames = np.rint(predicted.timestamps * FPS)
    interpolated = np.array([np.interp(np.arange(len(true)), frames, axis) for axis in predicted.positions_xyz.T])
    rotation, translation, scale = geometry.umeyama_alignment(interpolated, true[:, :3, 3].T, with_scale=True)
    return 1000 * np.sqrt(
        np.mean(np.sum(((scale * rotation @ interpolated).T + translation - true[:, :3, 3]) ** 2, axis=1))
    )


def compute_snippet_ate_mm(true, predicted):
    errors = []
    for first in range(len(true) - 4):
        true_offsets, offsets = (
            np.array([(np.linalg.inv(poses[first]) @ pose)[:3, 3] for pose in poses[first : first + 5]])
            for poses in (true, predicted)
        )
        scale = np.sum(true_offsets * offsets) / np.sum(offsets**2)
        errors.append(np.sqrt(np.sum((scale * offsets - true_offsets) ** 2)) / 5)
    return 1000 * np.mean(errors)


def compute_rotation_degrees(true, predicted):
    true, predicted = Rotation.from_matrix(true[:, :3, :3]), Rotation.from_matrix(predicted[:, :3, :3])
    world = (true * predicted.inv()).mean()
    return np.degrees(np.sqrt(np.mean((true.inv() * world * predicted).magnitude() ** 2)))


def test_errors_match_evo(dataset_template, prediction_path):
    metrics, sync = import_test_library("evo.core.metrics"), import_test_library("evo.core.sync")
    true, predicted = sync.associate_trajectories(
        *map(read_tum_trajectory_file, (dataset_template / f"trajectories/{TEST_VIDEO}.txt", prediction_path))
    )

    def compute_rmse(metric, correct_scale):
        aligned = copy.deepcopy(predicted)
        aligned.align(true, correct_scale=correct_scale)
        metric.process_data((true, aligned))
        return metric.get_statistic(metrics.StatisticsType.rmse)

    distance, angle = metrics.PoseRelation.translation_part, metrics.PoseRelation.rotation_angle_deg
    result = evaluate(dataset_template, prediction_path.parent)
    assert "depth" not in result
    assert result["pose"]["over_videos"] == result["pose"]["videos"][TEST_VIDEO]
    assert result["pose"]["videos"][TEST_VIDEO] == pytest.approx(
        {
            "ate_mm": 1000 * compute_rmse(metrics.APE(distance), True),
            "ate_rigid_mm": 1000 * compute_rmse(metrics.APE(distance), False),
            "ate_all_mm": compute_interpolated_ate_mm(read_true_trajectory(dataset_template), predicted),
            "rotation_degrees": compute_rotation_degrees(np.array(true.poses_se3), np.array(predicted.poses_se3)),
            "scale": copy.deepcopy(predicted).align(true, correct_scale=True)[2],
            "rpe_mm": 1000 * compute_rmse(metrics.RPE(distance), True),
            "rpe_degrees": compute_rmse(metrics.RPE(angle), True),
            "snippet_ate_mm": compute_snippet_ate_mm(true.poses_se3, predicted.poses_se3),
            "tracked": 0.8,
        }
    )


@pytest.mark.parametrize("pose_count", [0, 1])
def test_too_few_poses_give_warning_and_no_ate(dataset_template, prediction_path, pose_count):
    prediction_path.write_text("".join(prediction_path.read_text().splitlines()[:pose_count]))
    result = run_evaluate(dataset_template, prediction_path.parent)
    assert result["pose"]["videos"][TEST_VIDEO]["tracked"] == pose_count / 10
    assert result["pose"]["over_videos"]["ate_mm"] is None
    assert sum("ate_all_mm" in warning and TEST_VIDEO in warning for warning in result["warnings"]) == 1


@pytest.mark.parametrize("shifted_frames", [slice(5, None), slice(5, 6), slice(7, None)])
def test_ground_truth_has_zero_error_across_discontinuity(
    raw_directory, output_directory, dataset_template, tmp_path, shifted_frames
):
    poses = read_raw_poses(raw_directory / TEST_VIDEO)
    poses[shifted_frames, 0, 3] += 467
    write_raw_poses(raw_directory / TEST_VIDEO, poses)
    build_dataset(raw_directory, output_directory, "--skip-bad", "--include", TEST_VIDEO)
    result = run_evaluate(output_directory, dataset_template / "trajectories")
    errors = {
        name: value or 0 for name, value in result["pose"]["over_videos"].items() if name.endswith(("mm", "degrees"))
    }
    assert errors == pytest.approx(dict.fromkeys(errors, 0), abs=1e-5)
    assert result["pose"]["over_videos"]["ate_mm"] is not None
    assert any(note.endswith(f": {TEST_VIDEO}.") for note in result["notes"])


def test_mean_weights_videos_equally(dataset_template, tmp_path):
    for video, noise_fraction in ((TEST_VIDEO, 0.05), (VAL_VIDEO, 0.3)):
        save_tum(
            tmp_path / f"{video}.txt",
            add_drift(read_true_trajectory(dataset_template, video), noise_fraction=noise_fraction),
        )
    pose = evaluate(dataset_template, tmp_path, split=["val", "test"])["pose"]
    good, poor = pose["videos"][TEST_VIDEO], pose["videos"][VAL_VIDEO]
    assert poor["ate_mm"] > 2 * good["ate_mm"]
    assert pose["over_videos"] == pytest.approx({metric: (good[metric] + poor[metric]) / 2 for metric in good})


def test_alignment_does_not_undo_reflection(long_video_dataset, tmp_path):
    poses = read_true_trajectory(long_video_dataset)
    mirror = np.diag([-1, 1, 1, 1])
    save_tum(tmp_path / f"{TEST_VIDEO}.txt", mirror @ poses @ mirror)
    true, mirrored = (points - points.mean(axis=0) for points in (poses[:, :3, 3], poses[:, :3, 3] * [-1, 1, 1]))
    min_rmse_m = Rotation.align_vectors(true, mirrored)[1] / np.sqrt(len(poses))
    assert run_evaluate(long_video_dataset, tmp_path)["pose"]["over_videos"]["ate_rigid_mm"] == pytest.approx(
        1000 * min_rmse_m
    )
    assert min_rmse_m > 1e-4


def test_tracking_fewer_frames_never_improves_ate_all(long_video_dataset, tmp_path):
    poses = add_drift(read_true_trajectory(long_video_dataset), noise_fraction=0.3)
    path = tmp_path / f"{TEST_VIDEO}.txt"
    results = []
    for count in (40, 20, 3, 1, 0):
        if count:
            save_tum(path, poses[:count])
        else:
            path.write_text("")
        results.append(evaluate_pose_errors(long_video_dataset, tmp_path))
    assert results[2]["ate_mm"] < results[0]["ate_mm"] == pytest.approx(results[0]["ate_all_mm"])
    stationary_ate_mm = 1000 * np.sqrt(read_true_trajectory(long_video_dataset)[:, :3, 3].var(axis=0).sum())
    ate_all_mm = [scores["ate_all_mm"] for scores in results]
    assert (
        ate_all_mm[0]
        < ate_all_mm[1]
        < ate_all_mm[2]
        < ate_all_mm[3]
        == ate_all_mm[4]
        == pytest.approx(stationary_ate_mm)
    )


def test_rotation_error_ignores_position_noise_on_straight_trajectory(raw_directory, output_directory, tmp_path):
    shutil.rmtree(raw_directory / TEST_VIDEO / "depth")
    poses = build_pose_matrices(
        Rotation.from_rotvec(np.outer(range(10), [0, 0.01, 0.02])), np.outer(range(10), [0, 0, 1e-3])
    )
    write_raw_poses(raw_directory / TEST_VIDEO, convert_to_millimeters(poses))
    build_dataset(raw_directory, output_directory, "--include", TEST_VIDEO, "--trust-poses")
    predicted = build_pose_matrices(Rotation.from_rotvec([[1, 2, 0.5]]), [[0, 0, 0]]) @ poses
    predicted[:, :3, 3] += np.random.default_rng(0).normal(0, 3e-5, (10, 3))
    save_tum(tmp_path / f"p/{TEST_VIDEO}.txt", predicted)
    assert evaluate_pose_errors(output_directory, tmp_path / "p")["rotation_degrees"] < 0.01

    roll = Rotation.from_rotvec(np.outer(np.linspace(0, 10, 10), [0, 0, 1]), degrees=True)
    drifting = predicted @ build_pose_matrices(roll, np.zeros((10, 3)))
    save_tum(tmp_path / f"p/{TEST_VIDEO}.txt", drifting)
    rotation_degrees = evaluate_pose_errors(output_directory, tmp_path / "p")["rotation_degrees"]
    assert rotation_degrees == pytest.approx(compute_rotation_degrees(poses, drifting))
    assert rotation_degrees > 3
