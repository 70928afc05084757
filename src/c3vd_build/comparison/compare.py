"""`compare`: selection of the tables that are comparable among several methods' results."""

import logging
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from c3vd_build.catalog.tags import GROUPS, list_groups
from c3vd_build.catalog.videos import parse_video_name
from c3vd_build.comparison.formatters import FORMATTERS, format_warnings
from c3vd_build.comparison.latex import select_default_columns
from c3vd_build.comparison.results import Results, load_results
from c3vd_build.comparison.statistics import (
    ComparedTable,
    MethodScores,
    build_compared_table,
    list_metrics,
    list_videos,
)
from c3vd_build.errors import BadSettings, NotComparableError
from c3vd_build.evaluation.signature import Signature
from c3vd_build.utils.text import format_list

_logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Comparison:
    """The scores of several methods, side by side.

    Attributes:
        tables: The tables, by names such as `depth.median`, `pose`, `surface` and `image`.
        notes: Which methods were omitted from which tables, and why.
        warnings: The `warnings` of each result that has any, by method name.
        has_selected_metrics: Whether `metric` was passed. Otherwise LaTeX has only the usual columns.
    """

    tables: dict[str, ComparedTable]
    notes: list[str]
    warnings: dict[str, list[str]] = field(default_factory=dict)
    has_selected_metrics: bool = False

    def format(self, format: Literal["text", "markdown", "csv", "latex"] = "text") -> str:
        """Format the tables as `c3vd-build compare` prints them.

        Args:
            format: The output format.

        Returns:
            The text of all tables, without `notes`. `warnings` follow the tables, except in CSV; in LaTeX they are
            comments.

        Raises:
            BadSettings: If `format` is unknown.
        """
        if format not in FORMATTERS:
            raise BadSettings(f"Unknown format {format!r}.", f"Choose from: {format_list(FORMATTERS)}.")
        tables = self.tables
        if format == "latex" and not self.has_selected_metrics:
            tables = {name: select_default_columns(table) for name, table in tables.items()}
        return FORMATTERS[format](tables) + format_warnings(self.warnings, format)

    def __str__(self) -> str:
        return "\n".join([self.format(), *self.notes])


def compare(*results: Results, metric: str | Sequence[str] | None = None, group: str | None = None) -> Comparison:
    """Compare methods' scores, with 95% intervals over videos and a paired test against the first method.

    Args:
        results: Files with the output of `evaluate --json`, whose stems name the methods; or a list of such files;
            or a mapping from method names to such files or to return values of `evaluate`.
        metric: The metrics to keep, in column order. By default, all.
        group: A tag, `clean` or `aligned`. Only that group's videos are averaged, resampled and tested.

    Returns:
        One table for each task and depth alignment, with the methods whose signatures are equal.

    Raises:
        BadInput: If a result cannot be read.
        BadSettings: If there is no result, a method name is missing or repeated, `metric` is unknown, or `group` is
            unknown or has no scored video.
        NotComparableError: If none of a method's tables has the same signature as another method's.
    """
    loaded_results = load_results(results)
    tables_by_method = {method: result.tables for method, result in loaded_results.items()}
    methods_by_table: dict[str, dict[str, MethodScores]] = defaultdict(dict)
    for method, method_tables in tables_by_method.items():
        for table_name, scores in method_tables.items():
            methods_by_table[table_name][method] = scores

    comparable_by_table = {}
    notes = []
    for table_name, methods in methods_by_table.items():
        comparable_methods, differences = _select_comparable_methods(methods)
        _logger.debug("Table %s: kept %s of %s", table_name, list(comparable_methods), list(methods))
        notes += [f"Not comparable in {table_name}: {difference}" for difference in differences]
        if comparable_methods:
            comparable_by_table[table_name] = comparable_methods
    _check_no_method_dropped(tables_by_method, methods_by_table, comparable_by_table, notes)
    if group is not None:
        group = str(group).lower().removeprefix("tag:")
        group_tables = _select_group(comparable_by_table, group)
        notes += [
            f"No video of {name} is in the group {group}." for name in comparable_by_table if name not in group_tables
        ]
        comparable_by_table = group_tables

    baseline_method = next(iter(tables_by_method))
    tables = {}
    for table_name, metrics in _select_metrics(comparable_by_table, metric).items():
        if metrics:
            tables[table_name] = build_compared_table(comparable_by_table[table_name], metrics, baseline_method, group)
    warnings = {method: result.warnings for method, result in loaded_results.items() if result.warnings}
    return Comparison(tables, notes, warnings, has_selected_metrics=bool(metric))


def _select_comparable_methods(methods: Mapping[str, MethodScores]) -> tuple[dict[str, MethodScores], list[str]]:
    """Return the largest group of methods with equal signatures, and a description of how each other group differs.

    The group is empty if there are several methods and no two signatures are equal.
    """
    groups = _group_by_signature(methods)
    common_signature = max(groups, key=lambda signature: len(groups[signature]))
    common_names = groups.pop(common_signature)
    differences = [
        _format_differences(signature, names, common_signature, common_names) for signature, names in groups.items()
    ]
    if differences and len(common_names) == 1:
        return {}, differences
    return {name: methods[name] for name in common_names}, differences


