"""After a kill or a full disk, rerunning the command gives the bytes of an uninterrupted build."""

import os
import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import loky
import psutil
import pytest

from benchmark.inputs import link_video
from c3vd_build import TripletDataset
from c3vd_build.errors import DatasetBusyError
from support.commands import CLI_COMMAND, KILL_AT_RENAME_SCRIPT, build_dataset, run_cli, run_subprocess, wait_until
from support.constants import TRAIN_VIDEO, VAL_VIDEO, requires_linux
from support.files import hash_files, read_manifest, stat_files

pytestmark = requires_linux
OPTIONS = ["--size", "96", "--shard-rows", "20", "--trust-poses"]  # its frames repeat, and its poses do not


@pytest.fixture(scope="module")
def long_build(get_shared_directory, raw_template):
    """A directory with raw/, which is large enough to interrupt, and its uninterrupted build in out/."""

    def create(path):
        for index in range(4):
            link_video(path / f"raw/c1_cecum_t{index + 1}_v1", raw_template / TRAIN_VIDEO, 160)
        shutil.copy(raw_template / "camera_intrinsics.txt", path / "raw")
        build_dataset(path / "raw", path / "out", *OPTIONS)

    return get_shared_directory("long", create)


@pytest.fixture
def start_build(long_build):
    processes = []

    def start(output_directory, *options):
        """Start a build, and return its process once it has committed one video and staged part of another."""
        command = [*CLI_COMMAND, long_build / "raw", output_directory, *OPTIONS, "--workers", "2", *options]
        processes.append(psutil.Popen(command, stderr=subprocess.PIPE, text=True, start_new_session=True))
        wait_until(
            lambda: (
                (output_directory / "README.md").exists()
                and any(output_directory.glob(".c3vd-build/work/*_t[234]_*/*/*.json"))
            )
        )
        return processes[-1]

    yield start
    for process in processes:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.communicate()


