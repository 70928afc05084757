"""Opening a built dataset, in a directory or on the Hub, and selecting its frames."""

import logging
import os
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from c3vd_build.catalog.tags import validate_tag_patterns
from c3vd_build.catalog.videos import parse_video_name
from c3vd_build.config.loader import Configs, merge_configs
from c3vd_build.config.splits import SplitPatterns, SplitRange, assign_splits, strip_frame_range
from c3vd_build.core.triplet_sampler import split_into_segments
from c3vd_build.errors import BadSettings, C3VDError, DatasetBusyError, NotFoundError, format_option
from c3vd_build.loaders.hub_cache import HubCache, parse_hub_location
from c3vd_build.loaders.video import StoredVideo, select_shards
from c3vd_build.storage.directory import DatasetDirectory
from c3vd_build.storage.manifest import MANIFEST_FILE
from c3vd_build.storage.migrations import read_manifest
from c3vd_build.utils.text import format_list

_logger = logging.getLogger(__name__)

Names = str | Sequence[str] | None
_RangesByVideo = dict[str, list[SplitRange]]


@dataclass(frozen=True)
class VideoSubset:
    """The selected frames of one video."""

    video: StoredVideo
    # A segment ends at each range's end and at each pose discontinuity. No triplet or clip may span two segments.
    segments: list[list[int]]

    @property
    def frames(self) -> list[int]:
        return [frame for segment in self.segments for frame in segment]


@dataclass(frozen=True)
class FrameSelection:
    """The requested frames, whether or not the dataset stores them."""

    splits: list[str]
    split_patterns: SplitPatterns
    excluded: list[str]  # video patterns
    ranges: _RangesByVideo  # only of videos that the dataset has
    notes: list[str]


class DatasetReader:
    """A built dataset, opened for reading. `hub_cache` is None for a local directory."""

    def __init__(self, path_or_repo_id: str | os.PathLike[str], revision: str | None = None) -> None:
        self._location = os.fspath(path_or_repo_id)
        hub_location = parse_hub_location(path_or_repo_id, revision)
        self.hub_cache = HubCache(*hub_location) if hub_location else None
        self.root = self.hub_cache.root if self.hub_cache else Path(path_or_repo_id).expanduser().absolute()
        self._check_no_pending_journal()
        self.manifest = read_manifest(self.root)
        self._manifest_mtime_ns = self._read_manifest_mtime_ns()
        _logger.debug("Opened dataset %s at %s", self._location, self.root)

    def select_frames(self, split: Names = None, videos: Names = None, config: Configs = None) -> FrameSelection:
        """Select the frames of `split` (None for all splits) that match the patterns in `videos`.

        The configs' [splits] replace the stored splits, and their `include` and `exclude` filter the videos.
        """
        config_values = merge_configs(config, {}).values
        split_patterns = config_values.get("splits", self.manifest.split_patterns)
        include_patterns = config_values.get("include") or ["*"]
        exclude_patterns = config_values.get("exclude", [])
        ranges = {}
        for name, entry in self.manifest.videos.items():
            video = parse_video_name(name)
            if video.matches(include_patterns) and not video.matches(exclude_patterns):
                ranges[name] = assign_splits(video, split_patterns) if "splits" in config_values else entry.parts

        nonempty_splits = {frame_range.split for video_ranges in ranges.values() for frame_range in video_ranges}
        available_splits = [name for name in split_patterns if name in nonempty_splits]
        splits = _parse_names(split, "split") or available_splits
        for name in splits:
            if name not in available_splits:
                has_config_filter = bool(config_values.keys() & {"splits", "include", "exclude"})
                qualifier = " with this config" if has_config_filter else ""
                raise BadSettings(
                    f"Invalid {format_option('split', name)}: {self._location} has no such split{qualifier}. "
                    f"Available splits: {format_list(available_splits) or 'none'}."
                )
        ranges = _filter_by_split(ranges, splits)
        if not ranges:
            raise BadSettings(
                f"The config selects no video of {self._location}. "
                f"Available videos: {format_list(self.manifest.videos)}."
            )

        notes: list[str] = []
        if videos is not None:
            ranges, notes = self._filter_by_patterns(ranges, _parse_names(videos, "videos"), splits)
        if self.hub_cache and self.hub_cache.is_fallback:
            notes.append(_format_fallback_note(self.root.name))
        _logger.debug("Selected %d of %d videos in splits %s", len(ranges), len(self.manifest.videos), splits)
        return FrameSelection(splits, split_patterns, exclude_patterns, ranges, notes)

    def list_files(self, selection: FrameSelection, *, include_shards: bool = True) -> list[str]:
        """Return the relative paths of the trajectories and shards that contain `selection`."""
        paths = []
        for name, ranges in selection.ranges.items():
            entry = self.manifest.videos[name]
            if entry.trajectory:
                paths.append(entry.trajectory.path)
            if include_shards:
                paths += [shard.path for shard in select_shards(entry, ranges)]
        return paths

    def open_videos(self, selection: FrameSelection, *, fetch_shards: bool = True) -> list[VideoSubset]:
        """Open the selected videos, sorted by name. Without `fetch_shards`, a Hub shard is downloaded on first read."""
        if self.hub_cache:
            self.hub_cache.fetch(self.list_files(selection, include_shards=fetch_shards))
        subsets = []
        for name, ranges in sorted(selection.ranges.items()):
            video = StoredVideo(self.root, self.manifest, name, ranges=ranges, hub_cache=self.hub_cache)
            segments: list[list[int]] = []
            for frame_range in ranges:
                segments += split_into_segments(frame_range.select_frames(video.frames), video.entry.jumps)
            if segments:
                subsets.append(VideoSubset(video, segments))
        # Each shard's file status is recorded by this point, so a later change is detected when the shard is read.
        self._check_no_pending_journal()
        if self._read_manifest_mtime_ns() != self._manifest_mtime_ns:
            raise DatasetBusyError(f"A build changed {self._location} while it was being opened.", "Open it again.")
        if not subsets:
            raise BadSettings(f"The selected frame ranges contain no stored frame of {format_list(selection.ranges)}.")
        return subsets

    def _filter_by_patterns(
        self, ranges: _RangesByVideo, patterns: list[str], splits: list[str]
    ) -> tuple[_RangesByVideo, list[str]]:
        """Return the intersection of `ranges` with `patterns`, and a note for each pattern that matches no video."""
        validate_tag_patterns(map(strip_frame_range, patterns))
        filtered_ranges = {}
        for name, video_ranges in ranges.items():
            requested_ranges = assign_splits(parse_video_name(name), {"requested": patterns})
            intersections = [
                intersection
                for frame_range in video_ranges
                for requested_range in requested_ranges
                if (intersection := frame_range.intersect(requested_range))
            ]
            if intersections:
                filtered_ranges[name] = intersections
        scope = f"in split {' or '.join(map(repr, splits))} of {self._location}"
        if not filtered_ranges:
            raise NotFoundError(
                f"{format_list(patterns)} matches no video {scope}. Available videos: {format_list(ranges)}."
            )

        notes = []
        for pattern in patterns:
            if not any(parse_video_name(name).matches([strip_frame_range(pattern)]) for name in ranges):
                notes.append(f"{pattern} matches no video {scope}.")
        return filtered_ranges, notes

    def _read_manifest_mtime_ns(self) -> int:
        return (self.root / MANIFEST_FILE).stat().st_mtime_ns

    def _check_no_pending_journal(self) -> None:
        if DatasetDirectory(self.root).has_pending_journal():
            raise DatasetBusyError(
                f"{self._location} is partially saved: a build is changing it, or was interrupted while saving.",
                "Wait for that build, or run it again to finish.",
            )


