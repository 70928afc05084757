"""Benchmarks of the loaders, against `load_dataset` on the same pixels in the published converter's PNGs."""

import json
import os
import statistics
import sys
import time
from dataclasses import asdict
from functools import lru_cache, partial

import cv2
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from benchmark import inputs
from benchmark.harness import BENCHMARK_VIDEOS, ENVIRONMENT, list_linked_video_names, time_build, time_command
from c3vd_build import ClipDataset, FrameDataset, TripletDataset, augment, flip
from c3vd_build.catalog.releases import V2
from c3vd_build.catalog.videos import list_published_videos
from c3vd_build.synthetic.colon import cast_rays, compute_camera_pose

LOADERS = ("FrameDataset", "ClipDataset", "TripletDataset")
DERIVED_COLUMNS = ["rgb_curr", "depth", "normals", "flow_prev", "covisible_prev"]
OPEN_DATASET_CODE = "import sys, c3vd_build; dataset = getattr(c3vd_build, sys.argv[1])(sys.argv[2], None)"
OPEN_BY_COVISIBILITY_CODE = (
    "import sys, c3vd_build; c3vd_build.ClipDataset(sys.argv[1], length=2, covisibility=(0.3, float(sys.argv[2])))"
)
ITEM_COUNT = 150
LINKED_VIDEO_COUNT = 100


def measure_against_load_dataset(benchmark):
    os.environ |= {
        "HF_HUB_OFFLINE": "1",
        "HF_HOME": str(benchmark.reset_scratch_path("home")),
        "HF_DATASETS_DISABLE_PROGRESS_BARS": "1",
    }
    os.environ |= {"HF_UPDATE_DOWNLOAD_COUNTS": "0"}
    triplets, frames, fisheye = (benchmark.reset_scratch_path(name) for name in ("triplets", "frames", "fisheye"))
    time_build(benchmark.raw_directory, triplets)
    time_build(benchmark.raw_directory, frames, "--layout", "frames")
    time_build(
        benchmark.raw_directory, fisheye, "--layout", "frames", "--view", "fisheye", "--include", BENCHMARK_VIDEOS[0]
    )
    create_baseline, frame_columns = partial(_LoadDatasetBaseline, benchmark), ["rgb", "depth", "occlusion"]
    _compare_loaders(
        benchmark,
        create_baseline(triplets, ["rgb_prev", "rgb_curr", "rgb_next", "depth", "occlusion"]),
        {"TripletDataset": TripletDataset(triplets), "TripletDataset, frames layout": TripletDataset(frames)},
    )
    _compare_loaders(benchmark, create_baseline(frames, frame_columns), {"FrameDataset": FrameDataset(frames)})
    rgb_and_depth = ["rgb", "depth"]
    _compare_loaders(
        benchmark,
        create_baseline(frames, rgb_and_depth),
        {"FrameDataset, rgb and depth": FrameDataset(frames, columns=rgb_and_depth)},
    )
    _compare_loaders(
        benchmark, create_baseline(fisheye, frame_columns), {"FrameDataset, fisheye": FrameDataset(fisheye)}
    )
    others = {
        "TripletDataset, stride=10, size=256": TripletDataset(triplets, stride=10, size=256),
        "TripletDataset, derived columns": TripletDataset(triplets, columns=DERIVED_COLUMNS),
        "ClipDataset, length=8": ClipDataset(frames),
    }
    _compare_loaders(benchmark, None, others)
    _compare_sizes(frames)

    for label, item in (("frame", FrameDataset(frames)[0]), ("triplet", TripletDataset(triplets)[0])):
        augment_ms = 1000 / _measure_calls_per_second(
            partial(augment, item, zoom=1.2, shift_px=(5, 0)), range(ITEM_COUNT)
        )
        flip_ms = 1000 / _measure_calls_per_second(flip, [item] * ITEM_COUNT)
        print(f"  a {label}: augment {augment_ms:.1f} ms, flip {flip_ms:.1f} ms")


def _compare_sizes(frames):
    """Print the time of a resized frame relative to one as stored. The loaders alternate, so that drift cancels."""
    loaders = {size: FrameDataset(frames, size=size) for size in (None, 518, (320, 256))}
    rates = {size: [] for size in loaders}
    for start in range(0, len(loaders[None]) - 10, 10):
        for size, loader in loaders.items():
            rates[size].append(_measure_calls_per_second(loader.__getitem__, range(start, start + 10)))
    for size in list(loaders)[1:]:
        print(f"  a frame with size={size}: {np.median(np.divide(rates[None], rates[size])):.2f}x the time as stored")


def _compare_loaders(benchmark, baseline, loaders):
    readers = ({"load_dataset": baseline} if baseline else {}) | loaders
    rates = {name: {"shuffled": [], "in order": []} for name in readers}
    for seed in range(benchmark.repeat_count):
        for name, reader in readers.items():
            orders = {"shuffled": np.random.default_rng(seed).permutation(len(reader)), "in order": range(len(reader))}
            for label, order in orders.items():
                rates[name][label].append(
                    _measure_calls_per_second(reader.__getitem__, list(map(int, order[:ITEM_COUNT])))
                )
    for name, rates_by_order in rates.items():
        cells = []
        for label, measured_rates in rates_by_order.items():
            ratio = f"{np.median(np.divide(measured_rates, rates['load_dataset'][label])):4.1f}x" if baseline else ""
            cells.append(f"{statistics.median(measured_rates):6.1f} items/s {label} {ratio:5}")
        print(f"  {name:40}", *cells, flush=True)


def _measure_calls_per_second(function, arguments):
    started = time.perf_counter()
    for argument in arguments:
        function(argument)
    return len(arguments) / (time.perf_counter() - started)


