"""Reading images from shards that are intact, replaced or corrupt."""

import os
import re
import shutil

import numpy as np
import psutil
import pytest

from c3vd_build import FrameDataset, TripletDataset
from c3vd_build.errors import CorruptDatasetError, DatasetBusyError
from support.commands import build_dataset
from support.constants import TRAIN_VIDEO, VAL_VIDEO
from support.files import flip_bit, read_raw_poses, read_shard, stat_files, write_raw_poses


def find_train_shard(root):
    return next(root.glob("data/train/*/*"))


def test_reading_writes_nothing_and_keeps_no_file_open(built_dataset, tmp_path):
    initial_statuses = stat_files(tmp_path)
    dataset = TripletDataset(built_dataset, None)
    list(dataset)
    assert stat_files(tmp_path) == initial_statuses
    assert not [file for file in psutil.Process().open_files() if str(built_dataset) in file.path]


def test_replaced_shard_is_accepted_only_if_identical(raw_directory, built_dataset):
    dataset = FrameDataset(built_dataset)
    dataset[1]
    find_train_shard(built_dataset).unlink()
    build_dataset(raw_directory, built_dataset)  # writes the same bytes to a new file
    np.testing.assert_equal(dataset[2], FrameDataset(built_dataset)[2])
    build_dataset(raw_directory, built_dataset, "--size", 32, "--overwrite")
    with pytest.raises(DatasetBusyError, match=TRAIN_VIDEO):
        dataset[5]


def test_reopened_dataset_reads_rebuilt_files(raw_directory, built_dataset):
    original_item = TripletDataset(built_dataset)[0]
    shutil.copy(raw_directory / VAL_VIDEO / "rgb/0001.png", raw_directory / TRAIN_VIDEO / "rgb")
    write_raw_poses(raw_directory / TRAIN_VIDEO, read_raw_poses(raw_directory / VAL_VIDEO))
    build_dataset(raw_directory, built_dataset, "--trust-poses")
    rebuilt_item = TripletDataset(built_dataset, "train")[0]
    val_item = TripletDataset(built_dataset, "val")[0]
    for column in ("rgb_curr", "pose_curr2next"):
        assert (rebuilt_item[column] == val_item[column]).all()
        assert (rebuilt_item[column] != original_item[column]).any()


def test_corrupt_image_error_names_the_shard(built_dataset):
    shard_path = find_train_shard(built_dataset)
    png_offset = shard_path.read_bytes().index(read_shard(shard_path)["depth"][2]["bytes"].as_py())
    flip_bit(shard_path, png_offset + 500)
    with pytest.raises(CorruptDatasetError, match=re.escape(str(shard_path))):
        list(FrameDataset(built_dataset))


def test_bit_flip_in_footer_or_page_index_never_yields_a_wrong_image(built_dataset):
    shard_path = find_train_shard(built_dataset)
    original_bytes = shard_path.read_bytes()
    expected_item = TripletDataset(built_dataset)[3]
    offsets = np.random.default_rng(0).integers(original_bytes.rindex(b"IEND"), len(original_bytes), 200)
    error_count = 0
    for iteration, offset in enumerate(offsets):
        corrupt_bytes = bytearray(original_bytes)
        corrupt_bytes[offset] ^= 1 << iteration % 8
        shard_path.write_bytes(corrupt_bytes)
        os.utime(shard_path, (iteration, iteration))  # invalidates the cached page index
        try:
            np.testing.assert_equal(TripletDataset(built_dataset)[3], expected_item)
        except CorruptDatasetError as error:
            assert str(shard_path) in str(error)
            error_count += 1
    assert error_count > 10
