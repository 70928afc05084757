"""The exception types, and the formatting of option names in their messages."""

import copyreg
import shlex
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from enum import Enum, auto
from pathlib import Path
from typing import Any


class C3VDError(Exception):
    """Base class of every expected error. `str(error)` is the message followed by the hint.

    Attributes:
        message: What failed: the file or parameter, the actual value and the expected one.
        hint: How to fix it, or None.
    """

    def __init__(self, message: str, hint: str | None = None) -> None:
        super().__init__(message)
        self.message = message
        self.hint = hint

    def __str__(self) -> str:
        if self.hint is None:
            return self.message
        separator = "\n" if "\n" in self.message else " "
        return f"{self.message}{separator}{self.hint}"

    def __reduce__(self) -> tuple[Any, ...]:
        # The default calls __init__ with `args`, which fails for a subclass that has other parameters.
        return copyreg.__newobj__, (type(self), *self.args), self.__dict__  # type: ignore[attr-defined]


class BadSettings(C3VDError):
    """An option, a config file or an argument is invalid. The command exits with status 2."""


class BadInput(C3VDError):
    """A source file or a prediction is invalid. In a build, it fails only the video that needs the file."""


class CorruptFileError(BadInput):
    """One source file is corrupt. The other files of its video may be valid."""


class SourceUnavailableError(BadInput):
    """A source does not provide a file, which fails the entire video."""


class PreviouslySkippedError(BadInput):
    """An image was already skipped as invalid when the source dataset was built."""

    def __init__(self) -> None:
        super().__init__("The source dataset was built without this image.")


class NotFoundError(C3VDError):
    """A path, dataset, revision or video that the caller named does not exist."""


class CorruptDatasetError(C3VDError):
    """A file of a built dataset is missing, or does not match the manifest."""

    @classmethod
    def from_path(cls, path: Path) -> CorruptDatasetError:
        return cls(f"{path} is missing or corrupt.", "Run `c3vd-build verify` for repair instructions.")


class UnsupportedFormatError(C3VDError):
    """A file is intact, but this release cannot read its format."""


class DatasetBusyError(C3VDError):
    """Another process is changing the dataset, or was interrupted while changing it."""


class IncompatibleDatasetError(C3VDError):
    """The dataset lacks the view, the labels or the frames that the operation needs."""


class OutputConflictError(C3VDError):
    """The operation would overwrite or lose existing data, so nothing was changed."""


class NotComparableError(C3VDError):
    """Results have different signatures, so they cannot share a table."""


class ResourceError(C3VDError):
    """Disk space or memory is exhausted, or a worker process died."""


class RemoteError(C3VDError):
    """The archive, the Hub or a cluster is unreachable, or rejected a request."""


class MissingDependencyError(C3VDError):
    """An optional dependency is not installed."""


@contextmanager
def translate_errors(create_error: Callable[[Exception], C3VDError | None]) -> Iterator[None]:
    """Replace a library's exception with `create_error(exception)`, unless that returns None.

    MemoryError is never replaced, because it does not indicate an invalid file.
    """
    try:
        yield
    except MemoryError:
        raise
    except Exception as cause:
        error = create_error(cause)
        if error is None:
            raise
        raise error from cause


class OptionStyle(Enum):
    """How messages spell an option."""

    KEYWORD = auto()  # unit='mm'
    FLAG = auto()  # --unit mm


# The CLI sets FLAG. `utils.executors` passes the caller's style to worker threads and processes.
option_style = ContextVar("option_style", default=OptionStyle.KEYWORD)


def format_option(name: str, value: object = None) -> str:
    """Spell an option as the current caller would pass it.

    | Arguments            | CLI            | Python           |
    | `"pose_unit"`        | `--pose-unit`  | `pose_unit=`     |
    | `"unit", "mm"`       | `--unit mm`    | `unit='mm'`      |
    | `"overwrite", True`  | `--overwrite`  | `overwrite=True` |
    | `"inverse", False`   | `--no-inverse` | `inverse=False`  |
    """
    if option_style.get() is OptionStyle.KEYWORD:
        return f"{name}=" if value is None else f"{name}={value!r}"
    flag = f"--{'no-' if value is False else ''}{name.replace('_', '-')}"
    return flag if value is None or isinstance(value, bool) else f"{flag} {shlex.quote(str(value))}"
