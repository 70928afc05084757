"""A dataset directory: ownership checks, the write lock, and atomic commits through a journal."""

import errno
import logging
import os
import shutil
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Self

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from c3vd_build.catalog import videos
from c3vd_build.catalog.releases import Release
from c3vd_build.catalog.videos import Category
from c3vd_build.errors import CorruptDatasetError, DatasetBusyError, OutputConflictError, ResourceError
from c3vd_build.storage.journal import Journal, read_journal
from c3vd_build.storage.manifest import (
    CARD_FILE,
    MANIFEST_FILE,
    ROWS_DIRECTORY,
    Manifest,
    StoredFile,
    VideoEntry,
    hash_json,
)
from c3vd_build.storage.migrations import BACKUP_MANIFEST_PATH, fill_frame_lists, read_manifest
from c3vd_build.utils.file_status import exists, is_directory, is_file
from c3vd_build.utils.text import format_list

_logger = logging.getLogger(__name__)

_PRIVATE_DIRECTORY = ".c3vd-build"
_STATE_PATH = f"{_PRIVATE_DIRECTORY}/state.json"
_COMMIT_OVERHEAD_BYTES = 32 << 10  # partly used blocks
_IGNORED_NAMES = {".DS_Store", "Thumbs.db", "desktop.ini", "lost+found", _PRIVATE_DIRECTORY}


class SourceOverrides(Struct, frozen=True):
    """The choices of a source dataset that the user has overridden, so that its later batches need no option."""

    split_digests: list[str] = []  # of the source's split patterns
    licenses: list[str] = []


class BuildState(Struct, frozen=True):
    """Private state that the next build needs, kept out of the published dataset. The field names are stored."""

    fingerprints: dict[str, str] = {}  # of each video's raw files
    mesh_fingerprints: dict[str, str] = {}
    card_sha256: str = ""  # of the card as written, to detect user edits
    exclude: list[str] = []  # the patterns of earlier builds, which may name private files
    # From the source dataset of the first build.
    inherited_exclusions: list[str] = msgspec.field(name="inherited", default_factory=list)
    # Selected by the first build, but not finished.
    pending_videos: list[str] = msgspec.field(name="awaited", default_factory=list)
    split_patterns: dict[str, list[str]] | None = None  # all of them; the manifest omits those that may be private
    pinned_videos: list[str] = []  # stored videos that the user excluded from a merge, to keep their version
    source_overrides: SourceOverrides | None = None  # None if an earlier release wrote the state
    replaced_digests: dict[str, list[str]] = {}  # the `compute_content_digest` of each video's earlier versions
    duplicate_fingerprints: dict[str, list[str]] = {}  # of each video's copies in other datasets that proved equal


