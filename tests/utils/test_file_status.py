"""A file that cannot be accessed is reported as such, and is never treated as a missing file."""

import os
import sys
from contextlib import contextmanager

import pytest

from support.commands import CLI_COMMAND, KILL_AT_RENAME_SCRIPT, build_dataset, run_subprocess
from support.constants import TRAIN_VIDEO, requires_linux
from support.files import hash_files

pytestmark = requires_linux


def run_unprivileged(*arguments, **options):
    """Run the command subject to file permissions, which root would otherwise override."""
    prefix = ["setpriv", "--bounding-set=-dac_override,-dac_read_search"] if os.geteuid() == 0 else []
    return run_subprocess(*arguments, command=[*prefix, *CLI_COMMAND], **options)


@contextmanager
def deny_access(directory):
    directory.chmod(0)
    try:
        yield
    finally:
        directory.chmod(0o755)


@pytest.mark.parametrize(
    ("directory", "command"),
    [
        ("out/data/train", "verify out"),
        ("out/data/train", "raw out"),
        ("out/data/train", "out derived"),
        ("out/trajectories", "export out scenes --format tum"),
        ("out/meshes", "export out scenes --format tum"),
        ("out", "evaluate {clean} out/trajectories"),
        ("raw", f"raw/{TRAIN_VIDEO} new"),
        ("raw", "out new --config raw/config.toml"),
    ],
)
def test_inaccessible_directory_is_reported_as_permission_error(
    raw_directory, built_dataset, dataset_template, tmp_path, directory, command
):
    arguments = [word.format(clean=dataset_template) for word in command.split()]
    with deny_access(tmp_path / directory):
        message = run_unprivileged(*arguments, exit_code=1, cwd=tmp_path)
    assert "Permission denied" in message and f"{directory}/" in message
    assert hash_files(built_dataset) == hash_files(dataset_template)


def test_interrupted_commit_deletes_nothing_while_staged_files_are_inaccessible(
    raw_directory, built_dataset, frames_template
):
    options = ["--layout", "frames", "--overwrite"]
    arguments = [raw_directory, built_dataset, "--size", 64, "--workers", 1, *options]
    run_subprocess(0, *arguments, exit_code=-9, command=[sys.executable, "-c", KILL_AT_RENAME_SCRIPT])
    expected = hash_files(built_dataset)
    with deny_access(built_dataset / ".c3vd-build/work"), deny_access(built_dataset / ".c3vd-build/outbox"):
        assert "Permission denied" in run_unprivileged(*arguments, exit_code=1)
    assert hash_files(built_dataset) == expected
    build_dataset(raw_directory, built_dataset, *options)
    assert hash_files(built_dataset) == hash_files(frames_template)
