"""Push to the fake Hub, inject errors, and assert on the resulting commits."""

import json
import subprocess

from fakes.hub import REPO_ID, TOKEN
from support.commands import CLI_COMMAND, run_cli
from support.files import hash_files


def run_push(fake_hub, dataset_directory, *options, exit_code=0):
    """Run `push-to-hub` in this process, assert that it does not print the token, and return the output.

    Requiring `fake_hub` ensures that the fixture has redirected this process's Hub client.
    """
    output = run_cli("push-to-hub", dataset_directory, REPO_ID, *options, exit_code=exit_code)
    assert TOKEN not in output
    return output


def start_push(fake_hub, dataset_directory):
    """Start `push-to-hub` in a subprocess, and return its `Popen`."""
    return subprocess.Popen([*CLI_COMMAND, "push-to-hub", dataset_directory, REPO_ID], env=fake_hub.get_environment())


def inject_on_request(request_number, path_substring, action):
    """Return an injector for `FakeHub.error_injectors` that calls `action()` on one request.

    `request_number` counts, from 1, the requests whose path contains `path_substring`.
    `action` returns the HTTP status to fail with, or None to let the request proceed.
    """
    matching_paths = []

    def inject_error(method, path):
        if path_substring not in path:
            return None
        matching_paths.append(path)
        return action() if len(matching_paths) == request_number else None

    return inject_error


def assert_pushed_in_one_commit(fake_hub, dataset_directory):
    local_paths = set(hash_files(dataset_directory))
    assert set(fake_hub.get_files()) == local_paths
    assert fake_hub.commit_operation_counts == [len(local_paths)]


def assert_every_commit_complete(fake_hub):
    """Assert that each non-empty commit on main has exactly the shards that its manifest lists."""
    for tree in filter(None, fake_hub.main_history):
        manifest = json.loads((fake_hub.storage_directory / tree["manifest.json"]["blob"]).read_bytes())
        shards = [shard for video in manifest["videos"].values() for shard in video["shards"]]
        expected_sizes = {shard["path"]: shard["bytes"] for shard in shards}
        actual_sizes = {path: entry["size"] for path, entry in tree.items() if path.startswith("data/")}
        assert actual_sizes == expected_sizes
