"""PSNR, SSIM and MS-SSIM of a rendered view.

`prediction` and `truth` are (H, W, 3) uint8, and `mask` is (H, W) bool and marks the scored pixels. The other pixels
affect no metric, at any scale. A metric that has nothing to score is NaN.
"""

import math
from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice
from typing import NamedTuple

import cv2
import numpy as np

from c3vd_build.utils.types import Array

_MAX_VALUE = 255
_MIN_SQUARED_ERROR = 0.5  # half that of the best imperfect render, which has one value that is off by 1
_WINDOW_SIZE = 11
_WINDOW_RADIUS = _WINDOW_SIZE // 2
_WINDOW_INTERIOR = np.s_[_WINDOW_RADIUS:-_WINDOW_RADIUS, _WINDOW_RADIUS:-_WINDOW_RADIUS]
_GAUSSIAN_KERNEL = cv2.getGaussianKernel(_WINDOW_SIZE, 1.5, cv2.CV_32F)
_C1 = (0.01 * _MAX_VALUE) ** 2
_C2 = (0.03 * _MAX_VALUE) ** 2
_SCALE_WEIGHTS = np.array([0.0448, 0.2856, 0.3001, 0.2363, 0.1333])  # Wang, Simoncelli and Bovik, 2003
_MIN_WEIGHT = 1e-12  # avoids a division by 0 where no pixel is scored

type _WindowFilter = Callable[[Array], Array]  # returns the weighted mean of the window around each pixel


class _Similarity(NamedTuple):
    """Means over the scored windows of one scale, as (3,) arrays with a value for each channel."""

    ssim: Array
    contrast_structure: Array


class _WindowMoments(NamedTuple):
    """Gaussian-weighted statistics of the window around each pixel."""

    squared_mean: Array
    variance: Array


def compute_image_metrics(prediction: Array, truth: Array, mask: Array | None = None) -> dict[str, float]:
    """Return `psnr`, `ssim` and `ms_ssim` by name. The last two share the full-resolution scale."""
    scales = list(_compare_scales(prediction, truth, mask))
    return {
        "psnr": compute_psnr(prediction, truth, mask),
        "ssim": _reduce_to_ssim(scales),
        "ms_ssim": _reduce_to_ms_ssim(scales),
    }


def compute_psnr(prediction: Array, truth: Array, mask: Array | None = None) -> float:
    """Return 10 log10(255^2 / MSE) in dB, over all channels of the scored pixels.

    An exact copy has a finite value, 3 dB above that of the best imperfect render: 110.1 dB at 512 x 512.
    """
    value_count = truth.size if mask is None else np.count_nonzero(mask) * truth.shape[2]
    if value_count == 0:
        return math.nan
    squared_error = cv2.norm(prediction, truth, cv2.NORM_L2SQR, None if mask is None else mask.view(np.uint8))
    return 10 * math.log10(_MAX_VALUE**2 * value_count / max(squared_error, _MIN_SQUARED_ERROR))


def compute_ssim(prediction: Array, truth: Array, mask: Array | None = None) -> float:
    """Return the SSIM of Wang et al. (2004), with an 11 x 11 Gaussian window of sigma 1.5 and no padding.

    This is scikit-image's `structural_similarity` with `gaussian_weights=True` and `use_sample_covariance=False`.
    A window is scored only if all its pixels are.
    """
    return _reduce_to_ssim(list(islice(_compare_scales(prediction, truth, mask), 1)))


def compute_ms_ssim(prediction: Array, truth: Array, mask: Array | None = None) -> float:
    """Return the five-scale MS-SSIM as pytorch-msssim defines it, or NaN if a side has 160 pixels or fewer.

    The first scale has the windows of `compute_ssim`. A coarser window can span most of the image, so it is scored if
    its center is, and its statistics weight each pixel by the fraction of it that is scored.
    """
    return _reduce_to_ms_ssim(list(_compare_scales(prediction, truth, mask)))


def _reduce_to_ssim(scales: list[_Similarity]) -> float:
    return float(scales[0].ssim.mean()) if scales else math.nan


def _reduce_to_ms_ssim(scales: list[_Similarity]) -> float:
    if len(scales) < len(_SCALE_WEIGHTS):
        return math.nan
    terms = np.array([*(scale.contrast_structure for scale in scales[:-1]), scales[-1].ssim])
    weighted_terms = np.maximum(terms, 0) ** _SCALE_WEIGHTS[:, None]  # a negative term has no real power
    return float(weighted_terms.prod(axis=0).mean())


