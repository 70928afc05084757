"""The optional output files of an evaluation: the HTML report and the CSV of per-frame scores."""

import csv
import heapq
import logging
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from c3vd_build.catalog.modalities import COLOR
from c3vd_build.errors import OutputConflictError, format_option
from c3vd_build.evaluation.depth.alignment import FramePair, VideoFit, align_depth
from c3vd_build.evaluation.depth.scoring import FrameScore, ScoredDepth
from c3vd_build.evaluation.ground_truth import GroundTruth
from c3vd_build.evaluation.pose.metrics import FRAME_ERRORS, TrajectoryScore
from c3vd_build.evaluation.protocol import Protocol
from c3vd_build.evaluation.result import ImageFrameScore, Result, build_tables, build_tag_tables
from c3vd_build.loaders.video import StoredVideo
from c3vd_build.utils.file_status import is_directory, is_file
from c3vd_build.utils.types import Array
from c3vd_build.visualization import html
from c3vd_build.visualization.html import Figure, create_figure

_logger = logging.getLogger(__name__)

_WORST_FRAME_COUNT = 6
_SEGMENTS_PER_VIDEO = 8
_HEAT_MAP_MAX_ERROR_PERCENT = 50
_CHART_WIDTH, _CHART_HEIGHT, _CHART_MARGIN = 100, 50, 7  # must match templates/report.html
_CSV_KEY_COLUMNS = ("sequence", "frame_idx", "alignment")


@dataclass(frozen=True)
class _MetricChart:
    """One video's values of a metric by frame, as an SVG polyline."""

    video_name: str
    points: str
    first_frame: int
    last_frame: int
    max_value: float  # the y-axis limit, which all charts of the metric share


@dataclass(frozen=True)
class _TrajectoryChart:
    """One video's ground-truth and aligned trajectories, as SVG polylines."""

    caption: str
    true_points: str
    predicted_points: str


class _FrameError(NamedTuple):
    abs_rel: float
    video_name: str
    frame: int


class WorstFrames:
    """The frames with the highest abs_rel under the last alignment.

    Adjacent frames look alike, so each video is divided into equal segments, which contribute at most one frame each.
    """

    def __init__(self, truth: GroundTruth, protocol: Protocol) -> None:
        self._videos = truth.videos
        self._alignment = protocol.alignments[-1]
        self._errors_by_segment: dict[tuple[str, int], _FrameError] = {}

    @property
    def frames(self) -> list[tuple[str, int]]:
        """The (video name, frame index) pairs, worst first."""
        return [(error.video_name, error.frame) for error in self._errors_by_segment.values()]

    def add_score(self, video_name: str, score: FrameScore) -> None:
        if not score.metrics:
            return
        segment = (video_name, self._videos[video_name].get_section_index(score.frame, _SEGMENTS_PER_VIDEO))
        error = _FrameError(score.metrics[self._alignment]["abs_rel"], video_name, score.frame)
        errors = self._errors_by_segment
        errors[segment] = max(error, errors.get(segment, error))
        self._errors_by_segment = dict(heapq.nlargest(_WORST_FRAME_COUNT, errors.items(), key=lambda item: item[1]))


def write_report(
    path: Path,
    result: Result,
    truth: GroundTruth,
    protocol: Protocol,
    depth: ScoredDepth | None,
    trajectory_scores: Mapping[str, TrajectoryScore],
    image_scores: Mapping[str, Sequence[ImageFrameScore]],
) -> None:
    """Write the HTML report. Its depth figures use the protocol's last alignment."""
    _logger.debug("Writing the report to %s", path)
    alignment = protocol.alignments[-1]
    error_charts = []
    worst_frame_figures = []
    if depth:
        worst_frames = WorstFrames(truth, protocol)
        errors = {}
        for name, scores in depth.scores.items():
            errors[name] = {score.frame: score.metrics[alignment]["abs_rel"] for score in scores if score.metrics}
            for score in scores:
                worst_frames.add_score(name, score)
        max_abs_rel = max([1e-4, *(errors[name][frame] for name, frame in worst_frames.frames)])
        error_charts = [_create_metric_chart(name, errors[name], max_abs_rel) for name in errors if errors[name]]
        worst_frame_figures = [
            _create_frame_figures(truth.videos[name].stored, frame, protocol, depth, errors[name][frame])
            for name, frame in worst_frames.frames
        ]
    html.write_page(
        path,
        "report",
        result=result,
        tables=[*build_tables(result), *build_tag_tables(result)],
        alignment=alignment,
        error_charts=error_charts,
        worst_frame_figures=worst_frame_figures,
        psnr_charts=_create_psnr_charts(image_scores),
        trajectory_charts=[_create_trajectory_chart(name, score) for name, score in trajectory_scores.items()],
    )


def check_csv_replaceable(path: Path) -> None:
    """Raise unless `path` is absent, empty or a CSV from `write_csv`. Call it before scoring, to fail early."""
    content = path.read_bytes() if is_file(path) else b""
    if is_directory(path) or (content and not content.startswith(",".join(_CSV_KEY_COLUMNS).encode())):
        raise OutputConflictError(
            f"{path} exists and is not a CSV of per-frame scores.", f"Pass a different path to {format_option('csv')}."
        )


