"""Video selection: which source videos a build takes, and the selection history that later builds inherit."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from enum import StrEnum, auto
from typing import Any, Self

import msgspec

from c3vd_build.catalog import videos
from c3vd_build.catalog.releases import SYNTHETIC, V2, Release
from c3vd_build.catalog.videos import (
    ALL_GROUPS,
    EXCLUDED,
    VideoCandidate,
    VideoGroup,
    describe_unmatched_patterns,
    find_unselected_videos,
    get_default_groups,
)
from c3vd_build.config.loader import MergedConfig
from c3vd_build.config.options import Settings
from c3vd_build.config.splits import SplitPatterns, SplitRange, assign_splits, remove_private_patterns
from c3vd_build.sources.base import Source
from c3vd_build.storage.directory import BuildState, DatasetSnapshot
from c3vd_build.storage.manifest import Manifest, VideoEntry


class Action(StrEnum):
    """What a build does with a video."""

    BUILD = auto()  # convert it, replacing a stored version
    KEEP = auto()  # leave the stored version unchanged
    DROP = auto()  # delete the stored version
    SKIP = auto()  # do not add it to the dataset


class Reason(StrEnum):
    """Why a video gets its `Action`."""

    # BUILD
    NEW = auto()
    SOURCE_CHANGED = auto()  # its fingerprint differs from the recorded one
    SETTINGS_CHANGED = auto()
    STORED_FILE_INVALID = auto()  # a stored file is missing or has the wrong size
    RESAMPLING_OUTDATED = auto()
    RETRY_UNREADABLE_IMAGES = auto()
    MORE_DATA = auto()  # another source has the same video with additional frames or labels

    # KEEP
    UP_TO_DATE = auto()
    NOT_COMPARED = auto()  # the stored version came from another source; a dry run does not compare the images
    OTHER_SOURCE = auto()  # the stored version came from another source, and has all of this one's data
    WOULD_LOSE_DATA = auto()
    NOT_IN_SOURCE = auto()
    NOT_MATCHED = auto()  # by the patterns of `remove`
    DROP_CANCELED = auto()  # the source is partly unreadable, or the dataset would become empty

    # DROP
    REMOVED = auto()  # by `remove`, or by --prune with --exclude
    PRUNED = auto()  # by --prune alone

    # SKIP, or KEEP if the video is stored
    EXCLUDED = auto()
    EXCLUDED_EARLIER = auto()
    NOT_INCLUDED = auto()
    NEEDS_INCLUDE = auto()  # its release and category are not among the dataset's
    NO_SPLIT = auto()
    NO_ROWS = auto()
    BAD_INPUT = auto()


@dataclass(frozen=True)
class Decision:
    """The action for one video, and its reason."""

    action: Action
    reason: Reason
    detail: str = ""  # for display only; a skipped video's goes into the manifest, so it must name no local file

    def __str__(self) -> str:
        summary = f"{self.action} ({self.reason})"
        is_self_explanatory = self.reason in (Reason.EXCLUDED, Reason.NOT_INCLUDED)
        return f"{summary}: {self.detail}" if self.detail and not is_self_explanatory else summary

    @property
    def is_exclusion(self) -> bool:
        return self.reason in (Reason.EXCLUDED, Reason.EXCLUDED_EARLIER)


_EXCLUDED_EARLIER = Decision(
    Action.SKIP, Reason.EXCLUDED_EARLIER, "excluded by an earlier build; --include brings it back"
)
_NO_SPLIT = Decision(
    Action.SKIP, Reason.NO_SPLIT, "matches no split; rename it like c1_cecum_t1_v1, or add it to [splits]"
)


@dataclass(frozen=True)
class Selection:
    """The videos that a build is asked to take, skip and remove.

    This module alone reads and updates the selection history: the manifest's `excluded` and `left_out`, and the
    state's `exclude`, `inherited_exclusions` and `pending_videos`. The manifest is published, so it lists only C3VD
    video names; any other name may be private.
    """

    snapshot: DatasetSnapshot  # the output dataset before the build
    settings: Settings
    source_manifest: Manifest | None = None  # set if the source is a dataset
    selected: Mapping[str, list[SplitRange]] = field(default_factory=dict)  # each video's frame ranges and their splits
    skipped: Mapping[str, Decision] = field(default_factory=dict)  # the other source videos
    updatable_videos: frozenset[str] = frozenset()  # stored videos whose origin is this source
    provided_videos: frozenset[str] = frozenset()  # those, and the ones from an earlier dataset at its location
    default_groups: frozenset[VideoGroup] = frozenset()  # the releases and categories that need no --include
    to_remove: list[str] = field(default_factory=list)  # stored videos that the user named for removal
    prune_unselected: bool = False
    notes: list[str] = field(default_factory=list)

    @property
    def has_other_splits(self) -> bool:
        """Whether the split patterns differ from those of a source dataset."""
        source = self.source_manifest
        return source is not None and get_public_splits(self.settings.splits, source.videos) != source.split_patterns

    @property
    def pinned_videos(self) -> set[str]:
        """The stored videos that no build replaces until --include names them: the user chose them over another's."""
        pinned = set(self.snapshot.state.pinned_videos)
        if self.source_manifest:
            excluded = {name for name, decision in self.skipped.items() if decision.reason is Reason.EXCLUDED}
            pinned |= excluded.intersection(self.snapshot.videos) - self.updatable_videos
        return pinned.difference(self.selected)

    def get_exact_pattern(self, name: str) -> str:
        """Return the pattern for a hint about the video `name`. It matches no other source or stored video."""
        return videos.get_exact_pattern(name, [*self.selected, *self.skipped, *self.snapshot.videos])

    def filter_by_release(self, releases: Mapping[str, Release]) -> Self:
        """Skip the videos whose detected release, given by video name in `releases`, needs --include."""
        if self.settings.include:
            return self
        requested = _get_requested_names(self.snapshot)
        skipped = dict(self.skipped)
        for name, release in releases.items():
            group = VideoGroup(release, videos.parse_video_name(name).category)
            if group not in self.default_groups and name not in requested:
                skipped[name] = Decision(Action.SKIP, Reason.NEEDS_INCLUDE, group.exclusion_reason)
        selected = {name: parts for name, parts in self.selected.items() if name not in skipped}
        return replace(self, selected=selected, skipped=skipped)

    def record_in_manifest(self, manifest: Manifest, skipped: Mapping[str, Decision]) -> Manifest:
        """Return `manifest` with `excluded`, `left_out` and `split_patterns` set. `skipped` includes failed videos."""

        def is_listed(name: str) -> bool:
            return name not in manifest.videos and videos.parse_video_name(name).is_c3vd

        left_out = {name: text for name, text in sorted(self._merge_left_out(skipped).items()) if is_listed(name)}
        excluded = sorted(filter(is_listed, self._merge_excluded()))
        splits = get_public_splits(self.settings.splits, manifest.videos)
        return msgspec.structs.replace(manifest, left_out=left_out, excluded=excluded, split_patterns=splits)

    def record_in_state(self, state: BuildState, stored_names: Collection[str]) -> BuildState:
        """Return `state` with the selection history of a dataset that holds `stored_names`."""
        if self.snapshot.manifest:
            inherited = self.snapshot.state.inherited_exclusions
            pending = set(self.snapshot.state.pending_videos)
        else:
            inherited = self.source_manifest.excluded if self.source_manifest else []
            pending = set(self.selected)  # so that rerunning an interrupted first build selects the same videos
        return msgspec.structs.replace(
            state,
            exclude=sorted({*self.snapshot.state.exclude, *self.settings.exclude}),
            inherited_exclusions=inherited,
            split_patterns=self.settings.splits,
            pinned_videos=sorted(self.pinned_videos.intersection(stored_names)),
            pending_videos=sorted(pending.difference(stored_names)),
        )

    def _merge_excluded(self) -> set[str]:
        excluded = {name for name, decision in self.skipped.items() if decision.is_exclusion}
        known_videos = [*videos.list_published_videos(), *map(videos.parse_video_name, self.snapshot.videos)]
        excluded.update(video.name for video in known_videos if video.matches(self.settings.exclude))
        if previous := self.snapshot.manifest or self.source_manifest:
            excluded.update(previous.excluded)
        return excluded

    def _merge_left_out(self, skipped: Mapping[str, Decision]) -> dict[str, str]:
        left_out = dict(self.source_manifest.left_out) if self.source_manifest else {}
        if self.snapshot.manifest and not self.prune_unselected:
            left_out |= self.snapshot.manifest.left_out
        for name, decision in skipped.items():
            left_out[name] = EXCLUDED if decision.is_exclusion else decision.detail
        return left_out | dict.fromkeys(self.to_remove, EXCLUDED)


