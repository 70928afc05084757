"""A built dataset, local or on the Hub, as the source of another build."""

import logging
import os
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Self

from c3vd_build.catalog.modalities import COLOR, LABEL_MODALITIES, MODALITIES, ImageKey
from c3vd_build.catalog.videos import VideoCandidate, parse_video_name
from c3vd_build.config.loader import MergedConfig
from c3vd_build.config.options import DatasetSettings
from c3vd_build.core.poses import Trajectory
from c3vd_build.errors import (
    BadInput,
    BadSettings,
    C3VDError,
    CorruptDatasetError,
    CorruptFileError,
    PreviouslySkippedError,
    SourceUnavailableError,
    format_option,
    translate_errors,
)
from c3vd_build.loaders.hub_cache import HubCache
from c3vd_build.loaders.reader import DatasetReader
from c3vd_build.loaders.video import StoredVideo
from c3vd_build.sources.base import CopyableFile, FileDigest, Source, SourceVideo
from c3vd_build.sources.salvage import (
    ImageLocation,
    describe_lost_images,
    find_lost_frames,
    locate_intact_images,
    record_lost_images,
    record_lost_poses,
    recover_trajectory,
)
from c3vd_build.storage import png
from c3vd_build.storage.directory import DatasetDirectory, DatasetSnapshot, compute_content_digest
from c3vd_build.storage.manifest import (
    FORMAT_NAME,
    MANIFEST_FILE,
    CameraSetup,
    FrameSet,
    Manifest,
    Provenance,
    Shard,
    StoredFile,
    hash_file,
    hash_json,
)
from c3vd_build.utils.executors import WorkerPool
from c3vd_build.utils.file_status import is_file
from c3vd_build.utils.text import format_list, format_ranges, parse_ranges
from c3vd_build.utils.types import Array

_MAX_LISTED_RANGES = 5

_logger = logging.getLogger(__name__)


def is_dataset(location: str) -> bool:
    """Return whether `location` is a Hub URL or the directory of a built dataset."""
    if location.startswith("hf:"):
        return True
    # A download directory may contain another program's manifest.json.
    manifest_path = Path(location).expanduser() / MANIFEST_FILE
    return is_file(manifest_path) and f'"{FORMAT_NAME}"'.encode() in manifest_path.read_bytes()


