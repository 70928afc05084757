"""Reference implementation of the raw data's camera and depth conventions, independent of the package's geometry."""

import numpy as np
from scipy.optimize import newton

from c3vd_build.core.cameras import Fisheye


class ReferenceFisheye(Fisheye):
    """Scaramuzza camera that inherits the fields, and overrides both projections with the published formula."""

    def rays(self, u, v):
        offsets = np.stack(np.broadcast_arrays(u - self.cx, v - self.cy), axis=-1)
        x, y = np.moveaxis(offsets @ np.linalg.inv([[self.c, self.e], [self.d, 1]]).T, -1, 0)
        return x, y, np.polyval([self.a4, self.a3, self.a2, self.a1, self.a0], np.hypot(x, y))

    def project(self, x, y, z):
        axis_distance = np.hypot(x, y)
        polynomial = np.poly1d([self.a4, self.a3, self.a2, self.a1, self.a0])
        image_radius = newton(
            lambda radius: polynomial(radius) * axis_distance - radius * z,
            x0=self.a0 * 0.8 * np.arctan2(axis_distance, z),
            fprime=lambda radius: polynomial.deriv()(radius) * axis_distance - z,
        )
        x, y = x * image_radius / axis_distance, y * image_radius / axis_distance
        return self.c * x + self.e * y + self.cx, self.d * x + y + self.cy


V1_CALIBRATION_TEXT = (
    "1350 1080 679.544839263292 543.975887548343 769.243600037458 -0.000812770624150226 6.25674244578925e-07 "
    "-1.19662182144280e-09 0.999986882249990 0.00288273829525059 -0.00296316513429569\n"
)
_, _, _cx, _cy, _a0, *_coefficients = map(float, V1_CALIBRATION_TEXT.split())
V1_CAMERA = ReferenceFisheye(1350, 1080, _cx - 1, _cy - 1, _a0, 0.0, *_coefficients)
V2_CAMERA = ReferenceFisheye(
    1350, 1080, 677.739464094188, 543.057997844875, 767.733695862103, 0.0, -0.000592506426558248,
    -2.69440266600040e-07, -2.16380341010063e-10, 0.9999, 1.10e-4, -1.83e-4,
)  # fmt: skip
# V2_CAMERA at a fifth of the resolution, for tests that do not measure precision.
SMALL_CAMERA = ReferenceFisheye(270, 216, 135.1, 108.2, 153.5, 0.0, -0.00296, -6.7e-06, -2.7e-08, 0.9999, 1e-4, -2e-4)


def compute_pinhole_rays(width, height, fov_degrees):
    """Return each pixel's ray (x, y, z = 1) for a centered pinhole camera with horizontal FOV `fov_degrees`."""
    focal_length = width / 2 / np.tan(np.radians(fov_degrees / 2))
    x, y = np.meshgrid(np.arange(width) + 0.5 - width / 2, np.arange(height) + 0.5 - height / 2)
    return x / focal_length, y / focal_length, np.ones_like(x)


def compute_row_rays(row):
    """Return each pixel's ray (x, y, z = 1) from a triplet row's normalized `K`."""
    width, height = row["rgb_curr"].size
    K = np.reshape(row["K"], (3, 3)) * [[width], [height], [1]]
    u, v = np.meshgrid(np.arange(width), np.arange(height))
    return (u - K[0, 2]) / K[0, 0], (v - K[1, 2]) / K[1, 1], np.ones(u.shape)


def decode_depth_mm(image):
    """Convert a 16-bit depth image, in which 65535 is 100 mm, to millimetres."""
    return np.array(image).astype(float) / 65535 * 100
