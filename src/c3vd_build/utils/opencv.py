"""Decoding images with OpenCV, without its log output."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import cv2
import numpy as np

from c3vd_build.utils.types import Array


class _LogSuppressor:
    """OpenCV's log level is global, so concurrent decoders share one change of it, which the last one reverts."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._active_count = 0
        self._original_level = 0

    @contextmanager
    def suppress_logging(self) -> Iterator[None]:
        with self._lock:
            if self._active_count == 0:
                self._original_level = cv2.utils.logging.getLogLevel()
                cv2.utils.logging.setLogLevel(cv2.utils.logging.LOG_LEVEL_SILENT)
            self._active_count += 1
        try:
            yield
        finally:
            with self._lock:
                self._active_count -= 1
                if self._active_count == 0:
                    cv2.utils.logging.setLogLevel(self._original_level)


_suppressor = _LogSuppressor()


def decode_with_opencv(data: bytes, flags: int) -> Array:
    """Decode an image file with `cv2.imdecode`. Raise ValueError or cv2.error if it is invalid."""
    # OpenCV logs a warning about a harmless TIFF tag for every real depth file.
    with _suppressor.suppress_logging():
        pixels = cv2.imdecode(np.frombuffer(data, np.uint8), flags)
    if pixels is None:
        raise ValueError("OpenCV cannot decode the image")
    return pixels
