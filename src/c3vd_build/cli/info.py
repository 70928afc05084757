"""The `info` command, and the text form of a dataset's summary."""

import os
import string
import textwrap
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping
from itertools import batched
from typing import TYPE_CHECKING, NamedTuple

import click
import msgspec

from c3vd_build.cli.common import json_option, print_lines
from c3vd_build.utils.text import format_byte_size, format_count, format_list, format_table, group_by_label

if TYPE_CHECKING:
    from c3vd_build.loaders.summary import DatasetInfo, VideoInfo

_LINE_WIDTH = 100
_MAX_TABLE_ROWS = 24  # more videos are printed as a grid
_MAX_LIST_ITEMS = 4
_MATRIX_COLUMN_COUNT = 12  # four textures with three registered videos each
_NO_BREAK_SPACE = "\N{NO-BREAK SPACE}"


class _Cell(NamedTuple):
    frame_count: str
    mark_letters: str


@click.command("info", short_help="Show a dataset's settings, splits and videos.")
@click.argument("dataset")
@json_option
def run_info(dataset: str, as_json: bool) -> None:
    """Show a dataset's settings, license, splits and videos, and which videos it lacks.

    DATASET is a directory, USER/NAME or hf://datasets/USER/NAME[@REVISION]. Only its manifest is read; `verify` checks
    the files. --json shortens no list.
    """
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    from c3vd_build.loaders.summary import read_dataset_info

    info = read_dataset_info(dataset)
    if as_json:
        print_lines([msgspec.json.format(msgspec.json.encode(info)).decode()])
        return
    print_lines(_wrap_lines(_format_overview(dataset, info)))
    print_lines(_format_splits(info))
    print_lines(_wrap_lines(_format_omissions(info)))
    if info.videos:
        format_videos = _format_video_table if len(info.videos) <= _MAX_TABLE_ROWS else _format_video_grid
        print_lines(["", *format_videos(info.videos)])


def _format_overview(dataset: str, info: DatasetInfo) -> Iterator[str]:
    location = f"{dataset} at commit {info.commit[:8]}" if info.commit else dataset
    video_count = format_count(len(info.videos), "video")
    frame_count = format_count(sum(video.frame_count for video in info.videos.values()), "frame")
    yield f"{location}: {video_count}, {frame_count}, {format_byte_size(info.byte_count)}, license {info.license}"
    yield f"Settings: {_format_options(info.settings.to_options())}"
    if info.evaluate != type(info.evaluate)():
        yield f"Evaluation protocol: {_format_options(msgspec.structs.asdict(info.evaluate))}"
    if any(video.has_estimated_counts for video in info.videos.values()):
        yield "Format 1 lists no frames, so its frame and label counts are estimated from the rows."


def _format_options(options: Mapping[str, object]) -> str:
    return " ".join(f"{name}={value}".replace(" ", "") for name, value in options.items())


def _format_splits(info: DatasetInfo) -> Iterator[str]:
    rows = [["split", "videos", "frames", "rows", "size"]]
    patterns = ["patterns"]
    for name, split in info.splits.items():
        counts = [f"{count:,}" for count in (split.video_count, split.frame_count, split.row_count)]
        rows.append([name, *counts, format_byte_size(split.byte_count)])
        patterns.append(format_list(split.patterns, 2))
    for line, pattern_list in zip(format_table(rows), patterns, strict=True):
        yield f"  {line}  {pattern_list}".rstrip()


def _format_omissions(info: DatasetInfo) -> Iterator[str]:
    """Yield the videos, rows and frames that the dataset lacks."""
    groups = list(group_by_label(info.left_out.items()).items())
    for reason, names in groups[:_MAX_LIST_ITEMS]:
        yield f"Left out ({reason}), {_format_video_list(names)}"
    if other_names := [name for _, names in groups[_MAX_LIST_ITEMS:] for name in names]:
        yield f"Left out for other reasons (see --json), {_format_video_list(other_names)}"
    if row_count := sum(video.skipped_row_count for video in info.videos.values()):
        yield f"Left out (bad input): {format_count(row_count, 'row')}"
    if row_count := sum(video.low_motion_row_count for video in info.videos.values()):
        yield f"Left out (below --min-motion): {format_count(row_count, 'row')}"
    if info.missing:
        yield f"Missing from the release, {_format_video_list(info.missing)}"
    if info.shorter:
        yield f"Shorter than published, {_format_video_list(info.shorter)}"


def _format_video_list(names: Collection[str]) -> str:
    return f"{format_count(len(names), 'video')}: {format_list(names, _MAX_LIST_ITEMS)}"


