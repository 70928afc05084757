"""Screening videos, which have no depth: tracking errors and packaging variants."""

import shutil
import zipfile

import numpy as np
import pytest

from support.commands import build_dataset, run_cli
from support.constants import TRAIN_VIDEO
from support.files import (
    hash_files,
    read_frame_indices,
    read_manifest,
    read_raw_poses,
    read_rows,
    stat_files,
    write_raw_poses,
    zip_directory,
)

VIDEO_NAME = "c1_full_t1_v1"


@pytest.fixture
def video(raw_template, tmp_path):
    shutil.copytree(raw_template / TRAIN_VIDEO / "rgb", tmp_path / VIDEO_NAME / "rgb")
    for path in (raw_template / TRAIN_VIDEO / "pose.txt", raw_template / "camera_intrinsics.txt"):
        shutil.copy(path, tmp_path / VIDEO_NAME)
    return tmp_path / VIDEO_NAME


def displace_poses(video, lines, offset_mm=300):
    poses = read_raw_poses(video)
    poses[lines, 0, 3] += offset_mm
    write_raw_poses(video, poses)


def replace_line(video, index, text):
    lines = (video / "pose.txt").read_text().splitlines()
    lines[index : index + 1] = text
    (video / "pose.txt").write_text("\n".join(lines) + "\n")


TRACKING_ERRORS = {
    "outlier": (lambda video: displace_poses(video, [5]), [5]),
    "long outlier": (lambda video: displace_poses(video, [5, 6], 30), [5, 6]),
    "two outliers": (lambda video: displace_poses(video, [5, 7]), [5, 7]),
    "outlier at the start": (lambda video: displace_poses(video, [0]), [0]),
    "outlier beside the start": (lambda video: displace_poses(video, [1]), [1]),
    "outlier at the end": (lambda video: displace_poses(video, [9]), [9]),
    "NaN": (lambda video: replace_line(video, 5, [",".join(["nan"] * 16)]), [5]),
    "Windows' NaN": (lambda video: replace_line(video, 0, ["-nan(ind)," * 15 + "1"]), [0]),
    "zeros": (lambda video: replace_line(video, 5, [",".join("0" * 16)]), [5]),
    "empty cells": (lambda video: replace_line(video, 5, ["," * 15]), [5]),
    "lost for long": (
        lambda video: write_raw_poses(video, read_raw_poses(video) * (np.arange(10) > 5)[:, None, None]),
        list(range(6)),
    ),
    "no last line": (lambda video: replace_line(video, 9, []), [9]),
    "half a last line": (lambda video: replace_line(video, 9, ["0.99,0.0"]), [9]),
}


@pytest.mark.parametrize("case", TRACKING_ERRORS)
def test_tracking_error_drops_only_affected_poses(case, video, output_directory, dataset_template):
    corrupt, lost = TRACKING_ERRORS[case]
    corrupt(video)
    build_dataset(video, output_directory)
    assert read_manifest(output_directory)["videos"][VIDEO_NAME]["unreadable"]["pose"]["count"] == len(lost)
    for row, expected_row in zip(read_rows(output_directory), read_rows(dataset_template, TRAIN_VIDEO), strict=True):
        has_pose = all(abs(row["frame_idx"] - frame) > 1 for frame in lost)
        assert (row["has_pose"], row["rgb_curr"]) == (has_pose, expected_row["rgb_curr"])
        assert row["pose_curr2next"] == (expected_row["pose_curr2next"] if has_pose else None)
    true_trajectory = np.loadtxt(dataset_template / f"trajectories/{TRAIN_VIDEO}.txt")
    np.testing.assert_equal(
        np.loadtxt(output_directory / f"trajectories/{VIDEO_NAME}.txt"), np.delete(true_trajectory, lost, axis=0)
    )
    run_cli("verify", output_directory)
    before = stat_files(output_directory, "data/**/*")
    build_dataset(video, output_directory)
    assert stat_files(output_directory, "data/**/*") == before


