"""The fast resamplers, compared with direct computations on whole images."""

import cv2
import numpy as np
import pytest
from scipy.ndimage import map_coordinates

from c3vd_build.catalog.colonoscope import create_field_mask
from c3vd_build.catalog.releases import V2
from c3vd_build.core.cameras import Pinhole
from c3vd_build.core.resampling import Resizer
from c3vd_build.core.undistortion import Undistorter

LENS = V2.lens.resized(270, 216)


@pytest.mark.parametrize("size", [(70, 53), (61, 40), (23, 17), (90, 11)])
def test_resized_labels_are_bilinear_or_nearest_at_edges(size):
    rng = np.random.default_rng(0)
    codes = rng.choice([0, 9000, 65535, 20000], (40, 60), p=[0.02, 0.02, 0.02, 0.94])
    codes = np.where(codes == 20000, codes + rng.integers(0, 700, codes.shape), codes).astype(np.uint16)
    v, u = np.meshgrid(
        *(((np.arange(new) + 0.5) * old / new - 0.5).clip(0, old - 1) for old, new in ((40, size[1]), (60, size[0]))),
        indexing="ij",
    )
    top, left = v.astype(int).clip(max=38), u.astype(int).clip(max=58)
    corners = np.array([codes[top + row, left + column] for row in (0, 1) for column in (0, 1)], int)
    is_edge = (np.ptp(corners, axis=0) > corners.min(axis=0) / 32) | (corners.max(axis=0) == 65535)
    nearest = codes[np.rint(v).astype(int), np.rint(u).astype(int)]
    expected = np.where(is_edge, nearest % 65535, map_coordinates(codes.astype(float), [v, u], order=1))
    is_unambiguous = (np.abs(u % 1 - 0.5) > 1e-3) & (np.abs(v % 1 - 0.5) > 1e-3)  # no tie for the nearest pixel

    resizer = Resizer((60, 40), size, source_focal_px=1000)
    np.testing.assert_allclose(resizer.resample_depth(codes)[is_unambiguous], expected[is_unambiguous], atol=1)
    mask = resizer.resample_mask((codes == 9000).astype(np.uint8))
    np.testing.assert_array_equal(mask[is_unambiguous], 255 * (nearest == 9000)[is_unambiguous])


@pytest.mark.parametrize("view", [Pinhole(300, 300, 80), Pinhole(200, 700, 120)])
def test_undistortion_in_bands_has_no_seams(view):
    rgb = np.random.default_rng(0).integers(0, 256, (LENS.height, LENS.width, 3), np.uint8)
    field_mask = create_field_mask(LENS)
    u, v = np.float32(LENS.project(*view.rays(*np.meshgrid(np.arange(view.width), np.arange(view.height)))))
    expected = cv2.remap(cv2.GaussianBlur(rgb, (3, 3), 0), u, v, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE)
    expected[~field_mask.compute_filled_mask(view)] = 0
    np.testing.assert_array_equal(Undistorter(field_mask, view).resample_color(rgb), expected)
