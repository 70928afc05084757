"""The `Exporter` base class, and the scene and frame data that an exporter reads."""

import json
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar

import numpy as np

from c3vd_build.catalog.modalities import COLOR, DEPTH
from c3vd_build.core.cameras import Pinhole, compute_unit_depth_points
from c3vd_build.core.poses import Trajectory
from c3vd_build.core.units import FAR_DEPTH_CODE, METERS_PER_CODE, LengthUnit
from c3vd_build.core.warping import transform_points
from c3vd_build.loaders.video import StoredVideo
from c3vd_build.storage import png
from c3vd_build.storage.schema import encode_field_mask
from c3vd_build.utils.types import Array

MASK_FILE = "mask.png"
MESH_FILE = "mesh.ply"
FAR_DEPTH_M = FAR_DEPTH_CODE * METERS_PER_CODE
# The positions in a scene that its readers hold out. They count the scene's files in name order, from 0.
SPLATTING_HELD_OUT = slice(0, None, 8)
_ENDOGSLAM_HELD_OUT = slice(7, None, 8)

# Path relative to the scene's directory -> function that returns the file's bytes.
# Encoding is deferred so that every path can be checked for conflicts before anything is written.
type FrameEncoders = dict[str, Callable[[Frame], bytes]]  # {} in a path is replaced by the frame's stem
type SceneEncoders = dict[str, Callable[[], bytes]]


class Exporter(ABC):
    """The file layout and encoding of one scene in one format.

    An exporter does no I/O on the scene's directory, and need not handle the mask, the point cloud or the mesh.
    It is pickled for worker processes, so only `frame_data` carries state from the frames to the scene encoders.

    Attributes:
        record_name: The format's identifier in the export record's hash. It must be unique and must never change,
            or existing scenes stop being up to date.
        units: The supported length units by name, the default first.
        requires_depth: Whether the format's readers need depth images.
        frame_data: The result of `collect_frame_data` for each of `scene.frames`, set before scene encoders run.
    """

    record_name: ClassVar[str]
    units: ClassVar[dict[str, LengthUnit]]
    requires_depth: ClassVar[bool] = False

    def __init__(self, scene: Scene) -> None:
        self.scene = scene
        self.frame_data: list[dict[str, Any]] = []

    @property
    def has_depth_images(self) -> bool:
        """Whether each frame gets a depth image."""
        return self.scene.has_depth

    @abstractmethod
    def get_frame_encoders(self) -> FrameEncoders:
        """Return the encoders of the files that each frame has."""

    @abstractmethod
    def get_scene_encoders(self) -> SceneEncoders:
        """Return the encoders of the per-scene files, which run after every frame is written."""

    @staticmethod
    @abstractmethod
    def format_usage_hint(unit: LengthUnit) -> str:
        """Return the instructions for reading this format's depth correctly."""

    def collect_frame_data(self, frame: Frame) -> dict[str, Any]:
        """Return the picklable values that the scene encoders need from `frame`."""
        return {}

    def get_png_copy_encoders(self, color_directory: str, depth_directory: str) -> FrameEncoders:
        """Return frame encoders that copy the stored color PNG and, if the scene has depth, the depth PNG."""
        encoders: FrameEncoders = {color_directory + "/{}.png": Frame.read_color_png}
        if self.scene.has_depth:
            encoders[depth_directory + "/{}.png"] = Frame.read_depth_png
        return encoders


