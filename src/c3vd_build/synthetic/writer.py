"""Rendering of the synthetic colon through a fisheye camera, in the raw C3VDv2 layout."""

import logging
from dataclasses import asdict
from pathlib import Path

import cv2
import numpy as np

from c3vd_build.catalog.colonoscope import create_field_mask
from c3vd_build.catalog.releases import SYNTHETIC
from c3vd_build.core.cameras import FieldMask, Fisheye
from c3vd_build.core.units import FAR_DEPTH_CODE, METERS_PER_CODE
from c3vd_build.errors import OutputConflictError
from c3vd_build.storage import png
from c3vd_build.synthetic import DEFAULT_FRAME_COUNT, colon
from c3vd_build.synthetic.colon import cast_rays, compute_camera_pose
from c3vd_build.utils.executors import count_usable_cores, map_in_threads
from c3vd_build.utils.types import Array, ProgressCallback, ignore_progress

_logger = logging.getLogger(__name__)

VIDEO_NAMES = ("c1_synthetic_t1_v1", "c1_synthetic_t4_v1", "c1_synthetic_t3_v1")  # train, val and test

_ROW_BANDS = 16  # a band of rows fits in the CPU cache
_MAX_THREADS = 4


def write_raw_videos(
    raw_directory: Path,
    fisheye: Fisheye = SYNTHETIC.lens,
    frame_count: int = DEFAULT_FRAME_COUNT,
    progress: ProgressCallback = ignore_progress,
) -> None:
    """Write `VIDEO_NAMES` with `frame_count` frames each. `raw_directory` must be empty or hold an earlier demo."""
    _check_replaceable(raw_directory)
    field_mask = create_field_mask(fisheye, margin_px=0)
    band_count = min(max(fisheye.width // 100, 5), 12)  # a low-resolution camera gets a coarser mesh
    vertices_mm, faces = colon.build_surface_mesh(band_count)
    for video_index, name in enumerate(VIDEO_NAMES):
        _prepare_image_directories(raw_directory / name, frame_count)
        poses = [compute_camera_pose(video_index, frame) for frame in range(frame_count)]
        _write_poses(raw_directory / name, poses)
        _write_mesh(raw_directory / name, vertices_mm, faces, poses, field_mask)
    calibration = "".join(f"{key} = {value}\n" for key, value in asdict(fisheye).items())
    (raw_directory / SYNTHETIC.calibration_file).write_text(calibration)

    u, v = np.meshgrid(np.arange(fisheye.width), np.arange(fisheye.height))
    rays = np.array(fisheye.rays(u, v), np.float32)
    is_lit = field_mask.is_lit(u, v)

    def write_frame(index: int) -> None:
        video_index, frame = divmod(index, frame_count)
        pose = compute_camera_pose(video_index, frame)
        bands = [cast_rays(x, y, z, pose, video_index) for x, y, z in np.array_split(rays, _ROW_BANDS, axis=1)]
        depth_mm, is_occluding, rgb = map(np.concatenate, zip(*bands, strict=True))
        depth_codes = (depth_mm / 1000 / METERS_PER_CODE).round().clip(0, FAR_DEPTH_CODE).astype(np.uint16)
        for image in (depth_codes, rgb, is_occluding):
            image[~is_lit] = 0
        _, tiff = cv2.imencode(".tiff", depth_codes, [cv2.IMWRITE_TIFF_COMPRESSION, 1])
        directory = raw_directory / VIDEO_NAMES[video_index]
        (directory / f"rgb/{frame:04d}.png").write_bytes(png.encode(rgb))
        (directory / f"depth/{frame:04d}_depth.tiff").write_bytes(tiff.tobytes())
        (directory / f"occlusions/{frame:04d}_occlusion.png").write_bytes(png.encode(is_occluding * np.uint8(255)))

    total_frames = len(VIDEO_NAMES) * frame_count
    thread_count = min(count_usable_cores(), _MAX_THREADS)
    _logger.debug("Rendering %d frames into %s on %d threads", total_frames, raw_directory, thread_count)
    for written_count, _ in enumerate(map_in_threads(write_frame, range(total_frames), thread_count), 1):
        progress(written_count, total_frames)


def _check_replaceable(raw_directory: Path) -> None:
    names = {entry.name for entry in raw_directory.glob("*")}
    is_earlier_demo = VIDEO_NAMES[0] in names and names <= {*VIDEO_NAMES, SYNTHETIC.calibration_file}
    if names and not is_earlier_demo:
        raise OutputConflictError(
            f"{raw_directory} contains files that are not from an earlier demo.",
            "Use a new or empty directory for the demo's raw data.",
        )


def _prepare_image_directories(video_directory: Path, frame_count: int) -> None:
    """Create the image directories, and delete the extra frames of an earlier, longer demo."""
    for name in ("rgb", "depth", "occlusions"):
        (video_directory / name).mkdir(parents=True, exist_ok=True)
        for path in (video_directory / name).glob("[0-9][0-9][0-9][0-9][._]*"):
            if int(path.name[:4]) >= frame_count:
                path.unlink()


def _write_poses(video_directory: Path, poses: list[Array]) -> None:
    lines = [",".join(f"{value:.9g}" for value in pose.T.flat) for pose in poses]
    (video_directory / "pose.txt").write_text("\n".join(lines) + "\n")


def _write_mesh(
    video_directory: Path, vertices_mm: Array, faces: Array, poses: list[Array], field_mask: FieldMask
) -> None:
    is_observed = colon.find_observed_faces(vertices_mm[faces].mean(axis=1), poses, field_mask)
    (video_directory / "coverage_mesh.obj").write_bytes(colon.format_obj(vertices_mm, faces, is_observed).encode())
