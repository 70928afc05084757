"""An analytic colon model in millimeters: a chain of ellipsoidal pouches, whose rims are the folds, and a polyp."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from c3vd_build.core.cameras import FieldMask
from c3vd_build.core.poses import invert_pose
from c3vd_build.utils.types import Array

# Each pouch is an ellipsoid. The lumen is their union, so a ray hits the surface where it exits the last one.
_POUCH_Z_MM = np.array([-4.0, 11, 24, 36, 47, 58, 69, 80, 92, 106, 120])
_POUCH_INDICES = np.arange(len(_POUCH_Z_MM))
POUCH_CENTERS_MM = np.stack(
    [
        0.0030 * _POUCH_Z_MM**2 + 1.4 * np.sin(2.3 * _POUCH_INDICES),
        1.6 * np.cos(1.9 * _POUCH_INDICES) - 0.05 * _POUCH_Z_MM,
        _POUCH_Z_MM,
    ],
    1,
)
POUCH_RADII_MM = np.stack(
    [17.5 + 1.6 * np.sin(1.7 * _POUCH_INDICES), 16.5 + 1.6 * np.cos(2.6 * _POUCH_INDICES), 12.5 - 0.3 * _POUCH_INDICES],
    1,
)
POLYP_CENTER_MM, POLYP_RADIUS_MM = np.array([-6.5, 13.0, 27.0]), 4.4

# The world's origin lies far from the colon, as in the real data.
ORIGIN_MM = np.array([-260.0, 25.0, -400.0])
_HALF_CYCLE_FRAMES = 40  # frames until the camera reverses direction

_MERIDIANS_PER_BAND = 8  # makes the faces about as wide as they are long
_VISIBILITY_TOLERANCE_MM = 0.25  # a flat face's center lies slightly off the curved surface


class RayHits(NamedTuple):
    """The surface that each ray hits."""

    depth_mm: Array  # along the camera's z
    is_occluding: Array  # whether further surface lies behind
    rgb: Array


def compute_camera_pose(video_index: int, frame: int) -> Array:
    """Return the (4, 4) camera-to-world transform in millimeters. The camera advances, oscillates and rolls."""
    time = frame + 5.0 * video_index
    pose = np.eye(4)
    angles = (-0.08 + 0.07 * np.sin(0.35 * time), 0.10 + 0.07 * np.cos(0.3 * time), 0.9 * video_index + 0.02 * frame)
    for (a, b), angle in zip(((1, 2), (2, 0), (0, 1)), angles, strict=True):
        rotation = np.eye(4)
        rotation[[a, a, b, b], [a, b, a, b]] = np.cos(angle), -np.sin(angle), np.sin(angle), np.cos(angle)
        pose = pose @ rotation
    # The camera alternately advances and withdraws, so a video of any length stays inside the colon.
    advance = _HALF_CYCLE_FRAMES - abs(frame % (2 * _HALF_CYCLE_FRAMES) - _HALF_CYCLE_FRAMES)
    pose[:3, 3] = ORIGIN_MM + np.array(
        [1.5 * np.sin(0.3 * time), 1.2 * np.cos(0.25 * time), 2 + 0.9 * advance + video_index]
    )
    return pose


def cast_rays(x: Array, y: Array, z: Array | float, world_from_camera: Array, texture: int = 0) -> RayHits:
    """Render the camera-frame ray directions (x, y, z), in the dtype of `x`. `texture` selects the surface pattern."""
    x, y, z = np.broadcast_arrays(x, y, np.asarray(z, x.dtype))
    length = np.sqrt(x * x + y * y + z * z)
    rays = np.einsum("ij,j...->i...", world_from_camera[:3, :3].astype(x.dtype), np.array([x, y, z]) / length)
    origin_mm = world_from_camera[:3, 3] - ORIGIN_MM
    distance, is_occluding, hits_polyp = _trace_rays(origin_mm, rays)
    points = np.array([float(start) + distance * ray for start, ray in zip(origin_mm, rays, strict=True)])
    return RayHits(
        distance * z / length, is_occluding | hits_polyp, _shade_points(points, rays, distance, hits_polyp, texture)
    )


def build_surface_mesh(bands: int) -> tuple[Array, Array]:
    """Return vertices (N, 3) in world millimeters and faces (M, 3). Each pouch has `bands` rings of faces."""
    longitudes = np.linspace(0, 2 * np.pi, _MERIDIANS_PER_BAND * bands, endpoint=False)
    grids = []
    for pouch_index, (center, radii) in enumerate(zip(POUCH_CENTERS_MM, POUCH_RADII_MM, strict=True)):
        latitudes = np.linspace(
            _find_fold_latitudes(pouch_index, longitudes, -np.pi / 2),
            _find_fold_latitudes(pouch_index, longitudes, np.pi / 2),
            bands + 1,
        )
        grids.append(center + radii * _compute_sphere_points(latitudes, longitudes))
    # The polyp is seen from outside, so its winding order is reversed.
    latitudes = np.linspace(np.pi / 2, -np.pi / 2, 2 * bands + 1)[:, None]
    grids.append(POLYP_CENTER_MM + POLYP_RADIUS_MM * _compute_sphere_points(latitudes, longitudes[::2]))

    vertex_offsets = np.cumsum([0, *(grid.size // 3 for grid in grids[:-1])])
    faces = np.concatenate(
        [offset + _triangulate_grid(*grid.shape[:2]) for offset, grid in zip(vertex_offsets, grids, strict=True)]
    )
    vertices = np.concatenate([grid.reshape(-1, 3) for grid in grids])
    is_hidden = np.linalg.norm(vertices - POLYP_CENTER_MM, axis=1) < POLYP_RADIUS_MM
    is_hidden[vertex_offsets[-1] :] = ~_compute_pouch_membership(vertices[vertex_offsets[-1] :]).any(axis=1)
    return vertices + ORIGIN_MM, faces[~is_hidden[faces].all(axis=1)]


def find_observed_faces(centers_mm: Array, poses: Iterable[Array], field_mask: FieldMask) -> Array:
    """Return a mask of the face centers (M, 3) that are visible from at least one camera-to-world pose."""
    is_observed = np.zeros(len(centers_mm), bool)
    for world_from_camera in poses:
        camera_from_world, unobserved_indices = invert_pose(world_from_camera), np.flatnonzero(~is_observed)
        x, y, z = camera_from_world[:3, :3] @ centers_mm[unobserved_indices].T + camera_from_world[:3, 3:]
        in_view_indices = unobserved_indices[field_mask.is_lit(*field_mask.lens.project(x, y, z))]
        offsets = (centers_mm[in_view_indices] - world_from_camera[:3, 3]).T
        distance = np.linalg.norm(offsets, axis=0)
        surface_distance, _, _ = _trace_rays(world_from_camera[:3, 3] - ORIGIN_MM, offsets / distance)
        is_observed[in_view_indices] = surface_distance > distance - _VISIBILITY_TOLERANCE_MM
    return is_observed


def format_obj(vertices_mm: Array, faces: Array, is_observed: Array) -> str:
    """Format a coverage mesh as OBJ text, with texture index 1 for observed faces and 2 for the others."""
    labels = np.where(is_observed, 1, 2).tolist()
    lines = [f"v {x:.6g} {y:.6g} {z:.6g}" for x, y, z in vertices_mm.tolist()]
    lines += ["vt 0 0", "vt 1 1"]
    lines += [
        f"f {a}/{label} {b}/{label} {c}/{label}" for (a, b, c), label in zip((faces + 1).tolist(), labels, strict=True)
    ]
    return "\n".join([*lines, ""])


def _find_fold_latitudes(pouch_index: int, longitudes: Array, pole: float) -> Array:
    """Bisect for the latitude at which each meridian of a pouch, followed toward `pole`, enters another pouch."""
    outside, inside = np.zeros_like(longitudes), np.full_like(longitudes, pole)
    for _ in range(16):
        middle = (outside + inside) / 2
        points = POUCH_CENTERS_MM[pouch_index] + POUCH_RADII_MM[pouch_index] * _compute_sphere_points(
            middle, longitudes
        )
        has_entered = np.delete(_compute_pouch_membership(points), pouch_index, axis=1).any(axis=1)
        outside, inside = np.where(has_entered, outside, middle), np.where(has_entered, middle, inside)
    return outside


def _compute_pouch_membership(points: Array) -> Array:
    """Return a mask (N, pouches) of the pouches that contain each of the (N, 3) points."""
    return np.asarray((((points[:, None] - POUCH_CENTERS_MM) / POUCH_RADII_MM) ** 2).sum(axis=2) < 1)


def _compute_sphere_points(latitudes: Array, longitudes: Array) -> Array:
    axes = np.cos(latitudes) * np.cos(longitudes), np.cos(latitudes) * np.sin(longitudes), np.sin(latitudes)
    return np.stack(np.broadcast_arrays(*axes), axis=-1)


def _triangulate_grid(ring_count: int, meridian_count: int) -> Array:
    """Return two inward-facing triangles for each cell of a grid that wraps around in longitude."""
    indices = np.arange(ring_count * meridian_count).reshape(ring_count, meridian_count)
    next_indices = np.roll(indices, -1, axis=1)
    return np.stack(
        [indices[:-1], indices[1:], next_indices[:-1], next_indices[:-1], indices[1:], next_indices[1:]], axis=-1
    ).reshape(-1, 3)


def _trace_rays(origin_mm: Array, rays: Array) -> tuple[Array, Array, Array]:
    """Return, for unit `rays` (3, ...): the hit distance, whether a fold occludes surface, and the polyp mask."""
    distance, is_occluding = np.zeros_like(rays[0]), np.zeros(rays.shape[1:], bool)
    for center, radii in zip(POUCH_CENTERS_MM, POUCH_RADII_MM, strict=True):
        entry_distance, exit_distance = _intersect_ellipsoid(origin_mm - center, rays, radii)
        is_occluding |= (entry_distance > distance) & (distance > 0)
        distance = np.where((entry_distance <= distance) & (exit_distance > distance), exit_distance, distance)
    # Rays that point backward intersect the pouches in reverse order.
    for center, radii in zip(POUCH_CENTERS_MM[1::-1], POUCH_RADII_MM[1::-1], strict=True):
        entry_distance, exit_distance = _intersect_ellipsoid(origin_mm - center, rays, radii)
        distance = np.where((entry_distance <= distance) & (exit_distance > distance), exit_distance, distance)
    entry_distance, _ = _intersect_ellipsoid(origin_mm - POLYP_CENTER_MM, rays, np.full(3, POLYP_RADIUS_MM))
    hits_polyp = (entry_distance > 0) & (entry_distance < distance)
    return np.where(hits_polyp, entry_distance, distance), is_occluding, hits_polyp


def _intersect_ellipsoid(origin: Array, rays: Array, radii: Array) -> tuple[Array, Array]:
    """Return each ray's entry and exit distance for an ellipsoid centered at zero, or NaN where it misses."""
    weights = 1 / radii**2
    a = np.einsum("i,i...,i...->...", weights.astype(rays.dtype), rays, rays)
    b = np.einsum("i,i...->...", (weights * origin).astype(rays.dtype), rays)
    with np.errstate(invalid="ignore"):
        sqrt_discriminant = np.sqrt(b * b - a * float(weights @ origin**2 - 1))
    return (-b - sqrt_discriminant) / a, (-b + sqrt_discriminant) / a


