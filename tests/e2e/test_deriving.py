"""Builds whose source is a dataset. The expected output is usually the bytes of a direct build."""

import json
import shutil
import sys

import numpy as np
import pytest

from c3vd_build import FrameDataset
from c3vd_build.synthetic.colon import cast_rays, compute_camera_pose
from fakes.hub import REPO_ID
from support.commands import KILL_AT_RENAME_SCRIPT, build_dataset, run_cli, run_subprocess
from support.constants import (
    PROJECT_ROOT,
    REAL_DATA_DIRECTORY,
    TEST_VIDEO,
    TRAIN_VIDEO,
    VAL_VIDEO,
    requires_linux,
    requires_real_data,
)
from support.files import (
    hash_files,
    read_manifest,
    read_raw_poses,
    read_rows,
    stat_files,
    write_raw_poses,
    zip_directory,
)
from support.reference_geometry import compute_row_rays, decode_depth_mm


def derive_dataset(source, output_directory, *options, exit_code=0):
    return run_cli(source, output_directory, "--workers", 1, *options, exit_code=exit_code)


@pytest.fixture(scope="module")
def master(get_shared_directory, raw_template):
    return get_shared_directory("master", lambda path: derive_dataset(raw_template, path, "--config", "master"))


@pytest.fixture
def forbid_decoding(monkeypatch):
    monkeypatch.setattr("c3vd_build.sources.dataset.StoredImageReader.read_pixels", None)


@pytest.mark.parametrize(
    "options",
    [
        "--config default --size 64",
        "--config default --config wide --size 48x32 --stride 2 --step 3",
        "--fov 70 --size 32 --layout frames --config segment-holdout --shard-rows 3",
        "--view fisheye --layout triplets --fps 10 --min-motion 2.8 --step 1",
    ],
)
def test_derivation_from_master_equals_direct_build(options, master, raw_template, output_directory, tmp_path):
    before = stat_files(master)
    derive_dataset(master, output_directory, *options.split())
    derive_dataset(raw_template, tmp_path / "direct", *options.split())
    assert hash_files(output_directory) == hash_files(tmp_path / "direct") and stat_files(master) == before
    shards = stat_files(output_directory, "data/**/*")
    derive_dataset(master, output_directory)
    assert stat_files(output_directory, "data/**/*") == shards


@requires_real_data
@pytest.mark.parametrize(("video", "stride"), [("trans_t1_a", 1), ("cecum_t1_a", 30)])
def test_derivation_from_master_of_real_frames_equals_direct_build(video, stride, tmp_path):
    derive_dataset(REAL_DATA_DIRECTORY / "v1" / video, tmp_path / "master", "--config", "master")
    for name in ("default", "wide"):
        options = ["--config", "default", "--config", name, "--stride", stride]
        derive_dataset(tmp_path / "master", tmp_path / name, *options)
        derive_dataset(REAL_DATA_DIRECTORY / "v1" / video, tmp_path / f"direct {name}", *options)
        assert hash_files(tmp_path / name) == hash_files(tmp_path / f"direct {name}")


@pytest.mark.parametrize(
    "options",
    ["--layout frames", "--stride 3 --step 1", "--config segment-holdout", f"--include {VAL_VIDEO}", "--source-fps 30"],
)
def test_pinhole_source_is_resampled_into_other_rows_without_decoding(
    options, dataset_template, raw_template, output_directory, tmp_path, forbid_decoding
):
    derive_dataset(dataset_template, output_directory, *options.split())
    build_dataset(raw_template, tmp_path / "direct", *options.split())
    assert hash_files(output_directory) == hash_files(tmp_path / "direct")


def test_shard_with_same_centers_and_other_stride_is_rewritten(raw_template, output_directory, tmp_path):
    build_dataset(raw_template, tmp_path / "near", "--shard-rows", 1, "--include", TRAIN_VIDEO)
    derive_dataset(tmp_path / "near", output_directory, "--stride", 2, "--step", 1)
    assert [row["frame_idx"] - row["frame_idx_prev"] for row in read_rows(output_directory)] == [2] * 6


def test_unchanged_shards_are_linked_or_copied(
    frames_template, dataset_template, output_directory, tmp_path, monkeypatch
):
    derive_dataset(frames_template, output_directory, "--layout", "triplets")
    derive_dataset(output_directory, tmp_path / "linked")
    assert set(stat_files(tmp_path / "linked", "[dm]*/**/*").values()) == set(
        stat_files(output_directory, "[dm]*/**/*").values()
    )
    monkeypatch.setattr("os.link", lambda *paths: open(tmp_path / "absent"))  # noqa: SIM115
    derive_dataset(output_directory, tmp_path / "copied")
    assert (
        hash_files(output_directory)
        == hash_files(tmp_path / "linked")
        == hash_files(tmp_path / "copied")
        == hash_files(dataset_template)
    )


