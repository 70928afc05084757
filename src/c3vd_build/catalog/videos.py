"""Parsing of video names, the table of published videos, and video selection by pattern.

The table's frame counts and old names are from the C3VDv2 project page, and its alignment scores and
challenge tags from the dataset authors' summary sheet, as copied in the GitHub repository chndawndev/mrsp.
"""

import csv
import re
import unicodedata
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cache, lru_cache
from importlib.resources import files
from typing import Literal, NamedTuple, get_args

from c3vd_build.catalog.releases import RELEASES, SYNTHETIC, V1, V2, Release
from c3vd_build.catalog.tags import is_tag_pattern, matches_tag

_CURRENT_NAME_PATTERN = r"(?P<shape>c(?P<colon>\d)_(?P<segment>[a-z]+\d?))_t\d+_v(?P<video>\d+)"
_OLD_NAME_PATTERN = r"(cecum|sigmoid|trans|transverse|desc|descending)_(t\d)_([a-z])"
_OLD_SCREENING_PATTERN = r"screening_(t\d)"
_BASE_NAME_PATTERN = rf"({_CURRENT_NAME_PATTERN}|{_OLD_NAME_PATTERN}|{_OLD_SCREENING_PATTERN})(?=_|$)"
_OLD_SEGMENTS = {"trans": "transverse", "desc": "descending"}
_UNDER_REVIEW_SUFFIX = "_under_review"
_OWN_NAME_ANCHOR = "$"  # ends a pattern that must not match a suffixed video through its base name
_COPY_SUFFIX = re.compile(rf"(\.zip|\s*\(\d+\)|[\s_-]+copy( \d+)?|{_UNDER_REVIEW_SUFFIX})+$")
_NUMBERED_COPY = re.compile(r"[ -]\d{1,2}(\.zip)?$", re.IGNORECASE)  # Finder's `name 2`, Safari's `name-2.zip`

Category = Literal["registered", "deformation", "screening"]

EXCLUDED = "excluded"  # a `left_out` reason, which is stored and compared by value


@dataclass(frozen=True)
class VideoName:
    """A video's normalized name, and the metadata that follows from it.

    A C3VD name with a suffix, such as c1_cecum_t1_v3_s1, is a distinct video with the shape, category and tags of
    its base name. It has no `old_name` or `published_frame_count`.
    """

    name: str  # the current C3VD name where there is one; always safe as a path component and as plain text
    base_name: str | None  # the current C3VD name, without any suffix; None unless `name` starts with a C3VD name
    release: Release | None  # None if the name does not identify a release
    shape: str | None  # colon and segment, such as c1_cecum; None without a base name
    category: Category
    debris: bool
    old_name: str | None
    misaligned: bool  # has the worst alignment score in the dataset authors' summary sheet
    challenge_tags: tuple[str, ...]
    published_frame_count: int | None

    @property
    def tags(self) -> list[str]:
        """The tags that `tag:NAME` selects by."""
        flags = {"debris": self.debris, "misaligned": self.misaligned, self.category: self.category != "registered"}
        return [*(tag for tag, is_set in flags.items() if is_set), *self.challenge_tags]

    @property
    def is_c3vd(self) -> bool:
        """Whether the entire name is C3VD's. Only such a name is known not to be private."""
        return self.base_name == self.name

    @property
    def has_suffix(self) -> bool:
        return self.base_name not in (None, self.name)

    def matches(self, patterns: Iterable[str], names_on_disk: Iterable[str] = ()) -> bool:
        """Return whether a glob pattern matches the video's own name or, unless it ends in $, its base name."""
        patterns = list(patterns)
        if self.matches_own_name(patterns, names_on_disk):
            return True
        if self.base_name is None or self.is_c3vd:
            return False
        base_patterns = [pattern for pattern in patterns if not pattern.endswith(_OWN_NAME_ANCHOR)]
        return parse_video_name(self.base_name).matches_own_name(base_patterns)

    def matches_own_name(self, patterns: Iterable[str], names_on_disk: Iterable[str] = ()) -> bool:
        """Return whether a pattern matches the current name, the old name, a name on disk or a tag, ignoring case."""
        spellings = [self.name, *(name.lower() for name in names_on_disk)]
        if self.old_name:
            spellings += [self.old_name, self.old_name + _UNDER_REVIEW_SUFFIX]
        for pattern in patterns:
            if is_tag_pattern(pattern):
                if matches_tag(pattern, self.tags):
                    return True
                continue
            glob = pattern.lower().removesuffix(_OWN_NAME_ANCHOR)
            if any(fnmatchcase(spelling, glob) for spelling in spellings):
                return True
            if not has_wildcard(pattern) and _resolve_current_name(pattern) == self.name:
                return True
        return False