class DatasetSource(Source):
    """A built dataset in a directory or at an hf:// URL."""

    manifest: Manifest

    def __init__(self, location: str) -> None:
        self.is_remote = location.startswith("hf:")
        reader = DatasetReader(location if self.is_remote else Path(location))  # rejects one that a build is changing
        hub = reader.hub_cache
        name = f"hf://datasets/{hub.repo_id}" if hub else str(reader.root.resolve())
        self._location = DatasetLocation(name, reader.root, hub)
        self.directory = self._location.root
        self.manifest = reader.manifest
        with suppress(CorruptDatasetError):  # a corrupt dataset must remain usable as a source
            self.state = DatasetDirectory(self.directory).load_state()
        self.archive_license = self.manifest.archive_license
        _logger.debug("Source is the dataset %s, with %d videos", self._location.name, len(self.manifest.videos))

    def list_candidates(self) -> list[VideoCandidate]:
        return [
            VideoCandidate(parse_video_name(name), (), entry.release) for name, entry in self.manifest.videos.items()
        ]

    def open_videos(
        self, names: Sequence[str], config: MergedConfig, snapshot: DatasetSnapshot
    ) -> dict[str, SourceVideo | BadInput]:
        if config.settings.intrinsics or config.settings.first_frame is not None:
            raise BadSettings(
                "The calibrations and poses of a source dataset cannot be overridden.",
                f"Omit {format_option('intrinsics')} and {format_option('first_frame')}.",
            )
        entries = [self.manifest.videos[name] for name in names]
        self._location.fetch_files([entry.trajectory for entry in entries if entry.trajectory])
        location = replace(self._location, skip_bad=config.settings.skip_bad)
        return {name: self._open_video(name, location) for name in names}

    def validate_videos(
        self, videos: Mapping[str, SourceVideo], workers: WorkerPool
    ) -> dict[str, SourceVideo | BadInput]:
        """With `skip_bad`, find each video's corrupt shards and intact images. Otherwise the jobs check the shards."""
        jobs = (
            (name, video)
            for name, video in videos.items()
            if isinstance(video, DatasetVideo) and video.location.skip_bad
        )
        return {name: video for name, video in workers.run_jobs(DatasetVideo.salvage_images, jobs) if video}

    def is_origin_of(self, name: str, stored_fingerprint: str) -> bool:
        """Recognize a current or replaced version of the video, also after the dataset has moved."""
        digests = list(self.state.replaced_digests.get(name, []))
        if name in self.manifest.videos:
            digests.append(compute_content_digest(self.manifest.videos[name]))
        if stored_fingerprint.endswith(tuple(digests)):
            return True
        # A repository's name identifies a dataset, but a directory may be reused for an unrelated one.
        return self.is_remote and self.matches_location(stored_fingerprint)

    def matches_location(self, stored_fingerprint: str) -> bool:
        return stored_fingerprint.startswith(self._location.digest)

    def _open_video(self, name: str, location: DatasetLocation) -> SourceVideo | BadInput:
        entry = self.manifest.videos[name]
        try:
            if not entry.frames and location.skip_bad:  # format 1 lists its frames only in the shards
                location.verify_files(entry.shards)
            elif not location.skip_bad:
                location.verify_files(location.find_incomplete_files(entry.all_shards))
            stored = StoredVideo(
                location.root, self.manifest, name, hub_cache=location.hub, check_shards=not location.skip_bad
            )
            return DatasetVideo.from_stored(stored, location)
        except C3VDError as error:
            return BadInput(error.message, error.hint)


