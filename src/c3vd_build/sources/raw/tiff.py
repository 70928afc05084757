"""Reading a TIFF's size and sample format without decoding it.

Pillow's tag parser reports malformed tags through `warnings`, which cannot be silenced for a single thread.
"""

import struct
from enum import IntEnum

_BYTE_ORDERS = {b"II": "<", b"MM": ">"}
_CLASSIC_VERSION = 42
_BIG_TIFF_VERSION = 43
# The struct format of each integer field type: BYTE, SHORT, LONG and LONG8, then their signed forms.
_INTEGER_FORMATS = {1: "B", 3: "H", 4: "I", 16: "Q", 6: "b", 8: "h", 9: "i", 17: "q"}
_MAX_COUNT = 0xFFFF  # of the entries in a directory, and of the samples in a pixel


class TiffTag(IntEnum):
    IMAGE_WIDTH = 256
    IMAGE_LENGTH = 257
    BITS_PER_SAMPLE = 258
    SAMPLE_FORMAT = 339


def read_tiff_tags(data: bytes) -> dict[TiffTag, tuple[int, ...]]:
    """Return the values of each TiffTag that the first directory of a TIFF or BigTIFF has.

    Raise ValueError, OverflowError or struct.error if the header, the directory or one of those tags is invalid.
    """
    byte_order = _BYTE_ORDERS.get(data[:2])
    if byte_order is None:
        raise ValueError(f"invalid TIFF byte order mark {data[:2]!r}")

    def unpack_at(field_format: str, offset: int) -> tuple[int, ...]:
        return struct.unpack_from(byte_order + field_format, data, offset)

    (version,) = unpack_at("H", 2)
    if version == _CLASSIC_VERSION:
        offset_format, entry_count_format, offset_size, entry_count_size = "I", "H", 4, 2
    elif version == _BIG_TIFF_VERSION:
        offset_format, entry_count_format, offset_size, entry_count_size = "Q", "Q", 8, 8
    else:
        raise ValueError(f"invalid TIFF version {version}")
    (directory_offset,) = unpack_at(offset_format, offset_size)
    (entry_count,) = unpack_at(entry_count_format, directory_offset)
    if entry_count > _MAX_COUNT:
        raise ValueError(f"invalid TIFF entry count {entry_count}")

    # An entry is a 2-byte tag, a 2-byte type, a value count, and the values or their offset.
    entry_size = 4 + 2 * offset_size
    tags: dict[TiffTag, tuple[int, ...]] = {}
    for entry_index in range(entry_count):
        entry_offset = directory_offset + entry_count_size + entry_index * entry_size
        tag, field_type, value_count, values_offset = unpack_at(f"HH2{offset_format}", entry_offset)
        if tag not in TiffTag or tag in tags or value_count == 0:  # libtiff also uses the first of duplicate tags
            continue
        if field_type not in _INTEGER_FORMATS or value_count > _MAX_COUNT:
            raise ValueError(f"invalid TIFF tag {tag}: type {field_type}, count {value_count}")
        values_format = f"{value_count}{_INTEGER_FORMATS[field_type]}"
        if struct.calcsize(byte_order + values_format) <= offset_size:
            values_offset = entry_offset + entry_size - offset_size
        tags[TiffTag(tag)] = unpack_at(values_format, values_offset)
    return tags
