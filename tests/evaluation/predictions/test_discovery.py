"""Assigning prediction files to videos and frames."""

import re
import shutil

import cv2
import numpy as np
import pytest
import trimesh

from c3vd_build import evaluate
from c3vd_build.errors import (
    BadInput,
    NotFoundError,
)
from c3vd_build.evaluation import surface
from c3vd_build.synthetic import colon
from support.commands import run_cli
from support.constants import PROJECT_ROOT, TEST_VIDEO, TRAIN_VIDEO
from support.prediction_formats import create_frame_writer, load_depth_stack, write_colmap_model
from support.predictions import (
    add_drift,
    assert_metrics_close,
    read_true_trajectory,
    run_evaluate,
    run_failing_evaluate,
    save_depths,
    save_tum,
)


@pytest.fixture
def stack(prediction_directory):
    return load_depth_stack(prediction_directory)


def test_each_suggested_pattern_selects_one_depth_set(dataset_template, prediction_directory, stack):
    directory = prediction_directory / TEST_VIDEO
    expected = run_evaluate(dataset_template, prediction_directory)["depth"]["none"]["over_frames"]["scale"]
    save_depths(directory, dict(enumerate(2 * stack)), "model2_{:04d}_disp.npy")
    save_depths(directory / "coarse", dict(enumerate(3 * stack)), TEST_VIDEO + "_{}.npy")
    np.save(directory / "all.npy", 4 * stack)
    create_frame_writer("{}.png", lambda path, image: cv2.imwrite(str(path), np.zeros((8, 8, 3), np.uint8)))(
        directory, stack
    )
    patterns = re.findall(r'"(.*?)"', run_failing_evaluate(dataset_template, prediction_directory))
    results = [run_evaluate(dataset_template, prediction_directory, "--pattern", pattern) for pattern in patterns]
    scales = [result["depth"]["none"]["over_frames"]["scale"] for result in results]
    assert sorted(expected / scale for scale in scales) == pytest.approx([1, 2, 3, 4])
    assert all(re.search(r"\b(28|37) more", result["notes"][-1]) for result in results)  # unused files
    assert run_evaluate(dataset_template, prediction_directory, "--pattern", f"{TEST_VIDEO}_*")["depth"] in [
        result["depth"] for result in results
    ]
    assert "--pattern" in run_failing_evaluate(dataset_template, prediction_directory, "--pattern", "*.exr")


def test_step_scores_only_its_multiples(dataset_template, prediction_directory, stack, tmp_path):
    strided_result = run_evaluate(dataset_template, prediction_directory, "--step", 3)
    assert "4 frames) | step:3 |" in strided_result["signatures"]["depth"]["none"]
    assert any("6 depth predictions" in note for note in strided_result["notes"])
    assert strided_result["depth"] != run_evaluate(dataset_template, prediction_directory)["depth"]
    save_depths(tmp_path / "files" / TEST_VIDEO, {frame: stack[frame] for frame in (0, 3, 6, 9)})
    save_depths(tmp_path / "few", {0: stack[::3]}, f"{TEST_VIDEO}.npy")
    save_depths(tmp_path / "all", {0: stack}, f"{TEST_VIDEO}.npy")
    assert "--step 3" in run_failing_evaluate(dataset_template, tmp_path / "files")
    assert re.search(r"\.npy .*\b4\b.*\b10\b.*--step", run_failing_evaluate(dataset_template, tmp_path / "few"))
    for directory in ("files", "few", "all"):
        assert run_evaluate(dataset_template, tmp_path / directory, "--step", 3)["depth"] == strided_result["depth"]


