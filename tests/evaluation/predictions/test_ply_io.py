"""Reading PLY files."""

from pathlib import Path

import numpy as np
import pytest
import trimesh
from trimesh.geometry import triangulate_quads

from c3vd_build.errors import BadInput
from c3vd_build.evaluation.predictions.ply_io import read_ply

DATA_DIRECTORY = Path(__file__).parents[2] / "data/ply"
HEADER = "ply\nformat ascii 1.0\nelement vertex {}\nproperty float x\nproperty float y\nproperty float z\n"
WITH_FACES = HEADER + "element face {}\nproperty list uchar int vertex_indices\nend_header\n"
SQUARE = "0 0 0\n1 0 0\n1 1 0\n0 1 0\n"

# The content of the files in DATA_DIRECTORY, which PCL 1.15, VTK and plyfile wrote.
VERTICES = [[0, 0, 0.5], [1, 0, 0], [1, 1, 0], [0, 1, 0], [-2, 0.25, 3]]
TRIANGLES = [[0, 3, 4], [0, 1, 2], [2, 3, 0]]


@pytest.mark.parametrize(
    ("name", "expected_triangles"),
    [
        ("pcl-points-binary", None),
        ("pcl-points-ascii", None),
        ("vtk-polygons-binary", TRIANGLES),
        ("plyfile-polygons-big-endian", TRIANGLES),
        ("plyfile-polygons-ascii", TRIANGLES),
        ("plyfile-quads-binary", TRIANGLES[1:]),
    ],
)
def test_file_of_other_writer_is_read_exactly(name, expected_triangles):
    vertices, triangles = read_ply(DATA_DIRECTORY / f"{name}.ply")
    assert vertices.tolist() == VERTICES
    assert (None if triangles is None else triangles.tolist()) == expected_triangles


@pytest.mark.parametrize("name", ["pcl-points-binary", "vtk-polygons-binary", "plyfile-quads-binary"])
def test_truncation_at_any_byte_is_rejected(tmp_path, name):
    data = (DATA_DIRECTORY / f"{name}.ply").read_bytes()
    for length in range(len(data)):
        (tmp_path / "surface.ply").write_bytes(data[:length])
        with pytest.raises(BadInput, match=r"surface\.ply"):
            read_ply(tmp_path / "surface.ply")


@pytest.mark.parametrize("encoding", ["binary", "ascii"])
def test_mesh_is_read_as_trimesh_reads_it(tmp_path, encoding):
    trimesh.creation.icosphere(1).export(tmp_path / "a.ply", encoding=encoding, vertex_normal=True)
    expected = trimesh.load(tmp_path / "a.ply", process=False)
    vertices, triangles = read_ply(tmp_path / "a.ply")
    np.testing.assert_array_equal(vertices, expected.vertices)
    np.testing.assert_array_equal(triangles, expected.faces)


def test_polygons_are_triangulated_and_zero_faces_mean_point_cloud(tmp_path):
    def read_triangles(face_count, faces):
        (tmp_path / "a.ply").write_text(WITH_FACES.format(5, face_count) + SQUARE + "0 2 0\n" + faces)
        return read_ply(tmp_path / "a.ply")[1]

    expected = triangulate_quads(np.array([[0, 1, 2, 3], [1, 2, 4, 3]]))
    np.testing.assert_array_equal(read_triangles(2, "4 0 1 2 3\n4 1 2 4 3\n"), expected)
    assert read_triangles(1, "5 0 1 2 4 3\n").tolist() == [[0, 1, 2], [0, 2, 4], [0, 4, 3]]
    assert read_triangles(0, "") is None


@pytest.mark.parametrize(
    ("content", "pattern"),
    [
        ("v 1 2 3\n", r"\(.+\)"),
        (HEADER.format(0) + "end_header\n", "points"),
        (HEADER.format(5) + "end_header\n" + SQUARE, "vertex.*5"),
        (HEADER.format(3) + "end_header\n" + SQUARE, r"\(.+\)"),
        (HEADER.format(1) + "end_header\n0,5 0,5 0,5\n", r"\(.+\)"),
        (HEADER.format(4).replace("float z", "float w") + "end_header\n" + SQUARE, r"\bz\b"),
        (HEADER.format(100_000_001) + "end_header\n", "100,000,001.*100,000,000"),
        (WITH_FACES.format(4, 2) + SQUARE + "3 0 1 2\n", "face.*2"),
        (WITH_FACES.format(4, 1) + SQUARE + "-3 0 1 2\n", "-3"),
        (HEADER.format(2) + "end_header\n0 0 0\n1 nan 0\n", r"NaN.*\b1\b"),
        (WITH_FACES.format(4, 1) + SQUARE + "3 0 1 4\n", "0 to 3"),
        (WITH_FACES.format(4, 1) + SQUARE + "3 0 1 1\n", "area"),
        (WITH_FACES.format(4, 1) + SQUARE + "2 0 1\n", "area"),
    ],
)
def test_invalid_file_is_named_in_error(tmp_path, content, pattern):
    (tmp_path / "surface.ply").write_text(content)
    with pytest.raises(BadInput, match=f"surface.ply .*{pattern}"):
        read_ply(tmp_path / "surface.ply")
