"""Loading of the results that `evaluate` saved or returned."""

import json
import logging
import math
import os
from collections import Counter
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
from msgspec import Struct

from c3vd_build.comparison.statistics import (
    MethodScores,
)
from c3vd_build.errors import BadInput, BadSettings
from c3vd_build.evaluation.result import Result
from c3vd_build.evaluation.signature import Signature

_logger = logging.getLogger(__name__)

ResultPath = str | os.PathLike[str]
Results = ResultPath | Iterable[ResultPath] | Mapping[str, Result | ResultPath]

_HINT_PREFIX = "Hint: "  # marks the warnings among the `notes` of a result of release 0.3.0
_SAVE_HINT = "Save the output of `c3vd-build evaluate OUT PREDICTIONS --json`, with `>` and without `2>&1`."


# The parts of a saved result that a comparison reads. The field names are JSON keys.
class _SavedTable(Struct):
    videos: dict[str, dict[str, float | None]]


class _SavedSignatures(Struct):
    depth: dict[str, str] = {}
    pose: str | None = None
    surface: str | None = None
    image: str | None = None


class _SavedResult(Struct):
    signatures: _SavedSignatures
    depth: dict[str, _SavedTable] = {}
    pose: _SavedTable | None = None
    surface: _SavedTable | None = None
    image: _SavedTable | None = None
    notes: list[str] = []
    warnings: list[str] = []


class LoadedResult(NamedTuple):
    tables: dict[str, MethodScores]
    warnings: list[str]


def load_results(arguments: Iterable[Results]) -> dict[str, LoadedResult]:
    """Return the results by method name."""
    labeled_results: list[tuple[str | Path, Result | ResultPath]] = []  # a label is a method name or a file's path
    for argument in arguments:
        # A bare result is a mapping too, but it has a list of notes.
        if isinstance(argument, Mapping) and not isinstance(argument.get("notes"), list):
            labeled_results += [(str(name), result) for name, result in argument.items()]
            continue
        for path in [argument] if isinstance(argument, str | os.PathLike | Mapping) else argument:
            if not isinstance(path, str | os.PathLike):
                raise BadSettings(
                    "A result that is not a file needs a method name.",
                    'Pass a mapping, as in compare({"ours": result, "theirs": other}).',
                )
            labeled_results.append((Path(path), path))
    if not labeled_results:
        raise BadSettings("There is no result to compare.")

    paths = [label for label, _ in labeled_results if isinstance(label, Path)]
    names = [_derive_method_name(label, paths) if isinstance(label, Path) else label for label, _ in labeled_results]
    for name, count in Counter(names).items():
        if count > 1:
            raise BadSettings(f"{count} results have the name {name!r}.", "Pass each result once, with a unique name.")
    return {name: _load_result(result, name) for name, (_, result) in zip(names, labeled_results, strict=True)}


def _derive_method_name(path: Path, all_paths: Iterable[Path]) -> str:
    """Return the stem of `path`, preceded by as many parent directories as make it unique."""

    def split_path(path: Path) -> tuple[str, ...]:
        return (*Path(os.path.abspath(path.expanduser())).parent.parts, path.stem)

    parts = split_path(path)
    other_parts = set(map(split_path, all_paths)) - {parts}
    part_count = 1
    while any(other[-part_count:] == parts[-part_count:] for other in other_parts):
        part_count += 1
    return "/".join(parts[-part_count:])


def _load_result(source: Result | ResultPath, method: str) -> LoadedResult:
    location, content = f"The result {method!r}", source
    if isinstance(source, str | os.PathLike):
        location, content = str(source), _read_json(Path(source).expanduser())
    if isinstance(content, dict) and "signature" in content and "signatures" not in content:
        raise BadInput(
            f"{location} is from an older c3vd-build release, which wrote no per-table `signatures`.", "Score it again."
        )
    try:
        result = msgspec.convert(content, _SavedResult)
    except msgspec.ValidationError as error:
        raise BadInput(f"{location} is not a result of `evaluate` ({error}).", _SAVE_HINT) from error

    signatures = result.signatures
    saved_tables = [
        *((f"depth.{alignment}", table, signatures.depth.get(alignment)) for alignment, table in result.depth.items()),
        ("pose", result.pose, signatures.pose),
        ("surface", result.surface, signatures.surface),
        ("image", result.image, signatures.image),
    ]
    tables = {}
    for table_name, table, signature_text in saved_tables:
        if table and table.videos:
            if signature_text is None:
                raise BadInput(f"{location} has no signature for its table {table_name}.", _SAVE_HINT)
            tables[table_name] = MethodScores(Signature.from_text(signature_text), _group_by_metric(table))
    if not tables:
        raise BadInput(f"{location} contains no scores.", _SAVE_HINT)
    hints = [note.removeprefix(_HINT_PREFIX) for note in result.notes if note.startswith(_HINT_PREFIX)]
    return LoadedResult(tables, [*result.warnings, *hints])


def _read_json(path: Path) -> Any:
    _logger.debug("Reading the result %s", path)
    try:
        return json.loads(path.read_bytes())  # given bytes, json also detects PowerShell's UTF-16
    except OSError as error:
        raise BadInput(f"Cannot read {path}: {error.strerror}.", _SAVE_HINT) from error
    except (ValueError, RecursionError) as error:
        raise BadInput(
            f"{path} is not valid JSON: it is empty, is truncated or contains other text.", _SAVE_HINT
        ) from error


def _group_by_metric(table: _SavedTable) -> dict[str, dict[str, float]]:
    by_metric: dict[str, dict[str, float]] = {}
    for video, scores in sorted(table.videos.items()):
        for metric, value in scores.items():
            values = by_metric.setdefault(metric, {})
            if value is not None and math.isfinite(value):
                values[video] = value
    return by_metric
