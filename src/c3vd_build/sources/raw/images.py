"""Decoding and validation of raw images."""

import io
from dataclasses import dataclass
from functools import partial

import cv2
import numpy as np
from PIL import PngImagePlugin

from c3vd_build.catalog.colonoscope import has_lit_corners
from c3vd_build.catalog.modalities import COLOR, Modality
from c3vd_build.core.cameras import Fisheye
from c3vd_build.errors import BadInput, CorruptFileError, format_option, translate_errors
from c3vd_build.sources.filesystems.base import REPLACE_FILE_HINT
from c3vd_build.sources.raw.calibration import Calibration
from c3vd_build.sources.raw.tiff import TiffTag, read_tiff_tags
from c3vd_build.storage import png
from c3vd_build.utils.opencv import decode_with_opencv
from c3vd_build.utils.types import Array

_TIFF_UNSIGNED_FORMAT = 1


@dataclass(frozen=True)
class _ImageHeader:
    size: tuple[int, int]  # width and height
    format_description: str  # for messages, such as "8-bit"
    is_single_channel_uint16: bool


def decode_image(data: bytes, modality: Modality, calibration: Calibration, location: str) -> Array:
    """Decode a PNG or TIFF to H x W or H x W x 3, with the modality's dtype.

    Raise CorruptFileError if it cannot be decoded, and BadInput if it does not match the modality or the calibration.
    """
    create_error = partial(_create_decode_error, location)
    # Check the header first, so that no memory is allocated for an image of the wrong size.
    with translate_errors(create_error):
        header = _read_png_header(data) if data.startswith(png.SIGNATURE) else _read_tiff_header(data)
    _check_size(header.size, calibration.lens, location)
    if modality.dtype is np.uint16 and not header.is_single_channel_uint16:
        raise BadInput(
            f"{location} is {header.format_description}, but {modality.name} must have one 16-bit channel.",
            REPLACE_FILE_HINT,
        )

    with translate_errors(create_error):
        pixels = _decode_pixels(data, modality)
    height, width = pixels.shape[:2]
    _check_size((width, height), calibration.lens, location)  # an orientation tag may have transposed the image
    if modality is COLOR and not calibration.is_explicit and has_lit_corners(pixels):
        raise BadInput(
            f"{location} is not a raw fisheye frame: all four corners are lit, so it is already undistorted.",
            "Use the original frames. If it is a fisheye frame with lit corners, "
            f"pass its calibration with {format_option('intrinsics')}.",
        )
    return pixels


def is_plain_rgb_png(data: bytes) -> bool:
    """Return whether `data` is a PNG from which every decoder gets the same pixels as `decode_image`."""
    chunk_types = png.get_valid_chunk_types(data) if png.get_mode(data) == "RGB" else set()
    return bool(chunk_types) and chunk_types.isdisjoint({b"eXIf", b"tRNS", b"acTL"})


def _create_decode_error(location: str, cause: Exception) -> CorruptFileError:
    """Translate any exception, because each decoding library has its own types."""
    png.check_memory()
    return CorruptFileError(f"{location} is truncated, corrupt, or not a PNG or TIFF file.", REPLACE_FILE_HINT)


def _check_size(size: tuple[int, int], lens: Fisheye, location: str) -> None:
    width, height = size
    if (width, height) != (lens.width, lens.height):
        raise BadInput(
            f"{location} is {width} x {height} px, but its calibration is for {lens.width} x {lens.height}.",
            f"Use the original frames, or pass their calibration with {format_option('intrinsics')}.",
        )


def _read_png_header(data: bytes) -> _ImageHeader:
    image = PngImagePlugin.PngImageFile(io.BytesIO(data))
    format_description = "8-bit" if image.mode in ("L", "P") else f"of type {image.mode}"
    return _ImageHeader(image.size, format_description, is_single_channel_uint16=image.mode == "I;16")


def _read_tiff_header(data: bytes) -> _ImageHeader:
    tags = read_tiff_tags(data)
    size = (tags[TiffTag.IMAGE_WIDTH][0], tags[TiffTag.IMAGE_LENGTH][0])
    bits_per_sample = tags.get(TiffTag.BITS_PER_SAMPLE, (1,))
    sample_formats = tags.get(TiffTag.SAMPLE_FORMAT, (_TIFF_UNSIGNED_FORMAT,))
    is_unsigned = sample_formats[0] == _TIFF_UNSIGNED_FORMAT

    format_description = f"{bits_per_sample[0]}-bit"
    if not is_unsigned:
        format_description += " float or signed"
    if len(bits_per_sample) > 1:
        format_description += f" with {len(bits_per_sample)} channels"
    return _ImageHeader(size, format_description, is_single_channel_uint16=bits_per_sample == (16,) and is_unsigned)


def _decode_pixels(data: bytes, modality: Modality) -> Array:
    png_mode = png.get_mode(data)
    is_color = modality.channel_count == 3
    if png_mode in (("RGB", "RGBA") if is_color else ("L",)):
        pixels = png.decode(data)
        return cv2.cvtColor(pixels, cv2.COLOR_RGBA2RGB) if png_mode == "RGBA" else pixels
    flags = cv2.IMREAD_COLOR_RGB if is_color else cv2.IMREAD_ANYDEPTH
    return decode_with_opencv(data, flags | cv2.IMREAD_IGNORE_ORIENTATION)
