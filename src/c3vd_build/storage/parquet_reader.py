"""Reading of Parquet shards: with pyarrow, or image by image through the offset index.

pyarrow writes the offset index but does not expose it, and may abort the process on a corrupt footer. This module
therefore parses both itself, in three reads. They use Thrift's compact protocol, with the field IDs of parquet.thrift.
"""

import mmap
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from itertools import batched, islice, pairwise
from operator import length_hint
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO

import numpy as np

from c3vd_build.errors import CorruptDatasetError
from c3vd_build.utils.types import Array

if TYPE_CHECKING:
    import pyarrow.parquet as pq

_ROW_GROUPS = 4  # of FileMetaData
_CHUNKS = 1  # of RowGroup
_METADATA, _INDEX_OFFSET, _INDEX_LENGTH = 3, 4, 5  # of ColumnChunk
_PATH, _FIRST_PAGE_OFFSET = 3, 9  # of ColumnMetaData
_PAGES = 1  # of OffsetIndex
_PAGE_OFFSET, _PAGE_LENGTH = 1, 2  # of PageLocation
_UNCOMPRESSED_SIZE, _COMPRESSED_SIZE = 2, 3  # of PageHeader

_TRUE, _FALSE, _BYTE, _I16, _I32, _I64, _BINARY, _LIST, _STRUCT = 1, 2, 3, 4, 5, 6, 8, 9, 12
_TRAILER_BYTES = 8  # the footer's length, and "PAR1"
_MAGIC_BYTES = 4
_MAX_PAGE_HEADER_BYTES = 1024
_PARSE_ERRORS = (LookupError, TypeError, AttributeError, OverflowError, StopIteration, RecursionError)


@contextmanager
def open_shard(path: Path) -> Iterator[pq.ParquetFile]:
    """Open a shard with pyarrow. I/O and Arrow errors inside the block become CorruptDatasetError."""
    # Arrow is slow to import, and the loaders need it only for format 1.
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        with pq.ParquetFile(path, pre_buffer=False) as shard:
            yield shard
    except MemoryError:  # pyarrow's MemoryError is also an ArrowException, but does not indicate corruption
        raise
    except (OSError, pa.ArrowException) as error:
        raise CorruptDatasetError.from_path(path) from error


def read_image_page_index(stream: BinaryIO) -> dict[str, Array]:
    """Return an int64 array (pages, 2) of byte offsets and lengths for each image column.

    Raise ValueError if the file is corrupt.
    """
    try:
        chunks = [chunk for group in _read_footer(stream)[_ROW_GROUPS] for chunk in group[_CHUNKS]]
        chunks = [chunk for chunk in chunks if chunk[_METADATA][_PATH][-1] == b"bytes"]
        start = chunks[0][_INDEX_OFFSET]
        index_bytes = read_span(stream, start, chunks[-1][_INDEX_OFFSET] + chunks[-1][_INDEX_LENGTH] - start)
        pages: dict[str, list[tuple[int, int]]] = {}
        for chunk in chunks:
            index = _read_struct(iter(memoryview(index_bytes)[chunk[_INDEX_OFFSET] - start :]))
            if index[_PAGES][0][_PAGE_OFFSET] != chunk[_METADATA][_FIRST_PAGE_OFFSET]:
                raise ValueError("the offset index does not match its column chunk")
            column = chunk[_METADATA][_PATH][0].decode()
            chunk_pages = [(page[_PAGE_OFFSET], page[_PAGE_LENGTH]) for page in index[_PAGES]]
            # A corrupt offset could otherwise select another row's image.
            if any(offset + length != next_offset for (offset, length), (next_offset, _) in pairwise(chunk_pages)):
                raise ValueError("the pages in the offset index are not contiguous")
            pages.setdefault(column, []).extend(chunk_pages)
        return {column: np.array(locations, np.int64) for column, locations in pages.items()}
    except _PARSE_ERRORS as error:
        raise ValueError("the Parquet footer is corrupt") from error


