"""Formatting and parsing of counts, lists, tables and numeric text."""

import math
import os
import re
import shlex
import subprocess
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from pathlib import Path

from c3vd_build.errors import BadInput


def format_byte_size(count: float) -> str:
    for unit, factor in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6)):
        if count >= factor:
            return f"{count / factor:.1f} {unit}"
    return f"{count / 1e3:.1f} kB"


def format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def format_list(items: Iterable[object], max_items: int = 20) -> str:
    names = [str(item) for item in items]
    if len(names) <= max_items:
        return ", ".join(names)
    return f"{', '.join(names[:max_items])} and {len(names) - max_items:,} more"


def format_table(rows: Sequence[Sequence[str]], separator: str = "  ") -> list[str]:
    """Return one line for each row, with the first column aligned left and the others aligned right."""
    label_width, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    lines = []
    for label, *cells in rows:
        padded_cells = map(str.rjust, cells, widths, strict=True)
        lines.append(separator.join([label.ljust(label_width), *padded_cells]).rstrip())
    return lines


def format_ranges(numbers: Iterable[int]) -> str:
    """Format integers as ascending ranges, such as "3, 7-9"."""
    ranges: list[list[int]] = []
    for number in sorted(numbers):
        if ranges and number == ranges[-1][1] + 1:
            ranges[-1][1] = number
        else:
            ranges.append([number, number])
    return ", ".join(str(first) if first == last else f"{first}-{last}" for first, last in ranges)


def parse_ranges(text: str) -> list[int]:
    """Return the integers in the output of `format_ranges`."""
    return list(chain.from_iterable(_split_ranges(text)))


def count_range_members(text: str) -> int:
    """Return `len(parse_ranges(text))` without expanding the ranges. Raise ValueError unless they ascend."""
    count = previous_stop = 0
    for numbers in _split_ranges(text):
        if not previous_stop <= numbers.start < numbers.stop:
            raise ValueError(f"the range {numbers.start}-{numbers.stop - 1} is not in ascending order")
        count += len(numbers)
        previous_stop = numbers.stop
    return count


def _split_ranges(text: str) -> Iterator[range]:
    for range_text in text.split(", ") if text else ():
        first, _, last = range_text.partition("-")
        yield range(int(first), int(last or first) + 1)


def group_by_label(pairs: Iterable[tuple[str, str]]) -> dict[str, list[str]]:
    """Return the names for each label, from (name, label) pairs."""
    groups = defaultdict(list)
    for name, label in pairs:
        groups[label].append(name)
    return groups


def sanitize_text(message: str) -> str:
    """Replace unprintable characters, because file names from zips and servers may contain terminal escapes."""
    return "".join(character if character.isprintable() or character == "\n" else "?" for character in message)


def remove_regex(error: Exception) -> str:
    """Return the text of a msgspec error, without the regular expression that a string failed to match."""
    return re.sub(r"Expected `str` matching regex '.*'", "Invalid name, path or frame list", str(error))


def quote_path(path: Path) -> str:
    """Quote `path` for the platform's shell."""
    return subprocess.list2cmdline([path]) if os.name == "nt" else shlex.quote(str(path))


def split_nonblank_lines(data: bytes, location: str) -> list[tuple[int, str]]:
    """Return the one-based number and the stripped text of each nonblank line. `location` names the file in errors."""
    if b"\0" in data:
        raise BadInput(f"{location} is UTF-16 or binary, not plain text.", "Save it as UTF-8.")
    lines = (line.strip() for line in data.decode("utf-8-sig", "replace").splitlines())
    return [(line_number, line) for line_number, line in enumerate(lines, 1) if line.strip(",; \t")]


def parse_numbers(text: str, location: str, line_number: int, hint: str = "Restore the original file.") -> list[float]:
    """Parse finite, optionally quoted numbers that are separated by commas, semicolons or whitespace."""
    tokens = text.replace(",", " ").replace(";", " ").replace('"', " ").split()
    try:
        values = list(map(float, tokens))
        if math.isfinite(sum(values)):
            return values
    except ValueError:
        pass
    invalid_token = next(
        (token for token in tokens if not re.fullmatch(r"[-+]?\d*\.?\d+([eE][-+]?\d\d?)?", token)), text
    )
    raise BadInput(f"{location}, line {line_number}: {invalid_token[:40]!r} is not a finite number.", hint)
