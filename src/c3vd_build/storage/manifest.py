"""The schema of manifest.json, the paths of a dataset's files, and hashing helpers.

The names and order of the structs' fields are part of the stored format.
"""

import hashlib
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from c3vd_build.catalog.modalities import LABEL_MODALITIES, Modality
from c3vd_build.catalog.releases import RELEASES, Release, ReleaseKey, resolve_license
from c3vd_build.config.options import DatasetSettings, Name, ScoringSettings
from c3vd_build.config.splits import SplitRange
from c3vd_build.core.cameras import Camera, Fisheye, Pinhole
from c3vd_build.utils.file_status import is_file
from c3vd_build.utils.text import parse_ranges

FORMAT_NAME = "c3vd-build"
FORMAT_VERSION = 3
RESAMPLING_VERSION = 2  # increment whenever the same raw frame yields different pixels

MANIFEST_FILE = "manifest.json"
CARD_FILE = "README.md"
SAMPLE_PATH = "assets/sample.png"
ROWS_DIRECTORY = "data"  # the shards that the card's patterns match
NEIGHBORS_DIRECTORY = "frames"  # one frame row for each frame that is never the center of a triplet

# A manifest is untrusted input, and the files that it lists are read, replaced and deleted.
DatasetPath = Annotated[str, Meta(pattern=r"^(data|frames|trajectories|meshes|assets)(/[A-Za-z0-9][\w.-]*)+\Z")]
FrameRanges = Annotated[str, Meta(pattern=r"^([0-9]{1,9}(-[0-9]{1,9})?(, (?=[0-9])|\Z))*\Z")]  # such as "3, 7-9"


class StoredFile(Struct, frozen=True):
    """A file's path relative to the dataset root, its SHA-256 and its size."""

    path: DatasetPath
    sha256: str
    bytes: int

    def is_present(self, root: Path) -> bool:
        """Return whether the file exists with the expected size. Only `verify` compares the content."""
        return is_file(root / self.path) and (root / self.path).stat().st_size == self.bytes


class Shard(StoredFile, frozen=True):
    """A Parquet file with rows of one video in one split."""

    rows: int
    frames: FrameRanges  # each row's frame_idx

    @property
    def split(self) -> str:
        return self.path.split("/")[1]


class CameraSetup(Struct, frozen=True):
    """A source lens and the view in which its frames are stored."""

    fisheye: Fisheye
    view: Pinhole | None  # None for the fisheye view

    @property
    def camera(self) -> Camera:
        """The camera model of the stored images."""
        return self.view or self.fisheye


class FrameSet(Struct, frozen=True):
    """A set of frame indices, and its size."""

    count: int
    numbers: FrameRanges


class Provenance(Struct, frozen=True, kw_only=True):
    """Facts about a video's raw data. They are copied unchanged when one dataset is built from another."""

    release_key: ReleaseKey = msgspec.field(name="source")
    resampling: int
    resized_from: list[tuple[int, int]]  # image sizes of the intermediate pinhole datasets
    first_pose_frame: int | None
    rotation_error: float | None  # the largest entry of transpose(R) R - I among the raw poses
    jumps: list[int]  # the first frame after each pose discontinuity, which no row may span
    overrides: list[str]  # which of --intrinsics and --first-frame were set
    trusted_poses: bool  # built under --trust-poses, although pose validation failed
    found: dict[str, int]  # number of source frames, by modality and for "pose"
    missing: dict[str, FrameSet]
    unreadable: dict[str, FrameSet]  # by modality, and "pose" for tracking errors


class VideoEntry(Provenance, frozen=True, kw_only=True):
    """The manifest's record of one video."""

    split: Name | None  # None if `parts` spans several splits
    parts: list[SplitRange]
    shape: Name | None
    old_name: str | None
    misaligned: bool
    debris: bool
    camera: Name
    frames: dict[str, FrameRanges]  # stored frames, by modality
    rows: int
    rows_too_still: int  # rows dropped by `min_motion`
    rows_skipped: int
    shards: list[Shard]
    neighbour_shards: list[Shard]
    trajectory: StoredFile | None
    mesh: StoredFile | None  # coverage_mesh.obj, gzip-compressed

    @property
    def release(self) -> Release:
        return RELEASES[self.release_key]

    @property
    def all_shards(self) -> list[Shard]:
        return [*self.shards, *self.neighbour_shards]

    @property
    def files(self) -> list[StoredFile]:
        return [*self.all_shards, *filter(None, [self.trajectory, self.mesh])]

    def get_stored_frames(self, modality: str) -> list[int]:
        """Return the indices of the frames that have a stored image of `modality`."""
        return parse_ranges(self.frames.get(modality, ""))

    def get_unreadable_frames(self, modality: str) -> list[int]:
        """Return the indices of the source frames with an invalid `modality`, which may also be "pose"."""
        return parse_ranges(self.unreadable[modality].numbers) if modality in self.unreadable else []

    def count_usable_frames(self, modality: str) -> int:
        """Return the number of source frames with a valid `modality`."""
        unreadable_count = self.unreadable[modality].count if modality in self.unreadable else 0
        return self.found.get(modality, 0) - unreadable_count


