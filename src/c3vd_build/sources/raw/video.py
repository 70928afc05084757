"""The SourceVideo implementation for raw data, with its image reader and its mesh."""

import hashlib
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import deflate

from c3vd_build.catalog.colonoscope import MAX_STEP_MM
from c3vd_build.catalog.modalities import COLOR, DEPTH, LABEL_MODALITIES, MODALITIES, ImageKey
from c3vd_build.catalog.releases import Release
from c3vd_build.core.pose_validation import describe_discontinuity
from c3vd_build.core.poses import Trajectory
from c3vd_build.core.resampling import IdentityResampler
from c3vd_build.core.triplet_sampler import compute_frame_spacing
from c3vd_build.errors import BadInput, CorruptFileError, format_option
from c3vd_build.sources.base import FileDigest, ImageReader, SourceVideo
from c3vd_build.sources.filesystems.base import File, FileSystem, read_file
from c3vd_build.sources.raw.calibration import Calibration
from c3vd_build.sources.raw.images import decode_image, is_plain_rgb_png
from c3vd_build.sources.raw.pose_file import RESTORE_HINT, RawPoses
from c3vd_build.storage import png
from c3vd_build.storage.manifest import RESAMPLING_VERSION, CameraSetup, FrameSet, Provenance
from c3vd_build.storage.mesh import MAX_OBJ_BYTES
from c3vd_build.utils.text import format_ranges
from c3vd_build.utils.types import Array

_MESH_COMPRESSION_LEVEL = 4
_MAX_EXPECTED_FRAMES = 1_000_000  # bounds the range that one unrelated file with a huge number can imply


@dataclass(frozen=True, kw_only=True)
class RawVideo(SourceVideo):
    """An opened raw video."""

    images: Mapping[str, Mapping[int, File]]
    release: Release  # may be UNKNOWN
    location: str
    filesystem: FileSystem
    poses: RawPoses | None
    calibration: Calibration
    override_names: list[str]
    trust_poses: bool = False  # from the option of that name, in this build or an earlier one
    trust_discontinuities: bool = False  # `trust_poses`, unless `skip_bad` drops the rows that span them
    is_validation_overridden: bool = False  # pose validation failed, and `trust_poses` accepted the video

    @property
    def camera_setup(self) -> CameraSetup:
        return CameraSetup(self.calibration.lens, None)

    @property
    def calibration_origin(self) -> str:
        return self.calibration.origin

    @property
    def trajectory(self) -> Trajectory | None:
        return self.poses.trajectory if self.poses else None

    @cached_property
    def provenance(self) -> Provenance:
        has_trusted_discontinuities = self.trust_discontinuities and self._has_invalid_discontinuities
        frame_counts = {modality_name: len(files) for modality_name, files in self.images.items()}
        frame_counts["pose"] = frame_counts[COLOR.name] if self.poses else 0
        return Provenance(
            release_key=self.release.key,
            resampling=RESAMPLING_VERSION,
            resized_from=[],
            first_pose_frame=self.trajectory.first_frame if self.trajectory else None,
            rotation_error=self.poses.rotation_error if self.poses else None,
            jumps=[] if has_trusted_discontinuities else self._discontinuities,
            overrides=self.override_names,
            trusted_poses=self.is_validation_overridden or has_trusted_discontinuities,
            found=frame_counts,
            missing=_find_missing_frames(self.images, self.trajectory),
            unreadable=_find_unreadable_frames(self.image_errors, self.trajectory),
        )

    @property
    def discontinuity_error(self) -> BadInput | None:
        if self.poses is None or self.trust_discontinuities or not self._has_invalid_discontinuities:
            return None
        description = describe_discontinuity(self.poses.trajectory, self._discontinuities[0])
        message = f"{self.poses.location}: {description}, expected at most {MAX_STEP_MM} mm."
        if self._is_mostly_discontinuous:
            message += " Its translations must be in millimeters."
        return CorruptFileError(message, f"{RESTORE_HINT} {format_trust_poses_hint()}")

    @property
    def undetermined_settings(self) -> Collection[str]:
        names = []
        if self.calibration.is_provisional:
            names.append("camera")
        if self.poses and len(self.poses.first_frame_candidates) > 1:
            names.append("first_frame")
        return names

    def create_reader_factory(self, keys: Sequence[ImageKey], previous_frame: int = -1) -> RawImageReaderFactory:
        files = {(modality_name, frame): self.images[modality_name][frame] for modality_name, frame in keys}
        return RawImageReaderFactory(self.filesystem, files, self.calibration)

    @cached_property
    def _discontinuities(self) -> list[int]:
        color_frames = self.images[COLOR.name]
        if not self.trajectory or not color_frames:
            return []
        return self.trajectory.find_discontinuities(min(color_frames), max(color_frames), MAX_STEP_MM)

    @property
    def _is_mostly_discontinuous(self) -> bool:
        return 2 * len(self._discontinuities) > len(self.images[COLOR.name])

    @property
    def _has_invalid_discontinuities(self) -> bool:
        # A tracker's output may have a few discontinuities. Poses from which depth was rendered have none.
        return bool(self._discontinuities and self.images[DEPTH.name]) or self._is_mostly_discontinuous


