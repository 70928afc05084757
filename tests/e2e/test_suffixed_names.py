"""Patterns and videos whose C3VD name has a suffix."""

import re
import shlex

import pytest

from c3vd_build import FrameDataset
from support.commands import build_dataset, run_cli
from support.constants import TRAIN_VIDEO, VAL_VIDEO
from support.files import hash_files, read_manifest

BASE_VIDEO = "c1_sigmoid1_t4_v3"  # misaligned
SUFFIXED_VIDEO = f"{BASE_VIDEO}_s1"


def get_splits(root):
    return {name: video["split"] for name, video in read_manifest(root)["videos"].items()}


def test_well_aligned_excludes_suffixed_video_in_loader_and_build(create_batch, output_directory, tmp_path):
    batch = create_batch(TRAIN_VIDEO, SUFFIXED_VIDEO)
    build_dataset(batch, output_directory)
    items = FrameDataset(output_directory, None, config="well-aligned", columns=[])
    assert {item["sequence"] for item in items} == {TRAIN_VIDEO}
    build_dataset(batch, tmp_path / "aligned", "--config", "well-aligned")
    assert list(get_splits(tmp_path / "aligned")) == [TRAIN_VIDEO]
    assert SUFFIXED_VIDEO not in (tmp_path / "aligned/manifest.json").read_text()


def test_suffixed_video_takes_split_of_base_name_unless_named(create_batch, output_directory, tmp_path):
    config_path = tmp_path / "splits.toml"
    config_path.write_text(f'[splits]\ntest = ["c0_transverse_t1_v1", "*_v3"]\ntrain = ["{BASE_VIDEO}_s2"]')
    batch = create_batch("trans_t1_a_s1", SUFFIXED_VIDEO, f"{BASE_VIDEO}_s2")
    build_dataset(batch, output_directory, "--config", config_path, "--include", "*")
    assert get_splits(output_directory) == {
        "trans_t1_a_s1": "test",
        SUFFIXED_VIDEO: "test",
        f"{BASE_VIDEO}_s2": "train",
    }


@pytest.mark.parametrize("uses_prune", [False, True])
def test_removal_keeps_suffixed_video(create_batch, output_directory, uses_prune):
    batch = create_batch(TRAIN_VIDEO, BASE_VIDEO, SUFFIXED_VIDEO)
    build_dataset(batch, output_directory)
    if uses_prune:
        output = build_dataset(batch, output_directory, "--prune", "--exclude", BASE_VIDEO)
    else:
        output = run_cli("remove", output_directory, BASE_VIDEO)
    assert list(get_splits(output_directory)) == [TRAIN_VIDEO, SUFFIXED_VIDEO]
    assert SUFFIXED_VIDEO in output


def test_hint_replaces_only_the_video_that_it_names(create_batch, raw_template, output_directory, tmp_path):
    build_dataset(create_batch(BASE_VIDEO, SUFFIXED_VIDEO), output_directory)
    batch = create_batch()
    for name in (BASE_VIDEO, SUFFIXED_VIDEO):
        (batch / name).symlink_to(raw_template / VAL_VIDEO)
    build_dataset(batch, tmp_path / "other")
    hashes = hash_files(output_directory, "data/**/*")

    output = build_dataset(tmp_path / "other", output_directory, exit_code=1)
    options = shlex.split(re.search(r"--overwrite --include \S+", output)[0])
    build_dataset(tmp_path / "other", output_directory, *options)
    changed_files = hash_files(output_directory, "data/**/*").items() - hashes.items()
    assert {path.split("/")[2] for path, _ in changed_files} == {BASE_VIDEO}


def test_removal_does_not_exclude_suffixed_video_of_later_batch(create_batch, output_directory):
    build_dataset(create_batch(TRAIN_VIDEO, BASE_VIDEO), output_directory)
    run_cli("remove", output_directory, BASE_VIDEO)
    build_dataset(create_batch(BASE_VIDEO, SUFFIXED_VIDEO), output_directory)
    assert list(get_splits(output_directory)) == [TRAIN_VIDEO, SUFFIXED_VIDEO]


def test_including_base_name_does_not_undo_removal_of_suffixed_video(create_batch, output_directory):
    batch = create_batch(BASE_VIDEO, SUFFIXED_VIDEO)
    build_dataset(batch, output_directory)
    run_cli("remove", output_directory, SUFFIXED_VIDEO)
    build_dataset(batch, output_directory, "--include", BASE_VIDEO)
    assert list(get_splits(output_directory)) == [BASE_VIDEO]
    assert "Already removed" in run_cli("remove", output_directory, SUFFIXED_VIDEO)
    build_dataset(batch, output_directory, "--include", SUFFIXED_VIDEO)
    assert list(get_splits(output_directory)) == [BASE_VIDEO, SUFFIXED_VIDEO]
