"""Updating an existing dataset: which videos are rebuilt, kept and dropped."""

import shutil

import pytest

from c3vd_build import build
from c3vd_build.errors import CorruptDatasetError, OutputConflictError
from c3vd_build.pipeline.selection import Reason
from support.commands import build_dataset, run_cli, run_suggested_command
from support.constants import TEST_VIDEO, TRAIN_VIDEO, VAL_VIDEO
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


def read_first_pose(dataset_directory, video):
    return read_rows(dataset_directory, video)[0]["pose_curr2next"]


def test_rerun_from_moved_source_rewrites_nothing(raw_directory, built_dataset):
    original_stats = stat_files(built_dataset, "[!.]*") | stat_files(built_dataset, "[!.]*/**/*")
    moved_directory = raw_directory.rename(raw_directory.with_name("moved"))
    assert len(build(moved_directory, built_dataset, workers=1).changes.unchanged) == 3
    assert original_stats.items() <= stat_files(built_dataset).items()


def test_batched_build_equals_single_build(raw_directory, output_directory, dataset_template, tmp_path):
    for name in (TRAIN_VIDEO, VAL_VIDEO, TEST_VIDEO):
        (raw_directory / name).rename(tmp_path / name)
    for name in (TEST_VIDEO, TRAIN_VIDEO, VAL_VIDEO):
        (tmp_path / name).rename(raw_directory / name)
        summary = build_dataset(raw_directory, output_directory)
        shutil.rmtree(raw_directory / name)
    assert "2 videos" in summary  # kept from the earlier batches
    assert "--prune" not in summary
    assert hash_files(output_directory) == hash_files(dataset_template)


def test_only_changed_video_is_rebuilt(raw_directory, built_dataset):
    other_shards = stat_files(built_dataset, "data/[vt][ae]*/**/*")
    original_pose = read_first_pose(built_dataset, TRAIN_VIDEO)
    write_raw_poses(raw_directory / TRAIN_VIDEO, read_raw_poses(raw_directory / VAL_VIDEO))
    assert build(raw_directory, built_dataset, workers=1, trust_poses=True).built == [TRAIN_VIDEO]
    assert read_first_pose(built_dataset, TRAIN_VIDEO) == read_first_pose(built_dataset, VAL_VIDEO) != original_pose
    assert stat_files(built_dataset, "data/[vt][ae]*/**/*") == other_shards


def test_failed_rebuild_keeps_stored_shards(raw_directory, built_dataset, dataset_template):
    (raw_directory / TRAIN_VIDEO / "rgb/0008.png").write_text("corrupt")
    build_dataset(raw_directory, built_dataset, "--prune", exit_code=1)
    assert "--overwrite" in build_dataset(raw_directory, built_dataset, "--skip-bad")
    assert hash_files(built_dataset) == hash_files(dataset_template)


@pytest.mark.parametrize("deleted_pattern", ["rgb/000[6-9].png", "depth/*", "occlusions/0003*", "pose.txt"])
def test_incomplete_source_replaces_video_only_with_overwrite(
    raw_directory, built_dataset, dataset_template, tmp_path, deleted_pattern
):
    for path in (raw_directory / TRAIN_VIDEO).glob(deleted_pattern):
        path.unlink()
    assert "--overwrite" in build_dataset(raw_directory, built_dataset, "--prune")
    assert hash_files(built_dataset) == hash_files(dataset_template)
    build_dataset(raw_directory, built_dataset, "--overwrite")
    build_dataset(raw_directory, tmp_path / "expected")
    assert hash_files(built_dataset) == hash_files(tmp_path / "expected") != hash_files(dataset_template)


def test_source_without_rows_keeps_stored_rows(raw_directory, built_dataset, dataset_template):
    shutil.rmtree(raw_directory / TRAIN_VIDEO / "rgb")
    assert f"\n{TRAIN_VIDEO}: " in build_dataset(raw_directory, built_dataset, "--prune")
    assert hash_files(built_dataset) == hash_files(dataset_template)


