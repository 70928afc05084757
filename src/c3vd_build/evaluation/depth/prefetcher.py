"""Decoding the next frame's ground truth in the background, so that `Scorer.add` blocks a training loop less."""

from contextlib import suppress
from threading import Thread
from typing import Any

from c3vd_build.evaluation.depth.alignment import FrameTruth
from c3vd_build.evaluation.ground_truth import GroundTruthVideo
from c3vd_build.evaluation.protocol import Protocol


class DepthPrefetcher:
    """A reader of the ground truth that reads one frame ahead while the frames arrive at a constant stride.

    Each frame gets a short-lived thread, so there is nothing to shut down, and a forked process inherits no pool.
    """

    def __init__(self, protocol: Protocol) -> None:
        self._protocol = protocol
        self._previous_frame = 0
        self._previous_stride = 0
        self._thread: Thread | None = None
        self._prefetched: dict[tuple[str, int], FrameTruth] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return DepthPrefetcher, (self._protocol,)

    def read_truth(self, video: GroundTruthVideo, frame: int) -> FrameTruth:
        if self._thread:
            self._thread.join()
        truth = self._prefetched.get((video.name, frame))
        self._prefetched = {}
        if truth is None:
            truth = FrameTruth.from_video(video.stored, frame, self._protocol)

        stride = frame - self._previous_frame
        if stride == self._previous_stride != 0 and video.has_scored_depth(frame + stride):
            self._thread = Thread(target=self._prefetch_truth, args=(video, frame + stride))
            self._thread.start()
        self._previous_frame, self._previous_stride = frame, stride
        return truth

    def _prefetch_truth(self, video: GroundTruthVideo, frame: int) -> None:
        with suppress(Exception):  # `read_truth` raises the error if that frame is requested
            truth = FrameTruth.from_video(video.stored, frame, self._protocol)
            _ = truth.depth.median_mm  # caches it
            self._prefetched[video.name, frame] = truth
