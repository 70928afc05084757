"""Reading of .npy and .npz files, one layer at a time and without unpickling."""

import math
import zipfile
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np

from c3vd_build.errors import BadInput, translate_errors
from c3vd_build.evaluation.predictions.limits import MAX_COLUMN_MAJOR_VALUE_COUNT, check_image_size, check_size
from c3vd_build.utils.types import Array

ARRAY_SUFFIXES = (".npy", ".npz")


@dataclass(frozen=True)
class SavedArray:
    """The location and header of an array in a file."""

    path: Path
    key: str | None  # the name in an .npz file
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    is_column_major: bool
    data_offset: int  # in bytes

    def __str__(self) -> str:
        return f"{self.path}[{self.key}]" if self.key else str(self.path)

    @property
    def squeezed_shape(self) -> tuple[int, ...]:
        """The shape without axes of length 1, such as a batch or channel axis."""
        return tuple(length for length in self.shape if length != 1)

    def read_values(self) -> Array:
        with self._open_stream() as stream:
            stream.seek(self.data_offset)
            values = np.frombuffer(stream.read(math.prod(self.shape) * self.dtype.itemsize), self.dtype)
            return values.reshape(self.shape, order="F" if self.is_column_major else "C")

    def read_layers(self, indices: Iterable[int]) -> Iterator[Array]:
        """Yield slices along the first squeezed axis. Ascending `indices` decompress an .npz file only once."""
        layer_shape = self.squeezed_shape[1:]
        check_image_size(self, layer_shape)
        if self.is_column_major:  # the layers are interleaved
            if self.key is not None:
                hint = "Save `numpy.ascontiguousarray(stack)`, which is read one layer at a time."
                check_size(self, self.squeezed_shape, MAX_COLUMN_MAJOR_VALUE_COUNT, "column-major values", hint)
            stack = self.read_values().reshape(self.squeezed_shape)
            yield from (stack[index] for index in indices)
            return
        layer_bytes = math.prod(layer_shape) * self.dtype.itemsize
        with self._open_stream() as stream:
            for index in indices:
                stream.seek(self.data_offset + index * layer_bytes)
                yield np.frombuffer(stream.read(layer_bytes), self.dtype).reshape(layer_shape)

    @contextmanager
    def _open_stream(self) -> Iterator[IO[bytes]]:
        with _translate_read_errors(self.path), self.path.open("rb") as file:
            if self.key is None:
                yield file
            else:
                with zipfile.ZipFile(file).open(f"{self.key}.npy") as member:
                    yield member


def get_source_path(source: Path | SavedArray) -> Path:
    return source if isinstance(source, Path) else source.path


def list_saved_arrays(path: Path) -> list[SavedArray]:
    """Return the float and integer arrays of an .npy or .npz file. Only the headers are read."""
    arrays = []
    with _translate_read_errors(path), path.open("rb") as file:
        if path.suffix.lower() == ".npy":
            arrays.append(_read_header(path, None, file, path.stat().st_size))
            if arrays[0].dtype.hasobject:
                raise ValueError("it contains Python objects")
        else:
            archive = zipfile.ZipFile(file)
            for member in archive.infolist():
                key = member.filename.removesuffix(".npy")
                arrays.append(_read_header(path, key, archive.open(member), member.file_size))
    return [array for array in arrays if array.dtype.kind in "fiu"]


def _read_header(path: Path, key: str | None, stream: IO[bytes], size_bytes: int) -> SavedArray:
    if np.lib.format.read_magic(stream) == (1, 0):
        shape, is_column_major, dtype = np.lib.format.read_array_header_1_0(stream)
    else:
        shape, is_column_major, dtype = np.lib.format.read_array_header_2_0(stream)
    data_offset = stream.tell()
    expected_bytes = data_offset + math.prod(shape) * dtype.itemsize
    if not dtype.hasobject and size_bytes != expected_bytes:
        raise ValueError(f"{size_bytes:,} bytes, expected {expected_bytes:,} for shape {shape}")
    return SavedArray(path, key, shape, dtype, is_column_major, data_offset)


def _translate_read_errors(path: Path) -> AbstractContextManager[None]:
    # A corrupt header fails in Python's parser, with many exception types.
    hint = "Save a numeric array with numpy.save, or move the file away if it is not a prediction."
    return translate_errors(lambda cause: BadInput(f"{path} is pickled, truncated or corrupt ({cause}).", hint))
