"""Detecting the outputs of a scene that was exported with other splits than are scored.

Positions count the selected frames, so such outputs would be assigned to the wrong frames.
"""

import logging
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from statistics import fmean

import numpy as np

from c3vd_build.catalog.modalities import DEPTH
from c3vd_build.errors import BadInput, C3VDError, OptionStyle, format_option, option_style
from c3vd_build.evaluation.depth.alignment import FramePair
from c3vd_build.evaluation.ground_truth import GroundTruth
from c3vd_build.evaluation.image.metrics import compute_psnr
from c3vd_build.evaluation.image.scoring import ImageReader
from c3vd_build.evaluation.predictions.depth_io import DepthLocation, read_depths
from c3vd_build.evaluation.predictions.discovery import find_predictions
from c3vd_build.evaluation.predictions.prediction_files import PredictionFiles
from c3vd_build.evaluation.protocol import Protocol
from c3vd_build.loaders.video import StoredVideo
from c3vd_build.utils.text import format_list, format_ranges

_logger = logging.getLogger(__name__)

_SAMPLE_COUNT = 5
_MIN_GAIN_DB = 0.5  # small, since the file names favor neither selection
_MIN_LOG_DEPTH_ERROR = 1e-6


def validate_exported_splits(truth: GroundTruth, protocol: Protocol, directory: Path, pattern: str | None) -> None:
    """Raise BadInput if a video's predictions fit the scene of other stored splits better than that of `truth`."""
    for name, video in truth.videos.items():
        for splits, other_truth in _list_other_selections(truth, name):
            other_files = _try_find_predictions(other_truth, protocol, directory, pattern)
            if not (other_files and _has_valid_trajectories(other_files, protocol)):
                continue
            files = _try_find_predictions(truth.select_videos([name]), protocol, directory, pattern)
            other_video = other_truth.videos[name]
            if files and not _is_better_fit(other_files, files, other_video.stored, video.stored, protocol):
                continue
            raise BadInput(
                f"The predictions for {name} fit a scene of frames {format_ranges(other_video.scene_frames)}, but "
                f"{format_option('held_out')} counts positions in the selected frames, "
                f"{format_ranges(video.scene_frames)}.",
                _format_hint(truth, splits),
            )


def _list_other_selections(truth: GroundTruth, name: str) -> Iterator[tuple[list[str], GroundTruth]]:
    """Yield the video under all of its stored splits, which `export` defaults to, and under each single one."""
    video = truth.videos[name]
    splits = list(dict.fromkeys(part.split for part in video.stored.entry.parts))
    if len(splits) == 1 and video.subset.frames == video.stored.frames:
        return
    for selected_splits in [splits, *([split] for split in splits if len(splits) > 1)]:
        with suppress(C3VDError):  # the split may be too short, or its shards may be absent
            other_truth = truth.open_stored_splits(name, selected_splits)
            if other_truth.videos[name].scene_frames != video.scene_frames:
                yield selected_splits, other_truth


def _try_find_predictions(
    truth: GroundTruth, protocol: Protocol, directory: Path, pattern: str | None
) -> PredictionFiles | None:
    """Return None if the files do not fit `truth`, or if a system wrote them that holds out other positions."""
    try:
        files = find_predictions(directory, truth, protocol, pattern)
    except C3VDError as error:
        _logger.debug("The predictions do not fit splits %s: %s", truth.selection.splits, error)
        return None
    return files if all(layout.held_out == truth.held_out for layout in files.layouts.values()) else None


def _has_valid_trajectories(files: PredictionFiles, protocol: Protocol) -> bool:
    try:
        files.read_trajectories(protocol)
    except BadInput:
        return False
    return True


def _is_better_fit(
    other_files: PredictionFiles,
    files: PredictionFiles,
    other_video: StoredVideo,
    video: StoredVideo,
    protocol: Protocol,
) -> bool:
    """Compare the content of the images that the two assign to different frames, or else the trajectories' lengths."""
    frames, other_frames = _map_images_to_frames(files, video.name), _map_images_to_frames(other_files, video.name)
    images = [image for image, frame in frames.items() if other_frames.get(image, frame) != frame]
    gains_db = []
    for image in images[:: max(1, len(images) // _SAMPLE_COUNT)]:
        with suppress(C3VDError):  # scoring reports an invalid file
            other_fit_db = _compute_fit_db(image, other_video, other_frames[image], protocol)
            gains_db.append(other_fit_db - _compute_fit_db(image, video, frames[image], protocol))
    if gains_db:
        return fmean(gains_db) > _MIN_GAIN_DB
    return not _has_valid_trajectories(files, protocol)


def _map_images_to_frames(files: PredictionFiles, name: str) -> dict[Path | DepthLocation, int]:
    """Map each render, or else each depth image, to its frame."""
    images = files.renders.get(name) or files.depth.get(name, {})
    return {image: frame for frame, image in images.items()}


def _compute_fit_db(image: Path | DepthLocation, video: StoredVideo, frame: int, protocol: Protocol) -> float:
    """Return a render's PSNR, or the negated scale-invariant log error of depth in decibels."""
    if isinstance(image, Path):
        reader = ImageReader(video, protocol, layout=None)
        return compute_psnr(reader.read_render(image), reader.read_truth(frame), reader.mask)
    if not video.has_image(DEPTH, frame):
        raise BadInput(f"{video.name} has no depth for frame {frame}.")
    pair = FramePair(protocol, video, frame, next(read_depths([image])))
    is_valid = (pair.predicted_mm > 0) & np.isfinite(pair.predicted_mm)
    log_ratios = np.log(pair.predicted_mm[is_valid] / pair.true_mm[is_valid])
    return float(-20 * np.log10(log_ratios.std() + _MIN_LOG_DEPTH_ERROR)) if len(log_ratios) else 0


def _format_hint(truth: GroundTruth, splits: list[str]) -> str:
    options = [_format_repeated_option("split", splits)]
    names = [name for name, entry in truth.manifest.videos.items() if any(part.split in splits for part in entry.parts)]
    if not set(names) <= truth.videos.keys():
        options.append(_format_repeated_option("include", [name for name in names if name in truth.videos]))
    condition = ""
    if truth.selection.split_patterns != truth.manifest.split_patterns:
        condition = ", and no config that has [splits]"
    return (
        f"To score that scene, select its frames with {' '.join(options)}{condition}. To score only split "
        f"{format_list(truth.selection.splits)}, export the frames that are scored, and run the system again."
    )


def _format_repeated_option(name: str, values: list[str]) -> str:
    if option_style.get() is OptionStyle.KEYWORD:
        return format_option(name, values)
    return " ".join(format_option(name, value) for value in values)
