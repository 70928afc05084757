"""The plan for one video: its camera, its sampled rows, and their division into shards."""

import math
from dataclasses import dataclass
from functools import cache

from msgspec import Struct, field
from msgspec.structs import asdict, replace

from c3vd_build.catalog.colonoscope import create_field_mask
from c3vd_build.catalog.modalities import COLOR, MODALITIES, ImageKey
from c3vd_build.catalog.releases import REAL_RELEASES
from c3vd_build.config.options import DatasetSettings, Settings
from c3vd_build.config.splits import SplitRange
from c3vd_build.core.cameras import Fisheye, Pinhole
from c3vd_build.core.triplet_sampler import (
    compute_frame_spacing,
    filter_by_min_motion,
    find_isolated_frames,
    find_valid_strides,
    make_triplet,
    sample_frames,
    sample_triplets,
    spans_discontinuity,
)
from c3vd_build.errors import BadInput, CorruptFileError, PreviouslySkippedError, format_option
from c3vd_build.pipeline.selection import Action, Decision, Reason
from c3vd_build.sources.base import CopyableFile, SourceVideo
from c3vd_build.storage.manifest import RESAMPLING_VERSION, CameraSetup, Provenance, VideoEntry, hash_json
from c3vd_build.storage.schema import get_frame_image_keys, get_triplet_image_keys
from c3vd_build.utils.text import format_count, format_list, format_ranges


class ShardPlan(Struct, frozen=True):
    """The rows of one shard. Its JSON form is hashed into the names of staged files."""

    split: str
    frames: list[int]  # the frame_idx of each row
    neighbor_frames: list[int] = field(name="neighbours")  # no triplet's center; stored in a separate frames shard


@dataclass(frozen=True)
class VideoPlan:
    """The shards to write for one video."""

    source: SourceVideo
    dataset_settings: DatasetSettings
    camera_setup: CameraSetup
    shards: list[ShardPlan]
    entry: VideoEntry  # the manifest entry, without its files

    @property
    def name(self) -> str:
        return self.source.name.name

    def find_reusable_files(self, shard: ShardPlan) -> list[CopyableFile]:
        """Return the source's files that equal the output of `shard`, or [] if it must be converted."""
        if self.camera_setup != self.source.camera_setup:
            return []
        return self.source.find_copyable_shards(self.dataset_settings, shard.frames, shard.neighbor_frames)

    def list_images(self, shard: ShardPlan) -> list[ImageKey]:
        """Return the source image of every non-null image cell of `shard`, in row order and with repeats."""
        rows = {frame: get_row_images(frame, self.dataset_settings) for frame in shard.frames}
        rows |= {frame: get_frame_image_keys(frame) for frame in shard.neighbor_frames}
        keys = [key for frame in sorted(rows) for key in rows[frame].values()]
        return [(modality, frame) for modality, frame in keys if frame in self.source.images[modality]]

    def estimate_bytes(self, shard: ShardPlan) -> float:
        camera = self.camera_setup.camera
        bytes_per_pixel = sum(MODALITIES[modality].png_bytes_per_pixel for modality, _ in self.list_images(shard))
        return bytes_per_pixel * camera.width * camera.height


@dataclass(frozen=True)
class VideoFailure:
    """Bad input that prevents building a video."""

    message: str  # may name local files
    is_skippable: bool = False  # rows would remain with --skip-bad


type PlanResult = VideoPlan | VideoFailure | Decision  # a Decision skips a valid video that yields no rows