@dataclass(frozen=True, kw_only=True)
class DatasetVideo(SourceVideo):
    """A video of a source dataset."""

    stored: StoredVideo
    content_digest: str
    location: DatasetLocation
    stored_trajectory: Trajectory | None
    corrupt_files: frozenset[StoredFile]  # only with `skip_bad`
    lost_images: frozenset[ImageKey] = frozenset()  # those without an intact copy
    image_locations: Mapping[ImageKey, ImageLocation] = field(default_factory=dict)  # only if a shard is corrupt

    @classmethod
    def from_stored(cls, stored: StoredVideo, location: DatasetLocation) -> Self:
        entry = stored.entry
        trajectory_files = [entry.trajectory] if entry.trajectory else []
        if not location.skip_bad:
            location.verify_files(trajectory_files)
        corrupt_files = location.find_corrupt_files(trajectory_files)
        trajectory = recover_trajectory(stored, location.find_corrupt_files) if corrupt_files else stored.trajectory
        color_frames = _infer_raw_color_frames(stored, trajectory)
        image_errors = _find_unstored_images(stored, color_frames, location)
        if corrupt_files and stored.settings.min_motion:  # without poses, sampling cannot omit the same frames again
            image_errors = dict.fromkeys(image_errors, PreviouslySkippedError())
        outcome = "The poses were recovered from the rows." if trajectory else "The video has no poses."
        images = {COLOR.name: color_frames}
        for modality in LABEL_MODALITIES:
            images[modality.name] = set(entry.get_stored_frames(modality.name))
        content_digest = compute_content_digest(entry)
        return cls(
            name=parse_video_name(stored.name),
            images=images,
            image_errors=image_errors,
            fingerprint=location.digest + content_digest,
            content_digest=content_digest,
            mesh=DatasetFile(location, entry.mesh) if entry.mesh else None,
            notes=[f"{location.root / file.path} is missing or corrupt. {outcome}" for file in corrupt_files],
            stored=stored,
            location=location,
            stored_trajectory=trajectory,
            corrupt_files=frozenset(corrupt_files),
        )._add_losses_to_fingerprint()

    @property
    def has_losses(self) -> bool:
        return bool(self.lost_images) or self.stored.entry.trajectory in self.corrupt_files

    @property
    def has_incomplete_shards(self) -> bool:
        return bool(self.location.find_incomplete_files(self.stored.entry.all_shards))

    @property
    def mesh_size_error(self) -> BadInput | None:
        mesh = self.stored.entry.mesh
        return self.location.create_error(mesh) if mesh and self.location.find_incomplete_files([mesh]) else None

    def salvage_images(self) -> Self | None:
        """Return the video without the images that have no intact copy, or None if all its shards are intact."""
        entry = self.stored.entry
        corrupt_shards = self.location.find_corrupt_files(entry.all_shards)
        if not corrupt_shards:
            return None
        locations = locate_intact_images(self.stored, corrupt_shards)
        lost_frames = find_lost_frames(entry, locations)
        message = describe_lost_images(self.stored, corrupt_shards, lost_frames)
        # A row needs its color images, but a label may be null.
        labels = {label.name: set(self.images[label.name]) - lost_frames[label.name] for label in LABEL_MODALITIES}
        color_errors = {(COLOR.name, frame): CorruptFileError(message) for frame in sorted(lost_frames[COLOR.name])}
        return replace(
            self,
            images={**self.images, **labels},
            image_errors={**self.image_errors, **color_errors},
            notes=[*self.notes, message],
            corrupt_files=self.corrupt_files.union(corrupt_shards),
            lost_images=frozenset((modality, frame) for modality, frames in lost_frames.items() for frame in frames),
            image_locations=locations,
        )._add_losses_to_fingerprint()

    def _add_losses_to_fingerprint(self) -> Self:
        """Return the video with its losses in its fingerprint, so that a build from a restored source replaces it."""
        if not self.has_losses:
            return self
        has_lost_poses = self.stored.entry.trajectory in self.corrupt_files
        loss_digest = hash_json([sorted(self.lost_images), has_lost_poses])[:16]
        return replace(self, fingerprint=f"{self.location.digest}-{loss_digest}-{self.content_digest}")

    @property
    def camera_setup(self) -> CameraSetup:
        return self.stored.camera_setup

    @property
    def calibration_origin(self) -> str:
        return "as stored"

    @property
    def trajectory(self) -> Trajectory | None:
        return self.stored_trajectory

    @cached_property
    def provenance(self) -> Provenance:
        entry = self.stored.entry
        missing = dict(entry.missing)
        # A frame that is only a neighbor of other rows was stored without its labels.
        if unlabeled_frames := set(self.stored.frames) - self.stored.labeled_frames:
            for modality in LABEL_MODALITIES:
                frames = set(unlabeled_frames)
                if modality.name in missing:
                    frames.update(parse_ranges(missing[modality.name].numbers))
                missing[modality.name] = FrameSet(len(frames), format_ranges(frames))
        fields = {name: getattr(entry, name) for name in Provenance.__struct_fields__}
        fields["missing"] = missing
        provenance = record_lost_images(Provenance(**fields), self.lost_images)
        return record_lost_poses(provenance, self.trajectory) if entry.trajectory in self.corrupt_files else provenance

    def matches_fingerprint(self, stored_fingerprint: str) -> bool:
        has_same_losses = stored_fingerprint.split("-")[1:-1] == self.fingerprint.split("-")[1:-1]
        return has_same_losses and stored_fingerprint.endswith(self.content_digest)

    def create_reader_factory(self, keys: Sequence[ImageKey], previous_frame: int = -1) -> StoredImageReader:
        if self.image_locations:
            locations = {key: self.image_locations[key] for key in keys}
            return StoredImageReader(self.location, self.stored, [], locations)
        frames = [frame for _, frame in keys]
        neighbor_offset = _get_neighbor_offset(self.stored.settings)
        first_frame = min(frames) - neighbor_offset
        last_frame = max(frames) + neighbor_offset
        shards_to_verify = []
        for shard, (shard_first, shard_last) in self._frame_bounds_by_shard.items():
            is_needed = shard_first <= last_frame and shard_last >= first_frame
            is_verified_by_previous = previous_frame >= 0 and shard_first <= previous_frame + neighbor_offset
            if is_needed and not is_verified_by_previous:
                shards_to_verify.append(shard)
        return StoredImageReader(self.location, self.stored, shards_to_verify)

    def find_copyable_shards(
        self, settings: DatasetSettings, row_frames: list[int], neighbor_frames: list[int]
    ) -> list[CopyableFile]:
        stored_settings = self.stored.settings
        if (stored_settings.layout, stored_settings.source_fps) != (settings.layout, settings.source_fps):
            return []
        if stored_settings.stride != settings.stride and stored_settings.layout != "frames":
            return []
        shards = [self._row_shards.get(format_ranges(row_frames))]
        if neighbor_frames:
            shards.append(self._neighbor_shards.get(format_ranges(neighbor_frames)))
        if not all(shards) or not self.corrupt_files.isdisjoint([*shards, self.stored.entry.trajectory]):
            return []
        return [DatasetFile(self.location, shard) for shard in shards if shard]

    @cached_property
    def _row_shards(self) -> dict[str, Shard]:
        return {shard.frames: shard for shard in self.stored.entry.shards}

    @cached_property
    def _neighbor_shards(self) -> dict[str, Shard]:
        return {shard.frames: shard for shard in self.stored.entry.neighbour_shards}

    @cached_property
    def _frame_bounds_by_shard(self) -> dict[Shard, tuple[int, int]]:
        """The first and last frame of each shard."""
        bounds = {}
        for shard in self.stored.entry.all_shards:
            frames = parse_ranges(shard.frames)
            bounds[shard] = (frames[0], frames[-1])
        return bounds


