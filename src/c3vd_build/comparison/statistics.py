"""Statistics of one comparison table: means over videos, bootstrap intervals, paired tests and ranking."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import NamedTuple

import numpy as np

from c3vd_build.catalog.videos import parse_video_name
from c3vd_build.evaluation.signature import Signature
from c3vd_build.utils.text import format_count, format_list, group_by_label
from c3vd_build.utils.types import Array

_FRACTION_METRICS = ("delta1", "delta2", "delta3", "boundary_f1", "tracked", "f_1mm", "f_2mm", "ms_ssim")
HIGHER_IS_BETTER = {*_FRACTION_METRICS, "psnr", "ssim"}  # every other compared metric is an error

_METRIC_RANGES = dict.fromkeys(_FRACTION_METRICS, (0.0, 1.0)) | {"ssim": (-1.0, 1.0)}
_DEFAULT_RANGE = (0.0, math.inf)
_METADATA_COLUMNS = {"frames", "scale", "scored"}  # not compared
_TRAJECTORY_RANKING_METRIC = "ate_all_mm"
_MIN_CLUSTER_COUNT = 5
_RESAMPLE_COUNT = 9999
_MIN_STANDARD_ERROR_RATIO = 1 / 3  # a resample of only one or two clusters has almost no variance, so t would diverge


class MethodScores(NamedTuple):
    """One table of one method's result."""

    signature: Signature
    by_metric: dict[str, dict[str, float]]  # by metric, then by video; only finite values

    def select_videos(self, videos: Collection[str]) -> MethodScores:
        by_metric = {
            metric: {video: value for video, value in values.items() if video in videos}
            for metric, values in self.by_metric.items()
        }
        return MethodScores(self.signature, by_metric)


@dataclass(frozen=True)
class Estimate:
    """One metric of one method.

    Attributes:
        mean: The mean over the videos that have a value.
        low: The lower bound of the 95% confidence interval, or None with fewer than five videos.
        high: The upper bound, or None with fewer than five videos.
        p: The p-value of the paired test against the first method. None for that method, or with fewer than five
            videos.
        is_best: Whether the method is marked as the best.
    """

    mean: float
    low: float | None
    high: float | None
    p: float | None
    is_best: bool


@dataclass(frozen=True)
class ComparedTable:
    """The methods that have the same signature for one task.

    Attributes:
        signature: That signature, as text. It ends in a `group` field if `group` is set.
        metrics: The column names.
        rows: The estimates by method, then by metric. A metric is absent if the method has no value for it.
        notes: The notes to print below the table.
        group: The group of videos that the table is restricted to, or None.
    """

    signature: str
    metrics: list[str]
    rows: dict[str, dict[str, Estimate]]
    notes: list[str]
    group: str | None = None


def list_videos(methods: Mapping[str, MethodScores]) -> set[str]:
    return {video for scores in methods.values() for values in scores.by_metric.values() for video in values}


def list_metrics(methods: Mapping[str, MethodScores]) -> list[str]:
    """Return the comparable metrics that any method has a value for, with the ranking metric first."""
    names = (metric for scores in methods.values() for metric, values in scores.by_metric.items() if values)
    metrics = [metric for metric in dict.fromkeys(names) if metric not in _METADATA_COLUMNS]
    return sorted(metrics, key=lambda metric: metric != _TRAJECTORY_RANKING_METRIC)


def build_compared_table(
    methods: Mapping[str, MethodScores], metrics: list[str], baseline_method: str, group: str | None = None
) -> ComparedTable:
    """Estimate `metrics` for `methods`, whose signatures must be equal, and test them against `baseline_method`."""
    videos = list_videos(methods)
    notes = _list_statistics_notes(videos, methods, baseline_method, group)
    partial_trackers = [name for name, scores in methods.items() if _compute_mean(scores, "tracked", default=1) < 1]
    if partial_trackers:
        notes.append(
            f"Only {_TRAJECTORY_RANKING_METRIC} ranks the trajectories, since not every frame was tracked by "
            f"{format_list(partial_trackers)}."
        )

    rows: dict[str, dict[str, Estimate]] = {method: {} for method in _sort_methods(methods)}
    incomplete_metrics = []
    for metric in metrics:
        column = {name: values for name, scores in methods.items() if (values := scores.by_metric.get(metric))}
        is_rankable = not partial_trackers or metric in (_TRAJECTORY_RANKING_METRIC, "tracked")
        best_methods = _find_best_methods(metric, column) if is_rankable and len(column) > 1 else []
        for name, values in column.items():
            baseline_values = {} if name == baseline_method else column.get(baseline_method, {})
            rows[name][metric] = _compute_estimate(metric, values, baseline_values, is_best=name in best_methods)
        if counts := [f"{len(values)} for {name}" for name, values in column.items() if len(values) < len(videos)]:
            incomplete_metrics.append((metric, format_list(counts)))
    for counts_text, metric_names in group_by_label(incomplete_metrics).items():
        notes.append(f"Fewer videos have {format_list(metric_names)}: {counts_text}.")

    signature = str(next(iter(methods.values())).signature)
    if group:  # a group's means are not comparable with those of all videos
        signature += f" | group:{group}"
    return ComparedTable(signature, metrics, rows, notes, group)


def compute_confidence_interval(values: Array, clusters: Sequence[str]) -> tuple[float, float]:
    """Return the 95% interval of the mean of `values`. Values with the same label in `clusters` resample together."""
    standard_error, t_statistics = _run_bootstrap(values, clusters)
    half_width = standard_error * np.quantile(t_statistics, 0.95)
    return float(values.mean() - half_width), float(values.mean() + half_width)


