"""The `held_out` option: the positions of the frames that a method was not given."""

import operator
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

from c3vd_build.errors import BadSettings, format_option


@dataclass(frozen=True)
class HeldOut:
    """Every `step`th position from `start`. A position counts the frames of one scene from 0."""

    start: int
    step: int

    def __str__(self) -> str:
        return f"{self.start}::{self.step}"

    def select_frames(self, scene: Sequence[int]) -> Sequence[int]:
        return scene[self.start :: self.step]


def parse_held_out(value: str | slice | None) -> HeldOut | None:
    """Parse `START::STEP`, or the equivalent slice. None stays None."""
    if value is None:
        return None
    positions = value
    if isinstance(value, str) and (match := re.fullmatch(r"([0-9]{0,9})::([0-9]{1,9})", value.replace(" ", ""))):
        positions = slice(int(match[1] or 0), None, int(match[2]))
    if isinstance(positions, slice) and positions.stop is None:
        with suppress(TypeError):
            start, step = operator.index(positions.start or 0), operator.index(positions.step)
            if start >= 0 and step >= 1:
                return HeldOut(start, step)
    raise BadSettings(
        f"Invalid value {value!r} for {format_option('held_out')}: expected START::STEP, "
        "with START >= 0 and STEP >= 1.",
        "EndoGSLAM holds out 7::8, and 3D Gaussian splatting 0::8.",
    )
