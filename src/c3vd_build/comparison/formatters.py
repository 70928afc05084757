"""Formatting of comparison tables as text, Markdown and CSV, and the registry of formats. Method names are escaped."""

import csv
import io
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial

from c3vd_build.comparison.cells import (
    BOLD_LEGEND,
    format_detail_rows,
    format_mean,
    list_notes,
    mark_printed_ties,
    sanitize_line,
    split_columns,
)
from c3vd_build.comparison.latex import format_latex
from c3vd_build.comparison.statistics import HIGHER_IS_BETTER, ComparedTable
from c3vd_build.utils.text import format_table

_TEXT_WIDTH = 120
# An underscore inside a word, and an ampersand that starts no entity, need no escape.
_MARKDOWN_SPECIAL_PATTERN = r"[\\`*\[\]<>|~$]|&(?=#?\w+;)|(?<![^\W_])_|_(?![^\W_])"


def _format_text(name: str, table: ComparedTable) -> Iterator[str]:
    table = mark_printed_ties(table)
    for metrics in split_columns(table, _TEXT_WIDTH):
        rows = [[sanitize_line(name), *(f"{sanitize_line(metric)} " for metric in metrics)]]
        for method, row in table.rows.items():
            means = [format_mean(row.get(metric), best_template="{}*", template="{} ") for metric in metrics]
            rows.append([f"  {sanitize_line(method)}", *means])
            rows += [["", *cells] for cells in format_detail_rows(row, metrics)]
        yield from format_table(rows)
    yield from map(sanitize_line, list_notes(table, legend="* marks the best."))
    yield sanitize_line(f"Signature: {table.signature}")


def _format_markdown(name: str, table: ComparedTable) -> Iterator[str]:
    table = mark_printed_ties(table)
    headers = [f"{_escape_markdown(metric)} {'↑' if metric in HIGHER_IS_BETTER else '↓'}" for metric in table.metrics]
    yield f"| {' | '.join([_escape_markdown(name), *headers])} |"
    yield "|---|" + "---:|" * len(headers)
    for method, row in table.rows.items():
        means = [format_mean(row.get(metric), best_template="**{}**") for metric in table.metrics]
        detail_rows = format_detail_rows(row, table.metrics)
        cells = [" ".join(filter(None, parts)) for parts in zip(means, *detail_rows, strict=True)]
        yield f"| {' | '.join([_escape_markdown(method), *cells])} |"
    yield ""
    yield _escape_markdown(" ".join(list_notes(table, BOLD_LEGEND)))
    yield ""
    yield f"    {sanitize_line(table.signature)}"


def _format_csv(tables: Mapping[str, ComparedTable]) -> str:
    stream = io.StringIO()
    writer = csv.writer(stream, lineterminator="\n")
    writer.writerow(["method", "table", "metric", "mean", "low", "high", "p"])
    for name, table in tables.items():
        for method, row in table.rows.items():
            for metric, estimate in row.items():
                labels = map(_escape_csv_formula, (method, name, metric))
                writer.writerow([*labels, estimate.mean, estimate.low, estimate.high, estimate.p])
    return stream.getvalue()


def _join_tables(
    format_lines: Callable[[str, ComparedTable], Iterator[str]], tables: Mapping[str, ComparedTable]
) -> str:
    """Format each table with `format_lines`, and separate the tables with blank lines."""
    texts = ["\n".join(format_lines(name, table)) + "\n" for name, table in tables.items()]
    return "\n".join(texts)


FORMATTERS: dict[str, Callable[[Mapping[str, ComparedTable]], str]] = {
    "text": partial(_join_tables, _format_text),
    "markdown": partial(_join_tables, _format_markdown),
    "csv": _format_csv,
    "latex": partial(_join_tables, format_latex),
}


def format_warning_lines(warnings_by_method: Mapping[str, Sequence[str]]) -> list[str]:
    """Return one line of plain text for each warning of each method."""
    return [
        sanitize_line(f"Warning for {method}: {message}")
        for method, messages in warnings_by_method.items()
        for message in messages
    ]


def format_warnings(warnings_by_method: Mapping[str, Sequence[str]], format_name: str) -> str:
    """Return the warnings as a block that follows the tables. It is empty for CSV, which cannot hold them."""
    lines = format_warning_lines(warnings_by_method)
    if not lines or format_name == "csv":
        return ""
    if format_name == "markdown":
        lines = [f"- {_escape_markdown(line)}" for line in lines]
    elif format_name == "latex":
        lines = [f"% {line}" for line in lines]
    return "\n".join(["", *lines, ""])


def _escape_markdown(text: str) -> str:
    return re.sub(_MARKDOWN_SPECIAL_PATTERN, r"\\\g<0>", sanitize_line(text))


def _escape_csv_formula(cell: str) -> str:
    """Prefix an apostrophe to a cell that a spreadsheet would evaluate as a formula."""
    return re.sub(r"^(?=\s*[-+=@])", "'", sanitize_line(cell))
