"""Checks that a dataset's files are present, unmodified, and consistent with its manifest and card."""

import logging
from pathlib import Path

import numpy as np

from c3vd_build.core.pose_composer import compose_relative_pose
from c3vd_build.core.poses import Trajectory
from c3vd_build.core.triplet_sampler import spans_discontinuity
from c3vd_build.errors import CorruptDatasetError
from c3vd_build.storage import dataset_card
from c3vd_build.storage.directory import DatasetDirectory
from c3vd_build.storage.manifest import CARD_FILE, Manifest, Shard, StoredFile, hash_file
from c3vd_build.storage.migrations import fill_frame_lists
from c3vd_build.storage.parquet_reader import open_shard
from c3vd_build.storage.parquet_writer import get_arrow_schema
from c3vd_build.storage.schema import Row, get_column_types
from c3vd_build.storage.trajectory import read_trajectory
from c3vd_build.utils.executors import count_usable_cores, map_in_threads
from c3vd_build.utils.file_status import is_file
from c3vd_build.utils.text import format_list, parse_ranges, quote_path
from c3vd_build.utils.types import Array, ProgressCallback

_logger = logging.getLogger(__name__)

# A build replaces a missing file, but hashes no stored one. The file may be the only copy, so it must be kept.
_REBUILD_HINT = "If you have the video's raw data, move this file out of the dataset and run the build again."
_MAX_THREADS = 8  # hashing releases the GIL
_POSE_TOLERANCE = 1e-8


def find_integrity_problems(root: Path, manifest: Manifest, progress: ProgressCallback) -> list[str]:
    """Return one message per problem, for display. `progress` receives the bytes hashed and the total."""
    try:
        if DatasetDirectory(root).has_pending_journal():
            return [f"{root}: a build was interrupted during a commit. Run the build again to complete it."]
    except CorruptDatasetError as error:
        return [str(error)]
    problems = [
        f"{path} is not in the manifest and breaks loading. Move it out of the dataset."
        for path in manifest.find_unlisted_shards(root)
    ]
    if not is_file(root / CARD_FILE) or not dataset_card.matches_manifest((root / CARD_FILE).read_bytes(), manifest):
        problems.append(
            f"{CARD_FILE} is missing or does not match the manifest's splits, counts and license. Run the build again."
        )
    for name, split in manifest.splits.items():
        row_count = sum(shard.rows for shard in manifest.get_shards(name))
        if row_count != split.rows:
            problems.append(f"Split {name!r} lists {split.rows} rows, but its shard entries total {row_count}.")

    files = list(manifest.files)
    total_bytes = sum(file.bytes for file in files)
    checked_bytes = 0
    invalid_files = set()
    thread_count = min(_MAX_THREADS, count_usable_cores() + 1)
    _logger.debug("Hashing %d files (%d bytes) in %s on %d threads", len(files), total_bytes, root, thread_count)
    hash_problems = map_in_threads(lambda file: _check_file_hash(root, manifest, file), files, thread_count)
    for file, problem in zip(files, hash_problems, strict=True):
        if problem:
            problems.append(problem)
            invalid_files.add(file)
        checked_bytes += file.bytes
        progress(checked_bytes, total_bytes)
    for name, video in manifest.videos.items():
        if invalid_files.isdisjoint(video.files):
            problems += _check_video_rows(root, manifest, name)
    return problems


def _check_file_hash(root: Path, manifest: Manifest, file: StoredFile) -> str | None:
    if not is_file(root / file.path):
        problem, hint = "is missing", "If you have the video's raw data, run the build again."
    elif hash_file(root / file.path) != file.sha256:
        problem, hint = "has changed: its SHA-256 does not match the manifest", _REBUILD_HINT
    else:
        return None
    if file in manifest.assets:
        return f"{file.path} {problem}. Any build into this dataset writes it again."
    for name, video in manifest.videos.items():
        if not video.frames and file in video.shards:  # format 1 lists its frames only in the shards
            return (
                f"{file.path} {problem}. {hint} Otherwise restore it from a backup. A video of format 1 cannot be "
                f"salvaged, so all of {name} is omitted if you copy the other videos to a new dataset with: "
                f"c3vd-build {quote_path(root)} NEW --skip-bad"
            )
    return (
        f"{file.path} {problem}. {hint} Otherwise restore it from a backup, "
        f"or copy all intact data to a new dataset with: c3vd-build {quote_path(root)} NEW --skip-bad"
    )


