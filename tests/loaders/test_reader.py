"""Opening a dataset, and selecting its splits, videos and frame ranges."""

import os
import shutil

import numpy as np
import pytest

from c3vd_build import BadSettings, C3VDError, ClipDataset, FrameDataset, TripletDataset
from c3vd_build.errors import DatasetBusyError, NotFoundError
from c3vd_build.loaders.reader import DatasetReader
from c3vd_build.storage.manifest import MANIFEST_FILE
from support.commands import build_dataset, run_cli
from support.constants import TEST_VIDEO, TRAIN_VIDEO, VAL_VIDEO


def test_splits_videos_ranges_and_configs_apply_at_load_time(dataset_template, tmp_path):
    def list_videos(split, **options):
        return list(dict.fromkeys(name for name, _ in FrameDataset(dataset_template, split, **options).index))

    assert list_videos(None) == [TRAIN_VIDEO, VAL_VIDEO, TEST_VIDEO]
    assert list_videos(["test", "val"]) == [VAL_VIDEO, TEST_VIDEO]
    assert list_videos(None, videos="*_cecum_*") == [TRAIN_VIDEO, VAL_VIDEO]
    assert list_videos("train", config="segment-holdout") == [TRAIN_VIDEO, VAL_VIDEO]
    (tmp_path / "exclude.toml").write_text(f'exclude = ["{TRAIN_VIDEO}"]')
    assert list_videos("train", config=["segment-holdout", tmp_path / "exclude.toml"]) == [VAL_VIDEO]
    ranges = [f"{TRAIN_VIDEO}:0-3", f"{TRAIN_VIDEO}:4-9"]
    assert [frame for _, frame in TripletDataset(dataset_template, videos=ranges).index] == [1, 2, 5, 6, 7, 8]
    assert [frame for _, frame in ClipDataset(dataset_template, length=5, videos=ranges).index] == [4, 5]


@pytest.mark.parametrize("layout", ["triplets", "frames"])
def test_ranges_at_build_time_equal_ranges_at_load_time(
    raw_template, dataset_template, output_directory, tmp_path, layout
):
    config = tmp_path / "ranges.toml"
    config.write_text(f'[splits]\ntrain = ["{TRAIN_VIDEO}:0-3", "{VAL_VIDEO}"]\ntest = ["{TRAIN_VIDEO}:4-9"]')
    build_dataset(raw_template, output_directory, "--config", config, "--layout", layout)
    assert "2 passed" in run_cli("verify", output_directory)
    assert [frame for _, frame in TripletDataset(output_directory, "test").index] == [5, 6, 7, 8]
    for split in ("train", "test"):
        for loader in (FrameDataset, TripletDataset):
            expected = list(loader(dataset_template, split, config=config))
            np.testing.assert_equal(list(loader(output_directory, split)), expected)

    config.write_text(f'[splits]\ntrain = ["{TRAIN_VIDEO}:0-4"]\ntest = ["{TRAIN_VIDEO}:4-9"]')  # the ranges overlap
    assert TRAIN_VIDEO in build_dataset(raw_template, tmp_path / "overlap", "--config", config, exit_code=2)


def test_split_loads_without_shards_of_other_splits(built_dataset, dataset_template):
    for directory in ("data/train", "frames/train", "data/val"):
        shutil.rmtree(built_dataset / directory)
    np.testing.assert_equal(FrameDataset(built_dataset, "test")[0], FrameDataset(dataset_template, "test")[0])


def test_unknown_split_error_names_keyword_in_python(dataset_template):
    with pytest.raises(BadSettings, match=r"split='validation'.*train, val, test"):
        TripletDataset(dataset_template, "validation")


def test_unknown_split_error_names_option_in_cli(dataset_template, tmp_path):
    arguments = ["export", dataset_template, tmp_path / "scenes", "--format", "tum", "--split", "validation"]
    assert "--split validation" in run_cli(*arguments, exit_code=2)


def test_unmatched_video_pattern_is_rejected(dataset_template):
    with pytest.raises(NotFoundError, match=f"{VAL_VIDEO}.*{TRAIN_VIDEO}"):
        FrameDataset(dataset_template, videos=VAL_VIDEO)


def test_missing_dataset_error_names_the_manifest(tmp_path):
    with pytest.raises(C3VDError, match=f"missing.*{MANIFEST_FILE}"):
        TripletDataset(str(tmp_path / "missing"))


def test_build_during_opening_is_detected(built_dataset):
    reader = DatasetReader(built_dataset)
    os.utime(built_dataset / MANIFEST_FILE, (1, 1))
    with pytest.raises(DatasetBusyError):
        reader.open_videos(reader.select_frames())
