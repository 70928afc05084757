"""The columns of triplet rows and frame rows, and the computation of their values."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple, get_args

import numpy as np

from c3vd_build.catalog.colonoscope import create_field_mask
from c3vd_build.catalog.modalities import COLOR, LABEL_MODALITIES, MODALITIES, ImageKey, Modality
from c3vd_build.config.options import Layout, View
from c3vd_build.core.cameras import Pinhole
from c3vd_build.core.poses import Trajectory
from c3vd_build.core.triplet_sampler import Triplet
from c3vd_build.storage import png
from c3vd_build.storage.manifest import CameraSetup
from c3vd_build.utils.types import Array

Row = dict[str, Any]


class ColumnGroup(NamedTuple):
    """Columns that share a type and one row of the card's column table."""

    names: tuple[str, ...]
    type: str  # as `datasets` calls it; "[]" marks a list
    description: str


def get_column_groups(
    layout: Layout, view: View = "pinhole", labels: Sequence[Modality] = LABEL_MODALITIES
) -> list[ColumnGroup]:
    """Return the columns of `layout` in stored order. The descriptions are rendered into the card."""
    is_triplet = layout == "triplets"
    of_frame = " of the center frame" if is_triplet else ""
    no_depth = "**0 means no valid depth**"
    intrinsics_description = (
        "Row-major 3 x 3. Multiply row 0 by the width and row 1 by the height to get the intrinsics in pixels"
    )
    if view == "fisheye":
        no_depth = "**0 means no surface, and 65535 means far** (100 mm or more); neither is valid"
        intrinsics_description = "Null, because a fisheye camera has no pinhole intrinsics"

    id_columns = [
        ColumnGroup(("dataset_name",), "string", "`c3vdv2`; `c3vd` for v1 videos"),
        ColumnGroup(("sequence",), "string", "The video's name"),
        ColumnGroup(("frame_idx",), "int32", f"The number{of_frame} in the source's file names"),
    ]
    label_columns = [
        ColumnGroup((modality.column,), "image", modality.description.format(of=of_frame, no_depth=no_depth))
        for modality in labels
    ]
    common_columns = [
        ColumnGroup(("K",), "float32[]", intrinsics_description),
        ColumnGroup(
            (*(f"has_{modality.column}" for modality in labels), "has_pose"), "bool", "If false, that label is null"
        ),
        ColumnGroup(("source_fps",), "float32", "The source video's frame rate"),
    ]
    pose_prefix = "Row-major 4 x 4, rigid, in **meters**. Transforms a point from"
    if not is_triplet:
        color = ColumnGroup(("rgb",), "image", COLOR.description)
        pose = ColumnGroup(("pose_cam2world",), "float64[]", f"{pose_prefix} the camera to the world")
        return [*id_columns, color, *label_columns, pose, *common_columns]
    return [
        *id_columns,
        ColumnGroup(("frame_idx_prev", "frame_idx_curr", "frame_idx_next"), "int32", "The numbers of the three frames"),
        ColumnGroup(("rgb_prev", "rgb_curr", "rgb_next"), "image", COLOR.description),
        *label_columns,
        ColumnGroup(
            ("pose_curr2prev", "pose_curr2next"),
            "float64[]",
            f"{pose_prefix} the center camera's coordinates to the neighbor's",
        ),
        *common_columns,
        ColumnGroup(("target_fps",), "float32", "`source_fps / frame_stride`"),
        ColumnGroup(("frame_stride",), "int32", "The distance to each neighbor, in source frames"),
    ]


def format_column_table(layout: Layout, view: View = "pinhole", labels: Sequence[Modality] = LABEL_MODALITIES) -> str:
    """Return the Markdown column table of the card and of docs/format.md."""
    lines = ["| Column | Type | Value |", "|---|---|---|"]
    for group in get_column_groups(layout, view, labels):
        names = ", ".join(f"`{name}`" for name in group.names)
        lines.append(f"| {names} | {group.type.replace('[]', ' list')} | {group.description} |")
    return "\n".join(lines)


def get_column_types(layout: Layout, labels: Sequence[Modality] = LABEL_MODALITIES) -> dict[str, str]:
    """Return the `datasets` type of each column, in stored order."""
    return {name: group.type for group in get_column_groups(layout, labels=labels) for name in group.names}


COLUMN_TYPES = {layout: get_column_types(layout) for layout in get_args(Layout)}


def get_frame_image_keys(frame: int) -> dict[str, ImageKey]:
    """Map each image column of a frame row to its (modality, frame index)."""
    return {modality.column: (modality.name, frame) for modality in MODALITIES.values()}


def get_triplet_image_keys(previous: int, center: int, following: int) -> dict[str, ImageKey]:
    """Map each image column of a triplet row to its (modality, frame index), in frame order."""
    return {
        "rgb_prev": (COLOR.name, previous),
        "rgb_curr": (COLOR.name, center),
        **{modality.column: (modality.name, center) for modality in LABEL_MODALITIES},
        "rgb_next": (COLOR.name, following),
    }


def build_frame_values(frame: int, source_fps: float, trajectory: Trajectory | None) -> Row:
    """Return the index, pose and frame rate columns of a frame row."""
    pose = trajectory.get_world_from_camera(frame).ravel() if trajectory and trajectory.has_pose(frame) else None
    return {
        "frame_idx": frame,
        "pose_cam2world": pose,
        "has_pose": pose is not None,
        "source_fps": source_fps,
    }


def build_triplet_values(triplet: Triplet, poses: tuple[Array, Array] | None, source_fps: float) -> Row:
    """Return the index, pose and frame rate columns of a triplet row. `poses` is from `compose_triplet_poses`."""
    prev_frame, curr_frame, next_frame = triplet
    stride = (next_frame - prev_frame) // 2
    prev_from_curr, next_from_curr = (pose.ravel() for pose in poses) if poses else (None, None)
    return {
        "frame_idx": curr_frame,
        "frame_idx_prev": prev_frame,
        "frame_idx_curr": curr_frame,
        "frame_idx_next": next_frame,
        "pose_curr2prev": prev_from_curr,
        "pose_curr2next": next_from_curr,
        "has_pose": prev_from_curr is not None,
        "source_fps": source_fps,
        "target_fps": source_fps / stride,
        "frame_stride": stride,
    }


def normalize_intrinsics(view: Pinhole | None) -> Array | None:
    """Return the `K` column: float32 (9,), with row 0 divided by the width and row 1 by the height.

    Return None for the fisheye view.
    """
    if view is None:
        return None
    return np.ravel(view.matrix / [[view.width], [view.height], [1]]).astype(np.float32)


def denormalize_intrinsics(normalized: Any, width: int, height: int) -> Array:
    """Convert a `K` column value to a (3, 3) intrinsic matrix in pixels."""
    return np.asarray(np.reshape(normalized, (3, 3)) * [[width], [height], [1.0]])


@lru_cache(maxsize=8)
def encode_field_mask(camera_setup: CameraSetup) -> bytes | None:
    """Return a PNG that is 255 where the pinhole view has image data and 0 elsewhere.

    Return None if every pixel has data, or for the fisheye view, which is not resampled.
    """
    field_mask = create_field_mask(camera_setup.fisheye)
    if camera_setup.view is None or not field_mask.has_empty_pixels(camera_setup.view):
        return None
    return png.encode(field_mask.compute_filled_mask(camera_setup.view) * np.uint8(255))
