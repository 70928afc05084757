"""Reading PNG, TIFF and PFM files."""

from importlib.util import find_spec

import cv2
import numpy as np
import pytest
from PIL import Image

from c3vd_build.errors import BadInput, MissingDependencyError
from c3vd_build.evaluation.predictions.image_io import read_depth_image

DEPTH = np.random.default_rng(0).uniform(1, 100, (12, 20)).astype(np.float32)
PREDICTOR_TAG = 317
FLOAT_PREDICTOR = 3


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("a.pfm", {}),
        ("a.tif", {"compression": "lzma"}),
        ("a.tif", {"compression": "tiff_lzw", "tiffinfo": {PREDICTOR_TAG: FLOAT_PREDICTOR}}),
        ("a.tif", {"big_tiff": True}),
        ("a.png", {"format": "TIFF"}),
    ],
)
def test_pillow_file_is_read_exactly(tmp_path, name, options):
    Image.fromarray(DEPTH).save(tmp_path / name, **options)
    np.testing.assert_array_equal(read_depth_image(tmp_path / name), DEPTH)


@pytest.mark.parametrize(("name", "dtype"), [("a.pfm", "f4"), ("a.tif", "f4"), ("a.tif", "f8"), ("a.tif", "u2")])
def test_opencv_file_is_read_exactly(tmp_path, name, dtype):
    cv2.imwrite(str(tmp_path / name), DEPTH.astype(dtype))
    np.testing.assert_array_equal(read_depth_image(tmp_path / name), DEPTH.astype(dtype))


@pytest.mark.parametrize("name", ["a.png", "a.tif"])
def test_8_bit_image_is_rejected(tmp_path, name):
    Image.fromarray(np.uint8(DEPTH)).save(tmp_path / name)
    with pytest.raises(BadInput, match=rf"{name} .*\b8\b"):
        read_depth_image(tmp_path / name)


@pytest.mark.skipif(find_spec("imagecodecs") is not None, reason="imagecodecs is installed")
def test_missing_codec_is_named_in_error(tmp_path):
    Image.fromarray(DEPTH).save(tmp_path / "a.tif", compression="zstd", tiffinfo={PREDICTOR_TAG: FLOAT_PREDICTOR})
    with pytest.raises(MissingDependencyError, match="pip install imagecodecs"):
        read_depth_image(tmp_path / "a.tif")
