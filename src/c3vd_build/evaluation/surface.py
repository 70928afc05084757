"""Scoring of one video's reconstructed surface against its coverage mesh."""

import logging
from collections.abc import Mapping, Sequence
from importlib.util import find_spec
from pathlib import Path

import numpy as np

from c3vd_build.catalog.colonoscope import create_field_mask
from c3vd_build.core.cameras import is_inside
from c3vd_build.core.poses import Trajectory, invert_pose
from c3vd_build.core.triangles import compute_voxel_indices, sample_points_by_area
from c3vd_build.core.triplet_sampler import split_into_segments
from c3vd_build.core.units import FAR_DEPTH_CODE, METERS_PER_CODE
from c3vd_build.errors import BadInput, IncompatibleDatasetError, MissingDependencyError
from c3vd_build.evaluation.pose.metrics import estimate_world_rotation
from c3vd_build.evaluation.predictions.ply_io import read_ply
from c3vd_build.evaluation.result import SurfaceScores
from c3vd_build.loaders.video import StoredVideo
from c3vd_build.storage.mesh import Mesh
from c3vd_build.utils.types import Array

_logger = logging.getLogger(__name__)

SURFACE_RULES = "poses+scale,visible-area,v1"  # in signatures; change it whenever the same files give different scores

_SAMPLE_COUNT = 100_000  # points per mesh
_UNIT_CHECK_SAMPLE_COUNT = 500
_MAX_VIEW_COUNT = 64
_MIN_TRAJECTORY_RADIUS_M = 0.00005  # RMS distance from the centroid
_OCCLUSION_TOLERANCE_M = 0.00001
_FAR_MARGIN_M = 0.01  # a point is far if it is this far outside a surface's bounding box
_MAX_FAR_QUERY_COUNT = 200_000
_RAY_LENGTH = 1e9  # libigl misses a face if its area times the ray's length is below 1e-6


def score_surface(
    ply_path: Path, video: StoredVideo, frames: list[int], predicted_poses: dict[int, Array]
) -> SurfaceScores:
    """Score a point cloud or mesh. Completeness covers the part of the true mesh that is visible in `frames`.

    `predicted_poses` maps frame indices to 4 x 4 camera-to-world matrices, in the PLY file's unit and world frame.
    """
    if not find_spec("igl"):
        raise MissingDependencyError(
            f"Scoring {ply_path} requires the `surface` extra.",
            "Run `pip install libigl`, or with `uv tool install`, add `--with libigl`.",
        )
    mesh = video.read_mesh()
    assert video.trajectory
    true_from_predicted = _estimate_alignment(ply_path, predicted_poses, video.trajectory, video.entry.jumps)
    vertices, faces = read_ply(ply_path)
    true_surface = _SurfaceTree(mesh.vertices, mesh.faces)
    visible_points_m = _sample_visible_points(mesh, true_surface, video, list(filter(video.has_pose, frames)))

    points = vertices if faces is None else sample_points_by_area(vertices[faces], _SAMPLE_COUNT)
    _logger.debug("%s: comparing %d points with %d visible true points", ply_path, len(points), len(visible_points_m))
    _check_unit(ply_path, points, true_from_predicted, true_surface, visible_points_m)
    to_truth_m = true_surface.compute_distances(_transform_points(points, true_from_predicted))
    predicted_surface = _SurfaceTree(_transform_points(vertices, true_from_predicted), faces)
    to_prediction_m = predicted_surface.compute_distances(visible_points_m)
    return compute_surface_scores(1000 * to_truth_m, 1000 * to_prediction_m)


def compute_surface_scores(to_truth_mm: Array, to_prediction_mm: Array) -> SurfaceScores:
    """Reduce the distances from the predicted points to the truth, and from the true points to the prediction."""

    def compute_f_score(threshold_mm: float) -> float:
        precision = np.mean(to_truth_mm < threshold_mm)
        recall = np.mean(to_prediction_mm < threshold_mm)
        return float(2 * precision * recall / (precision + recall)) if precision else 0.0

    accuracy_mm = float(to_truth_mm.mean())
    completeness_mm = float(to_prediction_mm.mean())
    return SurfaceScores(
        accuracy_mm=accuracy_mm,
        completeness_mm=completeness_mm,
        chamfer_mm=(accuracy_mm + completeness_mm) / 2,
        f_1mm=compute_f_score(1),
        f_2mm=compute_f_score(2),
    )


