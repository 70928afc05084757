"""Reading of depth and color images. The format is detected from the content."""

import math
import re
import struct
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO

import cv2
import numpy as np

from c3vd_build.errors import BadInput, C3VDError, MissingDependencyError, translate_errors
from c3vd_build.evaluation.predictions.limits import check_image_size
from c3vd_build.utils.opencv import decode_with_opencv
from c3vd_build.utils.types import Array

IMAGE_SUFFIXES = (".pfm", ".png", ".tif", ".tiff")
COLOR_SUFFIXES = (".png", ".tif", ".tiff", ".jpg", ".jpeg", ".webp", ".bmp")

_MAX_HEADER_BYTES = 256
_PNG_PREFIX = b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR"
_PNG_HEADER = struct.Struct(">IIBB")  # width, height, bit depth, color type
_PNG_COLOR_FLAG = 2  # of the color type
_PFM_HEADER_PATTERN = re.compile(rb"(P[fF])\s+(\d+)\s+(\d+)\s+(\S+)[ \t]*\r?\n")
_TIFF_PREFIXES = (b"II", b"MM")
_PILLOW_PREFIXES = (b"\xff\xd8", b"RIFF", b"BM")  # JPEG, WebP and BMP
_MAX_FLOAT_COLOR_MEAN = 1.5  # unclamped renders exceed 1 in a few pixels


@dataclass(frozen=True)
class _OpenImage:
    """An image of which only the header has been read."""

    shape: tuple[int, ...]
    is_8_bit: bool  # or fewer bits
    decode: Callable[[], Array]  # color channels are in RGB order


def is_8_bit_image(path: Path) -> bool:
    """Return whether the image has at most 8 bits per value. Only the header is read."""
    with _open_image(path) as image:
        return image.is_8_bit


def read_depth_image(path: Path) -> Array:
    """Return the stored values of an image of 16 bits or more."""
    with _open_image(path) as image:
        if image.is_8_bit:
            raise BadInput(
                f"{path} has 8 bits per value, which is too coarse for depth.", "Save 16-bit integers or floats."
            )
        check_image_size(path, image.shape)
        return image.decode()


def has_color_channels(path: Path) -> bool:
    """Return whether the image has more than one channel, apart from alpha. Only the header is read."""
    with _open_image(path) as image:
        return len(image.shape) == 3 and min(image.shape) >= 3


def read_color_image(path: Path) -> Array:
    """Return an image as H x W x 3 uint8 RGB. Alpha is ignored, gray is repeated, and floats range from 0 to 1."""
    with _open_image(path) as image:
        check_image_size(path, image.shape[:2])
        pixels = image.decode()
    if pixels.ndim == 2:
        pixels = np.dstack([pixels] * 3)
    pixels = pixels[..., :3]
    if pixels.dtype == np.uint16:
        pixels = np.rint(pixels / 257)
    elif pixels.dtype.kind == "f" and np.abs(pixels).mean(dtype=float) <= _MAX_FLOAT_COLOR_MEAN:
        pixels = np.rint(pixels.clip(0, 1) * 255)
    elif pixels.dtype != np.uint8:
        raise BadInput(
            f"{path} has {pixels.dtype} values from {pixels.min():g} to {pixels.max():g}, expected uint8, uint16, "
            "or floats from 0 to 1."
        )
    return np.ascontiguousarray(pixels, np.uint8)


@contextmanager
def _open_image(path: Path) -> Iterator[_OpenImage]:
    def create_error(cause: Exception) -> BadInput | None:  # a corrupt file raises many exception types
        if isinstance(cause, C3VDError):
            return None
        return BadInput(f"{path} is truncated, corrupt or not a {path.suffix} image.", "Save it again.")

    with path.open("rb") as file, translate_errors(create_error):
        prefix = file.read(_MAX_HEADER_BYTES)
        file.seek(0)
        if prefix.startswith(_PNG_PREFIX):
            yield _open_png(file, prefix)
        elif prefix.startswith(_TIFF_PREFIXES):
            yield _open_tiff(file, path)
        elif prefix.startswith(_PILLOW_PREFIXES):
            yield _open_with_pillow(file)
        else:
            yield _open_pfm(file, prefix)


def _open_png(file: IO[bytes], prefix: bytes) -> _OpenImage:
    width, height, bit_depth, color_type = _PNG_HEADER.unpack_from(prefix, len(_PNG_PREFIX))
    shape = (height, width, 3) if color_type & _PNG_COLOR_FLAG else (height, width)
    return _OpenImage(shape, bit_depth <= 8, partial(_decode_file_with_opencv, file))


def _open_tiff(file: IO[bytes], path: Path) -> _OpenImage:
    import tifffile

    page = tifffile.TiffFile(file).pages.first

    def decode_page() -> Array:
        # OpenCV lacks these formats. tifffile lacks LZW and the float predictor without the 80 MB of imagecodecs.
        opencv_unsupported_compressions = (tifffile.COMPRESSION.ZSTD, tifffile.COMPRESSION.LZMA)
        if page.dtype != np.float16 and page.compression not in opencv_unsupported_compressions:
            return _decode_file_with_opencv(file)
        if page.compression not in tifffile.TIFF.DECOMPRESSORS or page.predictor not in tifffile.TIFF.UNPREDICTORS:
            raise MissingDependencyError(
                f"The compression or predictor of {path} requires imagecodecs.",
                "Run `pip install imagecodecs`, or with `uv tool install`, add `--with imagecodecs`.",
            )
        return page.asarray(maxworkers=1)

    return _OpenImage(page.shape, np.max(page.bitspersample) <= 8, decode_page)


def _open_with_pillow(file: IO[bytes]) -> _OpenImage:
    from PIL import Image  # unlike OpenCV, it rejects a truncated JPEG

    image = Image.open(file)
    shape = (image.height, image.width) if image.mode in ("1", "L") else (image.height, image.width, 3)
    return _OpenImage(shape, True, lambda: np.asarray(image.convert("RGB")))


def _open_pfm(file: IO[bytes], prefix: bytes) -> _OpenImage:
    header = _PFM_HEADER_PATTERN.match(prefix)
    if header is None:
        raise ValueError("no PNG, TIFF or PFM header")
    signature, width, height, scale = header.groups()
    shape = (int(height), int(width)) if signature == b"Pf" else (int(height), int(width), 3)
    # Writers store the values unscaled, so only the scale's sign is used. OpenCV would divide by its magnitude.
    dtype = np.dtype("<f4" if float(scale) < 0 else ">f4")

    def decode_rows() -> Array:
        file.seek(header.end())
        bottom_up_rows = np.frombuffer(file.read(math.prod(shape) * dtype.itemsize), dtype).reshape(shape)
        return bottom_up_rows[::-1]

    return _OpenImage(shape, False, decode_rows)


def _decode_file_with_opencv(file: IO[bytes]) -> Array:
    file.seek(0)
    pixels = decode_with_opencv(file.read(), cv2.IMREAD_UNCHANGED)
    return pixels if pixels.ndim == 2 else cv2.cvtColor(pixels, cv2.COLOR_BGR2RGB)
