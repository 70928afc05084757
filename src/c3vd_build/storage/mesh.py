"""Reading of coverage meshes, which are stored as gzip-compressed OBJ files and parsed on demand."""

import gzip
import io
import logging
import zlib
from dataclasses import dataclass
from pathlib import Path

from c3vd_build.errors import CorruptDatasetError, IncompatibleDatasetError, UnsupportedFormatError
from c3vd_build.storage.manifest import StoredFile, create_file_entry
from c3vd_build.utils.file_status import is_file
from c3vd_build.utils.text import format_byte_size
from c3vd_build.utils.types import Array

_logger = logging.getLogger(__name__)

MAX_OBJ_BYTES = 10**9


class UnsupportedMeshError(UnsupportedFormatError):
    """A mesh file matches its checksum, but cannot be decompressed or parsed."""


@dataclass(frozen=True, eq=False)
class Mesh:
    """The ground-truth surface of a video's colon segment.

    Attributes:
        vertices: float64 array of shape (N, 3), in meters, in the world frame of the video's poses.
        faces: Integer array of shape (M, 3): each triangle's indices into `vertices`.
        observed: bool array of shape (M,): whether a fisheye ray hit the face in any frame, at any distance.
    """

    vertices: Array
    faces: Array
    observed: Array


def read_mesh(path: Path, stored: StoredFile) -> Mesh:
    """Read the mesh at `path`, after checking the file against its manifest entry `stored`."""
    compressed = path.read_bytes() if is_file(path) else b""
    if create_file_entry(stored.path, compressed) != stored:
        raise CorruptDatasetError.from_path(path)
    try:
        obj = gzip.GzipFile(fileobj=io.BytesIO(compressed)).read(MAX_OBJ_BYTES + 1)
    except (OSError, EOFError, zlib.error) as error:
        raise _create_unsupported_mesh_error(str(path), f"gzip decompression failed ({error})") from error
    if len(obj) > MAX_OBJ_BYTES:
        raise _create_unsupported_mesh_error(
            str(path), f"the decompressed size exceeds {format_byte_size(MAX_OBJ_BYTES)}"
        )
    return parse_mesh(obj, str(path))


def parse_mesh(obj: bytes, location: str) -> Mesh:
    """Parse an OBJ file in millimeters into a mesh in meters. `location` names the file in errors."""
    from c3vd_build.storage.obj_parser import parse_obj  # Arrow is slow to import, and most readers need no mesh

    try:
        vertices_mm, faces, observed = parse_obj(obj)
    except ValueError as error:
        raise _create_unsupported_mesh_error(location, str(error)) from error
    _logger.debug("Parsed %s: %d vertices, %d faces", location, len(vertices_mm), len(faces))
    return Mesh(vertices_mm / 1000, faces, observed)


def create_missing_mesh_error(video_name: str) -> IncompatibleDatasetError:
    return IncompatibleDatasetError(
        f"{video_name} has no coverage mesh in this dataset. Only registered videos have one.",
        "To add it, run `c3vd-build RAW OUT` again with the video's zip in RAW (no frames are converted again), "
        "or build from a dataset that has the mesh.",
    )


def _create_unsupported_mesh_error(location: str, reason: str) -> UnsupportedMeshError:
    return UnsupportedMeshError(
        f"Cannot read the coverage mesh in {location}: {reason}.",
        "If another program can read this file, report it as a bug. Otherwise, rebuild the video from an intact zip.",
    )
