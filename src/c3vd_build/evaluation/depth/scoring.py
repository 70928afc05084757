"""Scoring depth predictions frame by frame, in parallel batches, and averaging the scores."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice, pairwise
from typing import NamedTuple, cast

from c3vd_build.catalog.tags import CHALLENGE_TAGS, COMPLEMENT_GROUPS
from c3vd_build.config.options import Alignment
from c3vd_build.core.poses import invert_pose
from c3vd_build.errors import BadInput, IncompatibleDatasetError, format_option
from c3vd_build.evaluation.batches import FrameBatch, choose_batch_size, map_batches
from c3vd_build.evaluation.depth.alignment import (
    AlignmentStatistics,
    FramePair,
    ResizeInfo,
    VideoFit,
    align_depth,
    compute_alignment_statistics,
    fit_video,
    get_video_alignment,
)
from c3vd_build.evaluation.depth.hypotheses import SampledPrediction, sample_prediction
from c3vd_build.evaluation.depth.metrics import (
    compute_band_errors,
    compute_boundary_f1,
    compute_depth_errors,
    compute_reprojected_abs_rel,
)
from c3vd_build.evaluation.ground_truth import GroundTruth, GroundTruthVideo
from c3vd_build.evaluation.predictions.depth_io import DepthLocation, DepthPrediction, read_depths
from c3vd_build.evaluation.protocol import Protocol
from c3vd_build.evaluation.result import DepthScores, DepthTable, average_frames, build_mean_table
from c3vd_build.loaders.summary import list_tags
from c3vd_build.utils.text import format_list
from c3vd_build.utils.types import Array, ProgressCallback

DepthLocations = Mapping[str, Mapping[int, DepthLocation]]  # by video name and frame index
PredictionLoader = Callable[[str, int], DepthPrediction]  # takes a video name and a frame index
SampleLoader = Callable[[str, int], SampledPrediction]

_MIN_PIXELS_PER_WORKER = 100 * 512 * 512  # fewer pixels take less time than starting a worker


class FrameScore(NamedTuple):
    """One frame's depth metrics, and what the signature records about the frame."""

    frame: int
    truth_checksum: int
    resize_info: ResizeInfo
    metrics: dict[Alignment, dict[str, float]]  # empty without scored pixels; NaN for an undefined metric


class NextFrame(NamedTuple):
    """The next scored frame and its relative pose, for the temporal metric."""

    pair: FramePair
    next_from_curr_mm: Array


@dataclass(frozen=True)
class ScoredDepth:
    """The per-frame depth scores of all videos."""

    scores: Mapping[str, list[FrameScore]]  # by video name, in frame order
    video_fits: Mapping[str, VideoFit]
    load_prediction: PredictionLoader  # serves at least the worst frames, for the report
    load_sample: SampleLoader  # serves at least the frames of `select_sample_frames`

    def select_alignments(self, alignments: Sequence[Alignment]) -> ScoredDepth:
        """Return a copy that has only the metrics of `alignments`."""

        def select_metrics(score: FrameScore) -> FrameScore:
            return score._replace(metrics={key: score.metrics[key] for key in alignments if score.metrics})

        return replace(self, scores={name: list(map(select_metrics, scores)) for name, scores in self.scores.items()})


@dataclass(frozen=True)
class _Batch(FrameBatch):
    locations: dict[int, DepthLocation]  # includes the following frame if the last one has a relative pose
    relative_poses_mm: dict[int, Array]  # next_from_curr, for the temporal metric
    protocol: Protocol
    video_fit: VideoFit

    def read_pairs(self) -> Iterator[FramePair]:
        for frame, prediction in zip(self.locations, read_depths(self.locations.values()), strict=True):
            yield FramePair(self.protocol, self.video, frame, prediction)


def score_frame(pair: FramePair, video_fit: VideoFit, next_frame: NextFrame | None = None) -> FrameScore:
    """Compute one frame's metrics under each of the protocol's alignments."""
    metrics = {}
    if pair.has_scored_pixels:
        for alignment in pair.protocol.alignments:
            metrics[alignment] = _compute_metrics(pair, alignment, video_fit, next_frame)
    return FrameScore(pair.frame, pair.truth_checksum, pair.resize_info, metrics)


