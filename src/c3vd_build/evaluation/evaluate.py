"""`evaluate`: scoring a directory of predictions, or a model function, in one call."""

import logging
import os
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any, Unpack

from c3vd_build.errors import BadInput, BadSettings, IncompatibleDatasetError, format_option
from c3vd_build.evaluation.depth.scoring import create_sample_loader, fit_saved_predictions, score_saved_predictions
from c3vd_build.evaluation.depth.validation import validate_interpretation
from c3vd_build.evaluation.evaluator import Evaluator
from c3vd_build.evaluation.ground_truth import GroundTruth
from c3vd_build.evaluation.image.scoring import ImageScoresByVideo, score_renders
from c3vd_build.evaluation.image.validation import list_copy_warnings, validate_render_frames
from c3vd_build.evaluation.predictions.depth_io import read_depths, to_array
from c3vd_build.evaluation.predictions.discovery import find_predictions
from c3vd_build.evaluation.predictions.prediction_files import PredictionFiles
from c3vd_build.evaluation.protocol import Protocol
from c3vd_build.evaluation.result import Result
from c3vd_build.evaluation.scorer import Scorer, ScorerOptions, emit_warnings
from c3vd_build.evaluation.split_validation import validate_exported_splits
from c3vd_build.evaluation.surface import score_surface
from c3vd_build.loaders.reader import Names
from c3vd_build.utils.text import format_list
from c3vd_build.utils.types import Array, ProgressCallback, ignore_progress

_logger = logging.getLogger(__name__)

DepthModel = Callable[[Array], Any]  # maps a color image to a depth image


def evaluate(
    out: str | os.PathLike[str],
    predictions: str | os.PathLike[str] | DepthModel,
    *,
    split: Names = "test",
    pattern: str | None = None,
    progress: ProgressCallback = ignore_progress,
    **options: Unpack[ScorerOptions],
) -> Result:
    """Score predicted depth, poses, surfaces and rendered views against the dataset `out`.

    Args:
        out: A built dataset: a directory, USER/NAME or hf://datasets/USER/NAME[@REVISION].
        predictions: A directory of predictions, or a function from a color image ((H, W, 3) uint8, cropped by the
            protocol and resized to `size`) to a depth array or tensor. It is called once per frame, in order.
        split: The split or splits to score.
        pattern: A glob that selects the depth files under <sequence>/, or with `held_out` the color files.
        progress: Called with the number of processed frames and the total.
        **options: The keywords of `Scorer`, which `help(Scorer)` describes: `config`, `protocol`, `include`, `step`,
            `held_out`, `size`, `align`, `metric`, `inverse`, `resize`, `covers`, `unit`, `poses`, `pose_unit`,
            `pose_fps`, `report`, `csv` and `revision`. For example, `align="median"` or `unit="mm"`.

    Returns:
        The dict that `c3vd-build evaluate --json` prints.

    Warns:
        UserWarning: Once for each of the result's `warnings`.

    Raises:
        BadInput: A prediction is missing or invalid, or appears to be misinterpreted.
        BadSettings: An option has an invalid value.
        C3VDError: The dataset cannot be read or scored, or `report` or `csv` would overwrite an unrelated file.
        TypeError: A keyword is unknown.
    """
    result = score_predictions(out, predictions, split=split, pattern=pattern, progress=progress, **options)
    emit_warnings(result)
    return result


def score_predictions(
    out: str | os.PathLike[str],
    predictions: str | os.PathLike[str] | DepthModel,
    *,
    split: Names,
    pattern: str | None,
    progress: ProgressCallback,
    **options: Unpack[ScorerOptions],
) -> Result:
    """Return the result of `evaluate`, without emitting its warnings."""
    if options.get("size") is not None and not callable(predictions):
        raise BadSettings(
            "size= resizes the inputs of a model function, but predictions is a directory.",
            "Omit size=. If the saved predictions show the scored image, stretched, pass covers='view'.",
        )
    with Scorer(out, split, **options) as scorer:
        if callable(predictions):
            return _score_model(scorer, predictions, progress)
        return _score_directory(scorer.evaluator, Path(predictions).expanduser(), pattern, progress)


