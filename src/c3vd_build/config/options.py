"""The settings of a build and of scoring. `--help` imports this module, so it imports no large library."""

import operator
import os
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Annotated, Any, Literal, TypedDict

import msgspec
from msgspec import Meta, Struct

from c3vd_build.errors import BadSettings, format_option

Alignment = Literal["none", "median", "video-median", "scale-shift", "video-scale-shift"]
Metric = Literal["bands", "boundary", "temporal"]  # computed only on request
Coverage = Literal["view", "centre", "raw"]  # the region that a predicted depth image covers
ResizeMode = Literal["prediction", "inverse", "truth"]  # what is resized if the depth images differ in size
PoseConvention = Literal["cam2world", "world2cam", "opengl", "curr2next", "next2curr"]  # of a predicted matrix
Size = int | str | tuple[int, int]
Layout = Literal["triplets", "frames"]
View = Literal["pinhole", "fisheye"]
Name = Annotated[str, Meta(pattern=r"^[A-Za-z0-9][A-Za-z0-9_]*\Z")]  # safe as a directory name

MIN_SIZE_PX, MAX_SIZE_PX = 16, 2048
DEFAULT_STRIDE = 1
RELATIVE_CONVENTIONS: tuple[PoseConvention, ...] = ("curr2next", "next2curr")

_Count = Annotated[int, Meta(ge=1, le=1_000_000)]
_Rate = Annotated[float, Meta(ge=0.001, le=10_000)]
_Pixel = Annotated[int, Meta(ge=0)]
_Millimeters = Annotated[float, Meta(ge=0)]


class ScoringSettings(Struct, frozen=True, forbid_unknown_fields=True):
    """The [evaluate] table of a config: the depth evaluation protocol. The manifest stores these fields."""

    crop: tuple[_Pixel, _Pixel, _Pixel, _Pixel] | None = None  # left, top, right, bottom; inclusive
    covers: Coverage | None = None  # None means "view" if the aspect ratios match
    resize: ResizeMode = "prediction"
    score_far: bool = False
    skip_nonpositive: bool = False
    align: list[Alignment] = []
    clip_mm: tuple[_Millimeters, _Millimeters] = (0.001, 100.0)

    def __post_init__(self) -> None:
        if self.crop and (self.crop[0] > self.crop[2] or self.crop[1] > self.crop[3]):
            raise ValueError("crop must be [left, top, right, bottom], with left <= right and top <= bottom")
        if self.clip_mm[0] >= self.clip_mm[1]:
            raise ValueError("clip_mm must be [min, max], with min < max")


class DatasetSettings(Struct, frozen=True):
    """The settings that every shard of a dataset shares."""

    size: tuple[int, int] | None  # size and fov are None for the fisheye view
    fov: float | Literal["auto"] | None
    stride: int
    step: int
    source_fps: float
    min_motion: float
    shard_rows: int
    layout: Layout
    view: View

    @property
    def is_master(self) -> bool:
        """Whether the dataset stores the source's pixels frame by frame, so that it can replace the raw data."""
        return self.view == "fisheye" and self.layout == "frames"

    def to_options(self) -> dict[str, object]:
        """Return the options that reproduce these settings."""
        values = msgspec.structs.asdict(self)
        if self.size:
            values["size"] = f"{self.size[0]}x{self.size[1]}"
        return {key: value for key, value in values.items() if value is not None}


class Settings(Struct, frozen=True):
    """Every build option, with its default and its valid range. The field names are the keys of a config."""

    layout: Layout = "triplets"
    view: View = "pinhole"
    size: Size = 512
    fov: Annotated[float, Meta(ge=1, le=179)] | Literal["auto"] = "auto"
    intrinsics: str | None = None
    stride: _Count | None = None
    fps: _Rate | None = None
    step: _Count | None = None
    source_fps: _Rate = 29.97
    first_frame: Annotated[int, Meta(ge=0, le=999_999_999)] | None = None
    min_motion: Annotated[float, Meta(ge=0, le=1000)] = 0.0
    include: list[str] = []
    exclude: list[str] = []
    splits: dict[Name, list[str]] = msgspec.field(
        default_factory=lambda: {"train": ["*_t1_*", "*_t2_*"], "val": ["*_t4_*"], "test": ["*_t3_*"]}
    )
    evaluate: ScoringSettings = msgspec.field(default_factory=ScoringSettings)
    license: Annotated[str, Meta(pattern=r"^[a-z0-9][a-z0-9.+-]*\Z")] | None = None
    shard_rows: _Count = 64
    workers: Annotated[int, Meta(ge=1, le=1024)] | None = None
    dry_run: bool = False
    overwrite: bool = False
    prune: bool = False
    skip_bad: bool = False
    trust_poses: bool = False

    def to_dataset_settings(self) -> DatasetSettings:
        """Resolve the size, stride and step. Raise BadSettings for an invalid size, or for both stride and fps."""
        if self.stride and self.fps:
            options = f"{format_option('stride', self.stride)} and {format_option('fps', self.fps)}"
            raise BadSettings(f"{options} are mutually exclusive.", "Set one of them, not both.")
        stride = max(1, round(self.source_fps / self.fps)) if self.fps else self.stride or DEFAULT_STRIDE
        is_pinhole = self.view == "pinhole"
        return DatasetSettings(
            size=parse_size(self.size, format_option("size"), MIN_SIZE_PX, MAX_SIZE_PX) if is_pinhole else None,
            fov=self.fov if is_pinhole else None,
            stride=stride,
            step=self.step or stride,
            source_fps=self.source_fps,
            min_motion=self.min_motion,
            shard_rows=self.shard_rows,
            layout=self.layout,
            view=self.view,
        )


DEFAULTS = Settings()


class Options(TypedDict, total=False):
    """The keyword options of `build`. None selects the value from the config, the dataset or the defaults."""

    layout: Layout | None
    view: View | None
    size: Size | None
    fov: float | Literal["auto"] | None
    intrinsics: str | os.PathLike[str] | None
    stride: int | None
    fps: float | None
    step: int | None
    source_fps: float | None
    first_frame: int | None
    min_motion: float | None
    include: str | Sequence[str] | None
    exclude: str | Sequence[str] | None
    splits: Mapping[str, Sequence[str]] | None
    license: str | None
    shard_rows: int | None
    workers: int | None
    dry_run: bool | None
    overwrite: bool | None
    prune: bool | None
    skip_bad: bool | None
    trust_poses: bool | None


def parse_size(size: Any, option: str = "size", min_px: int = 2, max_px: int = 16384) -> tuple[int, int]:
    """Return (width, height) from N, "N", "WxH" or a pair. `option` names the value in errors."""
    with suppress(TypeError, ValueError):
        if isinstance(size, str):
            sides = [int(side) for side in re.split("[xX]", size)]
        elif hasattr(size, "__len__"):
            sides = [operator.index(side) for side in size]
        else:
            sides = [operator.index(size)]
        if len(sides) in (1, 2) and min_px <= min(sides) and max(sides) <= max_px:
            return sides[0], sides[-1]
    raise BadSettings(f"{option} cannot be {size!r}: expected N or WxH, with sides from {min_px} to {max_px} px.")
