"""Random access to the images, poses and mesh of one stored video, in either layout."""

import hashlib
import logging
import os
from collections.abc import Mapping
from functools import cached_property, lru_cache
from io import FileIO
from pathlib import Path
from typing import Any

from c3vd_build.catalog.modalities import COLOR, DEPTH, ImageKey, Modality
from c3vd_build.config.splits import SplitRange
from c3vd_build.core.poses import Trajectory
from c3vd_build.core.units import decode_depth_m
from c3vd_build.errors import CorruptDatasetError, DatasetBusyError
from c3vd_build.loaders.hub_cache import HubCache
from c3vd_build.storage import png
from c3vd_build.storage.manifest import ROWS_DIRECTORY, Manifest, Shard, VideoEntry
from c3vd_build.storage.mesh import Mesh, create_missing_mesh_error, read_mesh
from c3vd_build.storage.migrations import fill_frame_lists
from c3vd_build.storage.parquet_reader import read_image_page_index, read_span
from c3vd_build.storage.schema import get_frame_image_keys, get_triplet_image_keys
from c3vd_build.storage.trajectory import read_trajectory
from c3vd_build.utils.memory import warm_up_allocator
from c3vd_build.utils.text import parse_ranges
from c3vd_build.utils.types import Array

_logger = logging.getLogger(__name__)

_LENGTH_PREFIX_BYTES = 4  # of a Parquet BYTE_ARRAY value

_FileVersion = tuple[int, int, int]  # inode, size in bytes, modification time in ns


class StoredVideo:
    """One video of a built dataset, read by source frame index. It is cheap to pickle, and opens shards on demand.

    Args:
        root: The dataset directory.
        manifest: The dataset's manifest.
        name: The video's name in `manifest`.
        ranges: The frame ranges to read, or None for all. Only their shards need to exist.
        staged_paths: The actual path of each file that has not been moved to `root` yet, by relative path.
        hub_cache: The cache whose root is `root`, for a Hub dataset. Each file is then downloaded on first use.
        check_shards: Whether to check each local shard's size immediately, instead of on its first read.
    """

    def __init__(
        self,
        root: Path,
        manifest: Manifest,
        name: str,
        *,
        ranges: list[SplitRange] | None = None,
        staged_paths: Mapping[str, Path] | None = None,
        hub_cache: HubCache | None = None,
        check_shards: bool = True,
    ) -> None:
        self._hub_cache = hub_cache
        self._staged_paths = dict(staged_paths or {})
        self.name = name
        self.root = root
        self.settings = manifest.settings
        self.label_modalities = manifest.label_modalities
        self.entry = fill_frame_lists(manifest.videos[name], self.settings.stride, self._fetch_file)
        self.camera_setup = manifest.cameras[self.entry.camera]
        self.camera = self.camera_setup.camera
        self._shard_readers = [
            _ShardReader(self._staged_paths.get(shard.path, root / shard.path), shard, self._hub_cache)
            for shard in select_shards(self.entry, ranges)
        ]
        if check_shards and not hub_cache:
            for shard_reader in self._shard_readers:
                shard_reader.record_version()

    def __getstate__(self) -> dict[str, Any]:
        """Omit the cached properties, which a worker recomputes faster than it would unpickle them."""
        return {key: value for key, value in self.__dict__.items() if not hasattr(type(self), key)}

    @cached_property
    def trajectory(self) -> Trajectory | None:
        """The camera poses, or None if the video has none."""
        if self._hub_cache and self.entry.trajectory:
            self._hub_cache.fetch([self.entry.trajectory.path])
        return read_trajectory(self.root, self.entry)

    @cached_property
    def frames(self) -> list[int]:
        """The frames that have a stored color image."""
        return self.entry.get_stored_frames(COLOR.name)

    @cached_property
    def row_frames(self) -> list[int]:
        """The `frame_idx` of each row that `load_dataset` returns."""
        return [frame for shard in self.entry.shards for frame in parse_ranges(shard.frames)]

    @cached_property
    def labeled_frames(self) -> set[int]:
        """The frames that are the `frame_idx` of a row in any shard, and so are stored with all their labels."""
        neighbor_frames = [frame for shard in self.entry.neighbour_shards for frame in parse_ranges(shard.frames)]
        return {*self.row_frames, *neighbor_frames}

    def has_image(self, modality: Modality, frame: int) -> bool:
        return frame in _get_row_indices(self.entry.frames.get(modality.name, ""))

    def has_pose(self, *frames: int) -> bool:
        """Return whether all of `frames` have a pose."""
        return self.trajectory is not None and self.trajectory.has_pose(*frames)

    def read_png(self, modality: Modality, frame: int) -> bytes:
        """Return the stored PNG bytes, after verifying their checksums."""
        data, shard_reader = self._read_image(modality, frame)
        if not png.get_valid_chunk_types(data):
            raise shard_reader.create_corruption_error()
        return data

    def read_pixels(self, modality: Modality, frame: int) -> Array:
        """Return the decoded image in the modality's stored dtype, without unit conversion."""
        warm_up_allocator()
        data, shard_reader = self._read_image(modality, frame)
        try:
            return png.decode(data)
        except ValueError as error:
            raise shard_reader.create_corruption_error() from error

    def read_depth_m(self, frame: int) -> Array:
        """Return the H x W depth in meters, with 0 where it is invalid."""
        return decode_depth_m(self.read_pixels(DEPTH, frame))

    def read_mesh(self) -> Mesh:
        if self.entry.mesh is None:
            raise create_missing_mesh_error(self.name)
        return read_mesh(self._fetch_file(self.entry.mesh.path), self.entry.mesh)

    def _fetch_file(self, relative_path: str) -> Path:
        """Return the local path of a dataset file, after downloading it if necessary."""
        if self._hub_cache:
            self._hub_cache.fetch([relative_path])
        return self._staged_paths.get(relative_path, self.root / relative_path)

    def _read_image(self, modality: Modality, frame: int) -> tuple[bytes, _ShardReader]:
        """Read PNG bytes from the row of `frame`, or else from a triplet row that has `frame` as a neighbor."""
        stride = self.settings.stride
        row_frames = (frame, frame + stride, frame - stride) if self.has_image(modality, frame) else ()
        for row_frame in row_frames:
            for shard_reader in self._shard_readers:
                row_index = _get_row_indices(shard_reader.shard.frames).get(row_frame)
                if row_index is None:
                    continue
                for column, image_key in self.get_image_keys(shard_reader.shard, row_frame).items():
                    if image_key == (modality.name, frame):
                        return shard_reader.read_image(column, row_index), shard_reader
        raise KeyError(f"{self.name} has no {modality.name} image of frame {frame} in the selected shards")

    def get_image_keys(self, shard: Shard, row_frame: int) -> dict[str, ImageKey]:
        """Return the image that each column holds in the row of `row_frame`."""
        if self.settings.layout == "triplets" and shard.path.startswith(ROWS_DIRECTORY):
            stride = self.settings.stride
            return get_triplet_image_keys(row_frame - stride, row_frame, row_frame + stride)
        return get_frame_image_keys(row_frame)


