"""Sets of per-frame files: their selection by a glob, and the assignment of their files to frames."""

import glob
import math
import os
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePath

from c3vd_build.errors import BadInput, format_option
from c3vd_build.evaluation.ground_truth import GroundTruthVideo
from c3vd_build.evaluation.predictions.array_io import SavedArray, get_source_path
from c3vd_build.evaluation.predictions.depth_io import DepthLocation
from c3vd_build.evaluation.predictions.layouts import Layout, match_file_names
from c3vd_build.evaluation.predictions.numbering import (
    LAST_NUMBER_PATTERN,
    format_expected_counts,
    map_counts_to_frames,
    map_numbers_to_frames,
    parse_frame_index,
    suggest_held_out_for_count,
    suggest_held_out_for_numbers,
)
from c3vd_build.utils.text import format_list, format_ranges

_MAX_PLAUSIBLE_SET_COUNT = 6  # more single-file sets than this indicate misnumbered files


@dataclass(frozen=True)
class FileSet:
    """Files whose names differ only in their number, or the single file of a depth stack."""

    files: dict[str, Path]  # by POSIX path relative to <sequence>/
    stack: SavedArray | None = None

    @property
    def first_name(self) -> str:
        return next(iter(self.files))

    @property
    def first_path(self) -> Path:
        return self.files[self.first_name]

    @property
    def label(self) -> str:
        """A file's directory and name, which say what it shows. The directories above may only name a run."""
        return "/".join(self.first_name.split("/")[-2:])

    @property
    def numbers(self) -> list[int]:
        return [parse_frame_index(path) or 0 for path in self.files.values()]


def filter_file_sets(file_sets: Sequence[FileSet], pattern: str | None) -> list[FileSet]:
    """Reduce each set to the files that match `pattern`, and drop the empty sets."""
    if not pattern:
        return list(file_sets)
    matching_names = match_file_names(pattern, _list_names(file_sets))
    filtered_sets = []
    for file_set in file_sets:
        if files := {name: path for name, path in file_set.files.items() if name in matching_names}:
            filtered_sets.append(FileSet(files, file_set.stack))
    return filtered_sets


def locate_depth_frames(
    depth_sets: Sequence[FileSet], video: GroundTruthVideo, layout: Layout | None
) -> dict[int, DepthLocation]:
    """Map frame indices to locations. Every scored frame must have exactly one, and other frames may have one."""
    locations = _index_locations(depth_sets, video)
    directory = _get_directory(depth_sets)
    if video.held_out and not any(depth_set.stack for depth_set in depth_sets):
        frames = map_numbers_to_frames(directory, locations, video, layout)
        locations = {frame: locations[number] for number, frame in frames.items()}
    if missing_frames := [frame for frame in video.depth_frames if frame not in locations]:
        ranges = format_list(format_ranges(missing_frames).split(", "), 8)
        hint = _format_missing_frame_hint(locations, video.depth_frames)
        raise BadInput(
            f"{directory} has no prediction for frame {ranges}.",
            f"{suggest_held_out_for_numbers(locations, video)} {hint}".lstrip(),
        )
    return locations


def locate_renders(color_sets: Sequence[FileSet], video: GroundTruthVideo, layout: Layout | None) -> dict[int, Path]:
    """Map each held-out frame to its color file. Other frames may have one too."""
    locations = _index_locations(color_sets, video)
    frames = map_numbers_to_frames(_get_directory(color_sets), locations, video, layout)
    return {frame: get_source_path(locations[number].source) for number, frame in frames.items()}


def _list_names(file_sets: Sequence[FileSet]) -> list[str]:
    return [name for file_set in file_sets for name in file_set.files]


def _get_directory(file_sets: Sequence[FileSet]) -> Path:
    return file_sets[0].first_path.parent


def _index_locations(file_sets: Sequence[FileSet], video: GroundTruthVideo) -> dict[int, DepthLocation]:
    """Index files by their numbers, and the layers of a stack by their frames. Raise BadInput for a duplicate."""
    locations: dict[int, DepthLocation] = {}
    for file_set in file_sets:
        for number, location in _number_locations(file_set, video):
            if number in locations:
                raise BadInput(
                    f"{locations[number].source} and {location.source} are both predictions for frame {number}.",
                    _format_duplicate_frame_hint(file_sets),
                )
            locations[number] = location
    return locations


def _number_locations(file_set: FileSet, video: GroundTruthVideo) -> Iterator[tuple[int, DepthLocation]]:
    stack = file_set.stack
    if stack is None:
        return zip(file_set.numbers, map(DepthLocation, file_set.files.values()), strict=True)
    layer_count = stack.squeezed_shape[0]
    frames = map_counts_to_frames(video, video.depth_frames).get(layer_count)
    if frames is None:
        held_out_hint = suggest_held_out_for_count(layer_count, video, is_held_out=True)
        raise BadInput(
            f"{stack} has {layer_count:,} layers, expected {format_expected_counts(video, video.depth_frames)}.",
            f"If it contains every Nth frame, pass N as {format_option('step')}. {held_out_hint}".rstrip(),
        )
    return ((frame, DepthLocation(stack, layer)) for layer, frame in enumerate(frames))


def _format_missing_frame_hint(predicted_frames: Collection[int], scored_frames: Sequence[int]) -> str:
    for file_base, frame_base in ((1, 0), (0, 1)):
        if all(frame + file_base - frame_base in predicted_frames for frame in scored_frames):
            return (
                f"The files appear to be numbered from {file_base}, but the frames are numbered from {frame_base}. "
                "Name each file by its frame index."
            )
    step = math.gcd(*predicted_frames)
    is_strided = step > 1 and len(predicted_frames) > 1
    if is_strided and all(frame in predicted_frames for frame in scored_frames if frame % step == 0):
        return f"To score only the multiples of {step}, pass {format_option('step', step)}."
    return (
        "Every stored frame with depth is scored, including the first and the last. "
        "The last number in a file name is the frame index."
    )


def _format_duplicate_frame_hint(file_sets: Sequence[FileSet]) -> str:
    if len(file_sets) == 1:
        return "Remove one."
    has_only_single_files = all(len(file_set.files) == 1 and not file_set.stack for file_set in file_sets)
    if has_only_single_files and len(file_sets) > _MAX_PLAUSIBLE_SET_COUNT:
        return "The last number in a file name is the frame index, so rename the files to end in it."
    patterns = (f'"{_suggest_pattern(file_set, file_sets)}"' for file_set in file_sets)
    return f"Choose one set with {format_option('pattern')}: {format_list(patterns, _MAX_PLAUSIBLE_SET_COUNT)}."


def _suggest_pattern(file_set: FileSet, all_sets: Sequence[FileSet]) -> str:
    """Return the simplest glob that matches only `file_set`, and that also applies to other videos."""
    name, path = next(iter(file_set.files.items()))
    subdirectory, file_name = os.path.split(glob.escape(name))
    stem, suffix = os.path.splitext(file_name)
    video_directory = path.parents[len(PurePath(name).parents) - 1]
    stem = stem.replace(video_directory.name, "*")
    wildcards = ("*", "*[0-9]", "[0-9]*", "[0-9]*[0-9]")
    stems = [stem] if file_set.stack else [LAST_NUMBER_PATTERN.sub(wildcard, stem) for wildcard in wildcards]
    patterns = [PurePath(subdirectory, stem + suffix).as_posix() for stem in stems]
    for pattern in patterns:
        if match_file_names(pattern, _list_names(all_sets)) == file_set.files.keys():
            return pattern
    return patterns[0]
