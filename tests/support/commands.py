"""Run the CLI in the test process or in a subprocess."""

import re
import shlex
import subprocess
import sys
import time

from click.testing import CliRunner

from c3vd_build.cli.main import main

CLI_COMMAND = [sys.executable, "-m", "c3vd_build"]

# Usage: python -c SCRIPT COUNT ARGUMENT...
# Runs the CLI, allows COUNT renames or removals outside .c3vd-build/, and sends itself SIGKILL before the next.
KILL_AT_RENAME_SCRIPT = """
import os, sys
from c3vd_build.cli.main import main
remaining_count = int(sys.argv.pop(1))
def count_operation(event, arguments):
    global remaining_count
    if event not in ("os.rename", "os.remove"):
        return
    target_path = arguments[1] if event == "os.rename" else arguments[0]
    if ".c3vd-build" not in str(target_path):
        remaining_count -= 1
        if remaining_count < 0:
            os.kill(os.getpid(), 9)
sys.addaudithook(count_operation)
main()
"""


def run_cli(*arguments, exit_code=0):
    """Run the CLI in this process, assert `exit_code`, and return stdout and stderr. Exceptions propagate."""
    result = CliRunner().invoke(main, list(map(str, arguments)), prog_name="c3vd-build", catch_exceptions=False)
    assert result.exit_code == exit_code, f"exit code {result.exit_code}, expected {exit_code}:\n{result.output}"
    return result.output


def build_dataset(source, output_directory, *options, exit_code=0):
    """Run a build with `--size 64 --workers 1`, which `options` can override, and return the CLI's output."""
    return run_cli(source, output_directory, "--size", 64, "--workers", 1, *options, exit_code=exit_code)


def run_suggested_command(message, exit_code=0):
    """Run the single `c3vd-build` command that ends a line of `message`, ignoring "Next:" lines."""
    (command,) = re.findall(r"(?<!Next): c3vd-build (.*)$", message, re.MULTILINE)
    return run_cli(*shlex.split(command), exit_code=exit_code)


def run_subprocess(*arguments, exit_code=0, command=CLI_COMMAND, **subprocess_options):
    """Run `command` with `arguments`, assert `exit_code` and no traceback, and return stdout and stderr."""
    command_line = [*command, *map(str, arguments)]
    result = subprocess.run(command_line, capture_output=True, text=True, timeout=300, **subprocess_options)
    output = result.stdout + result.stderr
    assert result.returncode == exit_code, f"exit code {result.returncode}, expected {exit_code}:\n{output}"
    assert "Traceback" not in output, output
    return output


def wait_until(condition, timeout_s=60):
    """Poll `condition()` until it returns a truthy value, and return that value."""
    deadline = time.monotonic() + timeout_s
    while not (value := condition()):
        assert time.monotonic() < deadline, f"condition still false after timeout_s={timeout_s}"
        time.sleep(0.005)
    return value
