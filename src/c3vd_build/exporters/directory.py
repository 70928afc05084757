"""A scene's directory. It may also hold the user's files, so only files in its export record are ever removed."""

import logging
import os
import shutil
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import Annotated

import msgspec
from msgspec import Meta, Struct

from c3vd_build.errors import OutputConflictError
from c3vd_build.utils.file_status import exists, is_directory, is_file
from c3vd_build.utils.text import format_list

_RECORD_FILE = ".c3vd-export.json"
_POINTS_FILE = "sparse/0/points3D.bin"
# Gaussian splatting derives this file from _POINTS_FILE, and then prefers it even to a newer _POINTS_FILE.
_POINTS_CACHE_FILE = "sparse/0/points3D.ply"

_logger = logging.getLogger(__name__)

# A relative path that cannot leave the scene's directory.
_ContainedPath = Annotated[str, Meta(pattern=r"^\w[\w.]*(/\w[\w.]*)*\Z")]


class _ExportRecord(Struct):
    """The content of _RECORD_FILE. The `name` arguments pin the stored keys."""

    fingerprint: str = msgspec.field(name="made_from")  # empty while the files are being replaced
    file_sizes: dict[_ContainedPath, int] = msgspec.field(name="sizes")


class SceneDirectory:
    """A scene's directory. Files are staged first, so an interrupted export leaves no scene that looks complete."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._staging_directory = path.with_name(f".partial-{path.name}")

    def is_up_to_date(self, fingerprint: str) -> bool:
        """Return whether the record has `fingerprint`, and every recorded file has its recorded size."""
        record = self._read_record()
        if record.fingerprint != fingerprint:
            return False
        expected_sizes = {self.path / name: size for name, size in record.file_sizes.items()}
        return all(is_file(path) and path.stat().st_size == size for path, size in expected_sizes.items())

    def find_conflicts(self, file_names: Collection[str]) -> list[Path]:
        """Return the unrecorded paths that would be lost if `file_names` replaced the recorded files."""
        if not is_directory(self.path):
            return [self.path] if os.path.lexists(self.path) else []
        recorded_names = self._list_recorded_files()
        affected_names = recorded_names | _include_points_cache(file_names)
        parents = {self.path / parent for name in affected_names for parent in PurePosixPath(name).parents[:-1]}
        # A symlink would lead to files with the same names in another directory.
        conflicts = [path for path in parents if path.is_symlink() or is_file(path)]
        for name in affected_names:
            path = self.path / name
            is_replaceable = name in recorded_names and not is_directory(path)
            if not is_replaceable and os.path.lexists(path):
                conflicts.append(path)
        return sorted(conflicts)

    def stage_file(self, name: str, content: bytes) -> None:
        path = self._staging_directory / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)

    def clear_staging(self) -> None:
        shutil.rmtree(self._staging_directory, ignore_errors=True)

    def commit_files(self, file_names: Collection[str], fingerprint: str) -> None:
        """Move the staged `file_names` into the directory, and record them under `fingerprint`."""
        file_sizes = {name: (self._staging_directory / name).stat().st_size for name in file_names}
        self.stage_file(_RECORD_FILE, msgspec.json.encode(_ExportRecord(fingerprint, file_sizes)))
        reject_conflicts(self.find_conflicts(file_names))  # files may have appeared while the scene was staged
        if exists(self.path):
            self._replace_files(file_names)
        else:
            self._staging_directory.rename(self.path)

    def _replace_files(self, file_names: Collection[str]) -> None:
        old_names = self._list_recorded_files()
        _logger.debug("Replacing %d recorded files in %s", len(old_names), self.path)
        # Record the old and the new files together, so that the next export can remove both after an interruption.
        interim_record = _ExportRecord("", dict.fromkeys([*old_names, *file_names], 0))
        self.stage_file("interim-record", msgspec.json.encode(interim_record))
        (self._staging_directory / "interim-record").replace(self.path / _RECORD_FILE)

        for name in old_names:
            (self.path / name).unlink(missing_ok=True)
        for directory in {(self.path / name).parent for name in old_names}:
            with suppress(OSError):
                os.removedirs(directory)  # removes only empty directories
        for name in (*file_names, _RECORD_FILE):
            (self.path / name).parent.mkdir(parents=True, exist_ok=True)
            (self._staging_directory / name).replace(self.path / name)
        self.clear_staging()

    def _list_recorded_files(self) -> set[str]:
        return _include_points_cache(self._read_record().file_sizes)

    def _read_record(self) -> _ExportRecord:
        """Return the export record, or an empty one if it is missing or invalid."""
        try:
            return msgspec.json.decode((self.path / _RECORD_FILE).read_bytes(), type=_ExportRecord)
        except OSError, msgspec.DecodeError:
            return _ExportRecord("", {})


def reject_conflicts(paths: list[Path]) -> None:
    """Raise an error if `paths`, from `SceneDirectory.find_conflicts`, is not empty."""
    if paths:
        raise OutputConflictError(
            f"The export conflicts with files that no export record lists: {format_list(paths, 5)}. "
            "Such files are never replaced.",
            "Move or rename each scene directory that contains them, or export to another directory.",
        )


def _include_points_cache(file_names: Collection[str]) -> set[str]:
    if _POINTS_FILE in file_names:
        return {*file_names, _POINTS_CACHE_FILE}
    return set(file_names)
