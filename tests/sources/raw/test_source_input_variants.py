"""Common variants of the raw layout give the same dataset, byte for byte."""

import csv
import re
import shutil
import zipfile

import cv2
import numpy as np
import pytest
from PIL import Image

from c3vd_build.catalog import videos
from support.commands import build_dataset, run_cli
from support.constants import REAL_DATA_DIRECTORY, TEST_VIDEO, TRAIN_VIDEO, VAL_VIDEO, requires_real_data
from support.files import (
    hash_files,
    read_frame_indices,
    read_manifest,
    read_raw_poses,
    read_rows,
    stat_files,
    zip_directory,
)
from support.reference_geometry import V1_CALIBRATION_TEXT


def rename_frames(video, pattern, get_new_name):
    for path in sorted(video.glob(pattern), reverse=True):
        path.rename(video / get_new_name(path, int(re.match(r"\d+", path.name)[0])))


def convert_to_zip(video, prefix="", **options):
    zip_directory(video, video.with_suffix(".zip"), prefix, **options)
    shutil.rmtree(video)


def reencode_images(video, pattern, change, suffix=None, **options):
    for path in list(video.glob(pattern)):
        with Image.open(path) as image:
            changed = change(image.copy())
        path.unlink()
        changed.save(path.with_suffix(suffix or path.suffix), **options)


def edit_text(path, change):
    path.write_bytes(change(path.read_text()).encode())


def add_unrelated_files(video):
    for name in ("__MACOSX/rgb/0001.png", "rgb/._0001.png", "rgb/Thumbs.db", "._pose.txt", "normals/0001.png"):
        (video / name).parent.mkdir(parents=True, exist_ok=True)
        (video / name).write_text("junk")
    (video.parent / f"._{TRAIN_VIDEO}.zip").write_text("junk")
    (video.parent / f"{VAL_VIDEO}.zip.part").write_text("junk")


def add_non_video_zips(video):
    zip_directory(video, video.parent / "camera_calibration/cfhq190l_10x10mm_checkerboard_images.zip")
    zip_directory(video / "rgb", video.parent / "checkerboard_frames.zip")
    (video.parent / "3D_models").mkdir()
    (video.parent / "3D_models/c1_cecum.zip").write_text("never opened")
    with zipfile.ZipFile(video.parent / "c1_cecum.zip", "w") as archive:
        archive.writestr("c1_cecum.obj", "v 0 0 0")


def add_partial_downloads(video):
    partial_data = zip_directory(video, video.parent / "c2_cecum_t1_v1.zip.crdownload").read_bytes()[:5000]
    for name in (
        "Unconfirmed 12.crdownload",
        "c2_cecum_t2_v1.zip.part",
        "holiday.zip",
        "c2_cecum_t3_v1.zip.download/x.zip",
    ):
        (video.parent / name).parent.mkdir(exist_ok=True)
        (video.parent / name).write_bytes(partial_data)
    (video.parent / "c2_cecum_t2_v1.zip").touch()  # Firefox's placeholder
    with zipfile.ZipFile(video.parent / "taxes.zip", "w", zipfile.ZIP_BZIP2) as archive:
        archive.writestr("pose.txt", "not ours")


def rename_modality_directories(video, color_name, depth):
    (video / "rgb").rename(video / color_name)
    (video / "depth").rename(video / depth)


def convert_to_uppercase(video):
    for path in sorted(video.parent.rglob("*"), reverse=True):
        path.rename(path.with_name(path.name.upper()))
    edit_text(video.parent / "CAMERA_INTRINSICS.TXT", str.upper)


def convert_to_v1_layout(video):
    rename_frames(video, "rgb/*", lambda path, frame: f"{frame}_color.png")
    rename_frames(video, "*/*_*", lambda path, frame: path.name)


def add_symlinks(video):
    link_target = video.rename(video.parent.parent / "elsewhere")
    video.symlink_to(link_target)
    (link_target / "rgb/0003.png").symlink_to((link_target / "rgb/0003.png").rename(video.parent.parent / "frame"))
    (link_target / "loop").symlink_to(video.parent)


def convert_to_windows_text(video):
    edit_text(video / "pose.txt", lambda text: "\ufeff" + text.replace(",", " ").replace("\n", "\r\n\r\n"))
    edit_text(video.parent / "camera_intrinsics.txt", lambda text: "\ufeff" + text.replace("\n", " \r\n\r\n"))