def plan_video(source: SourceVideo | BadInput, parts: list[SplitRange], settings: Settings) -> PlanResult:
    """Plan the rows of `source` within the frame ranges `parts`, without decoding an image."""
    if isinstance(source, BadInput):
        return VideoFailure(str(source))
    dataset_settings = settings.to_dataset_settings()
    camera_name, camera_setup = _choose_camera(source.camera_setup.fisheye, dataset_settings)
    if message := _check_view_conversion(source.camera_setup, camera_setup):
        return VideoFailure(message)

    samples = [_sample_part(source, part, dataset_settings) for part in parts]
    rows = [row for sample in samples for row in sample.rows]
    low_motion_count = sum(sample.low_motion_count for sample in samples)
    if not rows:
        detail = _explain_no_rows(source, parts, dataset_settings, low_motion_count)
        return Decision(Action.SKIP, Reason.NO_ROWS, detail)

    bad_rows = _find_bad_image_rows(source, rows, dataset_settings)
    bad_rows |= _find_discontinuity_rows(source, rows, dataset_settings)
    has_valid_rows = len(bad_rows) < len(rows)
    error = source.discontinuity_error or _find_first_image_error(source, rows, dataset_settings)
    if error and not (settings.skip_bad and has_valid_rows):
        return VideoFailure(str(error), is_skippable=has_valid_rows and isinstance(error, CorruptFileError))
    if not has_valid_rows:
        detail = "every row spans a jump in the poses, or needs an image that was unreadable"
        return Decision(Action.SKIP, Reason.NO_ROWS, detail)

    shards = [shard for sample in samples for shard in _divide_into_shards(sample, bad_rows, dataset_settings)]
    stored_frames = {frame for shard in shards for frame in (*shard.frames, *shard.neighbor_frames)}
    splits = {part.split for part in parts}
    entry = VideoEntry(
        **asdict(_record_resampling(source.provenance, source.camera_setup, camera_setup)),
        split=parts[0].split if len(splits) == 1 else None,
        parts=parts,
        shape=source.name.shape,
        old_name=source.name.old_name,
        misaligned=source.name.misaligned,
        debris=source.name.debris,
        camera=camera_name,
        frames={modality: format_ranges(stored_frames & source.get_usable_frames(modality)) for modality in MODALITIES},
        rows=len(rows) - len(bad_rows),
        rows_too_still=low_motion_count,
        rows_skipped=len(bad_rows),
        shards=[],
        neighbour_shards=[],
        trajectory=None,
        mesh=None,
    )
    return VideoPlan(source, dataset_settings, camera_setup, shards, entry)


def get_row_images(frame: int, settings: DatasetSettings) -> dict[str, ImageKey]:
    """Return the source image of each image column, for the row whose frame_idx is `frame`."""
    if settings.layout == "frames":
        return get_frame_image_keys(frame)
    return get_triplet_image_keys(*make_triplet(frame, settings.stride))


@dataclass(frozen=True)
class _PartSample:
    split: str
    rows: list[int]  # the frame_idx of each row
    low_motion_count: int  # triplets below --min-motion, which are not in `rows`


def _sample_part(source: SourceVideo, part: SplitRange, settings: DatasetSettings) -> _PartSample:
    frames = part.select_frames(source.images[COLOR.name])
    if settings.layout == "frames":
        return _PartSample(part.split, sample_frames(frames, settings.step), 0)
    triplets = sample_triplets(frames, settings.stride, settings.step)
    centers = [center for _, center, _ in filter_by_min_motion(triplets, source.trajectory, settings.min_motion)]
    return _PartSample(part.split, centers, len(triplets) - len(centers))


def _find_bad_image_rows(source: SourceVideo, rows: list[int], settings: DatasetSettings) -> set[int]:
    if not source.image_errors:
        return set()
    return {row for row in rows if not source.image_errors.keys().isdisjoint(get_row_images(row, settings).values())}


def _find_discontinuity_rows(source: SourceVideo, rows: list[int], settings: DatasetSettings) -> set[int]:
    """Return the triplets that span a pose discontinuity, or the frames that have one on each side."""
    discontinuities = source.provenance.jumps
    if not discontinuities:
        return set()
    if settings.layout == "frames":
        return find_isolated_frames(source.images[COLOR.name], discontinuities).intersection(rows)
    return {row for row in rows if spans_discontinuity(make_triplet(row, settings.stride), discontinuities)}


def _find_first_image_error(source: SourceVideo, rows: list[int], settings: DatasetSettings) -> BadInput | None:
    """Return the first error in the frames of `rows` that a source dataset has not accepted already."""
    if not source.image_errors:
        return None
    frames = {frame for row in rows for _, frame in get_row_images(row, settings).values()}
    errors = (error for (_, frame), error in source.image_errors.items() if frame in frames)
    return next((error for error in errors if not isinstance(error, PreviouslySkippedError)), None)


