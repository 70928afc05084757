"""Collecting the depth predictions that are added to a Scorer."""

import logging
import os
import shutil
import weakref
from collections import defaultdict
from pathlib import Path
from tempfile import mkdtemp
from typing import Any, Self

import numpy as np

from c3vd_build.errors import BadInput
from c3vd_build.evaluation.depth.alignment import (
    AlignmentStatistics,
    FramePair,
    VideoFit,
    compute_alignment_statistics,
    fit_video,
)
from c3vd_build.evaluation.depth.hypotheses import SampledPrediction, sample_prediction, select_sample_frames
from c3vd_build.evaluation.depth.prefetcher import DepthPrefetcher
from c3vd_build.evaluation.depth.scoring import FrameScore, ScoredDepth, score_frame, score_saved_predictions
from c3vd_build.evaluation.ground_truth import GroundTruth, GroundTruthVideo
from c3vd_build.evaluation.predictions.depth_io import DepthLocation, DepthPrediction, to_depth_prediction
from c3vd_build.evaluation.protocol import Protocol
from c3vd_build.evaluation.report import WorstFrames
from c3vd_build.utils.file_status import is_file
from c3vd_build.utils.text import format_count, format_list, format_ranges
from c3vd_build.utils.types import ignore_progress

_logger = logging.getLogger(__name__)


class DepthAccumulator:
    """The depth predictions added so far.

    A frame is scored immediately, unless its scores depend on other frames: then it is buffered in a temporary file.
    Only the samples for the validation and the worst predictions for the report stay in memory.
    """

    def __init__(self, truth: GroundTruth, protocol: Protocol) -> None:
        self._truth = truth
        self._protocol = protocol
        self._buffer = _DepthBuffer()
        self._prefetcher = DepthPrefetcher(protocol)
        self.reset()

    def reset(self) -> None:
        self._buffer.delete_files()
        self._buffer = _DepthBuffer()
        self._scores: dict[str, dict[int, FrameScore]] = defaultdict(dict)
        self._samples: dict[str, dict[int, SampledPrediction]] = defaultdict(dict)
        self._worst_frames = WorstFrames(self._truth, self._protocol)
        self._worst_predictions: dict[tuple[str, int], DepthPrediction] = {}
        self._unscored_frames: set[tuple[str, int]] = set()

    @property
    def has_frames(self) -> bool:
        return any(self._scores.values()) or any(self._buffer.locations.values())

    @property
    def has_unscored_frames(self) -> bool:
        return bool(self._unscored_frames)

    def get_frames(self, name: str) -> frozenset[int]:
        return frozenset([*self._scores[name], *self._buffer.locations[name]])

    def add_prediction(self, video: GroundTruthVideo, frame: int, values: Any) -> None:
        name = video.name
        if not video.has_scored_depth(frame):
            self._unscored_frames.add((name, frame))
            return
        location = f"The depth of frame {frame} of {name}"
        if frame in self._scores[name] or frame in self._buffer.locations[name]:
            raise BadInput(f"{location} was added twice.", "Call reset() before each epoch.")
        prediction = to_depth_prediction(values, location)
        pair = FramePair(self._protocol, video.stored, frame, prediction, self._prefetcher.read_truth(video, frame))
        if self._protocol.has_cross_frame_scores:
            self._buffer.save_prediction(name, pair, prediction)
            return
        self._store_score(name, score_frame(pair, VideoFit()), prediction)
        if frame in select_sample_frames(video, [*self._samples[name], frame]):
            self._store_samples(name, {frame: sample_prediction(self._protocol, video.stored, prediction)})

    def merge(self, other: Self) -> None:
        """Add the scores of `other`, which must have no buffered frames."""
        self._unscored_frames |= other._unscored_frames
        for name, scores in other._scores.items():
            self._store_samples(name, other._samples[name])
            for frame, score in scores.items():
                # Of two scores of one frame, the worse is kept, so that the order of merging does not matter.
                if frame not in self._scores[name] or self._get_error(score) > self._get_error(
                    self._scores[name][frame]
                ):
                    self._store_score(name, score, other._worst_predictions.get((name, frame)))

    def compute_scores(self, truth: GroundTruth) -> ScoredDepth:
        """Return the scores of all frames of `truth`. Raise BadInput if one of them was not added."""
        self._check_complete(truth)
        if self._protocol.has_cross_frame_scores:
            return self._buffer.compute_scores(truth, self._protocol)
        scores = {
            video.name: [self._scores[video.name][frame] for frame in video.depth_frames]
            for video in truth.videos_with_depth
        }
        return ScoredDepth(
            scores=scores,
            video_fits={},
            load_prediction=lambda name, frame: self._worst_predictions[name, frame],
            load_sample=lambda name, frame: self._samples[name][frame],
        )

    def list_notes(self) -> list[str]:
        if not self._unscored_frames:
            return []
        count = format_count(len(self._unscored_frames), "depth prediction")
        return [f"Not scored (the frame is not selected, or has no ground-truth depth): {count}."]

    def _get_error(self, score: FrameScore) -> float:
        return score.metrics[self._protocol.alignments[-1]]["abs_rel"] if score.metrics else 0

    def _store_score(self, name: str, score: FrameScore, prediction: DepthPrediction | None) -> None:
        self._scores[name][score.frame] = score
        self._worst_frames.add_score(name, score)
        worst_frames = self._worst_frames.frames
        if prediction and (name, score.frame) in worst_frames:
            self._worst_predictions = {
                key: value for key, value in self._worst_predictions.items() if key in worst_frames
            }
            # Copy the values, because the caller may reuse its array.
            self._worst_predictions[name, score.frame] = prediction._replace(values=prediction.values.copy())

    def _store_samples(self, name: str, new_samples: dict[int, SampledPrediction]) -> None:
        samples = new_samples | self._samples[name]
        self._samples[name] = {
            frame: samples[frame] for frame in select_sample_frames(self._truth.videos[name], samples)
        }

    def _check_complete(self, truth: GroundTruth) -> None:
        descriptions = []
        for video in truth.videos_with_depth:
            if missing_frames := sorted(set(video.depth_frames) - self.get_frames(video.name)):
                ranges = format_ranges(missing_frames).split(", ")
                descriptions.append(f"{video.name} (frame {format_list(ranges, 4)})")
        if descriptions:
            raise BadInput(
                f"Depth is missing for {format_list(descriptions, 5)}.",
                "Add it for every item of `inputs`, or merge() the scorers of the other ranks. "
                "To score only the frames added so far, call result(partial=True).",
            )


