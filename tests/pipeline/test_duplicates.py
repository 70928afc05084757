"""A source dataset's video is identified by its content, and a different one with a stored name is an error."""

import shutil

import pytest
from PIL import Image

from support.commands import build_dataset, run_cli
from support.constants import TRAIN_VIDEO, VAL_VIDEO
from support.files import hash_files, read_raw_poses, stat_files, write_raw_poses

MASTER = ["--config", "master", "--workers", 1]
DATA_FILES = "[dft]*/**/*"


def change_video(video_directory, change):
    if change == "poses":
        poses = read_raw_poses(video_directory)
        poses[:, 0, 3] += 1
        write_raw_poses(video_directory, poses)
    elif change == "patch":
        image = Image.open(path := video_directory / "rgb/0004.png")
        image.paste((0, 0, 0), (120, 90, 150, 120))
        image.save(path)
    else:
        pattern = {"rgb": "rgb/000{}.png", "depth": "depth/000{}_depth.tiff"}[change]
        shutil.copy(video_directory / pattern.format(8), video_directory / pattern.format(9))


def test_moved_source_is_recognized_before_and_after_correction(raw_directory, output_directory, tmp_path):
    run_cli(raw_directory, tmp_path / "master", *MASTER, "--include", TRAIN_VIDEO)
    build_dataset(tmp_path / "master", output_directory)
    master = (tmp_path / "master").rename(tmp_path / "moved")
    before = stat_files(output_directory, DATA_FILES)
    assert "up_to_date" in build_dataset(master, output_directory, "-v")
    assert stat_files(output_directory, DATA_FILES) == before

    change_video(raw_directory / TRAIN_VIDEO, "rgb")
    run_cli(raw_directory, master, *MASTER, "--include", TRAIN_VIDEO)
    build_dataset(master, output_directory)
    build_dataset(raw_directory, tmp_path / "direct", "--include", TRAIN_VIDEO)
    assert hash_files(output_directory) == hash_files(tmp_path / "direct")


@pytest.mark.parametrize(
    "source_options", [MASTER, ["--size", 64], ["--size", 64, "--layout", "frames"], ["--size", 96]]
)
def test_equal_video_from_another_source_is_compared_once(raw_template, built_dataset, tmp_path, source_options):
    run_cli(raw_template, tmp_path / "source", "--include", TRAIN_VIDEO, "--workers", 1, *source_options)
    before = stat_files(built_dataset, DATA_FILES)
    assert "not_compared" in build_dataset(tmp_path / "source", built_dataset, "--dry-run", "-v")
    build_dataset(tmp_path / "source", built_dataset)
    assert "other_source" in build_dataset(tmp_path / "source", built_dataset, "--dry-run", "-v")
    assert stat_files(built_dataset, DATA_FILES) == before


@pytest.mark.parametrize(
    ("change", "source_options"),
    [("rgb", MASTER), ("depth", ["--size", 64]), ("patch", ["--size", 96]), ("poses", MASTER)],
)
def test_different_video_with_stored_name_fails_until_kept_or_replaced(
    raw_directory, output_directory, tmp_path, change, source_options
):
    source = tmp_path / "source"
    build_dataset(raw_directory, output_directory, "--include", TRAIN_VIDEO)
    before = hash_files(output_directory, "*/train/**/*")
    change_video(raw_directory / TRAIN_VIDEO, change)
    run_cli(raw_directory, source, "--include", "*_t[14]_*", "--trust-poses", "--workers", 1, *source_options)
    for _ in range(2):
        error = build_dataset(source, output_directory, exit_code=1)
        assert f"--exclude {TRAIN_VIDEO}" in error and f"--overwrite --include {TRAIN_VIDEO}" in error
    assert (output_directory / "data/val" / VAL_VIDEO).exists()

    assert "c3vd-build remove" not in build_dataset(source, output_directory, "--exclude", TRAIN_VIDEO)
    build_dataset(source, output_directory)
    build_dataset(source, output_directory, "--overwrite")
    assert hash_files(output_directory, "*/train/**/*") == before

    build_dataset(source, output_directory, "--overwrite", "--include", TRAIN_VIDEO)
    build_dataset(source, tmp_path / "derived")
    assert hash_files(output_directory, DATA_FILES) == hash_files(tmp_path / "derived", DATA_FILES)


def test_unrelated_dataset_at_reused_path_replaces_nothing(raw_directory, output_directory, tmp_path):
    source = tmp_path / "source"
    build_dataset(raw_directory, source, "--include", TRAIN_VIDEO)
    build_dataset(source, output_directory)
    before = hash_files(output_directory)
    shutil.rmtree(source)
    change_video(raw_directory / TRAIN_VIDEO, "rgb")
    build_dataset(raw_directory, source, "--include", TRAIN_VIDEO)
    assert "--overwrite" in build_dataset(source, output_directory, exit_code=1)
    assert hash_files(output_directory) == before


def test_merge_of_partial_and_complete_copy_keeps_every_frame(raw_directory, tmp_path):
    complete, partial = tmp_path / "complete", tmp_path / "partial"
    run_cli(raw_directory, complete, *MASTER, "--include", TRAIN_VIDEO)
    before = hash_files(complete)
    for path in (raw_directory / TRAIN_VIDEO).glob("*/000[89]*"):
        path.unlink()
    run_cli(raw_directory, partial, *MASTER, "--include", TRAIN_VIDEO)
    assert "--overwrite" not in run_cli(partial, complete, *MASTER)
    run_cli(complete, partial, *MASTER)
    assert hash_files(partial) == hash_files(complete) == before


def test_other_mesh_of_equal_video_is_reported(raw_directory, built_dataset, tmp_path):
    mesh_path = raw_directory / TRAIN_VIDEO / "coverage_mesh.obj"
    mesh_path.write_text(mesh_path.read_text() + "v 0 0 0\n")
    build_dataset(raw_directory, tmp_path / "source", "--include", TRAIN_VIDEO)
    assert f"--overwrite --include {TRAIN_VIDEO}" in build_dataset(tmp_path / "source", built_dataset)
