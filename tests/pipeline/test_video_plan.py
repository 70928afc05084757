"""The rows, camera and manifest entry that are planned for a video."""

import shutil

import numpy as np
import pytest

from c3vd_build import C3VDError, build
from support.commands import build_dataset, run_subprocess
from support.constants import TEST_VIDEO, TRAIN_VIDEO, VAL_VIDEO
from support.files import hash_files, read_frame_indices, read_manifest, read_raw_poses, read_rows


@pytest.mark.parametrize(
    ("options", "expected", "stride"),
    [
        ([], [1, 2, 3, 4, 5, 6, 7, 8], 1),
        (["--stride", 2], [2, 4, 6], 2),
        (["--stride", 3, "--step", 1], [3, 4, 5, 6], 3),
        (["--step", 3], [1, 4, 7], 1),
        (["--fps", 11], [3, 6], 3),
        (["--fps", 100], [1, 2, 3, 4, 5, 6, 7, 8], 1),
    ],
)
def test_stride_fps_and_step_select_rows(raw_template, output_directory, dataset_template, options, expected, stride):
    build_dataset(raw_template, output_directory, *options)
    color_by_frame = {
        row[f"frame_idx_{side}"]: row[f"rgb_{side}"]
        for row in read_rows(dataset_template, TRAIN_VIDEO)
        for side in ("prev", "next")
    }
    assert read_frame_indices(output_directory) == expected
    for row, center in zip(read_rows(output_directory, TRAIN_VIDEO), expected, strict=True):
        for side, frame in (("prev", center - stride), ("curr", center), ("next", center + stride)):
            assert (row[f"frame_idx_{side}"], row[f"rgb_{side}"]) == (frame, color_by_frame[frame])
        assert (row["frame_stride"], row["target_fps"]) == (stride, np.float32(29.97 / stride))


def test_no_row_spans_missing_frame_and_missing_labels_are_null(raw_directory, output_directory, dataset_template):
    for name in ("rgb/0004.png", "depth/0007_depth.tiff"):
        (raw_directory / TRAIN_VIDEO / name).unlink()
    summary = build_dataset(raw_directory, output_directory)
    expected = [row for row in read_rows(dataset_template, TRAIN_VIDEO) if row["frame_idx"] in (1, 2, 6, 7, 8)]
    expected[3] |= {"depth": None, "has_depth": False}
    assert read_rows(output_directory, TRAIN_VIDEO) == expected
    assert "colour: 1 frame" in summary
    assert "depth: 1 frame" in summary
    missing = read_manifest(output_directory)["videos"][TRAIN_VIDEO]["missing"]
    assert {modality: frames["numbers"] for modality, frames in missing.items()} == {"colour": "4", "depth": "7"}


def test_min_motion_drops_and_counts_rows_with_short_baseline(raw_template, output_directory):
    positions_mm = read_raw_poses(raw_template / TRAIN_VIDEO)[:, :3, 3]
    distances_mm = np.linalg.norm(np.diff(positions_mm, axis=0), axis=1)
    expected = [frame for frame in range(1, 9) if min(distances_mm[frame - 1], distances_mm[frame]) >= 0.97]
    assert 0 < len(expected) < 8
    summary = build_dataset(raw_template, output_directory, "--min-motion", 0.97, "--include", TRAIN_VIDEO)
    (line,) = (line for line in summary.splitlines() if "--min-motion" in line)
    assert f"{8 - len(expected)} rows" in line
    assert read_frame_indices(output_directory) == expected


def test_manifest_marks_misaligned_and_debris_videos(raw_directory, output_directory):
    shutil.move(raw_directory / TEST_VIDEO, raw_directory / "c1_transverse1_t3_v1")
    shutil.move(raw_directory / VAL_VIDEO, raw_directory / "c1_cecum_t4_v3")
    build_dataset(raw_directory, output_directory)
    videos = read_manifest(output_directory)["videos"]
    assert [name for name, video in videos.items() if video["misaligned"]] == ["c1_transverse1_t3_v1"]
    assert [name for name, video in videos.items() if video["debris"]] == ["c1_cecum_t4_v3"]
    assert "| val | 0 | 1 |\n| test | 1 | 0 |" in (output_directory / "README.md").read_text()


def test_max_size_builds_without_warning(raw_template, output_directory):
    options = ["--size", 2048, "--workers", 2, "--include", TRAIN_VIDEO, "--shard-rows", 2]
    assert "Warning" not in run_subprocess(raw_template, output_directory, *options)  # Python's warning classes
    assert read_rows(output_directory)[0]["depth"].size == (2048, 2048)


def test_upscaling_error_uses_callers_option_style(dataset_template, output_directory):
    assert "--config master" in build_dataset(dataset_template, output_directory, "--size", 128, exit_code=1)
    with pytest.raises(C3VDError, match=r"128 x 128.*config='master'"):
        build(dataset_template, output_directory, size=128)


def test_default_config_equals_defaults(raw_template, output_directory, dataset_template):
    build_dataset(raw_template, output_directory, "--config", "default")
    assert hash_files(output_directory) == hash_files(dataset_template)
