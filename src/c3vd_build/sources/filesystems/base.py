"""The file system interfaces, and reading a file with a size limit."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import BinaryIO, Protocol

from msgspec import Struct

from c3vd_build.errors import BadInput, CorruptFileError

MAX_FILE_BYTES = 64_000_000
REPLACE_FILE_HINT = "Replace it with a valid copy."

ByteRange = tuple[int, int]  # start and exclusive end


class File(Struct, frozen=True, gc=False):
    path: str  # relative to its file system, with forward slashes
    size: int
    content_version: int  # a modification time or a checksum


@dataclass
class Listing:
    files: list[File] = field(default_factory=list)  # only files that `layout.classify_path` recognizes
    directory_errors: dict[str, BadInput] = field(default_factory=dict)  # directories that could not be listed


class FileSystem(Protocol):
    """A container of raw files. It is small and picklable, so that it can be sent to a worker."""

    def format_path(self, path: str = "") -> str:
        """Return the full location of `path`, for messages."""

    def open_reader(self, files: Sequence[File]) -> AbstractContextManager[Callable[[File], bytes]]:
        """Open a function that reads any of `files`, fastest in that order."""


class Blob(Protocol):
    """Random access to one large file, local or remote."""

    @property
    def name(self) -> str: ...

    def open(self) -> BinaryIO: ...

    def open_reader(
        self, byte_ranges: Sequence[ByteRange]
    ) -> AbstractContextManager[Callable[[ByteRange], bytes | memoryview]]:
        """Open a function that reads any of `byte_ranges`, fastest in that order."""


class RootFileSystem(FileSystem, Protocol):
    """The top-level file system of a raw source. Its files may be zips."""

    @property
    def name(self) -> str: ...

    @property
    def license(self) -> str | None:
        """The Hub identifier of the source's declared license, or None."""

    def list_files(self) -> Listing: ...

    def get_blob(self, file: File) -> Blob: ...


def read_file(filesystem: FileSystem, file: File, max_bytes: int = MAX_FILE_BYTES) -> bytes:
    """Read one file. Raise CorruptFileError if it is empty or larger than `max_bytes`."""
    if error := find_size_error(filesystem, file, max_bytes):
        raise error
    with filesystem.open_reader([file]) as read:
        return read(file)


def find_size_error(filesystem: FileSystem, file: File, max_bytes: int = MAX_FILE_BYTES) -> CorruptFileError | None:
    """Return an error if the file's listed size is 0 or exceeds `max_bytes`."""
    if file.size == 0:
        return CorruptFileError(f"{filesystem.format_path(file.path)} is empty or a broken link.", REPLACE_FILE_HINT)
    if file.size > max_bytes:
        return CorruptFileError(
            f"{filesystem.format_path(file.path)} has {file.size:,} bytes, over the limit of {max_bytes:,}.",
            REPLACE_FILE_HINT,
        )
    return None
