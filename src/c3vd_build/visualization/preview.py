"""The dataset preview: one self-contained HTML page with a section for each video."""

import math
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np

from c3vd_build.catalog.modalities import COLOR, DEPTH, LABEL_MODALITIES, OCCLUSION
from c3vd_build.core.pose_composer import compose_relative_pose
from c3vd_build.core.poses import Trajectory
from c3vd_build.core.warping import warp
from c3vd_build.loaders.reader import DatasetReader, VideoSubset
from c3vd_build.loaders.summary import list_tags
from c3vd_build.loaders.video import StoredVideo
from c3vd_build.utils.executors import map_in_processes
from c3vd_build.utils.text import format_count, format_list
from c3vd_build.visualization import html
from c3vd_build.visualization.html import Figure, create_figure

_MAX_COLOR_ERROR_LEVELS = 40
_MIN_BASELINE_MM = 2.0
_VIDEOS_PER_WORKER = 16
_TAG_DESCRIPTIONS = {"pose_discontinuity": "pose discontinuity", "trusted_poses": "failed pose validation (trusted)"}


@dataclass(frozen=True)
class _TrajectoryPlot:
    points: str
    marker: tuple[float, float]
    caption: str


@dataclass(frozen=True)
class _Section:
    name: str
    details: list[str]
    figures: list[Figure]
    trajectory_plot: _TrajectoryPlot | None


def write_preview(root: Path, page: Path) -> None:
    """Write the preview of the dataset in `root` to `page`."""
    reader = DatasetReader(root)
    html.check_page_replaceable(page, "preview", "--output")
    subsets = reader.open_videos(reader.select_frames())
    sections = list(map_in_processes(_build_section, subsets, max_workers=len(subsets) // _VIDEOS_PER_WORKER))
    html.write_page(page, "preview", splits=reader.manifest.splits, sections=sections)


def _build_section(subset: VideoSubset) -> _Section:
    video = subset.video
    frame = _select_preview_frame(video)
    trajectory = video.trajectory
    segment = next(segment for segment in subset.segments if frame in segment)
    figures = [
        create_figure(video.read_pixels(COLOR, index), f"{role}: frame {index}")
        for role, index in _get_triplet_frames(video, segment, frame)
    ]
    if video.has_image(DEPTH, frame):
        depth_mm = video.read_depth_m(frame) * 1000
        max_depth_mm = max(10, math.ceil(depth_mm.max() / 10) * 10)
        heat_map = html.create_heat_map(depth_mm / max_depth_mm, depth_mm > 0)
        figures.append(create_figure(heat_map, "depth (black: invalid)", (max_depth_mm, "mm")))
    if video.has_image(OCCLUSION, frame):
        occlusion_rgb = np.dstack([video.read_pixels(OCCLUSION, frame)] * 3)
        figures.append(create_figure(occlusion_rgb, "occlusion (white: occludes other surface)"))
    if video.has_image(DEPTH, frame) and trajectory and len(segment) > 1:
        figures += _create_warp_figures(video, trajectory, frame, _select_source_frame(trajectory, frame, segment))

    entry = video.entry
    details = [format_list(entry.parts), format_count(entry.rows, "row")]
    details += [f"no {modality.name}" for modality in LABEL_MODALITIES if not video.has_image(modality, frame)]
    if trajectory is None:
        details.append("no pose")
    details += [_TAG_DESCRIPTIONS.get(tag, tag) for tag in list_tags(video.name, entry)]
    trajectory_plot = _plot_trajectory(trajectory, frame, segment) if trajectory else None
    return _Section(video.name, details, figures, trajectory_plot)


def _select_preview_frame(video: StoredVideo) -> int:
    """Return the middle row's frame, preferring rows with depth, then rows with a pose."""
    frames_with_depth = [frame for frame in video.row_frames if video.has_image(DEPTH, frame)]
    candidates = frames_with_depth or list(filter(video.has_pose, video.row_frames)) or video.row_frames
    return candidates[len(candidates) // 2]


def _get_triplet_frames(video: StoredVideo, segment: list[int], frame: int) -> list[tuple[str, int]]:
    """Return (role, frame index) for `frame` and for its neighbors that lie in `segment`."""
    spacing = video.settings.stride if video.settings.layout == "triplets" else video.settings.step
    frames_by_role = {"prev": frame - spacing, "curr": frame, "next": frame + spacing}
    return [(role, index) for role, index in frames_by_role.items() if index in segment]


def _select_source_frame(trajectory: Trajectory, frame: int, segment: list[int]) -> int:
    """Return the nearest frame in time with a baseline of at least `_MIN_BASELINE_MM`, or else the farthest."""
    candidates = np.array(sorted((other for other in segment if other != frame), key=lambda other: abs(other - frame)))
    distant_frames = candidates[trajectory.compute_distance_mm(candidates, frame) >= _MIN_BASELINE_MM]
    return int(distant_frames[0] if len(distant_frames) else candidates[-1])


def _create_warp_figures(video: StoredVideo, trajectory: Trajectory, frame: int, source_frame: int) -> list[Figure]:
    source_from_target = compose_relative_pose(trajectory, source_frame, frame)
    warped = warp(video.read_pixels(COLOR, source_frame), video.read_depth_m(frame), source_from_target, video.camera)
    error = cv2.transform(cv2.absdiff(warped.image, video.read_pixels(COLOR, frame)), np.full((1, 3), 1 / 3))
    error_map = html.create_heat_map(error / np.float32(_MAX_COLOR_ERROR_LEVELS), warped.valid)
    return [
        create_figure(warped.image, f"frame {source_frame} warped into frame {frame}"),
        create_figure(
            error_map, "color error of the warp, including lighting changes", (_MAX_COLOR_ERROR_LEVELS, "levels")
        ),
    ]


def _plot_trajectory(trajectory: Trajectory, frame: int, segment: list[int]) -> _TrajectoryPlot | None:
    """Plot only `segment`, so that no line crosses a discontinuity. Return None if `frame` has no pose."""
    posed_frames = list(filter(trajectory.has_pose, segment))
    if frame not in posed_frames:
        return None
    (points,), span_mm = html.project_trajectories(trajectory.get_values(posed_frames)[:, :3] * 1000)
    x, y = points[posed_frames.index(frame)].round(1).tolist()
    caption = f"camera trajectory, {span_mm:.1f} mm across; the dot marks frame {frame}"
    return _TrajectoryPlot(html.format_polyline(points), (x, y), caption)
