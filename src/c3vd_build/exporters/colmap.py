"""Exporters of a COLMAP model, in text and binary form, and of its variant for 3D Gaussian splatting."""

import struct
from collections.abc import Iterator
from functools import cached_property
from itertools import chain
from typing import Any, ClassVar, NamedTuple

import cv2
import numpy as np

from c3vd_build.core.poses import compute_nearest_quaternion, invert_pose
from c3vd_build.core.units import LENGTH_UNITS, LengthUnit
from c3vd_build.errors import format_option
from c3vd_build.exporters.base import Exporter, Frame, FrameEncoders, SceneEncoders, encode_json, format_stem
from c3vd_build.exporters.point_cloud import InitialPoints, project_into_view, sample_initial_points
from c3vd_build.storage import png
from c3vd_build.utils.types import Array

_PINHOLE_MODEL_ID = 1
_CAMERA_ID = 1
_FIRST_PIXEL_CENTER = 0.5
_OBSERVATION_DECIMALS = 2  # removes the rounding error of projecting a point into the image that it was sampled from

# Records of the binary files. In points3D.bin, each point is followed by its track.
_POINT3D_DTYPE = np.dtype(
    [("id", "<u8"), ("xyz", "<f8", 3), ("rgb", "u1", 3), ("error", "<f8"), ("track_length", "<u8")]
)
_OBSERVATION_DTYPE = np.dtype([("xy", "<f8", 2), ("point_id", "<u8")])

_MAX_INVERSE_DEPTH_CODE = 65535
_INVERSE_DEPTH_DIVISOR = 65536  # fixed by the reader
# The maximum code represents an image's minimum depth, clipped to this range. Gaussian splatting culls everything
# nearer than the lower bound, and drops the depth of an image whose scale differs from the median by over 5 times.
_NEAR_DEPTH_RANGE_M = (0.0002, 0.00099)


class _ImageRecord(NamedTuple):
    image_id: int
    camera_from_world: list[float]  # qw, qx, qy, qz, tx, ty, tz
    file_name: str
    observations: Array  # of _OBSERVATION_DTYPE


