"""Invalid raw input gives one error and exit status 1, and the other videos are built."""

import shutil
import struct
import zipfile
import zlib

import numpy as np
import pytest
from PIL import Image

from support.commands import build_dataset, run_cli, run_subprocess
from support.constants import TEST_VIDEO, TRAIN_VIDEO, VAL_VIDEO
from support.files import (
    flip_bit,
    hash_files,
    read_frame_indices,
    read_manifest,
    read_raw_poses,
    stat_files,
    write_raw_poses,
    zip_directory,
)

COLOR_FILE, DEPTH_FILE, OCCLUSION_FILE = "rgb/0004.png", "depth/0004_depth.tiff", "occlusions/0004_occlusion.png"


def truncate_file(path, fraction=0.5):
    path.write_bytes(path.read_bytes()[: int(path.stat().st_size * fraction)])


def convert_to_zip(video, **options):
    path = zip_directory(video, video.with_suffix(".zip"), **options)
    shutil.rmtree(video)
    return path


def corrupt_member(video):
    with zipfile.ZipFile(path := convert_to_zip(video, compression=zipfile.ZIP_STORED)) as archive:
        flip_bit(path, archive.getinfo(DEPTH_FILE).header_offset + 5000)


def write_oversized_member(video):
    (video / COLOR_FILE).write_bytes(bytes(65_000_000))
    convert_to_zip(video)


def write_understated_member(video):
    write_oversized_member(video)
    path = video.with_suffix(".zip")
    path.write_bytes(path.read_bytes().replace(struct.pack("<I", 65_000_000), struct.pack("<I", 1000)))


def write_oversized_header(video):
    data = bytearray((video / COLOR_FILE).read_bytes())
    data[16:24] = struct.pack(">II", 900_000, 900_000)
    data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    (video / COLOR_FILE).write_bytes(data)


def edit_pose_line(video, change, index=4):
    lines = (video / "pose.txt").read_text().splitlines()
    lines[index] = change(lines[index])
    (video / "pose.txt").write_text("\n".join(lines))


def write_edited_calibration(video, old, new):
    (video / "camera_intrinsics.txt").write_text((video.parent / "camera_intrinsics.txt").read_text().replace(old, new))


def create_broken_link(video):
    (video / COLOR_FILE).unlink()
    (video / COLOR_FILE).symlink_to(video / "nowhere")


def save_image(path, shape, dtype=np.uint8):
    Image.fromarray(np.ones(shape, dtype)).save(path)