def test_depth_and_poses_are_found_in_any_layout(dataset_template, prediction_directory, stack, tmp_path):
    poses = add_drift(read_true_trajectory(dataset_template))
    save_tum(prediction_directory / f"{TEST_VIDEO}.txt", poses)
    expected = run_evaluate(dataset_template, prediction_directory)
    shutil.move(prediction_directory / TEST_VIDEO, tmp_path / "depth")
    shutil.move(tmp_path / "depth", prediction_directory / TEST_VIDEO / "depth")
    assert run_evaluate(dataset_template, prediction_directory) == expected
    (prediction_directory / f"{TEST_VIDEO}.txt").unlink()
    np.savez(prediction_directory / f"{TEST_VIDEO}.npz", data=poses)
    np.savez(tmp_path / f"{TEST_VIDEO}.npz", depth=stack, extrinsic=np.linalg.inv(poses)[:, :3])
    for actual in (
        run_evaluate(dataset_template, prediction_directory),
        run_evaluate(dataset_template, tmp_path, "--poses", "world2cam"),
    ):
        assert actual["depth"] == expected["depth"]
        assert_metrics_close(actual["pose"]["over_videos"], expected["pose"]["over_videos"])


def test_unused_files_are_reported(dataset_template, prediction_directory):
    (prediction_directory / TRAIN_VIDEO).mkdir()
    (prediction_directory / f"{TEST_VIDEO}_poses.npz").touch()
    np.save(prediction_directory / TEST_VIDEO / "mean.npy", np.ones((64, 64)))
    output = run_cli("evaluate", dataset_template, prediction_directory)
    assert all(name in output for name in (TRAIN_VIDEO, f"{TEST_VIDEO}_poses.npz", "mean.npy"))


def test_unused_pose_array_in_depth_npz_is_reported(dataset_template, stack, tmp_path):
    np.savez(tmp_path / TEST_VIDEO, depth=stack, poses=np.zeros((10, 7)))
    assert f"{TEST_VIDEO}.npz[poses]" in run_evaluate(dataset_template, tmp_path)["notes"][-1]
    (tmp_path / f"{TEST_VIDEO}.npz").unlink()
    create_frame_writer("{}.npz", lambda path, image: np.savez(path, depth=image, pose=np.eye(4)))(
        tmp_path / TEST_VIDEO, stack
    )
    assert "0.npz[pose]" in run_evaluate(dataset_template, tmp_path)["notes"][-1]


def test_file_names_ending_in_constant_number_are_rejected(dataset_template, stack, tmp_path):
    save_depths(tmp_path / TEST_VIDEO, dict(enumerate(stack)), "{}_depth_v2.npy")
    with pytest.raises(BadInput, match=r"0_depth_v2.npy.*1_depth_v2.npy.*frame 2\b") as caught:
        evaluate(dataset_template, tmp_path)
    assert "rename" in caught.value.hint


def test_8_bit_images_and_matrices_are_not_read_as_depth(dataset_template, stack, tmp_path):
    save_depths(tmp_path / TEST_VIDEO / "poses", dict(enumerate(read_true_trajectory(dataset_template))))
    create_frame_writer("{}.png", lambda path, image: cv2.imwrite(str(path), np.uint8(image * 2000)))(
        tmp_path / TEST_VIDEO, stack
    )
    with pytest.raises(NotFoundError, match=r"16-bit.*0\.png"):
        evaluate(dataset_template, tmp_path)


def test_hint_names_keyword_for_python_caller(dataset_template, stack, tmp_path):
    save_depths(tmp_path / TEST_VIDEO, {frame: stack[frame] for frame in (0, 3, 6, 9)})
    with pytest.raises(BadInput) as caught:
        evaluate(dataset_template, tmp_path)
    assert "step=3" in caught.value.hint


def test_colmap_models_with_equal_poses_are_one_trajectory(dataset_template, tmp_path):
    poses = add_drift(read_true_trajectory(dataset_template))
    directory = tmp_path / TEST_VIDEO
    write_colmap_model(directory, poses, "write_binary")
    expected = run_evaluate(dataset_template, tmp_path)["pose"]["over_videos"]
    write_colmap_model(directory / "dense", poses, "write_text")
    assert_metrics_close(run_evaluate(dataset_template, tmp_path)["pose"]["over_videos"], expected)

    shifted_poses = poses.copy()
    shifted_poses[4, 0, 3] += 1e-6
    for other_poses in (shifted_poses, poses[:-1]):
        shutil.rmtree(directory / "dense")
        write_colmap_model(directory / "dense", other_poses, "write_binary")
        output = run_failing_evaluate(dataset_template, tmp_path)
        assert f"{directory}/sparse/0" in output and f"{directory}/dense" in output


