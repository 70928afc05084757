"""Camera models with a common interface. Axes are OpenCV's, and pixel centers have integer coordinates."""

import math
from bisect import bisect_left
from collections.abc import Hashable
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, NamedTuple, Protocol, Self, runtime_checkable

import numpy as np

from c3vd_build.utils.types import Array

Point = tuple[float, float]

BLOCK_ROWS = 64  # images are computed in blocks of rows, to keep the float64 temporaries small

_BEHIND_CAMERA_PX = -1e6  # the u coordinate of a point behind a pinhole camera


class CenterCrop(NamedTuple):
    """A rectangle at the center of an image, as fractions of its sides. Its edges may lie between pixels."""

    width_fraction: float
    height_fraction: float

    @classmethod
    def from_sizes(cls, source_size: tuple[int, int], target_size: tuple[int, int], source_aspect: float) -> Self:
        """Return the largest crop that has square pixels at `target_size`. `source_aspect` is fy / fx."""
        relative_width = target_size[0] * source_size[1] / (target_size[1] * source_size[0] * source_aspect)
        return cls(min(1, relative_width), min(1, 1 / relative_width))


NO_CROP = CenterCrop(1, 1)


@runtime_checkable
class Camera(Hashable, Protocol):
    """The interface of every camera model."""

    @property
    def width(self) -> int: ...

    @property
    def height(self) -> int: ...

    @property
    def focal_px(self) -> float:
        """The horizontal focal length at the image center, in pixels per radian."""

    def rays(self, u: Array, v: Array) -> tuple[Array, Array, Array]:
        """Return the unnormalized ray direction (x, y, z) of each pixel (u, v). The inputs broadcast."""

    def project(self, x: Array, y: Array, z: Array) -> tuple[Array, Array]:
        """Return the pixel (u, v) of each point. A point outside the field of view maps outside the image."""

    def resized(self, width: int, height: int) -> Camera:
        """Return the camera of the same image after resizing it to `width` x `height` pixels."""


@dataclass(frozen=True)
class Fisheye:
    """Scaramuzza's model, with a zero-based center and the stretch matrix [[c, e], [d, 1]].

    The field names and their order are stored and hashed.
    """

    width: int
    height: int
    cx: float
    cy: float
    a0: float
    a1: float
    a2: float
    a3: float
    a4: float
    c: float
    d: float
    e: float

    @property
    def focal_px(self) -> float:
        return self.a0 * self.c

    def rays(self, u: Array, v: Array) -> tuple[Array, Array, Array]:
        du, dv = u - self.cx, v - self.cy
        determinant = self.c - self.d * self.e
        x = (du - self.e * dv) / determinant
        y = (self.c * dv - self.d * du) / determinant
        return x, y, self.compute_ray_z(np.hypot(x, y))

    def project(self, x: Array, y: Array, z: Array) -> tuple[Array, Array]:
        radii, angles = _compute_angle_table(self)
        off_axis = np.sqrt(x * x + y * y)
        radius = np.interp(np.arctan2(off_axis, z), angles, radii, right=2 * radii[-1])
        scale = radius / np.maximum(off_axis, 1e-30)
        return (self.c * x + self.e * y) * scale + self.cx, (self.d * x + y) * scale + self.cy

    def resized(self, width: int, height: int, crop: CenterCrop = NO_CROP) -> Self:
        scale_x, cx = _resize_axis(self.cx, self.width, width, crop.width_fraction)
        scale_y, cy = _resize_axis(self.cy, self.height, height, crop.height_fraction)
        return replace(
            self,
            width=width,
            height=height,
            cx=cx,
            cy=cy,
            a0=self.a0 * scale_y,
            a2=self.a2 / scale_y,
            a3=self.a3 / scale_y**2,
            a4=self.a4 / scale_y**3,
            c=self.c * scale_x / scale_y,
            e=self.e * scale_x / scale_y,
        )

    def is_valid(self) -> bool:
        """Return whether the center is inside the image and each ray maps to exactly one pixel."""
        is_center_inside = 0 < self.cx < self.width - 1 and 0 < self.cy < self.height - 1
        if not (is_center_inside and self.a0 > 0 and 0.5 < self.c - self.d * self.e < 2):
            return False
        _, angles = _compute_angle_table(self)
        return bool(np.all(np.diff(angles) > 0))

    def compute_ray_z(self, radius: Array) -> Array:
        """Evaluate the polynomial at `radius`, in pixels from the center."""
        return self.a0 + radius * (self.a1 + radius * (self.a2 + radius * (self.a3 + radius * self.a4)))


