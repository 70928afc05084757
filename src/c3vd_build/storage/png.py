"""A fast, lossless PNG codec. Color images are RGB or RGBA; single-channel images are two-dimensional."""

import io
import struct
from collections.abc import Iterator
from importlib.util import find_spec
from typing import NamedTuple

import deflate
import numpy as np
from isal import igzip_lib, isal_zlib

from c3vd_build.utils.types import Array

_HAS_KORNIA = find_spec("kornia_rs") is not None  # it has no wheel for Python 3.15
if _HAS_KORNIA:
    import kornia_rs
else:
    import PIL.Image

SIGNATURE = b"\x89PNG\r\n\x1a\n"

_DECODE_MEMORY_BYTES = 64 << 20
_UP_FILTER = 2
_BLOCK_ROWS = 32
_COLOR_TYPES: dict[tuple[int, ...], int] = {(): 0, (3,): 2, (4,): 6}  # by `pixels.shape[2:]`

# The decoder must be told the mode, which follows from the header's bit depth and color type.
_MODES = {(8, 0): "L", (16, 0): "L", (8, 2): "RGB", (8, 6): "RGBA"}


class _Header(NamedTuple):
    width: int
    height: int
    bit_depth: int
    color_type: int
    is_interlaced: bool

    @property
    def mode(self) -> str:
        return _MODES[self.bit_depth, self.color_type]

    @property
    def scanline_bytes(self) -> int:
        """The size of one row in the decompressed stream, including its leading filter type."""
        return 1 + self.width * len(self.mode) * self.bit_depth // 8


class _Chunk(NamedTuple):
    type: bytes
    content: memoryview
    is_valid: bool  # complete, and with a correct CRC


def get_mode(data: bytes) -> str | None:
    """Return "L", "RGB" or "RGBA", or None if `data` is not a PNG that `decode` supports."""
    if not data.startswith(SIGNATURE):
        return None
    return _MODES.get(struct.unpack_from("BB", data, 24))


def decode(data: bytes) -> Array:
    """Return the pixels as a writable array. Raise ValueError if `data` is corrupt or `get_mode(data)` is None."""
    try:
        pixels = _decode_with_fastest_decoder(data)
    except Exception as error:  # kornia-rs raises nothing more specific, even when memory runs out
        check_memory()
        raise ValueError("the PNG is corrupt") from error
    return pixels[..., 0] if pixels.shape[2] == 1 else pixels


def encode(pixels: Array) -> bytes:
    """Encode a uint8 array (H, W, 3) or (H, W, 4), or a uint8 or uint16 array (H, W)."""
    height, width = pixels.shape[:2]
    rows = np.ascontiguousarray(pixels, pixels.dtype.newbyteorder(">")).view(np.uint8).reshape(height, -1)
    # The Up filter stores each row's difference from the row above. It compresses well and is the fastest to reverse.
    filtered = np.empty((height, 1 + rows.shape[1]), np.uint8)
    filtered[:, 0] = _UP_FILTER
    filtered[0, 1:] = rows[0]
    np.subtract(rows[1:], rows[:-1], out=filtered[1:, 1:])
    # Sensor noise in color images never repeats, so a window larger than run-length encoding needs only costs time.
    window_bits = 1 if pixels.ndim == 3 else 15
    compressed = igzip_lib.compress(filtered.data, 2, igzip_lib.COMP_ZLIB, hist_bits=window_bits)
    header = struct.pack(">IIBBxxx", width, height, 8 * pixels.itemsize, _COLOR_TYPES[pixels.shape[2:]])
    return b"".join(
        [SIGNATURE, *_encode_chunk(b"IHDR", header), *_encode_chunk(b"IDAT", compressed), *_encode_chunk(b"IEND", b"")]
    )


def get_valid_chunk_types(data: bytes) -> set[bytes]:
    """Return the PNG's chunk types, or an empty set if it is truncated or fails a CRC check."""
    types = set()
    for chunk in _iter_chunks(data):
        if not chunk.is_valid:
            return set()
        types.add(chunk.type)
    return types if data.startswith(SIGNATURE) and b"IEND" in types else set()


def check_memory() -> None:
    """Raise MemoryError if there is too little memory to decode a frame, so a valid file is not reported corrupt."""
    np.empty(_DECODE_MEMORY_BYTES, np.uint8)


