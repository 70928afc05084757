"""Matching a depth prediction to the ground truth: first its pixel grid, then its scale."""

import math
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple, Self

import cv2
import deflate
import numpy as np

from c3vd_build.catalog.modalities import DEPTH
from c3vd_build.config.options import Alignment
from c3vd_build.core.units import FAR_DEPTH_CODE, METERS_PER_CODE
from c3vd_build.errors import BadInput, format_option
from c3vd_build.evaluation.depth.metrics import (
    LinearFit,
    Moments,
    compute_median,
    compute_moments,
    fit_line,
    invert_depth,
)
from c3vd_build.evaluation.predictions.depth_io import DepthPrediction
from c3vd_build.evaluation.protocol import CroppedCamera, Protocol, resample_raw_image
from c3vd_build.loaders.video import StoredVideo
from c3vd_build.utils.types import Array

MM_PER_CODE = np.float32(1000 * METERS_PER_CODE)

_MAX_ASPECT_MISMATCH = 1.045  # networks round their input size to multiples of 14 or 32
_MIN_DEPTH_MM = 1e-6  # keeps the logarithm finite, even if the protocol clips at 0
_VIDEO_ALIGNMENTS: dict[Alignment, Alignment] = {"median": "video-median", "scale-shift": "video-scale-shift"}


class ResizeInfo(NamedTuple):
    """Size and coverage used to match a prediction to the ground truth."""

    size: tuple[int, int]
    covers: str  # "view" also for another coverage that selects the same pixels


class AlignmentStatistics(NamedTuple):
    """One frame's contribution to the per-video alignments."""

    median_ratio: float  # NaN if no alignment needs it
    moments: Moments | None


class VideoFit(NamedTuple):
    """The parameters of the per-video alignments."""

    scale: float = math.nan  # for video-median
    line: LinearFit = LinearFit(math.nan, math.nan)  # for video-scale-shift


class AlignedDepth(NamedTuple):
    depth_mm: Array  # (N,) float32 over the scored pixels, clipped
    scale: float  # the applied factor; for the alignment `none`, the factor that `median` would apply


class MaskedDepth:
    """An (H, W) image of ground-truth depth codes, and the (H, W) bool mask of its N scored pixels."""

    def __init__(self, codes: Array, mask: Array) -> None:
        self.codes = codes
        self.mask = mask
        self._scored_codes = codes[mask]
        self.values_mm: Array = self._scored_codes * MM_PER_CODE

    @classmethod
    def from_valid_pixels(cls, codes: Array, protocol: Protocol) -> Self:
        return cls(codes, codes > 0 if protocol.scoring.score_far else (codes > 0) & (codes < FAR_DEPTH_CODE))

    @cached_property
    def median_mm(self) -> float:
        return compute_median(self._scored_codes) * float(MM_PER_CODE) if len(self.values_mm) else math.nan


class FrameTruth(NamedTuple):
    """The part of a FramePair that does not depend on the prediction."""

    stored_codes: Array
    depth: MaskedDepth  # within the protocol's crop

    @classmethod
    def from_video(cls, video: StoredVideo, frame: int, protocol: Protocol) -> Self:
        stored_codes = video.read_pixels(DEPTH, frame)
        codes = protocol.crop_camera(video.camera).crop_image(stored_codes)
        return cls(stored_codes, MaskedDepth.from_valid_pixels(codes, protocol))


