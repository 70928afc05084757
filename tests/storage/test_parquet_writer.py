"""Properties of the Parquet files that other programs rely on."""

import json

import pyarrow.parquet as pq
import pytest
import yaml

from support.commands import build_dataset
from support.constants import TRAIN_VIDEO
from support.files import read_manifest, read_rows, read_shard


@pytest.mark.parametrize("pattern", ["data/train/*/*", "frames/train/*/*"])
def test_each_image_is_uncompressed_in_separate_page(dataset_template, pattern):
    (path,) = dataset_template.glob(pattern)
    data, group = path.read_bytes(), pq.read_metadata(path).row_group(0)
    chunks = {chunk.path_in_schema: chunk for chunk in map(group.column, range(group.num_columns))}
    table = read_shard(path)
    for column in [name for name in table.column_names if f"{name}.bytes" in chunks]:
        chunk = chunks[f"{column}.bytes"]
        assert chunk.compression == "UNCOMPRESSED" and not chunk.has_dictionary_page and chunk.has_offset_index
        offset = chunk.data_page_offset
        for image in table[column].to_pylist():
            start = data.index(image["bytes"], offset)
            # The gap is a page header. Values within one page are only a 4-byte length apart.
            assert 10 < start - offset < 100
            offset = start + len(image["bytes"])


def test_list_features_are_compatible_with_datasets_2_and_3(dataset_template):
    for path in dataset_template.glob("*/train/*/*.parquet"):
        features = json.loads(pq.read_schema(path).metadata[b"huggingface"])["info"]["features"]
        assert {feature["_type"] for feature in features.values()} == {"Value", "Image", "Sequence"}
    front_matter = yaml.safe_load((dataset_template / "README.md").read_text().split("---\n")[1])
    features = front_matter["dataset_info"]["features"]
    assert {"name": "K", "sequence": "float32"} in features


def test_rows_are_independent_of_shard_size(raw_template, output_directory, dataset_template):
    build_dataset(raw_template, output_directory, "--shard-rows", 3)
    assert [shard["rows"] for shard in read_manifest(output_directory)["videos"][TRAIN_VIDEO]["shards"]] == [2, 3, 3]
    assert read_rows(output_directory) == read_rows(dataset_template)
