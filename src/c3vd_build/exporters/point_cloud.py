"""A scene's initial points and voxel-downsampled surface points, and binary PLY encoding of points and meshes."""

import logging
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from c3vd_build.core.poses import invert_pose
from c3vd_build.core.units import LengthUnit
from c3vd_build.core.warping import transform_points
from c3vd_build.exporters.base import FAR_DEPTH_M, Frame, Scene
from c3vd_build.storage.mesh import Mesh
from c3vd_build.utils.types import Array

POINT_DTYPE = np.dtype([("xyz", "<f4", 3), ("rgb", "u1", 3)])
_FACE_DTYPE = np.dtype([("vertex_count", "u1"), ("vertex_indices", "<i4", 3), ("observed", "u1")])

_POSITION_PROPERTIES = [f"property float {axis}" for axis in "xyz"]
_COLOR_PROPERTIES = [f"property uchar {channel}" for channel in ("red", "green", "blue")]
_FACE_PROPERTIES = ["property list uchar int vertex_indices", "property uchar observed"]

_INITIAL_POINTS_PER_SCENE = 100_000
_MIN_INITIAL_POINTS_PER_FRAME = 20
_MIN_RANDOM_DEPTH_M = 0.005
_RANDOM_POINT_GRAY_LEVEL = 128  # the images' colors would leak held-out images

_VOXEL_SIZE_M = 0.0003
_MAX_SURFACE_POINTS = 2_000_000  # above this count, the voxel size doubles
_TYPICAL_DEPTH_M = 0.03  # converts a rotation into a displacement of the surface
_MIN_KEYFRAME_MOTION_M = 0.001  # after less motion, a frame adds few points
_MAX_PIXEL_STRIDE = 8
# One int64 sort key packs a point's three voxel coordinates above its index. The coordinates wrap around after 2.4 m.
_VOXEL_AXIS_BITS = 13
_POINT_INDEX_BITS = 25

_logger = logging.getLogger(__name__)


class InitialPoints(NamedTuple):
    """Points sampled from one frame to initialize a reconstruction."""

    positions_m: Array  # (N, 3), in the world frame
    colors: Array  # (N, 3) uint8


class VoxelDownsampler:
    """An accumulator of POINT_DTYPE records, in meters, that keeps the first point added to each voxel."""

    def __init__(self) -> None:
        self._voxel_size_m = _VOXEL_SIZE_M
        self._downsampled = np.empty(0, POINT_DTYPE)
        self._pending: list[Array] = []

    def add_points(self, points_m: Array) -> None:
        self._pending.append(points_m)
        # Downsampling only when the point count has doubled keeps the total cost proportional to that count.
        if sum(map(len, self._pending)) > len(self._downsampled):
            self.downsample_points()

    def downsample_points(self) -> Array:
        """Return one point per voxel, of all points added so far."""
        while self._pending or len(self._downsampled) > _MAX_SURFACE_POINTS:
            if not self._pending:
                self._voxel_size_m *= 2
                _logger.debug("Over %d points: using %g m voxels", _MAX_SURFACE_POINTS, self._voxel_size_m)
            # NumPy copies plain bytes many times faster than records.
            byte_views = [points.view(np.uint8) for points in (self._downsampled, *self._pending)]
            points_m = np.concatenate(byte_views).view(POINT_DTYPE)
            indices = _find_first_point_per_voxel(list(points_m["xyz"].T), self._voxel_size_m)
            self._downsampled = points_m.take(indices)
            self._pending = []
        return self._downsampled