def compute_p_value(differences: Array, clusters: Sequence[str]) -> float:
    """Return the two-sided p-value for the null hypothesis that the mean of `differences` is 0."""
    standard_error, t_statistics = _run_bootstrap(differences, clusters)
    extreme_count = int(np.count_nonzero(standard_error * t_statistics >= abs(differences.mean())))
    return (extreme_count + 1) / (_RESAMPLE_COUNT + 1)


def _find_best_methods(metric: str, column: Mapping[str, Mapping[str, float]]) -> list[str]:
    """Return the methods with the best mean. One that lacks a video is excluded, so that failing has no advantage."""
    videos = {video for values in column.values() for video in values}
    means = {name: fmean(values.values()) for name, values in column.items() if len(values) == len(videos)}
    select_best = max if metric in HIGHER_IS_BETTER else min
    best_mean = select_best(means.values(), default=math.nan)
    return [name for name, mean in means.items() if math.isclose(mean, best_mean)]


def _sort_methods(methods: Mapping[str, MethodScores]) -> list[str]:
    """Sort the methods of a pose table from best to worst. Other tables keep the input order."""

    def get_sort_key(name: str) -> tuple[int, float]:
        video_count = len(methods[name].by_metric.get(_TRAJECTORY_RANKING_METRIC, ()))
        return -video_count, _compute_mean(methods[name], _TRAJECTORY_RANKING_METRIC, default=math.inf)

    return sorted(methods, key=get_sort_key)


def _compute_mean(scores: MethodScores, metric: str, default: float) -> float:
    values = scores.by_metric.get(metric)
    return fmean(values.values()) if values else default


def _compute_estimate(
    metric: str, by_video: Mapping[str, float], baseline_by_video: Mapping[str, float], *, is_best: bool
) -> Estimate:
    values = np.array(list(by_video.values()))
    low = high = p_value = None
    if len(values) >= _MIN_CLUSTER_COUNT:
        low, high = compute_confidence_interval(values, _assign_clusters(by_video))
        min_value, max_value = _METRIC_RANGES.get(metric, _DEFAULT_RANGE)
        low, high = max(low, min_value), min(high, max_value)
    differences = {
        video: by_video[video] - baseline_by_video[video] for video in by_video if video in baseline_by_video
    }
    if len(differences) >= _MIN_CLUSTER_COUNT:
        p_value = compute_p_value(np.array(list(differences.values())), _assign_clusters(differences))
    return Estimate(float(values.mean()), low, high, p_value, is_best)


def _assign_clusters(videos: Collection[str]) -> list[str]:
    """Return each video's resampling unit: its colon shape if there are enough shapes, otherwise the video itself."""
    shapes = _list_shapes(videos)
    return shapes if len(set(shapes)) >= _MIN_CLUSTER_COUNT else list(videos)


def _list_shapes(videos: Collection[str]) -> list[str]:
    return [parse_video_name(video).shape or video for video in videos]


def _list_statistics_notes(
    videos: Collection[str], methods: Collection[str], baseline_method: str, group: str | None
) -> list[str]:
    prefix = f"Means over {format_count(len(videos), 'video')}"
    if group:
        prefix += f" of the group {group}"
    if len(videos) < _MIN_CLUSTER_COUNT:
        return [
            f"{prefix}. Intervals and tests need at least five videos, since a video's frames are highly correlated."
        ]

    shape_count = len(set(_list_shapes(videos)))
    if shape_count >= _MIN_CLUSTER_COUNT:
        notes = [f"{prefix}, with 95% intervals by a bootstrap over their {shape_count} shapes."]
    else:
        notes = [
            f"{prefix}, with 95% intervals by a bootstrap over videos. They cover only "
            f"{format_count(shape_count, 'shape')}, so the intervals do not generalize to other shapes."
        ]
    if baseline_method not in methods:
        notes.append(f"There is no paired test, since the first method, {baseline_method}, is not in this table.")
    elif len(methods) > 1:
        notes.append(f"p is the p-value of a paired test against {baseline_method}.")
    return notes


def _run_bootstrap(values: Array, clusters: Sequence[str]) -> tuple[float, Array]:
    """Return the standard error of the mean, and the sorted absolute t statistics of a cluster bootstrap."""
    _, cluster_indices = np.unique(clusters, return_inverse=True)
    sums = np.bincount(cluster_indices, values - values.mean())
    sizes = np.bincount(cluster_indices)
    standard_error = float(_compute_mean_and_standard_error(sums, sizes)[1])
    if standard_error == 0:
        return standard_error, np.zeros(_RESAMPLE_COUNT)

    rng = np.random.default_rng(0)
    resampled_indices = rng.integers(len(sums), size=(len(sums), _RESAMPLE_COUNT))
    means, errors = _compute_mean_and_standard_error(sums[resampled_indices], sizes[resampled_indices])
    resampled_t = np.abs(means) / np.maximum(errors, _MIN_STANDARD_ERROR_RATIO * standard_error)

    # A large cluster dominates the mean, so resampling underestimates the mean's error. Simulated clusters of the
    # same sizes with normally distributed means do not, so each quantile is the larger of the two.
    simulated_sums = sizes[:, None] * rng.normal(size=resampled_indices.shape)
    means, errors = _compute_mean_and_standard_error(simulated_sums, sizes[:, None])
    simulated_t = np.abs(means) / errors
    return standard_error, np.maximum(np.sort(resampled_t), np.sort(simulated_t))


def _compute_mean_and_standard_error(sums: Array, sizes: Array) -> tuple[Array, Array]:
    """Return the mean and its leave-one-cluster-out jackknife standard error. Axis 0 indexes the clusters."""
    total, count = sums.sum(axis=0), sizes.sum(axis=0)
    jackknife_means = (total - sums) / (count - sizes)
    return total / count, np.sqrt((len(sums) - 1) * jackknife_means.var(axis=0))
