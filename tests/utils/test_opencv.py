"""Decoding leaves OpenCV's global log level unchanged."""

import threading
from concurrent.futures import ThreadPoolExecutor

import cv2
import numpy as np
import pytest

from c3vd_build.utils.opencv import decode_with_opencv

LOGGING = cv2.utils.logging
PIXELS = np.arange(12, dtype=np.uint8).reshape(3, 4)
TIMEOUT_S = 30


@pytest.fixture(autouse=True)
def set_log_level():
    original_level = LOGGING.getLogLevel()
    LOGGING.setLogLevel(LOGGING.LOG_LEVEL_ERROR)
    yield
    LOGGING.setLogLevel(original_level)


def test_decode_restores_log_level():
    data = cv2.imencode(".png", PIXELS)[1].tobytes()
    np.testing.assert_array_equal(decode_with_opencv(data, cv2.IMREAD_UNCHANGED), PIXELS)
    assert LOGGING.getLogLevel() == LOGGING.LOG_LEVEL_ERROR


@pytest.mark.parametrize(("data", "error_type"), [(b"not an image", ValueError), (b"", cv2.error)])
def test_failed_decode_restores_log_level(data, error_type):
    with pytest.raises(error_type):
        decode_with_opencv(data, cv2.IMREAD_UNCHANGED)
    assert LOGGING.getLogLevel() == LOGGING.LOG_LEVEL_ERROR


def test_overlapping_decodes_restore_log_level_after_last_one(monkeypatch):
    started = [threading.Event(), threading.Event()]
    released = [threading.Event(), threading.Event()]

    def decode_when_released(buffer, flags):
        index = buffer[0]
        started[index].set()
        assert released[index].wait(TIMEOUT_S)
        return PIXELS

    monkeypatch.setattr(cv2, "imdecode", decode_when_released)
    with ThreadPoolExecutor(2) as executor:
        futures = []
        for index in range(2):
            futures.append(executor.submit(decode_with_opencv, bytes([index]), cv2.IMREAD_UNCHANGED))
            assert started[index].wait(TIMEOUT_S)
        # The first decode ends first: a separate save and restore in each thread would fail in this order.
        levels = []
        for event, future in zip(released, futures, strict=True):
            event.set()
            future.result()
            levels.append(LOGGING.getLogLevel())
    assert levels == [LOGGING.LOG_LEVEL_SILENT, LOGGING.LOG_LEVEL_ERROR]
