"""`Scorer`: incremental scoring of a model that runs in the caller's loop."""

import logging
import os
import warnings
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self, TypedDict, Unpack

import numpy as np
from msgspec import structs

from c3vd_build.catalog.modalities import COLOR
from c3vd_build.catalog.videos import parse_video_name
from c3vd_build.config.loader import Config, Configs
from c3vd_build.config.options import (
    Alignment,
    Coverage,
    Metric,
    PoseConvention,
    ResizeMode,
    Size,
    parse_size,
)
from c3vd_build.errors import BadInput, BadSettings, format_option
from c3vd_build.evaluation.depth.accumulator import DepthAccumulator
from c3vd_build.evaluation.depth.validation import validate_interpretation
from c3vd_build.evaluation.evaluator import Evaluator
from c3vd_build.evaluation.ground_truth import AddedFrames, GroundTruth, GroundTruthVideo
from c3vd_build.evaluation.held_out import parse_held_out
from c3vd_build.evaluation.pose.accumulator import PoseAccumulator
from c3vd_build.evaluation.predictions.depth_io import to_array
from c3vd_build.evaluation.protocol import (
    Protocol,
    parse_choice,
    parse_choices,
    parse_fps,
    parse_unit_mm,
    resolve_scoring_settings,
)
from c3vd_build.evaluation.report import check_csv_replaceable
from c3vd_build.evaluation.result import Result
from c3vd_build.evaluation.scorer_inputs import ScorerInputs
from c3vd_build.evaluation.signature import Signature, create_depth_signature
from c3vd_build.loaders.base import parse_positive_int
from c3vd_build.loaders.reader import DatasetReader, Names
from c3vd_build.storage.manifest import Manifest
from c3vd_build.utils.text import format_count, format_list
from c3vd_build.visualization import html

_logger = logging.getLogger(__name__)


class ScorerOptions(TypedDict, total=False):
    """The keywords that `Scorer` and `evaluate` share. `Scorer` documents them."""

    config: Configs
    protocol: Config | None
    include: Names
    step: int
    held_out: str | slice | None
    size: Size | None
    align: Alignment | Sequence[Alignment] | None
    metric: Metric | Sequence[Metric] | None
    inverse: bool | None
    resize: ResizeMode | None
    covers: Coverage | None
    unit: str | float | None
    poses: PoseConvention | None
    pose_unit: str | float | None
    pose_fps: float | None
    report: str | os.PathLike[str] | None
    csv: str | os.PathLike[str] | None
    revision: str | None


