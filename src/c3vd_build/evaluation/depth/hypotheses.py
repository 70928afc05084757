"""Measuring how well depth predictions fit the ground truth under each hypothesis about their meaning.

The declared interpretation is the baseline. All measurements use a coarse grid of pixels in a few frames.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from enum import Enum, auto
from typing import NamedTuple

import cv2
import numpy as np

from c3vd_build.catalog.modalities import COLOR, DEPTH
from c3vd_build.config.options import Coverage
from c3vd_build.core.cameras import Camera
from c3vd_build.core.units import FAR_DEPTH_CODE
from c3vd_build.evaluation.depth.alignment import MM_PER_CODE
from c3vd_build.evaluation.depth.metrics import compute_median, invert_depth
from c3vd_build.evaluation.ground_truth import GroundTruthVideo
from c3vd_build.evaluation.predictions.depth_io import DepthPrediction
from c3vd_build.evaluation.protocol import CroppedCamera, Protocol
from c3vd_build.loaders.video import StoredVideo
from c3vd_build.utils.types import Array

SAMPLE_COUNT = 6  # frames that are compared at once

_GRID_SIZE = 48  # sampled pixels along the longer side
_HIGH_PASS_KERNEL_SIZE = (7, 7)
_MIN_PIXEL_COUNT = 50
_BRIGHTNESS_BLUR_SIGMAS = (1, 3)  # in sampled pixels
_ENDODAC_CROP = (200 / 1350, 180 / 1080, 950 / 1350, 720 / 1080)  # left, top, width, height, as fractions of the frame

_Coordinates = tuple[Array, Array]  # x and y in a prediction, normalized to [0, 1)


class DepthHypothesis(Enum):
    """A way in which predictions may relate to the scored images."""

    VIEW = auto()
    CENTER_CROP = auto()
    RAW_FRAME = auto()
    UNCROPPED = auto()
    ENDODAC_CROP = auto()
    TRANSPOSED = auto()
    FLIPPED_HORIZONTALLY = auto()
    FLIPPED_VERTICALLY = auto()
    ROTATED_180 = auto()
    ONE_BASED = auto()


_HYPOTHESIS_BY_COVERAGE: dict[Coverage, DepthHypothesis] = {
    "view": DepthHypothesis.VIEW,
    "centre": DepthHypothesis.CENTER_CROP,
    "raw": DepthHypothesis.RAW_FRAME,
}


class SampledPrediction(NamedTuple):
    """A prediction's values at the grid pixels. It is small enough to keep for a few frames of every video."""

    size: tuple[int, int]  # of the prediction
    location: str
    baseline: Array
    alternatives: dict[DepthHypothesis, Array]


class DepthSample(NamedTuple):
    video: GroundTruthVideo
    frame: int
    prediction: SampledPrediction


class FitQuality(NamedTuple):
    """Agreement between a prediction and the ground truth under one hypothesis."""

    abs_rel: float  # after median scaling
    constant_abs_rel: float  # of a constant prediction
    rank_correlation: float
    detail_correlation: float  # rank correlation after a high-pass filter
    null_correlation: float  # from `_compute_null_correlation`; 1 unless `rank_correlation` is negative


class Comparison(NamedTuple):
    """The baseline and one alternative, measured on the pixels that are valid under both."""

    baseline: FitQuality
    alternative: FitQuality


def select_sample_frames(video: GroundTruthVideo, frames: Iterable[int]) -> list[int]:
    """Return the first of `frames` in each of SAMPLE_COUNT sections of `video`.

    The sections do not depend on `frames`, so a Scorer can select incrementally, in any order and on several ranks.
    """
    first_frames: dict[int, int] = {}
    for frame in sorted(frames):
        first_frames.setdefault(video.get_section_index(frame, SAMPLE_COUNT), frame)
    return list(first_frames.values())


