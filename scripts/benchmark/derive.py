"""Benchmarks of builds from a dataset, against building the same frames from zips."""

import os
import shutil

from benchmark.harness import (
    CLI_COMMAND,
    list_linked_video_names,
    sum_file_sizes,
    time_build,
    time_command,
    warm_page_cache,
)

VIDEO_COUNT = 10


def measure_derived_builds(benchmark):
    zip_directory, names = benchmark.link_zips(VIDEO_COUNT), list_linked_video_names(VIDEO_COUNT)
    first_half, second_half = ([f"--include={name}" for name in names[start::2]] for start in (0, 1))
    full_dataset, other_half, master = (benchmark.reset_scratch_path(name) for name in ("full", "other half", "master"))
    label = f"{VIDEO_COUNT * benchmark.frame_count} frames from zips"
    from_zips = benchmark.measure(
        label, lambda: time_build(warm_page_cache(zip_directory), benchmark.reset_scratch_path(full_dataset.name))
    )

    def measure_against_zips(label, measure_once, fraction=1):
        run = benchmark.measure(label, measure_once)
        print(f"    {from_zips.seconds * fraction / run.seconds:.1f}x as fast as those frames from zips")

    def time_merge():
        time_build(full_dataset, benchmark.reset_scratch_path(), *first_half)
        return time_build(other_half, benchmark.output_directory)

    def time_remove():
        shutil.copytree(full_dataset, benchmark.reset_scratch_path(), copy_function=os.link)
        return time_command(*CLI_COMMAND, "remove", benchmark.output_directory, names[0])

    measure_against_zips(
        "a subset of half",
        lambda: time_build(warm_page_cache(full_dataset), benchmark.reset_scratch_path(other_half.name), *second_half),
        0.5,
    )
    measure_against_zips("merging one half into the other", time_merge, 0.5)
    measure_against_zips(
        "a change of layout",
        lambda: time_build(warm_page_cache(full_dataset), benchmark.reset_scratch_path(), "--layout", "frames"),
    )
    benchmark.measure("remove one video", time_remove)
    benchmark.clear()

    benchmark.measure(
        "a master from zips",
        lambda: time_build(
            warm_page_cache(zip_directory), benchmark.reset_scratch_path(master.name), "--config=master"
        ),
    )
    print(f"    {sum_file_sizes(master) / 1e6:.0f} MB of shards")
    measure_against_zips(
        "the default build from it",
        lambda: time_build(warm_page_cache(master), benchmark.reset_scratch_path(), "--config=default"),
    )
