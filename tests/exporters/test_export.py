"""The `export` function: its arguments, results and workers, and behavior common to all formats."""

import json
import shlex
from pathlib import Path
from pkgutil import resolve_name

import pytest

from c3vd_build import export
from c3vd_build.errors import BadSettings, C3VDError, CorruptDatasetError, OutputConflictError
from c3vd_build.exporters import FORMATS, writer
from c3vd_build.utils import executors
from exporters.scene_helpers import (
    read_point_cloud,
)
from support.commands import build_dataset, run_cli
from support.constants import TEST_VIDEO, TRAIN_VIDEO, VAL_VIDEO
from support.files import hash_files, read_shard


@pytest.fixture
def two_workers(monkeypatch):
    """Split a scene of ten frames into four jobs for two workers."""
    monkeypatch.setattr(writer, "_FRAMES_PER_JOB", 3)
    monkeypatch.setattr(writer, "_MIN_FRAMES_PER_WORKER", 1)
    monkeypatch.setattr(executors, "count_usable_cores", lambda: 2)


def corrupt_train_image(dataset_directory, column):
    """Flip one bit of an image in the train shard, and return the shard's path."""
    (shard_path,) = dataset_directory.glob("data/train/*/*")
    image = read_shard(shard_path)[column][3]["bytes"].as_py()
    corrupt_image = image[:900] + bytes([image[900] ^ 1]) + image[901:]
    shard_path.write_bytes(shard_path.read_bytes().replace(image, corrupt_image))
    return shard_path


def test_function_matches_command_and_reports_directories(dataset_template, tmp_path):
    first_result = export(str(dataset_template), str(tmp_path / "a"), format="tum", unit="cm", split="train")
    assert (first_result.written, first_result.already_there, first_result.notes) == (
        [tmp_path / "a" / TRAIN_VIDEO],
        [],
        [],
    )
    assert "6553.5" in first_result.advice
    second_result = export(dataset_template, tmp_path / "a", "tum", unit="cm", include=["c1_*", "c9_*"])
    assert ([path.name for path in second_result.written], second_result.already_there) == (
        [VAL_VIDEO, TEST_VIDEO],
        first_result.written,
    )
    assert "c9_*" in second_result.notes[0]
    run_cli("export", dataset_template, tmp_path / "b", "--format", "tum", "--unit", "cm")
    assert hash_files(tmp_path / "a") == hash_files(tmp_path / "b")


@pytest.mark.parametrize(
    ("arguments", "error_type", "pattern"),
    [
        ({"format": "COLMAP"}, BadSettings, "'COLMAP'.*colmap, "),
        ({"unit": "km"}, BadSettings, "'km'.*m, cm, mm"),
        ({"format": "nerfstudio", "unit": "mm"}, BadSettings, "nerfstudio.*unit='mm'"),
        ({"format": "endogslam", "no_depth": True}, BadSettings, "endogslam.*no_depth=True"),
        ({"split": "tset"}, C3VDError, "tset"),
        ({"include": "absent_video"}, C3VDError, "absent_video"),
        ({"out": "no/such"}, C3VDError, "no.such"),
        ({"dest": __file__}, OutputConflictError, Path(__file__).name),
    ],
)
def test_invalid_argument_is_named_and_nothing_is_written(dataset_template, tmp_path, arguments, error_type, pattern):
    with pytest.raises(error_type, match=pattern):
        export(**{"out": dataset_template, "dest": tmp_path / "scenes", "format": "tum"} | arguments)
    assert not (tmp_path / "scenes").exists()


def test_hints_spell_options_for_the_caller(dataset_template, tmp_path):
    advice = export(dataset_template, tmp_path, "tum", include=TRAIN_VIDEO).advice
    assert "unit='cm'" in advice and "no_depth=True" in advice
    with pytest.raises(OutputConflictError) as raised:
        export(dataset_template, tmp_path, "colmap")
    assert "overwrite=True" in raised.value.hint
    assert "--overwrite" in run_cli("export", dataset_template, tmp_path, "--format", "colmap", exit_code=1)


def test_each_format_has_unique_record_name():
    exporter_classes = [resolve_name(f"c3vd_build.exporters.{location}") for location in FORMATS.values()]
    assert len({exporter_class.record_name for exporter_class in exporter_classes}) == len(FORMATS)


