"""The tags of videos, the `tag:NAME` patterns that select by them, and the groups that scores are reported for."""

import re
from collections.abc import Collection, Iterable
from fnmatch import fnmatchcase

from c3vd_build.errors import BadSettings
from c3vd_build.utils.text import format_list

CHALLENGE_TAGS = (
    "debris_on_lens",
    "fast",
    "loop",
    "polyp",
    "saturation",
    "textureless",
    "water_jet",
    "water_on_lens",
)
TAGS = (*CHALLENGE_TAGS, "debris", "misaligned", "deformation", "screening")
COMPLEMENT_GROUPS = {"debris": "clean", "misaligned": "aligned"}  # by tag: the group of the videos without it
GROUPS = (*TAGS, *COMPLEMENT_GROUPS.values())

TAG_PREFIX = re.compile(r"\s*tag:(?!\s*\d)", re.IGNORECASE)  # `tag:0-99` is a frame range of a video named `tag`


def is_tag_pattern(pattern: str) -> bool:
    return TAG_PREFIX.match(pattern) is not None


def matches_tag(pattern: str, tags: Iterable[str]) -> bool:
    """Return whether the glob in the tag pattern `pattern` matches any of `tags`, ignoring case and a final $."""
    glob = pattern.partition(":")[2].strip().lower().removesuffix("$")
    return any(fnmatchcase(tag, glob) for tag in tags)


def validate_tag_patterns(patterns: Iterable[str], origin: str | None = None) -> None:
    """Raise BadSettings if a tag pattern matches no known tag. `origin` is the option or key that has `patterns`."""
    for pattern in filter(is_tag_pattern, patterns):
        if not matches_tag(pattern, TAGS):
            location = f" in {origin}" if origin else ""
            raise BadSettings(
                f"Unknown tag {pattern.partition(':')[2]!r}{location}.", f"Choose from: {format_list(TAGS)}."
            )


def list_groups(tags: Collection[str]) -> list[str]:
    """Return the groups of a video with `tags`."""
    return [*tags, *(group for tag, group in COMPLEMENT_GROUPS.items() if tag not in tags)]