def has_exited(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


@pytest.mark.parametrize("interruption", ["ctrl-c", "kill -9", "dead worker"])
def test_interrupted_build_is_consistent_and_resumes(
    interruption, start_build, long_build, output_directory, load_dataset
):
    process = start_build(output_directory)
    children = process.children(recursive=True)
    if interruption == "ctrl-c":
        os.killpg(process.pid, signal.SIGINT)
    else:
        (process if interruption == "kill -9" else max(children, key=lambda child: child.memory_info().rss)).kill()
    errors = process.communicate(timeout=60)[1]
    wait_until(lambda: all(map(has_exited, children)))
    assert process.returncode == {"ctrl-c": 130, "kill -9": -9, "dead worker": 1}[interruption], errors
    assert "Traceback" not in errors
    if not (output_directory / ".c3vd-build/journal.json").exists():
        assert (
            0
            < len(load_dataset(str(output_directory), split="train"))
            == read_manifest(output_directory)["splits"]["train"]["rows"]
        )
    assert len(read_manifest(output_directory)["videos"]) < 4

    result_paths = output_directory.glob(".c3vd-build/work/*/*/*.json")
    finished_mtimes = {
        path.stat().st_mtime_ns for result_path in result_paths if (path := result_path.with_suffix(".shard")).exists()
    }
    run_cli(long_build / "raw", output_directory, *OPTIONS, "--workers", 2)
    assert hash_files(output_directory) == hash_files(long_build / "out")
    assert finished_mtimes <= {modified for _, modified in stat_files(output_directory, "data/**/*").values()}
    assert not list(output_directory.glob(".c3vd-build/work/*"))


@pytest.mark.parametrize("rename_count", [0, 2, 6, 7, 8, 9])
def test_next_run_completes_killed_commit(rename_count, raw_directory, built_dataset):
    options = [
        raw_directory,
        built_dataset,
        "--size",
        64,
        "--workers",
        1,
        "--stride",
        2,
        "--overwrite",
        "--prune",
        "--exclude",
        VAL_VIDEO,
    ]
    options += ["--shard-rows", 2]
    run_subprocess(rename_count, *options, command=[sys.executable, "-c", KILL_AT_RENAME_SCRIPT], exit_code=-9)
    listed_paths = [
        shard["path"] for video in read_manifest(built_dataset)["videos"].values() for shard in video["shards"]
    ]
    assert all((built_dataset / path).exists() for path in listed_paths)
    assert str(built_dataset) in run_cli("verify", built_dataset, exit_code=1)
    with pytest.raises(DatasetBusyError):
        TripletDataset(built_dataset)
    run_cli(*options)
    run_cli(raw_directory, raw_directory.parent / "fresh", *options[2:])
    assert hash_files(built_dataset) == hash_files(raw_directory.parent / "fresh")


def test_concurrent_build_is_rejected(start_build, long_build, output_directory):
    process = start_build(output_directory)
    process.suspend()
    assert ".c3vd-build/lock" in build_dataset(long_build / "raw", output_directory, *OPTIONS, exit_code=1)
    process.resume()
    assert process.wait(60) == 0
    assert hash_files(output_directory) == hash_files(long_build / "out")


@pytest.fixture
def small_disk(tmp_path):
    (disk := tmp_path / "disk").mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=60m", "tmpfs", disk], capture_output=True).returncode:
        pytest.skip("mounting a small disk needs root")
    yield disk
    subprocess.run(["umount", "--lazy", disk], check=True)


def test_disk_space_is_checked_and_full_disk_loses_no_data(small_disk, start_build, long_build):
    output_directory = small_disk / "out"
    assert "MB" in run_cli(long_build / "raw", output_directory, "--trust-poses", exit_code=1)
    assert not hash_files(output_directory)

    process = start_build(output_directory)
    with suppress(OSError), (small_disk / "filler").open("wb", buffering=0) as filler:
        while True:
            filler.write(bytes(1 << 20))
    errors = process.communicate(timeout=60)[1]
    assert process.returncode == 1 and str(output_directory) in errors and "Traceback" not in errors, errors
    assert hash_files(output_directory, "data/**/*").items() < hash_files(long_build / "out", "data/**/*").items()
    (small_disk / "filler").unlink()
    build_dataset(long_build / "raw", output_directory, *OPTIONS)
    assert hash_files(output_directory) == hash_files(long_build / "out")


def test_custom_executor_gives_same_bytes(raw_template, output_directory, dataset_template):
    from c3vd_build import build

    with ThreadPoolExecutor(3) as threads:
        report = build(raw_template, output_directory, size=64, executor=threads)
    assert report.manifest.splits["train"].rows == 8
    assert hash_files(output_directory) == hash_files(dataset_template)


def test_dask_cluster_gives_same_bytes_after_worker_is_killed(start_build, long_build, output_directory):
    from distributed import Client, LocalCluster

    local = {"host": "127.0.0.1", "dashboard_address": None, "worker_dashboard_address": "127.0.0.1:0"}
    quiet = {"scheduler_kwargs": {"dashboard": False, "dashboard_address": "127.0.0.1:0"}}
    with LocalCluster(n_workers=2, threads_per_worker=1, **local, **quiet) as cluster, Client(cluster) as client:
        worker_id = next(iter(client.run(os.getpid).values()))
        process = start_build(output_directory, "--scheduler", cluster.scheduler_address)
        os.kill(worker_id, signal.SIGKILL)
        assert not process.children() and len(read_manifest(output_directory)["videos"]) < 4
        errors = process.communicate(timeout=120)[1]
    assert process.returncode == 0, errors
    assert hash_files(output_directory) == hash_files(long_build / "out")


def test_build_uses_every_core_by_default(raw_template, output_directory):
    process = psutil.Popen([*CLI_COMMAND, raw_template, output_directory, "--size", "16", "--shard-rows", "1"])
    workers = set()
    while process.poll() is None:
        time.sleep(0.02)
        with suppress(psutil.NoSuchProcess):
            workers |= {child.pid for child in process.children() if "LokyProcess" in " ".join(child.cmdline())}
    cores = min(loky.cpu_count(), 24)
    assert process.returncode == 0 and len(workers) == (cores if cores > 1 else 0)


def test_default_worker_count_follows_cpu_affinity():
    code = (
        "import os; os.sched_setaffinity(0, {min(os.sched_getaffinity(0))});"
        "from c3vd_build.utils.executors import count_usable_cores; print(count_usable_cores())"
    )
    assert run_subprocess("-c", code, command=[sys.executable]) == "1\n"
