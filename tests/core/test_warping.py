"""`warp` on feature maps, compared with SciPy's bilinear interpolation."""

import numpy as np
import pytest
from scipy.ndimage import map_coordinates

from c3vd_build import BadSettings, warp

K = np.array([[20, 0, 11.5], [0, 20, 7.5], [0, 0, 1]])
DEPTH = np.random.default_rng(0).uniform(0.02, 0.04, (16, 24)).astype(np.float32)
POSE = np.array([[1, 0, 0, 0.003], [0, 1, 0, -0.002], [0, 0, 1, 0], [0, 0, 0, 1]])


@pytest.mark.parametrize("dtype", ["?", "u1", "i1", "u2", "i2", "i4", "u4", "i8", "f2", "f4", ">f4", "f8"])
def test_each_channel_is_interpolated_regardless_of_the_channel_count(dtype):
    values = np.random.default_rng(1).uniform(-100 if "i" in dtype else 0, 100, (16, 24, 515))
    offset = 2**30 if dtype in ("i4", "u4", "i8", "f8") else 0  # beyond the precision of float32
    features = values > 50 if dtype == "?" else (values + offset).astype(dtype)
    image, valid, _ = warp(features, DEPTH, POSE, K)
    assert (image.dtype, image.shape) == (features.dtype, features.shape)
    assert 0.5 < valid.mean() < 1 and not image[~valid].any()

    coordinates = np.indices(DEPTH.shape) + 20 * POSE[[1, 0], 3, None, None] / DEPTH
    tolerance = {"f2": 0.04, "f4": 0.002, ">f4": 0.002, "f8": 0.002}.get(dtype, 0.502)
    for channel in (0, 200, 514):
        expected = map_coordinates(features[..., channel].astype(float), coordinates, order=1, mode="nearest")
        assert np.abs(image[..., channel] - expected)[valid].max() < tolerance
    for channels in (0, *(slice(count) for count in (1, 2, 3, 4, 5, 6, 129))):
        np.testing.assert_array_equal(warp(features[..., channels], DEPTH, POSE, K).image, image[..., channels])


def test_channels_first_array_can_be_passed_as_a_view():
    features = np.moveaxis(np.random.default_rng(1).random((6, 16, 24), np.float32), 0, -1)
    np.testing.assert_array_equal(warp(features, DEPTH, POSE, K).image, warp(features.copy(), DEPTH, POSE, K).image)


def test_non_numeric_dtype_is_rejected():
    with pytest.raises(BadSettings, match="dtype object"):
        warp(DEPTH.astype(object), DEPTH, POSE, K)
