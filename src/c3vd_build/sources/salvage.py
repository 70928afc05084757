"""Recovery of the intact images and poses of a stored video whose files do not match the manifest."""

import logging
import mmap
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from msgspec.structs import replace

from c3vd_build.catalog.modalities import COLOR, LABEL_MODALITIES, MODALITIES, ImageKey
from c3vd_build.core.poses import Trajectory
from c3vd_build.loaders.video import StoredVideo
from c3vd_build.storage import png
from c3vd_build.storage.manifest import FrameSet, Provenance, Shard, VideoEntry
from c3vd_build.storage.parquet_reader import open_shard, read_image_page_index, read_span, scan_image_pages
from c3vd_build.storage.schema import get_column_types
from c3vd_build.utils.text import format_list, format_ranges, parse_ranges

_logger = logging.getLogger(__name__)

_IHDR_PREFIX = b"\0\0\0\rIHDR"  # the length and type of a PNG's first chunk
_PARQUET_MAGIC = b"PAR1"


@dataclass(frozen=True)
class ImageLocation:
    """The Parquet page that holds one image."""

    path: str  # relative to the dataset root
    offset: int
    length: int

    def read_png(self, root: Path) -> bytes:
        """Return the image. Raise ValueError unless all its checksums hold."""
        with (root / self.path).open("rb") as stream:
            page = read_span(stream, self.offset, self.length)
        # No checksum covers the page header, the value's length or the signature, so none of them is used.
        data = png.SIGNATURE + page[page.index(_IHDR_PREFIX) :]
        if not png.get_valid_chunk_types(data):
            raise ValueError(f"the PNG at offset {self.offset} of {self.path} is corrupt")
        return data


def locate_intact_images(video: StoredVideo, corrupt_shards: list[Shard]) -> dict[ImageKey, ImageLocation]:
    """Return the location of an intact copy of each image that has one, in any shard of `video`."""
    locations: dict[ImageKey, ImageLocation] = {}
    for shard in video.entry.all_shards:
        frames = parse_ranges(shard.frames)
        is_corrupt = shard in corrupt_shards
        for column, row_index, location in _list_pages(video, shard, is_corrupt=is_corrupt):
            key = video.get_image_keys(shard, frames[row_index]).get(column)
            if key is None or key in locations:
                continue
            with suppress(ValueError):
                if is_corrupt:
                    location.read_png(video.root)
                locations[key] = location
    return locations


def find_lost_frames(entry: VideoEntry, intact_images: Collection[ImageKey]) -> dict[str, set[int]]:
    """Return the stored frames whose image is not among `intact_images`, by modality name."""
    return {
        modality: {frame for frame in entry.get_stored_frames(modality) if (modality, frame) not in intact_images}
        for modality in MODALITIES
    }


def describe_lost_images(video: StoredVideo, corrupt_shards: list[Shard], lost_frames: Mapping[str, set[int]]) -> str:
    paths = format_list(video.root / shard.path for shard in corrupt_shards)
    message = f"Missing or corrupt: {paths}. Lost images: {_format_images(lost_frames) or 'none'}."
    dropped_frames = {
        label.name: lost_frames[COLOR.name].intersection(video.entry.get_stored_frames(label.name))
        - lost_frames[label.name]
        for label in LABEL_MODALITIES
    }
    if dropped_labels := _format_images(dropped_frames):
        message += f" Intact labels dropped with those rows: {dropped_labels}."
    return message


def recover_trajectory(
    video: StoredVideo, find_corrupt_shards: Callable[[list[Shard]], list[Shard]]
) -> Trajectory | None:
    """Return the absolute poses in the intact shards, with NaN in any gap, or None if there are none."""
    if video.settings.layout != "frames":  # a triplet row has only relative poses
        return None
    poses: dict[int, list[float]] = {}
    for shard in set(video.entry.shards).difference(find_corrupt_shards(video.entry.shards)):
        with open_shard(video.root / shard.path) as file:
            columns = file.read(["frame_idx", "pose_cam2world"], use_threads=False).to_pydict()
        poses |= {frame: pose for frame, pose in zip(*columns.values(), strict=True) if pose}
    if not poses:
        return None
    frames = range(min(poses), max(poses) + 1)
    matrices = np.reshape([poses.get(frame, [np.nan] * 16) for frame in frames], (-1, 4, 4))
    return Trajectory.from_matrices(frames.start, matrices)