class Scorer:
    """An incremental evaluation: run a model on `inputs`, `add` its predictions, and call `result`.

    A scorer can be pickled, so that `merge` can combine those of several processes.

    Per-video alignments and the temporal metric buffer depth in a temporary directory. `close`, the end of a `with`
    block, or garbage collection deletes it.

    Args:
        out: A built dataset: a directory, USER/NAME or hf://datasets/USER/NAME[@REVISION].
        split: The split or splits to score.
        config: Config files or names that replace the stored protocol or splits.
        protocol: A config file or name, of which only the [evaluate] table is used.
        include: Video patterns that restrict the scored videos.
        step: Score only the frames whose indices are multiples of `step`. Defaults to 1.
        size: N or (width, height), in pixels, to resize the images of `inputs` and their `K` to. The ground truth
            keeps its size, and `covers` then defaults to "view".
        held_out: The positions of each video's held-out frames, such as "7::8" or `slice(7, None, 8)`. Color and depth
            are scored on those frames, and poses on the others.
        align: The depth alignments. Defaults to the protocol's, or else to "none" and "median" ("median" and
            "scale-shift" with `inverse`). The default "none" is omitted, with a warning, if `unit` is omitted and the
            predictions are clearly not in meters.
        metric: Optional depth metrics: "bands", "boundary" or "temporal".
        inverse: Whether the predictions are inverse depth. If omitted, they are validated and read as depth.
        resize: What is resized if the sizes differ: "prediction" (as given), "inverse" (the prediction, as inverse
            depth) or "truth". Defaults to the protocol's, or else to "prediction".
        covers: What a depth prediction covers: "view", "centre" or "raw".
        unit: The depth unit: "m" (the default), "cm", "mm", or the number of millimeters per unit.
        poses: The pose convention. Defaults to "cam2world".
        pose_unit: The unit of the poses' translations, with the same values as `unit`.
        pose_fps: The frames per second that convert the timestamps of a TUM file to frame indices.
        report: The path of an HTML report that `result` writes.
        csv: The path of a CSV of per-frame scores that `result` writes.
        revision: The branch, tag or commit of a Hub dataset.

    Attributes:
        inputs: The frames to predict, as a map-style dataset.

    Raises:
        BadSettings: An option has an invalid value.
        C3VDError: The dataset cannot be read or scored, or `report` or `csv` would overwrite an unrelated file.
        TypeError: A keyword is unknown.
    """

    def __init__(self, out: str | os.PathLike[str], split: Names = "test", **options: Unpack[ScorerOptions]) -> None:
        for keyword in options:
            if keyword not in ScorerOptions.__optional_keys__:
                valid_keywords = format_list(ScorerOptions.__annotations__)
                raise TypeError(f"Unexpected keyword argument {keyword!r}. Scoring options: {valid_keywords}.")
        inverse: object = options.get("inverse")
        if inverse is not None and not isinstance(inverse, bool | np.bool_):
            raise BadSettings(f"inverse must be True, False or None; got {inverse!r}.")
        self.evaluator = _create_evaluator(out, split, options)
        truth, protocol = self.evaluator.truth, self.evaluator.protocol
        self.inputs = ScorerInputs(truth, protocol)
        self._depth = DepthAccumulator(truth, protocol)
        self._poses = PoseAccumulator(self.inputs.index, protocol.convention or "cam2world")
        self._is_closed = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def add(self, sequence: str | Sequence[str], frame_idx: Any, depth: Any = None, pose: Any = None) -> None:
        """Add the predictions for one frame or a batch of N frames, in any order, as arrays or PyTorch tensors.

        Args:
            sequence: One video name, or N names.
            frame_idx: One frame index, or N indices.
            depth: An (H, W) image per frame, of any real dtype, in `unit`. Axes of length 1 are ignored.
            pose: A (4, 4) or (3, 4) matrix per frame, in `pose_unit`. Omit it, or pass NaN, for an untracked frame.

        Raises:
            BadInput: A video or frame is unknown, or a prediction is invalid or was already added.
            BadSettings: Both `depth` and `pose` are None, or the scorer is closed.
        """
        self._check_open()
        if depth is None and pose is None:
            raise BadSettings("add() needs depth=, pose= or both.")
        frames = np.ravel(frame_idx.tolist() if hasattr(frame_idx, "tolist") else frame_idx).tolist()
        names = [sequence] * len(frames) if isinstance(sequence, str) else list(sequence)
        if len(names) != len(frames):
            raise BadInput(
                f"sequence has {format_count(len(names), 'name')}, but frame_idx has "
                f"{format_count(len(frames), 'frame')}; expected a single string, or one name per frame."
            )
        depths = _split_batch(depth, len(frames), "depth")
        poses = _split_batch(pose, len(frames), "pose")
        for name, frame, frame_depth, frame_pose in zip(names, frames, depths, poses, strict=True):
            video = self._get_video(name, frame)
            if frame_depth is not None:
                self._depth.add_prediction(video, int(frame), frame_depth)
            if frame_pose is not None:
                self._poses.add_pose(video.name, int(frame), to_array(frame_pose).squeeze())

    def merge(self, *others: Scorer) -> None:
        """Add the predictions of other scorers, such as those that `all_gather_object` returns.

        A frame that several scorers have counts once, so `others` may include a copy of this scorer.

        Raises:
            BadSettings: A scorer is closed or has other ground truth or options, or the scores depend on several
                frames: the per-video alignments and the temporal metric.
        """
        for other in others:
            self._check_mergeable(other)
        for other in others:
            self._depth.merge(other._depth)
            self._poses.merge(other._poses)

    def result(self, *, partial: bool = False) -> Result:
        """Score the added predictions, and write `report` and `csv`. It can be called again, also after an error.

        Args:
            partial: Whether to score only the frames added so far. The signatures then have the field `partial`, and
                predictions that appear to be misinterpreted only give a warning.

        Returns:
            The same dict as `evaluate`.

        Warns:
            UserWarning: Once for each of the result's `warnings`.

        Raises:
            BadInput: Nothing was added. Without `partial`, also if depth was added for only some frames, poses for only
                some videos, or the predictions appear to be misinterpreted.
            BadSettings: The scorer is closed.
        """
        result = self._compute_result(is_partial=partial)
        emit_warnings(result)
        return result

    def reset(self) -> None:
        """Discard all added predictions, to start the next epoch."""
        self._check_open()
        self._depth.reset()
        self._poses.reset()

    def close(self) -> None:
        """Discard all added predictions and delete the temporary files. Afterward only `close` can be called."""
        self._depth.reset()
        self._is_closed = True

    def _compute_result(self, *, is_partial: bool) -> Result:
        self._check_open()
        evaluator = self.evaluator
        if is_partial:
            added_frames = {name: self._get_added_frames(name) for name in evaluator.truth.videos}
            # A model in training can resemble a misinterpreted one by chance, which must not end the training run.
            protocol = evaluator.protocol.confirm_defaults()
            evaluator = replace(evaluator, truth=evaluator.truth.select_added_frames(added_frames), protocol=protocol)
        truth = evaluator.truth
        trajectories = self._poses.build_trajectories(truth)
        # A sanity check may see only frames without ground-truth depth.
        has_depth = self._depth.has_frames or (is_partial and self._depth.has_unscored_frames)
        if not has_depth and not trajectories:
            raise BadInput("No prediction was added for any scored frame.", "Call add() for every item of `inputs`.")
        scored_trajectories = evaluator.score_trajectories(trajectories)
        scored_depth = None
        depth_warnings = []
        if has_depth:
            scored_depth = self._depth.compute_scores(truth)
            depth_warnings = validate_interpretation(truth, evaluator.protocol, scored_depth.load_sample)
        notes = self._depth.list_notes()
        return evaluator.build_result(scored_depth, scored_trajectories, {}, notes=notes, warnings=depth_warnings)

    def _get_added_frames(self, name: str) -> AddedFrames:
        depth_frames = self._depth.get_frames(name)
        return AddedFrames(depth_frames, self._poses.select_partial_frames(name, depth_frames))

    def _check_mergeable(self, other: Scorer) -> None:
        if not isinstance(other, Scorer):
            raise TypeError(
                f"merge() takes Scorer objects, not {type(other).__name__}. Pass a list as merge(*scorers)."
            )
        self._check_open()
        other._check_open()
        protocol, other_protocol = self.evaluator.protocol, other.evaluator.protocol
        if protocol.has_cross_frame_scores:
            options = [format_option("align", name) for name in protocol.alignments if name.startswith("video-")]
            options += [format_option("metric", name) for name in protocol.metrics if name == "temporal"]
            raise BadSettings(
                f"Scorers cannot be merged with {format_list(options)}, which needs a video's frames in one process.",
                "Use only per-frame alignments and metrics, such as align='median', or add all frames to one Scorer.",
            )
        differences = [
            f"{key} is {value} and {other_value}"
            for key, value, other_value in self._signature.find_differences(other._signature)
        ]
        differences += [
            f"{key} is {value!r} and {getattr(other_protocol, key)!r}"
            for key, value in vars(protocol).items()
            if value != getattr(other_protocol, key)
        ]
        if differences:
            raise BadSettings(
                f"The scorers cannot be merged, because their ground truth or options differ: {differences[0]}.",
                "Create all of them with the same dataset, split and options.",
            )

    @cached_property
    def _signature(self) -> Signature:
        """The identity of the ground truth, which does not depend on a rank's path to the dataset."""
        truth, protocol = self.evaluator.truth, self.evaluator.protocol
        return create_depth_signature(truth, protocol, list(truth.videos.values()), protocol.alignments, {})

    def _check_open(self) -> None:
        if self._is_closed:
            raise BadSettings("The Scorer is closed.", "Call add() and result() before close(), or in the with block.")

    def _get_video(self, name: str, frame: Any) -> GroundTruthVideo:
        """Return the scored video `name`. Raise BadInput if there is none, or if it lacks `frame`."""
        videos = self.evaluator.truth.videos
        video = videos.get(parse_video_name(name).name)
        if video is None:
            raise BadInput(f"{name} is not among the scored videos: {format_list(videos, 5)}.")
        if not video.stored.has_image(COLOR, frame):
            raise BadInput(f"{name} has no frame {frame!r}.", "Pass the frame_idx of an item of `inputs`.")
        return video