def _decode_with_fastest_decoder(data: bytes) -> Array:
    """Return a height x width x channels array."""
    if get_mode(data) is None:
        raise ValueError("expected an 8-bit gray, RGB or RGBA PNG, or a 16-bit gray PNG")
    header = _Header(*struct.unpack_from(">16xIIBBxx?", data))
    if _HAS_KORNIA and header.bit_depth == 8:
        # Image.decode would copy the pixels. This function panics if it cannot allocate them, so that is tested first.
        np.empty((header.height, header.scanline_bytes), np.uint8)
        mode = "mono" if header.mode == "L" else header.mode.lower()
        return np.asarray(kornia_rs.io.decode_image_png_u8(data, (header.height, header.width), mode))
    compressed = _read_compressed_scanlines(data)
    if (pixels := _decode_up_filtered(header, compressed)) is not None:
        return pixels
    if _HAS_KORNIA:
        return np.asarray(kornia_rs.image.Image.decode(data, header.mode))
    return _decode_with_pillow(data, header, compressed)


def _read_compressed_scanlines(data: bytes) -> bytes:
    """Join the IDAT chunks. This checks their CRCs, which Pillow's decoder ignores."""
    contents: list[memoryview] = []
    for chunk in _iter_chunks(data):
        if chunk.type == b"IEND":
            return b"".join(contents)
        is_critical = chunk.type[:1].isupper()
        if is_critical and not chunk.is_valid:
            raise ValueError(f"chunk {chunk.type!r} is truncated or has an incorrect CRC")
        if chunk.type == b"IDAT":
            contents.append(chunk.content)
    raise ValueError("chunk b'IEND' is missing")


def _decode_up_filtered(header: _Header, compressed: bytes) -> Array | None:
    """Decode an image whose rows all have the Up filter, as `encode` writes them. Return None for any other.

    This is faster than Pillow, and for 16 bits also faster than kornia-rs.
    """
    if header.is_interlaced or isal_zlib.decompressobj().decompress(compressed[:1024], 1) != bytes([_UP_FILTER]):
        return None
    scanlines = deflate.zlib_decompress(compressed, header.height * header.scanline_bytes)
    rows = np.frombuffer(scanlines, np.uint8).reshape(header.height, header.scanline_bytes)
    if (rows[:, 0] != _UP_FILTER).any():
        return None
    _accumulate_rows(rows)
    dtype = np.dtype(f"u{header.bit_depth // 8}")
    pixels = rows[:, 1:].copy().view(dtype.newbyteorder(">"))  # the copy is aligned, so its bytes swap faster
    return pixels.astype(dtype, copy=False).reshape(header.height, header.width, -1)


def _accumulate_rows(rows: Array) -> None:
    """Replace each row with the sum of all rows up to it. np.cumsum would take ten times as long."""
    # First within all blocks at once, and then from block to block, which takes few NumPy calls.
    for offset in range(1, _BLOCK_ROWS):
        rows[offset::_BLOCK_ROWS] += rows[offset - 1 : -1 : _BLOCK_ROWS]
    for top in range(_BLOCK_ROWS, len(rows), _BLOCK_ROWS):
        rows[top : top + _BLOCK_ROWS] += rows[top - 1]


def _decode_with_pillow(data: bytes, header: _Header, compressed: bytes) -> Array:
    pixels = np.array(PIL.Image.open(io.BytesIO(data), formats=["PNG"]))
    # If the stream has too few rows, Pillow leaves the others at zero and raises no error.
    if not pixels[-1].any():
        expected_size = header.height * header.scanline_bytes
        if len(isal_zlib.decompressobj().decompress(compressed, expected_size)) < expected_size:
            raise ValueError(f"the image data has fewer than {header.height} rows")
    return np.atleast_3d(pixels)


def _encode_chunk(chunk_type: bytes, content: bytes) -> list[bytes]:
    return [
        len(content).to_bytes(4),
        chunk_type,
        content,
        deflate.crc32(content, deflate.crc32(chunk_type)).to_bytes(4),
    ]


def _iter_chunks(data: bytes) -> Iterator[_Chunk]:
    view, start = memoryview(data), len(SIGNATURE)
    while start < len(data):
        end = start + 8 + int.from_bytes(view[start : start + 4])
        is_valid = end + 4 <= len(data) and deflate.crc32(view[start + 4 : end]) == int.from_bytes(view[end : end + 4])
        yield _Chunk(data[start + 4 : start + 8], view[start + 8 : end], is_valid)
        start = end + 4
