"""Reading of predicted depth, from one file per frame or from one stack per video."""

import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from c3vd_build.errors import BadInput
from c3vd_build.evaluation.predictions.array_io import ARRAY_SUFFIXES, SavedArray, list_saved_arrays
from c3vd_build.evaluation.predictions.image_io import IMAGE_SUFFIXES, is_8_bit_image, read_depth_image
from c3vd_build.evaluation.predictions.limits import check_image_size
from c3vd_build.evaluation.protocol import CroppedCamera
from c3vd_build.utils.text import format_list
from c3vd_build.utils.types import Array

_MAX_MATRIX_SIZE = 4  # an array with an axis this short contains poses, intrinsics or color


class DepthPrediction(NamedTuple):
    values: Array  # H x W float32
    location: str  # for error messages

    @property
    def size(self) -> tuple[int, int]:
        height, width = self.values.shape
        return width, height


class DepthLocation(NamedTuple):
    """The file, or the layer of a stack, that contains one frame's depth."""

    source: Path | SavedArray
    layer: int = 0
    crop: CroppedCamera | None = None  # applies if the image has the size of the uncropped view

    @property
    def has_random_access(self) -> bool:
        """Whether the frame can be read without reading the preceding layers."""
        return isinstance(self.source, Path) or not (self.source.key or self.source.is_column_major)


def read_depths(locations: Iterable[DepthLocation]) -> Iterator[DepthPrediction]:
    """Yield the depth at each location. A stack is opened once for consecutive locations in it."""
    for source, group in groupby(locations, lambda location: location.source):
        source_locations = list(group)
        crop = source_locations[0].crop
        if isinstance(source, Path):
            yield _apply_crop(to_depth_prediction(_read_depth_file(source), str(source)), crop)
        else:
            layers = [location.layer for location in source_locations]
            for layer, values in zip(layers, source.read_layers(layers), strict=True):
                yield _apply_crop(to_depth_prediction(values, f"Layer {layer} of {source}"), crop)


def to_depth_prediction(values: Any, location: str) -> DepthPrediction:
    """Convert an array or a tensor to H x W float32, dropping batch and channel axes of length 1."""
    array = to_array(values)
    image = array if array.ndim == 2 else array.squeeze()
    if image.ndim != 2 or not image.size:
        raise BadInput(f"{location} has shape {array.shape}, expected one depth image of height x width.")
    if image.dtype.kind not in "fiu":
        raise BadInput(f"{location} has dtype {image.dtype}, expected float or integer depth.")
    return DepthPrediction(np.ascontiguousarray(image, np.float32), location)


def to_array(values: Any) -> Array:
    """Convert an array-like or a PyTorch tensor on any device to a NumPy array."""
    if hasattr(values, "detach"):
        values = values.detach().cpu()
        if "float64" not in str(getattr(values, "dtype", "")):
            values = values.float()  # NumPy lacks some tensor dtypes, such as bfloat16
    return np.asarray(values)


def select_depth_array(arrays: Sequence[SavedArray], ndim: int) -> SavedArray | None:
    """Select a file's depth image (`ndim=2`) or depth stack (`ndim=3`) by shape and key. Return None if it has none."""
    candidates = [
        array
        for array in arrays
        if len(array.squeezed_shape) == ndim
        and min(array.squeezed_shape[-2:]) > _MAX_MATRIX_SIZE
        and not re.search("conf|mask|valid|gt", array.key or "")
    ]
    partial_matches = [array for array in candidates if re.search("depth|disp", array.key or "")]
    exact_matches = [array for array in candidates if array.key == "depth"]
    matches = exact_matches or partial_matches or candidates
    if len(matches) > 1:
        keys = format_list(array.key for array in matches)
        raise BadInput(
            f"{matches[0].path} contains several arrays that could be depth: {keys}.",
            "Save the one to score under the key `depth`.",
        )
    return matches[0] if matches else None


def is_non_depth_file(path: Path) -> bool:
    """Return whether a frame's file contains an 8-bit image, such as a color map, or only camera matrices."""
    if path.suffix.lower() in IMAGE_SUFFIXES:
        return is_8_bit_image(path)
    arrays = list_saved_arrays(path)
    return bool(arrays) and all(map(_is_homogeneous_matrix, arrays))


def _apply_crop(prediction: DepthPrediction, crop: CroppedCamera | None) -> DepthPrediction:
    if crop and prediction.size == (crop.camera.width, crop.camera.height):
        return prediction._replace(values=crop.crop_image(prediction.values))
    return prediction


def _is_homogeneous_matrix(array: SavedArray) -> bool:
    if array.squeezed_shape not in ((3, 3), (4, 4)):
        return False
    matrix = array.read_values().reshape(array.squeezed_shape)
    return np.array_equal(matrix[-1], np.eye(len(matrix))[-1])


def _read_depth_file(path: Path) -> Array:
    if path.suffix.lower() not in ARRAY_SUFFIXES:
        return read_depth_image(path)
    arrays = list_saved_arrays(path)
    array = arrays[0] if len(arrays) == 1 else select_depth_array(arrays, ndim=2)
    if array is None:
        raise BadInput(f"{path} contains no float or integer image.", "Save depth as an array of height x width.")
    check_image_size(array, array.squeezed_shape)
    return array.read_values()
