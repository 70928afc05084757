"""Reading of predicted point clouds and meshes from PLY files.

trimesh rejects PCL's files and binary faces of mixed sizes, and plyfile is under the GPL, so the format is parsed here.
"""

import struct
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np

from c3vd_build.core.triangles import compute_areas
from c3vd_build.errors import BadInput, translate_errors
from c3vd_build.evaluation.predictions.limits import MAX_PLY_RECORD_COUNT, check_size
from c3vd_build.utils.types import Array

_HINT = "Save it again as a PLY file of points or polygons."
_MAX_HEADER_LINE_BYTES = 65_536
_BYTE_ORDERS = {"ascii": "=", "binary_little_endian": "<", "binary_big_endian": ">"}
_TYPE_NAMES = {  # by the type code of struct and NumPy
    "b": ("char", "int8"),
    "B": ("uchar", "uint8"),
    "h": ("short", "int16"),
    "H": ("ushort", "uint16"),
    "i": ("int", "int32"),
    "I": ("uint", "uint32"),
    "q": ("int64",),
    "Q": ("uint64",),
    "e": ("float16",),
    "f": ("float", "float32"),
    "d": ("double", "float64"),
}
_TYPE_CODES = {name: code for code, names in _TYPE_NAMES.items() for name in names}
_FACE_INDEX_NAMES = ("vertex_indices", "vertex_index")


class _Property(NamedTuple):
    name: str
    value_code: str
    length_code: str | None = None  # None for a scalar


@dataclass
class _Element:
    name: str
    record_count: int
    properties: list[_Property] = field(default_factory=list)


def read_ply(path: Path) -> tuple[Array, Array | None]:
    """Return the N x 3 vertices and the M x 3 triangles, which are None for a point cloud."""

    def create_error(cause: Exception) -> BadInput | None:
        if isinstance(cause, ValueError | OverflowError | struct.error):
            return BadInput(f"{path} is truncated, corrupt or not a PLY file ({str(cause)[:100]}).", _HINT)
        return None

    vertices = np.empty((0, 3))
    faces = None
    with path.open("rb") as file, translate_errors(create_error):
        encoding, elements = _read_header(file)
        for element in elements:
            unit = f"{element.name} records"
            check_size(path, [element.record_count], MAX_PLY_RECORD_COUNT, unit, "Downsample it.")
        reader = _RecordReader(file.read(), encoding)
        for element in elements:
            if element.record_count == 0:  # PCL declares `face 0`, without properties
                continue
            if element.name == "vertex":
                vertices = _read_vertices(reader, element)
            elif element.name == "face":
                faces = _read_triangles(reader, element)
            else:
                reader.read_columns(element, [])
        reader.check_end()

    if len(vertices) == 0:
        raise BadInput(f"{path} has no points.", _HINT)
    if nonfinite_count := np.count_nonzero(~np.isfinite(vertices).all(axis=1)):
        raise BadInput(f"{path} has NaN or infinity in {nonfinite_count:,} of its points.", "Save it without them.")
    if faces is None:
        return vertices, None
    if (faces < 0).any() or (faces >= len(vertices)).any():
        raise BadInput(f"{path} has a face with a vertex index outside the range 0 to {len(vertices) - 1}.", _HINT)
    if not compute_areas(vertices[faces]).any():
        raise BadInput(f"{path} has only faces with zero area.", _HINT)
    return vertices, faces


def _read_header(file: IO[bytes]) -> tuple[str, list[_Element]]:
    """Return the encoding and the elements, and leave `file` at the first record."""
    if not file.readline(_MAX_HEADER_LINE_BYTES).strip().lower().endswith(b"ply"):
        raise ValueError("the first line is not `ply`")
    encoding = None
    elements: list[_Element] = []
    while line := file.readline(_MAX_HEADER_LINE_BYTES).decode(errors="replace"):
        match line.split():
            case ["format", name, *_] if name in _BYTE_ORDERS:
                encoding = name
            case ["element", name, count] if count.isdecimal():
                elements.append(_Element(name, int(count)))
            case ["property", value_type, name] if elements:
                elements[-1].properties.append(_Property(name, _parse_type(value_type)))
            case ["property", "list", length_type, value_type, name] if elements:
                elements[-1].properties.append(_Property(name, _parse_type(value_type), _parse_type(length_type)))
            case ["end_header"] if encoding:
                return encoding, elements
            case ["format" | "element" | "property" | "end_header", *_]:
                raise ValueError(f"invalid header line {line.strip()!r}")
    raise ValueError("no `end_header` line")


def _parse_type(name: str) -> str:
    if name not in _TYPE_CODES:
        raise ValueError(f"unknown property type {name!r}")
    return _TYPE_CODES[name]


