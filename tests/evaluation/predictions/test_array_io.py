"""Reading .npy and .npz files."""

import pytest

from support.constants import TEST_VIDEO
from support.predictions import (
    run_failing_evaluate,
)


@pytest.mark.parametrize(
    ("old", "new"),
    [(b"{'descr'", b"{'descr "), (b"(64, 64)", b"(64, 64 "), (b"(64, 64)", b"(64, 32)"), (b"<f4", b"<z4")],
)
def test_corrupt_header_error_names_file(dataset_template, prediction_directory, old, new):
    path = prediction_directory / TEST_VIDEO / "model2_0003.npy"
    path.write_bytes(path.read_bytes().replace(old, new, 1))
    assert str(path) in run_failing_evaluate(dataset_template, prediction_directory)
