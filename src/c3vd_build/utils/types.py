"""Type aliases for arrays and progress callbacks."""

from collections.abc import Callable
from typing import Any

from numpy.typing import NDArray

Array = NDArray[Any]
ProgressCallback = Callable[[int, int], None]  # called with the completed amount and the total


def ignore_progress(completed: int, total: int) -> None:
    """Discard a progress update. This is the default `ProgressCallback`."""
