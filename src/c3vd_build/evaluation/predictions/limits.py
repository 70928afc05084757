"""Size limits of prediction files. Each is checked against a header, since a small file can decompress to gigabytes."""

import math
from collections.abc import Sequence

from c3vd_build.errors import BadInput

MAX_IMAGE_VALUE_COUNT = 25_000_000  # a raw frame enlarged 4 times, 5400 x 4320, fits
MAX_COLUMN_MAJOR_VALUE_COUNT = 500_000_000  # of a stack in an .npz file, which is decompressed at once
MAX_POSE_COUNT = 100_000
MAX_PLY_RECORD_COUNT = 100_000_000  # of each element, such as vertices or faces


def check_size(location: object, shape: Sequence[int], max_count: int, unit: str, hint: str) -> None:
    """Raise BadInput if the product of `shape` exceeds `max_count`. `unit` is the plural of what is counted."""
    if math.prod(shape) > max_count:
        size = " x ".join(f"{length:,}" for length in shape)
        raise BadInput(f"{location} has {size} {unit}, over the limit of {max_count:,}.", hint)


def check_image_size(location: object, shape: Sequence[int]) -> None:
    hint = "Save one channel of depth, at the model's resolution or the dataset's."
    check_size(location, shape, MAX_IMAGE_VALUE_COUNT, "values per image", hint)
