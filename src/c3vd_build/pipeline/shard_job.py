"""The unit of work: writing one shard. A job is picklable and idempotent, so any executor can run it."""

import uuid
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

from msgspec import Struct, field

from c3vd_build.catalog.colonoscope import create_field_mask
from c3vd_build.catalog.modalities import LABEL_MODALITIES, MODALITIES, ImageKey
from c3vd_build.config.options import DatasetSettings, Layout
from c3vd_build.core.pose_composer import compose_triplet_poses
from c3vd_build.core.poses import Trajectory
from c3vd_build.core.resampling import Resampler
from c3vd_build.core.triplet_sampler import make_triplet
from c3vd_build.core.undistortion import PinholeDownscaler, Undistorter
from c3vd_build.errors import BadInput, SourceUnavailableError
from c3vd_build.pipeline.video_plan import ShardPlan
from c3vd_build.sources.base import CopyableFile, FileDigest, ImageReader, ImageReaderFactory
from c3vd_build.storage import png
from c3vd_build.storage.manifest import CameraSetup
from c3vd_build.storage.parquet_writer import ShardWriter
from c3vd_build.storage.schema import (
    Row,
    build_frame_values,
    build_triplet_values,
    get_frame_image_keys,
    get_triplet_image_keys,
    normalize_intrinsics,
)


@dataclass(frozen=True)
class ShardJob:
    """The inputs and output paths of one shard."""

    output_paths: list[Path]  # the rows file, then the neighbors file if the shard has neighbor frames
    dataset_name: str
    video_name: str
    shard: ShardPlan
    dataset_settings: DatasetSettings
    reusable_files: list[CopyableFile]  # one for each output path, or none if the shard must be converted
    reader_factory: ImageReaderFactory
    available_images: frozenset[ImageKey]
    trajectory: Trajectory | None
    source_camera_setup: CameraSetup
    target_camera_setup: CameraSetup
    fail_fast: bool  # stop at the first bad image instead of finding all


class ShardResult(Struct, frozen=True):
    """The digests of a shard's files. It is stored as JSON beside them, so that a build can resume."""

    rows: FileDigest
    neighbors: FileDigest | None = field(default=None, name="neighbours")

    @property
    def digests(self) -> list[FileDigest]:
        """In the order of `ShardJob.output_paths`."""
        return [self.rows, self.neighbors] if self.neighbors else [self.rows]


@dataclass(frozen=True)
class ShardFailure:
    """Why a job wrote nothing."""

    image_errors: dict[ImageKey, BadInput]
    video_error: BadInput | None = None  # an error that fails the entire video


def run_shard_job(job: ShardJob) -> ShardResult | ShardFailure:
    """Write the job's files under temporary names, and rename them on success."""
    partial_paths = [path.with_suffix(f".{uuid.uuid4().hex}.partial") for path in job.output_paths]
    try:
        if job.reusable_files:
            digests = [file.write(path) for file, path in zip(job.reusable_files, partial_paths, strict=True)]
        else:
            with job.reader_factory.open() as reader:
                converter = _ImageConverter(job, reader)
                digests = _write_parquet_files(job, converter, partial_paths)
            if converter.errors:
                return ShardFailure(converter.errors)
        for partial_path, path in zip(partial_paths, job.output_paths, strict=True):
            partial_path.replace(path)
        return ShardResult(*digests)
    except BadInput as error:
        return ShardFailure({}, error)
    finally:
        for partial_path in partial_paths:
            partial_path.unlink(missing_ok=True)


def write_rows(job: ShardJob, converter: _ImageConverter, writers: Mapping[Layout, ShardWriter]) -> None:
    """Sample, undistort, compose the poses of, and write each row of a shard, in frame order."""
    settings = job.dataset_settings
    constants = {"dataset_name": job.dataset_name, "sequence": job.video_name}
    intrinsics = {"K": normalize_intrinsics(job.target_camera_setup.view)}
    layouts: dict[int, Layout] = dict.fromkeys(job.shard.frames, settings.layout)
    layouts.update(dict.fromkeys(job.shard.neighbor_frames, "frames"))

    for frame, layout in sorted(layouts.items()):
        converter.evict_before(frame - settings.stride)
        if layout == "triplets":
            triplet = make_triplet(frame, settings.stride)  # 1. triplet sampler
            images = converter.convert_images(get_triplet_image_keys(*triplet))  # 2. undistortion
            poses = compose_triplet_poses(job.trajectory, *triplet)  # 3. pose composer
            values = build_triplet_values(triplet, poses, settings.source_fps)
        else:
            images = converter.convert_images(get_frame_image_keys(frame))
            values = build_frame_values(frame, settings.source_fps, job.trajectory)
        if not converter.errors:
            writers[layout].write_row(constants | intrinsics | images | values)  # 4. Parquet writer
        elif job.fail_fast:
            return


def _write_parquet_files(job: ShardJob, converter: _ImageConverter, paths: list[Path]) -> list[FileDigest]:
    camera = job.target_camera_setup.camera
    layouts: list[Layout] = [job.dataset_settings.layout]
    if job.shard.neighbor_frames:
        layouts.append("frames")
    writers: dict[Layout, ShardWriter] = {}
    with ExitStack() as stack:
        for layout, path in zip(layouts, paths, strict=True):
            stream = stack.enter_context(path.open("wb"))
            writers[layout] = stack.enter_context(ShardWriter(stream, layout, camera.width * camera.height))
        write_rows(job, converter, writers)
    return [
        FileDigest(writer.sha256, path.stat().st_size) for writer, path in zip(writers.values(), paths, strict=True)
    ]


class _ImageConverter:
    """Decodes, undistorts and encodes images, with a cache so that each is converted once."""

    def __init__(self, job: ShardJob, reader: ImageReader) -> None:
        self._job = job
        self._reader = reader
        self._cache: dict[ImageKey, bytes | None] = {}
        self.errors: dict[ImageKey, BadInput] = {}

    def convert_images(self, keys: Mapping[str, ImageKey]) -> Row:
        """Return a PNG, or None, for each column in `keys`, and the labels' `has_*` columns."""
        for key in keys.values():
            if key not in self._cache:
                self._cache[key] = self._convert_image(key) if key in self._job.available_images else None
        row: Row = {column: self._cache[key] for column, key in keys.items()}
        return row | {f"has_{label.column}": row[label.column] is not None for label in LABEL_MODALITIES}

    def evict_before(self, first_frame: int) -> None:
        self._cache = {key: data for key, data in self._cache.items() if key[1] >= first_frame}

    def _convert_image(self, key: ImageKey) -> bytes | None:
        source, target = self._job.source_camera_setup, self._job.target_camera_setup
        try:
            if source == target:
                return self._reader.read_png(key)
            pixels = self._reader.read_pixels(key)
        except SourceUnavailableError:
            raise
        except BadInput as error:
            self.errors[key] = error
            return None
        modality, _ = key
        return png.encode(MODALITIES[modality].resample(get_resampler(source, target), pixels))


@lru_cache(maxsize=2)
def get_resampler(source: CameraSetup, target: CameraSetup) -> Resampler:
    field_mask = create_field_mask(target.fisheye)
    if source.view:
        return PinholeDownscaler(field_mask, source.view, target.camera)
    return Undistorter(field_mask, target.camera)
