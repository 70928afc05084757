import numpy as np
import pytest
from msgspec.structs import replace

from c3vd_build.loaders.video import StoredVideo
from c3vd_build.storage.mesh import Mesh
from c3vd_build.storage.migrations import read_manifest
from c3vd_build.synthetic import colon
from c3vd_build.verification.geometry import compute_mesh_distance_mm
from support.constants import TEST_VIDEO


@pytest.mark.parametrize("dataset", ["dataset_template", "fisheye_template"])
def test_mesh_distance_equals_surface_offset(dataset, request):
    root = request.getfixturevalue(dataset)
    video = StoredVideo(root, read_manifest(root), TEST_VIDEO)
    assert compute_mesh_distance_mm(video) < 0.15  # the low-resolution camera has a coarse mesh
    vertices_mm, faces = colon.build_surface_mesh(12)
    a, b, c = corners = vertices_mm[faces].swapaxes(0, 1)
    inward_normals = np.cross(b - a, c - a)
    inward_normals /= np.linalg.norm(inward_normals, axis=1, keepdims=True) + 1e-12
    for offset_mm in (0, 0.5):
        offset_vertices = (corners + offset_mm * inward_normals).swapaxes(0, 1).reshape(-1, 3) / 1000
        video.read_mesh = lambda offset_vertices=offset_vertices: Mesh(
            offset_vertices, np.arange(len(offset_vertices)).reshape(-1, 3), np.ones(len(faces), bool)
        )
        assert compute_mesh_distance_mm(video) == pytest.approx(offset_mm, abs=0.04)

    complete_entry = video.entry
    for removed_fields in ({"mesh": None}, {"frames": {}}):
        video.entry = replace(complete_entry, **removed_fields)
        assert compute_mesh_distance_mm(video) is None
    video.entry, video.trajectory = complete_entry, None
    assert compute_mesh_distance_mm(video) is None