# The corruption, the names and values that the error must contain, and whether a dry run detects it.
CASES = {
    "truncated zip": (lambda video: truncate_file(convert_to_zip(video)), [".zip"], True),
    "web page as zip": (lambda video: convert_to_zip(video).write_text("<html>"), [".zip"], True),
    "bzip2 zip": (lambda video: convert_to_zip(video, compression=zipfile.ZIP_BZIP2), ["deflate"], True),
    "corrupt member": (corrupt_member, [DEPTH_FILE, "--skip-bad"], False),
    "huge member": (write_oversized_member, [COLOR_FILE, "65,000,000", "64,000,000"], True),
    "member larger than its declared size": (write_understated_member, [COLOR_FILE], False),
    "truncated png": (lambda video: truncate_file(video / COLOR_FILE), [COLOR_FILE, "--skip-bad"], False),
    "flipped png": (lambda video: flip_bit(video / COLOR_FILE), [COLOR_FILE], False),
    "truncated occlusion": (lambda video: truncate_file(video / OCCLUSION_FILE, 0.02), [OCCLUSION_FILE], False),
    "truncated tiff": (lambda video: truncate_file(video / DEPTH_FILE), [DEPTH_FILE], False),
    "truncated tiff with its header first": (
        lambda video: (save_image(video / DEPTH_FILE, (216, 270), np.uint16), truncate_file(video / DEPTH_FILE)),
        [DEPTH_FILE],
        False,
    ),
    "empty file": (lambda video: truncate_file(video / COLOR_FILE, 0), [COLOR_FILE], True),
    "broken link": (create_broken_link, [COLOR_FILE], True),
    "wrong size": (
        lambda video: save_image(video / COLOR_FILE, (100, 120, 3)),
        [COLOR_FILE, "120 x 100", "270 x 216", "--intrinsics"],
        False,
    ),
    "huge header": (write_oversized_header, [COLOR_FILE, "900000 x 900000"], False),
    "8-bit depth": (lambda video: save_image(video / DEPTH_FILE, (216, 270)), [DEPTH_FILE, "8-bit", "16-bit"], False),
    "float depth": (
        lambda video: save_image(video / DEPTH_FILE, (216, 270), np.float32),
        [DEPTH_FILE, "16-bit"],
        False,
    ),
    "two files": (
        lambda video: shutil.copy(video / "rgb/0005.png", video / "rgb/4.png"),
        [COLOR_FILE, "rgb/4.png"],
        True,
    ),
    "short poses": (lambda video: write_raw_poses(video, read_raw_poses(video)[:9]), ["pose.txt", "9 poses"], True),
    "nan": (
        lambda video: edit_pose_line(video, lambda line: "nan" + line[line.index(",") :]),
        ["pose.txt, line 5", "'nan'"],
        True,
    ),
    "spreadsheet error": (
        lambda video: edit_pose_line(video, lambda line: f"#REF!,{line}", 0),
        ["line 1", "'#REF!'"],
        True,
    ),
    "17 values": (
        lambda video: edit_pose_line(video, lambda line: f"0.5,{line}"),
        ["pose.txt, line 5", "17 values"],
        True,
    ),
    "scaled": (
        lambda video: write_raw_poses(video, read_raw_poses(video) * [1.2, 1, 1, 1]),
        ["pose.txt, line 1"],
        True,
    ),
    "mirrored": (
        lambda video: write_raw_poses(video, read_raw_poses(video) * [-1, 1, 1, 1]),
        ["pose.txt, line 1"],
        True,
    ),
    "utf-16": (lambda video: (video / "pose.txt").write_text("1,0", "utf-16"), ["pose.txt", "UTF-16", "UTF-8"], True),
    "two pose files": (
        lambda video: shutil.copy(video.parent / VAL_VIDEO / "pose.txt", video / f"pose_{TRAIN_VIDEO}.txt"),
        ["pose.txt", f"pose_{TRAIN_VIDEO}.txt"],
        True,
    ),
    "pose file of another video": (
        lambda video: (video / "pose.txt").rename(video / f"pose_{VAL_VIDEO}.txt"),
        [f"pose_{VAL_VIDEO}.txt"],
        True,
    ),
    "missing key": (
        lambda video: write_edited_calibration(video, "a2 =", "; a2 ="),
        ["camera_intrinsics.txt", "a2"],
        True,
    ),
    "decimal comma": (lambda video: write_edited_calibration(video, "135.1", "135,1"), ["line 3", "135,1"], True),
    "huge calibration": (
        lambda video: write_edited_calibration(video, "= 270", "= 900000"),
        ["900000 x 216", "4096"],
        True,
    ),
    "pinhole calibration": (
        lambda video: (video / "camera_intrinsics.txt").write_text("fx = 800\nfy = 800\ncx = 135\ncy = 108"),
        ["pinhole", "Scaramuzza"],
        True,
    ),
    "npy calibration": (
        lambda video: (np.save(video / "K.npy", np.eye(3)), (video / "K.npy").rename(video / "camera_intrinsics.txt")),
        ["NumPy", "Scaramuzza"],
        True,
    ),
    "undistorted color": (
        lambda video: Image.new("RGB", (270, 216), (90, 50, 40)).save(video / COLOR_FILE),
        [COLOR_FILE, "--intrinsics"],
        False,
    ),
    "negative a0": (
        lambda video: write_edited_calibration(video, "153.5", "-153.5"),
        ["camera_intrinsics.txt", "a0"],
        True,
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_invalid_video_reports_its_file_and_other_videos_build(case, raw_directory, output_directory, capfd):
    corrupt, expected_values, is_detected_by_dry_run = CASES[case]
    corrupt(raw_directory / TRAIN_VIDEO)
    if is_detected_by_dry_run:
        assert expected_values[0] in build_dataset(raw_directory, output_directory, "--dry-run", exit_code=1)
    (error,) = [
        line
        for line in build_dataset(raw_directory, output_directory, exit_code=1).splitlines()
        if line.startswith("Error")
    ]
    assert all(value in error for value in [str(raw_directory / TRAIN_VIDEO), *expected_values]), error
    assert capfd.readouterr().err == ""  # the libraries print no warnings
    assert set(read_manifest(output_directory)["videos"]) == {VAL_VIDEO, TEST_VIDEO}
    assert TRAIN_VIDEO in read_manifest(output_directory)["left_out"]
    assert str(raw_directory) not in (output_directory / "manifest.json").read_text()


def test_worker_error_is_reported_and_rebuild_after_fix_matches(raw_directory, output_directory, raw_template):
    options = [raw_directory, output_directory, "--size", 64, "--workers", 2, "--shard-rows", 1]
    truncate_file(raw_directory / TRAIN_VIDEO / COLOR_FILE)
    assert run_subprocess(*options, exit_code=1).count("Error") == 1
    shutil.copy(raw_template / TRAIN_VIDEO / COLOR_FILE, raw_directory / TRAIN_VIDEO / COLOR_FILE)
    run_cli(*options)
    build_dataset(raw_template, raw_directory.parent / "clean", "--shard-rows", 1)
    assert hash_files(output_directory) == hash_files(raw_directory.parent / "clean")


@pytest.mark.parametrize(
    ("case", "modality_name", "expected_frames"),
    [
        ("truncated png", "colour", [1, 2, 6, 7, 8]),
        ("empty file", "colour", [1, 2, 6, 7, 8]),
        ("corrupt member", "depth", [1, 2, 3, 5, 6, 7, 8]),
        ("truncated occlusion", "occlusion", [1, 2, 3, 5, 6, 7, 8]),
    ],
)
def test_skip_bad_drops_only_rows_that_need_the_file(
    case, modality_name, expected_frames, raw_directory, output_directory, load_dataset
):
    CASES[case][0](raw_directory / TRAIN_VIDEO)
    options = ["--shard-rows", 1]  # so that some shards end up empty
    assert f"{8 - len(expected_frames)} row" in build_dataset(raw_directory, output_directory, "--skip-bad", *options)
    assert list(load_dataset(str(output_directory), split="train")["frame_idx"]) == expected_frames
    assert read_manifest(output_directory)["videos"][TRAIN_VIDEO]["unreadable"] == {
        modality_name: {"count": 1, "numbers": "4"}
    }
    before = stat_files(output_directory, "data/**/*")
    build_dataset(raw_directory, output_directory, "--skip-bad", *options)
    assert stat_files(output_directory, "data/**/*") == before
    build_dataset(raw_directory, output_directory, *options, exit_code=1)
    assert read_frame_indices(output_directory) == expected_frames


def test_skip_bad_excludes_video_with_truncated_zip(raw_directory, output_directory):
    truncate_file(convert_to_zip(raw_directory / TRAIN_VIDEO))
    assert TRAIN_VIDEO in build_dataset(raw_directory, output_directory, "--skip-bad")
    assert TRAIN_VIDEO in read_manifest(output_directory)["left_out"]


def test_unused_frame_is_not_read(raw_directory, output_directory):
    truncate_file(raw_directory / TRAIN_VIDEO / COLOR_FILE)
    build_dataset(raw_directory, output_directory, "--stride", 3)
    assert read_frame_indices(output_directory) == [3, 6]


def test_empty_build_reports_the_cause(raw_directory, output_directory, tmp_path):
    (tmp_path / "empty").mkdir()
    assert str(tmp_path / "empty") in build_dataset(tmp_path / "empty", output_directory, exit_code=1)
    assert str(tmp_path / "absent") in build_dataset(tmp_path / "absent", output_directory, exit_code=1)
    assert "c9*" in build_dataset(raw_directory, output_directory, "--include", "c9*", exit_code=1)
    assert "--min-motion" in build_dataset(raw_directory, output_directory, "--min-motion", 50, exit_code=1)
    for path in raw_directory.glob("*/rgb/000[124578].png"):
        path.unlink()
    assert "--stride 3" in build_dataset(raw_directory, output_directory, exit_code=1)
    assert not output_directory.exists()


def test_nested_zips_are_rejected(raw_directory, output_directory, tmp_path):
    convert_to_zip(raw_directory / TRAIN_VIDEO)
    for name in (VAL_VIDEO, TEST_VIDEO):
        shutil.rmtree(raw_directory / name)
    assert "dataverse_files.zip" in build_dataset(
        zip_directory(raw_directory, tmp_path / "dataverse_files.zip"), output_directory, exit_code=1
    )
