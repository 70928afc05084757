"""Assigning the timestamps of a TUM file to frames, and detecting a wrong frame rate or offset."""

import re
import shutil

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from c3vd_build import evaluate
from c3vd_build.errors import BadInput
from support.commands import build_dataset
from support.constants import TEST_VIDEO
from support.files import write_raw_poses
from support.predictions import (
    add_drift,
    build_pose_matrices,
    read_true_trajectory,
    run_evaluate,
    run_failing_evaluate,
    save_tum,
)

FILE_NAME = f"{TEST_VIDEO}.txt"


def list_suggested_rates(message):
    return re.findall(r"--pose-fps (\d+(?:\.\d+)?)", message)


def list_rate_warnings(result):
    return [warning for warning in result["warnings"] if re.search("pose.fps", warning)]


def save_prediction(dataset_directory, directory, frames, timestamps):
    poses = add_drift(read_true_trajectory(dataset_directory)[frames], noise_fraction=0.02)
    save_tum(directory / FILE_NAME, poses, timestamps)


def build_constant_velocity_dataset(raw_directory, output_directory, radians_per_frame):
    """Build a video without depth that moves along its optical axis and rolls. Return its 40 poses in millimeters."""
    for name in ("depth", "occlusions"):
        shutil.rmtree(raw_directory / TEST_VIDEO / name, ignore_errors=True)
    rotations = Rotation.from_rotvec(np.outer(range(40), [0, 0, radians_per_frame]))
    poses = build_pose_matrices(rotations, np.outer(range(40), [0, 0, 1]))
    write_raw_poses(raw_directory / TEST_VIDEO, poses)
    build_dataset(raw_directory, output_directory, "--include", TEST_VIDEO, "--layout=frames")
    return poses


@pytest.mark.parametrize(
    ("frames", "timestamps", "options", "expected_fps"),
    [
        pytest.param(np.arange(13), np.arange(13) / 10, [], "10", id="10 Hz"),
        pytest.param(np.arange(1, 20), np.arange(1, 20) / 15, [], "15", id="15 Hz from frame 1"),
        pytest.param(np.r_[:5, 7:13:2], np.r_[:5, 7:13:2] / 10, [], "10", id="10 Hz keyframes"),
        pytest.param(np.arange(0, 40, 3), np.arange(14) / 30, ["--step=3"], "90", id="step at 30 Hz"),
        pytest.param(np.arange(0, 40, 2), np.arange(20), [], "2", id="line numbers of every second frame"),
        pytest.param(np.arange(40), np.arange(40) / 10, [], "10", id="10 Hz beyond the video"),
        pytest.param(np.arange(40), (np.arange(40) / 24).round(3), [], "24", id="24 Hz"),
        pytest.param(np.arange(40), np.arange(40) / 60, [], "60", id="60 Hz"),
        pytest.param(np.arange(0, 40, 2), np.arange(20) / 10, ["--step=2"], "20", id="step at 10 Hz"),
    ],
)
def test_wrong_rate_is_rejected_and_suggested_rate_scores_true_frames(
    long_video_dataset, tmp_path, frames, timestamps, options, expected_fps
):
    save_prediction(long_video_dataset, tmp_path, frames, frames)
    expected = run_evaluate(long_video_dataset, tmp_path, *options)
    save_prediction(long_video_dataset, tmp_path, frames, timestamps)
    output = run_failing_evaluate(long_video_dataset, tmp_path, *options)
    assert FILE_NAME in output and list_suggested_rates(output)[0] == expected_fps
    result = run_evaluate(long_video_dataset, tmp_path, *options, "--pose-fps", expected_fps)
    assert result["pose"] == expected["pose"] and not list_rate_warnings(result)


def test_explicit_rate_is_obeyed_with_warning(long_video_dataset, tmp_path):
    save_prediction(long_video_dataset, tmp_path, np.arange(13), np.arange(13) * 3)
    with pytest.raises(BadInput):
        evaluate(long_video_dataset, tmp_path, pose_fps=2)  # beyond the video
    save_prediction(long_video_dataset, tmp_path, np.arange(13), np.arange(13) / 10)
    assert list_suggested_rates(run_failing_evaluate(long_video_dataset, tmp_path)) == ["10", "30"]
    result = run_evaluate(long_video_dataset, tmp_path, "--pose-fps=30", "--step=3")
    assert result["pose"]["over_videos"]["tracked"] == pytest.approx(13 / 14)
    assert list_suggested_rates(*list_rate_warnings(result)) == ["10"]


