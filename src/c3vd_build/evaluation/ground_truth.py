"""The ground truth of an evaluation: the selected videos and their scored frames."""

import logging
from bisect import bisect_left
from collections.abc import Iterable, Mapping, Sequence
from copy import copy
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self

from c3vd_build.catalog.modalities import DEPTH
from c3vd_build.catalog.videos import parse_video_name
from c3vd_build.config.splits import assign_splits
from c3vd_build.core.poses import scale_translations
from c3vd_build.core.triplet_sampler import split_into_segments
from c3vd_build.errors import IncompatibleDatasetError, format_option
from c3vd_build.evaluation.held_out import HeldOut
from c3vd_build.loaders.reader import DatasetReader, FrameSelection, VideoSubset
from c3vd_build.loaders.scenes import list_scene_frames
from c3vd_build.loaders.video import StoredVideo
from c3vd_build.storage.diff import list_expected_videos
from c3vd_build.storage.manifest import Manifest
from c3vd_build.utils.text import format_count, format_list
from c3vd_build.utils.types import Array

_logger = logging.getLogger(__name__)

FramesByVideo = Mapping[str, Sequence[int]]


class AddedFrames(NamedTuple):
    """The frames of one video that a partial result scores."""

    depth: frozenset[int]
    pose: frozenset[int]


@dataclass(frozen=True)
class GroundTruthVideo:
    """The selected frames of one video whose indices are multiples of `step`.

    With `held_out`, color and depth are scored on the held-out frames, and poses on the others.
    """

    subset: VideoSubset
    step: int
    held_out: HeldOut | None = None
    added_frames: AddedFrames | None = None  # restricts `depth_frames` and `posed_frames`

    @property
    def stored(self) -> StoredVideo:
        return self.subset.video

    @property
    def name(self) -> str:
        return self.stored.name

    @cached_property
    def frames(self) -> list[int]:
        return [frame for frame in self.subset.frames if frame % self.step == 0]

    @cached_property
    def scenes(self) -> list[list[int]]:
        """The frames that positions count, for each scene that `export` writes."""
        return [[frame for frame in frames if frame % self.step == 0] for frames in self._frames_by_scene.values()]

    @cached_property
    def scene_frames(self) -> list[int]:
        return [frame for scene in self.scenes for frame in scene]

    @cached_property
    def held_out_frames(self) -> list[int]:
        held_out = self.held_out
        return [frame for scene in self.scenes for frame in held_out.select_frames(scene)] if held_out else []

    @property
    def image_frames(self) -> list[int]:
        """The frames whose color and depth are scored, if they have ground truth."""
        return self.held_out_frames if self.held_out else self.frames

    @cached_property
    def trajectory_frames(self) -> list[int]:
        """The frames whose poses are scored, if they have ground truth."""
        if not self.held_out or self.held_out == HeldOut(0, 1):  # that leaves no other frames
            return self.frames
        return sorted(set(self.scene_frames) - set(self.held_out_frames))

    @cached_property
    def depth_frames(self) -> list[int]:
        frames = sorted(self.added_frames.depth) if self.added_frames else self.image_frames
        return [frame for frame in frames if self.stored.has_image(DEPTH, frame)]

    @cached_property
    def posed_frames(self) -> list[int]:
        frames = self.trajectory_frames
        if self.added_frames:
            frames = sorted(self.added_frames.pose.intersection(frames))
        return [frame for frame in frames if self.stored.has_pose(frame)]

    @property
    def all_frames(self) -> range:
        """The frame indices of the source video, stored or not. Empty if its length is unknown."""
        trajectory = self.stored.trajectory
        return trajectory.frames if trajectory else range(parse_video_name(self.name).published_frame_count or 0)

    def get_poses_mm(self, frames: list[int]) -> Array:
        """Return (N, 4, 4) world_from_camera matrices with translations in millimeters."""
        assert self.stored.trajectory
        return scale_translations(self.stored.trajectory.get_world_from_camera(frames), 1000)

    def get_section_index(self, frame: int, section_count: int) -> int:
        """Return which of `section_count` equal sections of the selected frames contains `frame`."""
        return section_count * bisect_left(self.frames, frame) // len(self.frames)

    def split_into_scenes(self) -> dict[str, Self]:
        """Return each scene as a video, by the name that `export` gives it. Without `held_out`, return only `self`."""
        if not self.held_out:
            return {self.name: self}
        return {
            name: replace(self, subset=VideoSubset(self.stored, [frames]))
            for name, frames in self._frames_by_scene.items()
        }

    def has_scored_depth(self, frame: int) -> bool:
        return frame in self._depth_frame_set

    @cached_property
    def _frames_by_scene(self) -> dict[str, list[int]]:
        return list_scene_frames(self.subset)

    @cached_property
    def _depth_frame_set(self) -> set[int]:
        return set(self.depth_frames)