class VideoGroup(NamedTuple):
    """Videos with the same lens, license and label types. Groups are mixed only on request."""

    release: Release
    category: Category

    @property
    def exclusion_reason(self) -> str:
        """The reason for leaving out a video of this group. Manifests store this text, so it must not change."""
        return f"{self.category} video of the {self.release.label} release, taken only with --include"


ALL_GROUPS = frozenset(
    VideoGroup(release, category) for release in RELEASES.values() for category in get_args(Category)
)


_DEFAULT_GROUPS = frozenset(group for group in ALL_GROUPS if group.category == "registered" and group.release is not V1)


@dataclass(frozen=True)
class VideoCandidate:
    """A video that a source offers for selection."""

    video: VideoName
    names_on_disk: tuple[str, ...] = ()
    detected_release: Release | None = None

    def matches(self, patterns: Iterable[str]) -> bool:
        return self.video.matches(patterns, self.names_on_disk)

    @property
    def group(self) -> VideoGroup | None:
        """The video's group, or None until its release is known from its name or its depth."""
        release = self.video.release or self.detected_release
        return VideoGroup(release, self.video.category) if release else None


@lru_cache(maxsize=4096)
def parse_video_name(file_name: str) -> VideoName:
    """Parse the name of a video's directory or zip file."""
    name = _resolve_current_name(file_name)
    base_match = re.match(_BASE_NAME_PATTERN, name)
    base_name = _normalize_name(base_match[0]) if base_match else None
    stem = base_name or name
    name_match = re.fullmatch(_CURRENT_NAME_PATTERN, stem)
    release = _infer_release(name)
    category: Category = "registered"
    if "_full_" in stem or re.search(rf"(^|_){_OLD_SCREENING_PATTERN}(_|$)", stem):
        category = "screening"
    elif name_match and name_match["video"] == "4" and release is not V1:
        category = "deformation"
    row = _read_video_table().get(name, {})
    base_row = _read_video_table().get(stem, {})
    return VideoName(
        name=name,
        base_name=base_name,
        release=release,
        shape=name_match["shape"] if name_match else None,
        category=category,
        debris=name_match is not None and name_match["video"] == "3" and release is V2,
        old_name=row.get("old_name") or None,
        misaligned=bool(base_row.get("misaligned")),
        challenge_tags=tuple(base_row.get("tags", "").split()),
        published_frame_count=int(row["frames"]) if row else None,
    )


def list_published_videos() -> list[VideoName]:
    return [parse_video_name(name) for name in _read_video_table()]


def has_wildcard(pattern: str) -> bool:
    return not set(pattern).isdisjoint("*?[")


def get_exact_pattern(name: str, all_names: Iterable[str]) -> str:
    """Return a pattern that matches the video `name` and no other of `all_names`."""
    is_base_name = any(video.has_suffix and video.base_name == name for video in map(parse_video_name, all_names))
    return name + _OWN_NAME_ANCHOR if is_base_name else name


def anchor_pattern(pattern: str) -> str:
    """Return a pattern that matches only the videos whose own name `pattern` matches."""
    return pattern.removesuffix(_OWN_NAME_ANCHOR) + _OWN_NAME_ANCHOR


