"""Resampling of color, depth and masks. Depth and masks are never interpolated across an edge."""

from typing import Protocol

import cv2
import numpy as np

from c3vd_build.core.cameras import NO_CROP, CenterCrop, rescale_coordinate
from c3vd_build.utils.types import Array

_SATURATED_CODE = np.iinfo(np.uint16).max  # invalid depth, like 0

_MAX_EDGE_DIVISOR = 32  # about 3%
# At a low resolution, a continuous surface of this slope (83 degrees) changes by more than 3% per pixel.
_MAX_SURFACE_SLOPE = 8
_MAX_RELATIVE_STEP = 0.05  # a pixel that differs by more from both neighbors lies between two edges


def compute_edge_divisor(focal_px: float) -> int:
    """Return n such that adjacent depths form an edge if their relative difference exceeds 1 / n."""
    return max(1, round(min(_MAX_EDGE_DIVISOR, focal_px / _MAX_SURFACE_SLOPE)))


def extrapolate_depth(depth: Array, u: Array, v: Array) -> Array:
    """Return the depth at (u, v): that of the nearest pixel, continued along the slope of its own surface.

    The slope on each axis is the smaller of the two one-sided differences, so it does not span a depth edge.
    """
    height, width = depth.shape
    columns, rows = np.rint(u).astype(np.intp).clip(0, width - 1), np.rint(v).astype(np.intp).clip(0, height - 1)
    indices = rows * width + columns
    nearest = depth.take(indices)
    extrapolated: Array = nearest.astype(np.float64)
    for coordinate, pixel, length, step in ((u, columns, width, 1), (v, rows, height, width)):
        backward = nearest - depth.take(indices - step * (pixel > 0))
        forward = depth.take(indices + step * (pixel < length - 1)) - nearest
        slope = np.where(np.abs(backward) < np.abs(forward), backward, forward)
        is_surface = (backward * forward > 0) & (np.abs(slope) < _MAX_RELATIVE_STEP * nearest)
        extrapolated += slope * is_surface * (coordinate - pixel)
    return extrapolated


class Resampler(Protocol):
    """A conversion of one camera's images to another camera."""

    def resample_color(self, rgb: Array) -> Array: ...

    def resample_depth(self, codes: Array) -> Array: ...

    def resample_mask(self, mask: Array) -> Array: ...


class IdentityResampler:
    """The resampler from a camera to itself."""

    def resample_color(self, rgb: Array) -> Array:
        return rgb

    def resample_depth(self, codes: Array) -> Array:
        return codes

    def resample_mask(self, mask: Array) -> Array:
        return _binarize_mask(mask)