def zip_all_videos(video):
    zip_path = zip_directory(video.parent, video.parent.parent / "all.zip", "C3VDv2/")
    shutil.rmtree(video.parent)
    video.parent.mkdir()
    zip_path.rename(video.parent / "all.zip")


CASES = {
    "zip": convert_to_zip,
    "stored zip": lambda video: convert_to_zip(video, compression=zipfile.ZIP_STORED),
    "zip with a top directory": lambda video: convert_to_zip(video, f"{TRAIN_VIDEO}/"),
    "zip with another top directory": lambda video: convert_to_zip(video, "export (final)/"),
    "zip with parent references": lambda video: convert_to_zip(video, "../../<b>escape/"),
    "zip with absolute names": lambda video: convert_to_zip(video, "/abs/"),
    "zip with clutter": lambda video: (add_unrelated_files(video), convert_to_zip(video)),
    "one zip of everything": zip_all_videos,
    "clutter": add_unrelated_files,
    "calibration and model zips": add_non_video_zips,
    "tif occlusion": lambda video: reencode_images(video, "occlusions/*", lambda image: image, ".tif"),
    "tiff occlusion": lambda video: reencode_images(video, "occlusions/*", lambda image: image.convert("RGB"), ".tiff"),
    "one-bit occlusion": lambda video: reencode_images(video, "occlusions/*", lambda image: image.convert("1")),
    "singular occlusion directory": lambda video: (video / "occlusions").rename(video / "occlusion"),
    "compressed depth": lambda video: reencode_images(video, "depth/*", lambda image: image, compression="tiff_lzw"),
    "png depth": lambda video: reencode_images(video, "depth/*", lambda image: image, ".png"),
    "big-endian depth": lambda video: reencode_images(
        video, "depth/*", lambda i: Image.fromarray(np.array(i).astype(">u2"))
    ),
    "rgba color": lambda video: reencode_images(video, "rgb/*", lambda image: image.convert("RGBA")),
    "upper case": convert_to_uppercase,
    "unpadded numbers": lambda video: rename_frames(video, "rgb/*", lambda path, frame: f"rgb/{frame}.png"),
    "five-digit numbers": lambda video: rename_frames(video, "rgb/*", lambda path, frame: f"rgb/{frame:05d}.png"),
    "color next to the directorys": lambda video: rename_frames(video, "rgb/*", lambda path, frame: path.name),
    "flat v1 layout": convert_to_v1_layout,
    "identical duplicate file": lambda video: shutil.copy(video / "rgb/0003.png", video / "rgb/3.png"),
    "color beside depths": lambda video: rename_modality_directories(video, "color", "depths"),
    "images beside depth": lambda video: rename_modality_directories(video, "images", "depth"),
    "Finder's copy": lambda video: shutil.copytree(video, video.with_name(f"{TRAIN_VIDEO} 2")),
    "Safari's copy": lambda video: zip_directory(video, video.with_name(f"{TRAIN_VIDEO}-2.zip")),
    "depth in many strips": lambda video: reencode_images(video, "depth/*", lambda image: image, tiffinfo={278: 3}),
    "a Downloads directory": add_partial_downloads,
    "links": add_symlinks,
    "windows text": convert_to_windows_text,
    "quoted poses": lambda video: edit_text(video / "pose.txt", lambda text: re.sub(r"[^,\n]+", r'"\g<0>"', text)),
    "row-major poses": lambda video: np.savetxt(video / "pose.txt", read_raw_poses(video).reshape(-1, 16), "%.9g"),
    "named pose file": lambda video: (video / "pose.txt").rename(video / f"pose_{TRAIN_VIDEO}.txt"),
    "named pose file beside": lambda video: (video / "pose.txt").rename(video.parent / f"pose_{TRAIN_VIDEO}.txt"),
    "copied directory's name": lambda video: video.rename(video.with_name(f"{TRAIN_VIDEO} - Copy")),
}


@pytest.mark.parametrize("case", CASES)
def test_variant_gives_same_dataset_without_modifying_raw(case, raw_directory, output_directory, dataset_template):
    CASES[case](raw_directory / TRAIN_VIDEO)
    before, beside = stat_files(raw_directory), set(raw_directory.parent.iterdir())
    build_dataset(raw_directory, output_directory)
    assert hash_files(output_directory) == hash_files(dataset_template)
    assert stat_files(raw_directory) == before
    assert set(raw_directory.parent.iterdir()) == beside | {output_directory}


