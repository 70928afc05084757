import importlib.util
import io
import json
import struct
import sys
import zlib
from contextlib import suppress

import cv2
import numpy as np
import pytest
from PIL import Image, ImageFile

from c3vd_build.storage import png
from support.commands import run_cli, run_subprocess
from support.constants import REAL_DATA_DIRECTORY, requires_real_data
from support.files import hash_files, read_shard

FORMATS = {"gray": ((12, 9), "u1"), "depth": ((12, 9), "u2"), "rgb": ((12, 9, 3), "u1"), "rgba": ((12, 9, 4), "u1")}
WITHOUT_KORNIA = "import sys; sys.modules['kornia_rs'] = None; from c3vd_build.cli.main import main; main()"


@pytest.mark.parametrize(
    ("shape", "dtype"), [((1, 1, 3), "u1"), ((37, 50, 3), "u1"), ((5, 4, 4), "u1"), ((9, 1), "u1"), ((50, 37), "u2")]
)
def test_encode_is_lossless_for_pillow_and_opencv(shape, dtype):
    pixels = np.random.default_rng(0).integers(np.iinfo(dtype).max, size=shape, dtype=dtype, endpoint=True)[::-1, ::-1]
    data = png.encode(pixels)
    Image.open(io.BytesIO(data)).verify()
    np.testing.assert_array_equal(Image.open(io.BytesIO(data)), pixels)
    decoded = cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_UNCHANGED)
    np.testing.assert_array_equal(decoded[..., [2, 1, 0, 3][: shape[-1]]] if len(shape) == 3 else decoded, pixels)


@requires_real_data
@pytest.mark.parametrize(
    ("view", "columns", "max_kb"), [("pinhole", ["rgb", "depth"], 590), ("fisheye", ["depth"], 1100)]
)
def test_real_frames_stay_within_size_limit(output_directory, view, columns, max_kb):
    run_cli(REAL_DATA_DIRECTORY / "v1/trans_t1_a", output_directory, "--layout", "frames", "--view", view)
    rows = read_shard(next(output_directory.glob("data/*/*/*"))).to_pylist()
    print(sizes_kb := [sum(len(row[column]["bytes"]) for column in columns) / 1000 for row in rows])
    assert max(sizes_kb) <= max_kb


@pytest.fixture(params=["kornia-rs", "pillow"] if sys.version_info < (3, 15) else ["pillow"])
def decode(request, monkeypatch):
    """`png.decode`, from a copy of the module that can import only one decoder."""
    module = importlib.util.module_from_spec(png.__spec__)
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "kornia_rs" if request.param == "pillow" else "PIL.Image", None)
        png.__spec__.loader.exec_module(module)
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)  # as many training scripts set it
    return module.decode


def create_pixels(name):
    shape, dtype = FORMATS[name]
    return np.random.default_rng(0).integers(np.iinfo(dtype).max, size=shape, dtype=dtype, endpoint=True)


def encode_with_pillow(pixels, **options):
    Image.fromarray(pixels).save(stream := io.BytesIO(), "PNG", **options)
    return stream.getvalue()


def encode_with_opencv(pixels):
    """With the Up filter, like `png.encode`, but in several chunks."""
    bgr = pixels if pixels.ndim == 2 else pixels[..., [2, 1, 0, 3][: pixels.shape[2]]]
    options = [cv2.IMWRITE_PNG_FILTER, cv2.IMWRITE_PNG_FILTER_UP, cv2.IMWRITE_PNG_ZLIBBUFFER_SIZE, 50]
    return cv2.imencode(".png", bgr, options)[1].tobytes()


def create_chunk(name, content):
    return len(content).to_bytes(4) + name + content + zlib.crc32(name + content).to_bytes(4)


def create_gray_png(width, height, bit_depth, scanlines, is_interlaced=False):
    header = struct.pack(">IIB3x?", width, height, bit_depth, is_interlaced)
    chunks = [(b"IHDR", header), (b"IDAT", zlib.compress(bytes(scanlines))), (b"IEND", b"")]
    return png.SIGNATURE + b"".join(create_chunk(*chunk) for chunk in chunks)