def select_shards(entry: VideoEntry, ranges: list[SplitRange] | None) -> list[Shard]:
    """Return the shards that hold the frames of `ranges`, or all shards for None."""
    shards = [*entry.shards, *entry.neighbour_shards]
    if ranges is None or len(entry.parts) == 1:
        return shards
    splits = {
        stored_range.split
        for stored_range in entry.parts
        for frame_range in ranges
        if frame_range.intersect(stored_range)
    }
    return [shard for shard in shards if shard.split in splits]


class _ShardReader:
    """A reader of single images from one Parquet shard. With `hub_cache`, the first read downloads the shard.

    It keeps no file open between reads, so it can be forked, pickled and shared between threads.
    """

    def __init__(self, path: Path, shard: Shard, hub_cache: HubCache | None) -> None:
        self.shard = shard
        self._path = str(path)  # a str unpickles many times faster than a Path
        self._hub_cache = hub_cache
        self._version: _FileVersion | None = None

    def record_version(self) -> None:
        """Check the shard's size, and record its file status so that a later change is detected."""
        self._version = self._read_initial_version()

    def read_image(self, column: str, row_index: int) -> bytes:
        """Return the PNG bytes of one cell."""
        if self._version is None:
            self._version = self._read_initial_version()
        try:
            with open(self._path, "rb", buffering=0) as stream:
                self._check_unchanged(stream)
                page_index = _get_cached_page_index(self._path, self._version)
                if not page_index:
                    _logger.debug("Reading the page index of %s", self._path)
                    page_index.update(read_image_page_index(stream))
                if len(page_index.get(column, ())) != self.shard.rows:
                    raise self.create_corruption_error()
                page = read_span(stream, *page_index[column][row_index].tolist())
            png_offset = page.index(png.SIGNATURE)
        except FileNotFoundError as error:
            raise self._create_replaced_error() from error
        except ValueError as error:
            raise self.create_corruption_error() from error
        declared_length = int.from_bytes(page[png_offset - _LENGTH_PREFIX_BYTES : png_offset], "little")
        if declared_length != len(page) - png_offset:
            raise self.create_corruption_error()
        return page[png_offset:]

    def create_corruption_error(self) -> CorruptDatasetError:
        return CorruptDatasetError.from_path(Path(self._path))

    def _read_initial_version(self) -> _FileVersion:
        """Download the shard if necessary, check its size against the manifest, and return its version."""
        if self._hub_cache:
            self._hub_cache.fetch([self.shard.path])
        try:
            status = os.stat(self._path)
        except FileNotFoundError as error:
            raise self.create_corruption_error() from error
        if status.st_size != self.shard.bytes:
            raise self.create_corruption_error()
        return _get_file_version(status)

    def _check_unchanged(self, stream: FileIO) -> None:
        version = _get_file_version(os.fstat(stream.fileno()))
        if version == self._version:
            return
        # A rebuild may have written identical bytes to a new file.
        _logger.debug("The file status of %s changed; verifying its SHA-256", self._path)
        if hashlib.file_digest(stream, "sha256").hexdigest() != self.shard.sha256:
            raise self._create_replaced_error()
        self._version = version

    def _create_replaced_error(self) -> DatasetBusyError:
        return DatasetBusyError(
            f"{self._path} was replaced or removed while the dataset was open.", "Open the dataset again."
        )


def _get_file_version(status: os.stat_result) -> _FileVersion:
    return status.st_ino, status.st_size, status.st_mtime_ns


# These two caches are per process, not per instance, because a worker unpickles the same video many times.


@lru_cache(maxsize=16384)
def _get_row_indices(frame_list: str) -> dict[int, int]:
    """Return the index of each frame in a list such as "3, 7-9"."""
    return {frame: index for index, frame in enumerate(parse_ranges(frame_list))}


@lru_cache(maxsize=16384)
def _get_cached_page_index(path: str, version: _FileVersion) -> dict[str, Array]:
    """Return the mutable page index of one version of a shard. It is empty until the first read fills it."""
    return {}
