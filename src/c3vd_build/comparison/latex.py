"""Formatting of comparison tables as LaTeX that needs no package."""

import re
from collections.abc import Iterator
from dataclasses import replace

from c3vd_build.comparison.cells import (
    BOLD_LEGEND,
    format_detail_rows,
    format_mean,
    list_notes,
    mark_printed_ties,
    sanitize_line,
    split_columns,
)
from c3vd_build.comparison.columns import COLUMNS, DEFAULT_DECIMAL_COUNT, TABLE_TITLES
from c3vd_build.comparison.statistics import HIGHER_IS_BETTER, ComparedTable

_LATEX_WIDTH = 92  # digits in \footnotesize across the text width of the article class
_LATEX_ESCAPES = {character: f"\\{character}" for character in "#$%&_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    '"': r'\texttt{"}',
}
_LATEX_UNSUPPORTED_PATTERN = r"[^ -~À-ÏÑ-ÖØ-Ýß-ïñ-öø-ýÿ]"  # pdflatex fails on these unless a package is loaded
_LATEX_LIGATURE_PATTERN = r"(?<=-)(?=-)|(?<=[!?`'])(?=[`'])"


def format_latex(name: str, table: ComparedTable) -> Iterator[str]:
    """Yield as many `table` floats as the page width requires. They need no package."""
    decimal_counts = {metric: column.decimal_count for metric, column in COLUMNS.items()}
    table = mark_printed_ties(table, decimal_counts)
    caption = _escape_latex(" ".join([f"{TABLE_TITLES.get(name, name)}.", *list_notes(table, BOLD_LEGEND)]))
    for metric, column in sorted(COLUMNS.items(), reverse=True):  # `abs_rel_far` before its prefix `abs_rel`
        if "_" in metric:  # other names, such as `tracked`, are also words of the notes
            caption = caption.replace(f" {_escape_latex(metric)}", f" {column.latex_header}")
    label = "tab:c3vd-" + re.sub(r"[^a-z0-9]+", "-", f"{name}-{table.group}" if table.group else name)
    blocks = split_columns(table, _LATEX_WIDTH, decimal_counts, _measure_latex_header)
    for block_index, metrics in enumerate(blocks):
        label_suffix = f"-{block_index + 1}" if block_index else ""
        yield r"\begin{table}"
        yield r"\centering\footnotesize\setlength{\tabcolsep}{4pt}"
        yield rf"\caption{{{caption}}}\label{{{label}{label_suffix}}}\smallskip"
        yield rf"\begin{{tabular}}{{l{'c' * len(metrics)}}}\hline"
        headers = [
            (COLUMNS[metric].latex_header if metric in COLUMNS else _escape_latex(metric))
            + (r"~$\uparrow$" if metric in HIGHER_IS_BETTER else r"~$\downarrow$")
            for metric in metrics
        ]
        yield " & ".join(["Method", *headers]) + r" \\ \hline"
        for method, row in table.rows.items():
            means = [
                format_mean(
                    row.get(metric), decimal_counts.get(metric, DEFAULT_DECIMAL_COUNT), best_template=r"\textbf{{{}}}"
                )
                for metric in metrics
            ]
            # Without the braces, the preceding \\ would parse a leading [ or * as its argument.
            yield " & ".join([f"{{{_escape_latex(method)}}}", *means]) + r" \\"
            for cells in format_detail_rows(row, metrics, decimal_counts):
                small_cells = [rf"{{\scriptsize {_escape_latex(cell)}}}" for cell in cells]
                yield " & ".join(["", *small_cells]) + r" \\"
        yield r"\hline\end{tabular}\par\smallskip"
        yield rf"{{\scriptsize {_escape_latex(table.signature)}\par}}"
        yield r"\end{table}"


def select_default_columns(table: ComparedTable) -> ComparedTable:
    """Return `table` with only the metrics that papers usually report, or unchanged if it has none of them."""
    metrics = [metric for metric in table.metrics if metric in COLUMNS and COLUMNS[metric].is_default]
    return replace(table, metrics=metrics or table.metrics)


def _measure_latex_header(metric: str) -> int:
    """Return the approximate width of a typeset header and its arrow, in digits."""
    header = COLUMNS[metric].latex_header if metric in COLUMNS else metric
    glyphs = re.sub(r"\\[a-z]+", "x", header).replace("$", "")
    return len(glyphs) + sum(map(str.isupper, glyphs)) // 3


def _escape_latex(text: str) -> str:
    text = re.sub(_LATEX_UNSUPPORTED_PATTERN, lambda match: f"[U+{ord(match[0]):04X}]", sanitize_line(text))
    # An empty group prevents a ligature. NUL is its placeholder, so that its braces are not escaped.
    text = re.sub(_LATEX_LIGATURE_PATTERN, "\0", text)
    return text.translate(str.maketrans(_LATEX_ESCAPES | {"\0": "{}"}))
