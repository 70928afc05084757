"""Geometric augmentations that keep an item's images, intrinsics, poses and derived arrays consistent."""

import math
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, cast

import cv2
import numpy as np

from c3vd_build.catalog.modalities import DEPTH
from c3vd_build.core.cameras import MatrixCamera, create_pixel_grid, is_inside
from c3vd_build.core.resampling import compute_edge_divisor, extrapolate_depth
from c3vd_build.core.warping import MirroredPose, Reprojection, compute_points
from c3vd_build.errors import BadSettings
from c3vd_build.loaders.items import (
    CHANNEL_COUNTS,
    IMAGE_MODALITIES,
    MASK_COLUMNS,
    POSE_COLUMNS,
    RELATIVE_POSE_COLUMNS,
    SIDES,
    VECTOR_LENGTHS,
    get_image_size,
)
from c3vd_build.utils.types import Array

MIRRORED_SUFFIX = " (mirrored)"  # of the `sequence` of a flipped fisheye item

_MIRROR_DIAGONAL = np.array([-1.0, 1, 1, 1])  # of the 4 x 4 reflection that negates x
_KERNEL_2X2 = np.ones((2, 2), np.uint8)


def flip[Item: Mapping[str, Any]](item: Item) -> Item:
    """Mirror a frame, a clip or a triplet horizontally, including its `K`, poses, normals, points and flow.

    The fisheye lens is off-center, so its mirror image is a different camera. In that view, `sequence` gains the
    suffix " (mirrored)", `dataset.camera(flipped["sequence"])` returns that camera, and `warp` rejects the original.

    Args:
        item: An item from a loader or `decode_row`: NumPy arrays, with channels last. It is not modified.

    Returns:
        A new item with the same keys and shapes, as seen in a world whose x axis is negated. Flipping it again
        restores the original.

    Raises:
        BadSettings: `item` is not a dict of channels-last NumPy images of one size, or is a batch of fisheye items.
    """
    width, _ = get_image_size(item) or (0, 0)
    flipped = dict(item)
    for column in item.keys() & CHANNEL_COUNTS.keys():
        flipped[column] = _flip_images(item[column], width, CHANNEL_COUNTS[column])
        if column in VECTOR_LENGTHS:
            flipped[column][..., 0] *= -1
    for column in item.keys() & POSE_COLUMNS:
        flipped[column] = np.asarray(item[column]) * np.outer(_MIRROR_DIAGONAL, _MIRROR_DIAGONAL)
    if "K" in item and not np.any(item["K"]):  # the fisheye view
        _toggle_mirror_markers(flipped, item)
    elif "K" in item and width:
        flipped["K"] = item["K"].copy()
        flipped["K"][..., 0, 2] = width - 1 - item["K"][..., 0, 2]
    return cast(Item, flipped)


def augment[Item: Mapping[str, Any]](
    item: Item, roll_degrees: float = 0, zoom: float = 1, shift_px: tuple[float, float] = (0, 0)
) -> Item:
    """Rotate, zoom and shift a frame, a clip or a triplet, and update its `K`, poses and per-pixel arrays.

    Args:
        item: One pinhole item from a loader or `decode_row`: NumPy arrays, with channels last. It is not modified.
        roll_degrees: The counterclockwise rotation of the image, applied as a camera roll about the optical axis.
        zoom: The magnification about the image center. Values above 1 enlarge.
        shift_px: The (right, down) translation of the image, in pixels, applied last.

    Returns:
        A new item with the same keys, shapes and dtypes. A pixel that maps outside the original image is 0 in every
        array, and therefore neither `valid` nor `filled`.

    Raises:
        BadSettings: A number is not finite, or `zoom` is not positive. Or `item` is a batch, is of the fisheye view,
            lacks `K` or images, has tensors or channels-first arrays, or has covisibility without depth or flow.
    """
    roll_degrees, zoom, shift_px = _parse_augment_arguments(roll_degrees, zoom, shift_px)
    size = get_image_size(item)
    _check_pinhole_item(item)
    if size is None:
        raise BadSettings(
            "Invalid item: augment requires at least one image, but the item has none.", "Add an image to columns=."
        )
    resampler = _AffineResampler(MatrixCamera(*size, item["K"].astype(np.float64)), roll_degrees, zoom, shift_px)

    augmented = dict(item) | _roll_poses(item, resampler.target_from_source)
    augmented["K"] = resampler.target_camera.K.astype(item["K"].dtype)
    # Sorting puts depth first, so that color reuses the memory that it frees.
    for column in sorted(item.keys() & IMAGE_MODALITIES.keys()):
        augmented[column] = _resample_frames(item, column, getattr(resampler, IMAGE_MODALITIES[column].resampling))
    for column in item.keys() & MASK_COLUMNS:
        augmented[column] = _resample_frames(item, column, resampler.resample_mask)
    if "normals" in item:
        augmented["normals"] = _resample_frames(item, "normals", resampler.resample_normals)
    if "points" in item:
        augmented["points"] = _resample_frames(item, "points", resampler.resample_points)
    for side in SIDES:
        flow_column, covisibility_column = f"flow_{side}", f"covisible_{side}"
        if flow_column in item:
            augmented[flow_column] = resampler.resample_flow(item[flow_column], item.get(DEPTH.column))
        if covisibility_column in item:
            # The neighbor is transformed too, so a point that it saw may have left its image.
            augmented[covisibility_column] &= _compute_in_bounds_mask(augmented, side, resampler.target_camera)
    return cast(Item, augmented)


