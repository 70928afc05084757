"""Selection of the frames that form each scene."""

import shutil

import numpy as np
import pytest

from c3vd_build import export
from c3vd_build.errors import IncompatibleDatasetError
from support.commands import build_dataset, run_cli
from support.constants import TEST_VIDEO, TRAIN_VIDEO, VAL_VIDEO
from support.files import read_raw_poses, write_raw_poses
from support.optional_imports import import_test_library


def list_frames_by_scene(scenes_directory):
    return {scene.name: sorted(int(path.stem) for path in scene.glob("rgb/*")) for scene in scenes_directory.iterdir()}


@pytest.mark.parametrize("layout", ["triplets", "frames"])
@pytest.mark.parametrize(("shifted_frames", "second_start"), [(slice(5, None), 5), (slice(5, 6), 6)])
def test_discontinuity_splits_video_into_scenes(
    raw_directory, output_directory, tmp_path, shifted_frames, second_start, layout
):
    pycolmap = import_test_library("pycolmap")
    poses = read_raw_poses(raw_directory / TRAIN_VIDEO)
    poses[shifted_frames, 0, 3] += 467
    write_raw_poses(raw_directory / TRAIN_VIDEO, poses)
    build_dataset(raw_directory, output_directory, "--skip-bad", "--include", TRAIN_VIDEO, "--layout", layout)
    output = run_cli("export", output_directory, tmp_path / "scenes", "--format", "tum", "--unit", "mm")
    expected_frames = {
        TRAIN_VIDEO: [0, 1, 2, 3, 4],
        f"{TRAIN_VIDEO}_from_{second_start}": list(range(second_start, 10)),
    }
    assert list_frames_by_scene(tmp_path / "scenes") == expected_frames
    assert f"{TRAIN_VIDEO} (frames 0-4), {TRAIN_VIDEO}_from_{second_start} (frames {second_start}-9)" in output
    assert "mesh.ply" in output and not list(tmp_path.glob("scenes/*/mesh.ply"))
    for name, frames in expected_frames.items():
        positions = np.loadtxt(tmp_path / "scenes" / name / "groundtruth.txt")[:, 1:4]
        np.testing.assert_allclose(positions, poses[frames, :3, 3], atol=1e-5)
        model = pycolmap.Reconstruction()
        model.import_PLY(str(tmp_path / "scenes" / name / "points.ply"))
        assert max(abs(point.xyz[0] - positions[0, 0]) for point in model.points3D.values()) < 150


def test_frame_ranges_of_one_video_form_one_scene(dataset_template, tmp_path):
    include_options = ["--include", f"{TRAIN_VIDEO}:0-2", "--include", f"{TRAIN_VIDEO}:7-8"]
    run_cli("export", dataset_template, tmp_path, "--format", "tum", *include_options)
    assert list_frames_by_scene(tmp_path) == {TRAIN_VIDEO: [0, 1, 2, 7, 8]}


def test_frames_without_pose_are_skipped_and_counted(raw_directory, output_directory, tmp_path):
    shutil.rmtree(raw_directory / TRAIN_VIDEO / "depth")
    poses = read_raw_poses(raw_directory / TRAIN_VIDEO)
    poses[[3, 6]] = np.nan
    write_raw_poses(raw_directory / TRAIN_VIDEO, poses)
    build_dataset(raw_directory, output_directory, "--include", TRAIN_VIDEO)
    output = run_cli("export", output_directory, tmp_path / "scenes", "--format", "tum", "--unit", "mm")
    assert any("2 frames" in line and TRAIN_VIDEO in line for line in output.splitlines())
    frames_with_pose = [0, 1, 2, 4, 5, 7, 8, 9]
    assert list_frames_by_scene(tmp_path / "scenes") == {TRAIN_VIDEO: frames_with_pose}
    positions = np.loadtxt(tmp_path / "scenes" / TRAIN_VIDEO / "groundtruth.txt")[:, 1:4]
    np.testing.assert_allclose(positions, poses[frames_with_pose, :3, 3], atol=1e-5)
    with pytest.raises(IncompatibleDatasetError, match=TRAIN_VIDEO):
        export(output_directory, tmp_path / "other", "endogslam")


def test_videos_with_same_outcome_share_one_note(raw_directory, output_directory, tmp_path):
    for video in (TRAIN_VIDEO, VAL_VIDEO):
        shutil.rmtree(raw_directory / video / "depth")
    build_dataset(raw_directory, output_directory)
    result = export(output_directory, tmp_path / "scenes", "endogslam")
    assert [path.name for path in result.written] == [TEST_VIDEO]
    (note,) = result.notes
    assert TRAIN_VIDEO in note and VAL_VIDEO in note
