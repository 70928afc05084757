"""The evaluation protocol: an [evaluate] table combined with the caller's options, and the camera of its crop."""

import json
import math
import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, Self, get_args

import cv2
import numpy as np

from c3vd_build.catalog.videos import parse_video_name
from c3vd_build.config.loader import Config, Configs, MergedConfig, merge_configs
from c3vd_build.config.options import Alignment, Coverage, Metric, PoseConvention, ScoringSettings
from c3vd_build.config.splits import assign_splits
from c3vd_build.core.cameras import Camera, Fisheye, create_pixel_grid, rescale_coordinate
from c3vd_build.core.units import LENGTH_UNITS
from c3vd_build.errors import BadSettings, IncompatibleDatasetError, format_option
from c3vd_build.storage.manifest import Manifest
from c3vd_build.utils.text import format_count, format_list
from c3vd_build.utils.types import Array


@dataclass(frozen=True)
class Protocol:
    """The rules of one evaluation. An option that the caller omitted is None; validation only rejects such defaults."""

    scoring: ScoringSettings
    alignments: list[Alignment]
    metrics: list[Metric]
    inverse: bool | None
    unit_mm: float | None
    covers: Coverage | None
    convention: PoseConvention | None
    pose_unit_mm: float | None
    pose_fps: float | None  # frames per second of a TUM file's timestamps
    input_size: tuple[int, int] | None  # the size that a Scorer stretches its inputs to

    @property
    def is_inverse(self) -> bool:
        return bool(self.inverse)

    @property
    def mm_per_unit(self) -> float:
        return self.unit_mm or LENGTH_UNITS["m"].length_mm

    @property
    def declared_coverage(self) -> Coverage | None:
        """The `covers` of the caller, or else the one that `input_size` or the [evaluate] table implies."""
        return self.covers or ("view" if self.input_size else self.scoring.covers)

    @property
    def has_cross_frame_scores(self) -> bool:
        """Whether a frame's scores depend on other frames."""
        return any(alignment.startswith("video-") for alignment in self.alignments) or "temporal" in self.metrics

    def confirm_defaults(self) -> Self:
        """Return the same rules with explicit values for the omitted options, so that validation only warns."""
        return replace(
            self,
            inverse=self.is_inverse,
            unit_mm=self.mm_per_unit,
            covers=self.declared_coverage or "view",
            convention=self.convention or "cam2world",
            pose_unit_mm=self.pose_unit_mm or LENGTH_UNITS["m"].length_mm,
        )

    def crop_camera(self, camera: Camera) -> CroppedCamera:
        """Return the camera of the scored image: `camera` restricted to the protocol's crop."""
        left, top, right, bottom = self.scoring.crop or (0, 0, camera.width - 1, camera.height - 1)
        return CroppedCamera.from_rectangle(camera, left, top, right + 1 - left, bottom + 1 - top)


@dataclass(frozen=True)
class CroppedCamera:
    """A Camera whose image is a rectangle of another camera's image, resized to `width` x `height`."""

    camera: Camera
    left: int
    top: int
    crop_width: int
    crop_height: int
    width: int
    height: int

    @classmethod
    def from_rectangle(cls, camera: Camera, left: int, top: int, width: int, height: int) -> Self:
        return cls(camera, left, top, crop_width=width, crop_height=height, width=width, height=height)

    @property
    def is_uncropped(self) -> bool:
        return (self.crop_width, self.crop_height) == (self.camera.width, self.camera.height)

    @property
    def focal_px(self) -> float:
        return self.camera.focal_px * self.width / self.crop_width

    def crop_image(self, image: Array) -> Array:
        """Return the rectangle of an image of `camera` as a contiguous array, without resizing it."""
        rows = slice(self.top, self.top + self.crop_height)
        columns = slice(self.left, self.left + self.crop_width)
        return np.ascontiguousarray(image[rows, columns])

    def crop_center(self, aspect_ratio: float) -> Self:
        """Return the largest centered crop whose width / height is `aspect_ratio`."""
        width = max(1, min(self.crop_width, round(self.crop_height * aspect_ratio)))
        height = max(1, min(self.crop_height, round(self.crop_width / aspect_ratio)))
        left = self.left + (self.crop_width - width) // 2
        top = self.top + (self.crop_height - height) // 2
        return self.from_rectangle(self.camera, left, top, width, height)

    def resized(self, width: int, height: int) -> Self:
        return replace(self, width=width, height=height)

    def rays(self, u: Array, v: Array) -> tuple[Array, Array, Array]:
        uncropped_u = rescale_coordinate(u, self.crop_width / self.width) + self.left
        uncropped_v = rescale_coordinate(v, self.crop_height / self.height) + self.top
        return self.camera.rays(uncropped_u, uncropped_v)

    def project(self, x: Array, y: Array, z: Array) -> tuple[Array, Array]:
        uncropped_u, uncropped_v = self.camera.project(x, y, z)
        u = rescale_coordinate(uncropped_u - self.left, self.width / self.crop_width)
        v = rescale_coordinate(uncropped_v - self.top, self.height / self.crop_height)
        return u, v