def _flip_images(images: Array, width: int, channel_count: int) -> Array:
    # OpenCV is many times faster at this than NumPy, and a byte view makes it accept any dtype.
    pixel_bytes = np.ascontiguousarray(images).view(np.uint8).reshape(-1, width, channel_count * images.itemsize)
    return cv2.flip(pixel_bytes, 1).reshape(-1).view(images.dtype).reshape(images.shape)


def _toggle_mirror_markers(flipped: dict[str, Any], item: Mapping[str, Any]) -> None:
    """Mark the sequence and poses of `flipped` as mirrored, or unmark them if those of `item` are marked."""
    sequence = item.get("sequence", "")
    if not isinstance(sequence, str):
        raise BadSettings(
            f"Invalid item['sequence']: expected a str, got {type(sequence).__name__}.",
            "In the fisheye view, flip each item before batching.",
        )
    pose_columns = item.keys() & POSE_COLUMNS
    has_mirrored_pose = any(isinstance(item[column], MirroredPose) for column in pose_columns)
    is_mirrored = has_mirrored_pose or sequence.endswith(MIRRORED_SUFFIX)
    if sequence:
        flipped["sequence"] = sequence.removesuffix(MIRRORED_SUFFIX) if is_mirrored else sequence + MIRRORED_SUFFIX
    if not is_mirrored:
        flipped |= {column: flipped[column].view(MirroredPose) for column in pose_columns}


class _AffineResampler:
    """A `Resampler` between two pinhole cameras that share their center and optical axis."""

    def __init__(
        self, source_camera: MatrixCamera, roll_degrees: float, zoom: float, shift_px: tuple[float, float]
    ) -> None:
        self._size = source_camera.width, source_camera.height
        roll_radians = math.radians(roll_degrees)
        cos, sin = math.cos(roll_radians), math.sin(roll_radians)
        self.target_from_source = np.eye(4)
        self.target_from_source[:2, :2] = [[cos, sin], [-sin, cos]]

        center_px = (np.array(self._size) - 1) / 2
        zoom_and_shift = np.diag([zoom, zoom, 1.0])
        zoom_and_shift[:2, 2] = (1 - zoom) * center_px + shift_px
        self.target_camera = MatrixCamera(*self._size, zoom_and_shift @ source_camera.K)

        _, inverse_source_K = cv2.invert(source_camera.K)
        self._target_from_source_px = (self.target_camera.K @ self.target_from_source[:3, :3] @ inverse_source_K)[:2]
        self._edge_divisor = compute_edge_divisor(source_camera.focal_px)
        self._empty_mask = 1 - self.resample_mask(np.ones((source_camera.height, source_camera.width), np.uint8))

    def resample_mask(self, mask: Array) -> Array:
        if mask.dtype == bool:
            return self._warp_nearest(mask.view(np.uint8)).view(bool)
        return self._warp_nearest(mask)

    def resample_color(self, rgb: Array) -> Array:
        warped = self._warp_bilinear(rgb)
        return cv2.subtract(warped, warped, dst=warped, mask=self._empty_mask)  # zeroes the empty pixels in place

    def resample_depth(self, depth: Array) -> Array:
        smooth_mask = self._compute_smooth_mask(depth)
        warped = self._warp_edge_aware(depth, smooth_mask)  # a roll does not change z
        # The nearest pixel's depth lies on another ray, so on a slope its point would be off the surface.
        edge_indices = np.flatnonzero((smooth_mask == 0) & (warped > 0))
        rows, columns = np.divmod(edge_indices, self._size[0])
        source_from_target_px = cv2.invertAffineTransform(self._target_from_source_px)
        u, v = (du * columns + dv * rows + offset for du, dv, offset in source_from_target_px)
        extrapolated = extrapolate_depth(depth, u, v)
        warped.put(edge_indices, np.where(extrapolated > 0, extrapolated, warped.take(edge_indices)))
        return warped

    def resample_normals(self, normals: Array) -> Array:
        return cv2.transform(self._warp_nearest(normals), self.target_from_source[:3, :3])

    def resample_points(self, points: Array) -> Array:
        depth = self.resample_depth(np.ascontiguousarray(points[..., 2]))
        return compute_points(self.target_camera, depth)

    def resample_flow(self, flow: Array, depth: Array | None) -> Array:
        # With two channels, OpenCV rounds coordinates differently, and at an edge would select another pixel than for
        # the depth. A third channel avoids that.
        padded = cv2.merge([flow, np.zeros_like(flow[..., 0])])
        if depth is None:
            warped = self._warp_nearest(padded)
        else:
            warped = self._warp_edge_aware(padded, self._compute_smooth_mask(depth))
        # Both endpoints undergo the same affine transform, so only its linear part applies.
        return cv2.transform(warped, self._target_from_source_px * [1, 1, 0])

    def _compute_smooth_mask(self, depth: Array) -> Array:
        """Return the uint8 mask of the target pixels around which `depth` is valid and has no edge."""
        depth_limit: Array = cv2.erode(depth, _KERNEL_2X2)
        depth_limit *= 1 + 1 / self._edge_divisor
        smooth_cells = (cv2.dilate(depth, _KERNEL_2X2) < depth_limit).view(np.uint8)
        # A pixel is smooth if all four 2 x 2 cells that contain it are.
        return self.resample_mask(cv2.erode(smooth_cells, _KERNEL_2X2, anchor=(0, 0)))

    def _warp_edge_aware(self, image: Array, smooth_mask: Array) -> Array:
        """Interpolate bilinearly inside `smooth_mask`, and by nearest neighbor elsewhere."""
        return cv2.copyTo(self._warp_bilinear(image), smooth_mask, self._warp_nearest(image))

    def _warp_nearest(self, image: Array) -> Array:
        return cv2.warpAffine(image, self._target_from_source_px, self._size, None, cv2.INTER_NEAREST)

    def _warp_bilinear(self, image: Array) -> Array:
        return cv2.warpAffine(
            image, self._target_from_source_px, self._size, None, cv2.INTER_LINEAR, cv2.BORDER_REPLICATE
        )