def estimate_sim3_from_poses(predicted: Array, true: Array) -> Array:
    """Return the 4 x 4 similarity from the predicted world to the true one, from N x 4 x 4 world_from_camera."""
    rotation = estimate_world_rotation(predicted, true)
    positions, true_positions = predicted[:, :3, 3], true[:, :3, 3]
    true_from_predicted = np.eye(4)
    true_from_predicted[:3, :3] = rotation * _compute_rms_radius(true_positions) / _compute_rms_radius(positions)
    true_from_predicted[:3, 3] = np.mean(true_positions - _transform_points(positions, true_from_predicted), axis=0)
    return true_from_predicted


class _SurfaceTree:
    """An AABB tree of triangles, or of points if `faces` is None."""

    def __init__(self, vertices_m: Array, faces: Array | None) -> None:
        import igl

        elements = np.arange(len(vertices_m))[:, None] if faces is None else faces
        self._vertices_m = np.ascontiguousarray(vertices_m, np.float64)
        self._elements = np.ascontiguousarray(elements, np.int64)
        self._tree = igl.AABB()
        self._tree.init(self._vertices_m, self._elements)

    def compute_distances(self, points_m: Array) -> Array:
        """Return each point's distance to the surface in meters.

        Far points are slow to query, so beyond _MAX_FAR_QUERY_COUNT of them, neighbors reuse one distance.
        """
        # Neighbors traverse the same branches, so querying them consecutively is three times as fast.
        order = np.argsort(compute_voxel_indices(points_m, 128))
        lower_bound_m = self._vertices_m.min(axis=0) - _FAR_MARGIN_M
        upper_bound_m = self._vertices_m.max(axis=0) + _FAR_MARGIN_M
        is_far = ((points_m < lower_bound_m) | (points_m > upper_bound_m)).any(axis=1)
        near_indices, far_indices = order[~is_far[order]], order[is_far[order]]
        far_stride = len(far_indices) // _MAX_FAR_QUERY_COUNT + 1

        squared_distances = np.empty(len(points_m))
        for indices, stride in ((near_indices, 1), (far_indices, far_stride)):
            if len(indices):
                queried = self._tree.squared_distance(self._vertices_m, self._elements, points_m[indices[::stride]])[0]
                squared_distances[indices] = np.repeat(queried, stride)[: len(indices)]
        return np.sqrt(squared_distances)

    def compute_occlusion_mask(self, points_m: Array, camera_position_m: Array) -> Array:
        """Return, for each point, whether a face lies between it and the camera."""
        distances_m = np.linalg.norm(points_m - camera_position_m, axis=1)
        rays = (points_m - camera_position_m) / distances_m[:, None] * _RAY_LENGTH
        origins_m = np.tile(camera_position_m, (len(rays), 1))
        hit_faces, hit_fractions, _ = self._tree.intersect_ray_first(self._vertices_m, self._elements, origins_m, rays)
        return np.asarray((hit_faces >= 0) & (hit_fractions * _RAY_LENGTH < distances_m - _OCCLUSION_TOLERANCE_M))