def sample_prediction(protocol: Protocol, video: StoredVideo, prediction: DepthPrediction) -> SampledPrediction:
    """Sample `prediction` at the position that each hypothesis gives to each grid pixel. NaN is out of bounds."""
    width, height = prediction.size
    camera = protocol.crop_camera(video.camera)
    grid = _get_grid(camera)
    rays = camera.rays(*np.meshgrid(np.arange(camera.width)[grid], np.arange(camera.height)[grid]))

    def sample_values(x: Array, y: Array) -> Array:
        in_bounds = (x >= 0) & (x < 1) & (y >= 0) & (y < 1)
        rows = np.where(in_bounds, y * height, 0).astype(int)
        columns = np.where(in_bounds, x * width, 0).astype(int)
        return np.asarray(np.where(in_bounds, prediction.values[rows, columns], np.nan))

    coordinates = {
        hypothesis: _project_normalized(candidate, rays)
        for hypothesis, candidate in _list_candidate_cameras(video, camera, width / height).items()
    }
    x, y = coordinates.pop(_HYPOTHESIS_BY_COVERAGE[protocol.declared_coverage or "view"])
    coordinates |= {
        DepthHypothesis.TRANSPOSED: (y, x),
        DepthHypothesis.FLIPPED_HORIZONTALLY: (1 - x, y),
        DepthHypothesis.FLIPPED_VERTICALLY: (x, 1 - y),
        DepthHypothesis.ROTATED_180: (1 - x, 1 - y),
    }
    alternatives = {hypothesis: sample_values(*xy) for hypothesis, xy in coordinates.items()}
    return SampledPrediction(prediction.size, prediction.location, sample_values(x, y), alternatives)


def compare_hypotheses(protocol: Protocol, samples: Sequence[DepthSample]) -> dict[DepthHypothesis, Comparison]:
    """Compare each alternative with the baseline, averaged over the samples to which it applies."""
    frame_comparisons: dict[DepthHypothesis, list[Comparison]] = defaultdict(list)
    with np.errstate(all="ignore"):
        for sample in samples:
            for hypothesis, comparison in _compare_on_sample(protocol, sample):
                frame_comparisons[hypothesis].append(comparison)
    mean_comparisons = {}
    for hypothesis, comparisons in frame_comparisons.items():
        baseline, alternative = np.mean(comparisons, axis=0).tolist()
        mean_comparisons[hypothesis] = Comparison(FitQuality(*baseline), FitQuality(*alternative))
    return mean_comparisons


def _compare_on_sample(protocol: Protocol, sample: DepthSample) -> Iterator[tuple[DepthHypothesis, Comparison]]:
    """Yield a comparison for each alternative that has enough valid pixels in common with the baseline."""
    video = sample.video.stored
    camera = protocol.crop_camera(video.camera)
    grid = _get_grid(camera)

    def sample_truth_mm(frame: int) -> Array:
        codes = camera.crop_image(video.read_pixels(DEPTH, frame))[grid, grid]
        return np.where((codes > 0) & (codes < FAR_DEPTH_CODE), codes * MM_PER_CODE, np.nan)

    predicted = sample.prediction.baseline
    true_mm = sample_truth_mm(sample.frame)
    brightness = _sample_brightness(camera.crop_image(video.read_pixels(COLOR, sample.frame)), grid)
    alternatives = {hypothesis: (values, true_mm) for hypothesis, values in sample.prediction.alternatives.items()}
    previous_frame = sample.frame - 1
    if previous_frame in sample.video.subset.frames and video.has_image(DEPTH, previous_frame):
        alternatives[DepthHypothesis.ONE_BASED] = (predicted, sample_truth_mm(previous_frame))

    baselines: dict[bytes, FitQuality] = {}  # by mask, which several hypotheses share
    for hypothesis, images in alternatives.items():
        mask = np.isfinite(np.sum([predicted, true_mm, *images], axis=0))
        if np.count_nonzero(mask) >= _MIN_PIXEL_COUNT:
            if (key := mask.tobytes()) not in baselines:
                baselines[key] = _measure_fit(predicted, true_mm, brightness, mask, is_inverse=protocol.is_inverse)
            alternative = _measure_fit(*images, brightness, mask, is_inverse=protocol.is_inverse)
            yield hypothesis, Comparison(baselines[key], alternative)


