"""Rejection of an inconsistent or oversized manifest."""

import json
from functools import reduce
from operator import getitem

import pytest

from c3vd_build import ClipDataset, FrameDataset, Scorer, TripletDataset
from c3vd_build.errors import CorruptDatasetError
from support.commands import run_cli
from support.constants import TRAIN_VIDEO
from support.files import hash_files, read_manifest

BILLION_FRAMES = "0-999999999"


def write_edited_manifest(source_directory, output_directory, key, value):
    """Set the dotted `key`, whose first part may be "video" or "camera" for an entry of that table."""
    manifest = read_manifest(source_directory)
    video = manifest["videos"][TRAIN_VIDEO]
    entries = {"video": video, "camera": manifest["cameras"][video["camera"]]}
    *parent_keys, last_key = [int(part) if part.isdigit() else part for part in key.split(".")]
    parent = reduce(getitem, parent_keys, manifest | entries) if parent_keys else manifest
    parent[last_key] = value
    (output_directory / "manifest.json").write_text(json.dumps(manifest))


@pytest.mark.parametrize(
    ("key", "value", "expected_text"),
    [
        ("video.camera", "absent", "absent"),
        ("video.shards", [], "shards"),
        ("video.parts", [], "split"),
        ("video.parts", [{"split": "train", "first": 5, "last": 4}], "parts"),
        ("video.split", "absent", "absent"),
        ("video.rows", 9, "rows"),
        ("video.found", {}, "found"),
        ("video.found.depth", 10**9, "found.depth"),
        ("video.frames.colour", BILLION_FRAMES, "frames.colour"),
        ("video.frames.colour", "0-10", "frame 10"),
        ("video.frames.colour", "", "frames.colour"),
        ("video.frames.depth", "0-999999999, 999999999-0", "frames.depth"),
        ("video.frames.depth", "3, 2", "frames.depth"),
        ("video.missing.depth", {"count": 1, "numbers": BILLION_FRAMES}, "missing.depth"),
        ("video.unreadable.pose", {"count": 1, "numbers": BILLION_FRAMES}, "unreadable.pose"),
        ("video.resized_from", [[10**6, 10**6]], "resized_from"),
        ("video.shards.0.frames", BILLION_FRAMES, "shard-00000"),
        ("video.shards.0.frames", "", "shard-00000"),
        ("video.shards.0.bytes", -1, "shard-00000"),
        ("video.shards.0.path", "data/val/a/shard-00000.parquet", "'val'"),
        ("video.neighbour_shards.0.rows", 10**9, "shard-00000"),
        ("camera.fisheye.width", 10**6, "fisheye"),
        ("camera.fisheye.c", 0, "fisheye"),
        ("camera.view", None, "view"),
        ("camera.view.width", 10**6, "view"),
        ("camera.view.fov_degrees", 0, "fov_degrees"),
        ("settings.stride", 0, "stride"),
        ("settings.source_fps", 0, "source_fps"),
        ("settings.size", [10**6, 10**6], "size"),
        ("settings.view", "fisheye", "view"),
        ("chosen_step", 0, "step"),
        ("splits", {}, "'train'"),
        ("splits.train.rows", 10**12, "splits.train"),
        ("split_patterns", {}, "'train'"),
        ("videos", {}, "videos"),
    ],
)
def test_error_names_file_and_key(dataset_template, tmp_path, key, value, expected_text):
    write_edited_manifest(dataset_template, tmp_path, key, value)
    with pytest.raises(CorruptDatasetError) as raised:
        FrameDataset(tmp_path)
    path, _, reason = raised.value.message.partition(" ")
    assert path == str(tmp_path / "manifest.json") and expected_text in reason


@pytest.mark.parametrize(
    ("key", "value"), [("video.camera", "absent"), ("video.shards", []), ("video.frames.colour", BILLION_FRAMES)]
)
def test_every_command_and_loader_rejects_manifest(built_dataset, raw_directory, tmp_path, key, value):
    write_edited_manifest(built_dataset, built_dataset, key, value)
    hashes = hash_files(built_dataset)
    for open_dataset in (FrameDataset, TripletDataset, ClipDataset, Scorer):
        with pytest.raises(CorruptDatasetError):
            open_dataset(built_dataset)
    for arguments in (
        ["info", built_dataset],
        ["verify", built_dataset],
        ["preview", built_dataset, "--output", tmp_path / "page.html"],
        ["export", built_dataset, tmp_path / "scenes", "--format", "tum"],
        ["evaluate", built_dataset, tmp_path],
        ["remove", built_dataset, TRAIN_VIDEO],
        [built_dataset, tmp_path / "derived"],
        [raw_directory, built_dataset],
    ):
        assert "manifest.json" in run_cli(*arguments, exit_code=1)
    assert hash_files(built_dataset) == hashes


def test_deeply_nested_json_is_rejected(tmp_path):
    (tmp_path / "manifest.json").write_text('{"videos":' + "[" * 10**6)
    with pytest.raises(CorruptDatasetError):
        FrameDataset(tmp_path)


@pytest.mark.parametrize("is_manifest_staged", [False, True])
def test_journal_that_deletes_listed_file_is_rejected(built_dataset, raw_directory, is_manifest_staged):
    shard_path = read_manifest(built_dataset)["videos"][TRAIN_VIDEO]["shards"][0]["path"]
    moves = []
    if is_manifest_staged:
        (built_dataset / ".c3vd-build/outbox").mkdir(exist_ok=True)
        (built_dataset / "manifest.json").rename(built_dataset / ".c3vd-build/outbox/0")
        moves.append([".c3vd-build/outbox/0", "manifest.json"])
    (built_dataset / ".c3vd-build/journal.json").write_text(json.dumps({"moves": moves, "deletions": [shard_path]}))
    hashes = hash_files(built_dataset)
    assert "journal.json" in run_cli(raw_directory, built_dataset, exit_code=1)
    assert hash_files(built_dataset) == hashes


@pytest.mark.parametrize("first_pose_frame", [-1, 1, 5, 10**9])
def test_wrong_first_pose_frame_is_manifest_error(built_dataset, tmp_path, first_pose_frame):
    write_edited_manifest(built_dataset, built_dataset, "video.first_pose_frame", first_pose_frame)
    output = run_cli(built_dataset, tmp_path / "derived", "--skip-bad", "--layout", "frames", exit_code=1)
    assert "manifest.json" in output and "first_pose_frame" in output


def test_hint_names_backup_manifest_only_if_it_matches_the_files(built_dataset):
    backup_path = built_dataset / ".c3vd-build/manifest.json"
    shard_path = built_dataset / read_manifest(built_dataset)["videos"][TRAIN_VIDEO]["shards"][0]["path"]
    (built_dataset / "manifest.json").write_text("{")
    assert str(backup_path) in run_cli("info", built_dataset, exit_code=1)
    (built_dataset / "manifest.json").write_bytes(backup_path.read_bytes())
    run_cli("verify", built_dataset)

    (built_dataset / "manifest.json").write_text("{")
    shard_path.unlink()
    assert str(backup_path) not in run_cli("info", built_dataset, exit_code=1)
    backup_path.write_text("{")
    assert str(backup_path) not in run_cli("info", built_dataset, exit_code=1)


@pytest.mark.parametrize("key", ["video.shards.0.path", "video.frames.depth", "video.camera"])
def test_malformed_string_error_has_key_and_no_regex(dataset_template, tmp_path, key):
    write_edited_manifest(dataset_template, tmp_path, key, "../a")
    output = run_cli("info", tmp_path, exit_code=1)
    assert key.split(".")[1] in output and "regex" not in output and "^" not in output