@pytest.mark.parametrize("fov", ["auto", 120])
def test_downscaled_depth_matches_scene_and_is_recorded(master, tmp_path, output_directory, fov):
    derive_dataset(
        master, tmp_path / "large", "--config", "default", "--size", 160, "--fov", fov, "--include", TRAIN_VIDEO
    )
    derive_dataset(tmp_path / "large", output_directory, "--size", 64)
    assert read_manifest(output_directory)["videos"][TRAIN_VIDEO]["resized_from"] == [
        [160, 160]
    ] and "1 passed" in run_cli("verify", output_directory)
    row, item = read_rows(output_directory)[3], FrameDataset(output_directory, columns=["rgb", "depth", "filled"])[4]
    error_mm = np.abs(
        decode_depth_mm(row["depth"]) - cast_rays(*compute_row_rays(row), compute_camera_pose(0, 4)).depth_mm
    )
    assert np.median(error_mm[item["valid"]]) < 0.01
    assert item["filled"].all() == (fov == "auto") and not item["rgb"][~item["filled"]].any()


@pytest.mark.parametrize("options", ["--size 65", "--fov 100", "--fov 60", "--size 64x48", "--view fisheye"])
def test_view_that_source_cannot_provide_is_rejected(dataset_template, output_directory, options):
    assert "master" in derive_dataset(dataset_template, output_directory, *options.split(), exit_code=1)
    assert not output_directory.exists()


@pytest.mark.parametrize("has_poses", [True, False])
def test_frames_missing_from_source_are_rejected(raw_directory, tmp_path, output_directory, has_poses):
    if not has_poses:
        (raw_directory / TRAIN_VIDEO / "pose.txt").unlink()
    build_dataset(raw_directory, tmp_path / "sparse", "--stride", 2, "--include", TRAIN_VIDEO)
    for options in (["--stride", 1], ["--step", 1], ["--stride", 3]):
        assert "1, 3, 5, 7, 9" in derive_dataset(tmp_path / "sparse", output_directory, *options, exit_code=1)
    derive_dataset(tmp_path / "sparse", output_directory, "--stride", 4)
    build_dataset(raw_directory, tmp_path / "direct", "--stride", 4, "--include", TRAIN_VIDEO)
    assert hash_files(output_directory) == hash_files(tmp_path / "direct")


def test_merge_preserves_discontinuities_missing_frames_and_license(raw_directory, tmp_path, output_directory):
    poses = read_raw_poses(raw_directory / TRAIN_VIDEO)
    poses[5, 0, 3] += 467
    write_raw_poses(raw_directory / TRAIN_VIDEO, poses)
    write_raw_poses(raw_directory / TEST_VIDEO, read_raw_poses(raw_directory / TEST_VIDEO)[::-1])
    (raw_directory / VAL_VIDEO / "rgb/0004.png").write_text("corrupt")
    (raw_directory / VAL_VIDEO / "depth/0008_depth.tiff").unlink()
    lenient_options = ["--skip-bad", "--trust-poses"]
    build_dataset(raw_directory, tmp_path / "full", *lenient_options, "--license", "cc-by-nc-4.0")
    build_dataset(raw_directory, tmp_path / "ours", *lenient_options, "--exclude", TEST_VIDEO, "--include", "*_t[14]_*")
    derive_dataset(
        raw_directory, tmp_path / "theirs", *lenient_options, "--config", "master", "--license", "cc-by-nc-4.0"
    )
    derive_dataset(tmp_path / "ours", output_directory, "--include", VAL_VIDEO)
    summary = derive_dataset(tmp_path / "theirs", output_directory, "--include", "*")
    assert "2 videos" in summary and "cc-by-4.0 to cc-by-nc-4.0" in summary
    assert hash_files(output_directory) == hash_files(tmp_path / "full")


def test_inherited_exclusion_applies_to_raw_data_but_not_to_merge(
    raw_template, dataset_template, output_directory, tmp_path
):
    derive_dataset(dataset_template, tmp_path / "half", "--exclude", VAL_VIDEO)
    derive_dataset(tmp_path / "half", output_directory)
    assert "excluded by an earlier build" in derive_dataset(raw_template, output_directory, "--dry-run")
    derive_dataset(dataset_template, output_directory)
    assert hash_files(output_directory) == hash_files(dataset_template)
    run_cli("remove", output_directory, VAL_VIDEO)
    assert "excluded by an earlier build" in derive_dataset(dataset_template, output_directory)


def test_dataset_nested_in_directory_or_zip_is_reported(dataset_template, output_directory, tmp_path):
    inner = shutil.copytree(dataset_template, tmp_path / "downloads/theirs")
    assert str(inner) in derive_dataset(inner.parent, output_directory, exit_code=1)
    assert "manifest.json" in derive_dataset(
        zip_directory(inner, tmp_path / "theirs.zip"), output_directory, exit_code=1
    )


