"""The `download` command's selection and transfer of complete files from the archive."""

import hashlib
import logging
import shutil
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from posixpath import basename

from filelock import FileLock, Timeout

from c3vd_build.catalog.tags import validate_tag_patterns
from c3vd_build.catalog.videos import (
    VideoCandidate,
    VideoName,
    describe_unmatched_patterns,
    find_unselected_videos,
    parse_video_name,
)
from c3vd_build.errors import BadInput, NotFoundError, RemoteError, ResourceError
from c3vd_build.sources.filesystems.base import File
from c3vd_build.sources.filesystems.dataverse import DataverseFileSystem
from c3vd_build.sources.filesystems.http import RangeNotSupportedError
from c3vd_build.sources.layout import FileRole, classify_path, is_non_video_path, parse_pose_file_name
from c3vd_build.utils.file_status import is_file
from c3vd_build.utils.text import format_byte_size, format_list
from c3vd_build.utils.types import ProgressCallback

_MAX_CHECKSUM_ATTEMPTS = 3
_MAX_LISTED_ERRORS = 10

_logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class DownloadPlan:
    files: list[File]  # the calibration files and the selected videos' files
    files_to_fetch: list[File]  # the subset of `files` that is not on disk yet
    unselected_video_count: int
    notes: list[str]


def plan_download(
    archive: DataverseFileSystem, raw_directory: Path, include: Sequence[str], exclude: Sequence[str]
) -> DownloadPlan:
    """Select the archive's files by the video patterns `include` and `exclude`."""
    validate_tag_patterns(include, "--include")
    validate_tag_patterns(exclude, "--exclude")
    calibration_files = []
    video_by_file: dict[File, VideoName] = {}
    for file in archive.list_files().files:
        path_info = classify_path(file.path)
        video = parse_video_name(parse_pose_file_name(file.path) or basename(file.path))
        if path_info and path_info.role is FileRole.CALIBRATION:
            calibration_files.append(file)
        elif video.is_c3vd and not is_non_video_path(file.path):
            video_by_file[file] = video

    candidates = [VideoCandidate(video) for video in dict.fromkeys(video_by_file.values())]
    unselected = find_unselected_videos(candidates, include, exclude)
    video_files = [file for file, video in video_by_file.items() if video.name not in unselected]
    if not video_files:
        raise NotFoundError(
            f"No video is selected. The archive has: {format_list(unselected)}.", "Check --include and --exclude."
        )
    files = calibration_files + sorted(video_files, key=lambda file: file.path)

    patterns = [("--include", pattern) for pattern in include] + [("--exclude", pattern) for pattern in exclude]
    notes = describe_unmatched_patterns(patterns, candidates)
    files_to_fetch = []
    for file in files:
        path = raw_directory / file.path
        if not _is_downloaded(file, raw_directory):
            files_to_fetch.append(file)
        elif _is_text_file(file) and not _has_archive_checksum(archive, file, path):
            notes.append(f"{path} differs from the archive's copy and is kept. Delete it to download that copy.")
    return DownloadPlan(files, files_to_fetch, len(unselected), notes)


def download_files(
    archive: DataverseFileSystem, files: Sequence[File], raw_directory: Path, progress: ProgressCallback
) -> None:
    """Download `files`, giving each its final name only after its checksum matches.

    A file that fails does not stop the others. One error at the end lists the failures.
    """
    raw_directory.mkdir(parents=True, exist_ok=True)
    total_bytes = sum(file.size for file in files)
    required_bytes = total_bytes - sum(_get_partial_size(file, raw_directory) for file in files)
    free_bytes = shutil.disk_usage(raw_directory).free
    if required_bytes > free_bytes:
        raise ResourceError(
            f"{raw_directory} has {format_byte_size(free_bytes)} free, "
            f"but the download needs {format_byte_size(required_bytes)}.",
            f"Select fewer videos with --include, or build with no raw data on disk: c3vd-build {archive.name} OUT",
        )

    completed_bytes = 0
    error_messages = []

    def report_progress(file_bytes: int) -> None:
        progress(completed_bytes + file_bytes, total_bytes)

    for file in files:
        try:
            _download_with_lock(archive, file, raw_directory, report_progress)
        except BadInput as error:
            error_messages.append(str(error))
        completed_bytes += file.size
    if error_messages:
        heading = f"{len(error_messages)} of {len(files)} files failed to download:"
        raise RemoteError("\n  ".join([heading, *error_messages[:_MAX_LISTED_ERRORS]]))


def _download_with_lock(
    archive: DataverseFileSystem, file: File, raw_directory: Path, report_progress: Callable[[int], None]
) -> None:
    """Download one file under a lock, because another process may be downloading it into the same directory."""
    lock_directory = raw_directory / ".c3vd-build"
    lock_directory.mkdir(exist_ok=True)
    lock = FileLock(lock_directory / f"{basename(file.path)}.lock")
    try:
        lock.acquire(blocking=False)
    except Timeout:
        _logger.warning("Waiting for another download of %s. If none is running, delete %s.", file.path, lock.lock_file)
        lock.acquire()
    try:
        if not _is_downloaded(file, raw_directory):
            _download_file(archive, file, raw_directory, report_progress)
    finally:
        lock.release()


def _download_file(
    archive: DataverseFileSystem, file: File, raw_directory: Path, report_progress: Callable[[int], None]
) -> None:
    checksum = archive.entries[file.path].checksum
    partial_path = _get_partial_path(file, raw_directory)
    partial_path.parent.mkdir(parents=True, exist_ok=True)
    for attempt in range(1, _MAX_CHECKSUM_ATTEMPTS + 1):
        try:
            # If the server cannot resume, the checksum does not match and the next attempt starts from byte 0.
            with partial_path.open("a+b") as stream, suppress(RangeNotSupportedError):
                stream.seek(0)
                digest = hashlib.file_digest(stream, checksum.algorithm)
                _logger.debug("Downloading %s from byte %d of %d", file.path, stream.tell(), file.size)
                for chunk in archive.get_blob(file).stream_range(stream.tell(), file.size):
                    stream.write(chunk)
                    digest.update(chunk)
                    report_progress(stream.tell())
        except BadInput:
            if not _get_partial_size(file, raw_directory):
                partial_path.unlink()
            raise
        if digest.hexdigest() == checksum.value.lower():
            partial_path.replace(raw_directory / file.path)
            return
        _logger.debug("Checksum mismatch for %s in attempt %d of %d", file.path, attempt, _MAX_CHECKSUM_ATTEMPTS)
        partial_path.unlink()
    raise BadInput(
        f"{file.path} did not match the archive's {checksum.type} checksum in {_MAX_CHECKSUM_ATTEMPTS} attempts.",
        "Run the command again.",
    )


def _is_text_file(file: File) -> bool:
    return file.path.lower().endswith(".txt")


def _is_downloaded(file: File, raw_directory: Path) -> bool:
    # A text file of another size was edited by the user, and is kept. A zip of another size is truncated.
    path = raw_directory / file.path
    return is_file(path) and (_is_text_file(file) or path.stat().st_size == file.size)


def _has_archive_checksum(archive: DataverseFileSystem, file: File, path: Path) -> bool:
    checksum = archive.entries[file.path].checksum
    return hashlib.new(checksum.algorithm, path.read_bytes()).hexdigest() == checksum.value.lower()


def _get_partial_path(file: File, raw_directory: Path) -> Path:
    return raw_directory / f"{file.path}.part"


def _get_partial_size(file: File, raw_directory: Path) -> int:
    try:
        return _get_partial_path(file, raw_directory).stat().st_size
    except FileNotFoundError:
        return 0