def get_public_splits(splits: SplitPatterns, entries: Mapping[str, VideoEntry]) -> dict[str, list[str]]:
    """Return the patterns of `splits` that the manifest of a dataset with the videos `entries` lists."""
    return remove_private_patterns(splits, {name: entry.parts for name, entry in entries.items()})


def get_stored_splits(manifest: Manifest, state: BuildState) -> dict[str, list[str]]:
    """Return a dataset's split patterns, including the private ones if `state` belongs to `manifest`."""
    if state.split_patterns and get_public_splits(state.split_patterns, manifest.videos) == manifest.split_patterns:
        return state.split_patterns
    return manifest.split_patterns


def get_stored_settings(manifest: Manifest, state: BuildState) -> dict[str, Any]:
    return manifest.stored_settings | {"splits": get_stored_splits(manifest, state)}


def select_videos(source: Source, config: MergedConfig, snapshot: DatasetSnapshot) -> Selection:
    """Select among the videos of `source` by name, without opening them."""
    settings = config.settings
    candidates = source.list_candidates()
    default_groups = _get_default_groups(source, settings, snapshot)
    skipped = _match_patterns(candidates, settings, default_groups, snapshot)
    skipped |= dict.fromkeys(_find_excluded_earlier(source, config, snapshot), _EXCLUDED_EARLIER)

    # With unchanged patterns, a stored video keeps its ranges, even if its tags or its name on disk have changed.
    has_stored_splits = snapshot.manifest and settings.splits == get_stored_splits(snapshot.manifest, snapshot.state)
    stored_parts = {name: video.parts for name, video in snapshot.videos.items()} if has_stored_splits else {}
    selected = {}
    for candidate in candidates:
        name = candidate.video.name
        if name in skipped:
            continue
        if parts := stored_parts.get(name) or _assign_splits(candidate, source, settings.splits):
            selected[name] = parts
        else:
            skipped[name] = _NO_SPLIT

    fingerprints = snapshot.state.fingerprints
    updatable_videos = frozenset(
        name for name in snapshot.videos if source.is_origin_of(name, fingerprints.get(name, ""))
    )
    provided_videos = updatable_videos.union(
        name for name in snapshot.videos if source.matches_location(fingerprints.get(name, ""))
    )
    known_videos = candidates + [VideoCandidate(videos.parse_video_name(name)) for name in snapshot.videos]
    removal_patterns = config.explicit_options.get("exclude", []) if settings.prune else []
    removal_matches = {
        candidate.video.name
        for candidate in known_videos
        if candidate.video.matches_own_name(removal_patterns, candidate.names_on_disk)
    }
    return Selection(
        snapshot=snapshot,
        settings=settings,
        source_manifest=source.manifest,
        selected=selected,
        skipped=skipped,
        updatable_videos=updatable_videos,
        provided_videos=provided_videos,
        default_groups=default_groups,
        to_remove=sorted(removal_matches.intersection(snapshot.videos)),
        prune_unselected=settings.prune and not removal_patterns,
        notes=describe_unmatched_patterns(config.explicit_patterns, known_videos),
    )