def _estimate_alignment(
    ply_path: Path, predicted_poses: Mapping[int, Array], true_trajectory: Trajectory, discontinuities: Sequence[int]
) -> Array:
    """Align on the segment with the most poses, since the true world frame may change at a discontinuity."""
    common_frames = sorted(filter(true_trajectory.has_pose, predicted_poses))
    frames = max(split_into_segments(common_frames, discontinuities), key=len, default=[])
    if len(frames) < 2:
        raise BadInput(
            f"{ply_path} cannot be aligned: its trajectory has {len(frames)} usable poses, expected at least 2."
        )
    predicted = np.array([predicted_poses[frame] for frame in frames], float)
    true = true_trajectory.get_world_from_camera(frames)
    if _compute_rms_radius(true[:, :3, 3]) < _MIN_TRAJECTORY_RADIUS_M:
        raise BadInput(
            f"{ply_path} cannot be scaled, since the true camera is nearly stationary in the tracked frames.",
            "Save the poses of more frames, or exclude the video.",
        )
    if not np.ptp(predicted[:, :3, 3], axis=0).any():
        raise BadInput(
            f"{ply_path} cannot be scaled, since all predicted camera positions are equal.",
            "Save the trajectory that the surface was reconstructed from.",
        )
    return estimate_sim3_from_poses(predicted, true)


def _sample_visible_points(mesh: Mesh, true_surface: _SurfaceTree, video: StoredVideo, frames: Sequence[int]) -> Array:
    """Sample the observed faces by area, and return the N x 3 points that the stored view shows in any of `frames`."""
    assert video.trajectory
    observed_triangles = mesh.vertices[mesh.faces[mesh.observed]]
    points_m = sample_points_by_area(observed_triangles, _SAMPLE_COUNT) if len(observed_triangles) else np.empty((0, 3))
    filled_mask = create_field_mask(video.camera_setup.fisheye).compute_filled_mask(video.camera)
    view_count = min(len(frames), _MAX_VIEW_COUNT)
    view_indices = np.unique(np.linspace(0, len(frames) - 1, view_count).round().astype(int))

    is_visible = np.zeros(len(points_m), bool)
    for world_from_camera in video.trajectory.get_world_from_camera(frames)[view_indices]:
        pending_indices = np.flatnonzero(~is_visible)
        x, y, z = _transform_points(points_m[pending_indices], invert_pose(world_from_camera)).T
        u, v = video.camera.project(x, y, z)
        is_in_view = is_inside(video.camera, u, v) & (z > 0) & (z < FAR_DEPTH_CODE * METERS_PER_CODE)
        is_in_view[is_in_view] = filled_mask[v[is_in_view].round().astype(int), u[is_in_view].round().astype(int)]
        if is_in_view.any():
            indices = pending_indices[is_in_view]
            is_visible[indices] = ~true_surface.compute_occlusion_mask(points_m[indices], world_from_camera[:3, 3])
    if not is_visible.any():
        raise IncompatibleDatasetError(
            f"No observed face of the coverage mesh of {video.name} is visible, so the mesh does not match the poses.",
            "`c3vd-build verify` reports the distance between the depth and the mesh. Exclude the video.",
        )
    return points_m[is_visible]


def _check_unit(
    ply_path: Path, points: Array, true_from_predicted: Array, true_surface: _SurfaceTree, visible_points_m: Array
) -> None:
    """Reject millimeters with a trajectory in meters, or the reverse, which would score as a poor reconstruction."""
    samples = points[:: len(points) // _UNIT_CHECK_SAMPLE_COUNT + 1]
    baseline_distance_m = np.median(true_surface.compute_distances(_transform_points(samples, true_from_predicted)))
    for factor in (1000, 0.001):
        rescaled_m = _transform_points(factor * samples, true_from_predicted)
        has_plausible_size = 0.1 < _compute_rms_radius(rescaled_m) / _compute_rms_radius(visible_points_m) < 10
        if has_plausible_size and np.median(true_surface.compute_distances(rescaled_m)) < baseline_distance_m / 5:
            raise BadInput(
                f"{ply_path} is 1,000 times too {'small' if factor > 1 else 'large'} for its trajectory.",
                "Save both in the same unit.",
            )


def _transform_points(points: Array, target_from_source: Array) -> Array:
    return np.asarray(points @ target_from_source[:3, :3].T + target_from_source[:3, 3])


def _compute_rms_radius(points: Array) -> float:
    """Return the root mean square of the points' distances from their centroid."""
    return float(np.sqrt(points.var(axis=0).sum()))
