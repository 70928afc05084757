"""Detecting renders of other frames than `held_out` selects, and copies of the ground truth.

Files that are numbered in order fit any `held_out` that selects as many frames, so only their content reveals it.
"""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from statistics import fmean

from c3vd_build.errors import BadInput, format_option
from c3vd_build.evaluation.ground_truth import GroundTruth, GroundTruthVideo
from c3vd_build.evaluation.held_out import HeldOut
from c3vd_build.evaluation.image.metrics import compute_psnr
from c3vd_build.evaluation.image.scoring import ImageReader, ImageScoresByVideo, RenderPaths
from c3vd_build.evaluation.predictions.layouts import Layout
from c3vd_build.evaluation.predictions.numbering import parse_frame_index
from c3vd_build.evaluation.protocol import Protocol
from c3vd_build.utils.text import format_list

_SAMPLE_COUNT = 3
_MAX_SHIFT = 16  # in frames or positions
_MIN_PSNR_GAIN_DB = 3
_MIN_COPY_PSNR_DB = 70  # only 1 value in 150 is off by 1


def validate_render_frames(
    truth: GroundTruth, protocol: Protocol, paths: RenderPaths, layouts: Mapping[str, Layout]
) -> list[str]:
    """Raise BadInput if the renders, or a system's copy of the ground truth, show other frames than `held_out` selects.

    Renders that the caller named by frame index only give a warning: a baseline may repeat a training frame.
    """
    videos = truth.videos_with_held_out_frames
    readers = {video.name: ImageReader(video.stored, protocol, layouts.get(video.name)) for video in videos}
    for video in videos:
        for scene in video.split_into_scenes().values():
            for frame in (*scene.held_out_frames[:1], *scene.held_out_frames[-1:]):
                _check_truth_copy(scene, frame, paths[video.name][frame], readers[video.name], layouts.get(video.name))
    video = max(videos, key=lambda video: len(video.held_out_frames))  # all videos share `held_out`
    return _validate_start(video, paths[video.name], readers[video.name], layouts.get(video.name))


def list_copy_warnings(scores: ImageScoresByVideo) -> list[str]:
    """Return a warning if all renders of a video equal the ground truth, which no reconstruction achieves."""
    names = [
        name
        for name, video_scores in scores.items()
        if all(score.metrics["psnr"] >= _MIN_COPY_PSNR_DB for score in video_scores)
    ]
    if not names:
        return []
    return [f"The renders equal the ground truth, so they are probably a copy of it: {format_list(names, 5)}."]


def _check_truth_copy(
    video: GroundTruthVideo, frame: int, render_path: Path, reader: ImageReader, layout: Layout | None
) -> None:
    """Raise BadInput if gt/ beside the render's directory has a file of its name that is another frame."""
    copy_path = render_path.parent.parent / "gt" / render_path.name
    try:
        image = reader.read_render(copy_path)
    except OSError, BadInput:  # the copy is optional
        return
    nearest_frames = sorted(video.subset.frames, key=lambda other: abs(other - frame))[: 2 * _MAX_SHIFT + 1]
    matches = (
        other
        for other in nearest_frames
        if compute_psnr(image, reader.read_truth(other), reader.mask) >= _MIN_COPY_PSNR_DB
    )
    shown_frame = next(matches, frame)
    if shown_frame == frame:
        return
    held_out = video.held_out
    assert held_out
    shown_held_out = None
    if frame == video.held_out_frames[0] and shown_frame in video.scenes[0]:
        shown_held_out = replace(held_out, start=video.scenes[0].index(shown_frame))
    raise BadInput(
        f"{copy_path} is frame {shown_frame} of {video.name}, but under {format_option('held_out', str(held_out))} "
        f"the render of that name is for frame {frame}.",
        _format_hint(shown_held_out, layout),
    )


def _validate_start(
    video: GroundTruthVideo, paths: Mapping[int, Path], reader: ImageReader, layout: Layout | None
) -> list[str]:
    """Test whether a few renders of the longest scene fit another START clearly better."""
    held_out = video.held_out
    assert held_out
    scene = max(video.scenes, key=len)
    positions = held_out.select_frames(range(len(scene)))
    positions = positions[:: max(1, len(positions) // _SAMPLE_COUNT)][:_SAMPLE_COUNT]
    renders = {position: reader.read_render(paths[scene[position]]) for position in positions}

    def compute_mean_psnr(start: int) -> float:
        return fmean(
            compute_psnr(render, reader.read_truth(scene[position + start - held_out.start]), reader.mask)
            for position, render in renders.items()
        )

    psnr_by_start = {start: compute_mean_psnr(start) for start in _list_starts(held_out, len(scene))}
    best_start = max(psnr_by_start, key=psnr_by_start.__getitem__)
    best_psnr, psnr = psnr_by_start[best_start], psnr_by_start[held_out.start]
    if best_psnr < psnr + _MIN_PSNR_GAIN_DB:
        return []
    best_held_out = replace(held_out, start=best_start)
    message = (
        f"The renders of {video.name} fit positions {best_held_out} better than {held_out}: the sampled frames have a "
        f"PSNR of {best_psnr:.1f} dB instead of {psnr:.1f} dB."
    )
    if not layout and all(parse_frame_index(path) == frame for frame, path in paths.items()):
        return [message]
    is_in_order = parse_frame_index(paths[scene[held_out.start]]) == 0
    raise BadInput(
        message,
        f"{_format_hint(best_held_out if is_in_order else None, layout)} To score the renders as they are, move them "
        "to <sequence>/renders/<frame index>.png, without the system's other files.",
    )


def _format_hint(shown_held_out: HeldOut | None, layout: Layout | None) -> str:
    if shown_held_out and (not layout or layout.held_out == shown_held_out):
        return f"If those frames were held out, pass {format_option('held_out', str(shown_held_out))}."
    return (
        "The system was given other frames than positions count. Pass the "
        f"{format_option('split')} and {format_option('include')} that its scene was exported with. If they are the "
        "same, export the scene and run the system again."
    )


def _list_starts(held_out: HeldOut, frame_count: int) -> list[int]:
    """Return the nearby values of START that hold out as many of `frame_count` frames as the given one does."""
    given_start, step = held_out.start, held_out.step
    starts = range(max(0, given_start - _MAX_SHIFT), given_start + _MAX_SHIFT + 1)
    held_out_count = len(range(given_start, frame_count, step))
    return [start for start in starts if len(range(start, frame_count, step)) == held_out_count]
