"""Log output on standard error: warnings always, and debug records with `--verbose`."""

import logging
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import click

from c3vd_build.cli.common import print_lines

VERBOSE_FLAGS = ("-v", "--verbose")

_PACKAGE_LOGGER_NAME = "c3vd_build"
_HANDLER_KEY = f"{__name__}.handler"  # in `click.Context.meta`, which a group shares with its command
_VERBOSE_FORMATTER = logging.Formatter("%(asctime)s.%(msecs)03d %(levelname)s %(name)s: %(message)s", "%H:%M:%S")


@contextmanager
def log_to_stderr(ctx: click.Context) -> Iterator[None]:
    """Print the package's warnings while the block runs, and restore its logger afterward."""
    logger = logging.getLogger(_PACKAGE_LOGGER_NAME)
    original_level = logger.level
    handler = ctx.meta[_HANDLER_KEY] = _StderrHandler(logging.WARNING)
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(original_level)


def create_verbose_option() -> click.Option:
    """Return the `--verbose` option. It takes effect when it is parsed inside `log_to_stderr`."""
    return click.Option(
        VERBOSE_FLAGS,
        is_flag=True,
        expose_value=False,
        callback=_enable_debug_records,
        help="Print a debug log on standard error.",
    )


def _enable_debug_records(ctx: click.Context, parameter: click.Parameter, is_verbose: bool) -> None:
    handler = ctx.meta.get(_HANDLER_KEY)  # None if no command runs, as in shell completion
    if is_verbose and handler:
        handler.setLevel(logging.DEBUG)
        handler.setFormatter(_VERBOSE_FORMATTER)
        logging.getLogger(_PACKAGE_LOGGER_NAME).setLevel(logging.DEBUG)


class _StderrHandler(logging.Handler):
    """A handler that sanitizes each record, and prints it above any progress bar."""

    def emit(self, record: logging.LogRecord) -> None:
        try:
            with _suspend_progress_bars():
                print_lines([self.format(record)], err=True)
        except Exception:
            self.handleError(record)  # a logging failure must not abort the command


def _suspend_progress_bars() -> AbstractContextManager[None]:
    if not sys.stderr.isatty():
        return nullcontext()
    from tqdm import tqdm  # slow to import

    return tqdm.external_write_mode(file=sys.stderr)