def _parse_augment_arguments(roll_degrees: Any, zoom: Any, shift_px: Any) -> tuple[float, float, tuple[float, float]]:
    """Convert the arguments to floats. Callers sample them randomly, often as one-element tensors."""
    with suppress(TypeError, ValueError):
        values = [float(value) for value in (roll_degrees, zoom, *shift_px)]
        angle_degrees, scale, right_px, down_px = values
        if all(map(math.isfinite, values)) and scale > 0:
            return angle_degrees, scale, (right_px, down_px)
    raise BadSettings(
        f"Invalid roll_degrees={roll_degrees!r}, zoom={zoom!r} or shift_px={shift_px!r}: "
        "expected finite numbers, with zoom > 0 and shift_px a pair (right, down)."
    )


def _check_pinhole_item(item: Mapping[str, Any]) -> None:
    K_shape = np.shape(item.get("K", ()))
    if K_shape != (3, 3):
        description = f"shape {K_shape}" if "K" in item else "no K"
        raise BadSettings(
            f"Invalid item['K']: augment requires shape (3, 3), got {description}.",
            "Pass one item from a loader or decode_row, not a batch.",
        )
    if not item["K"].any():
        raise BadSettings(
            "augment requires a pinhole view, but the item is of the fisheye view (K is all zeros).",
            "Build a pinhole view from this dataset with `c3vd-build DATASET OUT --view pinhole`.",
        )


def _resample_frames(item: Mapping[str, Any], column: str, resample_image: Callable[[Array], Array]) -> Array:
    """Apply `resample_image` to `item[column]`, or to each of its frames if it is a clip's."""
    images = item[column]
    frame_ndim = 2 if CHANNEL_COUNTS[column] == 1 else 3
    if images.ndim > frame_ndim:
        return np.stack([resample_image(image) for image in images])
    return resample_image(images)


def _roll_poses(item: Mapping[str, Any], target_from_source: Array) -> dict[str, Array]:
    """Return the item's poses after rolling every camera in a fixed world. A missing pose stays the identity."""
    source_from_target = target_from_source.T
    poses = {
        column: target_from_source @ item[column] @ source_from_target
        for column in RELATIVE_POSE_COLUMNS
        if column in item
    }
    if "pose_cam2world" in item:
        poses["pose_cam2world"] = item["pose_cam2world"] @ source_from_target
    has_pose = np.asarray(item.get("has_pose", True))[..., None, None]
    return {column: np.where(has_pose, pose, item[column]).astype(item[column].dtype) for column, pose in poses.items()}


def _compute_in_bounds_mask(item: Mapping[str, Any], side: str, camera: MatrixCamera) -> Array:
    """Return the H x W mask of the center pixels that project inside the image of the neighbor on `side`."""
    flow_column, pose_column = f"flow_{side}", f"pose_curr2{side}"
    if flow_column in item:
        u, v = create_pixel_grid(camera)
        flow = item[flow_column]
        return is_inside(camera, u + flow[..., 0], v + flow[..., 1])
    if DEPTH.column in item and pose_column in item:
        return Reprojection(camera, item[DEPTH.column], item[pose_column]).in_bounds
    raise BadSettings(
        f"augment cannot update covisible_{side}: the item has neither {flow_column} nor depth with {pose_column}.",
        f"Add 'depth' or {flow_column!r} to columns=.",
    )