def _shade_points(points: Array, rays: Array, distance: Array, hits_polyp: Array, texture: int) -> Array:
    """Return the uint8 RGB color (..., 3) of the surface `points` (3, ...)."""

    def to_vector(values: Array | tuple[float, ...]) -> Array:
        return np.reshape(values, (3,) + (1,) * distance.ndim).astype(points.dtype)

    # Blending the pouches' normals makes the folds look rounded.
    normals = np.zeros_like(points)
    for center, radii in zip(POUCH_CENTERS_MM, POUCH_RADII_MM, strict=True):
        scaled = (points - to_vector(center)) / to_vector(radii)
        normals += scaled / to_vector(radii) * np.exp(-7 * np.minimum((scaled * scaled).sum(axis=0), 9))
    normals = np.where(hits_polyp, to_vector(POLYP_CENTER_MM) - points, normals)
    normals /= np.sqrt((normals * normals).sum(axis=0))
    texture_points = points + 31.0 * texture
    warped_points = (
        texture_points
        + 1.9 * np.sin(0.31 * texture_points[[1, 2, 0]])
        + 0.7 * np.sin(0.83 * texture_points[[2, 0, 1]])
        + 0.2 * np.sin(2.1 * texture_points[[1, 2, 0]])
    )
    incidence_cosine = np.abs(((normals + 0.05 * np.sin(6.1 * warped_points)) * rays).sum(axis=0)).clip(max=1.0)

    patches = 0.5 + 0.5 * np.sin(0.21 * warped_points).prod(axis=0)
    vessels = 0.55 * patches * np.exp(-np.minimum((np.sin(0.33 * warped_points).sum(axis=0) / 0.075) ** 2, 30))
    vessels += 0.22 * np.exp(-np.minimum((np.sin(0.85 * warped_points[::-1] + 1).sum(axis=0) / 0.14) ** 2, 30))
    redness = np.where(hits_polyp, 0.35 + 0.05 * np.sin(6 * warped_points).prod(axis=0), vessels + 0.18 * patches)
    albedo = to_vector((0.95, 0.43, 0.33)) * (1 - redness * to_vector((0.3, 1.15, 1.05)))

    # The light is at the camera, so it falls off with distance and is specular where the surface faces the camera.
    light = 1.25 / (1 + (distance / 23) ** 2.4)
    specular = 0.6 * np.exp(2500 * np.maximum(incidence_cosine - 1, -0.01))
    linear = light * (albedo * (0.2 + 0.8 * incidence_cosine) + specular)
    return np.asarray(np.moveaxis(255 * linear.clip(0, 1) ** 0.55, 0, -1).round(), np.uint8)