def _compare_scales(prediction: Array, truth: Array, mask: Array | None) -> Iterator[_Similarity]:
    """Yield the similarity at each scale of MS-SSIM, from full resolution, until a scale has no scored window."""
    weights = np.ones(truth.shape[:2], np.float32) if mask is None else mask.astype(np.float32)
    window_mask = cv2.erode(weights, np.ones((_WINDOW_SIZE, _WINDOW_SIZE), np.uint8))[_WINDOW_INTERIOR] > 0
    channels = [*cv2.split(prediction), *cv2.split(truth)]
    window_filter: _WindowFilter = _blur
    for scale_index in range(len(_SCALE_WEIGHTS)):
        if scale_index > 0:
            channels, weights = _downsample_scored_pixels(channels, weights)
            window_mask = weights[_WINDOW_INTERIOR] > 0.5
            window_filter = partial(_blur_scored_pixels, weights, np.maximum(_blur(weights), _MIN_WEIGHT))
        if not window_mask.any():
            return
        channel_pairs = zip(channels[:3], channels[3:], strict=True)
        means = [_compare_channel(predicted, true, window_mask, window_filter) for predicted, true in channel_pairs]
        yield _Similarity(*np.transpose(means))


def _downsample_scored_pixels(channels: list[Array], weights: Array) -> tuple[list[Array], Array]:
    """Return the channels and weights at half the size. A weight is the fraction of a pixel that is scored."""
    coarse_weights = 1 - _downsample(1 - weights)  # the padding counts as scored
    divisor = np.maximum(coarse_weights, _MIN_WEIGHT)
    return [_downsample(channel * weights) / divisor for channel in channels], coarse_weights


def _downsample(channel: Array) -> Array:
    """Average blocks of 2 x 2 pixels. As in pytorch-msssim, a side of odd length is first padded with a leading 0."""
    height, width = channel.shape
    padded = cv2.copyMakeBorder(channel, height % 2, 0, width % 2, 0, cv2.BORDER_CONSTANT, value=0)
    return cv2.resize(padded, None, fx=0.5, fy=0.5, interpolation=cv2.INTER_AREA)


def _blur(values: Array) -> Array:
    return cv2.sepFilter2D(values, -1, _GAUSSIAN_KERNEL, _GAUSSIAN_KERNEL)


def _blur_scored_pixels(weights: Array, blurred_weights: Array, values: Array) -> Array:
    return np.asarray(_blur(values * weights) / blurred_weights)


def _compare_channel(predicted: Array, true: Array, window_mask: Array, window_filter: _WindowFilter) -> list[float]:
    """Return the means of SSIM and of its contrast-structure term over the (H - 10, W - 10) bool `window_mask`.

    With s = x + y and d = x - y, each factor (2xy + C) / (x^2 + y^2 + C) of SSIM equals
    (s^2 - d^2 + 2C) / (s^2 + d^2 + 2C). This form filters four maps instead of five, and the float32 rounding error
    of a bright region's variance cancels in the quotient.
    """
    sums = _compute_moments(cv2.add(predicted, true, dtype=cv2.CV_32F), window_mask, window_filter)
    differences = _compute_moments(cv2.subtract(predicted, true, dtype=cv2.CV_32F), window_mask, window_filter)
    luminance = _compute_ssim_factor(sums.squared_mean, differences.squared_mean, _C1)
    contrast_structure = _compute_ssim_factor(sums.variance, differences.variance, _C2)
    ssim = luminance * contrast_structure
    return [_compute_masked_mean(values, window_mask) for values in (ssim, contrast_structure)]


def _compute_moments(values: Array, window_mask: Array, window_filter: _WindowFilter) -> _WindowMoments:
    # Centering limits the float32 cancellation in the variance. The offset depends only on scored pixels.
    offset = round(_compute_masked_mean(values, window_mask))
    centered = values - offset
    mean = window_filter(centered)
    mean_of_squares = window_filter(np.square(centered))
    return _WindowMoments(squared_mean=np.square(mean + offset), variance=mean_of_squares - np.square(mean))


def _compute_masked_mean(values: Array, window_mask: Array) -> float:
    """Return the mean of `values` at the centers of the scored windows."""
    return cv2.mean(values[_WINDOW_INTERIOR], window_mask.view(np.uint8))[0]


def _compute_ssim_factor(sum_moment: Array, difference_moment: Array, constant: float) -> Array:
    stabilized_moment = sum_moment + 2 * constant
    return np.asarray((stabilized_moment - difference_moment) / (stabilized_moment + difference_moment))