def test_offset_is_rejected(long_video_dataset, tmp_path):
    save_prediction(long_video_dataset, tmp_path, np.arange(25), np.arange(10, 35))
    assert list_suggested_rates(run_failing_evaluate(long_video_dataset, tmp_path)) == ["1", "1"]
    save_prediction(long_video_dataset, tmp_path, np.arange(10, 35), np.arange(10, 35))
    assert not list_rate_warnings(run_evaluate(long_video_dataset, tmp_path))


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_every_third_frame_is_scored_at_60_noise_levels(long_video_dataset, tmp_path):
    true_poses = read_true_trajectory(long_video_dataset)[::3]
    for seed in range(60):
        noise_fraction = 10 ** (seed / 20 - 2)
        save_tum(tmp_path / FILE_NAME, add_drift(true_poses, seed, noise_fraction), np.arange(14) / 10)
        result = evaluate(long_video_dataset, tmp_path, poses="cam2world")
        assert result["pose"]["over_videos"]["tracked"] == 14 / 40
        assert noise_fraction > 0.05 or not list_rate_warnings(result)


@pytest.mark.parametrize("radians_per_frame", [0, 0.004])
def test_constant_velocity_is_decided_by_rotation(raw_directory, output_directory, tmp_path, radians_per_frame):
    poses = build_constant_velocity_dataset(raw_directory, output_directory, radians_per_frame)
    poses[:, :3, 3] = poses[:, :3, 3] / 1000 + np.random.default_rng(0).normal(0, 2e-5, (40, 3))
    save_tum(tmp_path / "p" / FILE_NAME, poses[:13], np.arange(13) / 10)
    if radians_per_frame:
        message = run_failing_evaluate(output_directory, tmp_path / "p")
    else:
        (message,) = list_rate_warnings(run_evaluate(output_directory, tmp_path / "p"))
        assert not list_rate_warnings(run_evaluate(output_directory, tmp_path / "p", "--pose-fps=30"))
    assert list_suggested_rates(message) == ["10", "30"]


def test_underestimated_rotation_is_not_taken_for_another_rate(raw_directory, output_directory, tmp_path):
    poses = build_constant_velocity_dataset(raw_directory, output_directory, 0.004)
    predicted = build_pose_matrices(Rotation.from_matrix(poses[::3, :3, :3]) ** (2 / 3), poses[::3, :3, 3] / 1000)
    save_tum(tmp_path / "p" / FILE_NAME, predicted, np.arange(14) / 10)
    assert run_evaluate(output_directory, tmp_path / "p")["pose"]["over_videos"]["rotation_degrees"] > 0.1


def test_rate_without_tum_file_adds_warning(dataset_template, tmp_path):
    np.save(tmp_path / TEST_VIDEO, add_drift(read_true_trajectory(dataset_template)))
    assert list_rate_warnings(run_evaluate(dataset_template, tmp_path, "--pose-fps=10"))


@pytest.mark.parametrize(
    ("frames", "timestamps", "expected_rates", "expected_fix"),
    [
        pytest.param(np.arange(0, 10, 2), np.arange(5), ["2", "1"], "frame index / 2,", id="every second frame"),
        pytest.param(np.arange(0, 10, 2), np.arange(5) / 30, ["60", "30"], "frame index / 60,", id="30 Hz"),
        pytest.param(np.arange(9), np.arange(1, 10), ["1", "1"], "add a constant", id="numbered from 1"),
    ],
)
def test_wrong_frames_with_noisy_translations_add_warning(
    long_video_dataset, tmp_path, frames, timestamps, expected_rates, expected_fix
):
    poses = read_true_trajectory(long_video_dataset)[frames]
    mean_step_m = np.linalg.norm(np.diff(poses[:, :3, 3], axis=0), axis=1).mean()
    poses[:, :3, 3] += np.random.default_rng(0).normal(0, 0.15 * mean_step_m, (len(frames), 3))
    save_tum(tmp_path / FILE_NAME, poses, frames)
    assert not list_rate_warnings(run_evaluate(long_video_dataset, tmp_path))
    save_tum(tmp_path / FILE_NAME, poses, timestamps)
    (warning,) = list_rate_warnings(run_evaluate(long_video_dataset, tmp_path))
    assert list_suggested_rates(warning) == expected_rates and expected_fix in warning
    assert not list_rate_warnings(run_evaluate(long_video_dataset, tmp_path, "--pose-fps", expected_rates[-1]))


def test_pose_for_every_scored_frame_adds_no_rotation_warning(raw_directory, output_directory, tmp_path):
    poses = build_constant_velocity_dataset(raw_directory, output_directory, 0.004)
    predicted = build_pose_matrices(Rotation.from_matrix(poses[::3, :3, :3]) ** (2 / 3), poses[::3, :3, 3] / 1000)
    save_tum(tmp_path / "p" / FILE_NAME, predicted, np.arange(14) / 10)
    assert not list_rate_warnings(run_evaluate(output_directory, tmp_path / "p", "--step=3"))
