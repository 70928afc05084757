"""Undistortion: resampling fisheye frames, or a larger pinhole view, to a pinhole view."""

import math
from typing import NamedTuple, Self

import cv2
import numpy as np

from c3vd_build.core.cameras import BLOCK_ROWS, Camera, FieldMask, Fisheye
from c3vd_build.core.resampling import LabelSampler, Resizer
from c3vd_build.utils.types import Array

# A 3 x 3 binomial blur anti-aliases samples that lie up to this many source pixels apart.
_MAX_SAMPLE_SPACING_PX = 3.1
_MAX_GRID_SIZE_PX = 2048
_BAND_ROWS = 128  # a band's source pixels are curved, so thinner bands would blur many of them twice


class _Band(NamedTuple):
    """Consecutive output rows, whose source pixels fit in the CPU cache."""

    rows: slice
    source_region: tuple[slice, slice]
    u: Array  # relative to that region
    v: Array

    @classmethod
    def from_coordinates(cls, rows: slice, u: Array, v: Array, blur_radius: int) -> Self:
        left, top = (max(0, int(coordinates.min()) - blur_radius) for coordinates in (u, v))
        right, bottom = (int(coordinates.max()) + blur_radius + 2 for coordinates in (u, v))
        return cls(rows, (slice(top, bottom), slice(left, right)), u - left, v - top)


class Undistorter:
    """A thread-safe resampler from the lens of `field_mask` to `view`, with precomputed lookup tables."""

    def __init__(self, field_mask: FieldMask, view: Camera) -> None:
        lens = field_mask.lens
        self._size = (view.width, view.height)
        self._empty_mask = _compute_empty_mask(field_mask, view)
        u, v = _compute_source_coordinates(lens, view)
        self._label_sampler = LabelSampler(u, v, (lens.width, lens.height), lens.focal_px)

        # The downscale factor peaks at the center. Above _MAX_SAMPLE_SPACING_PX, color is supersampled
        # and averaged, so that each pixel is filtered over its footprint.
        relative_spacing = lens.a0 / view.focal_px / _MAX_SAMPLE_SPACING_PX
        supersampling = max(1, min(math.ceil(relative_spacing), _MAX_GRID_SIZE_PX // max(self._size)))
        radius = math.ceil(relative_spacing / supersampling)
        self._kernel_size = (2 * radius + 1, 2 * radius + 1)
        if supersampling > 1:
            u, v = _compute_source_coordinates(
                lens, view.resized(view.width * supersampling, view.height * supersampling)
            )

        self._grid_shape = u.shape
        u, v = u.clip(0, lens.width - 1), v.clip(0, lens.height - 1)
        band_rows = (slice(top, top + _BAND_ROWS) for top in range(0, len(u), _BAND_ROWS))
        self._bands = [_Band.from_coordinates(rows, u[rows], v[rows], radius) for rows in band_rows]

    def resample_color(self, rgb: Array) -> Array:
        sampled: Array = np.empty((*self._grid_shape, 3), np.uint8)
        for band in self._bands:
            # The binomial kernel also cancels the stripes of interlaced video, whose period is two rows.
            blurred = cv2.GaussianBlur(rgb[band.source_region], self._kernel_size, 0)
            # remap is faster on four channels than on three, even with both conversions.
            rgba = cv2.cvtColor(blurred, cv2.COLOR_RGB2RGBA)
            rgba = cv2.remap(rgba, band.u, band.v, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE)
            cv2.cvtColor(rgba, cv2.COLOR_RGBA2RGB, dst=sampled[band.rows])
        if sampled.shape[1] != self._size[0]:
            sampled = cv2.resize(sampled, self._size, interpolation=cv2.INTER_AREA)
        return _clear_empty_pixels(sampled, self._empty_mask)

    def resample_depth(self, codes: Array) -> Array:
        return _clear_empty_pixels(self._label_sampler.resample_depth(codes), self._empty_mask)

    def resample_mask(self, mask: Array) -> Array:
        return _clear_empty_pixels(self._label_sampler.resample_mask(mask), self._empty_mask)


class PinholeDownscaler(Resizer):
    """A resampler from a pinhole view to a smaller size of the same view."""

    def __init__(self, field_mask: FieldMask, source_view: Camera, target_view: Camera) -> None:
        super().__init__(
            (source_view.width, source_view.height), (target_view.width, target_view.height), source_view.focal_px
        )
        self._empty_mask = _compute_empty_mask(field_mask, target_view)

    def resample_color(self, rgb: Array) -> Array:
        return _clear_empty_pixels(super().resample_color(rgb), self._empty_mask)

    def resample_depth(self, codes: Array) -> Array:
        return _clear_empty_pixels(super().resample_depth(codes), self._empty_mask)

    def resample_mask(self, mask: Array) -> Array:
        return _clear_empty_pixels(super().resample_mask(mask), self._empty_mask)


def _compute_empty_mask(field_mask: FieldMask, view: Camera) -> Array | None:
    """Return the mask of the pixels of `view` outside the lit area, or None if there are none."""
    return ~field_mask.compute_filled_mask(view) if field_mask.has_empty_pixels(view) else None


def _clear_empty_pixels(image: Array, empty_mask: Array | None) -> Array:
    """Set the pixels in `empty_mask` to 0, in place."""
    if empty_mask is not None:
        cv2.subtract(image, image, dst=image, mask=empty_mask.view(np.uint8))
    return image


def _compute_source_coordinates(lens: Fisheye, view: Camera) -> tuple[Array, Array]:
    coordinates = np.empty((2, view.height, view.width), np.float32)
    columns, rows = np.arange(view.width), np.arange(view.height)[:, None]
    for top in range(0, view.height, BLOCK_ROWS):
        block = slice(top, top + BLOCK_ROWS)
        coordinates[:, block] = lens.project(*view.rays(columns, rows[block]))
    return coordinates[0], coordinates[1]