def is_known_pattern(pattern: str, manifest: Manifest, state: BuildState) -> bool:
    """Return whether `pattern` matches a stored or excluded video, or is itself a recorded exclusion."""
    known_videos = map(videos.parse_video_name, [*manifest.videos, *manifest.excluded])
    is_recorded = videos.anchor_pattern(pattern) in map(videos.anchor_pattern, state.exclude)
    return is_recorded or any(video.matches_own_name([pattern]) for video in known_videos)


def _assign_splits(candidate: VideoCandidate, source: Source, splits: SplitPatterns) -> list[SplitRange]:
    if source.manifest is None:
        return assign_splits(candidate.video, splits, candidate.names_on_disk)
    # The source's ranges are exact even if a pattern matched the video's raw directory name, or was added later.
    source_ranges = source.manifest.videos[candidate.video.name].parts
    if splits == get_stored_splits(source.manifest, source.state):
        return source_ranges
    if ranges := assign_splits(candidate.video, splits):
        return ranges
    has_same_public_splits = get_public_splits(splits, {}) == get_public_splits(source.manifest.split_patterns, {})
    has_known_splits = all(split_range.split in splits for split_range in source_ranges)
    return source_ranges if has_same_public_splits and has_known_splits else []


def _get_default_groups(source: Source, settings: Settings, snapshot: DatasetSnapshot) -> frozenset[VideoGroup]:
    """Return the releases and categories that the build takes without --include."""
    if settings.to_dataset_settings().is_master:
        return ALL_GROUPS
    if snapshot.manifest is None:
        # A master stands for the raw data. Any other dataset holds only videos that were selected already.
        is_preselected = source.manifest is not None and not source.manifest.settings.is_master
        return ALL_GROUPS if is_preselected else get_default_groups(source.list_candidates())
    groups = set()
    for name, video in snapshot.videos.items():
        groups.add(VideoGroup(video.release, videos.parse_video_name(name).category))
        groups.add(VideoGroup(video.release, "registered"))
    if VideoGroup(SYNTHETIC, "registered") in groups:  # a demo dataset accepts real v2 videos
        groups.add(VideoGroup(V2, "registered"))
    return frozenset(groups)


