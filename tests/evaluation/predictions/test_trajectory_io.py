"""Reading trajectories in the formats that published methods save."""

import re
import shutil

import numpy as np
import pytest

from c3vd_build.synthetic.colon import compute_camera_pose
from support.commands import build_dataset, run_cli
from support.constants import TEST_VIDEO
from support.files import write_raw_poses
from support.prediction_formats import OPENGL_FROM_OPENCV, compute_curr2next, convert_to_millimeters, write_colmap_model
from support.predictions import (
    FPS,
    add_drift,
    assert_metrics_close,
    read_true_trajectory,
    run_evaluate,
    run_failing_evaluate,
    save_tum,
)


def evaluate_pose_errors(dataset_directory, directory, *options):
    return run_evaluate(dataset_directory, directory, *options)["pose"]["over_videos"]


TRAJECTORY_WRITERS = {
    "30 fps": (lambda stem, poses: save_tum(stem.with_suffix(".txt"), poses, np.arange(10) / 30), []),
    "frame numbers": (
        lambda stem, poses: save_tum(stem / "KeyFrameTrajectory.txt", poses[::-1], np.arange(10)[::-1]),
        [],
    ),
    "KITTI": (lambda stem, poses: np.savetxt(f"{stem}.txt", poses[:, :3].reshape(-1, 12)), []),
    "16 numbers": (lambda stem, poses: np.savetxt(f"{stem}.csv", poses.reshape(-1, 16), delimiter=","), []),
    "C3VD": (
        lambda stem, poses: stem.mkdir() or write_raw_poses(stem, convert_to_millimeters(poses)),
        ["--pose-unit=mm"],
    ),
    "stack": (lambda stem, poses: np.save(stem, poses), []),
    "rows": (lambda stem, poses: np.save(stem, poses.reshape(-1, 16)), []),
    "world2cam": (
        lambda stem, poses: np.savez(stem, extrinsic=np.linalg.inv(poses)[None, :, :3]),
        ["--poses=world2cam"],
    ),
    "opengl": (lambda stem, poses: save_tum(stem.with_suffix(".txt"), poses @ OPENGL_FROM_OPENCV), ["--poses=opengl"]),
    "curr2next": (lambda stem, poses: np.savez(stem, data=compute_curr2next(poses)[:, None]), ["--poses=curr2next"]),
    "next2curr": (lambda stem, poses: np.save(stem, np.linalg.inv(compute_curr2next(poses))), ["--poses=next2curr"]),
    "COLMAP text": (lambda stem, poses: write_colmap_model(stem, poses, "write_text"), []),
    "COLMAP binary": (lambda stem, poses: write_colmap_model(stem, poses, "write_binary"), ["--poses=world2cam"]),
}


@pytest.mark.parametrize("format_name", TRAJECTORY_WRITERS)
def test_each_format_scores_like_tum(dataset_template, tmp_path, format_name):
    poses = add_drift(read_true_trajectory(dataset_template))
    write, options = TRAJECTORY_WRITERS[format_name]
    save_tum(tmp_path / f"tum/{TEST_VIDEO}.txt", poses)
    (tmp_path / "p").mkdir()
    write(tmp_path / "p" / TEST_VIDEO, poses)
    result = run_evaluate(dataset_template, tmp_path / "p", *options)
    assert_metrics_close(result["pose"]["over_videos"], evaluate_pose_errors(dataset_template, tmp_path / "tum"))
    assert not any("--pose" in warning for warning in result["warnings"])  # test_validation.py has the positive cases
    if format_name in ("world2cam", "opengl", "curr2next", "next2curr"):
        assert options[0].replace("=", " ") in run_failing_evaluate(dataset_template, tmp_path / "p")


@pytest.fixture(scope="module")
def sparse_video_directory(get_shared_directory, raw_template):
    """A video with 1,200 poses, of which frame 6's is NaN, with no depth and with color for only ten frames."""

    def create(directory):
        shutil.copytree(raw_template, directory / "raw", ignore=shutil.ignore_patterns("depth", "occlusions"))
        poses = np.array([compute_camera_pose(2, frame) for frame in range(1200)])
        poses[6] = np.nan
        write_raw_poses(directory / "raw" / TEST_VIDEO, poses)
        build_dataset(
            directory / "raw", directory / "out", "--include", TEST_VIDEO, "--layout=frames", "--first-frame=0"
        )
        poses[6] = compute_camera_pose(2, 6)
        poses[:, :3, 3] /= 1000
        np.save(directory / "poses.npy", poses)

    return get_shared_directory("sparse-video", create)


