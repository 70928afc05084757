"""Read and modify datasets and raw videos without the package's own readers."""

import hashlib
import io
import json
import zipfile

import numpy as np
import pyarrow.parquet as pq
from PIL import Image

from support.constants import TRAIN_VIDEO


def read_manifest(dataset_directory):
    return json.loads((dataset_directory / "manifest.json").read_text())


def read_shard(path):
    """Read a Parquet file as a pyarrow table."""
    with path.open("rb") as stream:
        return pq.ParquetFile(stream).read()


def read_rows(dataset_directory, video="*", directories=("data",)):
    """Read the rows of the videos that match the glob `video`, as dicts with Pillow images."""
    rows = []
    for directory in directories:
        for path in sorted(dataset_directory.glob(f"{directory}/*/{video}/*.parquet")):
            rows.extend(_decode_images(row) for row in read_shard(path).to_pylist())
    return rows


def _decode_images(row):
    return {
        column: Image.open(io.BytesIO(value["bytes"])) if isinstance(value, dict) else value
        for column, value in row.items()
    }


def read_frame_indices(dataset_directory, video=TRAIN_VIDEO):
    """Read the `frame_idx` column of `video`. For a triplet, it is the index of the center frame."""
    return [row["frame_idx"] for row in read_rows(dataset_directory, video)]


def hash_files(directory, pattern="**/*"):
    """Map the relative path of each file that matches `pattern` to its SHA-256. Skip .c3vd-build/."""
    paths = [path for path in directory.glob(pattern) if path.is_file() and ".c3vd-build" not in path.parts]
    return {path.relative_to(directory).as_posix(): hashlib.sha256(path.read_bytes()).hexdigest() for path in paths}


def stat_files(directory, pattern="**/*"):
    """Map each file that matches `pattern` to its inode and mtime, to detect a rewrite with identical content."""
    return {path: (path.stat().st_ino, path.stat().st_mtime_ns) for path in directory.glob(pattern) if path.is_file()}


def zip_directory(directory, zip_path, prefix="", compression=zipfile.ZIP_DEFLATED):
    """Archive the contents of `directory`, with `prefix` before each member name, and return `zip_path`."""
    zip_path.parent.mkdir(parents=True, exist_ok=True)
    with zipfile.ZipFile(zip_path, "w", compression, compresslevel=1) as archive:
        for path in sorted(directory.rglob("*")):
            archive.write(path, prefix + path.relative_to(directory).as_posix())
    return zip_path


def read_raw_poses(video_directory):
    """Read pose.txt as (N, 4, 4) camera-to-world matrices in millimetres."""
    column_major = np.loadtxt(video_directory / "pose.txt", delimiter=",").reshape(-1, 4, 4)
    return column_major.transpose(0, 2, 1).copy()


def write_raw_poses(video_directory, poses):
    """Write (N, 4, 4) camera-to-world matrices in millimetres to pose.txt."""
    column_major = np.transpose(poses, (0, 2, 1)).reshape(-1, 16)
    np.savetxt(video_directory / "pose.txt", column_major, fmt="%.9g", delimiter=",")


def flip_bit(path, offset=None):
    """Flip the lowest bit of the byte at `offset`, by default the file's middle byte."""
    data = bytearray(path.read_bytes())
    if offset is None:
        offset = len(data) // 2
    data[offset] ^= 1
    path.write_bytes(data)


def read_video_splits(dataset_directory):
    """Return each video's split, from the directory names."""
    return {path.name: path.parent.name for path in dataset_directory.glob("data/*/*")}