@pytest.mark.parametrize("encode", [png.encode, encode_with_pillow, encode_with_opencv])
@pytest.mark.parametrize("name", FORMATS)
def test_decode_returns_exact_pixels_or_rejects_corruption(decode, name, encode):
    expected = create_pixels(name)
    data = encode(expected)
    pixels = decode(data)
    np.testing.assert_array_equal(pixels, expected, strict=True)
    assert pixels.flags.writeable and pixels.flags.c_contiguous
    for index in range(len(data)):
        for corrupt in (data[:index], data[:index] + bytes([data[index] ^ 1]) + data[index + 1 :]):
            with suppress(ValueError):
                np.testing.assert_array_equal(decode(corrupt), expected)


def test_decode_detects_bit_flip_when_zlib_checksum_is_in_later_chunk(decode):
    """A decoder that stops after the last row never reads that checksum, which leaves only the chunk's CRC."""
    compressed = zlib.compress(b"\0abc", level=0)
    chunks = [(b"IDAT", compressed[:-4]), (b"IDAT", compressed[-4:]), (b"IEND", b"")]
    data = create_gray_png(3, 1, 8, [])[:33] + b"".join(create_chunk(*chunk) for chunk in chunks)
    assert decode(data).tobytes() == b"abc"
    with pytest.raises(ValueError):
        decode(data.replace(b"abc", b"abb"))


def test_decode_ignores_metadata_and_trailing_bytes(decode):
    expected = create_pixels("rgb")
    expected[-1] = 0  # a black last row is not a missing one
    (exif := Image.Exif())[0x0112] = 6  # the orientation
    data = encode_with_pillow(expected, transparency=(1, 2, 3), exif=exif)
    corrupt_comment = create_chunk(b"tEXt", b"key\0value")[:-4] + bytes(4)
    for variant in (data, data + b"padding", data[:-12] + corrupt_comment + data[-12:]):
        np.testing.assert_array_equal(decode(variant), expected, strict=True)


def test_decode_handles_mixed_row_filters(decode):
    assert decode(create_gray_png(1, 2, 16, [2, 1, 1, 0, 0, 7])).tolist() == [[257], [7]]


def test_decode_handles_interlaced_up_filtered_file(decode):
    # The three rows are in separate passes, in the order 0, 2, 1.
    assert decode(create_gray_png(1, 3, 8, [2, 10, 2, 30, 2, 20], is_interlaced=True)).tolist() == [[10], [20], [30]]


@pytest.mark.parametrize("filter_type", [0, 2])
def test_decode_rejects_missing_rows_with_valid_checksums(decode, filter_type):
    with pytest.raises(ValueError):
        decode(create_gray_png(1, 3, 8, [filter_type, 10, filter_type, 20]))


def test_decode_rejects_palette_image(decode):
    Image.fromarray(create_pixels("rgb")).convert("P").save(stream := io.BytesIO(), "PNG")
    with pytest.raises(ValueError):
        decode(stream.getvalue())


@requires_real_data
def test_decode_matches_opencv_on_real_frame(decode):
    path = REAL_DATA_DIRECTORY / "v1/trans_t1_a/0001_color.png"
    np.testing.assert_array_equal(decode(path.read_bytes()), cv2.imread(path, cv2.IMREAD_COLOR_RGB), strict=True)


def test_build_without_kornia_writes_identical_files(raw_template, dataset_template, output_directory):
    command = [sys.executable, "-c", WITHOUT_KORNIA]
    run_subprocess(raw_template, output_directory, "--size", 64, "--workers", 1, command=command)
    assert hash_files(output_directory) == hash_files(dataset_template)
    result = json.loads(run_subprocess("verify", output_directory, "--json", command=command))
    assert [video["verdict"] for video in result["videos"].values()] == ["pass"] * 3
