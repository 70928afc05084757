"""Reading of manifests of every format version. Older formats are upgraded in memory; shards are never rewritten."""

import logging
from collections.abc import Callable
from itertools import compress
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from c3vd_build.catalog import videos
from c3vd_build.catalog.modalities import COLOR, DEPTH, OCCLUSION
from c3vd_build.catalog.videos import EXCLUDED
from c3vd_build.errors import CorruptDatasetError, NotFoundError, UnsupportedFormatError
from c3vd_build.storage.manifest import FORMAT_VERSION, MANIFEST_FILE, Manifest, VideoEntry
from c3vd_build.storage.manifest_validation import validate_manifest
from c3vd_build.storage.parquet_reader import open_shard
from c3vd_build.storage.schema import get_column_types
from c3vd_build.storage.trajectory import validate_first_pose_frame
from c3vd_build.utils.file_status import is_file
from c3vd_build.utils.text import format_ranges, remove_regex

_logger = logging.getLogger(__name__)

BACKUP_MANIFEST_PATH = f".c3vd-build/{MANIFEST_FILE}"

_Json = dict[str, Any]
_FORMAT_1_LABELS = (DEPTH, OCCLUSION)


class _Header(Struct):
    format: str
    format_version: int


def read_manifest(root: Path) -> Manifest:
    """Read the manifest of the dataset in `root`, upgraded to the current format."""
    path = root / MANIFEST_FILE
    if not is_file(path):
        raise NotFoundError(
            f"{root} is not a built dataset: {MANIFEST_FILE} is missing.", "Build one with `c3vd-build RAW OUT`."
        )
    try:
        manifest = decode_manifest(path.read_bytes(), str(path))
        for video in manifest.videos.values():
            validate_first_pose_frame(root, video)
    except CorruptDatasetError as error:
        if _is_backup_current(root):
            error.hint = f"Copy its backup, {root / BACKUP_MANIFEST_PATH}, over it. Then run `c3vd-build verify`."
        raise
    return manifest


def decode_manifest(data: bytes, location: str) -> Manifest:
    """Decode a manifest and upgrade it to the current format. `location` names the file in errors.

    The frame lists of a format 1 manifest stay empty until `fill_frame_lists` reads them from the shards.
    """
    try:
        version = msgspec.json.decode(data, type=_Header).format_version
        if version > FORMAT_VERSION:
            raise UnsupportedFormatError(
                f"{location} has format version {version}, expected at most {FORMAT_VERSION}.",
                "Upgrade c3vd-build to use it.",
            )
        fields = msgspec.json.decode(data)
        for old_version in range(version, FORMAT_VERSION):
            _logger.debug("Upgrading %s from format %d in memory", location, old_version)
            _UPGRADES[old_version](fields)
        manifest = msgspec.convert(fields | {"format_version": FORMAT_VERSION}, Manifest)
        validate_manifest(manifest)
    except (msgspec.DecodeError, ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise CorruptDatasetError(
            f"{location} is corrupt or was not written by c3vd-build ({remove_regex(error)}).",
            "Restore it, or use another directory.",
        ) from error
    return replace(
        manifest, videos={name: _fill_base_name_fields(name, video) for name, video in manifest.videos.items()}
    )


def fill_frame_lists(video: VideoEntry, stride: int, resolve_path: Callable[[str], Path]) -> VideoEntry:
    """Return `video` with its frame lists, reading them from its shards if it has format 1.

    `resolve_path` maps a manifest path to a local file.
    """
    if video.frames:
        return video
    _logger.debug("Reading frame lists from %d shards of format 1", len(video.shards))
    shards = []
    frames: dict[str, set[int]] = {modality.name: set() for modality in (COLOR, *_FORMAT_1_LABELS)}
    for shard in video.shards:
        with open_shard(resolve_path(shard.path)) as file:
            columns = file.read(["frame_idx", "has_depth", "has_occlusion"], use_threads=False).to_pydict()
        centers = columns["frame_idx"]
        shards.append(replace(shard, frames=format_ranges(centers)))
        frames[COLOR.name].update(center + offset for center in centers for offset in (-stride, 0, stride))
        for modality in _FORMAT_1_LABELS:
            has_label = columns[f"has_{modality.column}"]
            frames[modality.name].update(compress(centers, has_label))

    missing = dict(video.missing)
    if stride > 1 and len(frames[COLOR.name]) == video.found[COLOR.name]:
        missing.pop(COLOR.name, None)  # the source had only every stride-th frame, and all are stored
    frame_ranges = {modality: format_ranges(indices) for modality, indices in frames.items()}
    return replace(video, shards=shards, missing=missing, frames=frame_ranges)


def describe_format_1_losses(before: VideoEntry, after: VideoEntry) -> list[str]:
    """List the image counts that `after` lacks, if `before` has format 1 and its frame lists are not filled."""
    if before.frames:
        return []
    lost_counts = {
        modality.name: before.count_usable_frames(modality.name) - after.count_usable_frames(modality.name)
        for modality in (COLOR, *_FORMAT_1_LABELS)
    }
    return [f"the {modality} of {count} frames" for modality, count in lost_counts.items() if count > 0]


def _is_backup_current(root: Path) -> bool:
    """Return whether the backup manifest is valid and describes the files in `root`."""
    backup_path = root / BACKUP_MANIFEST_PATH
    if is_file(backup_path.with_name("journal.json")):  # an interrupted commit may not have replaced the backup yet
        return False
    try:
        backup = decode_manifest(backup_path.read_bytes(), str(backup_path))
        for video in backup.videos.values():
            validate_first_pose_frame(root, video)
        return all(file.is_present(root) for file in backup.files) and not backup.find_unlisted_shards(root)
    except OSError, CorruptDatasetError, UnsupportedFormatError:
        return False


def _fill_base_name_fields(name: str, video: VideoEntry) -> VideoEntry:
    """Return `video` with the shape and flags of its base name, which 0.3.0 did not store for a suffixed name."""
    parsed_name = videos.parse_video_name(name)
    if not parsed_name.has_suffix:
        return video
    return replace(video, shape=parsed_name.shape, misaligned=parsed_name.misaligned, debris=parsed_name.debris)


def _upgrade_format_1(manifest: _Json) -> None:
    left_out = manifest["left_out"].items()
    manifest["excluded"] = [
        name for name, reason in left_out if reason == EXCLUDED and videos.parse_video_name(name).is_c3vd
    ]
    manifest["settings"] |= {"layout": "triplets", "view": "pinhole"}
    manifest |= {"columns": get_column_types("triplets", _FORMAT_1_LABELS), "archive_license": None}
    for name, video in manifest["videos"].items():
        parsed_name = videos.parse_video_name(name)
        video |= {"old_name": parsed_name.old_name, "misaligned": parsed_name.misaligned, "debris": parsed_name.debris}
        video |= {"parts": [{"split": video["split"]}], "resampling": 1, "rotation_error": None, "jumps": []}
        video |= {"frames": {}, "neighbour_shards": []}
        for shard in video["shards"]:
            shard["frames"] = ""


def _upgrade_format_2(manifest: _Json) -> None:
    stride, step = manifest["settings"]["stride"], manifest["settings"]["step"]
    manifest |= {"evaluate": {}, "chosen_step": None if step == stride else step}
    for video in manifest["videos"].values():
        video |= {"trusted_poses": False, "resized_from": [], "mesh": None}


_UPGRADES = {1: _upgrade_format_1, 2: _upgrade_format_2}
