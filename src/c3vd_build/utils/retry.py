"""Retrying requests after transient errors, for the archive and the Hub."""

import logging
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from email.utils import parsedate_to_datetime

_logger = logging.getLogger(__name__)


def call_with_retry[Result](
    function: Callable[[], Result],
    default_delays_s: Iterable[float],
    get_delay_s: Callable[[Exception, float], float | None],
) -> Result:
    """Return `function()`, with at most one retry for each of `default_delays_s`. Raise the last error.

    `get_delay_s(error, default_delay_s)` returns the delay before the retry, or None if the error is permanent.
    """
    for default_delay_s in default_delays_s:
        try:
            return function()
        except Exception as error:
            delay_s = get_delay_s(error, default_delay_s)
            if delay_s is None:
                raise
            # Only the type is logged, because the message may contain a signed URL.
            _logger.debug("Retrying in %.1f s after %s", delay_s, type(error).__name__)
        time.sleep(delay_s)
    return function()


def parse_retry_after_s(headers: Mapping[str, str]) -> float | None:
    """Return the delay in the Retry-After header (seconds or a date), or None if it is absent or invalid."""
    header = headers.get("Retry-After", "").strip()
    if header.isdecimal():
        return float(header)
    with suppress(ValueError):
        return max(0.0, float(parsedate_to_datetime(header).timestamp()) - time.time())
    return None
