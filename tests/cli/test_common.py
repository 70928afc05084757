"""The progress display."""

import os
import re
import subprocess
from itertools import count
from types import SimpleNamespace

from support.commands import CLI_COMMAND, build_dataset
from support.constants import TRAIN_VIDEO, requires_linux


def run_on_terminal(*arguments):
    """Run the CLI with a pseudoterminal as standard error, and return the text written to it."""
    import pty
    import termios

    parent_fd, child_fd = pty.openpty()
    termios.tcsetwinsize(child_fd, (24, 100))
    content = b""
    with subprocess.Popen([*CLI_COMMAND, *arguments], stderr=child_fd) as process:
        os.close(child_fd)
        try:
            while chunk := os.read(parent_fd, 65536):
                content += chunk
        except OSError:  # Linux signals the end of a pseudoterminal with EIO
            os.close(parent_fd)
    assert process.returncode == 0, content
    return content.decode()


def test_redirected_progress_prints_periodic_lines(raw_template, output_directory, monkeypatch):
    fake_time = SimpleNamespace(monotonic=count(step=30).__next__)
    monkeypatch.setattr("c3vd_build.cli.common.time", fake_time)
    output = build_dataset(raw_template, output_directory)
    assert re.findall(r"^Building: .* (\d+)/24 .*rows", output, re.MULTILINE) == ["8", "16", "24"]


@requires_linux
def test_terminal_progress_bar_shows_rows_rate_and_remaining_time(raw_template, output_directory):
    output = run_on_terminal(raw_template, output_directory, "--include", TRAIN_VIDEO)
    assert "0/8 [00:00<" in output
    assert "rows/s" in output


@requires_linux
def test_log_records_never_share_line_with_progress_bar(raw_template, output_directory):
    output = run_on_terminal("-v", raw_template, output_directory, "--size", "64", "--workers", "1")
    assert "DEBUG" in output[output.index("rows/s") : output.rindex("rows/s")]
    records = [segment for segment in re.split(r"[\r\n]", output) if "DEBUG" in segment]
    assert all(re.match(r"[\d:.]+ DEBUG ", record) for record in records), records
