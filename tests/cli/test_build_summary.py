"""The summary of a build."""

import json

import pytest

from support.commands import build_dataset, run_cli, run_subprocess
from support.constants import TRAIN_VIDEO
from support.files import read_manifest


def test_redirected_output_contains_only_summary(raw_template, output_directory):
    lines = run_subprocess(raw_template, output_directory, "--size", 64, "--workers", 2).splitlines()
    assert len(lines) == 10
    assert [line.split()[:3] for line in lines[1:4]] == [[split, "8", "rows"] for split in ("train", "val", "test")]
    assert lines[8] == f"Next: c3vd-build verify {output_directory}"


@pytest.mark.parametrize("pose_path", [f"{TRAIN_VIDEO}/poses_gt.txt", "pose.txt"])
def test_summary_names_ignored_pose_file_instead_of_missing_poses(raw_directory, output_directory, pose_path):
    (raw_directory / TRAIN_VIDEO / "pose.txt").rename(raw_directory / pose_path)
    summary = build_dataset(raw_directory, output_directory)
    assert str(raw_directory / pose_path) in summary
    assert "manifest.json" not in summary

    (raw_directory / pose_path).unlink()
    assert "manifest.json" in build_dataset(raw_directory, output_directory, "--overwrite")


def test_summary_counts_and_verify_lists_videos_missing_from_release(raw_directory, output_directory):
    summary = build_dataset(raw_directory, output_directory)
    missing_line, shorter_line = (line for line in summary.splitlines() if "`verify`" in line)
    assert "166 videos" in missing_line
    assert "3 videos" in shorter_line
    result = json.loads(run_cli("verify", output_directory, "--json"))
    assert len(result["missing"]) == 166
    assert TRAIN_VIDEO not in result["missing"]
    assert result["shorter"][TRAIN_VIDEO][0] == 10


def test_evenly_subsampled_source_has_no_missing_frames(raw_directory, output_directory):
    for path in raw_directory.glob("*/*/000[124578]*"):
        path.unlink()
    for _ in range(2):
        assert "manifest.json" not in build_dataset(raw_directory, output_directory, "--stride", 3)
        assert [video["missing"] for video in read_manifest(output_directory)["videos"].values()] == [{}] * 3