def record_lost_images(provenance: Provenance, lost_images: Collection[ImageKey]) -> Provenance:
    """Record lost color images as unreadable, and lost labels as missing, for which later builds drop no row."""
    found, missing, unreadable = dict(provenance.found), dict(provenance.missing), dict(provenance.unreadable)
    for modality in sorted({modality for modality, _ in lost_images}):
        frames = [frame for lost_modality, frame in lost_images if lost_modality == modality]
        if modality == COLOR.name:
            unreadable[modality] = _add_frames(unreadable.get(modality), frames)
        else:
            missing[modality] = _add_frames(missing.get(modality), frames)
            found[modality] -= len(frames)
    return replace(provenance, found=found, missing=missing, unreadable=unreadable)


def record_lost_poses(provenance: Provenance, recovered: Trajectory | None) -> Provenance:
    """Describe `recovered` instead of the trajectory that was lost."""
    unreadable = {modality: frames for modality, frames in provenance.unreadable.items() if modality != "pose"}
    if recovered is None:
        found = provenance.found | {"pose": 0}
        return replace(provenance, first_pose_frame=None, rotation_error=None, found=found, unreadable=unreadable)
    if gaps := [frame for frame in recovered.frames if not recovered.has_pose(frame)]:
        unreadable["pose"] = _add_frames(None, gaps)
    return replace(provenance, first_pose_frame=recovered.first_frame, unreadable=unreadable)


def _format_images(frames_by_modality: Mapping[str, set[int]]) -> str:
    return "; ".join(
        f"{MODALITIES[modality].column} of frames {format_ranges(frames)}"
        for modality, frames in frames_by_modality.items()
        if frames
    )


def _add_frames(frame_set: FrameSet | None, frames: Iterable[int]) -> FrameSet:
    union = {*frames, *parse_ranges(frame_set.numbers if frame_set else "")}
    return FrameSet(len(union), format_ranges(union))


def _list_pages(video: StoredVideo, shard: Shard, *, is_corrupt: bool) -> Iterator[tuple[str, int, ImageLocation]]:
    """Yield (column, row index, location) from the page index, and for a corrupt shard also from the page headers.

    The two are stored apart, so one survives a corruption of the other.
    """
    path = video.root / shard.path
    indexes: list[Mapping[str, list[list[int]]]] = []
    # An empty file cannot be mapped, which is a ValueError.
    with (
        suppress(FileNotFoundError, ValueError),
        path.open("rb") as stream,
        mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ) as content,
    ):
        if is_corrupt and _is_other_file(content, shard, video.name):
            _logger.debug("%s is not a corrupt copy of the manifest's shard, but another file", path)
            return
        with suppress(ValueError):
            index = read_image_page_index(stream)
            indexes.append({column: pages.tolist() for column, pages in index.items() if len(pages) == shard.rows})
        if is_corrupt:
            layout = video.settings.layout if shard in video.entry.shards else "frames"
            column_types = get_column_types(layout, video.label_modalities)
            indexes.append(scan_image_pages(content, column_types, parse_ranges(shard.frames)))
    for pages_by_column in indexes:
        for column, pages in pages_by_column.items():
            for row_index, (offset, length) in enumerate(pages):
                yield column, row_index, ImageLocation(shard.path, offset, length)


def _is_other_file(content: mmap.mmap, shard: Shard, video_name: str) -> bool:
    """Detect a shard of another video, frame range or version, whose images have valid checksums too."""
    is_complete = content[-len(_PARQUET_MAGIC) :] == _PARQUET_MAGIC
    encoded_name = video_name.encode()
    # As a value of the `sequence` column, or as the length-prefixed minimum in that column's statistics.
    name_patterns = [len(encoded_name).to_bytes(size, "little") + encoded_name for size in (4, 1)]
    has_name = any(content.find(pattern) >= 0 for pattern in name_patterns)
    return not has_name or (is_complete and len(content) != shard.bytes)