def test_equal_count_of_different_frames_does_not_replace_stored_frames(raw_directory, output_directory, raw_template):
    for path in (raw_directory / TRAIN_VIDEO).glob("*/000[5-9]*"):
        path.unlink()
    build_dataset(raw_directory, output_directory)
    shutil.copytree(raw_template / TRAIN_VIDEO, raw_directory / TRAIN_VIDEO, dirs_exist_ok=True)
    for path in (raw_directory / TRAIN_VIDEO).glob("*/000[0-4]*"):
        path.unlink()
    decision = build(raw_directory, output_directory, workers=1).changes.decisions[TRAIN_VIDEO]
    assert decision.reason is Reason.WOULD_LOSE_DATA
    assert "0-4" in decision.detail
    assert read_frame_indices(output_directory) == [1, 2, 3]


def test_repaired_zip_is_rebuilt_with_skip_bad(raw_directory, output_directory, dataset_template):
    zip_path = zip_directory(raw_directory / TRAIN_VIDEO, raw_directory / f"{TRAIN_VIDEO}.zip")
    shutil.rmtree(raw_directory / TRAIN_VIDEO)
    valid_content = zip_path.read_bytes()
    offset = valid_content.index(b"rgb/0004.png") + 500
    zip_path.write_bytes(valid_content[:offset] + bytes(50) + valid_content[offset + 50 :])
    assert "3 rows" in build_dataset(raw_directory, output_directory, "--skip-bad")
    assert read_frame_indices(output_directory) == [1, 2, 6, 7, 8]
    zip_path.write_bytes(valid_content)
    build_dataset(raw_directory, output_directory, "--skip-bad")
    assert hash_files(output_directory) == hash_files(dataset_template)


def test_prune_drops_absent_and_unselected_videos(raw_directory, built_dataset, tmp_path):
    shutil.rmtree(raw_directory / TEST_VIDEO)
    options = ["--prune", "--include", TRAIN_VIDEO]
    assert f"{VAL_VIDEO}, {TEST_VIDEO}" in build_dataset(raw_directory, built_dataset, *options, "--dry-run")
    assert len(read_manifest(built_dataset)["videos"]) == 3
    build_dataset(raw_directory, built_dataset, *options)
    build_dataset(raw_directory, tmp_path / "expected", "--include", TRAIN_VIDEO)
    assert hash_files(built_dataset) == hash_files(tmp_path / "expected")
    assert not (built_dataset / "data/test").exists()


def test_prune_drops_nothing_if_source_is_empty_or_unreadable(raw_directory, built_dataset, dataset_template, tmp_path):
    (tmp_path / "empty").mkdir()
    build_dataset(tmp_path / "empty", built_dataset, "--prune", exit_code=1)
    shutil.rmtree(raw_directory / TEST_VIDEO)
    (raw_directory / "rest.zip").write_text("truncated")
    assert "--prune" in build_dataset(raw_directory, built_dataset, "--prune")
    (note,) = build(raw_directory, built_dataset, workers=1, prune=True).notes
    assert "prune=True" in note
    assert hash_files(built_dataset, "data/**/*") == hash_files(dataset_template, "data/**/*")


@pytest.mark.parametrize(
    ("options", "difference"),
    [
        (["--stride", 2], "stride: 1 -> 2"),
        (["--size", "48x32"], "size: 64x64 -> 48x32"),
        (["--fov", 120], "fov: auto -> 120"),
        (["--config", "segment-holdout"], f"{VAL_VIDEO}: val -> train"),
    ],
)
def test_different_settings_require_overwrite(
    raw_directory, built_dataset, dataset_template, tmp_path, options, difference
):
    output = build_dataset(raw_directory, built_dataset, *options, exit_code=1)
    assert difference in output
    assert "--overwrite" in output
    assert hash_files(built_dataset) == hash_files(dataset_template)
    build_dataset(raw_directory, built_dataset, *options, "--overwrite")
    build_dataset(raw_directory, tmp_path / "expected", *options)
    assert hash_files(built_dataset) == hash_files(tmp_path / "expected")
    run_cli(raw_directory, built_dataset, "--overwrite")
    assert hash_files(built_dataset) == hash_files(tmp_path / "expected")
    build_dataset(raw_directory, built_dataset, "--overwrite", "--config", "default")
    assert hash_files(built_dataset) == hash_files(dataset_template)


