"""Parsing of pose files."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation

from c3vd_build.errors import BadInput
from c3vd_build.sources.raw.pose_file import parse_poses
from support.constants import REAL_DATA_DIRECTORY, requires_real_data

boms, newlines = st.sampled_from(["", "\ufeff"]), st.sampled_from(["\n", "\r\n", "\r", "\n\n", " \n\t\n"])
separators = st.sampled_from([",", ", ", " ", "\t", ";", "   "])


@given(st.integers(0, 999), st.sampled_from("CF"), boms, newlines, separators, st.sampled_from([".12g", ".15e"]))
def test_parse_poses_accepts_text_variants(seed, order, bom, newline, separator, style):
    poses = np.tile(np.eye(4), (4, 1, 1))  # the first stays the identity, which fits either order
    poses[1:, :3, :3] = Rotation.random(3, seed).as_matrix()
    poses[1:, :3, 3] = np.random.default_rng(seed).uniform(-500, 500, (3, 3))
    text = bom + newline.join(separator.join(format(x, style) for x in pose.ravel(order)) for pose in poses)
    poses[:, :3, 3] /= 1000
    np.testing.assert_allclose(parse_poses(text.encode(), "file"), poses, atol=1e-9)


@requires_real_data
def test_parse_poses_reads_real_file():
    poses = parse_poses((REAL_DATA_DIRECTORY / "v2/pose_first_three_lines.txt").read_bytes(), "pose.txt")
    np.testing.assert_allclose(poses[0, :, 3], [-0.265339, 0.0249915, -0.400877, 1])


@given(st.binary() | st.text("0123456789.,;-e= \ncxnaif").map(str.encode))
def test_invalid_data_error_names_the_file(data):
    with pytest.raises(BadInput, match=r"^some\.txt"):
        parse_poses(data, "some.txt")
