"""Depth metrics and least-squares fitting. Depth is in millimeters, and inverse depth in 1 / mm."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np

from c3vd_build.core.cameras import Camera
from c3vd_build.core.warping import Reprojection
from c3vd_build.utils.types import Array

_DELTA_THRESHOLD = 1.25
_BLOCK_PIXEL_COUNT = 45_000  # keeps temporary arrays in the CPU cache
_DEPTH_BANDS_MM = {"near": (0, 30), "mid": (30, 70), "far": (70, math.inf)}
_EDGE_RATIO_THRESHOLDS = np.linspace(1.05, 1.25, 10)
_MEDIAN_SAMPLE_STEP = 61  # a prime, so that the sample does not follow the image's columns
_EPSILON = 1e-12


class Moments(NamedTuple):
    """Sufficient statistics of a set of pixels for a least-squares linear fit."""

    pixel_count: int
    predicted_mean: float
    true_mean: float
    sum_of_squares: float  # sum((predicted - predicted_mean) ** 2)
    sum_of_products: float  # sum((predicted - predicted_mean) * true)


class LinearFit(NamedTuple):
    """The coefficients of `true = slope * predicted + shift`."""

    slope: float
    shift: float


def compute_depth_errors(predicted_mm: Array, true_mm: Array) -> dict[str, float]:
    """Return the standard depth metrics by name. Both arrays are (N,) float32 and hold only the scored pixels."""
    blocks = (slice(start, start + _BLOCK_PIXEL_COUNT) for start in range(0, len(true_mm), _BLOCK_PIXEL_COUNT))
    sums = np.sum([_sum_errors(predicted_mm[block], true_mm[block]) for block in blocks], axis=0)
    means = (sums / len(true_mm)).tolist()
    abs_rel, sq_rel, mae, mse, mean_log, mean_squared_log, mean_abs_log, *deltas = means
    return {
        "abs_rel": abs_rel,
        "sq_rel_mm": sq_rel,
        "rmse_mm": math.sqrt(mse),
        "rmse_log": math.sqrt(mean_squared_log),
        "mae_mm": mae,
        **{f"delta{power}": fraction for power, fraction in enumerate(deltas, 1)},
        "log10": mean_abs_log / math.log(10),
        "silog": 100 * math.sqrt(max(0, mean_squared_log - mean_log**2)),
    }


def compute_band_errors(predicted_mm: Array, true_mm: Array) -> dict[str, float]:
    """Return abs_rel for each band of ground-truth depth, or NaN for a band without pixels."""
    relative_errors = np.abs(predicted_mm - true_mm) / true_mm
    metrics = {}
    for band, (min_mm, max_mm) in _DEPTH_BANDS_MM.items():
        metrics[f"abs_rel_{band}"] = _compute_mean(relative_errors[(true_mm >= min_mm) & (true_mm < max_mm)])
    return metrics


def compute_boundary_f1(predicted_mm: Array, true_mm: Array) -> float:
    """Return Depth Pro's boundary F1 of two (H, W) images that are 0 at unscored pixels.

    Only a pair of adjacent scored pixels can form an edge.
    """
    images = np.stack([predicted_mm, true_mm])
    thresholds = _EDGE_RATIO_THRESHOLDS[:, None]
    left, right = images[:, :, :-1], images[:, :, 1:]
    upper, lower = images[:, :-1], images[:, 1:]
    precision, recall = np.zeros((2, len(thresholds)))
    for farther, nearer in ((left, right), (right, left), (upper, lower), (lower, upper)):
        ratios = np.divide(farther, nearer, out=np.zeros_like(farther), where=nearer > 0).reshape(2, -1)
        predicted_ratios, true_ratios = ratios[:, ratios.max(axis=0, initial=0) > thresholds[0]]
        predicted_edges = predicted_ratios > thresholds
        true_edges = true_ratios > thresholds
        true_positives = np.sum(predicted_edges & true_edges, axis=1)
        precision += true_positives / predicted_edges.sum(axis=1).clip(1) / 4
        recall += true_positives / true_edges.sum(axis=1).clip(1) / 4
    f1_scores = 2 * precision * recall / (precision + recall).clip(_EPSILON)
    return float(np.average(f1_scores, weights=_EDGE_RATIO_THRESHOLDS))


def compute_reprojected_abs_rel(
    camera: Camera, source_mm: Array, target_mm: Array, target_from_source_mm: Array
) -> float:
    """Reproject the source depth into the target frame, and return its abs_rel against the target depth.

    Both images are (H, W) and 0 at unscored pixels. The result is NaN if they do not overlap.
    """
    reprojection = Reprojection(camera, source_mm, target_from_source_mm)
    sampled_mm = reprojection.sample_image(np.where(target_mm > 0, target_mm, np.float32("nan")))
    relative_errors = np.abs(reprojection.z - sampled_mm) / sampled_mm
    return _compute_mean(relative_errors[reprojection.in_bounds & np.isfinite(sampled_mm)])


def compute_median(values: Array) -> float:
    """Return the median of a non-empty (N,) array.

    np.median partitions all values around both middle elements and the last one, which is ten times slower.
    """
    lower_rank, upper_rank = (len(values) - 1) // 2, len(values) // 2
    float_type = np.promote_types(values.dtype, np.float32)  # few CPUs have a vectorized sort of uint16
    sample = np.sort(values[::_MEDIAN_SAMPLE_STEP].astype(float_type))
    low, high = sample[[int(0.48 * len(sample)), int(0.52 * len(sample))]].astype(values.dtype)
    is_below = values < low
    candidates = values.compress((values <= high) ^ is_below)
    below_count = int(np.count_nonzero(is_below))
    if below_count > lower_rank or below_count + len(candidates) <= upper_rank:  # the sample was not representative
        candidates, below_count = values, 0
    candidates = np.sort(candidates.astype(float_type))
    return (float(candidates[lower_rank - below_count]) + float(candidates[upper_rank - below_count])) / 2


def compute_moments(predicted: Array, true: Array) -> Moments:
    predicted_mean = float(predicted.mean(dtype=np.float64))
    true_mean = float(true.mean(dtype=np.float64))
    centered = predicted.astype(np.float64) - predicted_mean
    return Moments(len(true), predicted_mean, true_mean, float(centered @ centered), float(centered @ true))


def fit_line(moments: Sequence[Moments]) -> LinearFit:
    """Return the least-squares fit over the union of the pixel sets. A constant prediction gets a slope of 0."""
    counts, predicted_means, true_means, sums_of_squares, sums_of_products = np.transpose(moments)
    predicted_mean, true_mean = np.average([predicted_means, true_means], axis=1, weights=counts)
    predicted_offsets = predicted_means - predicted_mean
    sum_of_squares = sums_of_squares.sum() + counts @ predicted_offsets**2
    sum_of_products = sums_of_products.sum() + counts @ (predicted_offsets * (true_means - true_mean))
    is_constant = sum_of_squares <= counts.sum() * (_EPSILON * predicted_mean) ** 2
    slope = 0.0 if is_constant else float(sum_of_products / sum_of_squares)
    return LinearFit(slope, float(true_mean - slope * predicted_mean))


def invert_depth(inverse_depth: Array) -> Array:
    """Convert inverse depth to depth. Nonpositive values become infinity."""
    return np.divide(1, inverse_depth, out=np.full_like(inverse_depth, np.inf), where=inverse_depth > 0)


def _sum_errors(predicted_mm: Array, true_mm: Array) -> list[float]:
    """Return the sums that `compute_depth_errors` averages. OpenCV accumulates them in float64."""
    errors = predicted_mm - true_mm
    relative_errors = errors / true_mm
    log_errors = cv2.log(predicted_mm / true_mm)
    abs_log_errors = np.abs(log_errors)
    return [
        cv2.norm(relative_errors, cv2.NORM_L1),
        cv2.norm(relative_errors * errors, cv2.NORM_L1),
        cv2.norm(errors, cv2.NORM_L1),
        cv2.norm(errors, cv2.NORM_L2SQR),
        cv2.sumElems(log_errors)[0],
        cv2.norm(log_errors, cv2.NORM_L2SQR),
        cv2.norm(abs_log_errors, cv2.NORM_L1),
        *(int(np.count_nonzero(abs_log_errors < power * math.log(_DELTA_THRESHOLD))) for power in (1, 2, 3)),
    ]


def _compute_mean(values: Array) -> float:
    return float(values.mean(dtype=np.float64)) if len(values) else math.nan