class _LoadDatasetBaseline:
    def __init__(self, benchmark, out, images):
        import datasets  # only after the environment is set

        directory = inputs.create_once(
            benchmark.work_directory / f"published-{out.name}", partial(_write_as_published, out)
        )
        rows = datasets.load_dataset("parquet", data_files=str(directory / "*.parquet"), split="train")
        unused = [
            name
            for name, feature in rows.features.items()
            if isinstance(feature, datasets.Image) and name not in images
        ]
        self._rows, self._images = rows.remove_columns(unused), images

    def __len__(self):
        return len(self._rows)

    def __getitem__(self, index):
        row = self._rows[index]
        return [np.array(row[name]) for name in self._images]


def _write_as_published(out, directory):
    directory.mkdir()
    encode = lru_cache(16)(inputs.encode_as_published)
    for index, path in enumerate(sorted(out.glob("data/*/*/*.parquet"))):
        table = pq.ParquetFile(path).read()
        rows = table.to_pylist()
        for image in (value for row in rows for value in row.values() if isinstance(value, dict)):
            image["bytes"] = encode(image["bytes"])
        pq.write_table(pa.Table.from_pylist(rows, table.schema), directory / f"{index:05d}.parquet")


def time_epoch(loader, out):
    return time_command(sys.executable, "-c", f"{OPEN_DATASET_CODE}\nfor item in dataset: pass", loader, out)


def measure_open_time(benchmark):
    """Time opening a dataset with the release's video, frame and shard counts. The image size has no effect."""

    def build(path):
        inputs.write_tiny_video(tiny := benchmark.reset_scratch_path("tiny"))
        raw = benchmark.reset_scratch_path("tiny-raw")
        for video in list_published_videos():
            if video.release is V2 and video.category == "registered":
                inputs.link_video(raw / video.name, tiny, video.published_frame_count * benchmark.frame_count // 200)
        time_build(raw, path, "--size", 16, "--intrinsics", tiny / "camera_intrinsics.txt")

    out = inputs.create_once(benchmark.work_directory / "release-sized", build)
    for loader in LOADERS:
        benchmark.measure(
            f"{loader}: first item",
            partial(time_command, sys.executable, "-c", f"{OPEN_DATASET_CODE}; dataset[0]", loader, out),
        )
    every_shard = f"{OPEN_DATASET_CODE}; dataset[::32]"
    label = "every 32nd triplet, as a new worker"
    benchmark.measure(label, partial(time_command, sys.executable, "-c", every_shard, "TripletDataset", out))
    _measure_covisibility_search(benchmark)


def _measure_covisibility_search(benchmark):
    """Time opening clips by covisibility, by default of 30,000 frames at 512 px, without and with the cache."""
    frame_count = benchmark.frame_count * 3 // 2

    def build(path):
        _write_slow_video(raw := benchmark.reset_scratch_path("slow-raw"), frame_count)
        time_build(raw, path, "--layout", "frames", "--intrinsics", raw / "camera_intrinsics.txt")
        _link_video_copies(path)

    out = inputs.create_once(benchmark.work_directory / "slow-videos", build)
    for high in (0.7, 0.4):  # a lower bound takes longer to reach
        environment = ENVIRONMENT | {"XDG_CACHE_HOME": str(benchmark.reset_scratch_path("cache"))}
        open_clips = partial(time_command, sys.executable, "-c", OPEN_BY_COVISIBILITY_CODE, out, high, env=environment)
        label = f"covisibility <= {high}, {LINKED_VIDEO_COUNT * frame_count} frames"
        benchmark.measure(f"{label}: first", open_clips, repeat_count=1)
        benchmark.measure(f"{label}: cached", open_clips)


def _write_slow_video(raw, frame_count):
    """Render the demo's scene at 0.11 mm per frame, as in slow real videos, where the search has the most pairs."""
    lens = V2.lens.resized(450, 360)
    rays = np.array(lens.rays(*np.meshgrid(np.arange(lens.width), np.arange(lens.height))), np.float32)
    poses = [compute_camera_pose(0, frame / 8) for frame in range(frame_count)]
    directory = raw / BENCHMARK_VIDEOS[0]
    for frame, pose in enumerate(poses):
        hits = cast_rays(*rays, pose)
        depth_codes = (hits.depth_mm * 655.35).round().clip(0, 65535).astype(np.uint16)
        color_path, depth_path, _ = (directory / name for name in inputs.get_frame_paths(frame))
        for path, image in ((color_path, hits.rgb), (depth_path, depth_codes)):
            path.parent.mkdir(parents=True, exist_ok=True)
            cv2.imwrite(str(path), image)
    np.savetxt(directory / "pose.txt", [pose.T.ravel() for pose in poses], delimiter=",")
    (raw / "camera_intrinsics.txt").write_text("".join(f"{key} = {value}\n" for key, value in asdict(lens).items()))


def _link_video_copies(out):
    """Replace the only video of a dataset with hard-linked copies. Only the loaders accept the result."""
    manifest = json.loads((out / "manifest.json").read_text())
    ((original_name, entry),) = manifest["videos"].items()
    manifest["videos"] = {}
    for name in list_linked_video_names(LINKED_VIDEO_COUNT):
        manifest["videos"][name] = json.loads(json.dumps(entry).replace(original_name, name))
        for file in (*entry["shards"], entry["trajectory"]):
            link_path = out / file["path"].replace(original_name, name)
            link_path.parent.mkdir(exist_ok=True)
            link_path.hardlink_to(out / file["path"])
    for key in ("videos", "rows", "bytes"):
        manifest["splits"]["train"][key] *= LINKED_VIDEO_COUNT
    (out / "manifest.json").write_text(json.dumps(manifest))