class FramePair:
    """One frame's predicted and ground-truth depth on a common pixel grid.

    Attributes:
        camera: The camera of that grid.
        mask: (H, W) bool, true at the N scored pixels.
        predicted_values: (N,) float32, in the prediction's unit and space (depth or inverse depth).
        predicted_mm: (N,) float32 predicted depth, before alignment.
        true_mm: (N,) float32 ground-truth depth.
        scored_fraction: The fraction of the valid ground-truth pixels that is scored.
    """

    def __init__(
        self,
        protocol: Protocol,
        video: StoredVideo,
        frame: int,
        prediction: DepthPrediction,
        truth: FrameTruth | None = None,
    ) -> None:
        """`truth` is the frame's ground truth, if the caller has read it already."""
        self.protocol = protocol
        self.frame = frame
        self._location = prediction.location
        protocol_camera = protocol.crop_camera(video.camera)
        stored_codes, self._truth = truth or FrameTruth.from_video(video, frame, protocol)
        if protocol.declared_coverage is None:
            check_aspect_ratio(prediction.size, prediction.location, protocol_camera)
        # Resampled pixels differ between CPUs, so only unresampled ones can identify the ground truth.
        self.truth_checksum: int = 0 if video.camera_setup.view else deflate.crc32(self._truth.codes)
        self.camera = protocol_camera

        covered_fraction = 1.0
        if protocol.declared_coverage == "centre":
            width, height = prediction.size
            valid_count = len(self.true_mm)
            self.camera = protocol_camera.crop_center(width / height)
            self._truth = MaskedDepth.from_valid_pixels(self.camera.crop_image(stored_codes), protocol)
            covered_fraction = len(self.true_mm) / max(1, valid_count)
        is_grid_raw = protocol_camera.is_uncropped and video.camera_setup.view is None
        is_raw = protocol.declared_coverage == "raw" and not is_grid_raw
        # These spellings are part of the signature.
        if is_raw:
            coverage = "raw"
        elif self.camera != protocol_camera:
            coverage = f"centre-{self.camera.width}x{self.camera.height}"
        else:
            coverage = "view"

        with np.errstate(divide="ignore", invalid="ignore", over="ignore"):
            predicted = self._match_sizes(prediction.values, video, is_raw=is_raw)
            self.resize_info = ResizeInfo((self.camera.width, self.camera.height), coverage)
            self.predicted_values = predicted[self.mask]
            if not np.isfinite(self.predicted_values).all():
                row, column = np.argwhere(self.mask & ~np.isfinite(predicted))[0]
                raise BadInput(
                    f"{self._location} is NaN or infinite at a scored pixel (row {row}, column {column}); "
                    "expected a finite value."
                )
            self.scored_fraction = covered_fraction * self._drop_nonpositive_pixels(predicted)
            depth = invert_depth(self.predicted_values) if protocol.is_inverse else self.predicted_values
            self.predicted_mm: Array = depth * np.float32(protocol.mm_per_unit)

    @property
    def mask(self) -> Array:
        return self._truth.mask

    @property
    def true_mm(self) -> Array:
        return self._truth.values_mm

    @property
    def has_scored_pixels(self) -> bool:
        return len(self.true_mm) > 0

    @cached_property
    def median_ratio(self) -> float:
        """The ground-truth median divided by the predicted median, or NaN unless that is positive and finite."""
        predicted_median_mm = compute_median(self.predicted_mm)
        return self._truth.median_mm / predicted_median_mm if 0 < predicted_median_mm < math.inf else math.nan

    def require_median_ratio(self) -> float:
        """Return `median_ratio`, or raise BadInput if it is undefined."""
        if math.isnan(self.median_ratio):
            raise BadInput(
                f"{self._location} has a median of 0 or less; median scaling needs a positive one.",
                f"Pass {format_option('align', 'none')} or {format_option('align', 'scale-shift')} instead.",
            )
        return self.median_ratio

    def scatter_to_image(self, values: Array) -> Array:
        """Return an (H, W) float32 image with the (N,) `values` at the scored pixels, and 0 elsewhere."""
        image = np.zeros(self.mask.shape, np.float32)
        image[self.mask] = values
        return image

    def _match_sizes(self, predicted: Array, video: StoredVideo, *, is_raw: bool) -> Array:
        """Return `predicted` at the ground truth's size, after resizing that and `camera` if the protocol says so."""
        codes = self._truth.codes
        resize_mode = self.protocol.scoring.resize
        if not is_raw and predicted.shape == codes.shape:
            return predicted
        if not is_raw and resize_mode == "truth":
            size = predicted.shape[::-1]
            codes = cv2.resize(codes.astype(np.float32), size, interpolation=cv2.INTER_AREA)
            mask = cv2.resize(self.mask.view(np.uint8), size, interpolation=cv2.INTER_NEAREST)
            self._truth = MaskedDepth(codes, (mask > 0) & (codes > 0))
            self.camera = self.camera.resized(*size)
            return predicted

        def resample_image(image: Array) -> Array:
            if is_raw:
                return resample_raw_image(image, video.camera_setup.fisheye, self.camera)
            return cv2.resize(image, codes.shape[::-1], interpolation=cv2.INTER_LINEAR)

        if resize_mode == "inverse" and not self.protocol.is_inverse:
            # A depth of 0 or less has no finite inverse, so every pixel that is interpolated from one gets 0.
            is_nonpositive = predicted <= 0
            resampled = 1 / resample_image(1 / np.where(is_nonpositive, 1, predicted))
            if is_nonpositive.any():
                resampled[resample_image(is_nonpositive.astype(np.float32)) > 0] = 0
            return resampled
        return resample_image(predicted)

    def _drop_nonpositive_pixels(self, predicted: Array) -> float:
        """Apply the protocol's `skip_nonpositive`, and return the fraction of the scored pixels that remains."""
        if not self.protocol.scoring.skip_nonpositive or not len(self.predicted_values):
            return 1.0
        is_positive = self.predicted_values > 0
        if not is_positive.any():
            raise BadInput(
                f"{self._location} is 0 or less at every scored pixel; expected at least one positive value."
            )
        if not is_positive.all():
            self._truth = MaskedDepth(self._truth.codes, self.mask & (predicted > 0))
        self.predicted_values = self.predicted_values[is_positive]
        return len(self.predicted_values) / len(is_positive)


