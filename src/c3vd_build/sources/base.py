"""The interfaces through which the pipeline reads a source and its videos."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from c3vd_build.catalog.modalities import ImageKey
from c3vd_build.catalog.videos import VideoCandidate, VideoName
from c3vd_build.config.loader import MergedConfig
from c3vd_build.config.options import DatasetSettings
from c3vd_build.core.poses import Trajectory
from c3vd_build.errors import BadInput
from c3vd_build.storage.directory import BuildState, DatasetSnapshot
from c3vd_build.storage.manifest import CameraSetup, Manifest, Provenance
from c3vd_build.utils.executors import WorkerPool
from c3vd_build.utils.types import Array


class ImageReader(Protocol):
    """An open reader of a video's images.

    Both methods raise BadInput if one image is invalid, and SourceUnavailableError if the entire video is unavailable.
    """

    def read_pixels(self, key: ImageKey) -> Array:
        """Return the decoded image, with the modality's dtype and channel count."""

    def read_png(self, key: ImageKey) -> bytes:
        """Return the same pixels as a PNG file."""


class ImageReaderFactory(Protocol):
    """A small, picklable reference to some images of a video, which a worker opens."""

    def open(self) -> AbstractContextManager[ImageReader]: ...


@dataclass(frozen=True)
class FileDigest:
    """The checksum and size of a written file. The field names are stored in staged shard results."""

    sha256: str
    bytes: int


class CopyableFile(Protocol):
    """A picklable reference to a complete dataset file that the source provides."""

    @property
    def fingerprint(self) -> str:
        """A value that changes when the file's content changes."""

    def write(self, path: Path) -> FileDigest:
        """Write the file to `path`. Raise BadInput if the source file is corrupt."""


@dataclass(frozen=True, kw_only=True)
class SourceVideo(ABC):
    """An opened video of a source."""

    name: VideoName
    images: Mapping[str, Collection[int]]  # frame indices by modality name
    image_errors: Mapping[ImageKey, BadInput]
    fingerprint: str  # changes when the images, the poses or the lens change
    mesh: CopyableFile | None
    notes: list[str]
    explained_missing: tuple[str, ...] = ()  # missing labels, such as "pose", that a note already explains

    @property
    def has_losses(self) -> bool:
        """Whether the video was salvaged from corrupt files, without some of its images or its trajectory."""
        return False

    @property
    def has_incomplete_shards(self) -> bool:
        """Whether a local shard of the source is missing or has the wrong size."""
        return False

    @property
    def mesh_size_error(self) -> BadInput | None:
        """The error for a local mesh of a source dataset that is missing or has the wrong size."""
        return None

    @property
    @abstractmethod
    def camera_setup(self) -> CameraSetup:
        """The lens, and the view of the source images."""

    @property
    @abstractmethod
    def calibration_origin(self) -> str:
        """The origin of the calibration, for display, such as "built in"."""

    @property
    @abstractmethod
    def trajectory(self) -> Trajectory | None:
        """The camera trajectory, or None if the video has no poses."""

    @property
    @abstractmethod
    def provenance(self) -> Provenance:
        """The manifest's record of the video's raw data."""

    @property
    def discontinuity_error(self) -> BadInput | None:
        """The error for the trajectory's discontinuities, or None if there are none or they are acceptable."""
        return None

    @property
    def undetermined_settings(self) -> Collection[str]:
        """The subset of "camera" and "first_frame" that pose validation has yet to determine."""
        return ()

    @abstractmethod
    def create_reader_factory(self, keys: Sequence[ImageKey], previous_frame: int = -1) -> ImageReaderFactory:
        """Return a factory for the images `keys`, which are read fastest in that order.

        `previous_frame` is the last frame of the previous factory, or -1 for the first factory.
        """

    def find_copyable_shards(
        self, settings: DatasetSettings, row_frames: list[int], neighbor_frames: list[int]
    ) -> list[CopyableFile]:
        """Return the row shard and its neighbor shard if the source has both as `settings` would write them."""
        return []

    def matches_fingerprint(self, stored_fingerprint: str) -> bool:
        """Return whether a stored video with this fingerprint was built from the same content."""
        return stored_fingerprint == self.fingerprint

    def get_usable_frames(self, modality_name: str) -> set[int]:
        """Return the frames that have an image of this modality with no known error."""
        return {frame for frame in self.images[modality_name] if (modality_name, frame) not in self.image_errors}


class Source(ABC):
    """The input of a build: raw data or a built dataset."""

    directory: Path | None  # a build must not write under it
    is_remote: bool
    archive_license: str | None
    manifest: Manifest | None = None  # set if the source is a dataset
    state = BuildState()  # of a local source dataset

    @property
    def scan_errors(self) -> list[str]:
        """One message for each path that could not be scanned, and so might contain a video."""
        return []

    @abstractmethod
    def list_candidates(self) -> list[VideoCandidate]:
        """List the videos by name, without opening them."""

    @abstractmethod
    def open_videos(
        self, names: Sequence[str], config: MergedConfig, snapshot: DatasetSnapshot
    ) -> dict[str, SourceVideo | BadInput]:
        """Open the named videos without decoding an image. `snapshot` is the output dataset's current state."""

    def is_origin_of(self, name: str, stored_fingerprint: str) -> bool:
        """Return whether a stored video came from this source, which may then replace it without `overwrite`."""
        return True  # raw data is the origin of every video

    def matches_location(self, stored_fingerprint: str) -> bool:
        """Return whether a stored video came from a dataset at this source's path or URL."""
        return False

    def validate_videos(
        self, videos: Mapping[str, SourceVideo], workers: WorkerPool
    ) -> dict[str, SourceVideo | BadInput]:
        """Return the updated video or the error for each video that validation applies to."""
        return {}