class BaselineStatistics(Struct, frozen=True):
    """The distribution of the camera translation between neighboring frames, in millimeters."""

    min: float
    median: float
    max: float


class SplitSummary(Struct, frozen=True):
    videos: int
    rows: int
    bytes: int
    baseline_mm: BaselineStatistics | None


class Manifest(Struct, frozen=True, kw_only=True):
    """The contents of manifest.json."""

    format: str
    format_version: int
    settings: DatasetSettings
    chosen_step: int | None  # None if the step defaults to the stride
    columns: dict[str, str]
    split_patterns: dict[Name, list[str]]
    evaluate: ScoringSettings
    chosen_license: str | None
    archive_license: str | None  # the license in the archive's listing, if it differs from the default
    splits: dict[Name, SplitSummary]
    cameras: dict[Name, CameraSetup]
    videos: dict[Name, VideoEntry]
    assets: list[StoredFile]
    left_out: dict[Name, str]
    excluded: list[Name]  # also excluded from later builds

    def encode(self) -> bytes:
        return msgspec.json.format(msgspec.json.encode(self), indent=1) + b"\n"

    @property
    def files(self) -> Iterator[StoredFile]:
        for video in self.videos.values():
            yield from video.files
        yield from self.assets

    @property
    def releases(self) -> list[Release]:
        keys = {video.release_key for video in self.videos.values()}
        return [release for key, release in RELEASES.items() if key in keys]

    @property
    def label_modalities(self) -> tuple[Modality, ...]:
        """The label modalities for which the dataset has columns."""
        return tuple(modality for modality in LABEL_MODALITIES if modality.column in self.columns)

    @property
    def license(self) -> str:
        return resolve_license(self.releases, self.chosen_license, self.archive_license)

    @property
    def stored_settings(self) -> dict[str, Any]:
        """The defaults for later builds, with the keys of a config file."""
        values = self.settings.to_options() | {"step": self.chosen_step, "splits": self.split_patterns}
        return values | {"evaluate": self.evaluate}

    def get_shards(self, split: str) -> list[Shard]:
        return [shard for video in self.videos.values() for shard in video.shards if shard.split == split]

    def get_videos(self, split: str) -> dict[str, VideoEntry]:
        """Return the videos that have at least one shard in `split`, by name."""
        return {
            name: video for name, video in self.videos.items() if any(shard.split == split for shard in video.shards)
        }

    def find_unlisted_shards(self, root: Path) -> list[str]:
        """Return the Parquet files that match the card's patterns but are not listed in the manifest."""
        shard_paths = {path.relative_to(root).as_posix() for path in (root / ROWS_DIRECTORY).glob("**/[!.]*.parquet")}
        return sorted(shard_paths - {file.path for file in self.files})


def create_file_entry(path: str, content: bytes) -> StoredFile:
    return StoredFile(path, hashlib.sha256(content).hexdigest(), len(content))


def get_shard_path(directory: str, split: str, video: str, index: int) -> str:
    return f"{directory}/{split}/{video}/shard-{index:05d}.parquet"


def get_trajectory_path(video: str) -> str:
    return f"trajectories/{video}.txt"


def get_mesh_path(video: str) -> str:
    return f"meshes/{video}.obj.gz"


def get_mask_path(camera: str) -> str:
    return f"assets/mask-{camera}.png"


def hash_file(path: Path) -> str:
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def hash_json(values: object) -> str:
    """Return the SHA-256 of the JSON encoding of `values`."""
    return hashlib.sha256(msgspec.json.encode(values)).hexdigest()