def test_ground_truth_names_give_warning(dataset_template, stack, tmp_path):
    save_depths(tmp_path / TEST_VIDEO / "gt", dict(enumerate(stack)), "{}.npy")
    save_tum(tmp_path / TEST_VIDEO / "groundtruth.txt", add_drift(read_true_trajectory(dataset_template)))
    warnings = " ".join(run_evaluate(dataset_template, tmp_path)["warnings"])
    assert "gt/0.npy" in warnings and "groundtruth.txt" in warnings


@pytest.fixture
def nested_surface_path(dataset_template, prediction_directory, monkeypatch):
    """A noisy point cloud under <sequence>/, with its trajectory."""
    monkeypatch.setattr(surface, "_SAMPLE_COUNT", 500)
    save_tum(prediction_directory / f"{TEST_VIDEO}.txt", read_true_trajectory(dataset_template))
    points_mm, _ = colon.build_surface_mesh(5)
    path = prediction_directory / TEST_VIDEO / "dense/fused.ply"
    path.parent.mkdir()
    trimesh.PointCloud(np.random.default_rng(0).normal(points_mm, 0.3) / 1000).export(path)
    return path


def test_nested_surface_is_scored_unless_ambiguous(dataset_template, prediction_directory, nested_surface_path):
    for name in ("gt_mesh", *(f"frame_{frame}" for frame in range(10))):
        nested_surface_path.with_stem(name).touch()
    nested_result = run_evaluate(dataset_template, prediction_directory)
    assert 0.1 < nested_result["surface"]["over_videos"]["accuracy_mm"] < 0.5

    other_path = nested_surface_path.with_stem("meshed-poisson")
    other_path.touch()
    output = run_failing_evaluate(dataset_template, prediction_directory)
    assert all(str(name) in output for name in (nested_surface_path, other_path, f"{TEST_VIDEO}.ply"))
    (prediction_directory / f"{TEST_VIDEO}.ply").symlink_to(nested_surface_path)
    assert run_evaluate(dataset_template, prediction_directory)["surface"] == nested_result["surface"]


def test_nested_surface_without_trajectory_gives_warning(dataset_template, prediction_directory, nested_surface_path):
    (prediction_directory / f"{TEST_VIDEO}.txt").unlink()
    result = run_evaluate(dataset_template, prediction_directory)
    assert result["depth"] and not result.get("surface")
    assert any(nested_surface_path.name in warning for warning in result["warnings"])


def test_exported_point_cloud_is_not_scored(dataset_template, tmp_path):
    run_cli("export", dataset_template, tmp_path / "scenes", "--format", "colmap", "--split", "test")
    (tmp_path / "scenes" / TEST_VIDEO / "mesh.ply").unlink()
    shutil.rmtree(tmp_path / "scenes" / TEST_VIDEO / "depths")
    result = run_evaluate(dataset_template, tmp_path / "scenes", "--pose-unit", "mm")
    assert not result.get("surface")
    assert any("points.ply" in warning for warning in result["warnings"])


@pytest.mark.parametrize(
    ("name", "ascii_name"),
    [("pcl-points-binary", "pcl-points-ascii"), ("vtk-polygons-binary", "plyfile-polygons-ascii")],
)
def test_binary_ply_scores_like_ascii_ply(
    dataset_template, prediction_directory, nested_surface_path, name, ascii_name
):
    def score_file(stem):
        shutil.copyfile(PROJECT_ROOT / f"tests/data/ply/{stem}.ply", nested_surface_path)
        return run_evaluate(dataset_template, prediction_directory)["surface"]["over_videos"]

    assert score_file(name) == pytest.approx(score_file(ascii_name))
