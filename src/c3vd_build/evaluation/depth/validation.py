"""Detecting misinterpreted depth predictions: a wrong coverage, orientation, frame numbering, inversion or unit."""

import logging
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from c3vd_build.config.options import Alignment
from c3vd_build.core.units import LENGTH_UNITS, METERS_PER_CODE
from c3vd_build.errors import BadInput, format_option
from c3vd_build.evaluation.depth.alignment import check_aspect_ratio
from c3vd_build.evaluation.depth.hypotheses import (
    SAMPLE_COUNT,
    Comparison,
    DepthHypothesis,
    DepthSample,
    FitQuality,
    compare_hypotheses,
    select_sample_frames,
)
from c3vd_build.evaluation.depth.scoring import SampleLoader, ScoredDepth
from c3vd_build.evaluation.ground_truth import GroundTruth, GroundTruthVideo
from c3vd_build.evaluation.protocol import Protocol

_logger = logging.getLogger(__name__)


# Limits on an alternative's abs_rel, as a fraction of the baseline's.
_MAX_ERROR_RATIO = 2 / 3
_MAX_ERROR_RATIO_IF_RANKS_IMPROVE = 0.9  # applies if the rank error is at least halved
# Limits on an alternative's abs_rel, as a fraction of a constant prediction's.
_MAX_CONSTANT_ERROR_RATIO = 0.8
_MAX_CONSTANT_ERROR_RATIO_IF_STATIC = 0.3  # one image for all frames is a prior, which a flip can improve by chance
_MAX_CONCLUSIVE_CONSTANT_ERROR_RATIO = 0.45

_MIN_ABS_REL_GAIN = 0.002
_MAX_RANK_ERROR = 0.3  # 1 - rank correlation
_SMOOTH_DETAIL_CORRELATION = 0.15  # what a smooth blob reaches at any position
_MIN_CONCLUSIVE_DETAIL_GAIN = 0.2
_INVERTED_RANK_CORRELATION = -0.45  # below this, near and far are probably swapped
# Untrained networks reach -0.85 by following the brightness, which falls with depth.
_CONCLUSIVE_INVERTED_RANK_CORRELATION = -0.87
_CONCLUSIVE_INVERTED_ALTERNATIVE_RANK_CORRELATION = -0.93  # stricter, because any of the alternatives may reach it
_MIN_NULL_RANK_ERROR_RATIO = 0.9  # of the null model's rank error to the ground truth's

_MIN_OUTLIER_ERROR_RATIO = 2  # of a video's abs_rel to the best video's
_MAX_SCALE_ERROR = 5
# By the value of the `unit` option. 16-bit files often use a power of ten, or C3VD's depth codes.
_USUAL_UNITS_MM = {
    **{symbol: unit.length_mm for symbol, unit in LENGTH_UNITS.items()},
    **{f"{unit_mm:.5g}": unit_mm for unit_mm in (100, 0.1, 0.01, 1000 * METERS_PER_CODE)},
}

_ORIENTATION_HYPOTHESES = (
    DepthHypothesis.TRANSPOSED,
    DepthHypothesis.FLIPPED_HORIZONTALLY,
    DepthHypothesis.FLIPPED_VERTICALLY,
    DepthHypothesis.ROTATED_180,
)
_INDEXING_HYPOTHESES = (*_ORIENTATION_HYPOTHESES, DepthHypothesis.ONE_BASED)


class UnitValidationResult(NamedTuple):
    alignments: list[Alignment]  # those of the protocol whose scores are reported
    warnings: list[str]


def validate_interpretation(truth: GroundTruth, protocol: Protocol, load_sample: SampleLoader) -> list[str]:
    """Raise BadInput if an alternative hypothesis fits clearly better. Otherwise return warnings for the result.

    A better alternative only yields a warning if it may be due to chance, or if the caller passed the option that
    overrides it: `inverse` for an inversion, and `covers` for the others.
    """
    samples = _load_samples(truth.videos_with_depth, load_sample)
    comparisons = compare_hypotheses(protocol, samples)
    better_hypotheses = _find_better_hypotheses(comparisons, samples)
    _logger.debug(
        "Tested %d alternative depth hypotheses on %d frames; clearly better: %s",
        len(comparisons),
        len(samples),
        [hypothesis.name for hypothesis in better_hypotheses],
    )
    evidence = None
    if better_hypotheses:
        evidence = _format_evidence(better_hypotheses[0], comparisons[better_hypotheses[0]])

    if not protocol.covers:
        override_hint = (
            f"To score them unchanged, pass {format_option('covers', protocol.declared_coverage or 'view')}."
        )
        if not protocol.declared_coverage:
            aspect_hint = f"{evidence} {override_hint}" if evidence else None
            for sample in samples:
                camera = protocol.crop_camera(sample.video.stored.camera)
                check_aspect_ratio(sample.prediction.size, sample.prediction.location, camera, aspect_hint)
        if protocol.input_size:  # the model saw the scored image, so only chance makes another coverage fit
            better_hypotheses = [hypothesis for hypothesis in better_hypotheses if hypothesis in _INDEXING_HYPOTHESES]
        if evidence and any(_is_conclusive(hypothesis, comparisons[hypothesis]) for hypothesis in better_hypotheses):
            raise BadInput(evidence, override_hint)

    return [*filter(None, [evidence]), *_validate_inversion(protocol, comparisons)]