def test_settings_conflict_hint_names_keyword_in_python(raw_directory, built_dataset):
    with pytest.raises(OutputConflictError, match="stride") as exception_info:
        build(raw_directory, built_dataset, stride=2)
    assert "overwrite=True" in exception_info.value.hint


def test_different_intrinsics_are_rejected(raw_directory, built_dataset, tmp_path):
    original_path = raw_directory / "camera_intrinsics.txt"
    modified_path = tmp_path / "modified.txt"
    modified_path.write_text(original_path.read_text().replace("135.1", "136"))
    with pytest.raises(OutputConflictError, match=f"intrinsics.*{TRAIN_VIDEO}"):
        build(raw_directory, built_dataset, workers=1, intrinsics=modified_path)
    assert build(raw_directory, built_dataset, workers=1, intrinsics=original_path).built == []


def test_overwrite_keeps_video_without_raw_data(raw_directory, built_dataset, dataset_template):
    shutil.rmtree(raw_directory / TEST_VIDEO)
    output = build_dataset(raw_directory, built_dataset, "--stride", 2, "--overwrite", exit_code=1)
    assert hash_files(built_dataset) == hash_files(dataset_template)
    run_suggested_command(output)
    build_dataset(raw_directory, built_dataset, "--stride", 2, "--overwrite")
    strides = {(row["sequence"], row["frame_stride"]) for row in read_rows(built_dataset)}
    assert strides == {(TRAIN_VIDEO, 2), (VAL_VIDEO, 2)}


def test_failed_overwrite_keeps_dataset_and_staged_shards(raw_directory, built_dataset, dataset_template, raw_template):
    (raw_directory / VAL_VIDEO / "rgb/0004.png").write_text("corrupt")
    with pytest.raises(OutputConflictError, match=VAL_VIDEO):
        build(raw_directory, built_dataset, workers=1, stride=2, overwrite=True)
    assert hash_files(built_dataset) == hash_files(dataset_template)
    staged_stats = set(stat_files(built_dataset, f".c3vd-build/work/{TRAIN_VIDEO}/*/*.shard").values())
    shutil.copy(raw_template / VAL_VIDEO / "rgb/0004.png", raw_directory / VAL_VIDEO / "rgb")
    build_dataset(raw_directory, built_dataset, "--stride", 2, "--overwrite")
    assert set(stat_files(built_dataset, "data/train/*/*").values()) == staged_stats


@pytest.mark.parametrize(
    "deleted_pattern",
    [
        "data/val/*/*",
        "frames/val/*/*",
        "trajectories/*",
        "assets/*",
        "README.md",
        "manifest.json",
        ".c3vd-build/state.json",
    ],
)
def test_deleted_file_is_regenerated(raw_directory, built_dataset, dataset_template, deleted_pattern):
    next(built_dataset.glob(deleted_pattern)).unlink()
    build_dataset(raw_directory, built_dataset)
    assert hash_files(built_dataset) == hash_files(dataset_template)


def test_deleted_shard_without_raw_data_is_error(raw_directory, output_directory):
    build_dataset(raw_directory, output_directory, "--shard-rows", 4)
    shutil.rmtree(raw_directory / VAL_VIDEO)
    shard_path = next(output_directory.glob("data/val/*/*"))
    shard_path.unlink()
    with pytest.raises(CorruptDatasetError, match=shard_path.name):
        build(raw_directory, output_directory, workers=1, shard_rows=4)
    shutil.rmtree(output_directory / "data/val" / VAL_VIDEO)
    assert VAL_VIDEO in run_suggested_command(build_dataset(raw_directory, output_directory, exit_code=1))
    run_cli("verify", output_directory)
    assert read_frame_indices(output_directory) == list(range(1, 9))


def test_moved_split_directory_is_not_dropped(raw_directory, built_dataset, dataset_template, tmp_path):
    shutil.rmtree(raw_directory / VAL_VIDEO)
    (built_dataset / "data/val").rename(tmp_path / "val")
    output = build_dataset(raw_directory, built_dataset, exit_code=1)
    assert f"c3vd-build remove {built_dataset} {VAL_VIDEO}" in output
    (tmp_path / "val").rename(built_dataset / "data/val")
    assert hash_files(built_dataset) == hash_files(dataset_template)
