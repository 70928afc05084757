"""Command dispatch, help and exit statuses."""

import subprocess
import sys

import pytest

from c3vd_build.cli.main import main
from support.commands import CLI_COMMAND, run_cli, run_subprocess
from support.constants import requires_linux
from support.files import hash_files

# Usage: python -c SCRIPT SPARE_MB ARGUMENT...
MEMORY_LIMIT_SCRIPT = """
import resource, sys, psutil
import c3vd_build.pipeline.build, c3vd_build.verification.verify, c3vd_build.visualization.preview
from c3vd_build.cli.main import main
limit_bytes = psutil.Process().memory_info().vms + int(sys.argv.pop(1)) * 2**20
resource.setrlimit(resource.RLIMIT_AS, (limit_bytes, limit_bytes))
main()
"""


@pytest.mark.parametrize(
    ("arguments", "expected_usage"),
    [
        (["--help"], "Usage: c3vd-build RAW OUT [OPTIONS]"),
        (["-v", "build", "--help"], "Usage: c3vd-build build [OPTIONS] RAW OUT"),
    ],
)
def test_help_imports_no_large_library(arguments, expected_usage):
    lines = run_subprocess(*arguments, command=[sys.executable, "-X", "importtime", *CLI_COMMAND[1:]]).splitlines()
    imported_modules = {line.rpartition("|")[2].strip() for line in lines}
    assert lines[0] == expected_usage
    assert "click" in imported_modules
    assert imported_modules.isdisjoint({"numpy", "pyarrow", "cv2"})


@pytest.mark.parametrize("arguments", [[], *([name] for name in main.commands)], ids=str)
def test_help_lists_verbose_option(arguments):
    assert "-v, --verbose" in run_cli(*arguments, "--help")


@pytest.mark.parametrize("options", [[], ["-v"]])
@pytest.mark.parametrize(("typo", "expected"), [("verfy", "verify"), ("push", "push-to-hub"), ("dmeo", "demo")])
def test_mistyped_command_is_usage_error_with_suggestion(options, typo, expected, output_directory):
    assert repr(expected) in run_cli(*options, typo, output_directory, exit_code=2)
    assert not output_directory.exists()


def test_build_is_default_command_and_accepts_leading_options(raw_template, tmp_path, dataset_template):
    run_cli("build", raw_template, tmp_path / "explicit", "--size", 64, "--workers", 1)
    run_cli("--size", 64, "--workers", 1, raw_template, tmp_path / "implicit")
    assert hash_files(tmp_path / "explicit") == hash_files(dataset_template)
    assert hash_files(tmp_path / "implicit") == hash_files(dataset_template)


@requires_linux
@pytest.mark.parametrize("spare_mb", [4, 16, 40])
def test_memory_limit_is_not_reported_as_bad_file(demo_directory, output_directory, spare_mb):
    for arguments in (
        [demo_directory / "raw", output_directory, "--workers", "1", "--skip-bad"],
        ["verify", demo_directory / "out"],
    ):
        command = [sys.executable, "-c", MEMORY_LIMIT_SCRIPT, str(spare_mb), *arguments]
        result = subprocess.run(command, capture_output=True, text=True, timeout=120)
        output = result.stdout + result.stderr
        # An error about a file names that file.
        for fragment in (".png", ".tiff", ".parquet", ".obj", "Skipped"):
            assert fragment not in output, output
