"""The loader of triplets, at any stride or baseline that the stored frames allow."""

import logging
import os
import warnings
from collections.abc import Iterable

import numpy as np

from c3vd_build.catalog.modalities import DEPTH, MODALITIES
from c3vd_build.config.loader import Configs
from c3vd_build.config.options import DEFAULT_STRIDE, Size
from c3vd_build.core.pose_composer import compose_triplet_poses
from c3vd_build.core.triplet_sampler import (
    Triplet,
    filter_by_min_motion,
    find_valid_strides,
    sample_triplets,
    spans_discontinuity,
)
from c3vd_build.core.warping import Reprojection
from c3vd_build.errors import BadSettings
from c3vd_build.loaders.base import (
    Loader,
    check_spacing_arguments,
    find_baseline_neighbors,
    is_at_least,
    round_to_float32,
    select_columns,
)
from c3vd_build.loaders.items import (
    DERIVED_FRAME_COLUMNS,
    DERIVED_TRIPLET_COLUMNS,
    SIDES,
    TripletItem,
    convert_poses_to_matrices,
)
from c3vd_build.loaders.reader import Names, VideoSubset
from c3vd_build.loaders.video import StoredVideo
from c3vd_build.storage.schema import COLUMN_TYPES, Row, build_triplet_values, get_triplet_image_keys
from c3vd_build.utils.text import format_list
from c3vd_build.utils.types import Array

_logger = logging.getLogger(__name__)

_STORED_COLUMNS = list(get_triplet_image_keys(0, 0, 0))
_COLUMN_ORDER = [*COLUMN_TYPES["triplets"], *DERIVED_TRIPLET_COLUMNS]


