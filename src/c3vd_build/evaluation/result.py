"""The evaluation result as typed dicts, which `--json` prints, and its formatting as tables."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, NotRequired, TypedDict, cast

import numpy as np

from c3vd_build.catalog.tags import CHALLENGE_TAGS
from c3vd_build.catalog.videos import parse_video_name


class DepthScores(TypedDict):
    """Means of the per-frame depth metrics."""

    abs_rel: float
    sq_rel_mm: float
    rmse_mm: float
    rmse_log: float
    mae_mm: float
    delta1: float
    delta2: float
    delta3: float
    log10: float
    silog: float
    abs_rel_near: NotRequired[float | None]  # these five are optional metrics; None if undefined in every frame
    abs_rel_mid: NotRequired[float | None]
    abs_rel_far: NotRequired[float | None]
    boundary_f1: NotRequired[float]
    temporal: NotRequired[float | None]
    scale: float | None  # the alignment's scale factor; for `none`, the factor that `median` would apply
    scored: float  # the fraction of the valid ground-truth pixels that was scored
    frames: int


class DepthTable(TypedDict):
    """The depth scores under one alignment."""

    over_frames: DepthScores
    over_videos: DepthScores
    videos: dict[str, DepthScores]
    groups: dict[str, DepthScores]


class PoseScores(TypedDict):
    """Trajectory errors. A metric is None if too few frames were tracked."""

    ate_mm: float | None
    ate_all_mm: float | None  # over every frame, tracked or not
    ate_rigid_mm: float | None
    rotation_degrees: float | None
    rpe_mm: float | None
    rpe_degrees: float | None
    snippet_ate_mm: float | None
    scale: float | None
    tracked: float


class PoseTable(TypedDict):
    over_videos: PoseScores
    videos: dict[str, PoseScores]


class SurfaceScores(TypedDict):
    accuracy_mm: float
    completeness_mm: float
    chamfer_mm: float
    f_1mm: float
    f_2mm: float


class SurfaceTable(TypedDict):
    over_videos: SurfaceScores
    videos: dict[str, SurfaceScores]


class ImageScores(TypedDict):
    """Means of the per-frame metrics of rendered color images. A metric is None if undefined in every frame."""

    psnr: float  # in decibels
    ssim: float | None
    ms_ssim: float | None
    frames: int


class ImageTable(TypedDict):
    over_frames: ImageScores
    over_videos: ImageScores
    videos: dict[str, ImageScores]


class ImageFrameScore(NamedTuple):
    """The scores of one rendered color image."""

    frame: int
    metrics: dict[str, float]  # psnr, ssim and ms_ssim; NaN if undefined


class Signatures(TypedDict):
    """Each table's signature. Two tables are comparable if and only if their signatures are equal."""

    depth: NotRequired[dict[str, str]]  # by alignment
    pose: NotRequired[str]
    surface: NotRequired[str]
    image: NotRequired[str]


class Result(TypedDict):
    """The result of an evaluation: a table for each task with predictions, their signatures, notes and warnings."""

    signature: str  # of the evaluation as a whole
    signatures: Signatures
    depth: NotRequired[dict[str, DepthTable]]  # by alignment
    pose: NotRequired[PoseTable]
    surface: NotRequired[SurfaceTable]
    image: NotRequired[ImageTable]
    notes: list[str]  # what was read, and what was not scored
    warnings: list[str]  # evidence that the scores may be wrong


@dataclass(frozen=True)
class Table:
    """A table of formatted cells, for the terminal or the HTML report."""

    title: str
    columns: list[str]
    rows: dict[str, list[str]]  # by row label


def average_metrics(rows: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """Return each metric's mean over its finite values, or None if it has none. All rows have the same key order."""
    columns = np.array([list(row.values()) for row in rows], float).T
    means = {}
    for metric, column in zip(rows[0], columns, strict=True):
        finite_values = column[np.isfinite(column)]
        means[metric] = float(finite_values.mean()) if len(finite_values) else None
    return means


def average_frames(rows: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """Return the means of per-frame metrics, and the frame count."""
    return average_metrics(rows) | {"frames": len(rows)}


def build_mean_table(rows_by_video: Mapping[str, Sequence[Mapping[str, Any]]]) -> dict[str, Any]:
    """Average per-frame metrics over frames, over videos and per video."""
    videos = {name: average_frames(rows) for name, rows in rows_by_video.items()}
    over_frames = average_frames([row for rows in rows_by_video.values() for row in rows])
    over_videos = average_metrics(list(videos.values())) | {"frames": over_frames["frames"]}
    return {"over_frames": over_frames, "over_videos": over_videos, "videos": videos}


def build_tables(result: Result) -> list[Table]:
    """Format a result as tables. A single video gets no rows of means, and one depth table for all alignments."""
    tables = []
    depth_tables = result.get("depth", {})
    video_names = {name for table in depth_tables.values() for name in table["videos"]}
    if len(video_names) == 1:
        rows = {alignment: table["over_frames"] for alignment, table in depth_tables.items()}
        tables.append(_build_table(f"Depth of {video_names.pop()}", rows))
    else:
        for alignment, table in depth_tables.items():
            groups = {
                f"{group} videos": scores for group, scores in table["groups"].items() if group not in CHALLENGE_TAGS
            }
            tables.append(_build_table(f"Depth, aligned: {alignment}", table["videos"] | groups | _get_means(table)))
    for title, task in (("Poses", "pose"), ("Surfaces", "surface"), ("Images", "image")):
        if task_table := cast(dict[str, Any], result).get(task):
            means = _get_means(task_table) if len(task_table["videos"]) > 1 else {}
            tables.append(_build_table(title, task_table["videos"] | means))
    return tables


def build_tag_tables(result: Result) -> list[Table]:
    """Format the depth scores of the challenge tags, which `build_tables` omits to keep the terminal output short."""
    tables = []
    for alignment, table in result.get("depth", {}).items():
        video_counts = Counter(tag for name in table["videos"] for tag in parse_video_name(name).challenge_tags)
        rows = {
            tag: {**scores, "videos": video_counts[tag]}
            for tag, scores in table["groups"].items()
            if tag in CHALLENGE_TAGS
        }
        if rows:
            tables.append(_build_table(f"Depth by challenge tag, mean over frames, aligned: {alignment}", rows))
    return tables


def format_signature_lines(result: Result) -> list[str]:
    """Return the overall signature and each task's. A depth table's differs from the overall one only in `align`."""
    signatures = {task: result["signatures"].get(task) for task in ("pose", "surface", "image")}
    task_lines = [f"Signature of the {task}s: {signature}" for task, signature in signatures.items() if signature]
    return [f"Signature: {result['signature']}", *task_lines]


def _get_means(table: Mapping[str, Any]) -> dict[str, Any]:
    return {f"mean over {unit}": table[f"over_{unit}"] for unit in ("frames", "videos") if f"over_{unit}" in table}


def _build_table(title: str, rows: Mapping[str, Mapping[str, Any]]) -> Table:
    columns = list(next(iter(rows.values())))
    cells = {label: [_format_cell(row[column], column) for column in columns] for label, row in rows.items()}
    return Table(title, columns, cells)


def _format_cell(value: float | None, metric: str) -> str:
    if value is None:
        return "-"
    if isinstance(value, int):
        return f"{value:,}"
    return f"{value:#.4g}" if metric == "scale" else f"{value:.4f}"
