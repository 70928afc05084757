"""The image modalities of a frame: color, depth and occlusion."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import numpy as np

from c3vd_build.core.resampling import Resampler
from c3vd_build.core.units import decode_depth_m
from c3vd_build.utils.types import Array


@dataclass(frozen=True)
class Modality:
    """The names, storage format and resampling method of one image type."""

    name: str  # stored in the manifest and hashed, so its spelling is fixed; also used in messages
    column: str  # of a frame row
    description: str  # for the dataset card; {of} names the center frame in the triplets layout
    suffix: str  # as in 0030_depth.tiff
    directory_names: tuple[str, ...]  # as in the release
    alias_directory_names: tuple[str, ...]  # common alternatives in reorganized copies
    dtype: type[np.uint8] | type[np.uint16]
    channel_count: int
    resampling: Literal["resample_color", "resample_depth", "resample_mask"]  # the method of a Resampler
    png_bytes_per_pixel: float  # on real frames
    convert_to_units: Callable[[Array], Array] = np.asarray  # converts stored values to a loader's output

    def resample(self, resampler: Resampler, pixels: Array) -> Array:
        resampled: Array = getattr(resampler, self.resampling)(pixels)
        return resampled

    def create_zeros(self, width: int, height: int) -> Array:
        shape = (height, width) if self.channel_count == 1 else (height, width, self.channel_count)
        return np.zeros(shape, self.dtype)


COLOR = Modality(
    name="colour",
    column="rgb",
    description="8-bit RGB PNG",
    suffix="color",
    directory_names=("rgb",),
    alias_directory_names=("color", "colour", "colors", "images", "image", "rgbs"),
    dtype=np.uint8,
    channel_count=3,
    resampling="resample_color",
    png_bytes_per_pixel=1.22,
)
DEPTH = Modality(
    name="depth",
    column="depth",
    description="16-bit PNG{of}. The depth along z in meters is value / 65535 * 0.1; {no_depth}",
    suffix="depth",
    directory_names=("depth",),
    alias_directory_names=("depths",),
    dtype=np.uint16,
    channel_count=1,
    resampling="resample_depth",
    png_bytes_per_pixel=0.95,
    convert_to_units=decode_depth_m,
)
OCCLUSION = Modality(
    name="occlusion",
    column="occlusion",
    description="8-bit PNG{of}: 255 where the visible surface hides another surface, otherwise 0. Not a validity mask",
    suffix="occlusion",
    directory_names=("occlusions", "occlusion"),
    alias_directory_names=(),
    dtype=np.uint8,
    channel_count=1,
    resampling="resample_mask",
    png_bytes_per_pixel=0,
)

LABEL_MODALITIES = (DEPTH, OCCLUSION)  # a frame may lack these
MODALITIES = {modality.name: modality for modality in (COLOR, *LABEL_MODALITIES)}

ImageKey = tuple[str, int]  # a modality's name and a frame number