class TripletDataset(Loader[TripletItem]):
    """A map-style dataset of center frames with a previous and a next neighbor; by default, the build's rows.

    Each item is a `TripletItem`, in the format of `decode_row`. No triplet spans a pose discontinuity or the end of a
    frame range.

    Args:
        path_or_repo_id: The directory of a built dataset, USER/NAME or hf://datasets/USER/NAME[@REVISION].
        split: A split name, a list of names, or None for all splits.
        stride: The interval between the center frame and each neighbor, in source frames. The default is the config's,
            else the build's. The build's step and `min_motion` apply only at the build's stride.
        min_motion: The minimum camera translation to each neighbor, in millimeters. Other triplets are dropped.
        size: N or (width, height), in pixels, to resize the images and `K` to. Without `crop`, they are stretched.
        crop: Whether to fill `size` by scaling and a center crop, with square pixels.
        baseline_mm: An alternative to `stride`: each neighbor is the nearest frame whose camera is at least this many
            millimeters from the center frame's.
        videos: Patterns that select videos within the split. NAME:FIRST-LAST selects a frame range.
        config: Configs whose splits, `include`, `exclude`, stride, step and `min_motion` replace the build's.
            A warning lists the settings that only a build can apply.
        columns: Any of the per-pixel arrays of `TripletItem`. The default is the stored ones: "rgb_prev", "rgb_curr",
            "rgb_next", "depth" and "occlusion". "depth" and "points" imply "valid".
        require: The labels that a triplet must have: "depth" and "occlusion" of its center frame, and "pose" of all
            three frames.
        revision: A branch, tag or commit on the Hub.

    Attributes:
        index: The (sequence, index of the center frame) of each triplet.

    Raises:
        BadSettings: An argument is invalid, or no triplet satisfies the arguments.
        C3VDError: The dataset is missing, corrupt, unreachable or being changed, or `videos` matches no video.
    """

    def __init__(
        self,
        path_or_repo_id: str | os.PathLike[str],
        split: Names = "train",
        stride: int | None = None,
        min_motion: float | None = None,
        size: Size | None = None,
        *,
        crop: bool = False,
        baseline_mm: float | None = None,
        videos: Names = None,
        config: Configs = None,
        columns: Iterable[str] | None = None,
        require: Names = None,
        revision: str | None = None,
    ) -> None:
        check_spacing_arguments(stride=stride, baseline_mm=baseline_mm)
        if min_motion is not None and not is_at_least(min_motion, 0):
            raise BadSettings(f"Invalid min_motion={min_motion!r}: expected a distance >= 0, in millimeters.")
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
        self._columns = select_columns(columns, _STORED_COLUMNS, DERIVED_TRIPLET_COLUMNS, COLUMN_TYPES["triplets"])
        self._triplets = [
            (video.name, (prev_frame, center_frame, next_frame))
            for video, triplets in self._sample_videos(baseline_mm, min_motion)
            for prev_frame, center_frame, next_frame in triplets
            if self._has_required_labels(video, center_frame, prev_frame, next_frame)
        ]
        if not self._triplets:
            raise self._create_missing_labels_error("triplet")
        self.index = [(video_name, center_frame) for video_name, (_, center_frame, _) in self._triplets]
        max_span = max(next_frame - prev_frame for _, (prev_frame, _, next_frame) in self._triplets)
        self._set_cache_capacity(max_span + 1, self._columns)

    def _sample_videos(
        self, baseline_mm: float | None, min_motion_mm: float | None
    ) -> list[tuple[StoredVideo, list[Triplet]]]:
        """Return each video with its triplets at the stride or baseline, filtered by the minimum motion."""
        if min_motion_mm is None:
            min_motion_mm = self._sampling.min_motion_mm
        if min_motion_mm is None:
            is_build_stride = baseline_mm is None and self._sampling.stride in (None, self._settings.stride)
            min_motion_mm = self._settings.min_motion if is_build_stride else 0

        stride = None
        if baseline_mm is None:
            stride = self._sampling.stride or self._get_default_stride()
            samples = [
                (subset.video, self._sample_at_stride(subset, stride, min_motion_mm)) for subset in self._subsets
            ]
        else:
            samples = [(subset.video, _sample_at_baseline(subset, baseline_mm)) for subset in self._subsets]
        _logger.debug(
            "Sampling triplets: stride=%s, baseline_mm=%s, min_motion_mm=%s", stride, baseline_mm, min_motion_mm
        )
        if not any(triplets for _, triplets in samples):
            raise self._create_no_triplet_error(stride, baseline_mm)

        if min_motion_mm > 0:  # otherwise the trajectories need not be read
            samples = [
                (video, filter_by_min_motion(triplets, video.trajectory, min_motion_mm)) for video, triplets in samples
            ]
        if not any(triplets for _, triplets in samples):
            raise BadSettings(
                f"No triplet in {self._format_splits()} satisfies min_motion={min_motion_mm} (mm).",
                "Decrease min_motion, or increase the stride.",
            )
        return samples

    def _get_default_stride(self) -> int:
        """Return the build's stride, or with a warning its step if a frames layout has a step but no stride."""
        settings = self._settings
        if settings.layout == "triplets" or settings.stride != DEFAULT_STRIDE or settings.step == 1:
            return settings.stride
        warnings.warn(
            f"Using stride={settings.step}, because the stored frames are {settings.step} source frames apart; "
            f"the triplets layout would have stride={settings.stride}. Pass stride= to suppress this warning.",
            stacklevel=4,
        )
        return settings.step

    def _sample_at_stride(self, subset: VideoSubset, stride: int, min_motion_mm: float) -> list[Triplet]:
        """Return the triplets that a build would sample and whose frames are stored, before the motion filter."""
        video = subset.video
        settings = self._settings
        matches_rows = settings.layout == "triplets" and stride == settings.stride and self._sampling.step is None
        if not matches_rows:
            step = self._sampling.step or 1
            center_frames = video.labeled_frames
        elif min_motion_mm >= settings.min_motion:
            step = 1
            center_frames = set(video.row_frames)
        else:  # a row that the build dropped is restored if its frames are stored as neighbors in other rows
            step = settings.step
            center_frames = video.labeled_frames
        triplets = [
            triplet
            for frames in self._list_frames_by_range(video)
            for triplet in sample_triplets(frames, stride, step)
            if triplet[1] in center_frames
        ]
        discontinuities = sorted(video.entry.jumps)
        if not discontinuities:
            return triplets
        return [triplet for triplet in triplets if not spans_discontinuity(triplet, discontinuities)]

    def _create_no_triplet_error(self, stride: int | None, baseline_mm: float | None) -> BadSettings:
        if baseline_mm is not None:
            return BadSettings(
                f"No frame in {self._format_splits()} has a posed neighbor at baseline_mm={baseline_mm} on both sides.",
                "Decrease baseline_mm.",
            )
        valid_strides: set[int] = set()
        for subset in self._subsets:
            for segment in subset.segments:
                valid_strides |= find_valid_strides(subset.video.labeled_frames.intersection(segment), segment)
        alternatives = format_list(sorted(valid_strides - {stride}), 30) or "none"
        return BadSettings(
            f"No triplet in {self._format_splits()} has stride={stride}.", f"Available strides: {alternatives}."
        )

    def _load_item(self, item_index: int) -> Row:
        video_name, (prev_frame, center_frame, next_frame) = self._triplets[item_index]
        video = self._videos[video_name]
        poses = compose_triplet_poses(video.trajectory, prev_frame, center_frame, next_frame)
        values = build_triplet_values((prev_frame, center_frame, next_frame), poses, self._settings.source_fps)
        item = convert_poses_to_matrices(values)
        item |= {column: round_to_float32(item[column]) for column in ("source_fps", "target_fps")}
        item |= self._build_common_columns(video, center_frame)

        # Map each triplet column to the single-frame column and the frame that it comes from.
        image_keys = get_triplet_image_keys(prev_frame, center_frame, next_frame)
        sources = {column: (MODALITIES[name].column, frame) for column, (name, frame) in image_keys.items()}
        sources |= {column: (column, center_frame) for column in DERIVED_FRAME_COLUMNS}
        sources |= {"depth_prev": (DEPTH.column, prev_frame), "depth_next": (DEPTH.column, next_frame)}
        for column in self._columns:
            if column in sources:
                item[column] = self._get_array(video, *sources[column]).copy()
        for side in SIDES:
            item |= self._compute_correspondences(video, item, side)
        return {column: item[column] for column in _COLUMN_ORDER if column in item}

    def _compute_correspondences(self, video: StoredVideo, item: Row, side: str) -> dict[str, Array]:
        """Return the requested flow and covisibility columns for the neighbor on `side`."""
        flow_column, covisibility_column = f"flow_{side}", f"covisible_{side}"
        if flow_column not in self._columns and covisibility_column not in self._columns:
            return {}
        depth = self._get_array(video, DEPTH.column, item["frame_idx"])
        if not item["has_pose"]:
            depth = np.zeros_like(depth)  # otherwise the identity pose would report a stationary camera
        reprojection = Reprojection(self.camera(video.name), depth, item[f"pose_curr2{side}"])
        arrays = {}
        if flow_column in self._columns:
            arrays[flow_column] = reprojection.compute_flow()
        if covisibility_column in self._columns:
            neighbor_depth = self._get_array(video, DEPTH.column, item[f"frame_idx_{side}"])
            arrays[covisibility_column] = reprojection.compute_covisibility(neighbor_depth)
        return arrays


def _sample_at_baseline(subset: VideoSubset, baseline_mm: float) -> list[Triplet]:
    """Return the triplets whose neighbors are the nearest frames at least `baseline_mm` from the center frame."""
    prev_frames, next_frames = (find_baseline_neighbors(subset, baseline_mm, direction) for direction in (-1, 1))
    center_frames = subset.video.labeled_frames.intersection(prev_frames, next_frames)
    return [(prev_frames[frame], frame, next_frames[frame]) for frame in subset.frames if frame in center_frames]
