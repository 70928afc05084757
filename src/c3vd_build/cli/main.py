"""The entry point: command dispatch, and the conversion of exceptions into messages and exit statuses.

Each command imports its implementation when it runs, so that `--help` loads neither NumPy nor OpenCV.
"""

import errno
import os
import re
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from difflib import get_close_matches
from itertools import takewhile
from types import FrameType
from typing import Any

import click

from c3vd_build.cli import build, dataset, evaluate, info
from c3vd_build.cli.common import print_lines
from c3vd_build.cli.log import VERBOSE_FLAGS, create_verbose_option, log_to_stderr
from c3vd_build.errors import BadSettings, C3VDError, OptionStyle, option_style

_OUT_OF_MEMORY_MESSAGE = "Out of memory; this does not indicate a bad file. Run the command again with more memory."
_INTERRUPT_MESSAGE = "Interrupted. Completed work is kept; run the same command to resume."
_INTERRUPT_EXIT_STATUS = 130
_CLEANUP_TIMEOUT_S = 1.2
_GROUP_OPTIONS = ("-h", "--help", "--version")


class _CommandGroup(click.Group):
    """A group whose default command is `build`, and which reports expected errors without a traceback."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """Insert `build` if no command is named, and pass a leading --verbose on to the command."""
        verbose_flags = list(takewhile(lambda argument: argument in VERBOSE_FLAGS, args))
        args = args[len(verbose_flags) :]
        if not args or args[0] in _GROUP_OPTIONS:
            return super().parse_args(ctx, args)
        if args[0] not in self.commands:
            self._reject_mistyped_command(ctx, args)
            args = ["build", *args]
        return super().parse_args(ctx, [args[0], *verbose_flags, *args[1:]])

    def format_usage(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        formatter.write_usage(ctx.command_path, "RAW OUT [OPTIONS]")
        formatter.write_usage(ctx.command_path, "COMMAND [ARGS]...", prefix="   or: ")

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)

    def invoke(self, ctx: click.Context) -> Any:
        try:
            with _limit_cleanup_time(), log_to_stderr(ctx), option_style.set(OptionStyle.FLAG):
                return super().invoke(ctx)
        except KeyboardInterrupt:
            print_lines([_INTERRUPT_MESSAGE], err=True)
            ctx.exit(_INTERRUPT_EXIT_STATUS)
        except Exception as error:
            message = _format_error(error)
            if message is None:
                raise
            print_lines([f"Error: {message}"], err=True)
            ctx.exit(2 if isinstance(error, BadSettings) else 1)

    def _reject_mistyped_command(self, ctx: click.Context, args: list[str]) -> None:
        """Raise a usage error if the first argument looks like a command name and is not an existing path."""
        word = args[0]
        if not re.fullmatch(r"\w[\w-]*", word) or os.path.exists(word):
            return
        suggestions = get_close_matches(word, self.commands, n=1)
        suggestions += [name for name in self.commands if name.startswith(word)]
        message = f"{word!r} is neither a command nor a directory."
        if suggestions:
            ctx.fail(f"{message} Did you mean {suggestions[0]!r}?")
        if len(args) == 1:
            ctx.fail(message)


@click.group(
    cls=_CommandGroup,
    params=[create_verbose_option()],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(package_name="c3vd-build")
def main() -> None:
    """Convert raw C3VD colonoscopy videos into a dataset with depth and poses, and score predictions.

    \b
    Examples:
      c3vd-build demo out/                    build a synthetic dataset, offline
      c3vd-build raw/ out/                    build, resume or add videos
      c3vd-build raw/ master/ --config master keep every frame at full resolution
      c3vd-build master/ out/ --stride 10 --size 320x256
      c3vd-build info out/                    show settings, splits and videos
      c3vd-build evaluate out/ predictions/   score depth and poses
      c3vd-build compare a.json b.json        compare methods in one table
      c3vd-build build --help                 list every build option
    """
    # Set before the libraries load: their thread pools would compete with this package's workers.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    os.environ.setdefault("OPENCV_FOR_THREADS_NUM", "1")


for command in (
    build.run_build,
    build.run_demo,
    info.run_info,
    dataset.run_remove,
    dataset.run_verify,
    dataset.run_preview,
    evaluate.run_evaluate,
    evaluate.run_compare,
    dataset.run_export,
    build.run_download,
    dataset.run_push,
):
    command.params.append(create_verbose_option())
    main.add_command(command)


def _format_error(error: Exception) -> str | None:
    """Return the message of an expected error, or None for a bug or an exception that click handles."""
    if isinstance(error, C3VDError):
        return str(error)
    if isinstance(error, MemoryError) or getattr(error, "errno", None) == errno.ENOMEM:
        return _OUT_OF_MEMORY_MESSAGE
    if isinstance(error, OSError) and not isinstance(error, BrokenPipeError):
        prefix = f"{error.filename}: " if error.filename else ""
        return f"{prefix}{error.strerror or error}. Fix that and run the same command again."
    return None


@contextmanager
def _limit_cleanup_time() -> Iterator[None]:
    """Exit at most `_CLEANUP_TIMEOUT_S` after Ctrl-C. That is safe, because completed work survives a kill."""
    is_main_thread = threading.current_thread() is threading.main_thread()
    if not is_main_thread or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        yield
        return
    interrupt_reported = threading.Event()

    def exit_process() -> None:
        if not interrupt_reported.is_set():
            sys.stderr.write(f"{_INTERRUPT_MESSAGE}\n")
        os._exit(_INTERRUPT_EXIT_STATUS)

    def handle_sigint(signal_number: int, frame: FrameType | None) -> None:
        timer = threading.Timer(_CLEANUP_TIMEOUT_S, exit_process)
        timer.daemon = True
        timer.start()
        raise KeyboardInterrupt

    signal.signal(signal.SIGINT, handle_sigint)
    try:
        yield
    except KeyboardInterrupt:
        interrupt_reported.set()  # the caller prints the message
        raise
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)