def test_skip_bad_keeps_video_with_missing_mesh(built_dataset, dataset_template, tmp_path):
    shutil.rmtree(built_dataset / "meshes")
    assert "NEW --skip-bad" in run_cli("verify", built_dataset, exit_code=1)
    derive_dataset(built_dataset, tmp_path / "new", "--skip-bad")
    assert hash_files(tmp_path / "new", "data/**/*") == hash_files(dataset_template, "data/**/*")


def test_changed_source_video_is_derived_again(raw_directory, built_dataset, tmp_path):
    derive_dataset(built_dataset, tmp_path / "frames", "--layout", "frames")
    (raw_directory / VAL_VIDEO / "rgb/0003.png").write_bytes((raw_directory / VAL_VIDEO / "rgb/0004.png").read_bytes())
    build_dataset(raw_directory, built_dataset)
    assert "Built 1 video" in derive_dataset(built_dataset, tmp_path / "frames")


def test_new_dataset_takes_all_releases_and_existing_dataset_only_stored_releases(
    raw_directory, output_directory, tmp_path
):
    (raw_directory / VAL_VIDEO).rename(raw_directory / "cecum_t4_a")
    build_dataset(raw_directory, tmp_path / "mixed", "--include", "*")
    derive_dataset(tmp_path / "mixed", tmp_path / "copy")
    assert hash_files(tmp_path / "copy") == hash_files(tmp_path / "mixed")
    assert "cc-by-4.0" in derive_dataset(tmp_path / "mixed", output_directory, "--include", TRAIN_VIDEO)
    assert "c0_cecum_t4_v1" in derive_dataset(tmp_path / "mixed", output_directory)
    assert set(read_manifest(output_directory)["videos"]) == {TRAIN_VIDEO, TEST_VIDEO}


@pytest.mark.parametrize("format_version", ["1", "2", "3"])
def test_every_format_version_is_valid_source(format_version, output_directory, tmp_path):
    source = shutil.copytree(PROJECT_ROOT / "tests/data/formats" / format_version, tmp_path / "source")
    derive_dataset(source, output_directory, "--layout", "frames")
    derive_dataset(output_directory, tmp_path / "again", "--layout", "triplets")
    assert read_rows(tmp_path / "again") == read_rows(source) and "1 passed" in run_cli("verify", output_directory)
    assert [row["has_depth"] for row in read_rows(output_directory)] == [
        format_version != "1",
        True,
        True,
        True,
        True,
        format_version != "1",
    ]
    assert ("depth" in read_manifest(output_directory)["videos"]["c1_synthetic_t1_v1"]["missing"]) == (
        format_version == "1"
    )
    assert hash_files(source) == hash_files(PROJECT_ROOT / "tests/data/formats" / format_version)


def test_only_selected_videos_are_fetched_from_hub(fake_hub, dataset_template, output_directory, tmp_path):
    fake_hub.commit_dataset(dataset_template)
    derive_dataset(f"hf://datasets/{REPO_ID}@main", output_directory, "--include", VAL_VIDEO, "--dry-run")
    assert not [path for path in fake_hub.downloaded_paths if path.endswith(".parquet")]
    derive_dataset(f"hf://datasets/{REPO_ID}", output_directory, "--include", VAL_VIDEO)
    assert not [path for path in fake_hub.downloaded_paths if TRAIN_VIDEO in path or TEST_VIDEO in path]
    derive_dataset(f"hf://datasets/{REPO_ID}", output_directory)
    assert hash_files(output_directory) == hash_files(dataset_template)
    assert "hf://datasets/USER/NAME" in derive_dataset(f"hf://{REPO_ID}", output_directory, exit_code=2)


def test_source_as_output_is_rejected_and_foreign_manifest_is_ignored(built_dataset, raw_directory, tmp_path):
    assert str(built_dataset) in derive_dataset(built_dataset, built_dataset, "--stride", 2, "--overwrite", exit_code=1)
    (raw_directory / "manifest.json").write_text(json.dumps({"name": "an extension for a browser"}))
    assert "Built 3 videos" in build_dataset(raw_directory, tmp_path / "new")


@requires_linux
@pytest.mark.parametrize("rename_count", [1, 5])
def test_kill_during_merge_loses_no_data(rename_count, dataset_template, output_directory):
    derive_dataset(dataset_template, output_directory, "--include", TRAIN_VIDEO)
    before = hash_files(dataset_template)
    run_subprocess(
        rename_count,
        dataset_template,
        output_directory,
        "--workers",
        1,
        command=[sys.executable, "-c", KILL_AT_RENAME_SCRIPT],
        exit_code=-9,
    )
    derive_dataset(dataset_template, output_directory)
    assert hash_files(output_directory) == hash_files(dataset_template) == before
