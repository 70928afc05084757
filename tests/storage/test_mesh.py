import gzip

import pytest

from c3vd_build.errors import CorruptDatasetError
from c3vd_build.storage import mesh
from c3vd_build.storage.manifest import create_file_entry
from c3vd_build.storage.mesh import UnsupportedMeshError, parse_mesh, read_mesh

VERTICES = "v 0 0 0\nv 1000 0 0\nv 1000 2000 0\nv 0 2000 -5e+02\nvt 0 0\nvt 1 1\n"
OBJ = VERTICES + "f 1/1 2/1 3/1\nf 1/1 3/1 4/1\nf 4/2 2/2 1/2\n"
OBJ_VARIANTS = {
    "released": OBJ,
    "Windows": "\ufeff" + OBJ.replace("\n", "\r\n"),
    "no trailing newline": OBJ.strip(),
    "extra whitespace": OBJ.replace(" ", " \t").replace("\n", " \n\n  "),
    "comments and groups": "# v 9 9 9 é\nmtllib a.mtl\no wall\ns off\n" + OBJ.replace("\n", " # f 1 2 3\n"),
    "normals": "vn 0 0 1\n" + OBJ.replace("/1", "/1/1").replace("/2", "/2/1"),
    "vertex colors": OBJ.replace("v 1000 0 0", "v +1000 0 0 0.5 0.5 0.5"),
    "a quad": VERTICES + "f 1/1 2/1 3/1 4/1\nf 4/2 2/2 1/2\n",
    "negative indices": (
        "v 0 0 0\nv 1e3 0 0\nv 1e3 2e3 0\nf -3/1 -2/1 -1/1\nv 0 2e3 -500\nf 1/1 -2/1 -1/1\nf 4/2 2/2 -4/2"
    ),
}


@pytest.mark.parametrize("variant", OBJ_VARIANTS)
def test_parse_mesh_accepts_common_obj_variants(variant):
    mesh = parse_mesh(OBJ_VARIANTS[variant].encode(), "mesh.obj")
    assert mesh.vertices.tolist() == [[0, 0, 0], [1, 0, 0], [1, 2, 0], [0, 2, -0.5]]
    assert mesh.faces.tolist() == [[0, 1, 2], [0, 2, 3], [3, 1, 0]]
    assert mesh.observed.tolist() == [True, True, False]


@pytest.mark.parametrize(
    ("obj", "detail"),
    [
        (b"", "0 faces"),
        (bytes(range(256)), "0 faces"),
        (OBJ.encode("utf-16"), "0 faces"),
        (VERTICES.encode(), "0 faces"),
        (OBJ[:-5].encode(), "2 corners"),
        (OBJ.replace("4/2", "5/2").encode(), "1 to 4"),
        (OBJ.replace("4/2", "0/2").encode(), "1 to 4"),
        (OBJ.replace("4/2", "x/2").encode(), "'x'"),
        (OBJ.replace("4/2", "4/1").encode(), "texture index"),
        (OBJ.replace("/2", "/3").encode(), "texture index"),
        (OBJ.replace("/2", "").encode(), "texture index"),
        (OBJ.replace("/2", "//2").encode(), "texture index"),
        (OBJ.replace("v 0 0 0", "v 0 0").encode(), "coordinates"),
        (OBJ.replace("v 0 0 0", "v 0 nan 0").encode(), "coordinates"),
    ],
)
def test_parse_mesh_error_names_file_and_invalid_element(obj, detail):
    with pytest.raises(UnsupportedMeshError, match=f"some/file.gz.*{detail}"):
        parse_mesh(obj, "some/file.gz")


def test_read_mesh_checks_hash_and_limits_decompressed_size(tmp_path, monkeypatch):
    def write_mesh(compressed):
        (tmp_path / "a.obj.gz").write_bytes(compressed)
        return tmp_path / "a.obj.gz", create_file_entry("meshes/a.obj.gz", compressed)

    compressed = gzip.compress(OBJ.encode())
    with pytest.raises(UnsupportedMeshError, match="gzip"):
        read_mesh(*write_mesh(compressed[:-20]))
    path, stored = write_mesh(compressed)
    assert len(read_mesh(path, stored).faces) == 3
    monkeypatch.setattr(mesh, "MAX_OBJ_BYTES", len(OBJ) - 1)
    with pytest.raises(UnsupportedMeshError, match=r"0\.1 kB"):
        read_mesh(path, stored)
    write_mesh(gzip.compress(OBJ.replace("1000", "1001").encode()))
    with pytest.raises(CorruptDatasetError, match=path.name):
        read_mesh(path, stored)
    path.unlink()
    with pytest.raises(CorruptDatasetError, match=path.name):
        read_mesh(path, stored)
