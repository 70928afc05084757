"""The loader of single frames, and the base class that it shares with the loader of clips."""

import os
import warnings
from collections.abc import Iterable, Mapping
from typing import Any

from c3vd_build.config.loader import Configs
from c3vd_build.config.options import Size
from c3vd_build.core.triplet_sampler import sample_frames
from c3vd_build.loaders.base import Loader, round_to_float32, select_columns
from c3vd_build.loaders.items import DERIVED_FRAME_COLUMNS, FrameItem, convert_poses_to_matrices
from c3vd_build.loaders.reader import Names
from c3vd_build.loaders.video import StoredVideo
from c3vd_build.storage.schema import COLUMN_TYPES, Row, build_frame_values, get_frame_image_keys

_STORED_COLUMNS = list(get_frame_image_keys(0))
_COLUMN_ORDER = [*COLUMN_TYPES["frames"], *DERIVED_FRAME_COLUMNS]


class FrameLoader[Item: Mapping[str, Any]](Loader[Item]):
    """The base class of the loaders whose items consist of whole frames."""

    def _select_columns(self, columns: Iterable[str] | None) -> None:
        self._columns = select_columns(columns, _STORED_COLUMNS, DERIVED_FRAME_COLUMNS, COLUMN_TYPES["frames"])

    def _list_start_frames(self, video: StoredVideo) -> list[int]:
        """Return the frames at which an item may start: all of them, unless a config sets a step."""
        step = self._sampling.step or 1
        return [frame for frames in self._list_frames_by_range(video) for frame in sample_frames(frames, step)]

    def _load_frame(self, video_name: str, frame: int) -> Row:
        """Return the columns of one frame. Its arrays are shared with the array cache."""
        video = self._videos[video_name]
        values = build_frame_values(frame, round_to_float32(self._settings.source_fps), video.trajectory)
        item = convert_poses_to_matrices(values) | self._build_common_columns(video, frame)
        item |= {column: self._get_array(video, column, frame) for column in self._columns}
        return {column: item[column] for column in _COLUMN_ORDER if column in item}


class FrameDataset(FrameLoader[FrameItem]):
    """A map-style dataset of every stored frame of a split, with its labels and its camera-to-world pose.

    Each item is a `FrameItem`. The dataset can be pickled, and passed to a PyTorch DataLoader.

    Args:
        path_or_repo_id: The directory of a built dataset, USER/NAME or hf://datasets/USER/NAME[@REVISION].
        split: A split name, a list of names, or None for all splits.
        videos: Patterns that select videos within the split. NAME:FIRST-LAST selects a frame range.
        config: Configs whose splits, `include`, `exclude`, stride, step and `min_motion` replace the build's.
            A warning lists the settings that only a build can apply.
        columns: The arrays to load: any of "rgb", "depth", "occlusion", "valid", "normals", "points" and "filled".
            The default is the first three, which are stored. "depth" and "points" imply "valid".
        require: The labels that an item must have to be included: any of "depth", "occlusion" and "pose".
        size: N or (width, height), in pixels, to resize the images and `K` to. Without `crop`, they are stretched.
        crop: Whether to fill `size` by scaling and a center crop, with square pixels.
        revision: A branch, tag or commit on the Hub.

    Attributes:
        index: The (sequence, frame index) of each item.

    Raises:
        BadSettings: An argument is invalid, or no frame satisfies the arguments.
        C3VDError: The dataset is missing, corrupt, unreachable or being changed, or `videos` matches no video.
    """

    def __init__(
        self,
        path_or_repo_id: str | os.PathLike[str],
        split: Names = "train",
        *,
        videos: Names = None,
        config: Configs = None,
        columns: Iterable[str] | None = None,
        require: Names = None,
        size: Size | None = None,
        crop: bool = False,
        revision: str | None = None,
    ) -> None:
        super().__init__(
            path_or_repo_id,
            split,
            videos=videos,
            config=config,
            require=require,
            size=size,
            crop=crop,
            revision=revision,
        )
        if self._sampling.min_motion_mm:
            warnings.warn(
                f"FrameDataset ignores the config's min_motion={self._sampling.min_motion_mm}, "
                "which applies only to triplets and clips.",
                stacklevel=2,
            )
        self._select_columns(columns)
        self._set_cache_capacity(1, self._columns)
        self.index = [
            (video_name, frame)
            for video_name, video in self._videos.items()
            for frame in self._list_start_frames(video)
            if self._has_required_labels(video, frame)
        ]
        if not self.index:
            raise self._create_missing_labels_error("frame")

    def _load_item(self, item_index: int) -> Row:
        item = self._load_frame(*self.index[item_index])
        self._array_cache.clear()  # no other item needs these arrays, so this one takes them without a copy
        return item