def _score_model(scorer: Scorer, model: DepthModel, progress: ProgressCallback) -> Result:
    videos = scorer.evaluator.truth.videos
    indices = [index for index, (name, frame) in enumerate(scorer.inputs.index) if videos[name].has_scored_depth(frame)]
    if not indices:
        raise IncompatibleDatasetError(f"The dataset has no ground-truth depth for {format_list(videos)}.")
    _logger.debug("Calling the model on %d frames", len(indices))
    progress(0, len(indices))
    for processed_count, index in enumerate(indices, 1):
        item = scorer.inputs[index]
        scorer.add(item["sequence"], item["frame_idx"], depth=[to_array(model(item["rgb"]))])
        progress(processed_count, len(indices))
    return scorer._compute_result(is_partial=False)


def _score_directory(evaluator: Evaluator, directory: Path, pattern: str | None, progress: ProgressCallback) -> Result:
    truth = evaluator.truth
    if truth.held_out:
        validate_exported_splits(truth, evaluator.protocol, directory, pattern)
    predictions = find_predictions(directory, truth, evaluator.protocol, pattern)
    truth = truth.select_videos(name for name in truth.videos if name not in predictions.skipped_names)
    protocol = _apply_layout_depth_unit(evaluator.protocol, predictions)
    evaluator = replace(evaluator, truth=truth, protocol=protocol)

    warnings = list(predictions.warnings)
    if predictions.renders:  # first, since the errors for the wrong frames' poses would mislead
        warnings += validate_render_frames(truth, protocol, predictions.renders, predictions.layouts)
    trajectories = predictions.read_trajectories(protocol)
    scored_trajectories = evaluator.score_trajectories(trajectories)

    image_scores: ImageScoresByVideo = {}
    if predictions.renders:
        image_scores = score_renders(truth, protocol, predictions.renders, predictions.layouts, progress)
        warnings += list_copy_warnings(image_scores)

    scored_depth = None
    if predictions.depth:
        warnings += validate_interpretation(truth, protocol, create_sample_loader(truth, protocol, predictions.depth))
        _check_depth_is_cropped(truth, protocol, predictions)
        video_fits = fit_saved_predictions(truth, protocol, predictions.depth, progress)
        scored_depth = score_saved_predictions(truth, protocol, predictions.depth, video_fits, progress)

    surface_scores = {}
    for name, ply_path in predictions.surfaces.items():
        video = truth.videos[name]
        world_from_cameras = trajectories[name].get_world_from_cameras()
        surface_scores[name] = score_surface(ply_path, video.stored, video.posed_frames, world_from_cameras)
    return evaluator.build_result(
        scored_depth,
        scored_trajectories,
        surface_scores,
        image_scores=image_scores,
        notes=predictions.notes,
        warnings=warnings,
    )


def _check_depth_is_cropped(truth: GroundTruth, protocol: Protocol, predictions: PredictionFiles) -> None:
    """Raise BadInput for depth of the uncropped view's size: the content does not reveal a narrow margin."""
    if protocol.declared_coverage or not protocol.scoring.crop:
        return
    for name, locations in predictions.depth.items():
        video = truth.videos[name].stored
        prediction = next(read_depths(locations.values()))
        has_view_size = prediction.size == (video.camera.width, video.camera.height)
        if has_view_size and not protocol.crop_camera(video.camera).is_uncropped:
            fix = "crop the predictions to it" if video.camera_setup.view else f"pass {format_option('covers', 'raw')}"
            raise BadInput(
                f"{prediction.location} has the size of the uncropped view, but the protocol has a crop.",
                f"If it shows that view, {fix}. If it shows the crop, stretched, "
                f"pass {format_option('covers', 'view')}.",
            )


def _apply_layout_depth_unit(protocol: Protocol, predictions: PredictionFiles) -> Protocol:
    """Set the depth unit of the system that wrote all depth files, unless the caller set one."""
    if protocol.unit_mm or protocol.is_inverse or len(predictions.depth_units_mm) != 1:
        return protocol
    return replace(protocol, unit_mm=next(iter(predictions.depth_units_mm)))
