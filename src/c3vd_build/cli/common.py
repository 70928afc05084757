"""Options, output and progress display that several commands use."""

import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from c3vd_build.utils.text import sanitize_text

if TYPE_CHECKING:
    from c3vd_build.utils.types import ProgressCallback

PATH = click.Path(path_type=Path)

_PROGRESS_LINE_INTERVAL_S = 30

include_option = click.option(
    "--include", multiple=True, metavar="GLOB", help="Select the videos that match GLOB or tag:NAME; repeatable."
)
exclude_option = click.option(
    "--exclude", multiple=True, metavar="GLOB", help="Exclude the videos that match GLOB or tag:NAME; repeatable."
)
config_option = click.option(
    "--config",
    multiple=True,
    metavar="FILE|NAME",
    help="TOML file or built-in config; repeatable, and later ones override earlier ones.",
)
server_option = click.option("--server", metavar="URL", help="Dataverse server.  [default: the Johns Hopkins archive]")
workers_option = click.option(
    "--workers", type=int, metavar="N", help="Number of worker processes.  [default: one per usable core]"
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")


def print_lines(lines: Iterable[str], *, err: bool = False) -> None:
    """Print `lines` with control characters replaced, on standard error if `err` is set."""
    for line in lines:
        click.echo(sanitize_text(line), err=err)


@contextmanager
def show_progress(label: str, unit: str) -> Iterator[ProgressCallback]:
    """Yield a callback that shows progress on standard error: a bar on a terminal, and otherwise periodic lines.

    The `unit` "B" is scaled to kB, MB and so on.
    """
    display = _ProgressDisplay(label, unit)
    try:
        yield display.update_bar if sys.stderr.isatty() else display.print_periodic_line
    finally:
        display.close_bar()


class _ProgressDisplay:
    """The progress of one operation. tqdm is slow to import, so it is imported only when there is output."""

    def __init__(self, label: str, unit: str) -> None:
        self._label = label
        self._unit = unit
        self._bar: Any = None
        self._start_time = self._last_line_time = time.monotonic()

    def update_bar(self, completed: int, total: int) -> None:
        if completed >= total:
            self.close_bar()  # so that the next output starts on an empty line
            return
        if self._bar is None:
            from tqdm import tqdm

            self._bar = tqdm(
                desc=self._label,
                total=total,
                initial=completed,
                unit=self._unit,
                unit_scale=self._unit == "B",
                dynamic_ncols=True,
                smoothing=0.05,
                leave=False,
            )
        self._bar.total = total
        self._bar.update(completed - self._bar.n)

    def print_periodic_line(self, completed: int, total: int) -> None:
        now = time.monotonic()
        if not completed or now - self._last_line_time < _PROGRESS_LINE_INTERVAL_S:
            return
        from tqdm import tqdm

        self._last_line_time = now
        line = tqdm.format_meter(
            completed,
            total,
            elapsed=now - self._start_time,
            ncols=0,
            prefix=self._label,
            unit=self._unit,
            unit_scale=self._unit == "B",
        )
        sys.stderr.write(f"{line}\n")

    def close_bar(self) -> None:
        if self._bar is not None:
            self._bar.close()
            self._bar = None
