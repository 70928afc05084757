"""Raw videos for benchmarks: distinct frames made from the real ones in C3VD_REAL_DATA, else from the demo."""

import io
import os
import shutil
import tempfile
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import cv2
import numpy as np

from c3vd_build.catalog.releases import V2
from c3vd_build.synthetic.writer import VIDEO_NAMES, write_raw_videos

cv2.utils.logging.setLogLevel(cv2.utils.logging.LOG_LEVEL_SILENT)
REAL_DATA_DIRECTORY = Path(os.environ["C3VD_REAL_DATA"]) if os.environ.get("C3VD_REAL_DATA") else None
FRAME_SOURCE = (
    "real frames" if REAL_DATA_DIRECTORY else "the demo's frames (set C3VD_REAL_DATA for real ones, which are slower)"
)
# These options reproduce the exact size of the real color files.
PNG_OPTIONS = [
    *(cv2.IMWRITE_PNG_COMPRESSION, 1),
    *(cv2.IMWRITE_PNG_STRATEGY, cv2.IMWRITE_PNG_STRATEGY_RLE),
    *(cv2.IMWRITE_PNG_FILTER, cv2.IMWRITE_PNG_ALL_FILTERS),
]
TIFF_OPTIONS = [cv2.IMWRITE_TIFF_COMPRESSION, cv2.IMWRITE_TIFF_COMPRESSION_NONE, cv2.IMWRITE_TIFF_ROWSPERSTRIP, 1080]


def get_frame_paths(frame):
    return f"rgb/{frame:04d}.png", f"depth/{frame:04d}_depth.tiff", f"occlusions/{frame:04d}_occlusion.png"


def load_source_frames(work_directory):
    if REAL_DATA_DIRECTORY:
        color_paths = sorted(REAL_DATA_DIRECTORY.glob("v1/*/*_color.png"))
        depth_paths = [path.with_name(f"{int(path.name.split('_')[0]):04d}_depth.tiff") for path in color_paths]
        paths = [
            (*pair, REAL_DATA_DIRECTORY / "v1/sample_occlusion.png")
            for pair in zip(color_paths, depth_paths, strict=True)
        ]
    else:
        write_raw_videos(work_directory / "demo", frame_count=4)
        paths = [
            [work_directory / "demo" / video / name for name in get_frame_paths(n)]
            for video in VIDEO_NAMES
            for n in range(4)
        ]
    return [[cv2.imread(str(path), cv2.IMREAD_UNCHANGED) for path in frame] for frame in paths]


def format_poses(frame_count):
    """Return a pose file that does not match the depth, so a build needs --trust-poses."""
    return "".join(f"1,0,0,0,0,1,0,0,0,0,1,0,50,40,{-100 + 0.3 * frame:g},1\n" for frame in range(frame_count))


def write_video(directory, sources, frame_count, offset=0):
    """Write a raw video whose frames are distinct shifts of `sources`, encoded like the real files."""

    def write(frame):
        cycle, index = divmod(frame + offset, len(sources))
        for name, image in zip(get_frame_paths(frame), sources[index], strict=True):
            (directory / name).parent.mkdir(parents=True, exist_ok=True)
            shifted = np.roll(image, (cycle % 7, cycle // 7), axis=(0, 1))
            cv2.imwrite(str(directory / name), shifted, TIFF_OPTIONS if name.endswith(".tiff") else PNG_OPTIONS)

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(write, range(frame_count)))
    (directory / "pose.txt").write_text(format_poses(frame_count))


def write_tiny_video(directory):
    """Write a raw video of 200 frames of 54 x 44 px, with its calibration."""
    with tempfile.TemporaryDirectory() as scratch_directory:
        write_raw_videos(Path(scratch_directory), V2.lens.resized(54, 44), frame_count=200)
        shutil.move(Path(scratch_directory, VIDEO_NAMES[0]), directory)
        shutil.move(Path(scratch_directory, "camera_intrinsics.txt"), directory)


def link_video(directory, original, frame_count):
    """Create a raw video of any length from hard links that cycle through the frames of `original`."""
    available_count = len(list((original / "rgb").iterdir()))
    for frame in range(frame_count):
        for name, target in zip(get_frame_paths(frame), get_frame_paths(frame % available_count), strict=True):
            (directory / name).parent.mkdir(parents=True, exist_ok=True)
            os.link(original / target, directory / name)
    (directory / "pose.txt").write_text(format_poses(frame_count))


def write_zip(directory, path, *, with_unused=False, interleaved=False):
    """Zip a raw video. `with_unused` adds normals and optical flow files of about the real size."""
    path.parent.mkdir(parents=True, exist_ok=True)
    members = {file.relative_to(directory).as_posix(): file for file in directory.rglob("*.*")}
    for frame in range(len(members) // 3 if with_unused else 0):
        members |= dict.fromkeys([f"normals/{frame:04d}_normals.tiff", f"optical_flow/{frame:04d}_flow.tiff"])
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name in sorted(members, key=lambda name: Path(name).name if interleaved else name):
            if members[name]:
                archive.write(members[name], name)
            else:
                archive.writestr(name, bytes(3_500_000), zipfile.ZIP_STORED)


def write_release_listing(raw, frame_counts):
    """Write zips with the release's names and member counts, and one byte per image, which suffices for a dry run."""
    raw.mkdir(parents=True, exist_ok=True)
    unused = ("normals/{:04d}_normals.tiff", "optical_flow/{:04d}_flow.tiff", "diffuse/{:04d}_diffuse.png")
    for name, frame_count in frame_counts.items():
        with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
            for frame in range(frame_count):
                for member in (*get_frame_paths(frame), *(pattern.format(frame) for pattern in unused)):
                    archive.writestr(member, b"x")
            archive.writestr("pose.txt", format_poses(frame_count))
        (raw / f"{name}.zip").write_bytes(buffer.getvalue())


def encode_as_published(data):
    """Re-encode a PNG with OpenCV's defaults, as the published converter does."""
    return cv2.imencode(".png", cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_UNCHANGED))[1].tobytes()


def create_once(path, create):
    """Call `create(path)` unless `path` exists, and return `path`. An interrupted call leaves no partial result."""
    if not path.exists():
        partial = path.with_name(f"{path.name}.partial")
        shutil.rmtree(partial, ignore_errors=True)
        create(partial)
        partial.rename(path)
    return path
