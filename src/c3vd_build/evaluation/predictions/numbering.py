"""Assignment of frame indices to prediction files, lines and stack layers."""

import re
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import PurePath

from c3vd_build.errors import BadInput, format_option
from c3vd_build.evaluation.ground_truth import GroundTruthVideo
from c3vd_build.evaluation.held_out import HeldOut
from c3vd_build.evaluation.predictions.layouts import Layout, Numbering
from c3vd_build.utils.text import format_count, format_list

LAST_NUMBER_PATTERN = re.compile(r"[0-9]+(?=[^0-9]*$)")

_USUAL_HELD_OUT = (HeldOut(7, 8), HeldOut(0, 8))
_MAX_LISTED_NUMBER_COUNT = 4


def parse_frame_index(path: PurePath) -> int | None:
    """Return the last number in the stem of `path`, or None if it has none."""
    match = LAST_NUMBER_PATTERN.search(path.stem)
    return int(match[0]) if match else None


def map_counts_to_frames(video: GroundTruthVideo, scored_frames: Sequence[int]) -> dict[int, Sequence[int]]:
    """Map each valid length of an unnumbered sequence of predictions to the frames that it represents."""
    # Among candidates of equal length, the last one takes precedence.
    candidates = [video.all_frames, video.stored.frames, video.subset.frames, video.frames]
    if video.held_out:
        candidates.append(video.scene_frames)
    candidates.append(scored_frames)
    return {len(frames): frames for frames in candidates if frames}


def format_expected_counts(video: GroundTruthVideo, scored_frames: Sequence[int]) -> str:
    text = f"one for each of the {len(scored_frames):,} scored frames"
    max_count = max(map_counts_to_frames(video, scored_frames))
    if max_count > len(scored_frames):
        text += f" or each of the video's {max_count:,}"
    return text


def map_numbers_to_frames(
    directory: PurePath, numbers: Collection[int], video: GroundTruthVideo, layout: Layout | None
) -> dict[int, int]:
    """Map each of the file `numbers` to its frame. Raise BadInput unless they determine each held-out frame's file."""
    numberings = layout.numberings if layout else tuple(Numbering)
    mappings = _list_complete_mappings(set(numbers), video, numberings)
    option = format_option("held_out", str(video.held_out))
    found = f"{directory} has {format_count(len(numbers), 'file')} numbered {_format_numbers(numbers)}"
    if not mappings:
        expected = [
            f"{numbering.value} ({_format_numbers(_list_held_out_numbers(video, numbering))})"
            for numbering in numberings
        ]
        if layout:
            hint = "" if layout.held_out == video.held_out else layout.format_held_out_hint()
        else:
            hint = suggest_held_out_for_numbers(numbers, video)
        hint = hint or (
            f"Each held-out frame needs a file. Positions count the frames that {format_option('split')} and "
            f"{format_option('step')} select, as in a scene that `export` writes."
        )
        if len(video.scenes) > 1:
            scene_names = format_list(video.split_into_scenes())
            hint += f" They restart at each pose discontinuity, so each scene may have a directory: {scene_names}."
        count = format_count(len(video.held_out_frames), "frame")
        raise BadInput(f"{found}, but {option} selects {count}, numbered {' or '.join(expected)}.", hint)

    (numbering, mapping), *alternatives = mappings.items()
    for other_numbering, other_mapping in alternatives:
        if mapping != other_mapping:
            frame = video.held_out_frames[-1]
            number, other_number = (_list_held_out_numbers(video, key)[-1] for key in (numbering, other_numbering))
            raise BadInput(
                f"{found}, which is ambiguous under {option}: frame {frame} is file {number} {numbering.value}, "
                f"but file {other_number} {other_numbering.value}.",
                "Keep only the files of the held-out frames.",
            )
    return mapping


