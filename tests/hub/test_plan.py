"""The files that a push uploads, and the conflicts that prevent it from losing remote data."""

import gzip
import re
import shlex

import pytest

import c3vd_build
from c3vd_build.errors import (
    OutputConflictError,
)
from fakes.hub import REPO_ID
from support.commands import build_dataset, run_cli
from support.constants import TEST_VIDEO, TRAIN_VIDEO, VAL_VIDEO
from support.files import hash_files
from support.hub_push import (
    assert_every_commit_complete,
    inject_on_request,
    run_push,
)


def assert_requires_overwrite(fake_hub, dataset_directory, *expected_values):
    """Assert that a push fails, naming `expected_values` on one line, and succeeds with --overwrite."""
    original_commit = fake_hub.refs["main"]
    output = run_push(fake_hub, dataset_directory, "--prune", exit_code=1)
    assert "--overwrite" in output
    assert any(all(value in line for value in expected_values) for line in output.splitlines()), output
    assert fake_hub.refs["main"] == original_commit
    run_push(fake_hub, dataset_directory, "--overwrite")
    assert fake_hub.read_file("manifest.json") == (dataset_directory / "manifest.json").read_bytes()
    assert set(fake_hub.get_files()) == set(hash_files(dataset_directory))


def test_different_settings_require_overwrite(fake_hub, raw_directory, built_dataset, tmp_path):
    run_push(fake_hub, built_dataset)
    build_dataset(raw_directory, tmp_path / "trial", "--size", 16)
    assert_requires_overwrite(fake_hub, tmp_path / "trial", "64x64", "16x16")


def test_different_camera_requires_overwrite(fake_hub, raw_directory, built_dataset, tmp_path):
    run_push(fake_hub, built_dataset)
    calibration = raw_directory / "camera_intrinsics.txt"
    calibration.write_text(re.sub(r"cx = (.*)", lambda cx: f"cx = {float(cx[1]) + 0.1}", calibration.read_text()))
    build_dataset(raw_directory, tmp_path / "trial")
    assert_requires_overwrite(fake_hub, tmp_path / "trial", TRAIN_VIDEO, "custom_")


@pytest.mark.parametrize(
    "splits",
    [
        {"train": [TRAIN_VIDEO, TEST_VIDEO], "val": [VAL_VIDEO]},
        {"train": [TRAIN_VIDEO], "val": [VAL_VIDEO], "test": [TEST_VIDEO]},
    ],
    ids=["a video moves", "no video moves"],
)
def test_different_splits_require_overwrite(fake_hub, raw_directory, built_dataset, tmp_path, splits):
    run_push(fake_hub, built_dataset)
    c3vd_build.build(raw_directory, tmp_path / "trial", size=64, workers=1, splits=splits)
    assert_requires_overwrite(fake_hub, tmp_path / "trial", "[splits]", "test")


def test_fewer_frames_require_overwrite(fake_hub, raw_directory, built_dataset):
    run_push(fake_hub, built_dataset)
    (raw_directory / TRAIN_VIDEO / "rgb/0009.png").unlink()
    build_dataset(raw_directory, built_dataset, "--overwrite")
    assert_requires_overwrite(fake_hub, built_dataset, TRAIN_VIDEO, " 9")


def test_removed_videos_are_deleted_only_with_prune(fake_hub, built_dataset):
    run_push(fake_hub, built_dataset)
    uploads = list(fake_hub.uploaded_oids)
    run_cli("remove", built_dataset, VAL_VIDEO)
    output = run_push(fake_hub, built_dataset, "--overwrite", exit_code=1)
    assert VAL_VIDEO in output and "--prune" in output
    assert "hf://" not in output  # a removed video needs no merge
    assert len(fake_hub.commit_operation_counts) == 1
    run_push(fake_hub, built_dataset, "--prune")
    assert set(fake_hub.get_files()) == set(hash_files(built_dataset)) and fake_hub.uploaded_oids == uploads
    assert_every_commit_complete(fake_hub)


@pytest.mark.parametrize("revision", ["main", "next"])
def test_suggested_command_merges_remote_only_videos(fake_hub, raw_directory, built_dataset, tmp_path, revision):
    local_dataset = tmp_path / "local dataset"
    revision_options = ["--revision", revision]
    run_push(fake_hub, built_dataset, *revision_options)
    uploads = list(fake_hub.uploaded_oids)
    build_dataset(raw_directory, local_dataset, "--include", TRAIN_VIDEO, "--include", VAL_VIDEO)
    run_cli("remove", local_dataset, VAL_VIDEO)
    output = run_push(fake_hub, local_dataset, *revision_options, exit_code=1)
    merge_conflict, merge_command, prune_conflict = re.split(r"c3vd-build (hf://.*)", output)
    assert TEST_VIDEO in merge_conflict and VAL_VIDEO not in merge_conflict
    assert VAL_VIDEO in prune_conflict and "--prune" in prune_conflict
    run_cli(*shlex.split(merge_command))
    output = run_push(fake_hub, local_dataset, *revision_options, exit_code=1)
    assert VAL_VIDEO in output and TEST_VIDEO not in output
    run_push(fake_hub, local_dataset, *revision_options, "--prune")
    assert set(fake_hub.get_files(revision)) == {path for path in hash_files(built_dataset) if VAL_VIDEO not in path}
    assert fake_hub.uploaded_oids == uploads