class _DepthBuffer:
    """Predictions in temporary files, with their statistics for the per-video alignments.

    A pickled copy reads the original's files, and writes new ones to a directory of its own.
    """

    def __init__(self) -> None:
        self.locations: dict[str, dict[int, DepthLocation]] = defaultdict(dict)
        self._statistics: dict[str, dict[int, AlignmentStatistics | None]] = defaultdict(dict)
        self._directory: Path | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {"locations": self.locations, "_statistics": self._statistics, "_directory": None}

    def save_prediction(self, name: str, pair: FramePair, prediction: DepthPrediction) -> None:
        if self._directory is None:
            # TemporaryDirectory would emit a ResourceWarning on garbage collection, and calling `close` is optional.
            self._directory = Path(mkdtemp(prefix="c3vd-scorer-"))
            self._finalizer = weakref.finalize(self, _remove_directory, self._directory, os.getpid())
            _logger.debug("Buffering depth predictions in %s", self._directory)
        self._statistics[name][pair.frame] = compute_alignment_statistics(pair)
        path = self._directory / f"{name}-{pair.frame}.npy"
        np.save(path, prediction.values)
        self.locations[name][pair.frame] = DepthLocation(path)

    def compute_scores(self, truth: GroundTruth, protocol: Protocol) -> ScoredDepth:
        sources = (location.source for locations in self.locations.values() for location in locations.values())
        if not all(isinstance(source, Path) and is_file(source) for source in sources):
            raise BadInput(
                "The temporary files of the added depth no longer exist. A pickled Scorer does not contain them.",
                "Call result() on the original Scorer, or call reset() and add the predictions again.",
            )
        video_fits = {
            video.name: fit_video([self._statistics[video.name][frame] for frame in video.depth_frames])
            for video in truth.videos_with_depth
        }
        return score_saved_predictions(truth, protocol, self.locations, video_fits, ignore_progress)

    def delete_files(self) -> None:
        if self._directory:
            self._finalizer()


def _remove_directory(directory: Path, owner_pid: int) -> None:
    if os.getpid() == owner_pid:  # a forked child must not delete its parent's files
        shutil.rmtree(directory, ignore_errors=True)
