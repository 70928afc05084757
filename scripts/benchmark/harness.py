"""The shared benchmark inputs, and the timing of a process."""

import os
import resource
import shutil
import statistics
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import psutil

from benchmark import inputs
from benchmark.inputs import create_once

BENCHMARK_VIDEOS = ["c1_cecum_t1_v1", "c1_cecum_t2_v1"]
CLI_COMMAND = [sys.executable, "-m", "c3vd_build"]
# Users have cached bytecode, so the benchmark must too.
ENVIRONMENT = {key: value for key, value in os.environ.items() if key != "PYTHONDONTWRITEBYTECODE"}


class Measurement(NamedTuple):
    seconds: float
    user_seconds: float  # user-mode CPU time, summed over its processes
    kernel_seconds: float
    largest_process_mb: float
    all_processes_mb: float
    output: str

    @property
    def cpu_seconds(self):
        return self.user_seconds + self.kernel_seconds


class Benchmark:
    """Creates inputs on first use and caches them in `work_directory`. Timed commands write to scratch paths."""

    def __init__(self, work_directory, repeat_count, frame_count):
        self.work_directory = work_directory
        self.repeat_count = repeat_count
        self.frame_count = frame_count
        self.row_count = len(BENCHMARK_VIDEOS) * (frame_count - 2)
        self._scratch = work_directory / "scratch"
        self.output_directory = self._scratch / "out"
        self.clear()

    @cached_property
    def raw_directory(self):
        def write(path):
            sources = inputs.load_source_frames(self.reset_scratch_path("sources"))
            for index, name in enumerate(BENCHMARK_VIDEOS):
                inputs.write_video(path / name, sources, self.frame_count, offset=index * self.frame_count)

        return create_once(self.work_directory / "folders", write)

    @cached_property
    def zip_directory(self):
        return create_once(self.work_directory / "zips", self.write_zips)

    def write_zips(self, path, **layout):
        raw_directory = self.raw_directory
        with ThreadPoolExecutor() as pool:
            list(
                pool.map(
                    lambda name: inputs.write_zip(raw_directory / name, path / f"{name}.zip", **layout),
                    BENCHMARK_VIDEOS,
                )
            )

    def link_raw_videos(self, video_count, frame_count):
        """Return a directory of `video_count` raw videos, whose `frame_count` frames are hard links."""

        def link(path):
            for name in list_linked_video_names(video_count):
                inputs.link_video(path / name, self.raw_directory / BENCHMARK_VIDEOS[0], frame_count)

        return create_once(self.work_directory / f"{video_count}x{frame_count}", link)

    def link_zips(self, video_count):
        def link(path):
            path.mkdir()
            for index, name in enumerate(list_linked_video_names(video_count)):
                os.link(
                    self.zip_directory / f"{BENCHMARK_VIDEOS[index % len(BENCHMARK_VIDEOS)]}.zip", path / f"{name}.zip"
                )

        return create_once(self.work_directory / f"{video_count}-zips", link)

    def reset_scratch_path(self, name="out"):
        shutil.rmtree(self._scratch / name, ignore_errors=True)
        return self._scratch / name

    def clear(self):
        self.reset_scratch_path("").mkdir(parents=True)

    def measure(self, label, measure_once, repeat_count=None):
        """Call `measure_once` repeatedly, and print and return the median measurement."""
        runs = sorted(measure_once() for _ in range(repeat_count or self.repeat_count))
        run = runs[len(runs) // 2]
        memory = f"{run.largest_process_mb:.0f} MB largest process, {run.all_processes_mb:.0f} MB in all"
        times = f"{run.seconds:7.2f} s {run.user_seconds:7.2f} s user {run.kernel_seconds:6.2f} s kernel"
        print(f"  {label:44} {times}   {memory if run.all_processes_mb else ''}", flush=True)
        return run


def list_linked_video_names(video_count):
    return [f"c1_cecum_t1_v{index + 10}" for index in range(video_count)]


def time_build(source, out, *options):
    return time_command(*CLI_COMMAND, source, out, "--trust-poses", *options)


def time_command(*command, env=ENVIRONMENT):
    os.sync()  # so that the previous command's pending writes are not timed
    peaks, finished = {}, threading.Event()

    def record_peak_memory():
        while not finished.wait(0.2):
            with suppress(psutil.Error, OSError, IndexError):
                for child in (process, *process.children(recursive=True)):
                    status = Path(f"/proc/{child.pid}/status").read_text()
                    peaks[child.pid] = int(status.split("VmHWM:")[1].split()[0]) / 1000

    started, before = time.perf_counter(), resource.getrusage(resource.RUSAGE_CHILDREN)
    process = psutil.Popen(list(map(str, command)), env=env, stdout=subprocess.PIPE, stderr=subprocess.PIPE)
    threading.Thread(target=record_peak_memory).start()
    output, errors = (data.decode() for data in process.communicate())
    seconds = time.perf_counter() - started
    finished.set()
    if process.returncode:
        sys.exit(f"{command} failed:\n{output}{errors}")
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    user_seconds, kernel_seconds = after.ru_utime - before.ru_utime, after.ru_stime - before.ru_stime
    return Measurement(
        seconds, user_seconds, kernel_seconds, max(peaks.values(), default=0), sum(peaks.values()), output
    )


def warm_page_cache(directory):
    """Read every file under `directory`, so that all timed commands find it in the page cache."""
    for path in filter(Path.is_file, directory.rglob("*.*")):
        with path.open("rb") as stream:
            while stream.read(1 << 22):
                pass
    return directory


def sum_file_sizes(directory, pattern="*.parquet"):
    return sum(path.stat().st_size for path in directory.rglob(pattern) if path.is_file())


def compute_median_ratio(runs, other_runs):
    return statistics.median(a.seconds / b.seconds for a, b in zip(runs, other_runs, strict=True))