def test_mesh_is_pushed_and_its_loss_requires_overwrite(fake_hub, raw_directory, built_dataset, tmp_path):
    run_push(fake_hub, built_dataset)
    mesh_path = raw_directory / VAL_VIDEO / "coverage_mesh.obj"
    assert gzip.decompress(fake_hub.read_file(f"meshes/{VAL_VIDEO}.obj.gz")) == mesh_path.read_bytes()
    mesh_path.unlink()
    build_dataset(raw_directory, tmp_path / "trial")
    assert_requires_overwrite(fake_hub, tmp_path / "trial", VAL_VIDEO, "mesh")


def test_unrelated_repo_requires_overwrite_and_keeps_its_files(fake_hub, built_dataset):
    untracked_files = {"README.md": b"# Mine", "assets/mask-logo.png": b"logo"}
    fake_hub.commit_files(untracked_files)
    assert "assets/mask-logo.png" in run_push(fake_hub, built_dataset, "--prune", exit_code=1)
    assert not fake_hub.commit_operation_counts and not fake_hub.uploaded_oids
    run_push(fake_hub, built_dataset, "--overwrite", "--prune")
    assert set(untracked_files.values()) < {fake_hub.read_file(path) for path in fake_hub.get_files()}


def test_untracked_files_are_neither_replaced_nor_loaded(fake_hub, raw_directory, output_directory):
    build_dataset(raw_directory, output_directory, "--include", TRAIN_VIDEO)
    run_push(fake_hub, output_directory)
    build_dataset(raw_directory, output_directory, "--include", "*")
    fake_hub.commit_files({f"trajectories/{VAL_VIDEO}.txt": b"mine"})
    assert f"trajectories/{VAL_VIDEO}.txt" in run_push(fake_hub, output_directory, exit_code=1)
    fake_hub.commit_files({"data/train/mine.parquet": b"mine"})
    assert "data/train/mine.parquet" in run_push(fake_hub, output_directory, "--overwrite", "--prune", exit_code=1)
    assert len(fake_hub.commit_operation_counts) == 1


def test_concurrent_commit_is_not_replaced(fake_hub, built_dataset, sleep_durations):
    fake_hub.error_injectors = [
        inject_on_request(1, "/commit/", lambda: fake_hub.commit_files({"README.md": b"# Mine"}))
    ]
    assert "--overwrite" in run_push(fake_hub, built_dataset, exit_code=1)
    assert fake_hub.read_file("README.md") == b"# Mine" and not fake_hub.commit_operation_counts


@pytest.mark.parametrize("fake_hub", [False, True], ids=["lfs", "xet"], indirect=True)
def test_files_with_same_size_and_different_content_are_uploaded(fake_hub, built_dataset):
    run_push(fake_hub, built_dataset)
    expected_files = fake_hub.get_files()
    shard, text = f"data/train/{TRAIN_VIDEO}/shard-00000.parquet", f"trajectories/{TRAIN_VIDEO}.txt"
    other_hash = (
        {"xetHash": "1" * 64} if fake_hub.use_xet else {"lfs": expected_files[shard]["lfs"] | {"oid": "1" * 64}}
    )
    fake_hub.commit_files({text: fake_hub.read_file(text)[::-1]})
    fake_hub.get_files()[shard] = expected_files[shard] | other_hash
    report = c3vd_build.push(built_dataset, REPO_ID)
    assert {file.path for file in report.to_send} == {shard, text}
    assert fake_hub.get_files() == expected_files


def test_card_edited_on_hub_is_preserved(fake_hub, raw_directory, output_directory):
    build_dataset(raw_directory, output_directory, "--include", TRAIN_VIDEO)
    run_push(fake_hub, output_directory)
    edited = fake_hub.read_file("README.md").replace(b"## Usage", b"Our own words.\n\n## Usage")
    fake_hub.commit_files({"README.md": edited})
    assert "README.md" in run_push(fake_hub, output_directory)
    assert "README.md" in run_push(fake_hub, output_directory, "--overwrite")
    assert fake_hub.read_file("README.md") == edited
    build_dataset(raw_directory, output_directory, "--include", "*")
    assert "README.edited-" in run_push(fake_hub, output_directory)
    assert [fake_hub.read_file(path) for path in fake_hub.get_files() if "edited" in path] == [edited]
    assert b"data/val" in fake_hub.read_file("README.md")


def test_conflict_names_keywords_for_python_caller(fake_hub, raw_directory, built_dataset, tmp_path):
    run_push(fake_hub, built_dataset)
    build_dataset(raw_directory, tmp_path / "trial", "--size", 16, "--include", TRAIN_VIDEO)
    with pytest.raises(OutputConflictError) as raised:
        c3vd_build.push(tmp_path / "trial", REPO_ID)
    assert "overwrite=True" in raised.value.message and "prune=True" in raised.value.message
    assert "revision=" in raised.value.hint
