"""Checks that a video's stored poses, camera and mesh are consistent with its stored images."""

from dataclasses import dataclass, replace
from typing import Literal, Self

import cv2
import numpy as np

from c3vd_build.catalog.colonoscope import MAX_STEP_MM
from c3vd_build.catalog.modalities import COLOR, DEPTH
from c3vd_build.catalog.releases import get_alternative_lenses
from c3vd_build.core.cameras import Camera, Fisheye
from c3vd_build.core.pose_composer import compose_relative_pose
from c3vd_build.core.pose_hypotheses import PoseHypothesis
from c3vd_build.core.pose_validation import (
    ValidationPairs,
    describe_discontinuity,
    describe_validation_failure,
    validate_poses,
)
from c3vd_build.core.triangles import compute_nearest_distances
from c3vd_build.core.warping import Reprojection
from c3vd_build.errors import format_option
from c3vd_build.loaders.video import StoredVideo
from c3vd_build.storage.manifest import CameraSetup
from c3vd_build.utils.types import Array

_REBUILD_HINT = "Fix the raw files and rebuild the video."
_MIN_OVERLAP_FRACTION = 0.05
_CONTRAST_WINDOW_FRACTION = 1 / 16  # of the image width: the neighborhood that defines the local mean brightness
_BRIGHTNESS_OFFSET = 5  # in gray levels; keeps noise in dark regions from counting as contrast
_MESH_SAMPLE_FRAMES = 5
_MESH_SAMPLE_PIXELS = 150  # per frame


@dataclass(frozen=True)
class ReprojectionErrors:
    """The error between two frames after warping by the poses, and with no warp as a baseline."""

    warped: float
    no_motion: float


@dataclass(frozen=True)
class GeometryResult:
    """The geometry check of one video. The field names and `verdict` values appear in `verify --json`."""

    verdict: Literal["pass", "fail", "unknown"]
    reason: str
    depth_mm: ReprojectionErrors | None = None  # median over the pixels
    colour: ReprojectionErrors | None = None  # mean over the pixels, in percent of the local mean brightness
    mesh_mm: float | None = None  # the median distance of the depth from the coverage mesh
    mesh_note: str | None = None  # why the mesh could not be read


def check_poses(video: StoredVideo) -> GeometryResult:
    """Validate the video's trajectory. The integrity check has already matched the rows' poses against it."""
    result = _validate_trajectory(video)
    if result.verdict != "fail":
        return result
    if video.entry.trusted_poses:
        option = format_option("trust_poses", True)
        return replace(result, verdict="unknown", reason=f"built with {option}, although {result.reason}")
    return replace(result, reason=f"{result.reason} {_REBUILD_HINT}")


def compute_mesh_distance_mm(video: StoredVideo) -> float | None:
    """Return the median distance from sampled depth points to the mesh, or None without a mesh, depth or poses."""
    frames = [frame for frame in video.entry.get_stored_frames(DEPTH.name) if video.has_pose(frame)]
    if video.entry.mesh is None or video.trajectory is None or not frames:
        return None
    mesh = video.read_mesh()
    sample_indices = np.linspace(0, len(frames) - 1, _MESH_SAMPLE_FRAMES).astype(int)
    sampled_frames = np.unique(np.take(frames, sample_indices)).tolist()
    poses = video.trajectory.get_world_from_camera(sampled_frames)
    points_m = np.concatenate(
        [_sample_world_points_m(video, frame, pose) for frame, pose in zip(sampled_frames, poses, strict=True)]
    )
    if len(points_m) == 0:
        return None
    distances_m = compute_nearest_distances(points_m, mesh.vertices[mesh.faces])
    return round(1000 * float(np.median(distances_m)), 5)


def _validate_trajectory(video: StoredVideo) -> GeometryResult:
    trajectory = video.trajectory
    if trajectory is None:
        return GeometryResult("unknown", "inconclusive: no poses")
    for frame in trajectory.find_discontinuities(video.frames[0], video.frames[-1], MAX_STEP_MM):
        if frame not in video.entry.jumps:
            return GeometryResult("fail", f"{describe_discontinuity(trajectory, frame)}.")
    frames = video.entry.get_stored_frames(DEPTH.name)
    if not frames:
        return GeometryResult("unknown", "inconclusive: no depth")

    pairs = ValidationPairs.from_trajectory(frames, trajectory, video.entry.jumps)
    hypothesis = PoseHypothesis(
        video.camera, trajectory.get_world_from_camera(trajectory.frames), trajectory.first_frame
    )
    alternative_cameras = {
        name: _create_alternative_camera(video.camera_setup, lens)
        for name, lens in get_alternative_lenses(video.camera_setup.fisheye).items()
    }
    validation = validate_poses(
        hypothesis, alternative_cameras, pairs, video.read_depth_m, video.entry.rotation_error or 0
    )
    if validation is None:
        return GeometryResult("unknown", "inconclusive: too little valid depth")
    if not (validation.has_overlap or validation.has_failed):
        return GeometryResult("unknown", "inconclusive: the sampled frames overlap too little")
    depth_mm = _round_errors((1000 * validation.error_m, 1000 * validation.no_motion_error_m))
    color = _round_errors(_compute_color_errors(video, *pairs.quick[0]))
    if validation.has_failed:
        return GeometryResult("fail", describe_validation_failure(validation, trajectory.first_frame), depth_mm, color)
    if not validation.has_view_change:
        return GeometryResult("unknown", "inconclusive: the view changes too little", depth_mm, color)
    return GeometryResult("pass", "", depth_mm, color)


