"""A vectorized parser for the OBJ files of coverage meshes."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from c3vd_build.utils.types import Array

_OBSERVED, _MISSED = 1, 2  # coverage labels, stored as the texture index of a face's corners


def parse_obj(obj: bytes) -> tuple[Array, Array, Array]:
    """Return vertices (N, 3) in the file's unit, triangle indices (M, 3) and the mask (M,) of observed triangles.

    Raise ValueError with the reason if `obj` is not a valid coverage mesh.
    """
    try:
        return _parse_with_arrow(obj)
    except pa.ArrowInvalid as error:
        raise ValueError(f"a vertex or face has a non-numeric value ({str(error)[:100]})") from error


def _parse_with_arrow(obj: bytes) -> tuple[Array, Array, Array]:
    """Parse with Arrow, which splits and converts millions of tokens several times as fast as Python."""
    text = pa.array([obj.decode("utf-8-sig", "replace").replace("\r", "\n")], pa.large_string())
    lines = pc.split_pattern(text, "\n").flatten()
    if b"#" in obj:
        lines = pc.list_element(pc.split_pattern(lines, "#", max_splits=1), 0)
    lines = pc.ascii_trim_whitespace(lines)
    is_vertex, is_face = (pc.match_substring_regex(lines, rf"^{keyword}(\s|$)") for keyword in "vf")
    vertices = _parse_vertices(pc.ascii_split_whitespace(lines.filter(is_vertex)))
    indices, labels, corner_counts = _parse_face_corners(pc.ascii_split_whitespace(lines.filter(is_face)))

    # A negative index counts back from the latest vertex.
    preceding_vertex_counts = np.repeat(np.cumsum(np.asarray(is_vertex))[np.asarray(is_face)], corner_counts)
    indices = np.where(indices < 0, indices + preceding_vertex_counts, indices - 1)
    if indices.min() < 0 or indices.max() >= len(vertices):
        raise ValueError(f"a face has a vertex index outside the range 1 to {len(vertices)}")
    triangles = _triangulate_polygons(corner_counts)
    face_labels = labels[triangles]
    if not np.isin(labels, (_OBSERVED, _MISSED)).all() or (face_labels != face_labels[:, :1]).any():
        raise ValueError("a face has an invalid texture index, expected 1 (observed) or 2 (missed) at all corners")
    return vertices, indices[triangles], face_labels[:, 0] == _OBSERVED


def _parse_vertices(tokens: pa.ListArray) -> Array:
    """Return the (N, 3) coordinates of the tokenized `v` lines, ignoring any vertex colors."""
    coordinates = np.asarray(pc.list_slice(tokens, 1, 4).flatten().cast(pa.float64()))
    if len(coordinates) != 3 * len(tokens) or not np.isfinite(coordinates).all():
        raise ValueError("a vertex does not have 3 finite coordinates")
    return coordinates.reshape(-1, 3)


def _parse_face_corners(tokens: pa.ListArray) -> tuple[Array, Array, Array]:
    """Return each corner's vertex index and coverage label, and the corner count of each tokenized `f` line."""
    corner_counts = np.asarray(pc.list_value_length(tokens)) - 1
    if len(corner_counts) == 0:
        raise ValueError("found 0 faces, expected OBJ text with 'f' lines")
    if corner_counts.min() < 3:
        raise ValueError(f"a face has {corner_counts.min()} corners, expected at least 3")
    fields = pc.split_pattern(pc.list_slice(tokens, 1).flatten(), "/")
    if pc.min(pc.list_value_length(fields)).as_py() < 2 or pc.any(pc.equal(pc.list_element(fields, 1), "")).as_py():
        raise ValueError("a face has no texture index, expected 1 (observed) or 2 (missed)")
    indices, labels = (np.asarray(pc.list_element(fields, field_index).cast(pa.int32())) for field_index in (0, 1))
    return indices, labels, corner_counts


def _triangulate_polygons(corner_counts: Array) -> Array:
    """Return the fan triangulation (M, 3) of the polygons, as indices into the list of all corners."""
    polygon_indices = np.repeat(np.arange(len(corner_counts)), corner_counts - 2)
    first_corners = (np.cumsum(corner_counts) - corner_counts)[polygon_indices]
    second_corners = (
        np.arange(len(polygon_indices)) + 2 * polygon_indices + 1
    )  # a polygon has two more corners than triangles
    return np.stack([first_corners, second_corners, second_corners + 1], axis=1)