def check_aspect_ratio(size: tuple[int, int], location: str, camera: CroppedCamera, hint: str | None = None) -> None:
    """Raise BadInput unless a prediction's `size` has the aspect ratio of `camera`. `hint` replaces the default hint.

    Without a declared coverage, only such a prediction is assumed to cover the scored image.
    """
    width, height = size
    mismatch = (width / height) / (camera.width / camera.height)
    if max(mismatch, 1 / mismatch) <= _MAX_ASPECT_MISMATCH:
        return
    hint = hint or (
        f"Specify what it covers: {format_option('covers', 'view')} (the scored image, stretched), "
        f"{format_option('covers', 'centre')} (a center crop of it) or "
        f"{format_option('covers', 'raw')} (the full fisheye frame)."
    )
    raise BadInput(
        f"{location} is {width} x {height} px; expected the aspect ratio of the scored image, "
        f"{camera.width} x {camera.height} px.",
        hint,
    )


def get_video_alignment(alignment: Alignment) -> Alignment:
    """Return the variant of `alignment` that applies the same parameters to every frame of a video."""
    return _VIDEO_ALIGNMENTS.get(alignment, alignment)


def compute_alignment_statistics(pair: FramePair) -> AlignmentStatistics | None:
    """Return the statistics that `fit_video` needs, or None if the frame has no scored pixel."""
    if not pair.has_scored_pixels:
        return None
    alignments = set(map(get_video_alignment, pair.protocol.alignments))
    return AlignmentStatistics(
        median_ratio=pair.require_median_ratio() if "video-median" in alignments else math.nan,
        moments=_compute_pair_moments(pair) if "video-scale-shift" in alignments else None,
    )


def fit_video(frame_statistics: Sequence[AlignmentStatistics | None]) -> VideoFit:
    """Fit the per-video alignments to the statistics of all frames of a video."""
    valid_statistics = [statistics for statistics in frame_statistics if statistics]
    if not valid_statistics:
        return VideoFit()
    scale = float(np.median([statistics.median_ratio for statistics in valid_statistics]))
    moments = [statistics.moments for statistics in valid_statistics if statistics.moments]
    return VideoFit(scale, fit_line(moments)) if moments else VideoFit(scale)


def align_depth(pair: FramePair, alignment: Alignment, video_fit: VideoFit) -> AlignedDepth:
    """Align the prediction to the ground truth, and clip it to the protocol's range."""
    with np.errstate(over="ignore"):
        if alignment == "none":
            depth_mm, scale = pair.predicted_mm, pair.median_ratio
        elif alignment in ("median", "video-median"):
            scale = pair.require_median_ratio() if alignment == "median" else video_fit.scale
            depth_mm = pair.predicted_mm * np.float32(scale)
        else:
            line = fit_line([_compute_pair_moments(pair)]) if alignment == "scale-shift" else video_fit.line
            depth_mm, scale = _apply_linear_fit(pair, line)
    min_mm, max_mm = pair.protocol.scoring.clip_mm
    return AlignedDepth(depth_mm.clip(max(min_mm, _MIN_DEPTH_MM), max_mm), scale)


def _compute_pair_moments(pair: FramePair) -> Moments:
    """Return the moments in the prediction's space: depth or inverse depth."""
    return compute_moments(pair.predicted_values, 1 / pair.true_mm if pair.protocol.is_inverse else pair.true_mm)


def _apply_linear_fit(pair: FramePair, line: LinearFit) -> tuple[Array, float]:
    """Return the fitted depth in millimeters, and the depth scale that the slope corresponds to."""
    fitted = (line.slope * pair.predicted_values.astype(np.float64) + line.shift).astype(np.float32)
    if not pair.protocol.is_inverse:
        return fitted, line.slope / pair.protocol.mm_per_unit
    scale = 1 / (line.slope * pair.protocol.mm_per_unit) if line.slope else math.nan
    return invert_depth(fitted), scale
