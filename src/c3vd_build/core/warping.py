"""Reprojection between views by depth and pose, and surface normals from depth."""

from functools import lru_cache
from typing import Any, NamedTuple

import cv2
import numpy as np

from c3vd_build.core.cameras import (
    Camera,
    MatrixCamera,
    MirroredCamera,
    compute_unit_depth_points,
    create_pixel_grid,
    is_inside,
)
from c3vd_build.errors import BadSettings
from c3vd_build.utils.types import Array

_COVISIBILITY_TOLERANCE = 0.01  # the maximum relative difference between two depths of one surface
_EDGE_THRESHOLD = 0.007  # a second difference above this fraction of the inverse depth marks an edge
_REMAP_DTYPES = (np.uint8, np.uint16, np.float32)  # for other dtypes, OpenCV fails or rounds coordinates to 1/32 px
_SECOND_DIFFERENCE_KERNEL = np.array([[1, -2, 1]], np.float32)


class Warped(NamedTuple):
    """The result of `warp`.

    Attributes:
        image: The neighbor's image in the center view, with the same shape and dtype. 0 where not `valid`.
        valid: bool, H x W. True for pixels that have depth and project inside the neighbor's image.
        depth: float32, H x W. Each pixel's z in the neighbor's camera, in meters.
    """

    image: Array
    valid: Array
    depth: Array


class MirroredPose(np.ndarray[Any, Any]):
    """A pose of a flipped fisheye item. The type lets `warp` reject the unmirrored camera."""


class Reprojection:
    """The projection of each pixel of a depth image into a neighboring camera."""

    def __init__(self, camera: Camera, depth: Array, neighbor_from_curr: Array) -> None:
        depth = depth.astype(np.float32, copy=False)
        x, y = compute_unit_depth_points(camera)
        x, y, self.z = transform_points(x * depth, y * depth, depth, neighbor_from_curr)
        u, v = camera.project(x, y, self.z)
        self._camera = camera
        self._is_valid = (depth > 0) & (self.z > 0)
        self._u = np.where(self._is_valid, u, 0).astype(np.float32, copy=False)
        self._v = np.where(self._is_valid, v, 0).astype(np.float32, copy=False)
        self.in_bounds = self._is_valid & is_inside(camera, self._u, self._v)

    def sample_image(self, neighbor: Array) -> Array:
        """Sample the neighbor's image bilinearly. The values are undefined outside `in_bounds`."""
        return sample_bilinear(neighbor, self._u, self._v)

    def sample_channels(self, neighbor: Array) -> Array:
        """Like `sample_image`, for H x W x C of any numeric dtype. A channel's result does not depend on C."""
        if neighbor.dtype not in _REMAP_DTYPES:
            return self._sample_with_numpy(neighbor)
        channel_count = neighbor.shape[2]
        # OpenCV also rounds the coordinates unless there are 1, 3 or 4 channels.
        if channel_count in (3, 4):
            return self.sample_image(neighbor)
        sampled = np.empty_like(neighbor, order="C")
        grouped_count = channel_count - channel_count % 4
        for first in range(0, grouped_count, 4):
            sampled[..., first : first + 4] = self.sample_image(neighbor[..., first : first + 4])
        for channel in range(grouped_count, channel_count):
            sampled[..., channel] = self.sample_image(neighbor[..., channel])
        return sampled

    def compute_flow(self) -> Array:
        """Return the H x W x 2 optical flow (x, y) from the center to the neighbor in pixels, or 0 without depth."""
        columns, rows = create_pixel_grid(self._camera)
        return np.asarray(cv2.merge([(self._u - columns) * self._is_valid, (self._v - rows) * self._is_valid]))

    def compute_covisibility(self, neighbor_depth: Array) -> Array:
        """Return an H x W mask of the pixels whose surface is also visible to the neighbor."""
        return np.asarray(self.in_bounds & is_same_surface(self.sample_image(neighbor_depth), self.z))

    def _sample_with_numpy(self, neighbor: Array) -> Array:
        height, width = neighbor.shape[:2]
        u, v = self._u.clip(0, width - 1), self._v.clip(0, height - 1)
        left, top = u.astype(np.intp), v.astype(np.intp)
        right, bottom = np.ceil(u).astype(np.intp), np.ceil(v).astype(np.intp)
        float_dtype = np.result_type(neighbor.dtype, np.float32)

        def interpolate(start: Array, end: Array, coordinate: Array) -> Array:
            return np.asarray(start + np.subtract(end, start, dtype=float_dtype) * (coordinate % 1)[..., None])

        upper = interpolate(neighbor[top, left], neighbor[top, right], u)
        lower = interpolate(neighbor[bottom, left], neighbor[bottom, right], u)
        sampled = interpolate(upper, lower, v)
        if neighbor.dtype.kind in "biu":
            np.rint(sampled, out=sampled)
        return sampled.astype(neighbor.dtype, copy=False)


