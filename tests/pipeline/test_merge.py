"""A merge moves no video to another split and weakens no license, unless the user asks for it."""

import json

import pytest

from support.commands import build_dataset, run_cli
from support.constants import TRAIN_VIDEO
from support.files import hash_files, read_video_splits

HOLDOUT = ["--config", "colon-holdout"]
HOLDOUT_TEST_VIDEOS = ["c2_cecum_t1_v1", "c2_rectum_t1_v1"]  # train under the default splits
SMALL = ["--size", 16]


def merge_datasets(source, output_directory, *options, exit_code=0):
    return run_cli(source, output_directory, "--workers", 1, *options, exit_code=exit_code)


def read_license(dataset_directory):
    return (dataset_directory / "README.md").read_text().split()[2]


def forget_overrides(dataset_directory):
    """Make the build state look like one from release 0.3.0."""
    path = dataset_directory / ".c3vd-build/state.json"
    state = json.loads(path.read_text())
    del state["source_overrides"], state["split_patterns"]
    path.write_text(json.dumps(state))


@pytest.mark.parametrize("shares_first_batch", [False, True])
def test_split_move_requires_overwrite_once(create_batch, output_directory, tmp_path, shares_first_batch):
    source = tmp_path / "source"
    build_dataset(create_batch(TRAIN_VIDEO), output_directory, *SMALL)
    build_dataset(create_batch("c1_rectum_t1_v1"), source, *SMALL, *HOLDOUT)
    if shares_first_batch:  # its videos do not move, which permits nothing for later batches
        merge_datasets(source, output_directory)
    merge_datasets(create_batch(HOLDOUT_TEST_VIDEOS[0]), source)
    before = hash_files(output_directory)
    for options in ([], ["--dry-run"], ["--skip-bad"]):
        error = merge_datasets(source, output_directory, *options, exit_code=1)
        assert f"{HOLDOUT_TEST_VIDEOS[0]}: test -> train" in error and "--overwrite" in error
    assert hash_files(output_directory) == before

    merge_datasets(source, output_directory, "--overwrite")
    merge_datasets(create_batch(HOLDOUT_TEST_VIDEOS[1]), source)
    merge_datasets(source, output_directory)
    assert [read_video_splits(output_directory)[name] for name in HOLDOUT_TEST_VIDEOS] == ["train", "train"]


@pytest.mark.parametrize("is_from_earlier_release", [False, True])
def test_derived_dataset_keeps_requested_splits_and_license_for_its_source_only(
    create_batch, output_directory, tmp_path, is_from_earlier_release
):
    source = tmp_path / "source"
    build_dataset(create_batch(TRAIN_VIDEO), source, *SMALL)
    merge_datasets(source, output_directory, *HOLDOUT, "--license", "cc0-1.0")
    if is_from_earlier_release:
        forget_overrides(output_directory)
    source = source.rename(tmp_path / "moved")
    merge_datasets(create_batch(HOLDOUT_TEST_VIDEOS[0]), source)
    merge_datasets(source, output_directory)
    assert read_video_splits(output_directory) == {TRAIN_VIDEO: "train", HOLDOUT_TEST_VIDEOS[0]: "test"}
    assert read_license(output_directory) == "cc0-1.0"

    build_dataset(create_batch(HOLDOUT_TEST_VIDEOS[1], "c1_rectum_t1_v1"), tmp_path / "other", *SMALL)
    assert "train -> test" in merge_datasets(tmp_path / "other", output_directory, exit_code=1)
    merge_datasets(tmp_path / "other", output_directory, "--exclude", HOLDOUT_TEST_VIDEOS[1])
    assert read_license(output_directory) == "cc-by-4.0"


@pytest.mark.parametrize(
    ("stored_video", "stored_license", "source_video", "source_license", "expected_license"),
    [
        (TRAIN_VIDEO, "cc0-1.0", "c2_cecum_t1_v1", None, "cc-by-4.0"),
        (TRAIN_VIDEO, None, "c2_cecum_t1_v1", "cc0-1.0", "cc-by-4.0"),
        (TRAIN_VIDEO, "cc-by-4.0", "my_t1_clip", None, "cc-by-nc-sa-4.0"),
        ("my_t1_clip", None, TRAIN_VIDEO, "cc-by-4.0", "cc-by-nc-sa-4.0"),
        (TRAIN_VIDEO, "cc0-1.0", "c2_cecum_t1_v1", "mit", "mit"),
        (TRAIN_VIDEO, "cc-by-nd-4.0", "c0_cecum_t1_v1", None, None),
        (TRAIN_VIDEO, None, "c2_cecum_t1_v1", "other", None),
    ],
)
def test_result_has_stricter_license_or_merge_is_rejected(
    create_batch,
    output_directory,
    tmp_path,
    stored_video,
    stored_license,
    source_video,
    source_license,
    expected_license,
):
    source = tmp_path / "source"
    for directory, video, license_id in (
        (output_directory, stored_video, stored_license),
        (source, source_video, source_license),
    ):
        build_dataset(create_batch(video), directory, *SMALL, *(["--license", license_id] if license_id else []))
    before = hash_files(output_directory)
    output = merge_datasets(source, output_directory, "--include", "*", exit_code=int(expected_license is None))
    if expected_license:
        assert read_license(output_directory) == expected_license
    else:
        assert "--license" in output and hash_files(output_directory) == before


def test_merged_license_outlasts_v1_video(create_batch, output_directory, tmp_path):
    build_dataset(create_batch(TRAIN_VIDEO, "cecum_t1_a"), output_directory, *SMALL, "--include", "*")
    build_dataset(create_batch("c2_cecum_t1_v1"), tmp_path / "source", *SMALL, "--license", "cc-by-nc-4.0")
    merge_datasets(tmp_path / "source", output_directory)
    run_cli("remove", output_directory, "cecum_t1_a")
    assert read_license(output_directory) == "cc-by-nc-4.0"