class ColmapExporter(Exporter):
    """A COLMAP model, as COLMAP, gsplat and GaussianPancakes read it."""

    record_name = "Colmap"
    # The default is millimeters, because Gaussian splatting culls everything nearer than 0.2 units.
    units: ClassVar = {name: LENGTH_UNITS[name] for name in ("mm", "cm", "m")}

    @staticmethod
    def format_usage_hint(unit: LengthUnit) -> str:
        return (
            f"The depth scale is {unit.depth_codes_per_unit:g} per unit. "
            f"For 3D Gaussian splatting, which expects inverse depth, pass {format_option('format', '3dgs')}."
        )

    def get_frame_encoders(self) -> FrameEncoders:
        return self.get_png_copy_encoders("images", "depths")

    def get_scene_encoders(self) -> SceneEncoders:
        scene = self.scene
        camera = (scene.camera.width, scene.camera.height, *scene.get_intrinsics(_FIRST_PIXEL_CENTER))
        return {
            "sparse/0/cameras.txt": lambda: _format_line(_CAMERA_ID, "PINHOLE", *camera).encode(),
            "sparse/0/cameras.bin": lambda: struct.pack("<QIiQQ4d", 1, _CAMERA_ID, _PINHOLE_MODEL_ID, *camera),
            "sparse/0/images.txt": self._encode_images_text,
            "sparse/0/images.bin": self._encode_images_binary,
            "sparse/0/points3D.txt": self._encode_points_text,
            "sparse/0/points3D.bin": self._encode_points_binary,
        }

    def collect_frame_data(self, frame: Frame) -> dict[str, Any]:
        if frame.index not in self.scene.initial_point_frames:
            return {}
        return {"initial_points": sample_initial_points(frame)}

    @cached_property
    def _initial_points_by_frame(self) -> dict[int, InitialPoints]:
        frames = zip(self.scene.frames, self.frame_data, strict=True)
        return {frame_index: data["initial_points"] for frame_index, data in frames if "initial_points" in data}

    @cached_property
    def _observations_by_image(self) -> list[Array]:
        """Each image's _OBSERVATION_DTYPE records.

        An image observes the points that were sampled from it. A held-out image has none, but gsplat's depth loss
        needs some in every image, so it observes those of the nearest other frame that project into its view.
        """
        source_frames = np.array(list(self._initial_points_by_frame))
        point_counts = [len(points.colors) for points in self._initial_points_by_frame.values()]
        first_point_ids = 1 + np.cumsum([0, *point_counts])
        observations_by_image = []
        for frame_index in self.scene.frames:
            source_index = np.abs(source_frames - frame_index).argmin()
            source_points = self._initial_points_by_frame[int(source_frames[source_index])]
            point_indices, pixels = project_into_view(Frame(self.scene, frame_index), source_points.positions_m)
            observations = np.zeros(len(point_indices), _OBSERVATION_DTYPE)
            observations["xy"] = pixels.round(_OBSERVATION_DECIMALS) + _FIRST_PIXEL_CENTER
            observations["point_id"] = first_point_ids[source_index] + point_indices
            observations_by_image.append(observations)
        return observations_by_image

    def _iterate_point_groups(self) -> Iterator[Array]:
        """Yield the points of each track length, as records of a `point` and its (image ID, observation index) rows."""
        samples = self._initial_points_by_frame.values()
        points = np.zeros(sum(len(sample.colors) for sample in samples), _POINT3D_DTYPE)
        points["id"] = 1 + np.arange(len(points))
        points["xyz"] = np.concatenate([sample.positions_m for sample in samples]) / self.scene.unit.metres
        points["rgb"] = np.concatenate([sample.colors for sample in samples])

        observed_ids = np.concatenate([records["point_id"] for records in self._observations_by_image]).astype(np.intp)
        track_elements = np.concatenate(
            [
                np.column_stack([np.full(len(observations), image_id), np.arange(len(observations))])
                for image_id, observations in enumerate(self._observations_by_image, start=1)
            ]
        )
        track_elements = track_elements[np.argsort(observed_ids, kind="stable")]
        track_lengths = np.bincount(observed_ids - 1, minlength=len(points))
        track_starts = np.cumsum(track_lengths) - track_lengths
        points["track_length"] = track_lengths

        for track_length in np.unique(track_lengths).tolist():
            point_indices = np.flatnonzero(track_lengths == track_length)
            group = np.zeros(len(point_indices), [("point", _POINT3D_DTYPE), ("track", "<u4", (track_length, 2))])
            group["point"] = points[point_indices]
            group["track"] = track_elements[track_starts[point_indices, None] + np.arange(track_length)]
            yield group

    def _iterate_images(self) -> Iterator[_ImageRecord]:
        camera_from_world = invert_pose(self.scene.compute_world_from_cameras())
        quaternions_wxyz = np.roll(compute_nearest_quaternion(camera_from_world[:, :3, :3]), 1, axis=1)
        poses = np.hstack([quaternions_wxyz, camera_from_world[:, :3, 3]]).tolist()
        images = zip(self.scene.frames, poses, self._observations_by_image, strict=True)
        for image_id, (frame_index, pose, observations) in enumerate(images, start=1):
            yield _ImageRecord(image_id, pose, f"{format_stem(frame_index)}.png", observations)

    def _encode_images_text(self) -> bytes:
        lines = []
        for image_id, pose, file_name, observations in self._iterate_images():
            observation_text = _format_rows("%.7g %.7g %d ", *observations["xy"].T, observations["point_id"])
            lines.append(_format_line(image_id, *pose, _CAMERA_ID, file_name))
            lines.append(observation_text.rstrip() + "\n")
        return "".join(lines).encode()

    def _encode_images_binary(self) -> bytes:
        chunks = [struct.pack("<Q", len(self.scene.frames))]
        for image_id, pose, file_name, observations in self._iterate_images():
            chunks += [struct.pack("<I7dI", image_id, *pose, _CAMERA_ID), file_name.encode() + b"\0"]
            chunks += [struct.pack("<Q", len(observations)), observations.tobytes()]
        return b"".join(chunks)

    def _encode_points_text(self) -> bytes:
        chunks = []
        for group in self._iterate_point_groups():
            points = group["point"]
            track_columns = group["track"].reshape(len(group), -1).T
            row_format = "%d %.9g %.9g %.9g %d %d %d 0" + " %d" * len(track_columns) + "\n"
            chunks.append(_format_rows(row_format, points["id"], *points["xyz"].T, *points["rgb"].T, *track_columns))
        return "".join(chunks).encode()

    def _encode_points_binary(self) -> bytes:
        groups = list(self._iterate_point_groups())
        return struct.pack("<Q", sum(map(len, groups))) + b"".join(group.tobytes() for group in groups)