def test_paths_with_spaces_brackets_and_accents(raw_directory, tmp_path, dataset_template):
    from c3vd_build import TripletDataset

    raw_directory, out = raw_directory.rename(tmp_path / "données [brutes] (1)"), tmp_path / "résultat [2] ü"
    build_dataset(raw_directory, out)
    assert hash_files(out) == hash_files(dataset_template)
    run_cli("verify", out)
    assert len(TripletDataset(out)) == 8


@pytest.mark.parametrize("as_zip", [False, True])
def test_source_may_be_one_video(raw_directory, output_directory, dataset_template, as_zip):
    shutil.copy(raw_directory / "camera_intrinsics.txt", raw_directory / TRAIN_VIDEO)
    build_dataset(
        zip_directory(raw_directory / TRAIN_VIDEO, raw_directory / f"{TRAIN_VIDEO}.zip")
        if as_zip
        else raw_directory / TRAIN_VIDEO,
        output_directory,
    )
    assert hash_files(output_directory, "data/**/*") == hash_files(dataset_template, "data/train/**/*")


def test_most_complete_readable_copy_is_used(raw_directory, output_directory, dataset_template):
    complete_zip = zip_directory(raw_directory / TRAIN_VIDEO, raw_directory / f"{TRAIN_VIDEO} (1).zip")
    (raw_directory / f"{TRAIN_VIDEO}.zip").write_bytes(complete_zip.read_bytes()[:-500])
    shutil.rmtree(raw_directory / TRAIN_VIDEO / "depth")
    assert str(complete_zip) in build_dataset(raw_directory, output_directory)
    assert hash_files(output_directory) == hash_files(dataset_template)


def test_directory_is_preferred_to_equal_zip(raw_directory, output_directory, dataset_template):
    correct_poses = (raw_directory / TRAIN_VIDEO / "pose.txt").read_text()
    shutil.copy(raw_directory / VAL_VIDEO / "pose.txt", raw_directory / TRAIN_VIDEO)
    zip_directory(raw_directory / TRAIN_VIDEO, raw_directory / f"{TRAIN_VIDEO}.zip")
    (raw_directory / TRAIN_VIDEO / "pose.txt").write_text(correct_poses)
    build_dataset(raw_directory, output_directory)
    assert hash_files(output_directory) == hash_files(dataset_template)


@pytest.mark.parametrize("compression", ["raw", "tiff_lzw"])
def test_orientation_tag_is_independent_of_compression(raw_directory, output_directory, dataset_template, compression):
    upside_down = {"tiffinfo": {274: 3}, "compression": compression}
    reencode_images(
        raw_directory / TRAIN_VIDEO,
        "depth/*",
        lambda image: Image.fromarray(np.array(image)[::-1, ::-1]),
        **upside_down,
    )
    build_dataset(raw_directory, output_directory)
    assert hash_files(output_directory) == hash_files(dataset_template)


@pytest.mark.parametrize("name", ["cecum_t1_a", "Cecum_T1_A_under_review"])
def test_old_v1_name_maps_to_current_name_and_v1_license(raw_directory, output_directory, name):
    (raw_directory / TRAIN_VIDEO).rename(raw_directory / name)
    build_dataset(raw_directory, output_directory, "--include", "*", "--license", "cc-by-4.0")
    assert {(row["dataset_name"], row["sequence"]) for row in read_rows(output_directory, "c0*")} == {
        ("c3vd", "c0_cecum_t1_v1")
    }
    assert "license: cc-by-nc-sa-4.0" in (output_directory / "README.md").read_text()


@requires_real_data
def test_every_old_name_maps_to_current_name():
    with (REAL_DATA_DIRECTORY / "videos.csv").open() as table:
        for video in csv.DictReader(table):
            assert videos.parse_video_name(video["old_name"] or video["name"]).name == video["name"]


def renumber_frames(raw, name, offset):
    video = (raw / TRAIN_VIDEO).rename(raw / name)
    rename_frames(video, "*/*", lambda path, frame: f"{path.parent.name}/{frame + offset:04d}{path.name[4:]}")
    return video


@pytest.mark.parametrize("name", [TRAIN_VIDEO, "c1_full_t1_v1"])
def test_one_based_frame_numbers(raw_directory, output_directory, dataset_template, name):
    renumber_frames(raw_directory, name, 1)
    build_dataset(raw_directory, output_directory, "--include", name)
    assert read_frame_indices(output_directory, name) == list(range(2, 10))
    assert [row["pose_curr2next"] for row in read_rows(output_directory)] == [
        row["pose_curr2next"] for row in read_rows(dataset_template, TRAIN_VIDEO)
    ]


