"""Writing of Parquet shards."""

import hashlib
import io
import json
import struct
from functools import cache
from typing import Any, BinaryIO, Self

import pyarrow as pa
import pyarrow.parquet as pq

from c3vd_build.catalog.modalities import LABEL_MODALITIES, Modality
from c3vd_build.config.options import Layout
from c3vd_build.storage.schema import Row, get_column_types

_MAX_ROWS_PER_GROUP = 32
_MAX_PIXELS_PER_GROUP = _MAX_ROWS_PER_GROUP * 512 * 512  # larger images get smaller row groups, to bound memory
_IMAGE_TYPE = pa.struct([("bytes", pa.binary()), ("path", pa.string())])


@cache
def get_arrow_schema(layout: Layout, labels: tuple[Modality, ...] = LABEL_MODALITIES) -> pa.Schema:
    """Return the Arrow schema of `layout`, with the feature metadata that `datasets` reads."""
    fields = []
    features: dict[str, Any] = {}
    for name, dtype in get_column_types(layout, labels).items():
        item_type = dtype.removesuffix("[]")
        value_feature = {"dtype": item_type, "_type": "Value"}
        if dtype == "image":
            fields.append((name, _IMAGE_TYPE))
            features[name] = {"_type": "Image"}
        elif item_type != dtype:
            fields.append((name, pa.list_(pa.type_for_alias(item_type))))
            features[name] = {"feature": value_feature, "_type": "Sequence"}  # "List" fails before datasets 4
        else:
            fields.append((name, pa.type_for_alias(dtype)))
            features[name] = value_feature
    return pa.schema(fields, metadata={"huggingface": json.dumps({"info": {"features": features}})})


class ShardWriter:
    """A context manager that writes rows to `stream` in row groups. Image values are PNG bytes or None."""

    def __init__(self, stream: BinaryIO, layout: Layout, pixels_per_image: int) -> None:
        self._schema = get_arrow_schema(layout)
        self._sink = _HashingSink(stream)
        self._buffered_rows: list[Row] = []
        self._rows_per_group = max(1, min(_MAX_ROWS_PER_GROUP, _MAX_PIXELS_PER_GROUP // pixels_per_image))
        # With one plain page for each image, a reader can fetch a single image, and the Hub's storage
        # deduplicates a frame that three rows share.
        self._writer = pq.ParquetWriter(
            self._sink,
            self._schema,
            compression="none",
            use_dictionary=False,
            max_rows_per_page=1,
            write_page_index=True,
            write_statistics=[field.name for field in self._schema if field.type != _IMAGE_TYPE],
            data_page_version="1.0",
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *exc_info: object) -> None:
        with self._writer:
            if self._buffered_rows and error_type is None:
                self._write_row_group()

    @property
    def sha256(self) -> str:
        """The digest of the bytes written. It is final after the context exits."""
        return self._sink.digest.hexdigest()

    def write_row(self, row: Row) -> None:
        self._buffered_rows.append(row)
        if len(self._buffered_rows) == self._rows_per_group:
            self._write_row_group()

    def _write_row_group(self) -> None:
        columns = []
        for field in self._schema:
            values = [row[field.name] for row in self._buffered_rows]
            if field.type == _IMAGE_TYPE:
                columns.append(pa.chunked_array([_create_image_array(data) for data in values]))
            else:
                columns.append(pa.array(values, field.type))
        self._writer.write_table(pa.Table.from_arrays(columns, schema=self._schema))
        self._buffered_rows = []


def _create_image_array(data: bytes | None) -> pa.Array:
    """Return an array of one image, which refers to `data` instead of copying it."""
    if data is None:
        return pa.nulls(1, _IMAGE_TYPE)
    offsets = pa.py_buffer(struct.pack("=2i", 0, len(data)))
    image_bytes = pa.Array.from_buffers(pa.binary(), 1, [None, offsets, pa.py_buffer(data)])
    return pa.StructArray.from_arrays([image_bytes, pa.nulls(1, pa.string())], fields=list(_IMAGE_TYPE))


class _HashingSink(io.RawIOBase):
    """A writable stream that hashes the data it forwards."""

    def __init__(self, stream: BinaryIO) -> None:
        self._stream = stream
        self.digest = hashlib.sha256()

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        self.digest.update(data)
        return self._stream.write(data)
