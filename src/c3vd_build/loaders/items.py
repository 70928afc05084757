"""The item types and their column tables, and the conversion of stored rows to items."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, TypedDict, cast

import numpy as np

from c3vd_build.catalog.modalities import DEPTH, MODALITIES, Modality
from c3vd_build.config.options import Size, parse_size
from c3vd_build.core.cameras import NO_CROP, Camera, CenterCrop, MatrixCamera
from c3vd_build.core.resampling import Resizer
from c3vd_build.errors import BadSettings, CorruptDatasetError
from c3vd_build.storage import png
from c3vd_build.storage.manifest import CameraSetup
from c3vd_build.storage.schema import (
    COLUMN_TYPES,
    Row,
    denormalize_intrinsics,
    get_frame_image_keys,
    get_triplet_image_keys,
    normalize_intrinsics,
)
from c3vd_build.utils.text import format_list
from c3vd_build.utils.types import Array

SIDES = ("prev", "next")

_NEIGHBOR_DEPTH_COLUMNS = [f"depth_{side}" for side in SIDES]
_FLOW_COLUMNS = [f"flow_{side}" for side in SIDES]
_COVISIBILITY_COLUMNS = [f"covisible_{side}" for side in SIDES]
_ROW_COLUMNS = COLUMN_TYPES["triplets"] | COLUMN_TYPES["frames"]

RELATIVE_POSE_COLUMNS = [f"pose_curr2{side}" for side in SIDES]
POSE_COLUMNS = ["pose_cam2world", *RELATIVE_POSE_COLUMNS]
MASK_COLUMNS = ["valid", "filled", *_COVISIBILITY_COLUMNS]
DERIVED_FRAME_COLUMNS = ["valid", "normals", "points", "filled"]
DERIVED_TRIPLET_COLUMNS = [*DERIVED_FRAME_COLUMNS, *_NEIGHBOR_DEPTH_COLUMNS, *_FLOW_COLUMNS, *_COVISIBILITY_COLUMNS]

# The following tables are keyed by column.
STORED_MODALITIES = {
    column: MODALITIES[modality_name]
    for column, (modality_name, _) in (get_frame_image_keys(0) | get_triplet_image_keys(0, 0, 0)).items()
}
IMAGE_MODALITIES = STORED_MODALITIES | dict.fromkeys(_NEIGHBOR_DEPTH_COLUMNS, DEPTH)
VECTOR_LENGTHS = {"normals": 3, "points": 3} | dict.fromkeys(_FLOW_COLUMNS, 2)  # component 0 is x
# Every per-pixel array. An array with one channel has no channel axis.
CHANNEL_COUNTS = (
    {column: modality.channel_count for column, modality in IMAGE_MODALITIES.items()}
    | dict.fromkeys(MASK_COLUMNS, 1)
    | VECTOR_LENGTHS
)

_get_resizer = lru_cache(maxsize=4)(Resizer)


class _BaseItem(TypedDict):
    dataset_name: str
    sequence: str
    source_fps: float
    K: Array
    depth: Array
    occlusion: Array
    valid: Array
    normals: Array
    points: Array
    filled: Array


class _UnstackedItem(_BaseItem):
    frame_idx: int
    has_depth: bool
    has_occlusion: bool
    has_pose: bool


class FrameItem(_UnstackedItem):
    """An item of `FrameDataset`: one frame, as a dict.

    A per-pixel array is present only if `columns` selects it. So that items collate, a missing label is all zeros and
    a missing pose is the identity. Camera coordinates have x right, y down and z forward.

    Attributes:
        dataset_name: The name of the source release.
        sequence: The name of the video.
        frame_idx: The index of the frame in the source video.
        source_fps: The frame rate of the source video.
        K: 3 x 3 float32 intrinsics, in pixels. All zeros in the fisheye view.
        pose_cam2world: 4 x 4 float64 camera-to-world transform, in meters.
        has_depth: Whether the frame has depth.
        has_occlusion: Whether the frame has an occlusion mask.
        has_pose: Whether the frame has a pose.
        rgb: H x W x 3 uint8 RGB.
        depth: H x W float32 z-depth, in meters; 0 where invalid.
        occlusion: H x W uint8; 255 where the surface occludes other surface, else 0.
        valid: H x W bool, equal to `depth > 0`.
        normals: H x W x 3 float32 unit normals in camera coordinates, facing the camera; 0 at depth edges and
            next to invalid depth.
        points: H x W x 3 float32 surface points in the frame's camera coordinates, in meters; 0 where not `valid`.
        filled: H x W bool; False for empty pixels, such as those outside the colonoscope's field of view.
    """

    rgb: Array
    pose_cam2world: Array


class ClipItem(_BaseItem):
    """An item of `ClipDataset`: the keys of a `FrameItem`, with the per-frame values stacked along a first axis.

    T is the clip length. `dataset_name`, `sequence`, `source_fps`, `K` and `filled` are not stacked.

    Attributes:
        frame_idx: T integer frame indices.
        pose_cam2world: T x 4 x 4 float64, in meters.
        has_depth: T bools.
        has_occlusion: T bools.
        has_pose: T bools.
        rgb: T x H x W x 3 uint8.
        depth: T x H x W float32, in meters.
        occlusion: T x H x W uint8.
        valid: T x H x W bool.
        normals: T x H x W x 3 float32.
        points: T x H x W x 3 float32, in meters, each frame's in its own camera coordinates.
    """

    frame_idx: Array
    has_depth: Array
    has_occlusion: Array
    has_pose: Array
    rgb: Array
    pose_cam2world: Array


class TripletItem(_UnstackedItem):
    """An item of `TripletDataset`: a center frame and its two neighbors, as a dict.

    It also has the keys of the center frame's `FrameItem`, except `rgb` and `pose_cam2world`.

    Attributes:
        frame_idx_prev: The index of the previous neighbor in the source video.
        frame_idx_curr: The index of the center frame, equal to `frame_idx`.
        frame_idx_next: The index of the next neighbor.
        frame_stride: Half the interval between the two neighbors, in source frames, rounded down.
        target_fps: `source_fps` divided by `frame_stride`.
        has_pose: Whether all three frames have a pose.
        pose_curr2prev, pose_curr2next: 4 x 4 float64 transforms from the center camera's coordinates to the
            neighbor's, in meters. The identity unless `has_pose`.
        rgb_prev, rgb_curr, rgb_next: H x W x 3 uint8 RGB.
        depth_prev, depth_next: H x W float32 z-depth of the neighbor, in meters; 0 where invalid.
        flow_prev, flow_next: H x W x 2 float32 (x, y) displacement from the center frame to the neighbor, in pixels;
            0 without depth or pose.
        covisible_prev, covisible_next: H x W bool; True where the neighbor sees the center pixel's surface point.
    """

    frame_idx_prev: int
    frame_idx_curr: int
    frame_idx_next: int
    frame_stride: int
    target_fps: float
    rgb_prev: Array
    rgb_curr: Array
    rgb_next: Array
    pose_curr2prev: Array
    pose_curr2next: Array
    depth_prev: Array
    depth_next: Array
    flow_prev: Array
    flow_next: Array
    covisible_prev: Array
    covisible_next: Array


class RowItem(TripletItem):
    """The result of `decode_row`: the keys of a `TripletItem` or a `FrameItem` that the row has.

    Shapes, dtypes and units are those of the two types. `valid` is present whenever `depth` is.
    """

    rgb: Array
    pose_cam2world: Array


def decode_row(row: Mapping[str, Any], size: Size | None = None, *, crop: bool = False) -> RowItem:
    """Convert one row from the `datasets` library to an item in the loaders' format.

    Args:
        row: One row of either layout, streamed or not, with all or some of its columns.
        size: N or (width, height), in pixels, to resize the images and `K` to.
        crop: Whether to fill `size` by scaling and a center crop, with square pixels, instead of stretching.

    Returns:
        A new dict. Color is H x W x 3 uint8 RGB, depth is H x W float32 in meters, `valid` is `depth > 0`, `K` is
        3 x 3 float32 in pixels, and poses are 4 x 4 in meters. So that items collate, a missing label is all zeros
        and a missing pose is the identity.

    Raises:
        BadSettings: `row` is a batch, is already decoded or has no dataset column, or `size` or `crop` is invalid.
            Also if all of its images are null and neither `K` nor `size` determines their size.
        C3VDError: An image is corrupt.
    """
    item = {column: row[column] for column in row if column in _ROW_COLUMNS}
    if not item:
        raise BadSettings(f"Invalid row: expected the columns of a built dataset, got {format_list(row) or 'none'}.")
    target_size = parse_item_size(size, crop)
    modalities = {column: modality for column, modality in STORED_MODALITIES.items() if column in item}
    images = {
        column: _decode_image(item[column], modality, column)
        for column, modality in modalities.items()
        if item[column] is not None
    }

    stored_size = _infer_stored_size(list(images.values()), item.get("K")) or target_size
    if stored_size:
        resizer = ItemResizer(stored_size, item.get("K"), target_size, crop)
        for column, modality in modalities.items():
            item[column] = resizer.convert_image(modality, images.get(column))
        K = resizer.K
    elif modalities:
        raise BadSettings(
            f"Cannot infer the image size: every image column of the row is null ({format_list(modalities)}).",
            "Keep a color column, or pass size=.",
        )
    else:
        K = np.zeros((3, 3), np.float32)
    if "K" in item:
        item["K"] = K
    if DEPTH.column in item:
        item["valid"] = item[DEPTH.column] > 0
    return cast(RowItem, convert_poses_to_matrices(item))


def parse_item_size(size: Size | None, crop: bool) -> tuple[int, int] | None:
    """Validate the `size` and `crop` arguments, and return (width, height), or None for the stored size."""
    if not isinstance(crop, bool | np.bool):
        raise BadSettings(f"Invalid crop={crop!r}: expected True or False.", "Pass the size of the crop as size=.")
    if crop and size is None:
        raise BadSettings("crop=True requires a size.", "Pass size=(width, height).")
    return None if size is None else parse_size(size)


class ItemResizer:
    """A converter of stored images and intrinsics to the size and units of an item. Sizes are (width, height)."""

    def __init__(
        self, stored_size: tuple[int, int], normalized_K: Any, size: tuple[int, int] | None, crop: bool = False
    ) -> None:
        self.size = size or stored_size
        if normalized_K is None:
            # The fisheye view has no K. Zeros collate, and cannot be mistaken for valid intrinsics.
            self.K = np.zeros((3, 3), np.float32)
            self.crop = CenterCrop.from_sizes(stored_size, self.size, 1) if crop else NO_CROP
            focal_px = math.inf
        else:
            camera = MatrixCamera(*stored_size, denormalize_intrinsics(normalized_K, *stored_size))
            aspect = round(float(camera.K[1, 1] / camera.K[0, 0]), 6)  # without the rounding error of float32
            self.crop = CenterCrop.from_sizes(stored_size, self.size, aspect) if crop else NO_CROP
            self.K = camera.resized(*self.size, self.crop).K.astype(np.float32)
            if crop:
                self.K[1, 1] = self.K[0, 0]  # they differ only by that error
            focal_px = camera.focal_px
        is_identity = self.size == stored_size and self.crop == NO_CROP
        self._resizer = None if is_identity else _get_resizer(stored_size, self.size, focal_px, self.crop)

    def resize_image(self, modality: Modality, pixels: Array) -> Array:
        """Return `pixels` at the item's size, in their stored dtype."""
        return modality.resample(self._resizer, pixels) if self._resizer else pixels

    def convert_image(self, modality: Modality, pixels: Array | None) -> Array:
        """Return `pixels` at the item's size and in its units. None becomes zeros, so that items collate."""
        pixels = modality.create_zeros(*self.size) if pixels is None else self.resize_image(modality, pixels)
        return modality.convert_to_units(pixels)


