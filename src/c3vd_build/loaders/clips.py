"""The loader of clips, whose frames are selected by stride, baseline or covisibility."""

import os
from collections.abc import Iterable

import numpy as np

from c3vd_build.config.loader import Configs
from c3vd_build.config.options import Size
from c3vd_build.core.triplet_sampler import compute_clip_lengths
from c3vd_build.errors import BadSettings
from c3vd_build.loaders.base import check_spacing_arguments, find_baseline_neighbors, parse_positive_int
from c3vd_build.loaders.covisibility import find_covisible_frames, parse_covisibility_bounds
from c3vd_build.loaders.frames import FrameLoader
from c3vd_build.loaders.items import ClipItem
from c3vd_build.loaders.reader import Names, VideoSubset
from c3vd_build.loaders.video import StoredVideo
from c3vd_build.storage.schema import Row

_UNSTACKED_COLUMNS = frozenset({"dataset_name", "sequence", "K", "source_fps", "filled"})  # constant within a clip


class ClipDataset(FrameLoader[ClipItem]):
    """A map-style dataset of clips of `length` frames, from every possible first frame.

    Each item is a `ClipItem`. One of `stride`, `baseline_mm` and `covisibility` selects each next frame.
    No clip spans a pose discontinuity or the end of a frame range.

    Args:
        path_or_repo_id: The directory of a built dataset, USER/NAME or hf://datasets/USER/NAME[@REVISION].
        split: A split name, a list of names, or None for all splits.
        length: The number of frames in a clip.
        stride: The interval between a clip's frames, in source frames. The default is the config's, else the build's.
        baseline_mm: Each next frame is the first whose camera is at least this many millimeters from its predecessor's.
        covisibility: (low, high), from 0 to 1. Each next frame is the first whose covisibility with its predecessor is
            at most `high`, and a clip with a step under `low` is dropped. Covisibility is the fraction of a frame's
            valid pixels that the other frame sees, in the direction in which it is smaller. The first call reads every
            depth image, and caches the result in $XDG_CACHE_HOME/c3vd-build, by default ~/.cache/c3vd-build.
        videos: Patterns that select videos within the split. NAME:FIRST-LAST selects a frame range.
        config: Configs whose splits, `include`, `exclude`, stride, step and `min_motion` replace the build's.
            A warning lists the settings that only a build can apply.
        columns: The arrays to load, as for `FrameDataset`.
        require: The labels that every frame of a clip must have: any of "depth", "occlusion" and "pose".
        size: N or (width, height), in pixels, to resize the images and `K` to. Without `crop`, they are stretched.
        crop: Whether to fill `size` by scaling and a center crop, with square pixels.
        revision: A branch, tag or commit on the Hub.

    Attributes:
        index: The (sequence, index of the first frame) of each clip.

    Raises:
        BadSettings: An argument is invalid, or no clip satisfies the arguments.
        C3VDError: The dataset is missing, corrupt, unreachable or being changed, or `videos` matches no video.
    """

    def __init__(
        self,
        path_or_repo_id: str | os.PathLike[str],
        split: Names = "train",
        *,
        length: int = 8,
        stride: int | None = None,
        baseline_mm: float | None = None,
        covisibility: tuple[float, float] | None = None,
        videos: Names = None,
        config: Configs = None,
        columns: Iterable[str] | None = None,
        require: Names = None,
        size: Size | None = None,
        crop: bool = False,
        revision: str | None = None,
    ) -> None:
        check_spacing_arguments(stride=stride, baseline_mm=baseline_mm, covisibility=covisibility)
        self._length = parse_positive_int(length, "length")
        bounds = None if covisibility is None else parse_covisibility_bounds(covisibility)
        super().__init__(
            path_or_repo_id,
            split,
            videos=videos,
            config=config,
            require=require,
            size=size,
            crop=crop,
            revision=revision,
            stride=stride,
        )
        self._select_columns(columns)  # before the slow search, so that an invalid argument fails immediately

        # By video, the frame that follows each frame in a clip.
        self._next_frames: dict[str, dict[int, int]]
        if bounds:
            spacing = f"covisibility={bounds}"
            hint = "Decrease the length, or widen the covisibility bounds. Only frames with depth and a pose are used."
            views = {name: self._get_view(video) for name, video in self._videos.items()}
            self._next_frames = find_covisible_frames(self._subsets, views, bounds)
        elif baseline_mm is not None:
            spacing = f"baseline_mm={baseline_mm}"
            hint = "Decrease the length or baseline_mm. Only frames with a pose are used."
            self._next_frames = {
                subset.video.name: find_baseline_neighbors(subset, baseline_mm, direction=1) for subset in self._subsets
            }
        else:
            stride = self._sampling.stride or self._get_default_stride()
            spacing = f"stride={stride}"
            hint = "Decrease the length, or choose another stride."
            self._next_frames = {subset.video.name: _find_frames_at_stride(subset, stride) for subset in self._subsets}

        self.index = []
        max_length = 0
        for video_name, video in self._videos.items():
            max_lengths = self._compute_max_lengths(video)
            max_length = max([max_length, *max_lengths.values()])
            for frame in self._list_start_frames(video):
                if max_lengths.get(frame, 0) >= self._length:
                    self.index.append((video_name, frame))
        if not max_length:
            raise self._create_missing_labels_error("frame")
        if not self.index:
            raise self._create_no_clip_error(spacing, max_length, hint)
        clips = (self._list_clip_frames(video_name, first_frame) for video_name, first_frame in self.index)
        self._set_cache_capacity(max(frames[-1] - frames[0] for frames in clips) + 2, self._columns)

    def _load_item(self, item_index: int) -> Row:
        video_name, first_frame = self.index[item_index]
        frame_items = [self._load_frame(video_name, frame) for frame in self._list_clip_frames(video_name, first_frame)]
        clip = frame_items[0]
        for column in clip.keys() - _UNSTACKED_COLUMNS:
            clip[column] = np.stack([frame_item[column] for frame_item in frame_items])
        return clip

    def _list_clip_frames(self, video_name: str, first_frame: int) -> list[int]:
        next_frames = self._next_frames[video_name]
        frames = [first_frame]
        for _ in range(self._length - 1):
            frames.append(next_frames[frames[-1]])
        return frames

    def _get_default_stride(self) -> int:
        """Return the build's stride, or its step if a frames layout does not store frames at that stride."""
        settings = self._settings
        if settings.layout == "frames" and settings.stride % settings.step != 0:
            return settings.step
        return settings.stride

    def _compute_max_lengths(self, video: StoredVideo) -> dict[int, int]:
        """Return the length of the longest clip that starts at each frame."""
        min_motion_mm = self._sampling.min_motion_mm or 0
        trajectory = video.trajectory if min_motion_mm else None  # the property reads a file
        selected_frames = sorted(frame for frames in self._list_frames_by_range(video) for frame in frames)
        frames = [frame for frame in selected_frames if self._has_required_labels(video, frame)]
        return compute_clip_lengths(frames, self._next_frames[video.name], trajectory, min_motion_mm)

    def _create_no_clip_error(self, spacing: str, max_length: int, hint: str) -> BadSettings:
        constraints = [f"length={self._length}", spacing]
        if self._required_labels:
            constraints.append(f"require={self._required_labels}")
        if self._sampling.min_motion_mm:
            constraints.append(f"min_motion={self._sampling.min_motion_mm}")
        return BadSettings(
            f"No clip in {self._format_splits()} satisfies {', '.join(constraints)}: "
            f"the longest clip has length={max_length}.",
            hint,
        )


def _find_frames_at_stride(subset: VideoSubset, stride: int) -> dict[int, int]:
    """Map each frame to the frame `stride` later, unless that is beyond the end of its segment."""
    return {frame: frame + stride for segment in subset.segments for frame in segment if frame + stride <= segment[-1]}
