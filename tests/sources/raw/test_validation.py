"""A build validates each video's poses and lens against its raw depth."""

import re
import shutil
from dataclasses import asdict

import numpy as np
import pytest
from PIL import Image
from scipy.spatial.transform import Rotation

from c3vd_build.synthetic.colon import cast_rays, compute_camera_pose
from c3vd_build.synthetic.writer import VIDEO_NAMES
from support.commands import build_dataset, run_cli
from support.constants import REAL_DATA_DIRECTORY, TEST_VIDEO, TRAIN_VIDEO, VAL_VIDEO, requires_real_data
from support.files import (
    hash_files,
    read_frame_indices,
    read_manifest,
    read_raw_poses,
    read_rows,
    stat_files,
    write_raw_poses,
)
from support.pose_corruptions import POSE_CORRUPTIONS
from support.reference_geometry import SMALL_CAMERA, V1_CALIBRATION_TEXT, V2_CAMERA

EXPECTED_ERROR_VALUES = {
    "inverted": "inverted",
    "in meters": "pose.txt",
    "in centimeters": " 10",
    "in micrometers": " mm",
    "scaled by 1.2": "0.83",
    "offset by one frame": "frame 1",
    "transposed rotations": "transposed",
    "reversed order": "revers",
    "constant pose": "frame ",
    "one duplicated pose": "frame ",
    "OpenGL axes": "frame ",
}


def get_error_line(output):
    (error,) = [line for line in output.splitlines() if line.startswith("Error")]
    return error


@pytest.mark.parametrize("case", EXPECTED_ERROR_VALUES)
def test_corrupted_poses_are_rejected_unless_trusted(case, raw_directory, output_directory):
    write_raw_poses(raw_directory / TRAIN_VIDEO, POSE_CORRUPTIONS[case](read_raw_poses(raw_directory / TRAIN_VIDEO)))
    error = get_error_line(build_dataset(raw_directory, output_directory, exit_code=1))
    assert str(raw_directory / TRAIN_VIDEO / "pose.txt") in error and EXPECTED_ERROR_VALUES[case] in error
    assert set(re.findall(r"--[a-z-]+", error)) - {"--first-frame"} == {"--trust-poses"}
    assert set(read_manifest(output_directory)["videos"]) == {VAL_VIDEO, TEST_VIDEO} and "--trust-poses" in error
    assert TRAIN_VIDEO in build_dataset(raw_directory, output_directory, "--trust-poses")
    assert [name for name, video in read_manifest(output_directory)["videos"].items() if video["trusted_poses"]] == [
        TRAIN_VIDEO
    ]
    assert re.search(f"{TRAIN_VIDEO}.*--trust-poses", run_cli("verify", output_directory))


def test_trust_persists_while_files_are_unchanged(raw_directory, output_directory):
    write_raw_poses(raw_directory / TRAIN_VIDEO, np.linalg.inv(read_raw_poses(raw_directory / TRAIN_VIDEO)))
    build_dataset(raw_directory, output_directory, "--trust-poses", "--include", TRAIN_VIDEO)
    build_dataset(raw_directory, output_directory, "--stride", 2, "--overwrite", "--include", TRAIN_VIDEO)
    write_raw_poses(raw_directory / TRAIN_VIDEO, read_raw_poses(raw_directory / TRAIN_VIDEO)[::-1])
    build_dataset(raw_directory, output_directory, "--include", TRAIN_VIDEO, exit_code=1)