def validate_unit(
    truth: GroundTruth, protocol: Protocol, depth: ScoredDepth, *, is_default_alignment: bool
) -> UnitValidationResult:
    """Validate the scale of the unaligned depth. Aligned depth does not depend on the unit.

    An implausible scale only yields a warning if the caller passed `unit`, or if the model is too poor for its scale to
    indicate a unit. Otherwise a default alignment `none` is removed, and a requested one raises BadInput.
    """
    frame_scales = [
        score.metrics["none"]["scale"]
        for video_scores in depth.scores.values()
        for score in video_scores
        if "none" in score.metrics
    ]
    finite_scales = [scale for scale in frame_scales if math.isfinite(scale)]
    scale = float(np.median(finite_scales)) if finite_scales else 1.0
    if 1 / _MAX_SCALE_ERROR <= scale <= _MAX_SCALE_ERROR:
        return UnitValidationResult(protocol.alignments, [])
    unit_mm = scale * protocol.mm_per_unit
    likely_unit = min(_USUAL_UNITS_MM, key=lambda unit: abs(math.log(_USUAL_UNITS_MM[unit] / unit_mm)))
    if 1 / 2 < _USUAL_UNITS_MM[likely_unit] / unit_mm < 2:
        scale = _USUAL_UNITS_MM[likely_unit] / protocol.mm_per_unit
    else:
        likely_unit = f"{unit_mm:.2g}" if unit_mm < 1 else f"{unit_mm:.0f}"
    problem = _format_scale_error(scale)
    hint = f"If they are metric, pass {format_option('unit', likely_unit)}, or their actual unit."
    is_unit_wrong = protocol.unit_mm is None and (
        protocol.alignments == ["none"] or _has_depth_order(truth, protocol, depth)
    )
    if not is_unit_wrong:
        warning = f"Under the alignment 'none', {problem}, so those scores are not meaningful. {hint}"
        return UnitValidationResult(protocol.alignments, [warning])
    if not is_default_alignment:
        if protocol.alignments == ["none"]:
            alternative = f"pass {format_option('align', 'median')} instead"
        else:
            alternative = f"remove {format_option('align', 'none')}"
        raise BadInput(f"Under the alignment 'none', {problem}.", f"{hint} Otherwise {alternative}.")
    warning = (
        f"The alignment 'none' is omitted, because {problem}. {hint} "
        f"If they are relative, pass {format_option('align', 'median')}."
    )
    return UnitValidationResult([alignment for alignment in protocol.alignments if alignment != "none"], [warning])


def validate_outlier_videos(truth: GroundTruth, protocol: Protocol, depth: ScoredDepth) -> list[str]:
    """Return warnings for single misinterpreted videos, which validation on the pooled frames misses."""
    warnings = []
    scales = _compute_video_medians(depth, "none", "scale")
    implausible_scales = {
        name: scale for name, scale in scales.items() if not 1 / _MAX_SCALE_ERROR <= scale <= _MAX_SCALE_ERROR
    }
    if len(implausible_scales) < len(scales):  # otherwise `validate_unit` reports it
        warnings += [
            f"{name}: Under the alignment 'none', {_format_scale_error(scale)}. "
            "All videos must use the same depth unit."
            for name, scale in implausible_scales.items()
        ]
    outlier_names: set[str] = set()
    for alignment in protocol.alignments:
        errors = _compute_video_medians(depth, alignment, "abs_rel")
        max_error = _MIN_OUTLIER_ERROR_RATIO * min(errors.values(), default=0)
        outlier_names.update(name for name, error in errors.items() if error > max_error)
    for name in sorted(outlier_names):
        samples = _load_samples([truth.videos[name]], depth.load_sample)
        warnings += [f"{name}: {warning}" for warning in _list_conclusive_warnings(protocol, samples)]
    return warnings


