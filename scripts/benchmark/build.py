"""Benchmarks of the build, and of the commands that read its output."""

import statistics
import sys
from functools import partial
from pathlib import Path

from benchmark import inputs
from benchmark.evaluation import time_scorer, write_predictions, write_renders
from benchmark.harness import (
    BENCHMARK_VIDEOS,
    CLI_COMMAND,
    compute_median_ratio,
    list_linked_video_names,
    sum_file_sizes,
    time_build,
    time_command,
    warm_page_cache,
)
from benchmark.loaders import LOADERS, time_epoch
from c3vd_build.catalog.videos import list_published_videos
from c3vd_build.exporters import FORMATS

BASELINE_COMMAND = [sys.executable, Path(__file__).with_name("baselines.py")]
BUILD_OPTIONS = [
    ["--include", BENCHMARK_VIDEOS[0]],
    ["--stride", 10],
    ["--size", 128],
    ["--size", 1024],
    ["--fov", 120],
    ["--config", "self-supervised"],
]


def measure_against_baselines(benchmark):
    for raw in (benchmark.raw_directory, benchmark.zip_directory):
        _compare_builds(benchmark, raw, benchmark.row_count, ("recipe", "pool", "decode"))


def measure_long_build(benchmark):
    _compare_builds(
        benchmark, benchmark.link_raw_videos(8, benchmark.frame_count), 8 * (benchmark.frame_count - 2), ("pool",)
    )


def _compare_builds(benchmark, raw, row_count, baselines):
    runs, sizes = {name: [] for name in ("ours", *baselines)}, {}
    for _ in range(benchmark.repeat_count):
        for name, measurements in runs.items():
            # Each command's output is deleted immediately before it runs. In a virtual machine, memory that has been
            # free for some seconds is slow to reuse, which would penalize only the command that follows `decode`.
            warm_page_cache(raw)
            out = benchmark.reset_scratch_path(f"out-{name}")
            measurements.append(
                time_build(raw, out) if name == "ours" else time_command(*BASELINE_COMMAND, name, raw, out)
            )
            sizes[name] = sum_file_sizes(out)
    for name, measurements in runs.items():
        run = statistics.median_high(measurements)
        print(
            f"  {raw.name:8}{name:7}{run.seconds:6.2f} s {row_count / run.seconds:6.1f} rows/s "
            f"{compute_median_ratio(measurements, runs['ours']):6.2f}x our time {run.user_seconds:6.1f} s user "
            f"{run.kernel_seconds:5.1f} s kernel {sizes[name] / 1e6:5.0f} MB of shards "
            f"{run.largest_process_mb:5.0f} MB largest process"
        )


def measure_commands(benchmark):
    def measure_build(*options):
        label = " ".join(map(str, ["build", *options]))
        benchmark.measure(
            label,
            lambda: time_build(warm_page_cache(benchmark.raw_directory), benchmark.reset_scratch_path(), *options),
        )

    benchmark.measure("--help", lambda: time_command(*CLI_COMMAND, "--help"))
    benchmark.measure("demo", lambda: time_command(*CLI_COMMAND, "demo", benchmark.reset_scratch_path()))
    for options in BUILD_OPTIONS:
        measure_build(*options)
    for view in ("pinhole", "fisheye"):
        for layout in ("triplets", "frames"):
            options = ["--view", view, "--layout", layout]
            measure_build(*options)
            print(f"  {sum_file_sizes(benchmark.output_directory) / 1e6:.0f} MB of shards")
            _measure_after_build(benchmark, benchmark.raw_directory, options, benchmark.repeat_count)
    frame_counts = {video.name: video.published_frame_count for video in list_published_videos()}
    release = inputs.create_once(
        benchmark.work_directory / "release", lambda path: inputs.write_release_listing(path, frame_counts)
    )
    benchmark.measure(
        "--dry-run on the release's zips",
        lambda: time_command(*CLI_COMMAND, release, benchmark.reset_scratch_path(), "--dry-run"),
    )


def measure_scaling(benchmark):
    """Time each command and loader at two input sizes, a factor of 10 apart. At 200 frames, this writes 20 GB."""
    video_count, frame_count = benchmark.frame_count // 2, 7 * benchmark.frame_count // 2
    for sizes in (((video_count, 10), (10 * video_count, 10)), ((2, frame_count), (2, 10 * frame_count))):
        small, large = (_measure_all_commands(benchmark, *size) for size in sizes)
        print("  ten times the input takes")
        for label, run in small.items():
            print(
                f"  {label:44} {large[label].cpu_seconds / run.cpu_seconds:5.1f}x the CPU time, "
                f"{large[label].user_seconds / run.user_seconds:5.1f}x in user mode"
            )


def _measure_all_commands(benchmark, video_count, frame_count):
    print(f"  {video_count} videos x {frame_count} frames")
    raw, out = benchmark.link_raw_videos(video_count, frame_count), benchmark.reset_scratch_path()
    runs = {"build": benchmark.measure("build", lambda: time_build(raw, out), 1)} | _measure_after_build(
        benchmark, raw, [], 1
    )
    write_predictions(out, predictions := benchmark.reset_scratch_path("predictions"))
    steps = {f"{loader}, an epoch in order": partial(time_epoch, loader, out) for loader in LOADERS}
    steps["evaluate"] = lambda: time_command(*CLI_COMMAND, "evaluate", out, predictions, "--split", "train")
    steps["Scorer"] = partial(time_scorer, out, predictions)
    write_renders(out, renders := benchmark.reset_scratch_path("renders"))
    steps["evaluate --held-out"] = partial(
        time_command, *CLI_COMMAND, "evaluate", out, renders, "--split", "train", "--held-out", "7::8"
    )
    steps["a change of layout"] = lambda: time_build(out, benchmark.reset_scratch_path("derived"), "--layout", "frames")
    steps["remove one video"] = lambda: time_command(*CLI_COMMAND, "remove", out, list_linked_video_names(1)[0])
    runs |= {label: benchmark.measure(label, step, 1) for label, step in steps.items()}
    benchmark.clear()
    return runs


def _measure_after_build(benchmark, raw, options, repeat_count):
    def time_export(name):
        return time_command(
            *CLI_COMMAND, "export", benchmark.output_directory, benchmark.reset_scratch_path("scenes"), "--format", name
        )

    steps = {"rerun with nothing to do": partial(time_build, raw, benchmark.output_directory, *options)}
    steps |= {
        command: partial(time_command, *CLI_COMMAND, command, benchmark.output_directory)
        for command in ("info", "verify", "preview")
    }
    steps |= {f"export {name}": partial(time_export, name) for name in FORMATS if "fisheye" not in options}
    runs = {label: benchmark.measure(label, step, repeat_count) for label, step in steps.items()}
    benchmark.reset_scratch_path("scenes")
    return runs