def warp(neighbour: Array, depth: Array, neighbour_from_curr: Array, K: Array | Camera) -> Warped:
    """Resample a neighbor's image into the center view.

    Occlusion is not detected.

    Args:
        neighbour: The neighbor's color, depth or feature map, H x W or H x W x channels, of any numeric dtype or bool.
            It is interpolated bilinearly, and integers are rounded.
        depth: The center frame's depth, H x W, in meters, with 0 where it is invalid.
        neighbour_from_curr: The 4 x 4 transform from the center camera to the neighbor's, in meters, such as an
            item's `pose_curr2prev`.
        K: The item's 3 x 3 intrinsic matrix, in pixels. For the fisheye view, pass `dataset.camera(item["sequence"])`.

    Returns:
        The warped image, its validity mask, and each pixel's depth in the neighbor's camera.

    Raises:
        BadSettings: The sizes of the images or the camera differ, `neighbour` is not numeric, `K` is None or zero,
            or the pose of a flipped fisheye item is passed with the unmirrored camera.
    """
    neighbour, depth = np.asarray(neighbour), np.asarray(depth)
    if depth.ndim != 2 or neighbour.shape[:2] != depth.shape:
        raise BadSettings(
            f"warp got depth of shape {depth.shape} and neighbour of shape {neighbour.shape}, "
            "expected H x W and H x W (x channels).",
            "Pass one frame at a time, with the channels last.",
        )
    if neighbour.dtype.kind not in "biufc":
        raise BadSettings(f"warp got neighbour of dtype {neighbour.dtype}, expected a numeric dtype or bool.")
    camera = _resolve_camera(K, depth)
    if isinstance(neighbour_from_curr, MirroredPose) and not isinstance(camera, MirroredCamera):
        raise BadSettings(
            "neighbour_from_curr is the pose of a flipped item, but K is not the mirrored camera.",
            'Pass dataset.camera(flipped["sequence"]) as K.',
        )
    reprojection = Reprojection(camera, depth, neighbour_from_curr)
    image = reprojection.sample_channels(neighbour.reshape(*depth.shape, -1)).reshape(neighbour.shape)
    image[~reprojection.in_bounds] = 0
    return Warped(image, reprojection.in_bounds, reprojection.z)


def sample_bilinear(image: Array, u: Array, v: Array) -> Array:
    """Sample `image` at the two-dimensional float32 coordinates (u, v), and replicate its border."""
    return cv2.remap(image, u, v, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE)


def is_same_surface(observed_depth: Array, projected_depth: Array) -> Array:
    """Return whether each point that projects into a camera has the depth which that camera observes there."""
    return np.asarray(np.abs(observed_depth - projected_depth) <= _COVISIBILITY_TOLERANCE * projected_depth)


def transform_points(x: Array, y: Array, z: Array, target_from_source: Array) -> list[Array]:
    """Return the points' x, y and z in the target frame, with the dtype of the inputs."""
    return [rx * x + ry * y + rz * z + t for rx, ry, rz, t in target_from_source[:3].tolist()]


def compute_points(camera: Camera, depth: Array) -> Array:
    """Return the H x W x 3 points in camera coordinates, in the unit of `depth`, with 0 where it is 0."""
    x, y = compute_unit_depth_points(camera)
    return np.asarray(cv2.merge([x * depth, y * depth, depth]))


def compute_normals(camera: Camera, depth: Array) -> Array:
    """Return H x W x 3 unit normals that face the camera, with 0 at depth edges and next to invalid depth."""
    valid = depth > 0
    inverse_depth = np.divide(1, depth, out=np.zeros_like(depth), where=valid)
    gradient_u, gradient_v = _compute_gradients(inverse_depth)
    u_per_x, v_per_x, u_per_y, v_per_y = _compute_inverse_ray_jacobian(camera)
    x, y = compute_unit_depth_points(camera)
    # The tangent plane is inverse_depth = a * x + b * y + c, so its normal is parallel to (a, b, c).
    a = gradient_u * u_per_x + gradient_v * v_per_x
    b = gradient_u * u_per_y + gradient_v * v_per_y
    c = inverse_depth - a * x - b * y

    has_normal = cv2.erode(valid.view(np.uint8), np.ones((3, 3), np.uint8)).view(bool)
    for kernel in (_SECOND_DIFFERENCE_KERNEL, _SECOND_DIFFERENCE_KERNEL.T):
        second_difference = cv2.filter2D(inverse_depth, -1, kernel, borderType=cv2.BORDER_REPLICATE)
        has_normal &= np.abs(second_difference) <= _EDGE_THRESHOLD * inverse_depth
    scale = np.divide(-1, np.sqrt(a * a + b * b + c * c), out=np.zeros_like(depth), where=has_normal)
    return np.asarray(cv2.merge([a * scale, b * scale, c * scale]))


def _resolve_camera(K: Array | Camera, depth: Array) -> Camera:
    height, width = depth.shape
    if isinstance(K, Camera):
        if (K.width, K.height) != (width, height):
            raise BadSettings(
                f"The camera K is {K.width} x {K.height} px, but depth is {width} x {height} px.",
                f"If the image was only resized, pass camera.resized({width}, {height}).",
            )
        return K
    if K is None or not np.any(np.asarray(K)):
        raise BadSettings(
            "K is None or all zeros: only a pinhole view has an intrinsic matrix.",
            "For the fisheye view, pass dataset.camera(sequence) instead.",
        )
    return MatrixCamera(width, height, np.asarray(K))


def _compute_gradients(image: Array) -> tuple[Array, Array]:
    gradient_u = cv2.Sobel(image, -1, 1, 0, borderType=cv2.BORDER_REPLICATE)
    gradient_v = cv2.Sobel(image, -1, 0, 1, borderType=cv2.BORDER_REPLICATE)
    return gradient_u, gradient_v


@lru_cache(maxsize=2)
def _compute_inverse_ray_jacobian(camera: Camera) -> list[Array]:
    """Return du/dx, dv/dx, du/dy and dv/dy for the points (x, y) at depth 1.

    They use the same filter as the depth gradients, so its gain and border effects cancel.
    """
    x, y = compute_unit_depth_points(camera)
    (x_per_u, x_per_v), (y_per_u, y_per_v) = _compute_gradients(x), _compute_gradients(y)
    determinant = x_per_u * y_per_v - x_per_v * y_per_u
    determinant[determinant == 0] = np.inf
    return [y_per_v / determinant, -y_per_u / determinant, -x_per_v / determinant, x_per_u / determinant]