@requires_real_data
@pytest.mark.parametrize(("video", "stride"), [("trans_t1_a", 1), ("cecum_t1_a", 30)])
@pytest.mark.parametrize("case", ["another video's", "OpenGL axes", "90 frames early", "constant pose"])
def test_unrelated_real_poses_are_rejected(case, video, stride, tmp_path, output_directory):
    raw = shutil.copytree(REAL_DATA_DIRECTORY / "v1" / video, tmp_path / video, copy_function=shutil.copyfile)
    cecum, trans = (read_raw_poses(REAL_DATA_DIRECTORY / "v1" / name) for name in ("cecum_t1_a", "trans_t1_a"))
    poses_by_case = {"another video's": cecum if video == "trans_t1_a" else trans, "90 frames early": cecum[90:]}
    write_raw_poses(raw, poses_by_case[case] if case in poses_by_case else POSE_CORRUPTIONS[case](read_raw_poses(raw)))
    assert "--trust-poses" in get_error_line(build_dataset(raw, output_directory, "--stride", stride, exit_code=1))


@pytest.mark.parametrize(("tilt_rad", "size"), [(0, 64), (0, 256), (0.05, 64)])
def test_smooth_tube_at_constant_speed_builds_and_verifies(tmp_path, output_directory, raw_template, tilt_rad, size):
    (video := tmp_path / TRAIN_VIDEO).mkdir()
    shutil.copy(raw_template / "camera_intrinsics.txt", video)
    rays = np.array(SMALL_CAMERA.rays(*np.meshgrid(np.arange(SMALL_CAMERA.width), np.arange(SMALL_CAMERA.height))))
    poses = np.tile(np.eye(4), (24, 1, 1))
    for frame, pose in enumerate(poses):
        pose[:3, :3], pose[2, 3] = Rotation.from_rotvec([tilt_rad * np.sin(frame / 4), 0, 0]).as_matrix(), 0.7 * frame
        x, y, _ = np.einsum("ij,jhw->ihw", pose[:3, :3], rays)
        codes = (15 / np.hypot(x, y) * rays[2] * 655.35).round().clip(0, 65535).astype(np.uint16)
        Image.fromarray(codes).save(video / f"{frame}_depth.tiff")
        shutil.copy(raw_template / TRAIN_VIDEO / "rgb/0000.png", video / f"{frame}.png")
    write_raw_poses(video, poses)
    build_dataset(video, output_directory, "--size", size)
    assert ("1 passed" if tilt_rad else "0 passed") in run_cli("verify", output_directory)


@requires_real_data
@pytest.mark.parametrize(("video", "stride"), [("trans_t1_a", 1), ("cecum_t1_a", 30)])
@pytest.mark.parametrize("case", ["inverted", "in meters", "scaled by 1.2", "five frames early"])
def test_corrupted_real_poses_are_rejected(case, video, stride, tmp_path, output_directory):
    raw = shutil.copytree(REAL_DATA_DIRECTORY / "v1" / video, tmp_path / video, copy_function=shutil.copyfile)
    poses = read_raw_poses(raw)
    write_raw_poses(raw, poses[5:] if case == "five frames early" else POSE_CORRUPTIONS[case](poses))
    assert EXPECTED_ERROR_VALUES.get(case, "frame 5") in get_error_line(
        build_dataset(raw, output_directory, "--stride", stride, exit_code=1)
    )
    assert not hash_files(output_directory)


def test_invalid_poses_do_not_replace_valid_shards(raw_directory, built_dataset, dataset_template):
    write_raw_poses(raw_directory / TRAIN_VIDEO, np.linalg.inv(read_raw_poses(raw_directory / TRAIN_VIDEO)))
    build_dataset(raw_directory, built_dataset, exit_code=1)
    assert hash_files(built_dataset) == hash_files(dataset_template)


@pytest.mark.parametrize("first_line", [0, 1])
def test_depth_determines_ambiguous_first_frame(raw_directory, output_directory, dataset_template, first_line):
    for path in (raw_directory / TRAIN_VIDEO).glob("*/000[06-9]*"):
        path.unlink()
    write_raw_poses(raw_directory / TRAIN_VIDEO, read_raw_poses(raw_directory / TRAIN_VIDEO)[first_line:][:6])
    build_dataset(raw_directory, output_directory)
    assert read_rows(output_directory, TRAIN_VIDEO) == read_rows(dataset_template, TRAIN_VIDEO)[1:4]
    before = stat_files(output_directory, "data/**/*")
    build_dataset(raw_directory, output_directory)
    assert stat_files(output_directory, "data/**/*") == before


