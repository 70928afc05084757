"""Properties of C3VD's colonoscope: the lit area of its frames and its maximum motion."""

import numpy as np

from c3vd_build.core.cameras import FieldMask, Fisheye
from c3vd_build.utils.types import Array

MAX_STEP_MM = 20  # between consecutive frames; real cameras move less than 1 mm

_FRAME_WIDTH_PX, _FRAME_HEIGHT_PX = 1350, 1080
_CORNER_EDGES = (((0, 252), (203, 0)), ((1149, 0), (1349, 250)), ((1349, 829), (1147, 1079)), ((201, 1079), (0, 828)))
_MARGIN_PX = 4  # 2 px for the octagon's error, and 2 px so that no filter kernel includes dark pixels
_CORNER_SQUARE_PX = 80
_MIN_LIT_VALUE = 20  # a corner square's median is 0 in raw frames, and 45 or more in undistorted ones


def create_field_mask(lens: Fisheye, margin_px: float = _MARGIN_PX) -> FieldMask:
    """Return the lit octagon, scaled to the image size of `lens`."""
    scale_x, scale_y = lens.width / _FRAME_WIDTH_PX, lens.height / _FRAME_HEIGHT_PX
    corner_edges = tuple(
        ((u0 * scale_x, v0 * scale_y), (u1 * scale_x, v1 * scale_y)) for (u0, v0), (u1, v1) in _CORNER_EDGES
    )
    return FieldMask(lens, corner_edges, margin_px)


def has_lit_corners(rgb: Array) -> bool:
    """Return whether all four corners are lit, which is never true of a raw frame.

    A corner is lit only if most of its values are, because one dark corner contains a white icon.
    """
    side_px = max(1, round(_CORNER_SQUARE_PX * rgb.shape[1] / _FRAME_WIDTH_PX))
    corner_slices = (slice(None, side_px, 4), slice(-side_px, None, 4))
    corners = (rgb[rows, columns] for rows in corner_slices for columns in corner_slices)
    return all(np.count_nonzero(corner >= _MIN_LIT_VALUE) > corner.size / 2 for corner in corners)