class DatasetDirectory:
    """A dataset's root directory, including its private subdirectory."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.work_directory = root / _PRIVATE_DIRECTORY / "work"
        self._outbox_directory = root / _PRIVATE_DIRECTORY / "outbox"
        self._journal_path = root / _PRIVATE_DIRECTORY / "journal.json"

    def load_manifest(self) -> Manifest | None:
        """Return the manifest, or its backup if it is missing but data files remain. Otherwise return None."""
        if exists(self.root / MANIFEST_FILE):
            return read_manifest(self.root)
        if not self.has_backup_manifest():
            return None
        _logger.debug("%s has no %s; reading the backup", self.root, MANIFEST_FILE)
        backup = read_manifest(self.root / _PRIVATE_DIRECTORY)
        return backup if any(exists(self.root / file.path) for file in backup.files) else None

    def load_state(self) -> BuildState:
        path = self.root / _STATE_PATH
        try:
            return msgspec.json.decode(path.read_bytes(), type=BuildState)
        except FileNotFoundError:
            return BuildState()  # a downloaded dataset has none
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            raise CorruptDatasetError(
                f"{path} is corrupt ({error}). It records the exclusions and split patterns of non-C3VD video names.",
                "Restore it. Or move it out of the dataset, and pass those exclusions and patterns again.",
            ) from error

    def has_backup_manifest(self) -> bool:
        return exists(self.root / BACKUP_MANIFEST_PATH)

    def get_free_bytes(self, *, stages_all_files: bool) -> int:
        """Return the disk space for new shards. They are staged in `work_directory`; data/ may link to another disk."""
        directories = [self.root / ROWS_DIRECTORY] if is_directory(self.root / ROWS_DIRECTORY) else []
        if stages_all_files or not directories:
            directories.append(self._find_existing_work_ancestor())
        return min(shutil.disk_usage(directory).free for directory in directories)

    def is_on_same_device(self, directory: Path) -> bool:
        return directory.stat().st_dev == self._find_existing_work_ancestor().stat().st_dev

    def estimate_commit_bytes(self, manifest: Manifest) -> int:
        """Return an upper bound on the disk space for a commit that adds no video to `manifest`."""
        paths = [MANIFEST_FILE, CARD_FILE, _STATE_PATH, *(asset.path for asset in manifest.assets)]
        sizes = [(self.root / path).stat().st_size for path in paths if is_file(self.root / path)]
        # The manifest and an edited card are written twice. The journal is smaller than the manifest.
        return 2 * sum(sizes) + len(manifest.encode()) + _COMMIT_OVERHEAD_BYTES

    def has_pending_journal(self) -> bool:
        """Return whether a commit is in progress or was interrupted. Raise an error for an invalid journal."""
        return read_journal(self._journal_path, self.root) is not None

    def validate_contents(self) -> None:
        """Raise an error unless the root is absent, is empty, or holds a dataset with no unlisted shards."""
        if exists(self.root) and not is_directory(self.root):
            raise OutputConflictError(
                f"{self.root} is a file, expected a directory.",
                "Use a new or empty output directory, or an existing dataset.",
            )
        if not exists(self.root) or self.has_pending_journal():
            return
        manifest = self.load_manifest()
        if manifest is None:
            self._check_empty()
        elif unlisted_shards := manifest.find_unlisted_shards(self.root):
            raise OutputConflictError(
                f"{self.root} contains Parquet files that are not in its manifest: {format_list(unlisted_shards)}.",
                "Move them out of the dataset, because they would break loading.",
            )

    @contextmanager
    def acquire_lock(self) -> Iterator[None]:
        """Exclude other builds and pushes, and complete any interrupted commit."""
        from filelock import FileLock, Timeout  # slow to import, and readers take no lock

        self.work_directory.mkdir(parents=True, exist_ok=True)
        lock = FileLock(self.root / _PRIVATE_DIRECTORY / "lock")
        try:
            lock.acquire(blocking=False)
        except Timeout:
            raise DatasetBusyError(
                f"Another build or push is running in {self.root}.",
                "Wait for it to finish. If none is running on any machine that shares this directory, "
                f"the lock is stale: delete {lock.lock_file}.",
            ) from None
        _logger.debug("Acquired %s", lock.lock_file)
        try:
            self._resume_commit()
            yield
        finally:
            try:
                self._resume_commit()  # Ctrl-C may have interrupted a commit
            finally:
                lock.release()

    @contextmanager
    def translate_disk_full(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if not is_disk_full(error):
                raise
            raise ResourceError(
                f"The disk of {self.root} is full. Completed work is kept.",
                "Free some disk space and run the command again.",
            ) from error

    def commit_files(self, files: Mapping[str, Path | bytes], deletions: Iterable[str], state: BuildState) -> None:
        """Atomically install `files` in order, then remove `deletions`, and save `state`.

        A `Path` value is a finished file under `work_directory`. All content is staged before the journal is
        written, so recovery needs only renames and deletions.
        """
        self._outbox_directory.mkdir(exist_ok=True)
        moves = []
        private_files: dict[str, Path | bytes] = {_STATE_PATH: msgspec.json.encode(state)}
        private_files[BACKUP_MANIFEST_PATH] = files.get(MANIFEST_FILE) or (self.root / MANIFEST_FILE).read_bytes()
        for index, (path, content) in enumerate({**files, **private_files}.items()):
            source = (
                content if isinstance(content, Path) else write_atomically(self._outbox_directory / str(index), content)
            )
            (self.root / path).parent.mkdir(parents=True, exist_ok=True)
            moves.append((source.relative_to(self.root).as_posix(), path))
        journal = Journal(moves, list(deletions))
        write_atomically(self._journal_path, msgspec.json.encode(journal))
        self._apply_journal(journal)

    def _find_existing_work_ancestor(self) -> Path:
        return next(directory for directory in (self.work_directory, *self.work_directory.parents) if exists(directory))

    def _check_empty(self) -> None:
        entries = (entry for entry in self.root.iterdir() if entry.name not in _IGNORED_NAMES)
        foreign_names = sorted(entry.name for entry in entries if is_file(entry) or any(map(is_file, entry.rglob("*"))))
        if foreign_names and self.load_state().fingerprints:
            raise CorruptDatasetError(
                f"{self.root / MANIFEST_FILE} is missing and has no backup.",
                "Restore it, or use a new output directory.",
            )
        if foreign_names:
            raise OutputConflictError(
                f"{self.root} is not a c3vd-build dataset, but contains files: {format_list(foreign_names, 5)}.",
                "Use a new or empty output directory.",
            )

    def _resume_commit(self) -> None:
        if journal := read_journal(self._journal_path, self.root):
            self._apply_journal(journal)

    def _apply_journal(self, journal: Journal) -> None:
        _logger.debug(
            "Applying %s: %d moves, %d deletions", self._journal_path, len(journal.moves), len(journal.deletions)
        )
        for source, path in journal.moves:
            if exists(self.root / source):
                _move_file(self.root / source, self.root / path)
        for path in journal.deletions:
            (self.root / path).unlink(missing_ok=True)
            with suppress(OSError):
                os.removedirs((self.root / path).parent)  # removes only empty directories
        self._journal_path.unlink()
        shutil.rmtree(self._outbox_directory, ignore_errors=True)


@dataclass(frozen=True)
class DatasetSnapshot:
    """The manifest and build state of a dataset directory at one point in time."""

    root: Path
    manifest: Manifest | None  # None for a new dataset
    state: BuildState
    incomplete_videos: frozenset[str]  # videos with a file that is missing or has the wrong size

    @classmethod
    def from_directory(cls, directory: DatasetDirectory) -> Self:
        root, manifest = directory.root, directory.load_manifest()
        if manifest is None:
            return cls(root, None, directory.load_state(), frozenset())
        incomplete_names = {
            name for name, video in manifest.videos.items() if not all(file.is_present(root) for file in video.files)
        }
        if incomplete_names:
            _logger.debug("Videos with missing or resized files in %s: %s", root, sorted(incomplete_names))
        videos = {
            name: video
            if name in incomplete_names
            else fill_frame_lists(video, manifest.settings.stride, root.joinpath)
            for name, video in manifest.videos.items()
        }
        return cls(root, replace(manifest, videos=videos), directory.load_state(), frozenset(incomplete_names))

    @property
    def videos(self) -> Mapping[str, VideoEntry]:
        return self.manifest.videos if self.manifest else {}

    @cached_property
    def videos_by_group(self) -> Mapping[tuple[Release | None, Category], list[VideoEntry]]:
        """The stored videos, grouped by the release and category parsed from their names."""
        groups = defaultdict(list)
        for name, video in self.videos.items():
            parsed_name = videos.parse_video_name(name)
            groups[parsed_name.release, parsed_name.category].append(video)
        return groups

    def get_mesh(self, name: str) -> StoredFile | None:
        """Return the entry of the video's mesh, or None if it has no mesh or the file is missing."""
        mesh = self.videos[name].mesh if name in self.videos else None
        return mesh if mesh and mesh.is_present(self.root) else None