@pytest.mark.parametrize("fps", [FPS, 30, 1, None])
def test_long_trajectory_is_matched_to_frames_with_true_poses(sparse_video_directory, tmp_path, fps):
    poses, keyframes = np.load(sparse_video_directory / "poses.npy"), np.r_[:10, 10:1200:7]
    if fps:
        save_tum(tmp_path / f"{TEST_VIDEO}.txt", poses[keyframes], (keyframes / fps).round(3))
    else:
        np.save(tmp_path / TEST_VIDEO, poses)
    result = run_evaluate(sparse_video_directory / "out", tmp_path)
    assert_metrics_close(result["pose"]["over_videos"], {"ate_all_mm": 0, "ate_rigid_mm": 0, "rpe_mm": 0, "tracked": 1})
    assert any(re.search(r"\b1 frame\b", note) for note in result["notes"])


def test_whole_seconds_are_not_read_as_frame_indices(sparse_video_directory, tmp_path):
    poses = add_drift(np.load(sparse_video_directory / "poses.npy")[:300:30], noise_fraction=0.02)
    save_tum(tmp_path / f"{TEST_VIDEO}.txt", poses, np.arange(10))
    assert "--pose-fps 30." in run_failing_evaluate(sparse_video_directory / "out", tmp_path)


def test_matrix_count_must_match_scored_or_all_frames(dataset_template, tmp_path):
    poses = add_drift(read_true_trajectory(dataset_template))
    np.savetxt(tmp_path / f"{TEST_VIDEO}.txt", poses.reshape(-1, 16))
    expected = evaluate_pose_errors(dataset_template, tmp_path, "--step=2")
    np.savetxt(tmp_path / f"{TEST_VIDEO}.txt", poses[::2].reshape(-1, 16))
    assert evaluate_pose_errors(dataset_template, tmp_path, "--step=2") == expected
    assert re.search(r"\.txt .*\b5\b.*\b10\b.*--step", run_failing_evaluate(dataset_template, tmp_path))


@pytest.mark.parametrize("options", [["--format=tum", "--unit=cm"], ["--format=colmap", "--unit=m"]])
def test_exported_ground_truth_has_zero_error(frames_template, tmp_path, options):
    run_cli("export", frames_template, tmp_path, "--include", TEST_VIDEO, *options)
    result = run_evaluate(frames_template, tmp_path, "--unit=0.0015259")
    assert_metrics_close(result["pose"]["over_videos"], {"ate_rigid_mm": 0, "scale": 1})
    assert result["depth"]["none"]["over_frames"]["abs_rel"] < 1e-4
    assert evaluate_pose_errors(frames_template, tmp_path, "--pose-unit=0.5")["ate_rigid_mm"] > 1


@pytest.mark.parametrize(
    ("line", "expected_text"),
    [
        ("0.05 0 0 0 0 0 0 1", "0.05"),
        ("0 0 0 0 0 0 0 1", "frame 0"),
        ("100.1001 0 0 0 0 0 0 1", "frame 3000"),
        ("0.3003 nan 0 0 0 0 0 1", "'nan'"),
        ("#N/A 0 0 0 0 0 0 1", "'#N/A'"),
        ("0.3003 0 0 0", "4 values"),
        ("0.3003 0 0 0 0 0 0 0", "line 9"),
    ],
)
def test_invalid_line_error_names_file_and_value(dataset_template, tmp_path, line, expected_text):
    prediction_path = tmp_path / f"{TEST_VIDEO}.txt"
    save_tum(prediction_path, read_true_trajectory(dataset_template)[:8])
    prediction_path.write_text(f"{prediction_path.read_text()}{line}\n")
    error = run_cli("evaluate", dataset_template, prediction_path.parent, exit_code=1)
    assert str(prediction_path) in error and expected_text in error


def test_invalid_matrix_and_colmap_model_are_named_in_error(dataset_template, tmp_path):
    poses = read_true_trajectory(dataset_template)
    write_colmap_model(tmp_path / TEST_VIDEO, poses, "write_binary")
    model = tmp_path / TEST_VIDEO / "sparse/0/images.bin"
    model.write_bytes(model.read_bytes()[:-5])
    assert str(model) in run_failing_evaluate(dataset_template, tmp_path)
    poses[4, :3, :3] *= 2
    np.save(tmp_path / TEST_VIDEO, poses)
    output = run_failing_evaluate(dataset_template, tmp_path)
    assert f"{TEST_VIDEO}.npy" in output and str(model) in output
    model.unlink()
    assert f"{TEST_VIDEO}.npy, matrix 4:" in run_failing_evaluate(dataset_template, tmp_path)


def test_file_named_as_ground_truth_is_reported(dataset_template, tmp_path):
    save_tum(tmp_path / TEST_VIDEO / "gt_poses.txt", read_true_trajectory(dataset_template))
    assert "gt_poses.txt" in run_cli("evaluate", dataset_template, tmp_path)
    save_tum(tmp_path / TEST_VIDEO / "est_poses.txt", add_drift(read_true_trajectory(dataset_template)))
    result = run_evaluate(dataset_template, tmp_path)
    assert result["pose"]["over_videos"]["ate_mm"] > 0.01 and "gt_poses.txt" in result["notes"][-1]
