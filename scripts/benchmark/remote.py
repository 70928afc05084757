"""Benchmarks against the fake archive and Hub on loopback."""

import zipfile

from benchmark.harness import (
    CLI_COMMAND,
    compute_median_ratio,
    sum_file_sizes,
    time_build,
    time_command,
    warm_page_cache,
)
from benchmark.inputs import create_once
from c3vd_build.sources.filesystems.dataverse import DOI
from fakes.archive import FakeArchive
from fakes.hub import REPO_ID, FakeHub


def measure_archive_build(benchmark):
    for layout in ("grouped", "interleaved"):
        options = {"with_unused": True, "interleaved": layout == "interleaved"}
        raw = create_once(
            benchmark.work_directory / layout, lambda path, options=options: benchmark.write_zips(path, **options)
        )
        members = [member for path in raw.iterdir() for member in zipfile.ZipFile(path).infolist()]
        needed_bytes = sum(member.compress_size for member in members if not member.filename.startswith(("nor", "opt")))
        local, remote = [], []
        with FakeArchive(raw) as server:
            server.latency_s = 0.05
            for _ in range(benchmark.repeat_count):
                local.append(time_build(warm_page_cache(raw), benchmark.reset_scratch_path()))
                remote.append(time_build(DOI, benchmark.reset_scratch_path(), "--server", server.url))
        print(
            f"  {layout:12} {compute_median_ratio(local, remote):.0%} of the local speed with 50 ms a request, "
            f"{server.bytes_sent / benchmark.repeat_count / needed_bytes:.3f}x the needed {needed_bytes / 1e6:.0f} MB, "
            f"{max(run.largest_process_mb for run in remote):.0f} MB largest process"
        )


def measure_hub_push(benchmark):
    time_build(benchmark.raw_directory, benchmark.reset_scratch_path())
    for xet in (False, True):
        with FakeHub(benchmark.reset_scratch_path("hub"), xet) as server:
            environment = {key: value for key, value in server.get_environment().items() if "BYTECODE" not in key}
            for label in (f"push over {'Xet' if xet else 'LFS'}", "the same push again"):
                benchmark.measure(
                    label,
                    lambda env=environment: time_command(
                        *CLI_COMMAND, "push-to-hub", benchmark.output_directory, REPO_ID, env=env
                    ),
                    1,
                )
    stored_fraction = sum_file_sizes(server.cas_directory, "*") / sum_file_sizes(benchmark.output_directory)
    print(f"  Xet stores {stored_fraction:.0%} of the bytes of {benchmark.row_count} rows' shards")
