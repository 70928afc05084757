"""Time whole processes, one at a time, and print the figures of docs/performance.md.

    python scripts/benchmark [PART ...] [--work DIR] [--repeats N] [--frames N]

Requires the dev extra and Linux. `--work` caches the inputs for the next run, and `--frames` scales all of them.
"""

import argparse
import os
import sys
import tempfile
from pathlib import Path


def main():
    root = Path(__file__).resolve().parents[2]
    sys.path[:1] = [str(root / "scripts"), str(root / "tests")]  # this package, and the tests' fake servers
    from benchmark import build, derive, evaluation, inputs, loaders, remote
    from benchmark.harness import BENCHMARK_VIDEOS, Benchmark

    parts = {
        "build": build.measure_against_baselines,
        "long": build.measure_long_build,
        "derive": derive.measure_derived_builds,
        "loading": loaders.measure_against_load_dataset,
        "opening": loaders.measure_open_time,
        "scoring": evaluation.measure_against_reference_loop,
        "images": evaluation.measure_image_scoring,
        "surface": evaluation.measure_surface_scoring,
        "commands": build.measure_commands,
        "scale": build.measure_scaling,
        "archive": remote.measure_archive_build,
        "hub": remote.measure_hub_push,
    }
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", default=["build"], help=f"any of {', '.join(parts)}; default: build")
    parser.add_argument("--work", type=Path)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--frames", type=int, default=200, help="frames in each of the two videos; at least 24")
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - set(parts):
        parser.error(f"unknown part: {', '.join(unknown)}")

    print(
        f"{len(BENCHMARK_VIDEOS)} videos of {arguments.frames} frames, "
        f"made from {inputs.FRAME_SOURCE}; {os.cpu_count()} cores"
    )
    with tempfile.TemporaryDirectory() as scratch_directory:
        work_directory = (arguments.work or Path(scratch_directory)).absolute() / f"{arguments.frames}-frames"
        benchmark = Benchmark(work_directory, arguments.repeats, arguments.frames)
        for part in arguments.parts:
            print(part, flush=True)
            parts[part](benchmark)
            benchmark.clear()


if __name__ == "__main__":
    main()