@dataclass(frozen=True)
class ItemView:
    """The geometry of a video's items: its stored view, and a loader's `size` and `crop`."""

    camera_setup: CameraSetup
    size: tuple[int, int] | None
    crop: bool

    @property
    def resizer(self) -> ItemResizer:
        return _get_item_resizer(self)

    @property
    def camera(self) -> Camera:
        stored_camera = self.camera_setup.view or self.camera_setup.fisheye
        return stored_camera.resized(*self.size, self.resizer.crop) if self.size else stored_camera


@lru_cache(maxsize=8)
def _get_item_resizer(view: ItemView) -> ItemResizer:
    stored_size = view.camera_setup.camera.width, view.camera_setup.camera.height
    return ItemResizer(stored_size, normalize_intrinsics(view.camera_setup.view), view.size, view.crop)


def convert_poses_to_matrices(row: Row) -> Row:
    """Return a copy of `row` with each pose as a 4 x 4 array, and a null pose as the identity."""
    poses = {column: row[column] for column in POSE_COLUMNS if column in row}
    return row | {column: np.eye(4) if pose is None else np.reshape(pose, (4, 4)) for column, pose in poses.items()}


def get_image_size(item: Mapping[str, Any]) -> tuple[int, int] | None:
    """Return the (width, height) of the item's images, or None if it has none.

    Raise BadSettings unless they are NumPy arrays of one size, with their channels last.
    """
    if not isinstance(item, Mapping):
        raise BadSettings(
            f"Invalid item: expected a dict from a loader, got {type(item).__name__}.", "Pass one item at a time."
        )
    if not isinstance(item.get("K"), np.ndarray | None):
        raise BadSettings(
            f"Invalid item['K']: expected a NumPy array, got {type(item['K']).__name__}.",
            "Call flip and augment before converting to tensors.",
        )
    sizes = {column: _get_array_size(item[column], column) for column in sorted(item.keys() & CHANNEL_COUNTS.keys())}
    if len(set(sizes.values())) > 1:
        description = ", ".join(f"{column} is {width} x {height}" for column, (width, height) in sizes.items())
        raise BadSettings(
            f"Invalid item: expected images of equal size, but {description}.", "Call flip and augment before resizing."
        )
    return next(iter(sizes.values()), None)