def emit_warnings(result: Result) -> None:
    """Emit the result's warnings, attributed to the caller of the function that calls this one."""
    for message in result["warnings"]:
        warnings.warn(message, stacklevel=3)


def _create_evaluator(out: str | os.PathLike[str], split: Names, options: ScorerOptions) -> Evaluator:
    reader = DatasetReader(out, options.get("revision"))
    protocol = _create_protocol(reader.manifest, options)
    _logger.debug("Scoring with %s", protocol)
    report_path = _expand_path(options.get("report"))
    if report_path:
        html.check_page_replaceable(report_path, "report", format_option("report"))
    csv_path = _expand_path(options.get("csv"))
    if csv_path:
        check_csv_replaceable(csv_path)
    selection = reader.select_frames(split, options.get("include") or None, options.get("config"))
    step = parse_positive_int(options.get("step", 1), "step")
    is_default_alignment = not (options.get("align") or protocol.scoring.align)
    truth = GroundTruth(reader, selection, step, parse_held_out(options.get("held_out")))
    return Evaluator(truth, protocol, report_path, csv_path, is_default_alignment)


def _create_protocol(manifest: Manifest, options: ScorerOptions) -> Protocol:
    scoring = resolve_scoring_settings(manifest, options.get("config"), options.get("protocol"))
    if resize := parse_choice(options.get("resize"), ResizeMode, "resize"):
        scoring = structs.replace(scoring, resize=resize)
    size = options.get("size")
    inverse = options.get("inverse")
    default_alignments = ["median", "scale-shift"] if inverse else ["none", "median"]
    return Protocol(
        scoring=scoring,
        alignments=parse_choices(options.get("align") or scoring.align or default_alignments, Alignment, "align"),
        metrics=parse_choices(options.get("metric"), Metric, "metric"),
        inverse=inverse,
        unit_mm=parse_unit_mm(options.get("unit"), "unit"),
        covers=parse_choice(options.get("covers"), Coverage, "covers"),
        convention=parse_choice(options.get("poses"), PoseConvention, "poses"),
        pose_unit_mm=parse_unit_mm(options.get("pose_unit"), "pose_unit"),
        pose_fps=parse_fps(options.get("pose_fps"), "pose_fps"),
        input_size=None if size is None else parse_size(size),
    )


def _expand_path(path: str | os.PathLike[str] | None) -> Path | None:
    return Path(path).expanduser() if path else None


def _split_batch(values: Any, frame_count: int, parameter: str) -> Sequence[Any]:
    """Split `values` into one element per frame, along its first axis that is longer than 1."""
    if values is None:
        return [None] * frame_count
    if isinstance(values, list | tuple) and len(values) == frame_count:
        return values
    batch = to_array(values)
    if frame_count == 1:
        return [batch]
    while batch.ndim > 3 and len(batch) == 1:
        batch = batch[0]
    if batch.ndim < 3 or len(batch) != frame_count:
        raise BadInput(f"{parameter} has shape {batch.shape}; expected one 2-D array for each of {frame_count} frames.")
    return list(batch)