@dataclass(frozen=True)
class Scene:
    """Frames of one video that all have a pose, with no discontinuity between them."""

    name: str
    video: StoredVideo
    frames: list[int]
    unit: LengthUnit
    has_depth: bool  # for every frame
    has_mesh: bool

    @property
    def camera(self) -> Pinhole:
        assert self.video.camera_setup.view
        return self.video.camera_setup.view

    @property
    def trajectory(self) -> Trajectory:
        assert self.video.trajectory
        return self.video.trajectory

    @cached_property
    def mask_png(self) -> bytes | None:
        """The encoded field mask, or None if the view has no empty pixels."""
        return encode_field_mask(self.video.camera_setup)

    @cached_property
    def surface_frames(self) -> list[int]:
        """The frames whose depth and color may become points, because no reader holds them out."""
        if not self.has_depth:
            return []
        return sorted(set(self.frames).difference(self.frames[SPLATTING_HELD_OUT], self.frames[_ENDOGSLAM_HELD_OUT]))

    @property
    def initial_point_frames(self) -> list[int]:
        """The frames that initial points are sampled from. Random points leak nothing, so every frame gets some."""
        return self.surface_frames or self.frames

    @property
    def point_cloud_file(self) -> str:
        """The point cloud's file name, which keeps random points from being mistaken for ground truth."""
        return "points.ply" if self.surface_frames else "random_points.ply"

    @cached_property
    def field_mask(self) -> Array:
        """An (H, W) bool array that is False at empty pixels."""
        if mask_png := self.mask_png:
            return png.decode(mask_png) > 0
        return np.ones((self.camera.height, self.camera.width), bool)

    @cached_property
    def field_pixel_indices(self) -> Array:
        """The row-major indices of the pixels that are not empty."""
        return np.flatnonzero(self.field_mask)

    @cached_property
    def unit_depth_xy(self) -> list[Array]:
        """The x and y of each pixel's ray at a depth of 1, as two row-major (H * W,) arrays."""
        return [axis.ravel() for axis in compute_unit_depth_points(self.camera)]

    def compute_world_from_cameras(self) -> Array:
        """Return the (N, 4, 4) poses of `frames`, with translations in `unit`."""
        poses = self.trajectory.get_world_from_camera(self.frames)
        poses[:, :3, 3] /= self.unit.metres
        return poses

    def get_intrinsics(self, first_pixel_center: float = 0) -> list[float]:
        """Return fx, fy, cx and cy, in pixels. Some tools put the first pixel's center at 0.5 instead of 0."""
        (fx, _, cx), (_, fy, cy), _ = self.camera.matrix.tolist()
        return [fx, fy, cx + first_pixel_center, cy + first_pixel_center]


class Frame:
    """One frame of a scene. Each image is decoded lazily, and at most once."""

    def __init__(self, scene: Scene, index: int) -> None:
        self.scene = scene
        self.index = index
        self.world_from_camera = scene.trajectory.get_world_from_camera(index)  # in meters

    @cached_property
    def rgb(self) -> Array:
        return self.scene.video.read_pixels(COLOR, self.index)

    @cached_property
    def depth_m(self) -> Array:
        """The (H, W) depth, with 0 where it is not valid."""
        return self.scene.video.read_depth_m(self.index)

    @cached_property
    def depth_or_far_m(self) -> Array:
        """The depth, with FAR_DEPTH_M where it is not valid. That includes empty pixels: see `Scene.field_mask`."""
        return np.where(self.depth_m > 0, self.depth_m, np.float32(FAR_DEPTH_M))

    def read_color_png(self) -> bytes:
        return self.scene.video.read_png(COLOR, self.index)

    def read_depth_png(self) -> bytes:
        return self.scene.video.read_png(DEPTH, self.index)

    def get_colors(self, pixel_indices: Array) -> Array:
        """Return the (N, 3) uint8 colors at the row-major `pixel_indices`."""
        return self.rgb.reshape(-1, 3).take(pixel_indices, axis=0)

    def unproject_pixels(self, pixel_indices: Array, depth_m: Array) -> list[Array]:
        """Return the world x, y and z, in meters, of the points at `depth_m` on the rays of `pixel_indices`."""
        x, y = (axis.take(pixel_indices) * depth_m for axis in self.scene.unit_depth_xy)
        return transform_points(x, y, depth_m, self.world_from_camera)


def format_stem(frame_index: int) -> str:
    """Return the name, without a suffix, of a frame's files."""
    return f"{frame_index:06d}"


def encode_json(value: object) -> bytes:
    return json.dumps(value, indent=1).encode() + b"\n"