def test_suggested_command_makes_fisheye_dataset_exportable(fisheye_template, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    output = run_cli("export", fisheye_template, "scenes", "--format", "tum", exit_code=1)
    run_cli(*shlex.split(output.rpartition("c3vd-build ")[2]), "--size", 64, "--workers", 1, "--include", TRAIN_VIDEO)
    run_cli("export", "NEW", "scenes", "--format", "tum")
    assert (tmp_path / "scenes" / TRAIN_VIDEO / "mesh.ply").exists()


@pytest.mark.parametrize("format_name", FORMATS)
def test_every_format_has_mask_points_and_only_complete_frames(raw_directory, output_directory, tmp_path, format_name):
    (raw_directory / TRAIN_VIDEO / "depth/0004_depth.tiff").unlink()
    build_dataset(raw_directory, output_directory, "--fov", 120, "--include", TRAIN_VIDEO)
    assert "1 frame" in run_cli("export", output_directory, tmp_path / "scenes", "--format", format_name)
    scene = tmp_path / "scenes" / TRAIN_VIDEO
    assert (scene / "mask.png").read_bytes() == next(output_directory.glob("assets/mask-*")).read_bytes()
    assert len(read_point_cloud(scene / "points.ply")[0]) > 1000
    expected_frames = [0, 1, 2, 3, 5, 6, 7, 8, 9] * (1 if format_name == "3dgs" else 2)  # color and depth
    assert sorted(int(path.stem) for path in scene.glob("*/0000*")) == sorted(expected_frames)


@pytest.mark.parametrize("format_name", ["colmap", "3dgs", "nerfstudio", "tum"])
def test_no_depth_matches_scene_of_video_without_depth(
    extreme_depth_dataset, dataset_without_depth, tmp_path, format_name
):
    run_cli("export", extreme_depth_dataset, tmp_path / "a", "--format", format_name)
    assert (tmp_path / "a" / TRAIN_VIDEO / "mesh.ply").exists()
    run_cli("export", extreme_depth_dataset, tmp_path / "a", "--format", format_name, "--no-depth", "--overwrite")
    assert TRAIN_VIDEO in run_cli("export", dataset_without_depth, tmp_path / "b", "--format", format_name)
    files = hash_files(tmp_path / "a" / TRAIN_VIDEO, "**/[!.]*")
    assert files == hash_files(tmp_path / "b" / TRAIN_VIDEO, "**/[!.]*")
    assert [path for path in files if "depth" in path or path.endswith(".ply")] == ["random_points.ply"]
    if format_name == "nerfstudio":
        transforms = json.loads((tmp_path / "a" / TRAIN_VIDEO / "transforms.json").read_text())
        assert transforms["ply_file_path"] in files and "depth_file_path" not in transforms["frames"][0]


@pytest.mark.parametrize("format_name", FORMATS)
@pytest.mark.parametrize("column", ["rgb_curr", "depth"])
def test_export_rejects_corrupt_shard(built_dataset, tmp_path, format_name, column):
    shard_path = corrupt_train_image(built_dataset, column)
    output = run_cli("export", built_dataset, tmp_path / "scenes", "--format", format_name, exit_code=1)
    assert str(shard_path) in output
    assert not (tmp_path / "scenes" / TRAIN_VIDEO).exists()


def test_output_is_independent_of_workers_and_progress_advances(dataset_template, tmp_path, request):
    export(dataset_template, tmp_path / "one", "3dgs")
    request.getfixturevalue("two_workers")
    progress_calls = []
    export(dataset_template, tmp_path / "two", "3dgs", progress=lambda *counts: progress_calls.append(counts))
    assert hash_files(tmp_path / "one") == hash_files(tmp_path / "two")
    assert progress_calls[:6] == [(0, 30), (3, 30), (6, 30), (9, 30), (10, 30), (13, 30)] and progress_calls[-1] == (
        30,
        30,
    )


def test_worker_error_propagates_and_leaves_no_files(built_dataset, tmp_path, two_workers):
    shard_path = corrupt_train_image(built_dataset, "depth")
    with pytest.raises(CorruptDatasetError, match=shard_path.name):
        export(built_dataset, tmp_path / "scenes", "tum", include=TRAIN_VIDEO)
    assert not list((tmp_path / "scenes").iterdir())
