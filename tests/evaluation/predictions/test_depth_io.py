"""Reading depth in the formats that published methods save."""

import numpy as np
import pytest
import tifffile
from PIL import Image

from support.constants import TEST_VIDEO
from support.prediction_formats import create_frame_writer, load_depth_stack
from support.predictions import (
    run_evaluate,
    run_failing_evaluate,
)


@pytest.fixture
def stack(prediction_directory):
    return load_depth_stack(prediction_directory)


def write_pfm(path, image):
    path.write_bytes(b"Pf\n%d %d\n-1.0\n" % image.shape[::-1] + image[::-1].astype("<f4").tobytes())


def write_scaled_pfm(path, image):
    path.write_bytes(b"Pf\n%d %d\n0.003922\n" % image.shape[::-1] + image[::-1].astype(">f4").tobytes())


def write_uint16_image(path, image):
    Image.fromarray(np.uint16(np.rint(image * 1e5))).save(path)


DEPTH_WRITERS = {
    "subfolder": create_frame_writer(
        "depth_npy_files/frame_{}.npy", lambda path, image: np.save(path, image[None, None])
    ),
    "npz": create_frame_writer("{}.npz", lambda path, image: np.savez(path, conf=1 / image, depth=image, K=np.eye(3))),
    "pfm": create_frame_writer("{:05d}.pfm", write_pfm),
    "scaled big-endian pfm": create_frame_writer("{}.pfm", write_scaled_pfm),
    "zstd tiff": create_frame_writer(
        "{}.tif", lambda path, image: Image.fromarray(image).save(path, compression="zstd")
    ),
    "float16 tiff": create_frame_writer("{}.tif", lambda path, image: tifffile.imwrite(path, np.float16(image))),
    "float tiff": create_frame_writer("{}_depth.TIF", lambda path, image: Image.fromarray(image).save(path)),
    "16-bit png": create_frame_writer("depth/{}.png", write_uint16_image),
    "16-bit tiff": create_frame_writer("{}.tiff", write_uint16_image),
    "stack": lambda directory, stack: np.save(f"{directory}.npy", stack[:, None].astype(">f8")),
    "column-major stack": lambda directory, stack: np.save(directory / "disps_v2.npy", np.asfortranarray(stack)),
    "compressed stack": lambda directory, stack: np.savez_compressed(f"{directory}.npz", data=stack),
    "VGGT": lambda directory, stack: np.savez(
        directory / "predictions.npz",
        depth_conf=1 / stack,
        depth=stack[None, ..., None],
        world_points=np.ones((*stack.shape, 3)),
        intrinsic=np.ones((10, 3, 3)),
        names=np.array([None]),
    ),
}


@pytest.mark.parametrize("format_name", DEPTH_WRITERS)
def test_each_format_scores_like_npy_files(dataset_template, prediction_directory, stack, tmp_path, format_name):
    (tmp_path / "p" / TEST_VIDEO).mkdir(parents=True)
    DEPTH_WRITERS[format_name](tmp_path / "p" / TEST_VIDEO, stack)
    options = ["--unit=0.01"] if "16-bit" in format_name else []
    expected = run_evaluate(dataset_template, prediction_directory)
    actual = run_evaluate(dataset_template, tmp_path / "p", *options)
    assert actual["signatures"] == expected["signatures"] and actual["notes"] == expected["notes"]
    tolerance = 2e-3 if "16" in format_name else 1e-7
    assert actual["depth"]["none"]["videos"][TEST_VIDEO] == pytest.approx(
        expected["depth"]["none"]["videos"][TEST_VIDEO], tolerance
    )


@pytest.mark.parametrize(
    "format_name", ["npz", "pfm", "float tiff", "float16 tiff", "zstd tiff", "16-bit png", "stack", "compressed stack"]
)
def test_truncated_file_is_named_in_error(dataset_template, stack, tmp_path, format_name):
    DEPTH_WRITERS[format_name](tmp_path / TEST_VIDEO, stack)
    path = max(tmp_path.glob(f"{TEST_VIDEO}/**/*.*"), default=None) or next(tmp_path.glob(f"{TEST_VIDEO}.*"))
    path.write_bytes(path.read_bytes()[:900])
    assert str(path) in run_failing_evaluate(dataset_template, tmp_path, "--unit", "m")