def suggest_held_out_for_numbers(numbers: Collection[int], video: GroundTruthVideo) -> str:
    """Return a hint with the values of `held_out` that select exactly the files `numbers`, or an empty string."""
    numbers = sorted(numbers)
    scene = video.scenes[0] if video.scenes else []
    candidates = list(_USUAL_HELD_OUT)
    for positions in (numbers, [position for position, frame in enumerate(scene) if frame in numbers]):
        if len(positions) > 1 and positions[1] - positions[0] > 1:
            candidates.append(HeldOut(positions[0], positions[1] - positions[0]))
    matches = [
        held_out
        for held_out in candidates
        for variant in _list_variants(video, held_out)
        if any(_list_held_out_numbers(variant, numbering) == numbers for numbering in Numbering)
    ]
    return _format_suggestion("If the files are for held-out frames", matches, video)


def suggest_held_out_for_count(count: int, video: GroundTruthVideo, *, is_held_out: bool) -> str:
    """Return a hint with the usual values of `held_out` under which `count` frames are held out, or else remain."""
    matches = [
        held_out
        for held_out in _USUAL_HELD_OUT
        for variant in _list_variants(video, held_out)
        if count == len(variant.depth_frames if is_held_out else variant.posed_frames)
    ]
    condition = "If it contains only the held-out frames" if is_held_out else "If they omit the held-out frames"
    return _format_suggestion(condition, matches, video)


def _list_variants(video: GroundTruthVideo, held_out: HeldOut) -> list[GroundTruthVideo]:
    """Return `video` under another `held_out`, and its first scene, whose directory has the same name."""
    variant = replace(video, held_out=held_out)
    return [variant, variant.split_into_scenes()[video.name]]


def _format_suggestion(condition: str, matches: Sequence[HeldOut], video: GroundTruthVideo) -> str:
    options = [format_option("held_out", str(match)) for match in dict.fromkeys(matches) if match != video.held_out]
    return f"{condition}, pass {' or '.join(options)}." if options else ""


def _list_complete_mappings(
    numbers: set[int], video: GroundTruthVideo, numberings: Collection[Numbering]
) -> dict[Numbering, dict[int, int]]:
    """Return the frame of each number, under each numbering that gives every held-out frame a file.

    A numbering under which the files are for exactly the held-out frames, or for all frames, excludes the others.
    """
    exact_mappings, partial_mappings = {}, {}
    complete_frame_sets = [set(frames) for frames in map_counts_to_frames(video, video.held_out_frames).values()]
    complete_frame_sets += [set(video.scene_frames), set(video.frames)]
    # These may be the renders of the training frames, in order, and would contain any held-out numbers by chance.
    is_counted_from_zero = numbers == set(range(len(numbers)))
    for numbering in numberings:
        frames_by_number = _index_frames(video, numbering)
        if not numbers <= frames_by_number.keys():
            continue
        mapping = {number: frames_by_number[number] for number in numbers}
        frames = set(mapping.values())
        if frames.issuperset(video.held_out_frames):
            if frames in complete_frame_sets:
                exact_mappings[numbering] = mapping
            elif not is_counted_from_zero:
                partial_mappings[numbering] = mapping
    return exact_mappings or partial_mappings


def _index_frames(video: GroundTruthVideo, numbering: Numbering) -> dict[int, int]:
    """Map each valid file number to its frame."""
    if numbering is Numbering.FRAME:
        return {frame: frame for frame in (*video.all_frames, *video.stored.frames)}
    return dict(enumerate(video.scene_frames if numbering is Numbering.POSITION else video.held_out_frames))


def _list_held_out_numbers(video: GroundTruthVideo, numbering: Numbering) -> list[int]:
    held_out_frames = set(video.held_out_frames)
    return sorted(number for number, frame in _index_frames(video, numbering).items() if frame in held_out_frames)


def _format_numbers(numbers: Collection[int]) -> str:
    texts = list(map(str, sorted(numbers)))
    if len(texts) > _MAX_LISTED_NUMBER_COUNT:
        texts[_MAX_LISTED_NUMBER_COUNT - 1 : -1] = ["..."]
    return ", ".join(texts)