def _get_grid(camera: Camera) -> slice:
    """Return the sampled rows and columns."""
    step = max(1, max(camera.width, camera.height) // _GRID_SIZE)
    return np.s_[step // 2 :: step]


def _list_candidate_cameras(
    video: StoredVideo, scored_camera: CroppedCamera, aspect_ratio: float
) -> dict[DepthHypothesis, Camera]:
    """Return the cameras whose image a prediction may cover. Of two equivalent ones, the first is reported."""
    fisheye = video.camera_setup.fisheye
    cameras: dict[DepthHypothesis, Camera] = {
        DepthHypothesis.VIEW: scored_camera,
        DepthHypothesis.RAW_FRAME: fisheye,
        DepthHypothesis.CENTER_CROP: scored_camera.crop_center(aspect_ratio),
    }
    if video.camera_setup.view and not scored_camera.is_uncropped:
        cameras[DepthHypothesis.UNCROPPED] = video.camera
    if not video.camera_setup.view and scored_camera.is_uncropped:
        sizes = (fisheye.width, fisheye.height) * 2
        rectangle = [round(fraction * size) for fraction, size in zip(_ENDODAC_CROP, sizes, strict=True)]
        cameras[DepthHypothesis.ENDODAC_CROP] = CroppedCamera.from_rectangle(fisheye, *rectangle)
    return cameras


def _project_normalized(camera: Camera, rays: tuple[Array, Array, Array]) -> _Coordinates:
    u, v = camera.project(*rays)
    return (u + 0.5) / camera.width, (v + 0.5) / camera.height


def _sample_brightness(rgb: Array, grid: slice) -> Array:
    """Return the (N, H, W) ranks of a color image's brightness at the `grid` pixels, under N amounts of blur."""
    gray = rgb[grid, grid].mean(axis=2)
    images = [gray, *(cv2.GaussianBlur(gray, (0, 0), sigma) for sigma in _BRIGHTNESS_BLUR_SIGMAS)]
    return np.array([_compute_ranks(image.ravel()).reshape(gray.shape) for image in images])


def _measure_fit(predicted: Array, true_mm: Array, brightness: Array, mask: Array, *, is_inverse: bool) -> FitQuality:
    """Compare two (H, W) images on the pixels in `mask`. `brightness` is from `_sample_brightness`."""
    predicted, true_mm = predicted[mask], true_mm[mask]
    depth = invert_depth(predicted) if is_inverse else predicted
    predicted_median = compute_median(depth)
    true_median_mm = compute_median(true_mm)
    scaled_mm: Array | float = 0
    if 0 < predicted_median < math.inf:
        scaled_mm = (depth * (true_median_mm / predicted_median)).clip(0, FAR_DEPTH_CODE * MM_PER_CODE)
    ranks = [_compute_ranks(-predicted if is_inverse else predicted), _compute_ranks(true_mm)]
    detail_ranks = [_compute_ranks(_apply_high_pass(values, mask)) for values in ranks]
    rank_correlation = float(np.nan_to_num(np.corrcoef(ranks)[0, 1]))
    return FitQuality(
        abs_rel=float(np.mean(np.abs(scaled_mm - true_mm) / true_mm)),
        constant_abs_rel=float(np.mean(np.abs(true_median_mm - true_mm) / true_mm)),
        rank_correlation=rank_correlation,
        detail_correlation=float(np.nan_to_num(np.corrcoef(detail_ranks)[0, 1])),
        null_correlation=_compute_null_correlation(ranks[0], brightness, mask) if rank_correlation < 0 else 1.0,
    )


def _compute_null_correlation(ranks: Array, brightness: Array, mask: Array) -> float:
    """Return the largest absolute correlation of the (N,) `ranks` with the brightness, or with a fitted radial blob.

    These null models are what an untrained network outputs: a function of the color, or of the distance to the border.
    """
    rows, columns = np.nonzero(mask)
    basis = np.column_stack([np.ones(len(ranks)), rows, columns, rows**2 + columns**2])
    blob_ranks = _compute_ranks(basis @ np.linalg.lstsq(basis, ranks)[0])
    correlations = np.corrcoef([ranks, blob_ranks, *brightness[:, mask]])[0, 1:]
    return float(np.abs(np.nan_to_num(correlations)).max())


def _apply_high_pass(values: Array, mask: Array) -> Array:
    """Subtract the local mean from the (N,) `values` of the pixels in the (H, W) `mask`."""
    image = np.zeros(mask.shape)
    image[mask] = values
    local_means = cv2.blur(image, _HIGH_PASS_KERNEL_SIZE) / cv2.blur(mask.astype(float), _HIGH_PASS_KERNEL_SIZE)
    return np.asarray(values - local_means[mask])


def _compute_ranks(values: Array) -> Array:
    """Return each value's rank. Ties get their mean rank."""
    _, unique_indices, counts = np.unique(values, return_inverse=True, return_counts=True)
    return np.asarray((np.cumsum(counts) - counts / 2)[unique_indices])