def _format_video_table(videos: Mapping[str, VideoInfo]) -> Iterator[str]:
    """Yield one line for each video. A label that only some frames have is followed by their count."""
    rows = [["video", "split", "frames", "labels", "tags"]]
    for name, video in videos.items():
        labels = [
            label if count == video.frame_count else f"{label} ({count:,})"
            for label, count in _count_labeled_frames(video).items()
            if count
        ]
        splits = "+".join(video.frame_counts_by_split)
        rows.append([name, splits, f"{video.frame_count:6,}", ", ".join(labels) or "none", ", ".join(video.tags)])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        yield "  ".join(["", *map(str.ljust, row, widths, strict=True)]).rstrip()


def _format_video_grid(videos: Mapping[str, VideoInfo]) -> Iterator[str]:
    """Yield a legend, and then each video's frame count, with one letter for each tag or incomplete label."""
    from c3vd_build.catalog.videos import parse_video_name

    label_counts = {name: _count_labeled_frames(video) for name, video in videos.items()}
    labels = dict.fromkeys(label for counts in label_counts.values() for label, count in counts.items() if count)
    marks = {name: list(video.tags) for name, video in videos.items()}
    for name, counts in label_counts.items():
        incomplete_labels = [label for label in labels if counts[label] < videos[name].frame_count]
        marks[name] += [f"{'partial' if counts[label] else 'no'} {label}" for label in incomplete_labels]
    mark_counts = Counter(mark for video_marks in marks.values() for mark in video_marks)
    letters = _assign_letters(mark for mark, _ in mark_counts.most_common())
    legend = [f"Frames of each video. Labels, unless marked: {', '.join(labels) or 'none'}"]
    if letters:
        entries = (f"{letters[mark]}={mark} ({mark_counts[mark]})".replace(" ", _NO_BREAK_SPACE) for mark in letters)
        legend.append(f"Marks: {', '.join(entries)}")
    yield from (line.replace(_NO_BREAK_SPACE, " ") for line in _wrap_lines(legend))

    cells_by_shape: dict[str, dict[str, _Cell]] = {}
    other_cells = []
    for name, video in videos.items():
        parsed_name = parse_video_name(name)
        cell = _Cell(str(video.frame_count), "".join(letters[mark] for mark in marks[name]))
        if parsed_name.is_c3vd and parsed_name.shape:
            cells_by_shape.setdefault(parsed_name.shape, {})[name.removeprefix(f"{parsed_name.shape}_")] = cell
        else:
            other_cells.append(f"{name}:{cell.frame_count}{cell.mark_letters}")
    yield from _format_shape_matrix(cells_by_shape)
    cell_width = max(map(len, other_cells), default=0) + 2
    for row in batched(other_cells, max(1, _LINE_WIDTH // cell_width), strict=False):
        yield "".join(f"  {text}".ljust(cell_width) for text in row).rstrip()


def _format_shape_matrix(cells_by_shape: Mapping[str, Mapping[str, _Cell]]) -> Iterator[str]:
    """Yield a line of frame counts and a line of marks for each shape. Rare columns go into further matrices."""
    column_counts = Counter(column for cells in cells_by_shape.values() for column in cells)
    for columns in map(sorted, batched(dict(column_counts.most_common()), _MATRIX_COLUMN_COUNT, strict=False)):
        rows = [["", *columns]]
        for shape, cells in cells_by_shape.items():
            if cells.keys() & columns:
                frame_counts, mark_letters = zip(*(cells.get(column, ("-", "")) for column in columns), strict=True)
                rows += [[f"  {shape}", *frame_counts], ["", *mark_letters]]
        yield from filter(None, format_table(rows, separator=" "))


def _count_labeled_frames(video: VideoInfo) -> dict[str, int]:
    """Return the number of frames with each label. A mesh counts for every frame."""
    return video.labels | {"mesh": video.frame_count if video.has_mesh else 0}


def _assign_letters(marks: Iterable[str]) -> dict[str, str]:
    """Map each mark to a distinct letter: the first unused one of its last word, else of the alphabet."""
    letters: dict[str, str] = {}
    for mark in marks:
        candidates = filter(str.isalpha, mark.split()[-1] + string.ascii_letters)
        letters[mark] = next(letter for letter in candidates if letter not in letters.values())
    return letters


def _wrap_lines(lines: Iterable[str]) -> Iterator[str]:
    for line in lines:
        yield from textwrap.wrap(
            line, _LINE_WIDTH, subsequent_indent="    ", break_long_words=False, break_on_hyphens=False
        )
