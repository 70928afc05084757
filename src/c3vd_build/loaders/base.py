"""The base class of the loaders, and the resolution of their arguments against configs and the stored settings."""

import logging
import operator
import os
import warnings
from abc import ABC, abstractmethod
from collections import OrderedDict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, cast, overload

import numpy as np
from msgspec.structs import replace

from c3vd_build.catalog.colonoscope import create_field_mask
from c3vd_build.catalog.modalities import COLOR, DEPTH, LABEL_MODALITIES, OCCLUSION
from c3vd_build.catalog.videos import parse_video_name
from c3vd_build.config.loader import Configs, MergedConfig, merge_configs
from c3vd_build.config.options import DatasetSettings, Size
from c3vd_build.core.cameras import Camera, MirroredCamera
from c3vd_build.core.triplet_sampler import compute_frame_spacing, compute_sampled_spacing, find_neighbors_at_baseline
from c3vd_build.core.warping import compute_normals, compute_points
from c3vd_build.errors import BadSettings, format_option
from c3vd_build.loaders.items import STORED_MODALITIES, ItemView, parse_item_size
from c3vd_build.loaders.reader import Names, VideoSubset, open_selection
from c3vd_build.loaders.transforms import MIRRORED_SUFFIX
from c3vd_build.loaders.video import StoredVideo
from c3vd_build.storage.manifest import Manifest
from c3vd_build.storage.mesh import Mesh
from c3vd_build.storage.schema import Row
from c3vd_build.utils.text import format_count, format_list, format_ranges
from c3vd_build.utils.types import Array

_logger = logging.getLogger(__name__)

_POSE = "pose"
_MAX_CACHED_PIXELS = 256 * 512 * 512  # about 250 MB per process
_BUILD_ONLY_SETTINGS = ("view", "size", "fov", "source_fps")
_BUILD_ONLY_OVERRIDES = ("intrinsics", "first_frame")


