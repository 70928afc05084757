"""Video selection by patterns, default groups and recorded exclusions."""

import json
import shutil

from c3vd_build import build
from c3vd_build.pipeline.selection import Reason
from support.commands import build_dataset
from support.constants import TEST_VIDEO, TRAIN_VIDEO, VAL_VIDEO
from support.files import read_manifest, read_rows


def test_exclusion_persists_until_video_is_included(raw_directory, output_directory):
    build_dataset(raw_directory, output_directory, "--exclude", "*_t4_*")
    report = build(raw_directory, output_directory, workers=1, license="cc-by-nc-4.0")
    assert report.changes.decisions[VAL_VIDEO].reason is Reason.EXCLUDED_EARLIER
    shutil.rmtree(output_directory / ".c3vd-build")  # as in a copy from the Hub
    build_dataset(raw_directory, output_directory, "--stride", 2, "--overwrite")
    assert VAL_VIDEO not in read_manifest(output_directory)["videos"]
    build_dataset(raw_directory, output_directory, "--include", VAL_VIDEO)
    build_dataset(raw_directory, output_directory)
    assert VAL_VIDEO in read_manifest(output_directory)["videos"]


def test_config_exclusions_apply_to_videos_added_later(raw_directory, output_directory):
    build_dataset(raw_directory, output_directory, "--config", "well-aligned")
    original_manifest = read_manifest(output_directory)
    shutil.copytree(raw_directory / TRAIN_VIDEO, raw_directory / original_manifest["excluded"][0])
    build_dataset(raw_directory, output_directory)
    assert set(read_manifest(output_directory)["videos"]) == set(original_manifest["videos"])


def test_private_names_are_absent_from_published_files(raw_directory, built_dataset):
    shutil.copytree(raw_directory / TRAIN_VIDEO, raw_directory / "holiday_photos")
    (raw_directory / "tax_return.zip").write_text("truncated")
    older_manifest = read_manifest(built_dataset) | {"left_out": {"my_diary": "matches no split"}}
    (built_dataset / "manifest.json").write_text(json.dumps(older_manifest))
    assert "holiday_photos" in build_dataset(raw_directory, built_dataset, "--exclude", "secret_*")
    published_text = "".join((built_dataset / name).read_text() for name in ("manifest.json", "README.md"))
    for private_word in ("holiday", "tax_", "diary", "secret"):
        assert private_word not in published_text


def test_patterns_match_old_names_and_directory_names(raw_directory, output_directory, tmp_path):
    (raw_directory / TRAIN_VIDEO).rename(raw_directory / "trans_t1_a")
    (raw_directory / VAL_VIDEO).rename(raw_directory / "Sigmoid_t2_a_under_review")
    (raw_directory / TEST_VIDEO).rename(raw_directory / "c0_transverse_t3_v1")
    summary = build_dataset(raw_directory, output_directory, "--exclude", "trans_*", "--exclude", "nothing*")
    old_names = {name: video["old_name"] for name, video in read_manifest(output_directory)["videos"].items()}
    assert old_names == {"c0_sigmoid_t2_v1": "sigmoid_t2_a"}
    assert "nothing*" in summary  # only a pattern without a match is reported
    assert "trans_*" not in summary
    report = build(raw_directory, tmp_path / "other", include=["sigmoid_t2_a_under_review"], dry_run=True)
    assert report.changes.to_build == ["c0_sigmoid_t2_v1"]


def test_other_categories_need_include_unless_source_has_no_default_video(raw_directory, output_directory, tmp_path):
    other_videos = ["c0_cecum_t1_v1", "c1_cecum_t1_v4", "c1_full_t1_v1"]
    for name in (*other_videos, "holiday"):
        shutil.copytree(raw_directory / TRAIN_VIDEO, raw_directory / name)
    summary = build_dataset(raw_directory, output_directory, "--exclude", "*_T4_*")
    assert list(read_manifest(output_directory)["videos"]) == [TRAIN_VIDEO, TEST_VIDEO]
    assert set(read_manifest(output_directory)["left_out"]) == {*other_videos, VAL_VIDEO}
    for name in (*other_videos, "holiday", "[splits]"):
        assert name in summary
    for name in (TRAIN_VIDEO, VAL_VIDEO, TEST_VIDEO):
        shutil.rmtree(raw_directory / name)
    build_dataset(raw_directory, tmp_path / "others")
    assert list(read_manifest(tmp_path / "others")["videos"]) == other_videos


def test_options_override_config_and_exclusions_accumulate(raw_template, output_directory, tmp_path):
    config_path = tmp_path / "custom.toml"
    config_text = f'\ufefffps = 10\nsource-fps = 20\nexclude = "{VAL_VIDEO}"\n[splits]\nholdout = ["*"]\n'
    config_path.write_text(config_text, "utf-8")
    build_dataset(raw_template, output_directory, "--config", config_path, "--stride", 4, "--exclude", TEST_VIDEO)
    (row,) = read_rows(output_directory)
    assert (row["sequence"], row["frame_idx"], row["target_fps"]) == (TRAIN_VIDEO, 4, 5)
    assert list(read_manifest(output_directory)["splits"]) == ["holdout"]
