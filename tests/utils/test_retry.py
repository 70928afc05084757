import logging
from unittest.mock import Mock

import pytest

from c3vd_build.utils.retry import call_with_retry


def test_retry_is_logged_without_error_message(caplog):
    function = Mock(side_effect=[ConnectionError("/file?signature=secret"), "result"])
    with caplog.at_level(logging.DEBUG, "c3vd_build"):
        assert call_with_retry(function, [0], lambda error, delay_s: delay_s) == "result"
    assert "ConnectionError" in caplog.text
    assert "secret" not in caplog.text


@pytest.mark.parametrize(("delay_s", "expected_call_count"), [(0, 3), (None, 1)], ids=["transient", "permanent"])
def test_error_is_raised_after_last_attempt(delay_s, expected_call_count):
    function = Mock(side_effect=ConnectionError)
    with pytest.raises(ConnectionError):
        call_with_retry(function, [0, 0], lambda error, default_delay_s: delay_s)
    assert function.call_count == expected_call_count
