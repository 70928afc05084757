"""Selecting videos with `tag:NAME`. The expected tags are those of the dataset authors' summary sheet."""

import csv
import json

import pytest

from c3vd_build import FrameDataset, evaluate
from c3vd_build.catalog.tags import CHALLENGE_TAGS
from c3vd_build.catalog.videos import VideoName, list_published_videos
from c3vd_build.errors import BadSettings
from support.commands import build_dataset, run_cli
from support.constants import REAL_DATA_DIRECTORY, TEST_VIDEO, TRAIN_VIDEO, VAL_VIDEO, requires_real_data
from support.files import read_manifest, read_video_splits

POLYP_VIDEO = "c1_cecum_t2_v2"
SUFFIXED_VIDEO = f"{POLYP_VIDEO}_s1"


def list_frames(dataset_directory, split=None, **options):
    items = FrameDataset(dataset_directory, split, columns=[], **options)
    return [(item["sequence"], item["frame_idx"]) for item in items]


def test_every_tag_of_the_table_is_known():
    assert {tag for video in list_published_videos() for tag in video.challenge_tags} == set(CHALLENGE_TAGS)


@requires_real_data
def test_table_has_the_tags_of_the_summary_sheet():
    rows = csv.DictReader((REAL_DATA_DIRECTORY / "video_tags.csv").read_text().splitlines())
    actual = {video.name: " ".join(video.challenge_tags) for video in list_published_videos() if video.challenge_tags}
    assert actual == {row["name"]: row["tags"] for row in rows}


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [("tag:fast", {TRAIN_VIDEO, TEST_VIDEO}), ("TAG:Loop", {TRAIN_VIDEO}), ("tag:l*", {TRAIN_VIDEO})],
)
def test_loader_selects_by_tag(frames_template, pattern, expected):
    assert {name for name, _ in list_frames(frames_template, videos=pattern)} == expected


def test_tag_takes_a_frame_range(frames_template):
    assert list_frames(frames_template, videos="tag:loop:2-3") == [(TRAIN_VIDEO, 2), (TRAIN_VIDEO, 3)]


def test_debris_and_debris_on_lens_are_different_tags():
    def list_matches(pattern):
        return {video.name for video in list_published_videos() if video.matches([pattern])}

    assert "c1_cecum_t1_v3" in list_matches("tag:debris") - list_matches("tag:debris_on_lens")
    assert "c1_full_t1_v1" in list_matches("tag:debris_on_lens") - list_matches("tag:debris")


def test_evaluate_selects_by_tag(frames_template):
    options = {"split": ["train", "val"], "include": "tag:fast", "align": "median"}
    result = evaluate(frames_template, lambda rgb: 1 / (1 + rgb.mean(axis=2)), **options)
    assert list(result["depth"]["median"]["videos"]) == [TRAIN_VIDEO]


def test_splits_by_tag(create_batch, output_directory, tmp_path):
    named_video = f"{POLYP_VIDEO}_s2"
    config_path = tmp_path / "splits.toml"
    config_path.write_text(f'[splits]\ntrain = ["tag:polyp:0-5"]\ntest = ["tag:polyp:6-9"]\nval = ["{named_video}"]')
    build_dataset(create_batch(SUFFIXED_VIDEO, named_video, VAL_VIDEO), output_directory, "--config", config_path)
    videos = json.loads(run_cli("info", output_directory, "--json"))["videos"]
    assert {name: video["frame_counts_by_split"] for name, video in videos.items()} == {
        SUFFIXED_VIDEO: {"train": 6, "test": 4},
        named_video: {"val": 10},
    }
    assert "polyp" in videos[SUFFIXED_VIDEO]["tags"]


@pytest.mark.parametrize("new_tags", [["fast"], ["fast", "polyp"], []])
def test_stored_video_keeps_its_split_if_its_tags_change(
    create_batch, output_directory, tmp_path, monkeypatch, new_tags
):
    config_path = tmp_path / "splits.toml"
    config_path.write_text('[splits]\ntrain = ["tag:fast"]\ntest = ["tag:polyp"]')
    build_dataset(create_batch(POLYP_VIDEO), output_directory, "--config", config_path)
    tags = {POLYP_VIDEO: new_tags, TRAIN_VIDEO: ["fast"]}
    monkeypatch.setattr(VideoName, "tags", property(lambda video: tags.get(video.name, list(video.challenge_tags))))
    for options in ([], ["--overwrite", "--prune"]):
        build_dataset(create_batch(POLYP_VIDEO, TRAIN_VIDEO), output_directory, *options)
        assert read_video_splits(output_directory) == {POLYP_VIDEO: "test", TRAIN_VIDEO: "train"}


def test_removed_tag_stays_excluded_until_included(create_batch, output_directory):
    batch = create_batch(TRAIN_VIDEO, VAL_VIDEO, POLYP_VIDEO, SUFFIXED_VIDEO)
    build_dataset(batch, output_directory, "--exclude", "tag:fast")
    assert f"Removed 2 videos: {POLYP_VIDEO}, {SUFFIXED_VIDEO}." in run_cli("remove", output_directory, "tag:polyp")
    build_dataset(batch, output_directory)
    assert list(read_manifest(output_directory)["videos"]) == [VAL_VIDEO]
    build_dataset(batch, output_directory, "--include", "tag:polyp")
    assert set(read_manifest(output_directory)["videos"]) == {VAL_VIDEO, POLYP_VIDEO, SUFFIXED_VIDEO}


def test_unknown_tag_lists_the_known_tags(raw_template, built_dataset, tmp_path):
    config_path = tmp_path / "splits.toml"
    config_path.write_text('[splits]\ntest = ["*", "tag:polyps:0-5"]')
    for arguments in (
        [raw_template, tmp_path / "new", "--exclude", "tag:polyps"],
        [raw_template, tmp_path / "new", "--config", config_path],
        ["remove", built_dataset, VAL_VIDEO, "tag:polyps"],
        ["evaluate", built_dataset, tmp_path, "--include", "*", "--include", "tag:polyps"],
    ):
        output = run_cli(*arguments, exit_code=2)
        assert "'polyps'" in output and "water_on_lens" in output
    with pytest.raises(BadSettings, match="water_on_lens"):
        FrameDataset(built_dataset, videos=["*", "tag:"])