@dataclass(frozen=True)
class DatasetLocation:
    """The location of a source dataset's files."""

    name: str  # the resolved path or the Hub URL; it is part of each video's fingerprint
    root: Path
    hub: HubCache | None
    skip_bad: bool = False

    @property
    def digest(self) -> str:
        return hash_json(self.name)[:32]

    def fetch_files(self, files: Sequence[StoredFile]) -> None:
        if self.hub:
            self.hub.fetch([file.path for file in files])

    def find_incomplete_files(self, files: Sequence[StoredFile]) -> list[StoredFile]:
        """Return the local files that are missing or have the wrong size, without reading or fetching any."""
        return [] if self.hub else [file for file in files if not file.is_present(self.root)]

    def find_corrupt_files[File: StoredFile](self, files: Sequence[File]) -> list[File]:
        """Fetch the files, and return those that are missing or do not match the manifest."""
        self.fetch_files(files)
        return [
            file for file in files if not file.is_present(self.root) or hash_file(self.root / file.path) != file.sha256
        ]

    def verify_files(self, files: Sequence[StoredFile]) -> None:
        """Fetch the files, and raise SourceUnavailableError if one does not match the manifest."""
        if corrupt_files := self.find_corrupt_files(files):
            raise self.create_error(corrupt_files[0])

    def create_error(self, corrupt_file: StoredFile) -> SourceUnavailableError:
        skip_hint = f" Or pass {format_option('skip_bad', True)} to keep the data that is intact."
        return SourceUnavailableError(
            f"{self.root / corrupt_file.path} is missing or does not match the manifest's checksum.",
            f"Restore it from a backup.{'' if self.skip_bad else skip_hint}",
        )


@dataclass(frozen=True)
class DatasetFile:
    """A file that is reused unchanged. On the same file system it is hard-linked, and uses no disk space."""

    location: DatasetLocation
    file: StoredFile

    @property
    def fingerprint(self) -> str:
        return self.file.sha256

    def write(self, path: Path) -> FileDigest:
        self.location.verify_files([self.file])
        source_path = (self.location.root / self.file.path).resolve()
        try:
            os.link(source_path, path)
        except OSError as error:
            _logger.debug("Copying %s, because hard-linking failed: %s", source_path, error.strerror)
            shutil.copyfile(source_path, path)
        return FileDigest(self.file.sha256, self.file.bytes)


