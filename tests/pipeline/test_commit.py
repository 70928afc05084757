"""Commits: the license, the dataset card, and files that the user added."""

import shutil
import tempfile
from pathlib import Path

import pytest

from c3vd_build import build
from c3vd_build.errors import OutputConflictError
from support.commands import build_dataset, run_cli
from support.constants import TEST_VIDEO, TRAIN_VIDEO, VAL_VIDEO, requires_linux
from support.files import flip_bit, hash_files, read_manifest, stat_files


def test_license_change_persists_without_raw_data_or_rewritten_shards(raw_directory, built_dataset):
    shard_stats = stat_files(built_dataset, "data/**/*")
    for name in (TRAIN_VIDEO, VAL_VIDEO, TEST_VIDEO):
        shutil.rmtree(raw_directory / name)
    build_dataset(raw_directory, built_dataset, "--license", "cc-by-nc-4.0")
    build_dataset(raw_directory, built_dataset)
    assert "license: cc-by-nc-4.0" in (built_dataset / "README.md").read_text()
    assert stat_files(built_dataset, "data/**/*") == shard_stats


def test_user_files_are_never_modified(raw_directory, built_dataset):
    user_paths = [
        built_dataset / "notes.txt",
        built_dataset / f"data/test/{TEST_VIDEO}/notes.txt",
        built_dataset / "trajectories/c1_cecum_t2_v1.txt",
    ]
    for path in user_paths:
        path.write_text("user content")
    (raw_directory / TEST_VIDEO).rename(raw_directory / "c1_cecum_t2_v1")
    with pytest.raises(OutputConflictError, match=r"c1_cecum_t2_v1\.txt"):
        build(raw_directory, built_dataset, workers=1, prune=True)
    includes = ["--include", TRAIN_VIDEO, "--include", VAL_VIDEO]
    build_dataset(raw_directory, built_dataset, "--prune", "--overwrite", "--stride", 2, *includes)
    assert [path.read_text() for path in user_paths] == ["user content"] * 3
    (built_dataset / "data/train/user.parquet").write_text("user content")
    assert "data/train/user.parquet" in build_dataset(raw_directory, built_dataset, exit_code=1)


def test_edited_card_is_kept_until_outdated_and_then_backed_up(raw_directory, built_dataset):
    card_path = built_dataset / "README.md"
    edited_text = card_path.read_text() + "\nAn added paragraph.\n"
    card_path.write_text(edited_text)
    build_dataset(raw_directory, built_dataset)
    run_cli("verify", built_dataset)
    assert card_path.read_text() == edited_text
    summary = build_dataset(raw_directory, built_dataset, "--prune", "--exclude", VAL_VIDEO)
    (backup_path,) = built_dataset.glob("README.edited-*.md")
    assert backup_path.name in summary
    assert backup_path.read_text() == edited_text


@requires_linux
def test_data_directory_may_be_symlink_to_other_device(raw_directory, output_directory, dataset_template):
    build_dataset(raw_directory, output_directory, "--include", TRAIN_VIDEO)
    with tempfile.TemporaryDirectory(dir="/dev/shm") as other_device:
        link_target = Path(shutil.move(output_directory / "data", other_device))
        (output_directory / "data").symlink_to(link_target)
        build_dataset(raw_directory, output_directory)
        assert hash_files(link_target) == hash_files(dataset_template / "data")
        assert "3 passed" in run_cli("verify", output_directory)


@pytest.mark.parametrize("corrupt_file", ["data/train/*/*", "trajectories/c1_cecum_t1_v1.txt"])
def test_corrupt_video_blocks_neither_later_batch_nor_remove(built_dataset, create_batch, corrupt_file):
    path = next(built_dataset.glob(corrupt_file))
    flip_bit(path, path.stat().st_size - 6)  # in a shard, the footer's length
    build_dataset(create_batch("c2_cecum_t1_v1"), built_dataset)
    run_cli("remove", built_dataset, "c1_cecum_t4_v1")
    assert set(read_manifest(built_dataset)["videos"]) == {"c1_cecum_t1_v1", "c1_rectum_t3_v1", "c2_cecum_t1_v1"}
