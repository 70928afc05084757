"""Conversion of a TUM file's timestamps to frame indices."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from c3vd_build.errors import BadInput, format_option
from c3vd_build.evaluation.ground_truth import GroundTruthVideo
from c3vd_build.utils.types import Array

_logger = logging.getLogger(__name__)

_COMMON_FRAME_RATES = (1, 29.97, 30)  # 1 means that the timestamps are frame indices
_TOLERANCE_FRAMES = 0.25


@dataclass(frozen=True, eq=False)
class Timestamps:
    """The first column of a TUM file, and the rate that converts it to frame indices."""

    path: Path
    values: Array
    fps: float


class _FrameRateCost(NamedTuple):
    """The mismatch between timestamps and a frame rate. The fields are compared in order, and lower is better."""

    unmatched_count: int
    max_offset_frames: float
    negated_tracked_count: int  # whole seconds match two rates equally well, so prefer more tracked frames


def estimate_frame_rate(times: Array, video: GroundTruthVideo) -> float:
    """Return the common frame rate at which `times` best match the frames of `video`."""

    def compute_cost(fps: float) -> _FrameRateCost:
        nearest_frames = np.rint(times * fps)
        offsets = np.abs(times * fps - nearest_frames)
        matched_frames = np.intersect1d(nearest_frames[offsets <= _TOLERANCE_FRAMES], video.all_frames)
        tracked_frames = np.intersect1d(matched_frames, video.posed_frames)
        max_offset = round(float(offsets.max(initial=0)), 3)
        return _FrameRateCost(len(times) - len(matched_frames), max_offset, -len(tracked_frames))

    fps = min((*_COMMON_FRAME_RATES, video.stored.settings.source_fps), key=compute_cost)
    _logger.debug("%s: the timestamps best fit %g fps", video.name, fps)
    return fps


def match_frames(fractional_frames: Array, video: GroundTruthVideo) -> list[int] | None:
    """Round `fractional_frames`. Return None unless each is close to a different frame of `video`."""
    frames = np.rint(fractional_frames)
    matched_frames = np.intersect1d(frames[np.abs(fractional_frames - frames) <= _TOLERANCE_FRAMES], video.all_frames)
    return frames.astype(int).tolist() if len(matched_frames) == len(frames) else None


def convert_timestamps(timestamps: Timestamps, locations: Sequence[str], video: GroundTruthVideo) -> list[int]:
    """Return the frame index of each timestamp. Each must match a different frame of `video`."""
    fps, all_frames = timestamps.fps, video.all_frames
    frames: dict[int, None] = {}  # an ordered set
    for time, location in zip(timestamps.values.tolist(), locations, strict=True):
        frame = round(time * fps, 0)  # a float, since the product may overflow
        if frame < all_frames[0] or frame > max(all_frames[-1], video.stored.frames[-1]):
            problem = f"is frame {frame:.0f}, outside the video, whose frames are {all_frames[0]} to {all_frames[-1]}"
        elif abs(time * fps - frame) > _TOLERANCE_FRAMES:
            problem = "matches no frame"
        elif frame in frames:
            problem = f"is a duplicate pose for frame {frame:.0f}"
        else:
            frames[int(frame)] = None
            continue
        message = f"{location}: at {fps:g} fps, timestamp {time:.15g} {problem}."
        raise BadInput(message, _format_frame_rate_hint(timestamps.values, video))
    return list(frames)


def round_fps(fps: float, digit_count: int = 6) -> float:
    """Round `fps` to significant digits for a message. A whole number becomes an int, which prints without `.0`."""
    rounded = float(f"{fps:.{digit_count}g}")
    return int(rounded) if rounded.is_integer() else rounded


def _format_frame_rate_hint(times: Array, video: GroundTruthVideo) -> str:
    """State the rule for timestamps, and suggest the rate at which the closest ones are consecutive scored frames."""
    hint = (
        f"A timestamp is the frame index, or the index / {video.stored.settings.source_fps:g} or / 30. "
        f"Pass another divisor as {format_option('pose_fps')}, and subtract any start time from the timestamps."
    )
    intervals = np.diff(np.unique(times.round(9)))
    if not len(intervals):
        return hint
    # The total duration averages out the rounding of the timestamps.
    exact_fps = video.step * np.rint(intervals / intervals.min()).sum() / intervals.sum()
    for digit_count in range(2, 7):
        fps = round_fps(exact_fps, digit_count)
        if match_frames(times * fps, video):
            return f"If the poses are for consecutive scored frames, pass {format_option('pose_fps', fps)}. {hint}"
    return hint