def _format_scale_error(scale: float) -> str:
    return f"the predictions appear {max(scale, 1 / scale):,.0f} times too {'small' if scale > 1 else 'large'}"


def _compute_video_medians(depth: ScoredDepth, alignment: Alignment, metric: str) -> dict[str, float]:
    """Return the median of the positive, finite per-frame values of `metric`, by video name."""
    medians = {}
    for name, scores in depth.scores.items():
        values = [score.metrics[alignment][metric] for score in scores if alignment in score.metrics]
        if valid_values := [value for value in values if 0 < value < math.inf]:
            medians[name] = float(np.median(valid_values))
    return medians


def _list_conclusive_warnings(protocol: Protocol, samples: list[DepthSample]) -> list[str]:
    """Return a warning if the `samples` of one video conclusively fit an alternative hypothesis or are inverted."""
    comparisons = compare_hypotheses(protocol, samples)
    for hypothesis in _find_better_hypotheses(comparisons, samples):
        if _is_conclusive(hypothesis, comparisons[hypothesis]):
            return [_format_evidence(hypothesis, comparisons[hypothesis])]
    baseline = _get_baseline(comparisons)
    if baseline and _is_inverted(baseline, _CONCLUSIVE_INVERTED_RANK_CORRELATION):
        return [
            "The predictions appear inverted: their rank correlation with the ground truth is "
            f"{baseline.rank_correlation:.2f}. Either all videos or none must be inverse depth."
        ]
    return []


def _has_depth_order(truth: GroundTruth, protocol: Protocol, depth: ScoredDepth) -> bool:
    """Return whether the predictions rank the pixels about as the ground truth does."""
    baseline = _get_baseline(compare_hypotheses(protocol, _load_samples(truth.videos_with_depth, depth.load_sample)))
    return baseline is not None and 1 - baseline.rank_correlation < _MAX_RANK_ERROR