def _divide_into_shards(sample: _PartSample, bad_rows: set[int], settings: DatasetSettings) -> list[ShardPlan]:
    """Divide the rows evenly, to balance the workers' load. `bad_rows` do not shift the shard boundaries."""
    row_count = len(sample.rows)
    shard_count = math.ceil(row_count / settings.shard_rows)
    assigned_frames = set(sample.rows) - bad_rows
    shards = []
    for index in range(shard_count):
        start = row_count * index // shard_count
        end = row_count * (index + 1) // shard_count
        rows = [row for row in sample.rows[start:end] if row not in bad_rows]
        neighbor_frames: set[int] = set()
        if settings.layout == "triplets":
            neighbor_frames = {frame for row in rows for frame in make_triplet(row, settings.stride)} - assigned_frames
        assigned_frames |= neighbor_frames
        if rows:  # an empty shard breaks loading
            shards.append(ShardPlan(sample.split, rows, sorted(neighbor_frames)))
    return shards


@cache
def _choose_camera(lens: Fisheye, settings: DatasetSettings) -> tuple[str, CameraSetup]:
    """Return the camera's name in the manifest, and the output view of `lens`."""
    custom_name = f"custom_{hash_json(lens)[:8]}"
    name = next((release.label for release in REAL_RELEASES if release.lens == lens), custom_name)
    if settings.size is None or settings.fov is None:
        return name, CameraSetup(lens, None)
    if settings.fov == "auto":
        return name, CameraSetup(lens, create_field_mask(lens).find_widest_view(*settings.size))
    return name, CameraSetup(lens, Pinhole(*settings.size, settings.fov))


def _check_view_conversion(source_setup: CameraSetup, target_setup: CameraSetup) -> str | None:
    """Return an error message unless the source is a fisheye view, or the target view at an equal or larger size."""
    source, target = source_setup.view, target_setup.view
    if source is None:
        return None
    if target is None:
        requested = "the fisheye view"
    else:
        has_same_aspect = target.width * source.height == target.height * source.width
        if has_same_aspect and target.fov_degrees == source.fov_degrees and target.width <= source.width:
            return None
        requested = f"{target.width} x {target.height} px at {target.fov_degrees:g} degrees"
    return (
        f"The source has a pinhole view of {source.width} x {source.height} px at {source.fov_degrees:g} degrees, "
        f"which cannot be converted to {requested}. Request the same view at that size or a smaller one. "
        f"Or build from a master ({format_option('config', 'master')}), or from the raw data."
    )


def _record_resampling(provenance: Provenance, source: CameraSetup, target: CameraSetup) -> Provenance:
    if source == target:
        return provenance
    if source.view:
        return replace(provenance, resized_from=[*provenance.resized_from, (source.view.width, source.view.height)])
    return replace(provenance, resampling=RESAMPLING_VERSION)


def _explain_no_rows(
    source: SourceVideo, parts: list[SplitRange], settings: DatasetSettings, low_motion_count: int
) -> str:
    """Return the text for the manifest's `left_out`. It is stored, so it is the same for every caller."""
    if low_motion_count:
        return f"no triplet moves {settings.min_motion:g} mm; lower --min-motion or raise --stride"
    frames = [frame for part in parts for frame in part.select_frames(source.images[COLOR.name])]
    if not frames:
        return "no colour frame" if parts[0].is_unbounded else "no colour frame lies in its ranges in [splits]"
    if len(frames) < 3:
        return f"only {format_count(len(frames), 'colour frame')}, and a triplet needs three"
    interval = compute_frame_spacing(frames)
    if interval != settings.stride and sample_triplets(frames, interval):
        return f"no three frames are {settings.stride} apart, but some are {interval} apart; try --stride {interval}"
    strides = sorted(find_valid_strides(frames, frames) - {settings.stride})
    hint = f"; try --stride {format_list(strides, 3)}" if strides else ""
    return f"no three frames are {settings.stride} apart{hint}"
