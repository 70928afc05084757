import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.ndimage import distance_transform_edt

from c3vd_build.catalog import releases
from c3vd_build.catalog.colonoscope import create_field_mask
from c3vd_build.core.cameras import Pinhole
from support.constants import REAL_DATA_DIRECTORY, requires_real_data
from support.reference_geometry import V1_CAMERA, V2_CAMERA

REFERENCE_CAMERAS = {"v1": V1_CAMERA, "v2": V2_CAMERA}
BUILT_IN_LENSES = {"v1": releases.V1.lens, "v2": releases.V2.lens}
FIELD_MASK = create_field_mask(BUILT_IN_LENSES["v2"])


@pytest.mark.parametrize("release", REFERENCE_CAMERAS)
def test_rays_and_projection_match_reference(release):
    u, v = np.meshgrid(np.linspace(0, 1349, 450), np.linspace(0, 1079, 360))
    rays = REFERENCE_CAMERAS[release].rays(u, v)
    np.testing.assert_allclose(BUILT_IN_LENSES[release].rays(u, v), rays, atol=1e-9)
    np.testing.assert_allclose(BUILT_IN_LENSES[release].project(*rays), (u, v), rtol=0, atol=1e-4)


@given(st.sampled_from(list(REFERENCE_CAMERAS)), st.floats(0, 1349), st.floats(0, 1079), st.floats(1e-3, 1e3))
def test_point_on_ray_projects_to_its_pixel(release, u, v, distance):
    point = np.array(REFERENCE_CAMERAS[release].rays(np.array([u]), np.array([v]))) * distance
    np.testing.assert_allclose(np.ravel(BUILT_IN_LENSES[release].project(*point)), (u, v), rtol=0, atol=1e-3)


@pytest.mark.parametrize("camera", [*BUILT_IN_LENSES.values(), Pinhole(320, 256, 102)], ids=["v1", "v2", "pinhole"])
@pytest.mark.parametrize("size", [(256, 256), (64, 300), (2000, 500)])
def test_resize_preserves_rays_and_projection(camera, size):
    relative_u, relative_v = np.meshgrid(np.linspace(0.01, 0.99, 30), np.linspace(0.01, 0.99, 30))
    rays = np.array(camera.rays(relative_u * camera.width - 0.5, relative_v * camera.height - 0.5))
    resized, pixels = camera.resized(*size), (relative_u * size[0] - 0.5, relative_v * size[1] - 0.5)
    assert (resized.width, resized.height) == size
    np.testing.assert_allclose(resized.project(*rays), pixels, rtol=0, atol=1e-3)
    resized_rays = np.array(resized.rays(*pixels))
    np.testing.assert_allclose(
        resized_rays / np.linalg.norm(resized_rays, axis=0), rays / np.linalg.norm(rays, axis=0), atol=1e-9
    )


def test_optical_axis_projects_to_center_and_point_behind_camera_is_unlit():
    u, v = BUILT_IN_LENSES["v2"].project(np.array([0.0, 0.1]), np.zeros(2), np.array([1.0, -1.0]))
    assert (u[0], v[0]) == (V2_CAMERA.cx, V2_CAMERA.cy)
    assert FIELD_MASK.is_lit(u, v).tolist() == [True, False]


@given(st.integers(16, 200), st.integers(16, 200))
def test_widest_view_has_max_fov_without_empty_pixels(width, height):
    view = FIELD_MASK.find_widest_view(width, height)
    assert FIELD_MASK.compute_filled_mask(view).all()
    assert not FIELD_MASK.compute_filled_mask(Pinhole(width, height, view.fov_degrees + 1)).all()


def test_square_views_have_documented_fov_and_empty_fraction():
    assert FIELD_MASK.find_widest_view(512, 512).fov_degrees == 89
    assert 1 - FIELD_MASK.compute_filled_mask(Pinhole(512, 512, 120)).mean() == pytest.approx(0.24, abs=0.01)


@requires_real_data
def test_field_mask_excludes_real_dark_corners():
    real_lit_mask = cv2.imread(str(REAL_DATA_DIRECTORY / "calibration/corner_mask.png"), cv2.IMREAD_GRAYSCALE) > 0
    lit_mask = FIELD_MASK.is_lit(*np.meshgrid(np.arange(1350), np.arange(1080)))
    assert distance_transform_edt(real_lit_mask)[lit_mask].min() >= 2
    assert lit_mask.sum() > 0.995 * real_lit_mask.sum()
