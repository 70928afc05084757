"""A local or remote zip as a file system, read without extracting it."""

import logging
import struct
import zipfile
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import cast

import deflate

from c3vd_build.errors import BadInput, CorruptFileError
from c3vd_build.sources.filesystems.base import REPLACE_FILE_HINT, Blob, ByteRange, File
from c3vd_build.sources.layout import classify_path

_LOCAL_HEADER = struct.Struct("<26xHH")  # ends with the lengths of the file name and of the extra field
_MAX_HEADER_BYTES = _LOCAL_HEADER.size + 2 * 0xFFFF
_ENCRYPTED_FLAG = 0x1
_SUPPORTED_COMPRESSION_TYPES = (zipfile.ZIP_DEFLATED, zipfile.ZIP_STORED)

_logger = logging.getLogger(__name__)


class ZipMember(File, frozen=True, gc=False):
    """A file in a zip. Its `content_version` is its CRC-32."""

    byte_range: ByteRange  # the local header and the compressed data
    compressed_size: int
    is_deflated: bool


@dataclass(frozen=True)
class ZipFileSystem:
    blob: Blob

    def format_path(self, path: str = "") -> str:
        return f"{self.blob.name}: {path}" if path else self.blob.name

    def list_members(self) -> list[ZipMember]:
        """List the members that `layout.classify_path` recognizes."""
        entries, offsets = self._read_central_directory()
        members = []
        for entry in entries:
            path = entry.filename.replace("\\", "/")
            if not classify_path(path):
                continue
            if entry.flag_bits & _ENCRYPTED_FLAG or entry.compress_type not in _SUPPORTED_COMPRESSION_TYPES:
                raise BadInput(
                    f"{self.format_path(path)} is encrypted or compressed with a method other than deflate.",
                    "Extract the zip and build from the directory.",
                )
            # Ending a member at the next one's offset saves a request for the length of its header.
            start = entry.header_offset
            next_offset = offsets[min(bisect_right(offsets, start), len(offsets) - 1)]
            compressed_size = min(entry.compress_size, 2 * entry.file_size + _MAX_HEADER_BYTES)
            end = min(next_offset, start + _MAX_HEADER_BYTES + compressed_size)
            is_deflated = entry.compress_type == zipfile.ZIP_DEFLATED
            members.append(ZipMember(path, entry.file_size, entry.CRC, (start, end), compressed_size, is_deflated))
        _logger.debug("%s: recognized %d of %d members", self.blob.name, len(members), len(entries))
        return members

    @contextmanager
    def open_reader(self, files: Sequence[File]) -> Iterator[Callable[[File], bytes]]:
        def read_member(file: File) -> bytes:
            member = cast(ZipMember, file)
            return self._decompress_member(member, memoryview(read_range(member.byte_range)))

        with self.blob.open_reader([cast(ZipMember, file).byte_range for file in files]) as read_range:
            yield read_member

    def _read_central_directory(self) -> tuple[list[zipfile.ZipInfo], list[int]]:
        """Return the entries, and the sorted offsets of their headers and of the central directory."""
        try:
            with self.blob.open() as stream, zipfile.ZipFile(stream) as archive:
                entries = archive.infolist()
                offsets = sorted([archive.start_dir, *(entry.header_offset for entry in entries)])
            if offsets[0] < 0 or offsets[-1] != archive.start_dir:
                raise zipfile.BadZipFile("a member's offset is out of bounds")
        except (zipfile.BadZipFile, NotImplementedError, ValueError, OverflowError, OSError, struct.error) as error:
            raise BadInput(
                f"{self.format_path()} is truncated, corrupt or not a zip file.", "Download it again."
            ) from error
        return entries, offsets

    def _decompress_member(self, member: ZipMember, member_bytes: memoryview) -> bytes:
        # zipfile would read the central directory again in each job, and libdeflate is nearly twice as fast.
        try:
            start = _LOCAL_HEADER.size + sum(_LOCAL_HEADER.unpack_from(member_bytes))
            compressed = member_bytes[start : start + member.compressed_size]
            data = bytes(deflate.deflate_decompress(compressed, member.size) if member.is_deflated else compressed)
            if deflate.crc32(data) == member.content_version:
                return data
        except struct.error, deflate.DeflateError:
            pass
        raise CorruptFileError(
            f"{self.format_path(member.path)} is corrupt: it does not match the zip's CRC-32 checksum.",
            REPLACE_FILE_HINT,
        )
