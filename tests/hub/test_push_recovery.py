"""Pushes through a pull request, and interrupted pushes. Every commit on the branch must be a complete dataset."""

import shutil
import signal
import threading
from itertools import count, cycle

import pytest

from benchmark.inputs import link_video
from support.commands import build_dataset
from support.constants import TRAIN_VIDEO, requires_linux
from support.files import hash_files
from support.hub_push import assert_every_commit_complete, inject_on_request, run_push, start_push


@pytest.fixture(scope="module")
def many_shard_dataset(get_shared_directory, raw_template):
    def create(path):
        link_video(path / "raw" / TRAIN_VIDEO, raw_template / TRAIN_VIDEO, 312)
        shutil.copy(raw_template / "camera_intrinsics.txt", path / "raw")
        build_dataset(path / "raw", path / "out", "--size", 16, "--shard-rows", 1, "--trust-poses")

    return get_shared_directory("many-shards", create) / "out"


@pytest.fixture
def small_commit_limit(monkeypatch):
    """Make even a small dataset require a pull request."""
    monkeypatch.setattr("c3vd_build.hub.push._MAX_FILES_PER_COMMIT", 4)


def test_pull_request_is_not_merged_over_concurrent_commit(fake_hub, built_dataset, small_commit_limit):
    fake_hub.error_injectors = [
        inject_on_request(3, "/commit/", lambda: fake_hub.commit_files({"README.md": b"# Mine"}))
    ]
    assert "--overwrite" in run_push(fake_hub, built_dataset, exit_code=1)
    assert list(fake_hub.get_files()) == ["README.md"] and len(fake_hub.pull_requests) == 1


@pytest.mark.parametrize(
    "path_substring",
    ["/discussions", "/commit/", "/commit/refs/pr/", "/merge"],
    ids=["finding", "opening", "adding", "merging"],
)
def test_forbidden_pull_request_is_reported_and_resumed(fake_hub, built_dataset, small_commit_limit, path_substring):
    fake_hub.error_injectors = [lambda method, path: 403 if path_substring in path else None]
    output = run_push(fake_hub, built_dataset, exit_code=1)
    assert "403" in output and "pull request" in output
    fake_hub.error_injectors = []
    run_push(fake_hub, built_dataset)
    assert set(fake_hub.get_files()) == set(hash_files(built_dataset)) and len(fake_hub.pull_requests) == 1
    assert len(fake_hub.uploaded_oids) == len(set(fake_hub.uploaded_oids))


def test_push_of_300_shards_tolerates_error_in_every_tenth_request(fake_hub, many_shard_dataset, sleep_durations):
    request_numbers = count(1)
    statuses = cycle([500, 502, 503, 429, 504])
    fake_hub.error_injectors = [lambda method, path: None if next(request_numbers) % 10 else next(statuses)]
    run_push(fake_hub, many_shard_dataset)
    assert set(fake_hub.get_files()) == set(hash_files(many_shard_dataset)) and len(fake_hub.get_files()) > 310
    assert len(fake_hub.main_history) == 2 and next(request_numbers) > 100
    assert_every_commit_complete(fake_hub)


@pytest.mark.parametrize("fake_hub", [False, True], ids=["lfs", "xet"], indirect=True)
def test_killed_push_resumes_pull_request_without_repeating_uploads(fake_hub, many_shard_dataset, sleep_durations):
    process = start_push(fake_hub, many_shard_dataset)
    # Both requests belong to the pull request's second commit.
    request_number, path_substring = (2, "/commit/") if fake_hub.use_xet else (16, "objects/batch")
    fake_hub.error_injectors = [inject_on_request(request_number, path_substring, lambda: process.kill() or 500)]
    assert process.wait() != 0
    assert fake_hub.commit_operation_counts == [100]
    assert not fake_hub.get_files()
    assert fake_hub.use_xet or 100 < len(fake_hub.uploaded_oids) < 200

    fake_hub.commit_responses_to_drop = 1
    run_push(fake_hub, many_shard_dataset)
    assert fake_hub.commit_operation_counts == [100, 100, 100, len(fake_hub.get_files()) - 300]
    assert len(fake_hub.pull_requests) == 1
    assert len(fake_hub.uploaded_oids) == len(set(fake_hub.uploaded_oids))
    assert set(fake_hub.get_files()) == set(hash_files(many_shard_dataset)) and len(fake_hub.main_history) == 2
    assert_every_commit_complete(fake_hub)


@requires_linux
def test_sigint_ends_stalled_upload(fake_hub, built_dataset):
    stalled, test_ended = threading.Event(), threading.Event()
    fake_hub.error_injectors = [
        inject_on_request(1, "/lfs/objects", lambda: stalled.set() or (test_ended.wait() and 500))
    ]
    process = start_push(fake_hub, built_dataset)
    assert stalled.wait(60)
    process.send_signal(signal.SIGINT)
    assert process.wait(30) == 130
    test_ended.set()