def fit_saved_predictions(
    truth: GroundTruth, protocol: Protocol, locations: DepthLocations, progress: ProgressCallback
) -> dict[str, VideoFit]:
    """Fit the per-video alignments in a first pass over the files. Return {} if no score needs them."""
    if not protocol.has_cross_frame_scores or protocol.alignments == ["none"]:
        return {}
    statistics_by_video = _map_batches(_compute_batch_statistics, truth, protocol, locations, {}, progress)
    return {name: fit_video(statistics) for name, statistics in statistics_by_video.items()}


def score_saved_predictions(
    truth: GroundTruth,
    protocol: Protocol,
    locations: DepthLocations,
    video_fits: Mapping[str, VideoFit],
    progress: ProgressCallback,
) -> ScoredDepth:
    scores = _map_batches(_score_batch, truth, protocol, locations, video_fits, progress)
    load_sample = create_sample_loader(truth, protocol, locations)
    return ScoredDepth(scores, video_fits, partial(_read_prediction, locations), load_sample)


def create_sample_loader(truth: GroundTruth, protocol: Protocol, locations: DepthLocations) -> SampleLoader:
    def load_sample(name: str, frame: int) -> SampledPrediction:
        return sample_prediction(protocol, truth.videos[name].stored, _read_prediction(locations, name, frame))

    return load_sample


def build_depth_table(truth: GroundTruth, scores: Mapping[str, list[FrameScore]], alignment: Alignment) -> DepthTable:
    """Average one alignment's metrics over frames, over videos, per video and per group of videos."""
    rows_by_video = {
        name: [score.metrics[alignment] for score in video_scores if score.metrics]
        for name, video_scores in scores.items()
    }
    scored_names = [name for name, rows in rows_by_video.items() if rows]
    if not scored_names and truth.is_partial:
        no_scores = cast(DepthScores, dict.fromkeys(DepthScores.__annotations__, math.nan) | {"frames": 0})
        return {"over_frames": no_scores, "over_videos": no_scores, "videos": {}, "groups": {}}
    if not scored_names:
        raise IncompatibleDatasetError(f"The ground truth has no valid depth pixel to score in {format_list(scores)}.")

    groups: dict[str, list[str]] = {}
    for tag in (*COMPLEMENT_GROUPS, *CHALLENGE_TAGS):
        tagged_names = [name for name in scored_names if tag in list_tags(name, truth.manifest.videos[name])]
        if tagged_names and tag in COMPLEMENT_GROUPS:
            groups[COMPLEMENT_GROUPS[tag]] = [name for name in scored_names if name not in tagged_names]
        groups[tag] = tagged_names
    table = build_mean_table({name: rows_by_video[name] for name in scored_names})
    table["groups"] = {
        group: average_frames([row for name in names for row in rows_by_video[name]])
        for group, names in groups.items()
        if names
    }
    return cast(DepthTable, table)


def _read_prediction(locations: DepthLocations, name: str, frame: int) -> DepthPrediction:
    return next(read_depths([locations[name][frame]]))


def _compute_metrics(
    pair: FramePair, alignment: Alignment, video_fit: VideoFit, next_frame: NextFrame | None
) -> dict[str, float]:
    optional_metrics = pair.protocol.metrics
    depth_mm, scale = align_depth(pair, alignment, video_fit)
    metrics = compute_depth_errors(depth_mm, pair.true_mm)
    if "bands" in optional_metrics:
        metrics |= compute_band_errors(depth_mm, pair.true_mm)
    if "boundary" in optional_metrics:
        images_mm = pair.scatter_to_image(depth_mm), pair.scatter_to_image(pair.true_mm)
        metrics["boundary_f1"] = compute_boundary_f1(*images_mm)
    if "temporal" in optional_metrics:
        metrics["temporal"] = _compute_temporal_error(pair, next_frame, get_video_alignment(alignment), video_fit)
    return metrics | {"scale": scale, "scored": pair.scored_fraction}