def _round_errors(errors: tuple[float, float] | None) -> ReprojectionErrors | None:
    return ReprojectionErrors(round(errors[0], 5), round(errors[1], 5)) if errors else None


@dataclass(frozen=True)
class _MiscalibratedView:
    """The effective camera of `view` if frames captured with `true_lens` were undistorted with `used_lens`."""

    view: Camera
    used_lens: Fisheye
    true_lens: Fisheye
    width: int
    height: int
    focal_px: float

    def rays(self, u: Array, v: Array) -> tuple[Array, Array, Array]:
        return self.true_lens.rays(*self.used_lens.project(*self.view.rays(u, v)))

    def project(self, x: Array, y: Array, z: Array) -> tuple[Array, Array]:
        return self.view.project(*self.used_lens.rays(*self.true_lens.project(x, y, z)))

    def resized(self, width: int, height: int) -> Self:
        view = self.view.resized(width, height)
        return replace(self, view=view, width=width, height=height, focal_px=view.focal_px)


def _create_alternative_camera(camera_setup: CameraSetup, lens: Fisheye) -> Camera:
    """Return the camera that the stored images would have if `lens` were the true lens."""
    view = camera_setup.view
    return (
        _MiscalibratedView(view, camera_setup.fisheye, lens, view.width, view.height, view.focal_px) if view else lens
    )


def _compute_color_errors(video: StoredVideo, frame: int, source_frame: int) -> tuple[float, float] | None:
    """Return the mean (warped, no-motion) contrast errors in percent, or None if the frames overlap too little."""
    assert video.trajectory
    reprojection = Reprojection(
        video.camera, video.read_depth_m(frame), compose_relative_pose(video.trajectory, source_frame, frame)
    )
    if reprojection.in_bounds.mean() < _MIN_OVERLAP_FRACTION:
        return None
    target = _compute_local_contrast(video.read_pixels(COLOR, frame))
    source = _compute_local_contrast(video.read_pixels(COLOR, source_frame))
    warped_error = np.abs(reprojection.sample_image(source) - target)[reprojection.in_bounds]
    no_motion_error = np.abs(source - target)[reprojection.in_bounds]
    return float(warped_error.mean()), float(no_motion_error.mean())


def _compute_local_contrast(rgb: Array) -> Array:
    """Return brightness in percent above the local mean, which is robust to the moving light. Empty pixels are 0."""
    gray = cv2.cvtColor(rgb, cv2.COLOR_RGB2GRAY).astype(np.float32)
    filled = (gray > 0).astype(np.float32)
    radius = max(1, int(gray.shape[1] * _CONTRAST_WINDOW_FRACTION / 2))
    window = (2 * radius + 1, 2 * radius + 1)
    local_mean = cv2.blur(gray, window) / np.maximum(cv2.blur(filled, window), 1e-6)
    return np.asarray(100 * (gray - local_mean) / (local_mean + _BRIGHTNESS_OFFSET) * filled, np.float32)


def _sample_world_points_m(video: StoredVideo, frame: int, world_from_camera: Array) -> Array:
    """Back-project a deterministic sample of the frame's valid depth pixels to (N, 3) world points."""
    depth_m = video.read_depth_m(frame)
    valid_pixels = np.flatnonzero(depth_m)
    pixels = np.random.default_rng(frame).choice(
        valid_pixels, min(_MESH_SAMPLE_PIXELS, len(valid_pixels)), replace=False
    )
    v, u = np.divmod(pixels, depth_m.shape[1])
    rays = np.stack(video.camera.rays(u, v), axis=1)
    camera_points_m = rays * (depth_m[v, u] / rays[:, 2])[:, None]
    return np.asarray(camera_points_m @ world_from_camera[:3, :3].T + world_from_camera[:3, 3])