def _group_by_signature(methods: Mapping[str, MethodScores]) -> dict[Signature, list[str]]:
    groups = defaultdict(list)
    for name, scores in methods.items():
        groups[scores.signature].append(name)
    return groups


def _format_differences(
    signature: Signature, names: Sequence[str], common_signature: Signature, common_names: Sequence[str]
) -> str:
    clauses = [
        f"`{key}` is {value or 'absent'} for {format_list(names)}, "
        f"but {common_value or 'absent'} for {format_list(common_names)}"
        for key, value, common_value in signature.find_differences(common_signature)
    ]
    return f"the signatures differ. {'; '.join(clauses)}."


def _check_no_method_dropped(
    tables_by_method: Mapping[str, Mapping[str, MethodScores]],
    methods_by_table: Mapping[str, Mapping[str, MethodScores]],
    comparable_by_table: Mapping[str, Mapping[str, MethodScores]],
    notes: Sequence[str],
) -> None:
    """Raise NotComparableError if no two methods are comparable, or if a signature leaves one without any comparison.

    A method may be the only one with a task.
    """
    if len(tables_by_method) == 1:
        return
    compared_methods = {method for methods in comparable_by_table.values() if len(methods) > 1 for method in methods}
    dropped_methods = []
    for method, tables in tables_by_method.items():
        has_rejected_table = any(method not in comparable_by_table.get(name, ()) for name in tables)
        if not compared_methods or (has_rejected_table and method not in compared_methods):
            dropped_methods.append(method)
    if not dropped_methods:
        return

    lines = []
    paired_methods: set[str] = set()  # those that share a signature with another method
    for table_name, methods in methods_by_table.items():
        groups = _group_by_signature(methods).values()
        paired_methods.update(method for group in groups if len(group) > 1 for method in group)
        if len(groups) > 1 and paired_methods.intersection(dropped_methods, methods):
            group_list = ", ".join(f"[{', '.join(group)}]" for group in groups)
            lines.append(f"In {table_name}, methods are comparable only within each of these sets: {group_list}.")
    if unpaired_methods := [method for method in dropped_methods if method not in paired_methods]:
        lines.append(f"No table of {format_list(unpaired_methods)} can be compared with another method's.")
    lines += notes or [f"{method} has {format_list(tables)}." for method, tables in tables_by_method.items()]
    hint = "Score all methods on the same dataset, with the same options and release."
    held_out_values = {scores.signature.held_out for tables in tables_by_method.values() for scores in tables.values()}
    if len(held_out_values - {None}) > 1:
        hint = (
            "Methods that held out different frames cannot be compared, and scoring them again does not change that. "
            "Train them with the same held-out positions."
        )
    raise NotComparableError("\n  ".join(lines), hint)


def _select_group(
    methods_by_table: Mapping[str, Mapping[str, MethodScores]], group: str
) -> dict[str, dict[str, MethodScores]]:
    """Return the tables that have a video of `group`, with only those videos.

    Groups follow from the video names, so results that were saved without them need no other handling.
    """
    videos_by_table = {name: list_videos(methods) for name, methods in methods_by_table.items()}
    videos_by_group = defaultdict(set)
    for video in set().union(*videos_by_table.values()):
        for name in list_groups(parse_video_name(video).tags):
            videos_by_group[name].add(video)
    if group not in GROUPS:
        raise BadSettings(f"Unknown group {group!r}.", f"Choose from: {format_list(GROUPS)}.")
    if group not in videos_by_group:
        raise BadSettings(
            f"These results have no video of the group {group!r}.",
            f"Choose from: {format_list(sorted(videos_by_group))}.",
        )
    group_videos = videos_by_group[group]
    return {
        table_name: {method: scores.select_videos(group_videos) for method, scores in methods.items()}
        for table_name, methods in methods_by_table.items()
        if videos_by_table[table_name] & group_videos
    }


def _select_metrics(
    methods_by_table: Mapping[str, Mapping[str, MethodScores]], metric: str | Sequence[str] | None
) -> dict[str, list[str]]:
    """Return each table's columns: the requested metrics that it has, or all of its metrics."""
    metrics_by_table = {name: list_metrics(methods) for name, methods in methods_by_table.items()}
    requested_metrics = dict.fromkeys([metric] if isinstance(metric, str) else metric or [])
    if not requested_metrics:
        return metrics_by_table
    known_metrics = dict.fromkeys(name for metrics in metrics_by_table.values() for name in metrics)
    for name in requested_metrics:
        if name not in known_metrics:
            raise BadSettings(
                f"The compared videos have no metric {name!r}.", f"Choose from: {format_list(known_metrics, 50)}."
            )
    return {
        table_name: [name for name in requested_metrics if name in metrics]
        for table_name, metrics in metrics_by_table.items()
    }