def test_explicit_first_frame_overrides_validation(raw_directory, output_directory):
    for path in (raw_directory / TRAIN_VIDEO).glob("*/0000*"):
        path.unlink()
    assert "--first-frame" in build_dataset(
        raw_directory, output_directory, "--include", TRAIN_VIDEO, "--first-frame", 1
    )
    assert read_manifest(output_directory)["videos"][TRAIN_VIDEO]["first_pose_frame"] == 1


@pytest.mark.parametrize(
    ("displaced_frames", "expected_frames"), [(slice(5, None), [1, 2, 3, 6, 7, 8]), (slice(5, 6), [1, 2, 3, 7, 8])]
)
def test_discontinuity_is_rejected_unless_skip_bad(raw_directory, output_directory, displaced_frames, expected_frames):
    poses = read_raw_poses(raw_directory / TRAIN_VIDEO)
    poses[displaced_frames, 0, 3] += 467
    write_raw_poses(raw_directory / TRAIN_VIDEO, poses)
    assert re.search(
        r"pose.txt.*46\d mm.*4.*5.*--skip-bad",
        build_dataset(raw_directory, output_directory, exit_code=1),
    )
    build_dataset(raw_directory, output_directory, "--skip-bad")
    assert read_frame_indices(output_directory) == expected_frames
    assert "0 failed" in run_cli("verify", output_directory)


def write_skewed_video(directory, seed, frames=30):
    """Render like the dataset's authors: cast rays through each raw matrix, with depth along its third column."""
    random = np.random.default_rng(seed)
    start, end = random.uniform(-1, 1, (2, 3, 3))
    rays = np.array(SMALL_CAMERA.rays(*np.meshgrid(np.arange(SMALL_CAMERA.width), np.arange(SMALL_CAMERA.height))))
    poses = np.array([compute_camera_pose(0, frame) for frame in range(frames)])
    directory.mkdir(parents=True)
    for frame, pose in enumerate(poses):
        pose[:3, :3] += 0.02 * (start + (end - start) * frame / frames)
        directions, upright = np.einsum("ij,jhw->ihw", pose[:3, :3], rays), np.eye(4)
        upright[:3, 3] = pose[:3, 3]
        hits = cast_rays(*directions, upright)
        depth_mm = np.einsum("i,ihw->hw", pose[:3, 2], directions * hits.depth_mm / directions[2])
        hits.rgb[:30, :30] = 0
        Image.fromarray(hits.rgb).save(directory / f"{frame:04d}.png", compress_level=1)
        Image.fromarray((depth_mm * 655.35).round().clip(0, 65535).astype(np.uint16)).save(
            directory / f"{frame}_depth.tiff"
        )
    write_raw_poses(directory, poses)
    (directory / "camera_intrinsics.txt").write_text("".join(f"{k} = {v}\n" for k, v in asdict(SMALL_CAMERA).items()))
    return np.abs(poses[:, :3, :3].swapaxes(-1, -2) @ poses[:, :3, :3] - np.eye(3)).max()


@pytest.mark.parametrize("seed", range(2))
def test_non_orthonormal_rotations_build_and_verify(tmp_path, output_directory, seed):
    max_error = write_skewed_video(tmp_path / TRAIN_VIDEO, seed)
    build_dataset(tmp_path / TRAIN_VIDEO, output_directory, "--size", 128)
    assert read_manifest(output_directory)["videos"][TRAIN_VIDEO]["rotation_error"] == pytest.approx(
        max_error, abs=1e-5
    )
    assert max_error > 0.02 and "0 failed" in run_cli("verify", output_directory)


