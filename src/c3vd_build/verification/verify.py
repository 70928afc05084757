"""Verification of a built dataset: file integrity first, then geometry."""

import logging
import os
from dataclasses import dataclass, replace
from pathlib import Path

from c3vd_build.loaders.video import StoredVideo
from c3vd_build.storage.diff import find_short_videos, list_missing_videos
from c3vd_build.storage.mesh import UnsupportedMeshError
from c3vd_build.storage.migrations import read_manifest
from c3vd_build.utils.executors import map_in_processes
from c3vd_build.utils.types import ProgressCallback, ignore_progress
from c3vd_build.verification.geometry import GeometryResult, check_poses, compute_mesh_distance_mm
from c3vd_build.verification.integrity import find_integrity_problems

_logger = logging.getLogger(__name__)

_VIDEOS_PER_WORKER = 12  # checking fewer takes less time than starting a worker
_MESH_BYTES_PER_WORKER = 5_000_000


@dataclass(frozen=True)
class Verification:
    """The result of `verify`, as `verify --json` prints it.

    Attributes:
        ok: Whether `problems` is empty.
        problems: One message for each integrity problem or failed video.
        videos: The geometry result of each video, by name. Empty if there is an integrity problem.
        missing: Published videos that match the dataset's splits but are not in it yet.
        shorter: (usable, published) frame counts of each video that has fewer frames than were published.
    """

    ok: bool
    problems: list[str]
    videos: dict[str, GeometryResult]
    missing: list[str]
    shorter: dict[str, tuple[int, int]]


def verify(out: str | os.PathLike[str], *, progress: ProgressCallback = ignore_progress) -> Verification:
    """Check the file integrity and the geometry of the dataset in the directory `out`.

    Args:
        out: The dataset directory.
        progress: Called with the number of bytes checked and the total.

    Returns:
        The result. A failed check is reported in `ok` and `problems`, and raises no error.

    Raises:
        NotFoundError: `out` has no manifest.
        CorruptDatasetError: The manifest cannot be decoded.
        UnsupportedFormatError: The dataset has a newer format version.
    """
    root = Path(out).expanduser()
    manifest = read_manifest(root)
    problems = find_integrity_problems(root, manifest, progress)
    videos = {}
    if problems:
        _logger.debug("Skipping the geometry check of %s: %d integrity problems", root, len(problems))
    else:
        stored_videos = [StoredVideo(root.absolute(), manifest, name) for name in manifest.videos]
        mesh_bytes = sum(video.mesh.bytes for video in manifest.videos.values() if video.mesh)
        worker_count = len(stored_videos) // _VIDEOS_PER_WORKER + mesh_bytes // _MESH_BYTES_PER_WORKER
        _logger.debug("Checking the geometry of %d videos with max_workers=%d", len(stored_videos), worker_count)
        results = map_in_processes(_check_geometry, stored_videos, worker_count)
        videos = dict(zip(manifest.videos, results, strict=True))
        problems = [f"{name}: {result.reason}" for name, result in videos.items() if result.verdict == "fail"]
    return Verification(not problems, problems, videos, list_missing_videos(manifest), find_short_videos(manifest))


def _check_geometry(video: StoredVideo) -> GeometryResult:
    """Check the poses. The mesh distance is informational, because no real mesh has calibrated a threshold."""
    result = check_poses(video)
    try:
        distance_mm = compute_mesh_distance_mm(video)
    except UnsupportedMeshError as error:
        return replace(result, mesh_note=str(error))
    return replace(result, mesh_mm=distance_mm)