def _compute_temporal_error(
    pair: FramePair, next_frame: NextFrame | None, alignment: Alignment, video_fit: VideoFit
) -> float:
    """Return the mean of the forward and backward reprojection abs_rel, or NaN without a next frame.

    `alignment` must be the same for both frames, because a per-frame fit would remove the flicker that is measured.
    """
    if next_frame is None:
        return math.nan
    next_pair, next_from_curr_mm = next_frame
    if next_pair.camera != pair.camera:
        raise BadInput(
            f"{format_option('metric', 'temporal')} needs predictions of one size, but frame {next_pair.frame} is "
            f"scored at {next_pair.camera.width} x {next_pair.camera.height} px and frame {pair.frame} at "
            f"{pair.camera.width} x {pair.camera.height} px."
        )
    curr_mm = pair.scatter_to_image(align_depth(pair, alignment, video_fit).depth_mm)
    next_mm = next_pair.scatter_to_image(align_depth(next_pair, alignment, video_fit).depth_mm)
    forward_error = compute_reprojected_abs_rel(pair.camera, curr_mm, next_mm, next_from_curr_mm)
    backward_error = compute_reprojected_abs_rel(pair.camera, next_mm, curr_mm, invert_pose(next_from_curr_mm))
    return (forward_error + backward_error) / 2


def _compute_batch_statistics(batch: _Batch) -> list[AlignmentStatistics | None]:
    return [compute_alignment_statistics(pair) for pair in islice(batch.read_pairs(), len(batch.frames))]


def _score_batch(batch: _Batch) -> list[FrameScore]:
    pairs = batch.read_pairs()
    next_pair = None
    scores = []
    for frame in batch.frames:
        pair = next_pair or next(pairs)
        next_pair = next(pairs) if frame in batch.relative_poses_mm else None
        next_frame = None
        if next_pair and next_pair.has_scored_pixels:
            next_frame = NextFrame(next_pair, batch.relative_poses_mm[frame])
        scores.append(score_frame(pair, batch.video_fit, next_frame))
    return scores


def _map_batches[T](
    process_batch: Callable[[_Batch], list[T]],
    truth: GroundTruth,
    protocol: Protocol,
    locations: DepthLocations,
    video_fits: Mapping[str, VideoFit],
    progress: ProgressCallback,
) -> dict[str, list[T]]:
    """Apply `process_batch` to all frames with depth, and return the per-frame results by video name."""
    batches: list[_Batch] = []
    for video in truth.videos_with_depth:
        batches += _split_into_batches(video, protocol, locations[video.name], video_fits.get(video.name, VideoFit()))
    return map_batches(process_batch, batches, progress, _MIN_PIXELS_PER_WORKER)


def _split_into_batches(
    video: GroundTruthVideo, protocol: Protocol, locations: Mapping[int, DepthLocation], video_fit: VideoFit
) -> Iterator[_Batch]:
    frames = video.depth_frames
    relative_poses_mm = _compute_relative_poses_mm(video) if "temporal" in protocol.metrics else {}
    batch_size = len(frames)
    if locations[frames[0]].has_random_access:
        batch_size = choose_batch_size(len(frames))
    for start in range(0, len(frames), batch_size):
        stop = start + batch_size
        batch_frames = frames[start:stop]
        read_stop = stop + 1 if batch_frames[-1] in relative_poses_mm else stop
        yield _Batch(
            video=video.stored,
            frames=batch_frames,
            locations={frame: locations[frame] for frame in frames[start:read_stop]},
            relative_poses_mm={frame: relative_poses_mm[frame] for frame in batch_frames if frame in relative_poses_mm},
            protocol=protocol,
            video_fit=video_fit,
        )


def _compute_relative_poses_mm(video: GroundTruthVideo) -> dict[int, Array]:
    """Map each scored frame to next_from_curr, if it and the next one have poses and lie in the same segment."""
    relative_poses_mm = {}
    for segment in video.subset.segments:
        for frame, next_frame in pairwise(filter(video.has_scored_depth, segment)):
            if video.stored.has_pose(frame, next_frame):
                world_from_curr, world_from_next = video.get_poses_mm([frame, next_frame])
                relative_poses_mm[frame] = invert_pose(world_from_next) @ world_from_curr
    return relative_poses_mm