def test_alternative_that_fits_only_quick_pairs_is_ignored(raw_directory, output_directory):
    poses = read_raw_poses(raw_directory / TRAIN_VIDEO)
    for frame, other in ((1, 4), (3, 6), (5, 8)):
        poses[other, :3, 3] += 0.1 * (poses[other, :3, 3] - poses[frame, :3, 3])
    write_raw_poses(raw_directory / TRAIN_VIDEO, poses)
    build_dataset(raw_directory, output_directory, "--include", TRAIN_VIDEO)
    assert "1 passed" in run_cli("verify", output_directory)


def test_noisy_poses_are_accepted(raw_directory, output_directory):
    poses = read_raw_poses(raw_directory / TRAIN_VIDEO)
    poses[:, :3, 3] += np.random.default_rng(0).normal(0, 0.1, (10, 3))
    write_raw_poses(raw_directory / TRAIN_VIDEO, poses)
    build_dataset(raw_directory, output_directory)
    assert len(read_frame_indices(output_directory)) == 8


@pytest.mark.parametrize(
    ("lens", "name", "license"),
    [
        ("v1", "trans_t1_1", "cc-by-nc-sa-4.0"),
        ("v1", "screening_t1_part2", "cc-by-nc-sa-4.0"),
        ("v1", "my_t1_clip", "cc-by-nc-sa-4.0"),
        ("v2", "my_t1_clip", "cc-by-4.0"),
    ],
)
def test_depth_determines_release_of_unknown_name(full_resolution_raw, tmp_path, output_directory, lens, name, license):
    shutil.copytree(full_resolution_raw / lens / VIDEO_NAMES[0], tmp_path / "raw" / name)
    build_dataset(tmp_path / "raw", output_directory)
    assert read_manifest(output_directory)["videos"][name]["camera"] == lens
    assert f"license: {license}\n" in (output_directory / "README.md").read_text()
    before = stat_files(output_directory, "data/**/*")
    build_dataset(tmp_path / "raw", output_directory)
    assert stat_files(output_directory, "data/**/*") == before


def test_unknown_release_gets_v1_license(full_resolution_raw, tmp_path, output_directory):
    shutil.copytree(full_resolution_raw / "v2" / VIDEO_NAMES[0] / "rgb", tmp_path / "raw/my_t1_clip/rgb")
    assert "my_t1_clip" in build_dataset(tmp_path / "raw", output_directory)
    assert "license: cc-by-nc-sa-4.0" in (output_directory / "README.md").read_text()


def test_v1_frames_with_v2_name_require_intrinsics(full_resolution_raw, tmp_path, output_directory):
    raw = shutil.copytree(full_resolution_raw / "v1" / VIDEO_NAMES[0], tmp_path / TRAIN_VIDEO)
    assert "--intrinsics" in get_error_line(build_dataset(raw, output_directory, exit_code=1))
    (tmp_path / "v2.txt").write_text("".join(f"{key} = {value}\n" for key, value in asdict(V2_CAMERA).items()))
    assert "--intrinsics" in build_dataset(raw, output_directory, "--intrinsics", tmp_path / "v2.txt")


def test_v1_calibration_is_ignored_in_parent_and_rejected_in_v2_video(full_resolution_raw, tmp_path, output_directory):
    video = shutil.copytree(full_resolution_raw / "v2" / VIDEO_NAMES[0], tmp_path / "raw" / TRAIN_VIDEO)
    build_dataset(video.parent, output_directory)
    before = hash_files(output_directory)
    (video.parent / "cfhq190l_omnidirectional_values.txt").write_text(V1_CALIBRATION_TEXT)
    build_dataset(video.parent, output_directory)
    assert hash_files(output_directory) == before
    shutil.move(video.parent / "cfhq190l_omnidirectional_values.txt", video)
    assert "v2 -> v1" in build_dataset(video.parent, output_directory, exit_code=1)
    assert hash_files(output_directory) == before
    assert "cfhq190l_omnidirectional_values.txt" in build_dataset(video.parent, tmp_path / "new", exit_code=1)