class GaussianSplattingExporter(ColmapExporter):
    """A COLMAP model with inverse depth images or, if the view has empty pixels, the field mask as alpha channel."""

    record_name = "Splatting"

    @property
    def has_depth_images(self) -> bool:
        """False for a view with empty pixels: the trainer's depth loss has no mask, and no value means "no target"."""
        return self.scene.has_depth and not self.scene.mask_png

    @staticmethod
    def format_usage_hint(unit: LengthUnit) -> str:
        return "Train with `-d depths` to use the depth."

    def get_frame_encoders(self) -> FrameEncoders:
        encoders: FrameEncoders = {"images/{}.png": _encode_rgba_png if self.scene.mask_png else Frame.read_color_png}
        if self.has_depth_images:
            encoders["depths/{}.png"] = _encode_inverse_depth_png
        return encoders

    def get_scene_encoders(self) -> SceneEncoders:
        encoders = super().get_scene_encoders()
        if self.has_depth_images:
            encoders["sparse/0/depth_params.json"] = self._encode_depth_params
        return encoders

    def collect_frame_data(self, frame: Frame) -> dict[str, Any]:
        data = super().collect_frame_data(frame)
        if self.has_depth_images:
            data["near_depth_m"] = _compute_near_depth_m(frame)
        return data

    def _encode_depth_params(self) -> bytes:
        """Encode each image's scale and offset. The reader computes inverse depth as code / 65536 * scale + offset."""
        params = {}
        for frame_index, data in zip(self.scene.frames, self.frame_data, strict=True):
            scale = _INVERSE_DEPTH_DIVISOR / _MAX_INVERSE_DEPTH_CODE * self.scene.unit.metres / data["near_depth_m"]
            params[format_stem(frame_index)] = {"scale": scale, "offset": 0.0}
        return encode_json(params)


def _format_line(*values: object) -> str:
    return " ".join(map(str, values)) + "\n"


def _format_rows(row_format: str, *columns: Array) -> str:
    """Format all rows in one call, which is faster than one call per row."""
    rows = zip(*(column.tolist() for column in columns), strict=True)
    return row_format * len(columns[0]) % tuple(chain.from_iterable(rows))


def _encode_rgba_png(frame: Frame) -> bytes:
    rgba = cv2.cvtColor(frame.rgb, cv2.COLOR_RGB2RGBA)
    rgba[..., 3] = frame.scene.field_mask * np.uint8(255)
    return png.encode(rgba)


def _encode_inverse_depth_png(frame: Frame) -> bytes:
    """Encode 16-bit inverse depth. Far pixels get their lower bound, since 0 would be a target at infinity."""
    scaled_inverse_depth = np.float32(_MAX_INVERSE_DEPTH_CODE * _compute_near_depth_m(frame)) / frame.depth_or_far_m
    codes = np.rint(scaled_inverse_depth).clip(max=_MAX_INVERSE_DEPTH_CODE).astype(np.uint16)
    return png.encode(codes)


def _compute_near_depth_m(frame: Frame) -> float:
    """Return the depth that the frame's maximum inverse depth code represents."""
    return float(np.clip(float(frame.depth_or_far_m.min()), *_NEAR_DEPTH_RANGE_M))