def resolve_scoring_settings(manifest: Manifest, config: Configs, protocol: Config | None) -> ScoringSettings:
    """Return the [evaluate] table of `protocol`, or else of `config`, or else the one that the dataset stores."""
    merged_config = merge_configs(config, {})
    _check_config_view(manifest, merged_config)
    _check_default_config_splits(manifest, merged_config)
    if protocol is not None:
        scoring = _read_protocol(protocol)
    else:
        scoring = merged_config.settings.evaluate if "evaluate" in merged_config.values else manifest.evaluate
    for camera_setup in manifest.cameras.values():
        camera = camera_setup.camera
        if scoring.crop and (scoring.crop[2] >= camera.width or scoring.crop[3] >= camera.height):
            raise IncompatibleDatasetError(
                f"The crop {list(scoring.crop)} exceeds the frames of {camera.width} x {camera.height} px; "
                f"expected right < {camera.width} and bottom < {camera.height}."
            )
    return scoring


def _read_protocol(protocol: Config) -> ScoringSettings:
    config = merge_configs(protocol, {}, "protocol")
    if "evaluate" not in config.values:
        name = os.fspath(protocol)
        raise BadSettings(
            f"{format_option('protocol', name)} has no [evaluate] table.",
            f"To use its splits and its selection of videos, pass {format_option('config', name)} instead.",
        )
    return config.settings.evaluate


def _check_config_view(manifest: Manifest, config: MergedConfig) -> None:
    dataset_view = manifest.settings.view
    config_view = config.values.get("view", dataset_view)
    if config_view == dataset_view:
        return
    origin = config.origins["view"]
    hint = "Build a dataset with that config."
    if config.origins.get("evaluate") == origin and not config.settings.evaluate.crop:  # a crop is specific to its view
        hint += f" To use only its [evaluate] table, pass {format_option('protocol', origin)} instead."
    raise IncompatibleDatasetError(
        f"{origin} scores the {config_view} view, but the dataset has the {dataset_view} view.", hint
    )


def _check_default_config_splits(manifest: Manifest, config: MergedConfig) -> None:
    """Raise BadSettings if the shipped `default` config, usually passed for its rules, reassigns a stored video."""
    if not config.ignores_stored_settings or config.origins["splits"].removesuffix(".toml") != "default":
        return
    splits = config.values["splits"]
    reassigned_names = [
        name for name, video in manifest.videos.items() if assign_splits(parse_video_name(name), splits) != video.parts
    ]
    if reassigned_names:
        inline_table = ", ".join(f"{split} = {json.dumps(patterns)}" for split, patterns in splits.items())
        raise BadSettings(
            f"{format_option('config', 'default')} would change the stored split of "
            f"{format_count(len(reassigned_names), 'video')}: {format_list(reassigned_names, 5)}.",
            f"To score the stored splits by the default rules, pass {format_option('protocol', 'default')} instead. "
            f"To score the default splits, also pass {format_option('config', 'splits.toml')}, a file with this line: "
            f"splits = {{{inline_table}}}",
        )


def parse_choices(values: str | Sequence[str] | None, literal_type: Any, option: str) -> list[Any]:
    """Validate the `values` of `option` against a Literal type, and return them in that type's order."""
    choices = get_args(literal_type)
    requested = [values] if isinstance(values, str) else list(values or ())
    if unknown := [value for value in requested if value not in choices]:
        raise BadSettings(
            f"Invalid value {unknown[0]!r} for {format_option(option)}.", f"Choose from: {format_list(choices)}."
        )
    return [choice for choice in choices if choice in requested]


def parse_choice(value: str | None, literal_type: Any, option: str) -> Any:
    """Validate the `value` of `option` against a Literal type, and return it."""
    return next(iter(parse_choices(value, literal_type, option)), None)


def parse_unit_mm(unit: str | float | None, option: str) -> float | None:
    """Return the length in millimeters of a unit symbol or a number of millimeters. None stays None."""
    if unit is None:
        return None
    with suppress(TypeError, ValueError):
        unit_mm = LENGTH_UNITS[str(unit)].length_mm if str(unit) in LENGTH_UNITS else float(unit)
        if 0 < unit_mm < math.inf:
            return unit_mm
    raise BadSettings(
        f"Invalid value {unit!r} for {format_option(option)}: expected {format_list(LENGTH_UNITS)} or a positive "
        "number of millimeters per unit."
    )


def parse_fps(fps: float | None, option: str) -> float | None:
    """Validate the frame rate `fps` of `option`, and return it. None stays None."""
    if fps is None:
        return None
    with suppress(TypeError, ValueError):
        if 0 < float(fps) < math.inf:
            return float(fps)
    raise BadSettings(f"Invalid value {fps!r} for {format_option(option)}: expected a positive, finite number.")


def resample_raw_image(image: Array, fisheye: Fisheye, target_camera: CroppedCamera) -> Array:
    """Bilinearly resample an image of any size that covers the full raw frame onto the pixels of `target_camera`."""
    if target_camera.camera == fisheye:
        resized = cv2.resize(image, (fisheye.width, fisheye.height), interpolation=cv2.INTER_LINEAR)
        return target_camera.crop_image(resized)
    u, v = _compute_remap_coordinates(target_camera, fisheye.resized(image.shape[1], image.shape[0]))
    return cv2.remap(image, u, v, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE)


@lru_cache(maxsize=4)
def _compute_remap_coordinates(target_camera: CroppedCamera, fisheye: Fisheye) -> tuple[Array, Array]:
    u, v = fisheye.project(*target_camera.rays(*create_pixel_grid(target_camera)))
    return u.astype(np.float32), v.astype(np.float32)