def sample_initial_points(frame: Frame) -> InitialPoints:
    """Sample points on the ground-truth surface, or random points if the scene has no `surface_frames`."""
    scene = frame.scene
    rng = np.random.default_rng(frame.index)
    candidates = np.flatnonzero(frame.depth_m > 0) if scene.surface_frames else scene.field_pixel_indices
    target_count = max(_MIN_INITIAL_POINTS_PER_FRAME, _INITIAL_POINTS_PER_SCENE // len(scene.initial_point_frames))
    pixel_indices = rng.choice(candidates, min(len(candidates), target_count), replace=False)
    if scene.surface_frames:
        depth_m = frame.depth_m.take(pixel_indices)
        colors = frame.get_colors(pixel_indices)
    else:
        depth_m = rng.uniform(_MIN_RANDOM_DEPTH_M, FAR_DEPTH_M, len(pixel_indices))
        colors = np.full((len(pixel_indices), 3), _RANDOM_POINT_GRAY_LEVEL, np.uint8)
    positions_m = np.stack(frame.unproject_pixels(pixel_indices, depth_m), axis=1)
    return InitialPoints(positions_m, colors)


def project_into_view(frame: Frame, positions_m: Array) -> tuple[Array, Array]:
    """Return the indices of the (N, 3) world points that project to a non-empty pixel, and their (u, v).

    Occlusion is not tested, because that would read the depth of a frame that may be held out.
    """
    camera = frame.scene.camera
    world_x, world_y, world_z = positions_m.T.astype(np.float64)
    x, y, z = transform_points(world_x, world_y, world_z, invert_pose(frame.world_from_camera))
    pixels = np.stack(camera.project(x, y, z), axis=1)
    nearest_pixels = np.rint(pixels)
    indices = np.flatnonzero(((nearest_pixels >= 0) & (nearest_pixels < (camera.width, camera.height))).all(axis=1))
    columns, rows = nearest_pixels[indices].astype(np.intp).T
    indices = indices[frame.scene.field_mask[rows, columns]]
    return indices, pixels[indices]


def select_keyframes(scene: Scene) -> set[int]:
    """Return the `surface_frames` to fuse: the first, the last, and each after enough camera motion."""
    frames = scene.surface_frames
    if not frames:
        return set()
    poses = scene.trajectory.get_world_from_camera(frames)
    keyframes = {frames[0], frames[-1]}
    keyframe_pose = poses[0]
    for frame_index, pose in zip(frames, poses, strict=True):
        difference = pose - keyframe_pose
        rotation_radians = np.linalg.norm(difference[:3, :3]) / np.sqrt(2)
        translation_m = np.linalg.norm(difference[:3, 3])
        if translation_m + rotation_radians * _TYPICAL_DEPTH_M >= _MIN_KEYFRAME_MOTION_M:
            keyframes.add(frame_index)
            keyframe_pose = pose
    return keyframes


def compute_surface_points(frame: Frame) -> Array:
    """Return one POINT_DTYPE record, in meters, for each voxel of the surface that `frame` observes.

    A near surface has many pixels per voxel, so it is subsampled at a stride that still reaches every voxel.
    """
    camera = frame.scene.camera
    min_depth_m = _compute_min_sampling_depth_m(camera.width, camera.height, camera.focal_px)
    pixel_indices = np.flatnonzero(frame.depth_m > min_depth_m)
    axes_m = frame.unproject_pixels(pixel_indices, frame.depth_m.take(pixel_indices))
    point_indices = _find_first_point_per_voxel(axes_m, _VOXEL_SIZE_M)
    points_m = np.zeros(len(point_indices), POINT_DTYPE)
    for column, axis_m in zip(points_m["xyz"].T, axes_m, strict=True):
        column[:] = axis_m.take(point_indices)
    points_m["rgb"] = frame.get_colors(pixel_indices.take(point_indices))
    return points_m


def encode_points_ply(points_m: Array, unit: LengthUnit) -> bytes:
    """Encode POINT_DTYPE records as a PLY file in `unit`."""
    vertices = points_m.copy()
    vertices["xyz"] /= unit.metres
    header = _encode_ply_header(unit, f"element vertex {len(vertices)}", *_POSITION_PROPERTIES, *_COLOR_PROPERTIES)
    return header + vertices.tobytes()


def encode_initial_points_ply(scene: Scene) -> bytes:
    samples = [sample_initial_points(Frame(scene, frame_index)) for frame_index in scene.frames]
    points_m = np.empty(sum(len(sample.colors) for sample in samples), POINT_DTYPE)
    points_m["xyz"] = np.concatenate([sample.positions_m for sample in samples])
    points_m["rgb"] = np.concatenate([sample.colors for sample in samples])
    return encode_points_ply(points_m, scene.unit)


def encode_mesh_ply(mesh: Mesh, unit: LengthUnit) -> bytes:
    vertices = (mesh.vertices / unit.metres).astype("<f4")
    faces = np.empty(len(mesh.faces), _FACE_DTYPE)
    faces["vertex_count"] = 3
    faces["vertex_indices"] = mesh.faces
    faces["observed"] = mesh.observed
    header = _encode_ply_header(
        unit, f"element vertex {len(vertices)}", *_POSITION_PROPERTIES, f"element face {len(faces)}", *_FACE_PROPERTIES
    )
    return header + vertices.tobytes() + faces.tobytes()


def _encode_ply_header(unit: LengthUnit, *declarations: str) -> bytes:
    lines = ["ply", "format binary_little_endian 1.0", f"comment unit: {unit.name}", *declarations, "end_header", ""]
    return "\n".join(lines).encode()


def _find_first_point_per_voxel(axes_m: list[Array], voxel_size_m: float) -> Array:
    """Return the index of each voxel's first point. Sorting packed keys is several times faster than `np.unique`."""
    keys = np.arange(len(axes_m[0]), dtype=np.int64)
    for axis_index, axis_m in enumerate(axes_m):
        voxel_coordinates = np.floor(axis_m / np.float32(voxel_size_m)).astype(np.int64)
        voxel_coordinates &= 2**_VOXEL_AXIS_BITS - 1
        voxel_coordinates <<= _POINT_INDEX_BITS + axis_index * _VOXEL_AXIS_BITS
        keys |= voxel_coordinates
    keys.sort()
    is_first = np.ones(len(keys), bool)
    is_first[1:] = (keys[1:] ^ keys[:-1]).view(np.uint64) >= 2**_POINT_INDEX_BITS
    return np.asarray(keys[is_first] & (2**_POINT_INDEX_BITS - 1))


@lru_cache(maxsize=2)
def _compute_min_sampling_depth_m(width: int, height: int, focal_px: float) -> Array:
    """Return the (H, W) depth above which each pixel is sampled, because twice its stride would miss voxels."""
    min_depth_m = np.empty((height, width), np.float32)
    stride = 1
    while stride < _MAX_PIXEL_STRIDE:
        min_depth_m[::stride, ::stride] = _VOXEL_SIZE_M * focal_px / (2 * stride) / np.sqrt(2)
        stride *= 2
    min_depth_m[::stride, ::stride] = 0
    return min_depth_m