def _get_array_size(array: Any, column: str) -> tuple[int, int]:
    """Return the (width, height) of a per-pixel array, which may have leading axes."""
    channel_count = CHANNEL_COUNTS[column]
    shape: tuple[int, ...] = array.shape if isinstance(array, np.ndarray) else ()
    if channel_count > 1:
        shape = shape[:-1] if shape[-1:] == (channel_count,) else ()
    if len(shape) < 2 or shape[-1] == 1:
        expected_axes = "H x W" if channel_count == 1 else f"H x W x {channel_count}"
        actual_shape = tuple(getattr(array, "shape", ()))
        raise BadSettings(
            f"Invalid item[{column!r}]: expected a NumPy array whose last axes are {expected_axes}, "
            f"got {type(array).__name__} with shape {actual_shape}.",
            "Call flip and augment before moving the channel axis or converting to tensors.",
        )
    return shape[-1], shape[-2]


def _infer_stored_size(images: list[Array], normalized_K: Any) -> tuple[int, int] | None:
    """Return the stored (width, height), or None if there is neither an image nor K."""
    if images:
        height, width = images[0].shape[:2]
        return width, height
    if normalized_K is None:
        return None
    # The principal point is the image center, which is stored as (side - 1) / 2 / side.
    principal_point = np.reshape(normalized_K, (3, 3))[:2, 2].tolist()
    width, height = (round(1 / (1 - 2 * coordinate)) for coordinate in principal_point)
    return width, height


def _decode_image(image: Any, modality: Modality, column: str) -> Array:
    """Return the pixels of a Pillow image, or of the dict that `datasets` returns with decode=False."""
    if isinstance(image, dict):
        try:
            return png.decode(image["bytes"])
        except ValueError as error:
            raise CorruptDatasetError(
                f"row[{column!r}] is a corrupt PNG image.", "Run `c3vd-build verify` to find the file and the fix."
            ) from error
    pixels = np.asarray(None if isinstance(image, list) else image)  # a list is a batch
    channel_shape = () if modality.channel_count == 1 else (modality.channel_count,)
    if pixels.ndim < 2 or pixels.shape[2:] != channel_shape or pixels.dtype.kind not in "iu":
        description = type(image).__name__
        if pixels.ndim:
            description += f" with shape {pixels.shape} and dtype {pixels.dtype}"
        raise BadSettings(
            f"Invalid row[{column!r}]: expected one image as `datasets` stores it, got {description}.",
            "Pass one row, not a batch, a row in torch format or an item that is already decoded.",
        )
    return pixels.astype(modality.dtype)
