"""Parsing of Scaramuzza calibration files: v2's `key = value` lines and v1's list of numbers."""

import dataclasses
import re

from c3vd_build.core.cameras import Fisheye
from c3vd_build.errors import BadInput
from c3vd_build.utils.text import parse_numbers, split_nonblank_lines

_MIN_FRAME_SIDE_PX = 16
_MAX_FRAME_SIDE_PX = 4096
_KEYS = [field.name for field in dataclasses.fields(Fisheye)]
_V1_KEYS = [key for key in _KEYS if key != "a1"]
_NUMPY_SIGNATURES = (b"\x93NUMPY", b"PK\x03\x04")  # .npy and .npz
_PINHOLE_KEY_PATTERN = re.compile(
    rb"\b(f_?[xy]|fl_[xy]|k[1-4]|focal\w*|camera_?matrix|(simple_)?pinhole)\b", re.IGNORECASE
)
_PINHOLE_VALUE_COUNTS = (4, 9, 16)  # fx fy cx cy, or a matrix
_RESTORE_HINT = "Restore the original file, or remove it to use the built-in calibration."


@dataclasses.dataclass(frozen=True)
class Calibration:
    """A video's lens and its origin."""

    lens: Fisheye
    origin: str  # for display, such as "built in"
    file_location: str | None = None
    is_explicit: bool = False  # set by the `intrinsics` option, and so never replaced
    is_provisional: bool = False  # not tied to this video, so validation may select the other release's lens


def parse_calibration(data: bytes, location: str) -> Fisheye:
    """Parse either format, or raise BadInput. `location` names the file in messages."""
    if data.startswith(_NUMPY_SIGNATURES):
        raise _create_unsupported_model_error(location, "is a NumPy file")
    if _PINHOLE_KEY_PATTERN.search(data) and not re.search(rb"a0\s*=", data, re.IGNORECASE):
        raise _create_unsupported_model_error(location, "contains a pinhole calibration")

    lines = [(line_number, line) for line_number, line in split_nonblank_lines(data, location) if line[0] not in "#;"]
    has_keys = any("=" in line for _, line in lines)
    values = _parse_key_value_lines(lines, location) if has_keys else _parse_number_list(lines, location)

    width, height = values.pop("width"), values.pop("height")
    if not all(side.is_integer() and _MIN_FRAME_SIDE_PX <= side <= _MAX_FRAME_SIDE_PX for side in (width, height)):
        raise BadInput(
            f"{location}: invalid frame size {width:g} x {height:g} px, expected integers "
            f"from {_MIN_FRAME_SIDE_PX} to {_MAX_FRAME_SIDE_PX}.",
            _RESTORE_HINT,
        )
    lens = Fisheye(int(width), int(height), **values)
    if not lens.is_valid():
        parameters = ", ".join(f"{key}={value:g}" for key, value in values.items())
        raise BadInput(
            f"{location}: invalid Scaramuzza calibration: {parameters}; expected cx and cy inside the frame, "
            "a0 > 0, 0.5 < c - d * e < 2, and a ray angle that increases with the radius.",
            _RESTORE_HINT,
        )
    return lens


def _parse_key_value_lines(lines: list[tuple[int, str]], location: str) -> dict[str, float]:
    values: dict[str, float] = {}
    for line_number, line in lines:
        assignment = re.split("[;#]", line)[0].lower()
        key, _, value_text = (part.strip() for part in assignment.partition("="))
        if key not in _KEYS:
            continue
        numbers = parse_numbers(value_text, location, line_number)
        if len(numbers) != 1:
            raise BadInput(
                f"{location}, line {line_number}: {key} is {value_text[:40]!r}.",
                "Write one number, with a decimal point.",
            )
        if values.setdefault(key, numbers[0]) != numbers[0]:
            raise BadInput(
                f"{location}, line {line_number}: {key} is set twice, to {values[key]} and {numbers[0]}.", "Keep one."
            )
    if missing_keys := [key for key in _KEYS if key not in values]:
        raise BadInput(f"{location} has no value for {', '.join(missing_keys)}.", _RESTORE_HINT)
    return values


def _parse_number_list(lines: list[tuple[int, str]], location: str) -> dict[str, float]:
    numbers = []
    for line_number, line in lines:
        numbers += parse_numbers(re.sub(r"[][]", " ", line), location, line_number)
    if len(numbers) in _PINHOLE_VALUE_COUNTS:
        raise _create_unsupported_model_error(location, f"contains {len(numbers)} numbers, like a pinhole calibration")
    if len(numbers) != len(_V1_KEYS):
        raise BadInput(
            f"{location} contains {len(numbers)} numbers, expected `key = value` lines "
            f"or the {len(_V1_KEYS)} numbers {' '.join(_V1_KEYS)}, with decimal points.",
            _RESTORE_HINT,
        )
    values = dict(zip(_V1_KEYS, numbers, strict=True))
    # This format comes from MATLAB, whose pixel coordinates are 1-based.
    return values | {"a1": 0.0, "cx": values["cx"] - 1, "cy": values["cy"] - 1}


def _create_unsupported_model_error(location: str, description: str) -> BadInput:
    return BadInput(
        f"{location} {description}, but only Scaramuzza's fisheye model is supported, in a text file such as "
        "camera_intrinsics.txt.",
        "Build from the raw fisheye frames; their calibrations are built in.",
    )
