"""Length units and the encoding of depth."""

from dataclasses import dataclass

import numpy as np

from c3vd_build.utils.types import Array

FAR_DEPTH_CODE = 65535  # 100 mm or more; invalid, like code 0 (no depth)
METERS_PER_CODE = 0.1 / FAR_DEPTH_CODE


@dataclass(frozen=True)
class LengthUnit:
    """A unit of length. The field names and the values of `name` are hashed in export records: keep their spelling."""

    name: str
    metres: float

    @property
    def length_mm(self) -> float:
        return 1000.0 * self.metres

    @property
    def depth_codes_per_unit(self) -> float:
        """The number of stored depth codes in one unit."""
        return round(self.metres / METERS_PER_CODE, 6)


LENGTH_UNITS = {
    "m": LengthUnit("metres", 1),
    "cm": LengthUnit("centimetres", 0.01),
    "mm": LengthUnit("millimetres", 0.001),
}


def decode_depth_m(codes: Array) -> Array:
    """Convert uint16 depth codes to float32 meters, with 0 where the depth is invalid."""
    depth_m = np.asarray(codes * np.float32(METERS_PER_CODE))
    if codes.max() == FAR_DEPTH_CODE:
        depth_m[codes == FAR_DEPTH_CODE] = 0
    return depth_m
