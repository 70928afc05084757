"""The item types and `decode_row`."""

from typing import get_type_hints

import numpy as np
import pytest

from c3vd_build import BadSettings, ClipDataset, FrameDataset, TripletDataset, decode_row
from c3vd_build.errors import CorruptDatasetError
from c3vd_build.loaders.items import CHANNEL_COUNTS, ClipItem, FrameItem, RowItem, TripletItem
from c3vd_build.utils.types import Array
from support.commands import build_dataset
from support.constants import TRAIN_VIDEO
from support.files import read_rows


@pytest.mark.parametrize(
    ("loader", "item_type"), [(FrameDataset, FrameItem), (ClipDataset, ClipItem), (TripletDataset, TripletItem)]
)
def test_item_with_all_columns_matches_its_declared_type(dataset_template, loader, item_type):
    expected_types = {
        column: np.ndarray if hint == Array else hint for column, hint in get_type_hints(item_type).items()
    }
    item = loader(dataset_template, columns=list(expected_types))[0]
    assert {column: type(value) for column, value in item.items()} == expected_types


def test_every_image_column_has_a_declared_type():
    assert CHANNEL_COUNTS.keys() <= get_type_hints(RowItem).keys()


@pytest.mark.parametrize("size", [None, (40, 24)])
@pytest.mark.parametrize(
    "columns", [["rgb_next"], ["depth", "K"], ["K"], ["sequence", "pose_curr2prev"], ["occlusion", "rgb_prev"]]
)
def test_decode_row_accepts_a_subset_of_columns(dataset_template, load_dataset, columns, size):
    (row,) = load_dataset(str(dataset_template), split="train", streaming=True).select_columns(columns).take(1)
    complete_item = TripletDataset(dataset_template, size=size)[0]
    expected_columns = [*columns, "valid"] if "depth" in columns else columns
    np.testing.assert_equal(decode_row(row, size), {column: complete_item[column] for column in expected_columns})


def test_decode_row_infers_size_of_null_image(raw_directory, output_directory):
    (raw_directory / TRAIN_VIDEO / "depth/0001_depth.tiff").unlink()
    build_dataset(raw_directory, output_directory, "--include", TRAIN_VIDEO, "--size", "70x50")
    row = read_rows(output_directory)[0]
    for column, size in (("rgb_curr", None), ("K", None), ("sequence", (70, 50))):
        item = decode_row({"depth": row["depth"], column: row[column]}, size)
        np.testing.assert_array_equal(item["depth"], np.zeros((50, 70), np.float32), strict=True)
    with pytest.raises(BadSettings, match=r"depth.*size="):
        decode_row({"depth": None})


def test_decode_row_rejects_row_without_dataset_columns():
    with pytest.raises(BadSettings, match="pixel_values"):
        decode_row({"pixel_values": None})


def test_decode_row_rejects_batch_channels_first_and_decoded_item(dataset_template):
    row = read_rows(dataset_template)[0]
    with pytest.raises(BadSettings, match=r"depth.*list"):
        decode_row({column: [value, value] for column, value in row.items()})
    with pytest.raises(BadSettings, match=r"rgb_curr.*\(3, 64, 64\)"):
        decode_row({"rgb_curr": np.moveaxis(np.array(row["rgb_curr"]), -1, 0)})
    with pytest.raises(BadSettings, match=r"depth.*float32"):
        decode_row(decode_row(row))


def test_decode_row_rejects_corrupt_png():
    with pytest.raises(CorruptDatasetError, match="rgb_curr"):
        decode_row({"rgb_curr": {"bytes": b"corrupt"}})