def _check_video_rows(root: Path, manifest: Manifest, name: str) -> list[str]:
    """Return the problems in the shards of video `name`, at most one per shard."""
    try:
        video = fill_frame_lists(manifest.videos[name], manifest.settings.stride, root.joinpath)
    except CorruptDatasetError as error:
        return [str(error)]
    trajectory = read_trajectory(root, video)
    problems = []
    split_by_frame: dict[int, str] = {}
    for shard in video.all_shards:
        layout = manifest.settings.layout if shard in video.shards else "frames"
        column_types = get_column_types(layout, manifest.label_modalities)
        non_image_columns = [column for column in column_types if column_types[column] != "image"]
        try:
            with open_shard(root / shard.path) as file:
                has_expected_schema = file.schema_arrow.equals(get_arrow_schema(layout, manifest.label_modalities))
                columns = file.read(non_image_columns, use_threads=False).to_pydict() if has_expected_schema else {}
        except CorruptDatasetError:
            problems.append(f"{shard.path} is not a readable Parquet file. {_REBUILD_HINT}")
            continue
        if not has_expected_schema:
            problem: str | None = f"does not match the expected schema of {len(column_types)} columns"
        else:
            problem = (
                _check_shard_entry(shard, columns, name)
                or _check_split_ranges(manifest, name, shard, columns, split_by_frame)
                or _check_row_poses(columns, trajectory)
            )
        if problem:
            problems.append(f"{shard.path} {problem}. {_REBUILD_HINT}")
    return problems


def _check_shard_entry(shard: Shard, columns: Row, name: str) -> str | None:
    """Return how the shard's row count, video name or frames differ from its manifest entry, or None."""
    if len(columns["sequence"]) != shard.rows:
        return f"has {len(columns['sequence'])} rows, expected {shard.rows}"
    if set(columns["sequence"]) != {name}:
        actual_names = format_list(sorted(set(map(repr, columns["sequence"]))))
        return f"has sequence={actual_names}, expected {name!r}, so a video may be in two splits"
    if columns["frame_idx"] != parse_ranges(shard.frames):
        return f"does not contain the frames {shard.frames} that the manifest lists"
    return None


def _check_split_ranges(
    manifest: Manifest, name: str, shard: Shard, columns: Row, split_by_frame: dict[int, str]
) -> str | None:
    """Return the first row that leaks between splits or spans a discontinuity, as a message, or None.

    `split_by_frame` holds the frames of the video's earlier shards, and is updated with this shard's.
    """
    video = manifest.videos[name]
    parts = [part for part in video.parts if part.split == shard.split]
    discontinuities = sorted(video.jumps)
    centers: list[int] = columns["frame_idx"]
    first_frames = columns.get("frame_idx_prev", centers)
    last_frames = columns.get("frame_idx_next", centers)
    for first, center, last in zip(first_frames, centers, last_frames, strict=True):
        for frame in (first, center, last):
            if split_by_frame.setdefault(frame, shard.split) != shard.split:
                return f"contains frame {frame}, which is in two splits: {split_by_frame[frame]} and {shard.split}"
        if not any(part.first <= first and last <= part.last for part in parts):
            return (
                f"contains frames {first} to {last}, outside the ranges of {shard.split}, so they may be in two splits"
            )
        if spans_discontinuity((first, last), discontinuities):
            return f"contains frames {first} to {last}, which span a pose discontinuity"
    return None


def _check_row_poses(columns: Row, trajectory: Trajectory | None) -> str | None:
    """Return the first mismatch between the pose columns and `trajectory`, or None."""
    if trajectory is None:
        return None
    centers = columns["frame_idx"]
    neighbors = {side: columns[f"frame_idx_{side}"] for side in ("prev", "next") if f"frame_idx_{side}" in columns}
    if not all(frame in trajectory.frames for frames in (centers, *neighbors.values()) for frame in frames):
        return "contains frames that the trajectory does not cover"
    has_tracking_error = np.isnan(trajectory.get_values([centers, *neighbors.values()])).any(axis=(0, 2))
    expected: dict[str, Array] = {
        f"pose_curr2{side}": compose_relative_pose(trajectory, frames, centers) for side, frames in neighbors.items()
    }
    if not neighbors:
        expected = {"pose_cam2world": trajectory.get_world_from_camera(centers)}
    for column, poses in expected.items():
        stored = [pose if len(pose or ()) == 16 else [np.nan] * 16 for pose in columns[column]]
        is_match = np.isclose(stored, poses.reshape(-1, 16), rtol=0, atol=_POSE_TOLERANCE).all(axis=1)
        is_match |= has_tracking_error & np.isnan(stored).all(axis=1)
        if not is_match.all():
            frame = centers[is_match.argmin()]
            return f"has a {column} at frame {frame} that differs from the trajectory (wrong direction, unit or order)"
    return None