class _RecordReader:
    """A cursor in the body of a PLY file. An ASCII body is converted to a binary one in which every type is double."""

    def __init__(self, body: bytes, encoding: str) -> None:
        self._is_ascii = encoding == "ascii"
        self._byte_order = _BYTE_ORDERS[encoding]
        self._data = np.fromstring(body.strip(), sep=" ").tobytes() if self._is_ascii else body
        self._offset = 0

    def read_columns(self, element: _Element, names: Collection[str]) -> dict[str, list[Array]]:
        """Advance past `element`, and return the properties `names`.

        Each property is a list of N x length arrays, one for each distinct list length. A scalar has length 1.
        """
        columns = self._read_uniform_records(element, names)
        if columns is None:
            columns = self._read_varying_records(element, names)
        return columns

    def check_end(self) -> None:
        if self._data[self._offset :].strip():
            raise ValueError("more data than the header declares")

    def _read_uniform_records(self, element: _Element, names: Collection[str]) -> dict[str, list[Array]] | None:
        """Read all records at once, or return None if some differ in size from the first one."""
        spans, end_offset = self._locate_values(element, self._offset)
        record_bytes = end_offset - self._offset
        end_offset = self._offset + element.record_count * record_bytes
        if end_offset > len(self._data):
            if not any(property_.length_code for property_ in element.properties):
                raise ValueError(f"fewer {element.name} records than the declared {element.record_count:,}")
            return None

        def view_column(code: str, offset: int, length: int) -> Array:
            dtype = np.dtype(self._get_format(code))
            return np.ndarray((element.record_count, length), dtype, self._data, offset, (record_bytes, dtype.itemsize))

        columns = {}
        for (name, value_code, length_code), (offset, length) in zip(element.properties, spans, strict=True):
            if length_code:
                length_offset = offset - struct.calcsize(self._get_format(length_code))
                if (view_column(length_code, length_offset, 1) != length).any():
                    return None
            if name in names:
                columns[name] = [view_column(value_code, offset, length)]
        self._offset = end_offset
        return columns

    def _read_varying_records(self, element: _Element, names: Collection[str]) -> dict[str, list[Array]]:
        buffers: dict[tuple[_Property, int], bytearray] = {}  # by property and list length
        for _ in range(element.record_count):
            spans, self._offset = self._locate_values(element, self._offset)
            for property_, (offset, length) in zip(element.properties, spans, strict=True):
                if property_.name in names and length:
                    end_offset = offset + length * struct.calcsize(self._get_format(property_.value_code))
                    buffers.setdefault((property_, length), bytearray()).extend(self._data[offset:end_offset])
        columns: dict[str, list[Array]] = {name: [] for name in names}
        for (property_, length), buffer in buffers.items():
            values = np.frombuffer(buffer, self._get_format(property_.value_code))
            columns[property_.name].append(values.reshape(-1, length))
        return columns

    def _locate_values(self, element: _Element, offset: int) -> tuple[list[tuple[int, int]], int]:
        """Return the offset and the length of each property of the record at `offset`, and the record's end."""
        spans = []
        for _, value_code, length_code in element.properties:
            length = 1
            if length_code:
                length_format = self._get_format(length_code)
                length_offset, offset = offset, offset + struct.calcsize(length_format)
                if offset <= len(self._data):
                    length = int(struct.unpack_from(length_format, self._data, length_offset)[0])
                if length < 0:
                    raise ValueError(f"a {element.name} record has a list of length {length}")
            spans.append((offset, length))
            offset += length * struct.calcsize(self._get_format(value_code))
        if offset > len(self._data):
            raise ValueError(f"fewer {element.name} records than the declared {element.record_count:,}")
        return spans, offset

    def _get_format(self, code: str) -> str:
        return self._byte_order + ("d" if self._is_ascii else code)


def _read_vertices(reader: _RecordReader, element: _Element) -> Array:
    codes = {name: value_code for name, value_code, length_code in element.properties if not length_code}
    axes = ("x", "y", "z")
    if not codes.keys() >= set(axes):
        raise ValueError("the vertices lack the property x, y or z")
    columns = reader.read_columns(element, axes)
    # The declared type rounds an ASCII file's values to those of its binary equivalent.
    return np.hstack([columns[axis][0].astype(codes[axis]) for axis in axes], dtype=np.float64)


def _read_triangles(reader: _RecordReader, element: _Element) -> Array:
    """Read the faces, and split each polygon into a fan of triangles."""
    list_names = [name for name, _, length_code in element.properties if length_code]
    index_names = [name for name in list_names if name in _FACE_INDEX_NAMES] or list_names
    if len(index_names) != 1:
        raise ValueError("the faces lack the list property vertex_indices")
    triangles = [np.empty((0, 3), np.int64)]
    for polygons in sorted(reader.read_columns(element, index_names)[index_names[0]], key=lambda array: array.shape[1]):
        corner_count = polygons.shape[1]
        fan = [[0, corner - 1, corner] for corner in range(2, corner_count)]
        if corner_count == 4:
            fan[1] = [2, 3, 0]  # trimesh's corner order, on which the sampled points and so the scores depend
        triangles += [polygons[:, corners].astype(np.int64) for corners in fan]
    return np.concatenate(triangles)