@dataclass(frozen=True)
class RawMesh:
    """An OBJ file, which is stored gzip-compressed."""

    filesystem: FileSystem
    file: File

    @property
    def fingerprint(self) -> str:
        return f"{self.file.size} {self.file.content_version}"

    def write(self, path: Path) -> FileDigest:
        data = read_file(self.filesystem, self.file, MAX_OBJ_BYTES)
        compressed = deflate.gzip_compress(data, _MESH_COMPRESSION_LEVEL)
        byte_count = path.write_bytes(compressed)
        return FileDigest(hashlib.sha256(compressed).hexdigest(), byte_count)


@dataclass(frozen=True)
class RawImageReaderFactory:
    filesystem: FileSystem
    files: dict[ImageKey, File]
    calibration: Calibration

    @contextmanager
    def open(self) -> Iterator[ImageReader]:
        with self.filesystem.open_reader(list(self.files.values())) as read_bytes:
            yield _RawImageReader(self, read_bytes)


def format_trust_poses_hint() -> str:
    return f"If the files are correct, pass {format_option('trust_poses', True)}."


@dataclass(frozen=True)
class _RawImageReader:
    factory: RawImageReaderFactory
    read_bytes: Callable[[File], bytes]

    def read_pixels(self, key: ImageKey) -> Array:
        return self._decode_image(key, self.read_bytes(self.factory.files[key]))

    def read_png(self, key: ImageKey) -> bytes:
        modality = MODALITIES[key[0]]
        data = self.read_bytes(self.factory.files[key])
        pixels = self._decode_image(key, data)  # also validates a file that is returned unchanged
        if modality is COLOR and is_plain_rgb_png(data):
            return data
        return png.encode(modality.resample(IdentityResampler(), pixels))

    def _decode_image(self, key: ImageKey, data: bytes) -> Array:
        location = self.factory.filesystem.format_path(self.factory.files[key].path)
        return decode_image(data, MODALITIES[key[0]], self.factory.calibration, location)


def _find_missing_frames(images: Mapping[str, Collection[int]], trajectory: Trajectory | None) -> dict[str, FrameSet]:
    """Return the expected frames that lack color, and the color frames that lack each label."""
    color_frames = set(images[COLOR.name])
    missing = {COLOR.name: set(_infer_expected_frames(images, trajectory)) - color_frames}
    for modality in LABEL_MODALITIES:
        missing[modality.name] = color_frames.difference(images[modality.name])
    missing["pose"] = set() if trajectory else color_frames
    return _create_frame_sets(missing)


def _find_unreadable_frames(invalid_images: Collection[ImageKey], trajectory: Trajectory | None) -> dict[str, FrameSet]:
    unreadable: dict[str, list[int]] = {modality_name: [] for modality_name in MODALITIES}
    for modality_name, frame in invalid_images:
        unreadable[modality_name].append(frame)
    if trajectory:
        unreadable["pose"] = [frame for frame in trajectory.frames if not trajectory.has_pose(frame)]
    return _create_frame_sets(unreadable)


def _infer_expected_frames(images: Mapping[str, Collection[int]], trajectory: Trajectory | None) -> range:
    """Return the frames that the files imply. A copy of every nth frame is not missing the frames in between."""
    image_frames = {frame for frames in images.values() for frame in frames}
    spacing = compute_frame_spacing(image_frames)
    if spacing == 1 and trajectory:
        return trajectory.frames
    return range(min(image_frames), max(image_frames) + 1, spacing)[:_MAX_EXPECTED_FRAMES]


def _create_frame_sets(frames_by_name: Mapping[str, Collection[int]]) -> dict[str, FrameSet]:
    return {name: FrameSet(len(frames), format_ranges(frames)) for name, frames in frames_by_name.items() if frames}
