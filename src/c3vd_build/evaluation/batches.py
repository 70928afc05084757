"""Processing the frames of all videos in batches, in worker processes."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from c3vd_build.loaders.video import StoredVideo
from c3vd_build.utils.executors import map_in_processes
from c3vd_build.utils.types import ProgressCallback

_logger = logging.getLogger(__name__)

_MIN_BATCH_SIZE = 32
_MAX_BATCHES_PER_VIDEO = 40  # every batch pickles the video's complete metadata


@dataclass(frozen=True)
class FrameBatch:
    """Consecutive scored frames of one video."""

    video: StoredVideo
    frames: list[int]


def choose_batch_size(frame_count: int) -> int:
    """Return the batch size for a video with `frame_count` scored frames."""
    return max(_MIN_BATCH_SIZE, frame_count // _MAX_BATCHES_PER_VIDEO)


def map_batches[Batch: FrameBatch, T](
    process_batch: Callable[[Batch], list[T]],
    batches: Sequence[Batch],
    progress: ProgressCallback,
    min_pixels_per_worker: int,
) -> dict[str, list[T]]:
    """Apply `process_batch` to `batches`, and return the per-frame results by video name.

    `min_pixels_per_worker` is the number of pixels that take about as long as starting a worker.
    """
    frame_count = sum(len(batch.frames) for batch in batches)
    pixel_count = sum(len(batch.frames) * batch.video.camera.width * batch.video.camera.height for batch in batches)
    max_workers = pixel_count // min_pixels_per_worker
    _logger.debug("Running %s on %d frames in %d batches", process_batch.__name__, frame_count, len(batches))

    results_by_video: dict[str, list[T]] = {batch.video.name: [] for batch in batches}
    processed_count = 0
    progress(processed_count, frame_count)
    for batch, results in zip(batches, map_in_processes(process_batch, batches, max_workers), strict=True):
        results_by_video[batch.video.name] += results
        processed_count += len(results)
        progress(processed_count, frame_count)
    return results_by_video