def strip_copy_number(file_name: str) -> str:
    """Remove the number that a file manager or browser appends to a duplicate."""
    return _NUMBERED_COPY.sub("", file_name)


def get_default_groups(candidates: Sequence[VideoCandidate]) -> frozenset[VideoGroup]:
    """Return the groups of registered non-v1 videos, or all groups if no C3VD candidate is in one of those."""
    has_default_video = any(
        candidate.video.base_name and candidate.group in _DEFAULT_GROUPS for candidate in candidates
    )
    return _DEFAULT_GROUPS if has_default_video else ALL_GROUPS


def find_unselected_videos(
    candidates: Sequence[VideoCandidate],
    include: Sequence[str],
    exclude: Sequence[str],
    groups: Collection[VideoGroup] | None = None,
    requested_names: Collection[str] = (),
) -> dict[str, str]:
    """Return the reason for each candidate that is not selected, by name. Manifests store these reasons.

    If `include` is empty, the videos in `groups` and `requested_names` are selected. `groups` defaults to
    `get_default_groups(candidates)`.
    """
    groups = groups or get_default_groups(candidates)
    reasons = {}
    for candidate in candidates:
        name, group = candidate.video.name, candidate.group
        if candidate.matches(exclude):
            reasons[name] = EXCLUDED
        elif include and not candidate.matches(include):
            reasons[name] = "not included"
        elif not include and group and group not in groups and name not in requested_names:
            reasons[name] = group.exclusion_reason
    return reasons


def describe_unmatched_patterns(patterns: Iterable[tuple[str, str]], candidates: Sequence[VideoCandidate]) -> list[str]:
    """Return a note for each (origin, pattern) pair whose pattern matches no candidate."""
    return [
        f"{origin} {pattern} matches no video."
        for origin, pattern in patterns
        if not any(candidate.matches([pattern]) for candidate in candidates)
    ]


@cache
def _read_video_table() -> dict[str, dict[str, str]]:
    lines = (files(__package__) / "videos.csv").read_text("utf-8").splitlines()
    return {row["name"]: row for row in csv.DictReader(lines)}


@lru_cache(maxsize=4096)
def _resolve_current_name(file_name: str) -> str:
    # A trailing number marks a copy only after a C3VD name: `seq 2` may be a distinct video.
    unnumbered = _normalize_name(strip_copy_number(_COPY_SUFFIX.sub("", file_name[:255].lower())))
    return unnumbered if re.fullmatch(_CURRENT_NAME_PATTERN, unnumbered) else _normalize_name(file_name)


def _normalize_name(file_name: str) -> str:
    """Return a lowercase ASCII name without a copy suffix. An old C3VD name becomes the current one."""
    ascii_only = unicodedata.normalize("NFKD", file_name).encode("ascii", "ignore").decode().lower()
    stem = _COPY_SUFFIX.sub("", ascii_only[:255])
    name = re.sub(r"[^a-z0-9]+", "_", stem)[:100].strip("_") or "video"
    if match := re.fullmatch(_OLD_NAME_PATTERN, name):
        segment, texture, letter = match.groups()
        return f"c0_{_OLD_SEGMENTS.get(segment, segment)}_{texture}_v{ord(letter) - ord('a') + 1}"
    if match := re.fullmatch(_OLD_SCREENING_PATTERN, name):
        return f"c0_full_{match[1]}_v1"
    return name


def _infer_release(name: str) -> Release | None:
    """Return the release of the C3VD name within `name`, such as cecum_t1_a_part2, or None."""
    if "_synthetic_" in name:
        return SYNTHETIC
    if match := re.search(rf"(^|_){_CURRENT_NAME_PATTERN}(_|$)", name):
        return {"0": V1, "1": V2, "2": V2}.get(match["colon"])
    if re.search(rf"(^|_)({_OLD_NAME_PATTERN}|{_OLD_SCREENING_PATTERN})(_|$)", name):
        return V1
    return None
