"""Reading of the poses in a COLMAP model."""

import re
import struct
from collections.abc import Iterator, Sequence
from pathlib import Path

from c3vd_build.errors import BadInput
from c3vd_build.utils.text import parse_numbers, split_nonblank_lines

COLMAP_FILE_NAMES = ("images.txt", "images.bin")  # in ascending precedence
_COLMAP_IMAGE = struct.Struct("<I7dI")  # image ID, pose, camera ID
_COLMAP_COUNT = struct.Struct("<Q")
_COLMAP_OBSERVATION_BYTES = 24
_COLMAP_HINT = "Write the model again with COLMAP."


def find_colmap_models(paths: Sequence[Path]) -> list[Path]:
    """Return one images file per directory. As in COLMAP, the binary file takes precedence."""
    paths_by_directory = {path.parent: path for name in COLMAP_FILE_NAMES for path in paths if path.name == name}
    return list(paths_by_directory.values())


def read_colmap_images(path: Path) -> Iterator[tuple[str, list[float]]]:
    """Yield each image's name and `qw qx qy qz tx ty tz`."""
    return _read_binary(path) if path.suffix == ".bin" else _read_text(path)


def _read_text(path: Path) -> Iterator[tuple[str, list[float]]]:
    for line_number, line in split_nonblank_lines(path.read_bytes(), str(path)):
        if line.startswith("#"):
            continue
        tokens = line.split(maxsplit=9)
        is_image_line = len(tokens) == 10 and re.search(r"\.[A-Za-z]\w*$", line[-20:])  # ends in a file extension
        if is_image_line:
            yield tokens[9], parse_numbers(" ".join(tokens[1:8]), str(path), line_number, _COLMAP_HINT)
        elif len(line.split()) % 3:
            raise BadInput(f"{path}, line {line_number}: expected an image record or its 2D points.", _COLMAP_HINT)


def _read_binary(path: Path) -> Iterator[tuple[str, list[float]]]:
    data = path.read_bytes()
    offset = _COLMAP_COUNT.size
    try:
        (image_count,) = _COLMAP_COUNT.unpack_from(data)
        for _ in range(image_count):
            _, *pose, _ = _COLMAP_IMAGE.unpack_from(data, offset)
            name_start = offset + _COLMAP_IMAGE.size
            name_end = data.index(b"\0", name_start)
            yield data[name_start:name_end].decode(errors="replace"), pose
            (observation_count,) = _COLMAP_COUNT.unpack_from(data, name_end + 1)
            offset = name_end + 1 + _COLMAP_COUNT.size + _COLMAP_OBSERVATION_BYTES * observation_count
        is_valid = offset == len(data)
    except struct.error, ValueError, OverflowError:
        is_valid = False
    if not is_valid:
        raise BadInput(f"{path} is truncated or corrupt.", _COLMAP_HINT)