def test_frames_layout_keeps_frames_without_poses(video, output_directory):
    displace_poses(video, [4, 5])
    build_dataset(video, output_directory, "--layout", "frames")
    assert [row["frame_idx"] for row in read_rows(output_directory) if row["pose_cam2world"] is None] == [4, 5]
    assert (
        len(read_rows(output_directory)) == 10
        and read_manifest(output_directory)["splits"]["train"]["baseline_mm"]["max"] < 2
    )
    run_cli("verify", output_directory)
    run_cli("preview", output_directory)
    assert "nan," not in (output_directory / "preview.html").read_text()


def test_discontinuity_is_recorded_and_no_row_spans_it(video, output_directory):
    displace_poses(video, slice(5, None))
    build_dataset(video, output_directory)
    assert read_manifest(output_directory)["videos"][VIDEO_NAME]["jumps"] == [5]
    assert read_frame_indices(output_directory, VIDEO_NAME) == [1, 2, 3, 6, 7, 8]


@pytest.mark.parametrize(
    ("corrupt", "expected_value"),
    [
        (lambda video: replace_line(video, 0, ["r11,r21,r31", (video / "pose.txt").read_text().split()[0]]), "'r11'"),
        (lambda video: replace_line(video, 0, ["# NaN is lost", (video / "pose.txt").read_text().split()[0]]), "'#'"),
        (lambda video: write_raw_poses(video, read_raw_poses(video)[:6]), "6 poses"),
        (lambda video: write_raw_poses(video, read_raw_poses(video) * np.nan), "NaN"),
        (lambda video: write_raw_poses(video, read_raw_poses(video) * 2), "pose.txt, line 1"),
        (lambda video: displace_poses(video, slice(None), np.arange(10) * 900), "--trust-poses"),
    ],
)
def test_invalid_pose_file_is_rejected(video, output_directory, corrupt, expected_value):
    corrupt(video)
    assert expected_value in build_dataset(video, output_directory, exit_code=1)


def test_video_builds_after_invalid_pose_file_is_removed(video, output_directory):
    write_raw_poses(video, read_raw_poses(video)[:6])
    assert "pose.txt" in build_dataset(video, output_directory, exit_code=1)
    (video / "pose.txt").unlink()
    build_dataset(video, output_directory)
    assert read_manifest(output_directory)["videos"][VIDEO_NAME]["missing"]["pose"]["count"] == 10


@pytest.mark.parametrize("poses_in", ["seq1", "."])
@pytest.mark.parametrize("unpacked", [False, True])
def test_numbered_images_belong_to_enclosing_video(video, tmp_path, output_directory, unpacked, poses_in):
    build_dataset(video, tmp_path / "usual")
    (raw := tmp_path / "raw").mkdir()
    shutil.move(video / "camera_intrinsics.txt", raw)
    (video / "rgb").rename(video / "seq1")
    (video / "pose.txt").rename(video / poses_in / "pose.txt")
    shutil.copytree(video / "seq1", raw / "holiday_t1_photos")
    shutil.move(video, raw) if unpacked else zip_directory(video, raw / f"{VIDEO_NAME}.zip")
    build_dataset(raw, output_directory)
    assert hash_files(output_directory) == hash_files(tmp_path / "usual")


def test_bundle_with_only_a_manifest_is_reported(tmp_path, output_directory):
    (raw := tmp_path / "raw").mkdir()
    with zipfile.ZipFile(raw / "dataverse_files.zip", "w") as bundle:
        bundle.writestr("MANIFEST.TXT", f"{TRAIN_VIDEO}.zip skipped because the total size exceeded the limit")
    assert "MANIFEST.TXT" in build_dataset(raw, output_directory, exit_code=1)
    shutil.unpack_archive(raw / "dataverse_files.zip", tmp_path / "unpacked")
    assert "MANIFEST.TXT" in build_dataset(tmp_path / "unpacked", output_directory, exit_code=1)
