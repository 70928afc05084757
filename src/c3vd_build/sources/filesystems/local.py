"""A local directory as a file system."""

import errno
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import BinaryIO

from c3vd_build.errors import BadInput, translate_errors
from c3vd_build.sources.filesystems.base import ByteRange, File, Listing
from c3vd_build.sources.layout import classify_path, is_ignored_directory

_PREFETCH_DISTANCE = 6  # in reads


@dataclass(frozen=True)
class LocalFileSystem:
    root: Path
    single_file_name: str | None = None  # if set, only this file of `root` is listed
    license: None = None

    @property
    def name(self) -> str:
        return self.root.name

    def format_path(self, path: str = "") -> str:
        return os.path.join(self.root, path) if path else str(self.root)

    def list_files(self) -> Listing:
        listing = Listing()
        self._scan_directory(prefix="", ancestors=(), listing=listing)
        return listing

    def get_blob(self, file: File) -> LocalBlob:
        return LocalBlob(self.root / file.path)

    def open_reader(self, files: Sequence[File]) -> AbstractContextManager[Callable[[File], bytes]]:
        prefetch_targets = dict(zip(files, files[_PREFETCH_DISTANCE:], strict=False))

        def read_file(file: File) -> bytes:
            if target := prefetch_targets.get(file):
                with suppress(OSError), open(self.format_path(target.path), "rb", buffering=0) as stream:
                    _prefetch_range(stream, (0, target.size))
            path = self.format_path(file.path)
            with translate_errors(partial(_create_read_error, path)), open(path, "rb", buffering=0) as stream:
                return stream.read()

        return nullcontext(read_file)

    def _scan_directory(self, prefix: str, ancestors: tuple[str, ...], listing: Listing) -> None:
        """Add the files under `prefix` to `listing`. `ancestors` are the real paths of the enclosing directories."""
        real_path = os.path.realpath(self.root / prefix)
        if real_path in ancestors:  # a symlink cycle
            return
        with translate_errors(partial(_create_read_error, self.format_path(prefix))), os.scandir(real_path) as entries:
            for entry in entries:
                if self.single_file_name not in (None, entry.name):
                    continue
                path = prefix + entry.name
                if not _is_directory_entry(entry):
                    if classify_path(path):
                        listing.files.append(_stat_file(path, entry))
                elif not is_ignored_directory(entry.name):
                    try:
                        self._scan_directory(f"{path}/", (*ancestors, real_path), listing)
                    except BadInput as error:
                        listing.directory_errors[path] = error


@dataclass(frozen=True)
class LocalBlob:
    path: Path

    @property
    def name(self) -> str:
        return str(self.path)

    def open(self) -> BinaryIO:
        with translate_errors(partial(_create_read_error, self.name)):
            return self.path.open("rb")

    @contextmanager
    def open_reader(self, byte_ranges: Sequence[ByteRange]) -> Iterator[Callable[[ByteRange], bytes]]:
        prefetch_targets = dict(zip(byte_ranges, byte_ranges[_PREFETCH_DISTANCE:], strict=False))

        def read_range(byte_range: ByteRange) -> bytes:
            start, end = byte_range
            with translate_errors(partial(_create_read_error, self.name)):
                if byte_range in prefetch_targets:
                    _prefetch_range(stream, prefetch_targets[byte_range])
                stream.seek(start)
                return stream.read(end - start)

        with self.open() as stream:
            yield read_range


def _create_read_error(path: str, cause: Exception) -> BadInput | None:
    # ENOMEM and EMFILE are limits of the process, and do not indicate an invalid file.
    if not isinstance(cause, OSError) or cause.errno in (errno.ENOMEM, errno.EMFILE):
        return None
    return BadInput(f"{path} cannot be read: {cause.strerror}.", "Restore it, or check its permissions.")


def _prefetch_range(stream: BinaryIO, byte_range: ByteRange) -> None:
    """Overlap disk reads with computation. Real data is far too large for the page cache."""
    if hasattr(os, "posix_fadvise"):
        start, end = byte_range
        os.posix_fadvise(stream.fileno(), start, end - start, os.POSIX_FADV_WILLNEED)


def _is_directory_entry(entry: os.DirEntry[str]) -> bool:
    try:
        return entry.is_dir()
    except OSError:  # an unresolvable symlink, which counts as a directory if it has no extension
        return "." not in entry.name


def _stat_file(path: str, entry: os.DirEntry[str]) -> File:
    try:
        status = entry.stat()
    except OSError:
        return File(path, size=0, content_version=0)
    return File(path, status.st_size, status.st_mtime_ns)