class LabelSampler:
    """A sampler of depth and masks of `source_size` at the fixed float32 coordinates (u, v)."""

    def __init__(self, u: Array, v: Array, source_size: tuple[int, int], source_focal_px: float) -> None:
        width, height = source_size
        self._u, self._v = u.clip(0, width - 1), v.clip(0, height - 1)
        # All four neighbors use one table of top-left indices, so that it stays in the CPU cache.
        self._top_left = _compute_cell_indices(self._v, height) * width + _compute_cell_indices(self._u, width)
        self._nearest = np.rint(self._v).astype(np.intp) * width + np.rint(self._u).astype(np.intp)
        self._edge_divisor = compute_edge_divisor(source_focal_px)

    def resample_mask(self, mask: Array) -> Array:
        return _binarize_mask(mask.take(self._nearest, mode="wrap"))  # the indices are in range; "wrap" is fastest

    def resample_depth(self, codes: Array) -> Array:
        """Interpolate uint16 depth bilinearly, or use the nearest pixel at edges. Invalid depth becomes 0."""
        depth = self._interpolate_depth(codes)
        edge_indices = self._find_edge_indices(codes)
        nearest = codes.take(self._nearest.take(edge_indices))
        depth.put(edge_indices, np.where(nearest == _SATURATED_CODE, 0, nearest))
        return depth

    def _interpolate_depth(self, codes: Array) -> Array:
        return cv2.remap(codes, self._u, self._v, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE)

    def _find_edge_indices(self, codes: Array) -> Array:
        """Return the flat indices of the samples whose four source pixels include an edge."""
        flat, width = codes.ravel(), codes.shape[1]
        a, b, c, d = (flat[offset:].take(self._top_left, mode="wrap") for offset in (0, 1, width, width + 1))
        min_code = np.minimum(np.minimum(a, b), np.minimum(c, d))
        max_code = np.maximum(np.maximum(a, b), np.maximum(c, d))
        return np.flatnonzero(self._is_edge(min_code, max_code))

    def _is_edge(self, min_code: Array, max_code: Array) -> Array:
        return np.asarray((max_code - min_code > min_code // self._edge_divisor) | (max_code == _SATURATED_CODE))


class Resizer(LabelSampler):
    """A resampler from the `crop` of one (width, height) to another."""

    def __init__(
        self,
        source_size: tuple[int, int],
        target_size: tuple[int, int],
        source_focal_px: float,
        crop: CenterCrop = NO_CROP,
    ) -> None:
        columns, rows = (
            rescale_coordinate(np.arange(target_length, dtype=np.float32), source_length * fraction / target_length)
            + source_length * (1 - fraction) / 2
            for source_length, target_length, fraction in zip(source_size, target_size, crop, strict=True)
        )
        u, v = np.meshgrid(columns, rows)
        super().__init__(u, v, source_size, source_focal_px)
        self._top_rows = _compute_cell_indices(rows, source_size[1])
        self._left_columns = _compute_cell_indices(columns, source_size[0])
        self._nearest_rows = self._nearest[:, 0] // source_size[0]
        self._nearest_columns = self._nearest[0] % source_size[0]
        self._size = target_size
        self._crop = crop
        self._uncropped_size = round(target_size[0] / crop.width_fraction), round(target_size[1] / crop.height_fraction)
        is_downscaling = self._uncropped_size[0] < source_size[0] or self._uncropped_size[1] < source_size[1]
        self._interpolation = cv2.INTER_AREA if is_downscaling else cv2.INTER_LINEAR

    def resample_color(self, rgb: Array) -> Array:
        resized = cv2.resize(rgb, self._uncropped_size, interpolation=self._interpolation)
        return resized if self._crop == NO_CROP else self._crop_color(resized)

    def resample_mask(self, mask: Array) -> Array:
        return _binarize_mask(_select_columns(mask[self._nearest_rows], self._nearest_columns))

    def _interpolate_depth(self, codes: Array) -> Array:
        # cv2.resize is four times as fast as remap, but rounds differently, and downscaled depth is stored by builds.
        if self._interpolation == cv2.INTER_LINEAR and self._crop == NO_CROP:
            return cv2.resize(codes, self._size)
        return super()._interpolate_depth(codes)

    def _find_edge_indices(self, codes: Array) -> Array:
        # The samples form a grid, so entire rows can be selected, which is faster than a lookup for each pixel.
        upper, lower = codes[self._top_rows], codes[self._top_rows + 1]
        column_min, column_max = np.minimum(upper, lower), np.maximum(upper, lower)
        min_code = np.minimum(column_min[:, :-1], column_min[:, 1:])
        max_code = np.maximum(column_max[:, :-1], column_max[:, 1:])
        is_edge = self._is_edge(min_code, max_code).view(np.uint8)
        return np.flatnonzero(_select_columns(is_edge, self._left_columns).view(bool))

    def _crop_color(self, resized: Array) -> Array:
        crop_size = np.multiply(self._uncropped_size, self._crop)
        corner = (self._uncropped_size - crop_size) / 2
        if np.allclose(corner, corner.round()) and np.allclose(crop_size, self._size):
            (left, top), (width, height) = corner.round().astype(int), self._size
            return resized[top : top + height, left : left + width].copy()
        # The crop's edges lie between pixels. Bilinear interpolation would blur the image.
        scale = crop_size / self._size
        resized_from_target = np.column_stack([np.diag(scale), corner + (scale - 1) / 2])
        flags = cv2.INTER_CUBIC | cv2.WARP_INVERSE_MAP
        return cv2.warpAffine(resized, resized_from_target, self._size, flags=flags, borderMode=cv2.BORDER_REPLICATE)


def _compute_cell_indices(coordinates: Array, length: int) -> Array:
    """Return the index of the first of the two pixels that each coordinate lies between."""
    return coordinates.astype(np.intp).clip(0, length - 2)


def _select_columns(image: Array, columns: Array) -> Array:
    """Return `image[:, columns]`. Selecting rows of the transpose is twice as fast."""
    return cv2.transpose(cv2.transpose(image)[columns])


def _binarize_mask(mask: Array) -> Array:
    return np.asarray((mask != 0) * np.uint8(255))
