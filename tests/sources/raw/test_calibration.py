"""Parsing of calibration files."""

from dataclasses import asdict, replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from c3vd_build.catalog import releases
from c3vd_build.errors import BadInput
from c3vd_build.sources.raw.calibration import parse_calibration
from support.constants import REAL_DATA_DIRECTORY, requires_real_data
from support.reference_geometry import V1_CALIBRATION_TEXT, V1_CAMERA, V2_CAMERA

boms, newlines = st.sampled_from(["", "\ufeff"]), st.sampled_from(["\n", "\r\n", "\r", "\n\n", " \n\t\n"])
separators = st.sampled_from([",", ", ", " ", "\t", ";", "   "])


@given(st.floats(600, 700), st.randoms(), boms, newlines, st.sampled_from(["=", " = ", "\t=\t"]), st.booleans())
def test_key_value_format_accepts_text_variants(cx, random, bom, newline, equals, upper):
    values = asdict(replace(V2_CAMERA, cx=cx))
    lines = [f"{key.upper() if upper else key}{equals}{value} ; note" for key, value in values.items()]
    lines += ["; comment", "[camera]", "model = fisheye"]
    random.shuffle(lines)
    assert asdict(parse_calibration((bom + newline.join(lines)).encode(), "file")) == values


@given(boms, separators | newlines)
def test_number_list_format_accepts_text_variants(bom, separator):
    assert asdict(parse_calibration((bom + separator.join(V1_CALIBRATION_TEXT.split())).encode(), "file")) == asdict(
        V1_CAMERA
    )


@given(st.binary() | st.text("0123456789.,;-e= \ncxnaif").map(str.encode))
def test_invalid_data_error_names_the_file(data):
    with pytest.raises(BadInput, match=r"^some\.txt"):
        parse_calibration(data, "some.txt")


@requires_real_data
def test_real_calibrations_match_built_in_lenses():
    for release, name in ((releases.V2, "camera_intrinsics.txt"), (releases.V1, "cfhq190l_omnidirectional_values.txt")):
        assert parse_calibration((REAL_DATA_DIRECTORY / "calibration" / name).read_bytes(), name) == release.lens
