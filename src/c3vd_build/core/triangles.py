"""Point-to-triangle distances and surface sampling. Triangles are n x 3 x 3, with one vertex per row."""

import numpy as np

from c3vd_build.utils.types import Array

_GRID_RESOLUTION = 64


def compute_areas(triangles: Array) -> Array:
    a, b, c = triangles.swapaxes(0, 1)
    return _compute_norms(np.cross(b - a, c - a)) / 2


def sample_points_by_area(triangles: Array, count: int) -> Array:
    """Return `count` x 3 points by deterministic sampling, stratified by area."""
    rng = np.random.default_rng(0)
    cumulative_area = np.cumsum(compute_areas(triangles))
    area_fractions = (np.arange(count) + rng.random(count)) / count
    triangle_indices = np.searchsorted(cumulative_area, area_fractions * cumulative_area[-1])
    barycentric_weights = rng.dirichlet((1, 1, 1), count)
    return np.asarray(np.einsum("ij,ijk->ik", barycentric_weights, triangles[triangle_indices]))


def compute_voxel_indices(points: Array, resolution: int) -> Array:
    """Return each point's linear index in a grid of `resolution` ** 3 voxels that encloses all points."""
    offsets = points - points.min(axis=0)
    return np.asarray(np.floor(offsets / (offsets.max() or 1) * (resolution - 1)) @ [resolution**2, resolution, 1])


def compute_nearest_distances(points: Array, triangles: Array) -> Array:
    """Return the exact distance from each point to the nearest triangle. Suitable for a few thousand points."""
    centers = np.einsum("ijk->ik", triangles) / 3
    radii = np.maximum.reduce([_compute_norms(corner - centers) for corner in triangles.swapaxes(0, 1)])
    cells = _group_by_voxel(centers)
    cell_centers = centers[[cell[0] for cell in cells]]
    cell_radii = np.array([(_compute_norms(centers[cell] - centers[cell[0]]) + radii[cell]).max() for cell in cells])
    distances = []
    for point in points:
        cell_indices = _find_candidate_spheres(point, cell_centers, cell_radii)
        candidates = np.concatenate([cells[index] for index in cell_indices])
        candidates = candidates[_find_candidate_spheres(point, centers[candidates], radii[candidates])]
        distances.append(_compute_triangle_distances(point, triangles[candidates]).min())
    return np.array(distances)


def _group_by_voxel(points: Array) -> list[Array]:
    """Return the indices of the points in each nonempty voxel."""
    voxel_indices = compute_voxel_indices(points, _GRID_RESOLUTION)
    order = np.argsort(voxel_indices)
    return np.split(order, np.flatnonzero(np.diff(voxel_indices[order])) + 1)


def _find_candidate_spheres(point: Array, centers: Array, radii: Array) -> Array:
    """Return the indices of the bounding spheres that may contain the surface point nearest to `point`.

    Their `centers` must lie on the surface.
    """
    distances = _compute_norms(centers - point)
    return np.flatnonzero(distances - radii <= distances.min())


def _compute_triangle_distances(point: Array, triangles: Array) -> Array:
    """Return the distance to each triangle's plane if `point` projects inside it, otherwise to its nearest edge."""
    edges = triangles[:, [1, 2, 0]] - triangles
    offsets = point - triangles
    edge_fractions = _compute_dot_products(offsets, edges) / np.maximum(_compute_dot_products(edges, edges), 1e-300)
    edge_distances = _compute_norms(offsets - edge_fractions.clip(0, 1)[..., None] * edges).min(axis=1)
    normals = np.cross(edges[:, 0], edges[:, 1])
    projects_inside = (_compute_dot_products(np.cross(edges, offsets), normals[:, None]) > 0).all(axis=1)
    plane_distances = np.abs(_compute_dot_products(offsets[:, 0], normals)) / np.maximum(
        _compute_norms(normals), 1e-300
    )
    return np.where(projects_inside, plane_distances, edge_distances)


def _compute_dot_products(a: Array, b: Array) -> Array:
    return np.asarray(np.einsum("...i,...i", a, b))


def _compute_norms(vectors: Array) -> Array:
    return np.asarray(np.sqrt(_compute_dot_products(vectors, vectors)))