@dataclass(frozen=True)
class Pinhole:
    """A pinhole camera with a horizontal field of view and the principal point at the image center."""

    width: int
    height: int
    fov_degrees: float
    aspect: float = 1.0  # fy / fx

    @property
    def focal_px(self) -> float:
        return self.width / 2 / math.tan(math.radians(self.fov_degrees) / 2)

    @property
    def matrix(self) -> Array:
        fx, fy = self.focal_px, self.focal_px * self.aspect
        return np.array([[fx, 0, (self.width - 1) / 2], [0, fy, (self.height - 1) / 2], [0, 0, 1]])

    def rays(self, u: Array, v: Array) -> tuple[Array, Array, Array]:
        return MatrixCamera(self.width, self.height, self.matrix).rays(u, v)

    def project(self, x: Array, y: Array, z: Array) -> tuple[Array, Array]:
        return MatrixCamera(self.width, self.height, self.matrix).project(x, y, z)

    def resized(self, width: int, height: int, crop: CenterCrop = NO_CROP) -> Self:
        crop_width, crop_height = self.width * crop.width_fraction, self.height * crop.height_fraction
        aspect_scale = (height / crop_height) / (width / crop_width)
        fov_degrees = self.fov_degrees
        if crop_width < self.width:
            fov_degrees = 2 * math.degrees(math.atan(crop_width / 2 / self.focal_px))
        return replace(self, width=width, height=height, fov_degrees=fov_degrees, aspect=self.aspect * aspect_scale)


@dataclass(frozen=True, eq=False)
class MatrixCamera:
    """A pinhole camera defined by a 3 x 3 intrinsic matrix `K` in pixels, as in rows and items."""

    width: int
    height: int
    K: Array

    @property
    def focal_px(self) -> float:
        return float(self.K[0, 0])

    def rays(self, u: Array, v: Array) -> tuple[Array, Array, Array]:
        (fx, _, cx), (_, fy, cy), _ = self.K.tolist()
        x, y = np.broadcast_arrays((u - cx) / fx, (v - cy) / fy)
        return x, y, np.ones_like(x)

    def project(self, x: Array, y: Array, z: Array) -> tuple[Array, Array]:
        (fx, _, cx), (_, fy, cy), _ = self.K.tolist()
        positive_z = np.maximum(z, 1e-12)
        return np.where(z > 0, fx * x / positive_z + cx, _BEHIND_CAMERA_PX), fy * y / positive_z + cy

    def resized(self, width: int, height: int, crop: CenterCrop = NO_CROP) -> Self:
        K = self.K.astype(np.float64)
        scale_x, K[0, 2] = _resize_axis(K[0, 2], self.width, width, crop.width_fraction)
        scale_y, K[1, 2] = _resize_axis(K[1, 2], self.height, height, crop.height_fraction)
        K[0, 0] *= scale_x
        K[1, 1] *= scale_y
        return replace(self, width=width, height=height, K=K)


@dataclass(frozen=True)
class MirroredCamera:
    """The camera of a horizontally flipped image, in a world whose x axis is negated."""

    original: Camera

    @property
    def width(self) -> int:
        return self.original.width

    @property
    def height(self) -> int:
        return self.original.height

    @property
    def focal_px(self) -> float:
        return self.original.focal_px

    def rays(self, u: Array, v: Array) -> tuple[Array, Array, Array]:
        x, y, z = self.original.rays(self.width - 1 - u, v)
        return -x, y, z

    def project(self, x: Array, y: Array, z: Array) -> tuple[Array, Array]:
        u, v = self.original.project(-x, y, z)
        return self.width - 1 - u, v

    def resized(self, width: int, height: int) -> Self:
        return replace(self, original=self.original.resized(width, height))