def _get_requested_names(snapshot: DatasetSnapshot) -> set[str]:
    """Return the videos that an earlier build selected, which need no --include again."""
    return {*snapshot.videos, *snapshot.state.pending_videos}


def _match_patterns(
    candidates: list[VideoCandidate],
    settings: Settings,
    default_groups: frozenset[VideoGroup],
    snapshot: DatasetSnapshot,
) -> dict[str, Decision]:
    """Return the videos that --include, --exclude and `default_groups` skip."""
    details = find_unselected_videos(
        candidates, settings.include, settings.exclude, default_groups, _get_requested_names(snapshot)
    )
    include_reason = Reason.NOT_INCLUDED if settings.include else Reason.NEEDS_INCLUDE
    skipped = {}
    for candidate in candidates:
        name = candidate.video.name
        if name in details:
            reason = Reason.EXCLUDED if candidate.matches(settings.exclude) else include_reason
            skipped[name] = Decision(Action.SKIP, reason, details[name])
    return skipped


def _find_excluded_earlier(source: Source, config: MergedConfig, snapshot: DatasetSnapshot) -> list[str]:
    """Return the source videos that only a recorded exclusion skips."""
    excluded = set(snapshot.manifest.excluded if snapshot.manifest else [])
    if source.manifest:
        # An inherited exclusion does not apply to a merge: the first source may have left the video to this one.
        excluded.difference_update(snapshot.state.inherited_exclusions)
    # The manifest lists names, not patterns: a removed video must not exclude the suffixed videos of its base name.
    recorded_patterns = [*map(videos.anchor_pattern, excluded), *snapshot.state.exclude]
    # A config's `include` is passed with every batch, so only an explicit --include cancels an exclusion.
    include_patterns = config.explicit_options.get("include", [])

    def is_included_again(candidate: VideoCandidate) -> bool:
        # Including a base name does not cancel an exclusion of the suffixed video's own name.
        if candidate.video.matches_own_name(recorded_patterns, candidate.names_on_disk):
            return candidate.video.matches_own_name(include_patterns, candidate.names_on_disk)
        return candidate.matches(include_patterns)

    return [
        candidate.video.name
        for candidate in source.list_candidates()
        if (candidate.video.name not in snapshot.videos or candidate.video.name in snapshot.state.pinned_videos)
        and candidate.matches(recorded_patterns)
        and not candidate.matches(config.settings.exclude)
        and not is_included_again(candidate)
    ]