def _load_samples(videos: Sequence[GroundTruthVideo], load_sample: SampleLoader) -> list[DepthSample]:
    """Load up to SAMPLE_COUNT frames, evenly spaced over `videos`."""
    candidates = [(video, frame) for video in videos for frame in select_sample_frames(video, video.depth_frames)]
    count = min(SAMPLE_COUNT, len(candidates))
    selected = [candidates[(2 * index + 1) * len(candidates) // (2 * count)] for index in range(count)]
    return [DepthSample(video, frame, load_sample(video.name, frame)) for video, frame in selected]


def _find_better_hypotheses(
    comparisons: Mapping[DepthHypothesis, Comparison], samples: Sequence[DepthSample]
) -> list[DepthHypothesis]:
    """Return the alternatives that fit clearly better than the baseline, best first."""
    images = [sample.prediction.baseline for sample in samples]
    is_static = all(np.array_equal(image, images[0], equal_nan=True) for image in images)
    error_ratios = {
        hypothesis: comparison.alternative.abs_rel / comparison.baseline.abs_rel
        for hypothesis, comparison in comparisons.items()
        if _is_clearly_better(comparison, is_static=is_static)
    }
    return sorted(error_ratios, key=error_ratios.__getitem__)


def _get_baseline(comparisons: Mapping[DepthHypothesis, Comparison]) -> FitQuality | None:
    """Return the fit of the declared interpretation, or None if the samples have too few valid pixels."""
    # A flip is tested under every protocol.
    comparison = comparisons.get(DepthHypothesis.FLIPPED_HORIZONTALLY)
    return comparison.baseline if comparison else None


def _validate_inversion(protocol: Protocol, comparisons: Mapping[DepthHypothesis, Comparison]) -> list[str]:
    """Raise BadInput if near and far are clearly swapped and `inverse` was omitted. Otherwise return any warning."""
    baseline = _get_baseline(comparisons)
    if baseline is None:
        return []
    conclusive_fits = [baseline] if _is_inverted(baseline, _CONCLUSIVE_INVERTED_RANK_CORRELATION) else []
    conclusive_fits += [
        alternative
        for _, alternative in comparisons.values()
        if _is_inverted(alternative, _CONCLUSIVE_INVERTED_ALTERNATIVE_RANK_CORRELATION)
    ]
    correlation = (conclusive_fits or [baseline])[0].rank_correlation
    if correlation >= _INVERTED_RANK_CORRELATION:
        return []
    declared, likely = ("inverse depth", "depth") if protocol.is_inverse else ("depth", "inverse depth (disparity)")
    message = (
        f"The predictions appear inverted: read as {declared}, their rank correlation with the ground truth is "
        f"{correlation:.2f}."
    )
    hint = f"If they are {likely}, pass {format_option('inverse', not protocol.is_inverse)}."
    if conclusive_fits and protocol.inverse is None:
        raise BadInput(
            message,
            f"{hint} To score them as depth, pass {format_option('inverse', False)}; "
            "with the alignment 'scale-shift', that also fits negated or reversed depth (max - depth).",
        )
    return [f"{message} {hint}"]


def _is_inverted(fit: FitQuality, max_rank_correlation: float) -> bool:
    """Return whether the reversed ground truth explains the prediction well, and about as well as any null model."""
    rank_error = 1 + fit.rank_correlation
    null_rank_error = 1 - fit.null_correlation
    return fit.rank_correlation < max_rank_correlation and null_rank_error > _MIN_NULL_RANK_ERROR_RATIO * rank_error


def _format_evidence(hypothesis: DepthHypothesis, comparison: Comparison) -> str:
    descriptions = {
        DepthHypothesis.VIEW: f"cover the scored image, stretched: pass {format_option('covers', 'view')}",
        DepthHypothesis.CENTER_CROP: f"cover the scored image's center: pass {format_option('covers', 'centre')}",
        DepthHypothesis.RAW_FRAME: f"cover the full raw frame: pass {format_option('covers', 'raw')}",
        DepthHypothesis.UNCROPPED: "cover the uncropped image: predict on the protocol's crop, or crop them to it",
        DepthHypothesis.ENDODAC_CROP: f"cover EndoDAC's crop of the frame: pass {format_option('config', 'endodac')}",
        DepthHypothesis.TRANSPOSED: "be transposed: save them as height x width",
        DepthHypothesis.FLIPPED_HORIZONTALLY: "be mirrored horizontally: flip them back",
        DepthHypothesis.FLIPPED_VERTICALLY: "be flipped vertically: flip them back",
        DepthHypothesis.ROTATED_180: "be rotated by 180 degrees: rotate them back",
        DepthHypothesis.ONE_BASED: "be numbered from 1, so each belongs to the previous frame: use the frame indices",
    }
    return (
        f"The predictions appear to {descriptions[hypothesis]}. Under that hypothesis, the sampled frames have an "
        f"abs_rel of {comparison.alternative.abs_rel:.3f} instead of {comparison.baseline.abs_rel:.3f}."
    )


def _is_clearly_better(comparison: Comparison, *, is_static: bool) -> bool:
    """Return whether the alternative beats the baseline. `is_static` means that all sampled predictions are equal.

    A zoom can compensate for a model's wrong contrast, and a flip for its tilt, so both correlations must improve too.
    """
    baseline, alternative = comparison
    rank_error = 1 - alternative.rank_correlation
    baseline_rank_error = 1 - abs(baseline.rank_correlation)
    max_ratio = _MAX_ERROR_RATIO if rank_error > baseline_rank_error / 2 else _MAX_ERROR_RATIO_IF_RANKS_IMPROVE
    max_constant_ratio = _MAX_CONSTANT_ERROR_RATIO_IF_STATIC if is_static else _MAX_CONSTANT_ERROR_RATIO
    return (
        alternative.abs_rel <= min(max_ratio * baseline.abs_rel, baseline.abs_rel - _MIN_ABS_REL_GAIN)
        and alternative.abs_rel < max_constant_ratio * alternative.constant_abs_rel
        and rank_error < min(baseline_rank_error, _MAX_RANK_ERROR)
        and alternative.detail_correlation > baseline.detail_correlation
    )


def _is_conclusive(hypothesis: DepthHypothesis, comparison: Comparison) -> bool:
    """Return whether chance cannot explain the better fit.

    A poor model predicts a smooth blob at an arbitrary position, and some reorientation often moves it to the lumen.
    """
    baseline, alternative = comparison
    return not (
        hypothesis in _ORIENTATION_HYPOTHESES
        and alternative.abs_rel > _MAX_CONCLUSIVE_CONSTANT_ERROR_RATIO * alternative.constant_abs_rel
        and baseline.detail_correlation > _SMOOTH_DETAIL_CORRELATION
        and alternative.detail_correlation < baseline.detail_correlation + _MIN_CONCLUSIVE_DETAIL_GAIN
    )