def scan_image_pages(
    content: mmap.mmap, column_types: Mapping[str, str], frames: list[int]
) -> dict[str, list[list[int]]]:
    """Return the [offset, length] of each image column's pages, from the page headers instead of the footer.

    Every page holds one row. The result ends at the first invalid header, or `frame_idx` that differs from `frames`.
    """
    pages_by_column: dict[str, list[list[int]]] = {}
    with suppress(ValueError, *_PARSE_ERRORS):
        # The first column is constant, so its pages are equal, and their count is the size of a row group.
        leading_pages = (content[start:end] for start, end in _iter_pages(content))
        first_page = next(leading_pages)
        group_size = next(count for count, page in enumerate(leading_pages, 1) if page != first_page)
        pages = _iter_pages(content)
        for group_frames in batched(frames, group_size, strict=False):
            for column, column_type in column_types.items():
                for frame in group_frames:
                    start, end = next(pages)
                    if column == "frame_idx" and int.from_bytes(content[end - 4 : end], "little") != frame:
                        raise ValueError(f"expected frame_idx={frame} at offset {start}")
                    if column_type == "image":
                        pages_by_column.setdefault(column, []).append([start, end - start])
                if column_type == "image":
                    for _ in group_frames:  # the pages of the struct's `path` field
                        next(pages)
    return pages_by_column


def read_span(stream: BinaryIO, offset: int, length: int) -> bytes:
    """Read `length` bytes at `offset`. Raise ValueError if the range is outside the file."""
    if not 0 <= offset <= offset + length <= stream.seek(0, os.SEEK_END):
        raise ValueError(f"the byte range at offset={offset} with length={length} is outside the file")
    stream.seek(offset)
    return stream.read(length)


def _iter_pages(content: mmap.mmap) -> Iterator[tuple[int, int]]:
    """Yield the start and end offsets of each page, up to the first invalid header."""
    start = _MAGIC_BYTES
    with suppress(ValueError, *_PARSE_ERRORS):
        while True:
            header_bytes = content[start : start + _MAX_PAGE_HEADER_BYTES]
            unread = iter(header_bytes)
            header = _read_struct(unread)
            size = header[_COMPRESSED_SIZE]
            if size <= 0 or size != header[_UNCOMPRESSED_SIZE]:  # shards are not compressed
                return
            end = start + len(header_bytes) - length_hint(unread) + size
            yield start, end
            start = end


def _read_footer(stream: BinaryIO) -> dict[int, Any]:
    end = stream.seek(0, os.SEEK_END) - _TRAILER_BYTES
    length = int.from_bytes(read_span(stream, end, 4), "little")
    return _read_struct(iter(read_span(stream, end - length, length)))


def _read_struct(data: Iterator[int]) -> dict[int, Any]:
    fields, field_id = {}, 0
    while header := next(data):
        id_delta = header >> 4
        field_id = field_id + id_delta if id_delta else _read_value(data, _I16)
        fields[field_id] = _read_value(data, header & 15)
    return fields


def _read_value(data: Iterator[int], thrift_type: int) -> Any:
    if _I16 <= thrift_type <= _I64:
        zigzag = _read_varint(data)
        return (zigzag >> 1) ^ -(zigzag & 1)
    if thrift_type == _STRUCT:
        return _read_struct(data)
    if thrift_type == _BINARY:
        return bytes(islice(data, _read_varint(data)))
    if thrift_type == _LIST:
        length, item_type = divmod(next(data), 16)
        if item_type in (_TRUE, _FALSE):  # in a list, each takes a byte
            item_type = _BYTE
        return [_read_value(data, item_type) for _ in range(_read_varint(data) if length == 15 else length)]
    if thrift_type == _BYTE:
        return next(data)
    if thrift_type in (_TRUE, _FALSE):
        return thrift_type == _TRUE
    raise ValueError(f"unexpected Thrift type {thrift_type} in the Parquet footer")


def _read_varint(data: Iterator[int]) -> int:
    value = shift = 0
    while (byte := next(data)) & 128:
        value |= (byte & 127) << shift
        shift += 7
    return value | byte << shift
