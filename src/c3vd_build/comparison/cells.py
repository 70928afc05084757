"""The cells, column blocks and notes that the text, Markdown and LaTeX tables share."""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace

from c3vd_build.comparison.columns import DEFAULT_DECIMAL_COUNT
from c3vd_build.comparison.statistics import ComparedTable, Estimate
from c3vd_build.utils.text import sanitize_text

_UNIFORM_DECIMALS: Mapping[str, int] = {}  # every metric has DEFAULT_DECIMAL_COUNT
BOLD_LEGEND = "The best is in bold."


def mark_printed_ties(table: ComparedTable, decimal_counts: Mapping[str, int] = _UNIFORM_DECIMALS) -> ComparedTable:
    """Return `table` with each estimate marked as the best whose mean prints like the best one."""
    rows = {method: dict(row) for method, row in table.rows.items()}
    for metric in table.metrics:
        decimal_count = decimal_counts.get(metric, DEFAULT_DECIMAL_COUNT)
        column = [row for row in rows.values() if metric in row]
        best_means = {round(row[metric].mean, decimal_count) for row in column if row[metric].is_best}
        for row in column:
            row[metric] = replace(row[metric], is_best=round(row[metric].mean, decimal_count) in best_means)
    return replace(table, rows=rows)


def split_columns(
    table: ComparedTable,
    max_width: int,
    decimal_counts: Mapping[str, int] = _UNIFORM_DECIMALS,
    measure_header: Callable[[str], int] = len,
) -> list[list[str]]:
    """Split the metrics into the fewest similarly sized blocks that each fit `max_width` beside the method names."""

    def measure_column(metric: str) -> int:
        decimal_count = decimal_counts.get(metric, DEFAULT_DECIMAL_COUNT)
        means = [format_mean(row.get(metric), decimal_count) for row in table.rows.values()]
        details = [cell for row in table.rows.values() for (cell,) in format_detail_rows(row, [metric], decimal_counts)]
        return max(measure_header(metric), *map(len, [*means, *details])) + 3

    metrics = table.metrics
    available_width = max_width - max(map(len, table.rows)) - 2
    for block_count in range(1, len(metrics) + 1):
        block_size = math.ceil(len(metrics) / block_count)
        blocks = [metrics[start : start + block_size] for start in range(0, len(metrics), block_size)]
        if all(sum(map(measure_column, block)) <= available_width for block in blocks):
            break
    return blocks


def format_mean(
    estimate: Estimate | None,
    decimal_count: int = DEFAULT_DECIMAL_COUNT,
    *,
    best_template: str = "{}",
    template: str = "{}",
) -> str:
    if estimate is None:
        return template.format("-")
    return (best_template if estimate.is_best else template).format(f"{estimate.mean:.{decimal_count}f}")


def format_detail_rows(
    row: Mapping[str, Estimate], metrics: list[str], decimal_counts: Mapping[str, int] = _UNIFORM_DECIMALS
) -> list[list[str]]:
    """Return a row of confidence intervals and a row of p-values, each only if the method has any."""
    intervals, p_values = {}, {}
    for metric, estimate in row.items():
        if estimate.low is not None and estimate.high is not None:
            decimal_count = decimal_counts.get(metric, DEFAULT_DECIMAL_COUNT)
            intervals[metric] = f"[{estimate.low:.{decimal_count}f}, {estimate.high:.{decimal_count}f}]"
        if estimate.p is not None:
            p_values[metric] = "p<0.001" if estimate.p < 0.001 else f"p={estimate.p:.3f}"
    return [[cells.get(metric, "") for metric in metrics] for cells in (intervals, p_values) if cells]


def list_notes(table: ComparedTable, legend: str) -> list[str]:
    """Return the table's notes, followed by `legend` if any estimate is marked as the best."""
    has_best = any(estimate.is_best for row in table.rows.values() for estimate in row.values())
    return [*table.notes, legend] if has_best else table.notes


def sanitize_line(text: str) -> str:
    return sanitize_text(text).replace("\n", " ")