@dataclass(frozen=True)
class FieldMask:
    """The lit area of a fisheye image: its rectangle without the dark corners."""

    lens: Fisheye
    corner_edges: tuple[tuple[Point, Point], ...]  # clockwise, in pixels
    margin_px: float  # the minimum distance from a corner edge

    def is_lit(self, u: Array, v: Array) -> Array:
        lit = (u >= 0) & (u <= self.lens.width - 1) & (v >= 0) & (v <= self.lens.height - 1)
        for (u0, v0), (u1, v1) in self.corner_edges:
            scaled_edge_distance = (u1 - u0) * (v - v0) - (v1 - v0) * (u - u0)
            lit &= scaled_edge_distance >= self.margin_px * math.hypot(u1 - u0, v1 - v0)
        return lit

    def compute_filled_mask(self, view: Camera) -> Array:
        """Return an H x W mask of the pixels of `view` that lie entirely inside the lit area."""
        if view == self.lens:
            return self.is_lit(*create_pixel_grid(view))
        u, v = _compute_pixel_corners(view)
        blocks = np.array_split(v[:, None], math.ceil(len(v) / BLOCK_ROWS))
        corners = np.concatenate([self._is_ray_lit(view, u, rows) for rows in blocks])
        filled: Array = corners[:-1, :-1] & corners[:-1, 1:] & corners[1:, :-1] & corners[1:, 1:]
        return filled

    def has_empty_pixels(self, view: Camera) -> bool:
        """Return whether `view` extends beyond the lit area. That area has no holes, so only the border is tested."""
        u, v = _compute_pixel_corners(view)
        top_and_bottom = self._is_ray_lit(view, u, v[[0, -1], None])
        left_and_right = self._is_ray_lit(view, u[[0, -1]], v[:, None])
        return not (top_and_bottom.all() and left_and_right.all())

    def find_widest_view(self, width: int, height: int) -> Pinhole:
        """Return the view with the largest integer field of view that has no empty pixel."""
        views = [Pinhole(width, height, float(degrees)) for degrees in range(1, 180)]
        first_invalid_index = bisect_left(views, True, key=self.has_empty_pixels)
        return views[max(0, first_invalid_index - 1)]

    def _is_ray_lit(self, view: Camera, u: Array, v: Array) -> Array:
        return self.is_lit(*self.lens.project(*view.rays(u, v)))


def rescale_coordinate(coordinate: Any, scale: float) -> Any:
    """Map a pixel coordinate through a resize, which fixes the image edges, 0.5 px beyond the outermost centers."""
    return (coordinate + 0.5) * scale - 0.5


def create_pixel_grid(camera: Camera) -> tuple[Array, Array]:
    """Return the float32 column indices (W) and row indices (H x 1), which broadcast to H x W."""
    return np.arange(camera.width, dtype=np.float32), np.arange(camera.height, dtype=np.float32)[:, None]


@lru_cache(maxsize=4)
def compute_unit_depth_points(camera: Camera) -> tuple[Array, Array]:
    """Return x and y (float32, H x W) of each pixel's point at depth 1, or 0 where its ray has z <= 0."""
    x, y, z = camera.rays(*create_pixel_grid(camera))
    positive_z = np.where(z > 0, z, np.inf)
    return (x / positive_z).astype(np.float32), (y / positive_z).astype(np.float32)


def is_inside(camera: Camera, u: Array, v: Array) -> Array:
    return (u > -0.5) & (u < camera.width - 0.5) & (v > -0.5) & (v < camera.height - 0.5)


def _resize_axis(coordinate: float, length: int, target_length: int, crop_fraction: float) -> tuple[float, float]:
    """Return the scale of a center crop and resize along one axis, and the new value of a pixel `coordinate`."""
    crop_length = length * crop_fraction
    scale = target_length / crop_length
    return scale, rescale_coordinate(coordinate - (length - crop_length) / 2, scale)


@lru_cache(maxsize=8)
def _compute_angle_table(lens: Fisheye) -> tuple[Array, Array]:
    """Return radii and their angles from the optical axis, dense enough to invert the polynomial to 0.00001 px."""
    farthest_corner_px = math.hypot(max(lens.cx, lens.width - lens.cx), max(lens.cy, lens.height - lens.cy))
    margin = max(1.01, 1.005 / lens.c)  # if c < 1, a horizontal pixel offset is a larger radius
    radii = np.linspace(0, margin * farthest_corner_px, 8192)
    return radii, np.arctan2(radii, lens.compute_ray_z(radii))


def _compute_pixel_corners(view: Camera) -> tuple[Array, Array]:
    return np.arange(view.width + 1) - 0.5, np.arange(view.height + 1) - 0.5