@dataclass(frozen=True)
class StoredImageReader:
    """The ImageReaderFactory, and also the ImageReader, of a stored video."""

    location: DatasetLocation
    video: StoredVideo
    shards_to_verify: Sequence[StoredFile]
    image_locations: Mapping[ImageKey, ImageLocation] = field(default_factory=dict)  # they replace the page index

    @contextmanager
    def open(self) -> Iterator[Self]:
        self.location.verify_files(self.shards_to_verify)
        yield self

    def read_pixels(self, key: ImageKey) -> Array:
        modality_name, frame = key
        with translate_errors(_create_video_error):
            if self.image_locations:
                return png.decode(self.read_png(key))
            return self.video.read_pixels(MODALITIES[modality_name], frame)

    def read_png(self, key: ImageKey) -> bytes:
        modality_name, frame = key
        with translate_errors(_create_video_error):
            if self.image_locations:
                return self.image_locations[key].read_png(self.location.root)
            return self.video.read_png(MODALITIES[modality_name], frame)


def _create_video_error(cause: Exception) -> SourceUnavailableError | None:
    """Convert an error in reading the source dataset into one that fails the entire video."""
    return SourceUnavailableError(cause.message, cause.hint) if isinstance(cause, C3VDError) else None


def _infer_raw_color_frames(stored: StoredVideo, trajectory: Trajectory | None) -> set[int]:
    """Infer the raw video's color frames from the manifest, which records only their count and the missing ones."""
    entry = stored.entry
    known_frames = {*stored.frames, *entry.get_unreadable_frames(COLOR.name)}
    missing_frames = set(parse_ranges(entry.missing[COLOR.name].numbers)) if COLOR.name in entry.missing else set()
    frame_count = entry.found[COLOR.name]
    first_frame = min(known_frames | missing_frames)

    candidates = [known_frames]
    if trajectory:
        candidates.append(set(trajectory.frames) - missing_frames)
    candidates.append(set(range(first_frame, first_frame + frame_count + len(missing_frames))) - missing_frames)
    for frames in candidates:
        if len(frames) == frame_count and known_frames <= frames:
            return frames
    return known_frames  # the raw video had every nth frame, and only some of those are stored


def _find_unstored_images(
    stored: StoredVideo, raw_frames: set[int], location: DatasetLocation
) -> dict[ImageKey, BadInput]:
    """Return an error for each raw image that the dataset lacks.

    An image that was dropped because of invalid input gets PreviouslySkippedError, which a build tolerates.
    An image that the dataset's settings omitted gets an error that fails the video.
    """
    errors: dict[ImageKey, BadInput] = {}
    for modality_name in MODALITIES:
        for frame in stored.entry.get_unreadable_frames(modality_name):
            errors[modality_name, frame] = PreviouslySkippedError()
    invalid_frames = {frame for _, frame in errors}.union(stored.entry.jumps)

    neighbor_offset = _get_neighbor_offset(stored.settings)
    omitted_frames = []
    for frame in sorted(raw_frames.difference(stored.frames)):
        errors[COLOR.name, frame] = PreviouslySkippedError()
        if invalid_frames.isdisjoint(range(frame - neighbor_offset, frame + neighbor_offset + 1)):
            omitted_frames.append(frame)

    omitted_ranges = format_list(format_ranges(omitted_frames).split(", "), _MAX_LISTED_RANGES)
    omitted_error = BadInput(
        f"{location.name} was built without frames {omitted_ranges} of {stored.name}, "
        "but the requested settings need some of them.",
        f"Use that dataset's layout, stride, step, {format_option('min_motion')} and frame ranges. "
        f"Or build from a master ({format_option('config', 'master')}), or from the raw data.",
    )
    for frame in omitted_frames:
        errors[COLOR.name, frame] = omitted_error
    return errors


def _get_neighbor_offset(settings: DatasetSettings) -> int:
    """Return the distance in frames from a row's frame to its neighbors, or 0 if rows have none."""
    return settings.stride if settings.layout == "triplets" else 0
