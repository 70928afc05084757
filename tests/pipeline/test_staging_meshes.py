"""The coverage mesh is stored byte for byte, regardless of its content."""

import gzip
import json
import shutil
import zipfile

import pytest

from support.commands import build_dataset, run_cli
from support.constants import TEST_VIDEO, TRAIN_VIDEO, VAL_VIDEO
from support.files import flip_bit, hash_files, read_manifest, stat_files, zip_directory

MESH_FILE = "coverage_mesh.obj"
STORED_MESH_PATH = f"meshes/{TRAIN_VIDEO}.obj.gz"


def read_stored_mesh(dataset_directory):
    return gzip.decompress((dataset_directory / STORED_MESH_PATH).read_bytes())


def build_without_meshes(raw_directory, output_directory):
    for path in raw_directory.glob(f"*/{MESH_FILE}"):
        path.unlink()
    build_dataset(raw_directory, output_directory)


def replace_video_with_zip(raw_directory):
    """Replace TRAIN_VIDEO's directory with an uncompressed zip file, and return its path."""
    video_directory = raw_directory / TRAIN_VIDEO
    zip_path = zip_directory(video_directory, raw_directory / f"{TRAIN_VIDEO}.zip", compression=zipfile.ZIP_STORED)
    shutil.rmtree(video_directory)
    return zip_path


def test_mesh_is_stored_and_verified_against_depth(raw_template, dataset_template):
    assert read_stored_mesh(dataset_template) == (raw_template / TRAIN_VIDEO / MESH_FILE).read_bytes()
    result = json.loads(run_cli("verify", dataset_template, "--json"))
    assert all(0 < video["mesh_mm"] < 0.2 for video in result["videos"].values())


def test_rerun_adds_mesh_without_converting_frames(raw_directory, output_directory, raw_template, dataset_template):
    build_without_meshes(raw_directory, output_directory)
    shard_stats = stat_files(output_directory, "data/**/*")
    for name in (TRAIN_VIDEO, VAL_VIDEO, TEST_VIDEO):
        shutil.copy(raw_template / name / MESH_FILE, raw_directory / name)
    assert " mesh " in build_dataset(raw_directory, output_directory, "--dry-run")
    assert " mesh " in build_dataset(raw_directory, output_directory)
    assert hash_files(output_directory) == hash_files(dataset_template)
    assert stat_files(output_directory, "data/**/*") == shard_stats
    assert " mesh " not in build_dataset(raw_directory, output_directory)


def test_rebuild_adds_mesh_to_each_video(raw_directory, output_directory, raw_template, dataset_template):
    build_without_meshes(raw_directory, output_directory)
    shard_stats = stat_files(output_directory, "data/**/*")
    # New modification times, as after extracting the zip files again.
    shutil.copytree(raw_template, raw_directory, dirs_exist_ok=True, copy_function=shutil.copyfile)
    build_dataset(raw_directory, output_directory)
    assert shard_stats.items().isdisjoint(stat_files(output_directory, "data/**/*").items())
    assert hash_files(output_directory) == hash_files(dataset_template)


def test_mesh_survives_rebuild_and_is_removed_with_video(raw_directory, built_dataset, raw_template):
    (raw_directory / TRAIN_VIDEO / MESH_FILE).unlink()
    build_dataset(raw_directory, built_dataset, "--stride", 2, "--overwrite")
    assert read_stored_mesh(built_dataset) == (raw_template / TRAIN_VIDEO / MESH_FILE).read_bytes()
    (built_dataset / STORED_MESH_PATH).unlink()
    output = build_dataset(raw_directory, built_dataset, exit_code=1)
    assert TRAIN_VIDEO in output
    assert " mesh" in output
    run_cli("remove", built_dataset, TRAIN_VIDEO, VAL_VIDEO)
    assert [path.name for path in built_dataset.glob("meshes/*")] == [f"{TEST_VIDEO}.obj.gz"]


def test_mesh_is_read_from_zip_if_directory_lacks_it(raw_directory, output_directory, dataset_template):
    zip_directory(raw_directory / TRAIN_VIDEO, raw_directory / f"{TRAIN_VIDEO}.zip", "wrapped/")
    (raw_directory / TRAIN_VIDEO / MESH_FILE).unlink()
    build_dataset(raw_directory, output_directory)
    assert hash_files(output_directory) == hash_files(dataset_template)


@pytest.mark.parametrize("byte_count", [10, 70_000_000])
def test_unparsable_or_large_mesh_is_stored(raw_directory, output_directory, byte_count):
    content = b"\xff" + bytes(byte_count)
    (raw_directory / TRAIN_VIDEO / MESH_FILE).write_bytes(content)
    replace_video_with_zip(raw_directory)
    build_dataset(raw_directory, output_directory, "--include", TRAIN_VIDEO)
    assert read_stored_mesh(output_directory) == content
    if byte_count == 10:  # parsing the large mesh is slow
        assert f"{TRAIN_VIDEO}.obj.gz" in run_cli("verify", output_directory)


def test_corrupt_mesh_is_error_but_video_is_built(raw_directory, output_directory):
    zip_path = replace_video_with_zip(raw_directory)
    with zipfile.ZipFile(zip_path) as archive:
        flip_bit(zip_path, archive.getinfo(MESH_FILE).header_offset + 500)
    assert MESH_FILE in build_dataset(raw_directory, output_directory, exit_code=1)
    videos = read_manifest(output_directory)["videos"]
    assert [name for name, video in videos.items() if not video["mesh"]] == [TRAIN_VIDEO]


def test_mesh_above_size_limit_is_rejected(raw_directory, output_directory):
    with (raw_directory / TRAIN_VIDEO / MESH_FILE).open("wb") as sparse_file:
        sparse_file.truncate(10**9 + 1)
    assert "1,000,000,000" in build_dataset(raw_directory, output_directory, exit_code=1)
