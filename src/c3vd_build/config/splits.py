"""Assignment of frames to splits. A pattern is GLOB or tag:NAME, optionally followed by :FIRST-LAST."""

import re
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from typing import Self

from msgspec import Struct

from c3vd_build.catalog.tags import TAG_PREFIX, is_tag_pattern
from c3vd_build.catalog.videos import VideoName, has_wildcard, list_published_videos, parse_video_name
from c3vd_build.config.options import Name
from c3vd_build.errors import BadSettings

MAX_FRAME_INDEX = 999_999_999  # the largest frame number in a file name

SplitPatterns = Mapping[str, Sequence[str]]


class SplitRange(Struct, frozen=True, omit_defaults=True):
    """An inclusive range of a video's frames that belongs to a split."""

    split: Name
    first: int = 0
    last: int = MAX_FRAME_INDEX

    def __str__(self) -> str:
        return self.split if self.is_unbounded else f"{self.split} ({self.first}-{self.last})"

    @property
    def is_unbounded(self) -> bool:
        return (self.first, self.last) == (0, MAX_FRAME_INDEX)

    def select_frames(self, frames: Iterable[int]) -> list[int]:
        return sorted(frame for frame in frames if self.first <= frame <= self.last)

    def intersect(self, other: SplitRange) -> Self | None:
        first, last = max(self.first, other.first), min(self.last, other.last)
        return type(self)(self.split, first, last) if first <= last else None


def strip_frame_range(pattern: str) -> str:
    return _parse_pattern(pattern)[0]


def assign_splits(video: VideoName, splits: SplitPatterns, names_on_disk: Iterable[str] = ()) -> list[SplitRange]:
    """Return the video's ranges in frame order, merging overlapping ranges of the same split.

    Raise BadSettings if ranges of different splits overlap.
    """
    # A suffixed video that a pattern names in full does not also take the splits of its base name or its tags.
    globs = (strip_frame_range(pattern) for patterns in splits.values() for pattern in patterns)
    full_names = (glob for glob in globs if not has_wildcard(glob) and not is_tag_pattern(glob))
    is_named = video.has_suffix and video.matches_own_name(full_names, names_on_disk)
    matches = video.matches_own_name if is_named else video.matches
    matching_ranges = []
    for split, patterns in splits.items():
        for glob, first, last in map(_parse_pattern, patterns):
            if matches([glob], names_on_disk) and not (is_named and is_tag_pattern(glob)):
                matching_ranges.append(SplitRange(split, first, last))

    merged: list[SplitRange] = []
    for split_range in sorted(matching_ranges, key=lambda split_range: split_range.first):
        if not merged or split_range.first > merged[-1].last:
            merged.append(split_range)
        elif split_range.split == merged[-1].split:
            merged[-1] = SplitRange(split_range.split, merged[-1].first, max(merged[-1].last, split_range.last))
        else:
            raise BadSettings(
                f"{video.name} matches overlapping patterns of the splits {merged[-1]} and {split_range}.",
                "Change [splits] so that each frame belongs to at most one split.",
            )
    return merged


def remove_private_patterns(splits: SplitPatterns, stored: Mapping[str, Sequence[SplitRange]]) -> dict[str, list[str]]:
    """Return `splits` without the patterns that match neither a published video nor one of `stored`.

    A manifest is published, and such a pattern may name a private video. `stored` has the ranges by video name.
    """
    stored_videos = [parse_video_name(name) for name in stored]
    stored_splits = {split_range.split for ranges in stored.values() for split_range in ranges}

    def is_public(pattern: str) -> bool:
        glob = strip_frame_range(pattern)
        return _matches_published_video(glob) or any(video.matches([glob]) for video in stored_videos)

    public_splits = {}
    for split, patterns in splits.items():
        public_patterns = list(filter(is_public, patterns))
        if public_patterns or not patterns or split in stored_splits:
            public_splits[split] = public_patterns
    return public_splits


@lru_cache(maxsize=4096)
def _matches_published_video(glob: str) -> bool:
    return any(video.matches([glob]) for video in list_published_videos())


def _parse_pattern(pattern: str) -> tuple[str, int, int]:
    """Return the glob, the first frame and the last frame."""
    tag_prefix = TAG_PREFIX.match(pattern)
    colon_index = pattern.find(":", tag_prefix.end() if tag_prefix else 0)
    if colon_index < 0:
        return pattern, 0, MAX_FRAME_INDEX
    glob, frames = pattern[:colon_index], pattern[colon_index + 1 :]
    bounds = re.fullmatch(r"\s*([0-9]{1,9})\s*-\s*([0-9]{1,9})\s*", frames)
    if not bounds or int(bounds[1]) > int(bounds[2]):
        raise BadSettings(
            f"Split pattern {pattern!r} has an invalid frame range: expected integers with FIRST <= LAST.",
            f"Use NAME:FIRST-LAST, such as {glob}:0-99.",
        )
    return glob.strip(), int(bounds[1]), int(bounds[2])
