"""Exporting into a directory that already has content."""

import shutil
from pathlib import Path

import pytest

from c3vd_build import export
from support.commands import build_dataset, run_cli
from support.constants import TRAIN_VIDEO, VAL_VIDEO
from support.files import hash_files


@pytest.fixture
def scenes_directory(tmp_path):
    return tmp_path / "scenes"


def run_export(dataset_directory, scenes_directory, format_name="tum", *options, exit_code=0):
    return run_cli(
        "export", dataset_directory, scenes_directory, "--format", format_name, *options, exit_code=exit_code
    )


def write_user_file(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("user")


def test_user_directory_requires_overwrite_and_keeps_its_files(dataset_template, scenes_directory):
    for name in ("results.txt", "transforms.json", "images/000001.png", "rgb/000099.png", "sparse/0/points3D.ply"):
        write_user_file(scenes_directory / VAL_VIDEO / name)
    original_state = hash_files(scenes_directory)
    assert "--overwrite" in run_export(dataset_template, scenes_directory, exit_code=1)
    assert hash_files(scenes_directory) == original_state
    for _ in range(2):  # the second export finds an export record
        run_export(dataset_template, scenes_directory, "tum", "--overwrite")
        assert original_state.items() < hash_files(scenes_directory).items()


@pytest.mark.parametrize("has_record", [False, True])
@pytest.mark.parametrize(
    "name", ["sparse/0/cameras.txt", "images/000003.png", "images", "depths/000000.png/x", "sparse/0/points3D.ply"]
)
def test_conflicting_file_is_rejected_before_any_change(dataset_template, scenes_directory, name, has_record):
    if has_record:
        run_export(dataset_template, scenes_directory)
    write_user_file(scenes_directory / VAL_VIDEO / name)
    original_state = hash_files(scenes_directory)
    for options in ([], ["--overwrite"]):
        output = run_export(dataset_template, scenes_directory, "colmap", *options, exit_code=1)
        assert f"{scenes_directory / VAL_VIDEO / name.removesuffix('/x')}." in output
        assert "--overwrite" not in output  # it would not resolve the conflict
        assert hash_files(scenes_directory) == original_state


def test_scene_without_record_conflicts_until_renamed(dataset_template, scenes_directory):
    run_export(dataset_template, scenes_directory)
    (scenes_directory / VAL_VIDEO / ".c3vd-export.json").unlink()
    assert str(scenes_directory / VAL_VIDEO) in run_export(
        dataset_template, scenes_directory, "tum", "--overwrite", exit_code=1
    )
    (scenes_directory / VAL_VIDEO).rename(scenes_directory / "user")
    assert export(dataset_template, scenes_directory, "tum").written == [scenes_directory / VAL_VIDEO]


def test_symlink_and_file_at_scene_path_are_conflicts(dataset_template, scenes_directory, tmp_path):
    run_export(dataset_template, scenes_directory, "tum", "--include", VAL_VIDEO)
    write_user_file(scenes_directory / TRAIN_VIDEO)
    write_user_file(tmp_path / "user/000001.png")
    shutil.rmtree(scenes_directory / VAL_VIDEO / "rgb")
    (scenes_directory / VAL_VIDEO / "rgb").symlink_to(tmp_path / "user")
    output = run_export(dataset_template, scenes_directory, "nerfstudio", "--overwrite", exit_code=1)
    assert f"{scenes_directory / TRAIN_VIDEO}, {scenes_directory / VAL_VIDEO / 'rgb'}." in output
    assert (tmp_path / "user/000001.png").read_text() == (scenes_directory / TRAIN_VIDEO).read_text() == "user"


def test_overwrite_removes_only_files_of_earlier_export(
    raw_template, dataset_template, output_directory, scenes_directory, tmp_path
):
    build_dataset(raw_template, output_directory, "--size", 32, "--stride", 4, "--include", TRAIN_VIDEO)
    run_export(dataset_template, scenes_directory, "colmap", "--include", TRAIN_VIDEO)
    for name in ("sparse/0/points3D.ply", "images/user.png"):
        write_user_file(scenes_directory / TRAIN_VIDEO / name)
    run_export(output_directory, scenes_directory, "colmap", "--overwrite")
    run_export(output_directory, tmp_path / "fresh", "colmap")
    assert hash_files(scenes_directory).keys() - hash_files(tmp_path / "fresh").keys() == {
        f"{TRAIN_VIDEO}/images/user.png"
    }
    assert hash_files(tmp_path / "fresh").items() < hash_files(scenes_directory).items()


@pytest.mark.parametrize(("method_name", "options"), [("write_bytes", []), ("replace", ["--overwrite"])])
def test_export_resumes_after_keyboard_interrupt(
    dataset_template, scenes_directory, tmp_path, monkeypatch, method_name, options
):
    original_method = getattr(Path, method_name)

    def interrupt_at_frame(path, argument):
        if VAL_VIDEO in str(path) and path.name == "000005.png":
            raise KeyboardInterrupt
        return original_method(path, argument)

    if options:
        run_export(dataset_template, scenes_directory, "nerfstudio")
    with monkeypatch.context() as patch:
        patch.setattr(Path, method_name, interrupt_at_frame)
        run_export(dataset_template, scenes_directory, "tum", *options, exit_code=130)
    assert not list(scenes_directory.glob(".partial*"))
    result = export(dataset_template, scenes_directory, "tum", overwrite=bool(options))
    assert len(result.already_there) == (0 if options else 1)
    run_export(dataset_template, tmp_path / "fresh")
    assert hash_files(scenes_directory) == hash_files(tmp_path / "fresh")


@pytest.mark.parametrize("change", ["unit", "format", "frames", "no depth", "shards", "file size"])
def test_changed_scene_is_not_up_to_date(
    raw_template, dataset_template, output_directory, scenes_directory, tmp_path, change
):
    run_export(dataset_template, scenes_directory, "tum", "--unit", "mm", "--include", TRAIN_VIDEO)
    if change == "shards":  # with the same frames, poses and camera
        raw = shutil.copytree(raw_template, tmp_path / "raw")
        shutil.copy(raw / VAL_VIDEO / "rgb/0004.png", raw / TRAIN_VIDEO / "rgb/0004.png")
        build_dataset(raw, output_directory, "--include", TRAIN_VIDEO)
    if change == "file size":
        write_user_file(scenes_directory / TRAIN_VIDEO / "rgb/000004.png")
    dataset = output_directory if change == "shards" else dataset_template
    options = ["colmap" if change == "format" else "tum", "--unit", "cm" if change == "unit" else "mm"]
    options += ["--include", f"{TRAIN_VIDEO}:0-5" if change == "frames" else TRAIN_VIDEO]
    options += ["--no-depth"] if change == "no depth" else []
    assert "--overwrite" in run_export(dataset, scenes_directory, *options, exit_code=1)
    run_export(dataset, scenes_directory, *options, "--overwrite")
    run_export(dataset, scenes_directory, *options)  # succeeds without --overwrite only if the scene is up to date
    run_export(dataset, tmp_path / "fresh", *options)
    assert hash_files(scenes_directory) == hash_files(tmp_path / "fresh")