class Loader[Item: Mapping[str, Any]](ABC):
    """A map-style dataset, with the length and random access that a PyTorch DataLoader requires.

    Attributes:
        index: The (sequence, frame index) of each item.
    """

    index: list[tuple[str, int]]

    def __init__(
        self,
        path_or_repo_id: str | os.PathLike[str],
        split: Names,
        *,
        videos: Names,
        config: Configs,
        require: Names,
        size: Size | None,
        crop: bool,
        revision: str | None,
        stride: int | None = None,
    ) -> None:
        self._location = os.fspath(path_or_repo_id)
        self._revision = revision
        self._size = parse_item_size(size, crop)
        self._crop = bool(crop)
        self._required_labels = _parse_required_labels(require)
        reader, selection = open_selection(path_or_repo_id, revision, split, videos, config)
        self._sampling = _resolve_sampling(reader.manifest, config, stride, is_resized=size is not None)
        for note in (*selection.notes, *self._sampling.notes):
            warnings.warn(note, stacklevel=3)
        self._settings = reader.manifest.settings
        self._splits = selection.splits
        self._ranges = selection.ranges
        self._hub_cache = reader.hub_cache
        self._remote_paths = reader.list_files(selection) if reader.hub_cache else []
        self._subsets = reader.open_videos(selection, fetch_shards=False)
        self._videos = {subset.video.name: subset.video for subset in self._subsets}
        self._array_cache: OrderedDict[tuple[str, str, int], Array] = OrderedDict()  # least recently used first
        self._max_cached_arrays = 0

    def __repr__(self) -> str:
        dataset = f"{self._location!r} at revision {self._revision!r}" if self._revision else repr(self._location)
        item_count = format_count(len(self), "item")
        return f"<{type(self).__name__} of {dataset}, {self._format_splits()}, {item_count}>"

    def __len__(self) -> int:
        return len(self.index)

    def __iter__(self) -> Iterator[Item]:
        return (self[item_index] for item_index in range(len(self)))

    @overload
    def __getitem__(self, index: int) -> Item: ...

    @overload
    def __getitem__(self, index: slice) -> list[Item]: ...

    def __getitem__(self, index: int | slice) -> Item | list[Item]:
        """Return one item, or a list of items for a slice. The caller may modify the arrays.

        Raises:
            IndexError: `index` is out of range.
            TypeError: `index` is neither an integer nor a slice.
            C3VDError: A shard is corrupt, was replaced while the dataset was open, or cannot be downloaded.
        """
        item_indices = range(len(self))
        if isinstance(index, slice):
            return [self[item_index] for item_index in item_indices[index]]
        try:
            item_index = item_indices[operator.index(index)]
        except TypeError:
            raise TypeError(f"Invalid index {index!r}: expected an integer or a slice.") from None
        except IndexError:
            raise IndexError(f"Index {index} is out of range for a dataset of length {len(self)}.") from None
        return cast(Item, self._load_item(item_index))

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_array_cache": OrderedDict()}

    def get_item(self, sequence: str, frame_idx: int) -> Item:
        """Return the item that `index` lists as (sequence, frame_idx).

        Args:
            sequence: The name of a video.
            frame_idx: The source index of the frame, of a clip's first frame, or of a triplet's center frame.

        Raises:
            BadSettings: `sequence` is not a selected video, or it has no item at `frame_idx`.
        """
        video_name = self._get_video(sequence).name
        try:
            item_index = self.index.index((video_name, operator.index(frame_idx)))
        except TypeError, ValueError:
            frames = format_ranges(frame for name, frame in self.index if name == video_name)
            raise BadSettings(
                f"Invalid frame_idx={frame_idx!r}: {video_name} has no item at that frame.",
                f"Available frames: {format_list(frames.split(', ')) or 'none'}.",
            ) from None
        return self[item_index]

    def camera(self, sequence: str) -> Camera:
        """Return the camera of a video at the item size and crop, with `rays(u, v)` and `project(x, y, z)`.

        It does not apply to an augmented item, whose camera is its `K`.

        Args:
            sequence: An item's `sequence`. That of a flipped fisheye item selects the mirrored camera.

        Returns:
            A camera whose `rays` maps pixel coordinates to ray directions (x right, y down, z forward), and whose
            `project` maps points in camera coordinates to pixel coordinates.

        Raises:
            BadSettings: `sequence` is not a selected video.
        """
        camera = self._get_view(self._get_video(sequence.removesuffix(MIRRORED_SUFFIX))).camera
        return MirroredCamera(camera) if sequence.endswith(MIRRORED_SUFFIX) else camera

    def fetch(self) -> None:
        """Download the selected shards and meshes from the Hub, so that the loader then works offline.

        Without this call, each file is downloaded when it is first read. For a local dataset it does nothing.

        Raises:
            C3VDError: A download failed, or the repository lacks a file that its manifest lists.
        """
        if self._hub_cache is None:
            return
        from tqdm.auto import tqdm  # slow to import

        mesh_paths = [video.entry.mesh.path for video in self._videos.values() if video.entry.mesh]
        missing_paths = [path for path in self._remote_paths + mesh_paths if not self._hub_cache.is_cached(path)]
        description = f"Fetching {' and '.join(self._splits)}"
        with tqdm(desc=description, total=len(missing_paths), unit="file", disable=not missing_paths) as progress_bar:
            for _ in self._hub_cache.download_files(missing_paths):
                progress_bar.update()

    def mesh(self, sequence: str) -> Mesh:
        """Read the ground-truth surface of a registered video. The result is not cached.

        Args:
            sequence: An item's `sequence`.

        Returns:
            The coverage mesh. Its vertices are N x 3, in meters, in the world coordinates of the video's poses.

        Raises:
            BadSettings: `sequence` is not a selected video, or is that of a flipped fisheye item.
            C3VDError: The video has no mesh, or its file is corrupt or cannot be downloaded.
        """
        if sequence.endswith(MIRRORED_SUFFIX):
            original_sequence = sequence.removesuffix(MIRRORED_SUFFIX)
            raise BadSettings(
                f"Invalid sequence={sequence!r}: there is no mirrored mesh.", f"Pass sequence={original_sequence!r}."
            )
        return self._get_video(sequence).read_mesh()

    @abstractmethod
    def _load_item(self, item_index: int) -> Row: ...

    def _get_video(self, sequence: str) -> StoredVideo:
        video = self._videos.get(parse_video_name(sequence).name)
        if video is None:
            raise BadSettings(
                f"Invalid sequence={sequence!r}: expected one of the selected videos: {format_list(self._videos)}."
            )
        return video

    def _get_view(self, video: StoredVideo) -> ItemView:
        return ItemView(video.camera_setup, self._size, self._crop)

    def _list_frames_by_range(self, video: StoredVideo) -> list[list[int]]:
        """Return the stored frames of each selected range. Steps count through a range, across discontinuities."""
        return [frame_range.select_frames(video.frames) for frame_range in self._ranges[video.name]]

    def _has_required_labels(self, video: StoredVideo, frame: int, *neighbor_frames: int) -> bool:
        """Return whether `frame` satisfies `require`. A required pose applies to `neighbor_frames` too."""
        if _POSE in self._required_labels and not video.has_pose(frame, *neighbor_frames):
            return False
        return all(video.has_image(STORED_MODALITIES[name], frame) for name in self._required_labels if name != _POSE)

    def _format_splits(self) -> str:
        noun = "split" if len(self._splits) == 1 else "splits"
        return f"{noun} {format_list(map(repr, self._splits))}"

    def _create_missing_labels_error(self, item_noun: str) -> BadSettings:
        return BadSettings(
            f"No {item_noun} in {self._format_splits()} satisfies require={self._required_labels}.",
            "Require fewer labels.",
        )

    def _build_common_columns(self, video: StoredVideo, frame: int) -> Row:
        """Return the columns that frames, clips and triplets all have."""
        return {
            "dataset_name": video.entry.release.dataset_name,
            "sequence": video.name,
            "K": self._get_view(video).resizer.K.copy(),
            **{f"has_{modality.column}": video.has_image(modality, frame) for modality in LABEL_MODALITIES},
        }

    def _set_cache_capacity(self, frame_count: int, columns: Sequence[str]) -> None:
        """Cache the arrays of `frame_count` frames, so that sequential reading decodes each frame once."""
        self._max_cached_arrays = frame_count * (len(columns) + 1)  # derived arrays also need the depth

    def _get_array(self, video: StoredVideo, column: str, frame: int) -> Array:
        """Return a stored or derived array of `frame`. It may be cached, so an item must copy it."""
        if column == "filled":
            return _get_filled_mask(self._get_view(video)).copy()
        if column == "valid":
            return self._get_array(video, DEPTH.column, frame) > 0
        key = (video.name, column, frame)
        array = self._array_cache.pop(key, None)
        if array is None:
            array = self._load_array(video, column, frame)
        self._array_cache[key] = array
        height, width = array.shape[:2]
        capacity = min(self._max_cached_arrays, _MAX_CACHED_PIXELS // (width * height))
        while len(self._array_cache) > capacity:
            self._array_cache.popitem(last=False)
        return array

    def _load_array(self, video: StoredVideo, column: str, frame: int) -> Array:
        if column == "normals":
            return compute_normals(self.camera(video.name), self._get_array(video, DEPTH.column, frame))
        if column == "points":
            return compute_points(self.camera(video.name), self._get_array(video, DEPTH.column, frame))
        modality = STORED_MODALITIES[column]
        pixels = video.read_pixels(modality, frame) if video.has_image(modality, frame) else None
        return self._get_view(video).resizer.convert_image(modality, pixels)


def select_columns(
    columns: Iterable[str] | None,
    stored_columns: Sequence[str],
    derived_columns: Sequence[str],
    row_columns: Iterable[str],
) -> list[str]:
    """Return the array columns to load, by default `stored_columns`. "depth" and "points" imply "valid".

    The other `row_columns` are accepted but not returned, because every item has them.
    """
    if columns is None:
        columns = stored_columns
    requested_columns = [columns] if isinstance(columns, str) else list(columns)
    array_columns = [*stored_columns, *derived_columns]
    known_columns = [*array_columns, *row_columns]
    for column in requested_columns:
        if column not in known_columns:
            raise BadSettings(
                f"Unknown column {column!r} in columns=: expected any of {format_list(array_columns, 30)}."
            )
    if DEPTH.column in requested_columns or "points" in requested_columns:
        requested_columns.append("valid")
    return [column for column in array_columns if column in requested_columns]


def check_spacing_arguments(**arguments: Any) -> None:
    """Raise BadSettings if more than one of `arguments` is set, or `baseline_mm` is not a positive number."""
    assignments = [f"{name}={value!r}" for name, value in arguments.items() if value is not None]
    if len(assignments) > 1:
        raise BadSettings(f"{' and '.join(assignments)} are mutually exclusive.", "Pass only one of them.")
    baseline_mm = arguments["baseline_mm"]
    if baseline_mm is not None and not (is_at_least(baseline_mm, 0) and baseline_mm != 0):
        raise BadSettings(f"Invalid baseline_mm={baseline_mm!r}: expected a number > 0.")


def find_baseline_neighbors(subset: VideoSubset, baseline_mm: float, direction: int) -> dict[int, int]:
    """Map each frame to the nearest one of its segment, in `direction` (-1 or 1), that is `baseline_mm` away."""
    video = subset.video
    if video.trajectory is None:
        return {}
    # If the build dropped rows, the nearest such frame may not be stored. A farther frame must not replace it.
    has_dropped_rows = video.entry.rows_too_still or video.entry.rows_skipped
    spacing = compute_frame_spacing(video.frames)
    neighbors: dict[int, int] = {}
    for segment in subset.segments:
        frames = range(segment[0], segment[-1] + 1, spacing) if has_dropped_rows else segment
        neighbors |= find_neighbors_at_baseline(frames, video.trajectory, baseline_mm, direction)
    return {frame: neighbor for frame, neighbor in neighbors.items() if video.has_image(COLOR, neighbor)}


def parse_positive_int(value: Any, option_name: str) -> int:
    """Return the frame count `value` as an int. Raise BadSettings unless it is integral and at least 1."""
    if not is_at_least(value, 1) or value % 1 != 0:
        raise BadSettings(f"Invalid {format_option(option_name, value)}: expected an integer frame count >= 1.")
    return int(value)


def is_at_least(value: Any, minimum: float) -> bool:
    """Return whether `value` is one number that is >= `minimum`. It is False for NaN and for other types."""
    try:
        return bool(value >= minimum)
    except TypeError, ValueError:
        return False


def round_to_float32(frame_rate: float) -> float:
    """Round `frame_rate` to the precision in which a row stores it."""
    return float(np.float32(frame_rate))


@dataclass(frozen=True)
class _SamplingOptions:
    """The sampling that the arguments and configs request. None selects the loader's default."""

    stride: int | None
    step: int | None  # source frames between consecutive items
    min_motion_mm: float | None
    notes: list[str]


def _resolve_sampling(manifest: Manifest, config: Configs, stride: Any, *, is_resized: bool) -> _SamplingOptions:
    """Merge `stride` with the configs. Arguments take precedence, as command-line options do in a build."""
    merged_config = merge_configs(config, {})
    config_keys = merged_config.values.keys()
    stored_settings = manifest.settings
    requested_settings = replace(merged_config.settings, source_fps=stored_settings.source_fps).to_dataset_settings()

    step = requested_settings.step if "step" in config_keys else None
    if stride is not None:
        stride = parse_positive_int(stride, "stride")
    elif config_keys & {"stride", "fps"}:
        stride = requested_settings.stride
        if stride != stored_settings.stride:
            step = requested_settings.step  # as in a build, the step defaults to the stride
    if step == stored_settings.step and stride in (None, stored_settings.stride):
        step = None  # the stored rows already have this step
    min_motion_mm = requested_settings.min_motion if "min_motion" in config_keys else None
    _logger.debug("Requested sampling: stride=%s, step=%s, min_motion_mm=%s", stride, step, min_motion_mm)

    notes = []
    if descriptions := _describe_unapplied_settings(
        manifest, merged_config, step, min_motion_mm, is_resized=is_resized
    ):
        notes.append(
            f"A loader cannot apply these config settings: {', '.join(descriptions)}. "
            "To apply them, build a dataset with the config."
        )
    return _SamplingOptions(stride, step, min_motion_mm, notes)


def _describe_unapplied_settings(
    manifest: Manifest, merged_config: MergedConfig, step: int | None, min_motion_mm: float | None, *, is_resized: bool
) -> list[str]:
    """Return a description of each config setting that only a build can apply."""
    config_keys = merged_config.values.keys()
    settings = manifest.settings
    requested_options = merged_config.settings.to_dataset_settings().to_options()
    stored_options = settings.to_options()

    unapplied_keys = [
        key
        for key in _BUILD_ONLY_SETTINGS
        if key in config_keys and requested_options.get(key) != stored_options.get(key)
    ]
    if "size" in unapplied_keys and is_resized:  # the `size` argument takes precedence
        unapplied_keys.remove("size")
    if step and step % _compute_stored_spacing(settings):
        unapplied_keys.append("step")
    if min_motion_mm is not None and settings.layout == "triplets" and min_motion_mm < settings.min_motion:
        unapplied_keys.append("min_motion")
    descriptions = [
        f"{key} {requested_options.get(key)} (the dataset has {stored_options.get(key, 'none')})"
        for key in unapplied_keys
    ]

    applied_overrides = {key for video in manifest.videos.values() for key in video.overrides}
    return descriptions + [key for key in _BUILD_ONLY_OVERRIDES if key in config_keys and key not in applied_overrides]


def _compute_stored_spacing(settings: DatasetSettings) -> int:
    """Return the interval between stored frames, in source frames."""
    if settings.layout == "frames":
        return settings.step
    return compute_sampled_spacing(settings.stride, settings.step)


def _parse_required_labels(require: Names) -> list[str]:
    labels = [require] if isinstance(require, str) else list(require or ())
    known_labels = [*(modality.column for modality in LABEL_MODALITIES), _POSE]
    for label in labels:
        if label not in known_labels:
            raise BadSettings(f"Unknown label {label!r} in require=: expected any of {format_list(known_labels)}.")
    return labels


@lru_cache(maxsize=4)
def _get_filled_mask(view: ItemView) -> Array:
    mask = create_field_mask(view.camera_setup.fisheye).compute_filled_mask(view.camera_setup.camera)
    # OCCLUSION selects the resampling for masks.
    return view.resizer.convert_image(OCCLUSION, mask.view(np.uint8)) > 0
