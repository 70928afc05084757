"""Dry runs of the shipped configs, on zips with the release's video names and frame counts."""

import csv
import zipfile
from collections import Counter, defaultdict

import pytest

import c3vd_build
from benchmark.inputs import format_poses
from support.constants import PROJECT_ROOT, TRAIN_VIDEO


def read_table(path):
    with path.open() as table:
        return {video["name"]: video for video in csv.DictReader(table)}


VIDEO_TABLE = read_table(PROJECT_ROOT / "src/c3vd_build/catalog/videos.csv")


@pytest.fixture(scope="module")
def release_directory(get_shared_directory):
    def create(path):
        path.mkdir()
        for name, video in VIDEO_TABLE.items():
            frames = 3 if "_full_" in name else int(video["frames"])
            with zipfile.ZipFile(path / f"{name}.zip", "w") as archive:
                for frame in range(frames):
                    archive.writestr(f"rgb/{frame:04d}.png", b"x")
                archive.writestr("pose.txt", format_poses(frames))

    return get_shared_directory("release", create)


def get_planned_counts(release_directory, output_directory, *configs):
    """Return (video count, row count) for each split."""
    plan = c3vd_build.build(release_directory, output_directory, config=configs, dry_run=True).plan
    assert not output_directory.exists()
    video_names, row_counts = defaultdict(set), Counter()
    for name, video in plan.videos.items():
        for shard in video.shards:
            video_names[shard.split].add(name)
            row_counts[shard.split] += len(shard.frames)
    return {split: (len(names), row_counts[split]) for split, names in video_names.items()}


def get_planned_videos(release_directory, output_directory, config):
    plan = c3vd_build.build(release_directory, output_directory, config=config, dry_run=True).plan
    splits = ("train", "val", "test")
    return [[name for name, video in plan.videos.items() if video.entry.split == split] for split in splits]


def test_default_config_plans_published_row_counts(release_directory, output_directory):
    counts = {
        split: count for split, (_, count) in get_planned_counts(release_directory, output_directory, "default").items()
    }
    assert counts == {"train": 31_430, "val": 19_745, "test": 16_373}


def test_well_aligned_excludes_misaligned_videos(release_directory, output_directory):
    names = [
        name for split in get_planned_videos(release_directory, output_directory, "well-aligned") for name in split
    ]
    assert len(names) == 169 - 44 and not any(VIDEO_TABLE[name]["misaligned"] for name in names)


def test_colon_holdout_splits_have_disjoint_shapes(release_directory, output_directory):
    splits = get_planned_videos(release_directory, output_directory, "colon-holdout")
    assert sum(map(len, splits)) == 169
    assert [{name[:2] for name in names} for names in splits] == [{"c1"}, {"c1"}, {"c2"}]
    train, val, _ = ({name.split("_")[1] for name in names} for names in splits)
    assert train.isdisjoint(val)


def test_segment_holdout_splits_have_disjoint_segments(release_directory, output_directory):
    splits = get_planned_videos(release_directory, output_directory, "segment-holdout")
    train, val, test = ({name.split("_")[1] for name in names} for names in splits)
    assert sum(map(len, splits)) == 169
    assert (val, test) == ({"descending"}, {"rectum"}) and train.isdisjoint(val | test)


def test_self_supervised_sets_size_stride_and_min_motion(release_directory, output_directory):
    settings = c3vd_build.build(
        release_directory, output_directory, config="self-supervised", include=TRAIN_VIDEO, dry_run=True
    ).plan.dataset_settings
    assert (settings.size, settings.stride, settings.step, settings.min_motion) == ((320, 256), 10, 1, 0.5)


def test_paper_configs_plan_published_counts(release_directory, output_directory):
    assert get_planned_counts(release_directory, output_directory, "endodac") == {"test": (22, 10_015)}
    counts = get_planned_counts(release_directory, output_directory, "endostreamdepth")
    assert (counts["train"][0], counts["val"][0], counts["test"]) == (11, 2, (9, 2_736))
    assert get_planned_counts(release_directory, output_directory, "endostreamdepth", "ppsnet") == {
        "train": (15, 7_126),
        "test": (8, 2_889),
    }