class GroundTruth:
    """The selected videos of a dataset, grouped by the labels that they have."""

    def __init__(
        self,
        reader: DatasetReader,
        selection: FrameSelection,
        step: int,
        held_out: HeldOut | None,
        *,
        fetch_shards: bool = True,
    ) -> None:
        self._reader = reader
        self.manifest: Manifest = reader.manifest
        self.selection = selection
        self.step = step
        self.held_out = held_out
        subsets = map(_join_adjacent_ranges, reader.open_videos(selection, fetch_shards=fetch_shards))
        self.videos = {subset.video.name: GroundTruthVideo(subset, step, held_out) for subset in subsets}
        self.is_partial = False
        _logger.debug(
            "Selected %d videos: %d with depth, %d with poses, %d with a mesh",
            len(self.videos),
            len(self.videos_with_depth),
            len(self.videos_with_poses),
            len(self.videos_with_mesh),
        )
        if held_out and not self.videos_with_held_out_frames:
            max_length = max(len(scene) for video in self.videos.values() for scene in video.scenes)
            raise IncompatibleDatasetError(
                f"{format_option('held_out', str(held_out))} selects no frame: positions count from 0, and the longest "
                f"scene has {format_count(max_length, 'frame')}."
            )
        if not (held_out or self.videos_with_depth or self.videos_with_poses):
            step_clause = f" in a frame whose index is a multiple of {step}" if step > 1 else ""
            raise IncompatibleDatasetError(
                f"The dataset has no ground-truth depth or pose{step_clause}: {format_list(self.videos)}."
            )

    @property
    def videos_with_depth(self) -> list[GroundTruthVideo]:
        return [video for video in self.videos.values() if video.depth_frames]

    @property
    def videos_with_held_out_frames(self) -> list[GroundTruthVideo]:
        return [video for video in self.videos.values() if video.held_out_frames]

    @property
    def videos_with_poses(self) -> list[GroundTruthVideo]:
        return [video for video in self.videos.values() if video.posed_frames]

    @property
    def videos_with_mesh(self) -> list[GroundTruthVideo]:
        return [video for video in self.videos_with_poses if video.stored.entry.mesh]

    def select_videos(self, names: Iterable[str]) -> Self:
        truth = copy(self)
        truth.videos = {name: self.videos[name] for name in names}
        return truth

    def open_stored_splits(self, name: str, splits: list[str]) -> GroundTruth:
        """Return the ground truth of the video `name` in the stored `splits`, regardless of this selection."""
        selection = self._reader.select_frames(splits, name)
        return GroundTruth(self._reader, selection, self.step, self.held_out, fetch_shards=False)

    def select_added_frames(self, added_frames: Mapping[str, AddedFrames]) -> Self:
        """Return the ground truth of a partial result. `added_frames` is keyed by video name."""
        truth = copy(self)
        truth.is_partial = True
        videos = [replace(video, added_frames=added_frames[name]) for name, video in self.videos.items()]
        truth.videos = {video.name: video for video in videos if video.depth_frames or video.posed_frames}
        return truth

    def list_splits(self, frames_by_video: FramesByVideo) -> list[str]:
        """Return the sorted names of the selected splits that contain any of the frames."""
        splits = set()
        for name, frames in frames_by_video.items():
            splits |= {part.split for part in self.selection.ranges[name] if part.select_frames(frames)}
        return sorted(splits)

    def find_moved_training_frames(self, frames_by_video: FramesByVideo) -> FramesByVideo:
        """Return those of the frames that are stored in a training split, unless a training split is being scored."""
        if any(map(_is_training_split, self.list_splits(frames_by_video))):
            return {}
        training_frames = {}
        for name, frames in frames_by_video.items():
            training_parts = [part for part in self.manifest.videos[name].parts if _is_training_split(part.split)]
            if moved_frames := [frame for part in training_parts for frame in part.select_frames(frames)]:
                training_frames[name] = moved_frames
        return training_frames

    def list_warnings(self) -> list[str]:
        """Return warnings about a selection that may invalidate the scores."""
        frames_by_video = {name: video.frames for name, video in self.videos.items()}
        descriptions = []
        for name, frames in self.find_moved_training_frames(frames_by_video).items():
            is_entire_video = len(frames) == len(frames_by_video[name])
            descriptions.append(name if is_entire_video else f"{name} (frames {frames[0]}-{frames[-1]})")
        if not descriptions:
            return []
        splits = "+".join(self.list_splits(frames_by_video))
        return [
            f"The config moves stored training frames of {format_count(len(descriptions), 'video')} into the scored "
            f"split {splits!r}: {format_list(descriptions, 5)}. The scores are invalid for a method that was trained "
            "on the dataset's stored splits."
        ]

    def list_notes(self, *, is_depth_scored: bool, is_pose_scored: bool) -> list[str]:
        """Return notes on the frames and videos that are not scored."""
        notes = list(self.selection.notes)
        videos = self.videos.values()
        if self.is_partial:
            count = sum(len({*video.depth_frames, *video.posed_frames}) for video in videos)
            return [*notes, f"Partial result, of the frames added so far: {format_count(count, 'frame')}."]
        if is_depth_scored and (count := sum(len(video.image_frames) - len(video.depth_frames) for video in videos)):
            notes.append(f"Not scored (no ground-truth depth): {format_count(count, 'frame')}.")
        if is_pose_scored and (
            count := sum(len(video.trajectory_frames) - len(video.posed_frames) for video in videos)
        ):
            notes.append(f"Not scored (no ground-truth poses): {format_count(count, 'frame')}.")
        if self.held_out and (names := [video.name for video in videos if not video.held_out_frames]):
            notes.append(f"Too short to have a held-out frame: {format_list(names, 5)}.")
        if self.held_out and (count := sum(len(video.frames) - len(video.scene_frames) for video in videos)):
            notes.append(f"Not counted as positions (no ground-truth pose or depth): {format_count(count, 'frame')}.")
        return notes + self._list_partial_split_notes()

    def _list_partial_split_notes(self) -> list[str]:
        """Return a note if the splits' patterns match frames of published videos that are not scored."""
        splits = {name: self.selection.split_patterns[name] for name in sorted(self.selection.splits)}
        published_counts, scored_counts = [], []
        is_partial = False
        for published_video in list_expected_videos(self.manifest, splits):
            all_frames = range(published_video.published_frame_count or 0)
            split_ranges = assign_splits(published_video, splits)
            frames = [frame for split_range in split_ranges for frame in split_range.select_frames(all_frames)]
            video = self.videos.get(published_video.name)
            scored_count = 0
            if video:
                scored_count = len(video.scene_frames if self.held_out else video.depth_frames or video.frames)
            is_partial |= scored_count < sum(frame % self.step == 0 for frame in frames)
            published_counts.append(len(frames))
            scored_counts.append(scored_count)
        if not is_partial:
            return []
        return [
            f"{'Selected' if self.held_out else 'Scored'} {sum(map(bool, scored_counts))} of the "
            f"{format_count(len(published_counts), 'C3VD video')} and "
            f"{sum(scored_counts):,} of the {format_count(sum(published_counts), 'frame')} that the patterns of "
            f"split {'+'.join(splits)!r} match."
        ]


def _is_training_split(split: str) -> bool:
    return "train" in split.lower()  # also a user's names, such as training or pretrain


def _join_adjacent_ranges(subset: VideoSubset) -> VideoSubset:
    """Join segments that only a range's end separates, so that the same frames give the same `temporal` pairs."""
    runs: list[list[int]] = []
    for segment in subset.segments:
        if runs and segment[0] == runs[-1][-1] + 1:
            runs[-1] += segment
        else:
            runs.append(list(segment))
    segments = [segment for run in runs for segment in split_into_segments(run, subset.video.entry.jumps)]
    return VideoSubset(subset.video, segments)