def compute_content_digest(video: VideoEntry) -> str:
    """Return the digest that identifies a stored video's images and poses, wherever its dataset is."""
    return hash_json([video.shards, video.neighbour_shards, video.trajectory])[:32]


def is_disk_full(error: OSError) -> bool:
    return error.errno in (errno.ENOSPC, errno.EDQUOT)


def write_atomically(path: Path, content: bytes) -> Path:
    """Write `content` so that `path` is never left partial, even after a power failure. Return `path`."""
    partial_path = path.with_name(f"{path.name}.partial")
    partial_path.write_bytes(content)
    flush_to_disk(partial_path)
    return partial_path.replace(path)


def flush_to_disk(path: Path) -> None:
    with path.open("r+b" if os.name == "nt" else "rb") as stream:  # `path` may link to a read-only file
        os.fsync(stream.fileno())


def _move_file(source: Path, destination: Path) -> None:
    destination.parent.mkdir(parents=True, exist_ok=True)
    try:
        source.replace(destination)
    except OSError as error:
        if error.errno != errno.EXDEV:
            raise
        _logger.debug("Copying %s to %s across devices", source, destination)
        # A symlink leads to another device. Copy to a hidden name, because a partial shard would break loading.
        partial_path = shutil.copyfile(source, destination.with_name(f".{destination.name}.partial"))
        flush_to_disk(partial_path)
        partial_path.replace(destination)
        source.unlink()