def open_selection(
    path_or_repo_id: str | os.PathLike[str], revision: str | None, split: Names, videos: Names, config: Configs
) -> tuple[DatasetReader, FrameSelection]:
    """Open a dataset and select its frames.

    If the Hub is unreachable, fall back to an earlier commit of the revision whose selected files are all cached.
    """
    reader = DatasetReader(path_or_repo_id, revision)
    selection = reader.select_frames(split, videos, config)
    if reader.hub_cache is None or _is_selection_cached(reader, selection):
        return reader, selection
    for commit in reader.hub_cache.list_other_commits():
        with suppress(C3VDError):  # that commit may lack the split
            cached_reader = DatasetReader(reader.hub_cache.repo_id, commit)
            cached_selection = cached_reader.select_frames(split, videos, config)
            if not _is_selection_cached(cached_reader, cached_selection):
                continue
            if reader.hub_cache.is_reachable():
                break
            _logger.debug("Falling back from commit %s to cached commit %s", reader.root.name, commit)
            note = _format_fallback_note(commit)
            return cached_reader, replace(cached_selection, notes=[*cached_selection.notes, note])
    return reader, selection


def _format_fallback_note(commit: str) -> str:
    return f"Using cached commit {commit}: the Hub is unreachable, and the newer commit is not fully cached."


def _is_selection_cached(reader: DatasetReader, selection: FrameSelection) -> bool:
    return reader.hub_cache is None or all(map(reader.hub_cache.is_cached, reader.list_files(selection)))


def _filter_by_split(ranges: _RangesByVideo, splits: list[str]) -> _RangesByVideo:
    filtered_ranges = {}
    for name, video_ranges in ranges.items():
        if matching_ranges := [frame_range for frame_range in video_ranges if frame_range.split in splits]:
            filtered_ranges[name] = matching_ranges
    return filtered_ranges


def _parse_names(value: Names, parameter_name: str) -> list[str]:
    """Return `value` as a list, which is empty only for None."""
    if value is None:
        return []
    names = list(value) if isinstance(value, Iterable) and not isinstance(value, str) else [value]
    if not names or not all(isinstance(name, str) for name in names):
        raise BadSettings(
            f"Invalid {parameter_name}: expected a name, a non-empty list of names, or None for all; got {value!r}."
        )
    return names