def write_csv(
    path: Path,
    truth: GroundTruth,
    depth_scores: Mapping[str, Sequence[FrameScore]],
    trajectory_scores: Mapping[str, TrajectoryScore],
    image_scores: Mapping[str, Sequence[ImageFrameScore]],
) -> None:
    """Write one row per frame and alignment. The cell of an undefined metric is empty."""
    _logger.debug("Writing per-frame scores to %s", path)
    frame_metrics = (
        metrics for scores in depth_scores.values() for score in scores for metrics in score.metrics.values()
    )
    depth_columns = list(next(frame_metrics, {}))
    pose_columns = FRAME_ERRORS if trajectory_scores else ()
    image_columns = next((list(score.metrics) for scores in image_scores.values() for score in scores), [])
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w", encoding="utf-8", newline="") as stream:
        writer = csv.DictWriter(stream, [*_CSV_KEY_COLUMNS, *depth_columns, *pose_columns, *image_columns])
        writer.writeheader()
        for name in truth.videos:
            pose_errors = trajectory_scores[name].errors_by_frame if name in trajectory_scores else {}
            image_metrics = dict(image_scores.get(name, ()))
            writer.writerows(_generate_csv_rows(name, depth_scores.get(name, ()), pose_errors, image_metrics))


def _create_psnr_charts(image_scores: Mapping[str, Sequence[ImageFrameScore]]) -> list[_MetricChart]:
    psnr_by_video = {
        name: {score.frame: score.metrics["psnr"] for score in scores if math.isfinite(score.metrics["psnr"])}
        for name, scores in image_scores.items()
    }
    max_psnr = max([1.0, *(psnr for by_frame in psnr_by_video.values() for psnr in by_frame.values())])
    return [_create_metric_chart(name, by_frame, max_psnr) for name, by_frame in psnr_by_video.items() if by_frame]


def _create_metric_chart(video_name: str, value_by_frame: dict[int, float], max_value: float) -> _MetricChart:
    frames = np.array(list(value_by_frame))
    values = np.array(list(value_by_frame.values()))
    time_fractions = (frames - frames[0]) / max(1, int(frames[-1] - frames[0]))
    x = 2 + time_fractions * (_CHART_WIDTH - 4)
    y = _CHART_HEIGHT - _CHART_MARGIN - values / max_value * (_CHART_HEIGHT - 2 * _CHART_MARGIN)
    points = html.format_polyline(np.stack([x, y], axis=1))
    return _MetricChart(video_name, points, int(frames[0]), int(frames[-1]), max_value)


def _create_frame_figures(
    video: StoredVideo, frame: int, protocol: Protocol, depth: ScoredDepth, abs_rel: float
) -> list[Figure]:
    """Return the color image, the ground truth, the aligned prediction and the relative error of one frame."""
    pair = FramePair(protocol, video, frame, depth.load_prediction(video.name, frame))
    video_fit = depth.video_fits.get(video.name, VideoFit())
    aligned_mm = align_depth(pair, protocol.alignments[-1], video_fit).depth_mm
    max_depth_mm = math.ceil(pair.true_mm.max() / 10) * 10
    error_percent = 100 * np.abs(aligned_mm - pair.true_mm) / pair.true_mm

    def create_heat_map_figure(values: Array, max_value: int, caption: str, unit: str) -> Figure:
        heat_map = html.create_heat_map(pair.scatter_to_image(values / max_value), pair.mask)
        return create_figure(heat_map, caption, (max_value, unit))

    error_caption = f"relative error; abs_rel {abs_rel:.4f}"
    return [
        create_figure(pair.camera.crop_image(video.read_pixels(COLOR, frame)), f"{video.name}, frame {frame}"),
        create_heat_map_figure(pair.true_mm, max_depth_mm, "ground truth; black is not scored", "mm"),
        create_heat_map_figure(aligned_mm, max_depth_mm, "aligned prediction", "mm"),
        create_heat_map_figure(error_percent, _HEAT_MAP_MAX_ERROR_PERCENT, error_caption, "%"),
    ]


def _create_trajectory_chart(video_name: str, score: TrajectoryScore) -> _TrajectoryChart:
    polylines, span_mm = html.project_trajectories(score.true_positions_mm, score.aligned_positions_mm)
    true_points, predicted_points = map(html.format_polyline, polylines)
    return _TrajectoryChart(f"{video_name}, {span_mm:.1f} mm across", true_points, predicted_points)


def _generate_csv_rows(
    video_name: str,
    depth_scores: Sequence[FrameScore],
    pose_errors: Mapping[int, dict[str, float]],
    image_metrics: Mapping[int, dict[str, float]],
) -> Iterator[dict[str, Any]]:
    depth_metrics = {score.frame: score.metrics for score in depth_scores if score.metrics}
    for frame in sorted({*depth_metrics, *pose_errors, *image_metrics}):
        # A frame without depth scores gets one row, with an empty alignment.
        for alignment, metrics in depth_metrics[frame].items() if frame in depth_metrics else [("", {})]:
            values = metrics | pose_errors.get(frame, {}) | image_metrics.get(frame, {})
            finite_values = {metric: value for metric, value in values.items() if math.isfinite(value)}
            yield {"sequence": video_name, "frame_idx": frame, "alignment": alignment, **finite_values}