def test_frame_numbers_above_9999(raw_directory, output_directory, dataset_template):
    renumber_frames(raw_directory, TRAIN_VIDEO, 9995)
    build_dataset(raw_directory, output_directory, "--include", TRAIN_VIDEO, "--first-frame", 9995)
    assert read_frame_indices(output_directory) == list(range(9996, 10004))
    assert [row["rgb_next"] for row in read_rows(output_directory)] == [
        row["rgb_next"] for row in read_rows(dataset_template, TRAIN_VIDEO)
    ]


def test_ambiguous_first_frame_requires_option(raw_directory, output_directory, dataset_template):
    video = renumber_frames(raw_directory, "c1_full_t1_v1", 1)
    shutil.rmtree(video / "depth")
    for path in video.glob("*/0010*"):
        path.unlink()
    error = build_dataset(raw_directory, output_directory, "--include", "*full*", exit_code=1)
    assert "--first-frame" in error and "pose.txt" in error
    build_dataset(raw_directory, output_directory, "--include", "*full*", "--first-frame", 1)
    assert (
        read_rows(output_directory)[0]["pose_curr2prev"]
        == read_rows(dataset_template, TRAIN_VIDEO)[0]["pose_curr2prev"]
    )
    shutil.copytree(video, raw_directory / "c2_full_t1_v1")
    build_dataset(raw_directory, output_directory)
    assert read_manifest(output_directory)["videos"]["c2_full_t1_v1"]["first_pose_frame"] == 1
    assert "1 -> 0" in build_dataset(
        raw_directory, output_directory, "--include", "*full*", "--first-frame", 0, exit_code=1
    )


def test_registered_video_without_frame_0_is_zero_based(raw_directory, output_directory, dataset_template):
    for path in (raw_directory / TRAIN_VIDEO).glob("*/0000*"):
        path.unlink()
    build_dataset(raw_directory, output_directory)
    assert read_rows(output_directory, TRAIN_VIDEO) == read_rows(dataset_template, TRAIN_VIDEO)[1:]


def test_calibration_selection(demo_directory, tmp_path):
    raw = tmp_path / "raw"
    for name in ("inherits/" + TRAIN_VIDEO, "inherits/cecum_t2_a", "inherits/" + VAL_VIDEO, TEST_VIDEO):
        shutil.copytree(demo_directory / "raw/c1_synthetic_t1_v1", raw / name)
    shutil.copy(demo_directory / "raw/camera_intrinsics.txt", raw / "inherits")
    (raw / "inherits" / VAL_VIDEO / "cfhq190l_omnidirectional_values.txt").write_text(V1_CALIBRATION_TEXT)
    (tmp_path / "camera_intrinsics.txt").write_text("above RAW, so never read")
    summary = build_dataset(raw, tmp_path / "out", "--include", "*", "--dry-run")
    assert f"{TRAIN_VIDEO}: v2 calibration, from camera_intrinsics.txt" in summary
    assert "c0_cecum_t2_v1: v1 calibration, built in" in summary
    assert f"{VAL_VIDEO}: v1 calibration, from cfhq190l_omnidirectional_values.txt" in summary
    assert f"{TEST_VIDEO}: v2 calibration, built in" in summary
    forced = build_dataset(raw, tmp_path / "out", "--dry-run", "--intrinsics", raw / "inherits/camera_intrinsics.txt")
    assert f"{TRAIN_VIDEO}, {VAL_VIDEO}, {TEST_VIDEO}: v2 calibration, from --intrinsics" in forced


def test_unsafe_video_name_is_sanitized(raw_directory, output_directory):
    zip_directory(raw_directory / TRAIN_VIDEO, raw_directory / "bundle.zip", "../<script>alert(1)<\\script> `x`_t1_é/")
    build_dataset(raw_directory, output_directory)
    run_cli("preview", output_directory)
    assert "script_x_t1_e" in read_manifest(output_directory)["videos"]
    assert not any("<script" in (output_directory / name).read_text() for name in ("README.md", "preview.html"))


def test_16_bit_color_is_converted_to_8_bit(raw_directory, output_directory, dataset_template):
    path = str(raw_directory / TRAIN_VIDEO / "rgb/0003.png")
    cv2.imwrite(path, cv2.imread(path).astype(np.uint16) * 257)
    build_dataset(raw_directory, output_directory)
    assert hash_files(output_directory) == hash_files(dataset_template)
