"""Decoding of raw images: TIFF headers, warnings, and option names in hints."""

import io
import warnings
from contextlib import suppress

import numpy as np
import pytest
from PIL import Image

from c3vd_build.catalog.modalities import DEPTH
from c3vd_build.errors import BadInput, OptionStyle, option_style
from c3vd_build.sources.raw.calibration import Calibration
from c3vd_build.sources.raw.images import decode_image
from support.reference_geometry import SMALL_CAMERA

CALIBRATION = Calibration(SMALL_CAMERA, "built in")
DEPTH_CODES = np.full((SMALL_CAMERA.height, SMALL_CAMERA.width), 300, np.uint16)


def encode_tiff(pixels, **options):
    stream = io.BytesIO()
    Image.fromarray(pixels).save(stream, "TIFF", **options)
    return stream.getvalue()


@pytest.mark.parametrize(("dtype", "big_tiff"), [("<u2", False), (">u2", False), ("<u2", True)])
def test_tiff_variants_are_decoded(dtype, big_tiff):
    data = encode_tiff(DEPTH_CODES.astype(dtype), big_tiff=big_tiff)
    np.testing.assert_array_equal(decode_image(data, DEPTH, CALIBRATION, "depth.tiff"), DEPTH_CODES)


def test_corrupt_tiff_header_emits_no_warning(capfd):
    data = encode_tiff(DEPTH_CODES)
    with warnings.catch_warnings(record=True, action="always") as caught:
        for offset in range(130):
            for corrupt_data in (data[:offset], data[:offset] + b"\x02" + data[offset + 1 :]):
                with suppress(BadInput):
                    decode_image(corrupt_data, DEPTH, CALIBRATION, "depth.tiff")
    assert caught == []
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize(
    ("style", "option"), [(OptionStyle.KEYWORD, "intrinsics="), (OptionStyle.FLAG, "--intrinsics")]
)
def test_size_error_hint_uses_option_style(style, option):
    with option_style.set(style), pytest.raises(BadInput) as caught:
        decode_image(encode_tiff(DEPTH_CODES[:20]), DEPTH, CALIBRATION, "depth.tiff")
    assert option in caught.value.hint
