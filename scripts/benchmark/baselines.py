"""The baseline converters. They do not import c3vd_build.

    python scripts/benchmark/baselines.py recipe|pool|decode RAW OUT

recipe  The published converter's method: unzip, one process, each frame converted again for each of its rows.
pool    A careful script: the same calls, but zips read without extraction, each frame once, one process per core.
decode  Only reads and decodes the input, on all cores with the fastest libraries: a lower bound for any converter.
"""

import io
import multiprocessing
import os
import shutil
import struct
import sys
import zipfile
from functools import cache
from pathlib import Path

import cv2
import numpy as np

SIZE_PX, FOV_DEGREES, SHARD_ROWS = 512, 89, 50
FOCAL_PX = SIZE_PX / 2 / np.tan(np.radians(FOV_DEGREES / 2))
cv2.utils.logging.setLogLevel(cv2.utils.logging.LOG_LEVEL_SILENT)


@cache
def compute_remap_tables():
    y, x = (np.mgrid[:SIZE_PX, :SIZE_PX] - (SIZE_PX - 1) / 2) / FOCAL_PX
    radii = np.arange(900.0)
    angles = np.arctan2(radii, np.polyval([-2.1638e-10, -2.6944e-07, -5.92506e-4, 0, 767.7337], radii))
    scale = np.interp(np.arctan(np.hypot(x, y)), angles, radii) / np.hypot(x, y)
    return (x * scale + 677.739).astype(np.float32), (y * scale + 543.058).astype(np.float32)


def create_file_reader(video):
    return zipfile.ZipFile(video).read if video.is_file() else lambda name: (video / name).read_bytes()


def convert_image(data, interpolation):
    image = cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_UNCHANGED)
    return {
        "bytes": cv2.imencode(".png", cv2.remap(image, *compute_remap_tables(), interpolation))[1].tobytes(),
        "path": None,
    }


def write_shard(video, centers, output_directory, cache_frames):
    import pyarrow as pa
    import pyarrow.parquet as pq

    read_file = create_file_reader(video)
    poses = np.loadtxt(read_file("pose.txt").decode().splitlines(), delimiter=",").reshape(-1, 4, 4).transpose(0, 2, 1)

    def convert_color(frame):
        return convert_image(read_file(f"rgb/{frame:04d}.png"), cv2.INTER_LINEAR)

    if cache_frames:
        convert_color = cache(convert_color)
    rows = [
        {
            "sequence": video.stem,
            "frame_idx": frame,
            "rgb_prev": convert_color(frame - 1),
            "rgb_curr": convert_color(frame),
            "rgb_next": convert_color(frame + 1),
            "depth": convert_image(read_file(f"depth/{frame:04d}_depth.tiff"), cv2.INTER_NEAREST),
            "occlusion": convert_image(read_file(f"occlusions/{frame:04d}_occlusion.png"), cv2.INTER_NEAREST),
            "pose_curr2prev": (np.linalg.inv(poses[frame - 1]) @ poses[frame]).ravel().tolist(),
            "pose_curr2next": (np.linalg.inv(poses[frame + 1]) @ poses[frame]).ravel().tolist(),
        }
        for frame in centers
    ]
    pq.write_table(pa.Table.from_pylist(rows), output_directory / f"{video.stem}-{centers[0]}.parquet")


def decode_only(video, frames):
    import deflate

    try:
        from kornia_rs.image import Image

        decode_png = Image.decode
    except ModuleNotFoundError:  # Python 3.15
        from PIL import Image

        def decode_png(data, mode):
            return Image.open(io.BytesIO(data)).load()

    def inflate_member(name):
        entry = archive.getinfo(name)
        archive.fp.seek(entry.header_offset + 26)
        archive.fp.seek(sum(struct.unpack("<HH", archive.fp.read(4))), os.SEEK_CUR)
        return bytes(deflate.deflate_decompress(archive.fp.read(entry.compress_size), entry.file_size))

    archive = zipfile.ZipFile(video) if video.is_file() else None
    read_file = inflate_member if archive else create_file_reader(video)
    for frame in frames:
        decode_png(read_file(f"rgb/{frame:04d}.png"), "RGB")
        decode_png(read_file(f"occlusions/{frame:04d}_occlusion.png"), "L")
        cv2.imdecode(np.frombuffer(read_file(f"depth/{frame:04d}_depth.tiff"), np.uint8), cv2.IMREAD_UNCHANGED)


def split_into_shards(video):
    centers = range(1, len(create_file_reader(video)("pose.txt").splitlines()) - 1)
    return [centers[start : start + SHARD_ROWS] for start in range(0, len(centers), SHARD_ROWS)]


def main(mode, raw_directory, output_directory):
    output_directory.mkdir(parents=True)
    videos = sorted(raw_directory.glob("c*_v*"))
    if mode == "recipe":
        for video in videos:
            directory = video
            if video.is_file():
                shutil.unpack_archive(video, directory := output_directory / video.stem)
            for centers in split_into_shards(directory):
                write_shard(directory, centers, output_directory, cache_frames=False)
            if video.is_file():
                shutil.rmtree(directory)
        return
    jobs = [(video, centers) for video in videos for centers in split_into_shards(video)]
    # Under the default start method, forkserver, this baseline would import its libraries twice.
    with multiprocessing.get_context("fork").Pool(initializer=cv2.setNumThreads, initargs=(1,)) as pool:
        if mode == "pool":
            pool.starmap(write_shard, [(*job, output_directory, True) for job in jobs], chunksize=1)
        else:
            pool.starmap(decode_only, jobs, chunksize=1)


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]), Path(sys.argv[3]))
