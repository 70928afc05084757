"""Rejecting oversized predictions from their headers."""

import struct
import tracemalloc

import numpy as np
import pytest
import tifffile
from PIL import Image

from c3vd_build.errors import BadInput
from c3vd_build.evaluation.predictions import array_io
from c3vd_build.evaluation.predictions.array_io import list_saved_arrays
from c3vd_build.evaluation.predictions.depth_io import DepthLocation, read_depths
from support.constants import TEST_VIDEO
from support.prediction_formats import load_depth_stack
from support.predictions import run_evaluate, run_failing_evaluate

OVERSIZED_SHAPE = (5000, 5001)


def write_sparse_npy(path, shape):
    np.lib.format.open_memmap(path, "w+", np.float32, shape)


def write_oversized_png_header(path):
    Image.new("I;16", (8, 8)).save(path)
    data = path.read_bytes()
    path.write_bytes(data[:16] + struct.pack(">II", *OVERSIZED_SHAPE[::-1]) + data[24:])


OVERSIZED_WRITERS = {
    ".npy": lambda path: write_sparse_npy(path, OVERSIZED_SHAPE),
    ".npz": lambda path: np.savez_compressed(path, np.zeros(OVERSIZED_SHAPE, np.float16)),
    ".png": write_oversized_png_header,
    ".tif": lambda path: tifffile.imwrite(path, shape=OVERSIZED_SHAPE, dtype=np.float32),
    ".pfm": lambda path: path.write_bytes(b"Pf\n5001 5000\n-1\n"),
}


@pytest.mark.parametrize("suffix", OVERSIZED_WRITERS)
def test_oversized_frame_is_rejected_without_decoding(dataset_template, prediction_directory, suffix):
    path = prediction_directory / TEST_VIDEO / f"model2_0003{suffix}"
    path.with_suffix(".npy").unlink()
    OVERSIZED_WRITERS[suffix](path)
    output = run_failing_evaluate(dataset_template, prediction_directory)
    assert all(text in output for text in (str(path), "5,000 x 5,001", "25,000,000"))

    tracemalloc.start()
    try:
        with pytest.raises(BadInput):
            next(read_depths([DepthLocation(path)]))
        assert tracemalloc.get_traced_memory()[1] < 10_000_000
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(("shape", "limit"), [((10, *OVERSIZED_SHAPE), "25,000,000"), ((100_001, 4, 4), "100,000")])
def test_oversized_stack_is_rejected(dataset_template, tmp_path, shape, limit):
    path = tmp_path / f"{TEST_VIDEO}.npy"
    write_sparse_npy(path, shape)
    output = run_failing_evaluate(dataset_template, tmp_path)
    assert str(path) in output and limit in output


def test_long_stack_of_4k_images_is_read(tmp_path):
    write_sparse_npy(tmp_path / "a.npy", (20, 2160, 3840))
    (stack,) = list_saved_arrays(tmp_path / "a.npy")
    assert next(read_depths([DepthLocation(stack, 19)])).values.shape == (2160, 3840)


def test_column_major_npz_is_limited_as_a_whole(dataset_template, prediction_directory, tmp_path, monkeypatch):
    stack = np.asfortranarray(load_depth_stack(prediction_directory))
    monkeypatch.setattr(array_io, "MAX_COLUMN_MAJOR_VALUE_COUNT", stack.size - 1)
    path = tmp_path / f"{TEST_VIDEO}.npz"
    np.savez(path, stack)
    assert str(path) in run_failing_evaluate(dataset_template, tmp_path)
    np.savez(path, np.ascontiguousarray(stack))
    assert run_evaluate(dataset_template, tmp_path)["depth"]
