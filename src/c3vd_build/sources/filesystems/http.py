"""HTTP range requests, with retries and renewal of expiring signed URLs."""

import io
import json
import logging
import re
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from functools import cache, partial
from itertools import chain
from typing import Any, BinaryIO, cast

import httpx2

from c3vd_build.errors import RemoteError, SourceUnavailableError
from c3vd_build.sources.filesystems.base import ByteRange
from c3vd_build.utils.retry import call_with_retry, parse_retry_after_s

_CONNECTIONS_PER_PROCESS = 4
_RETRY_DELAYS_S = (0.1, 0.5, 1, 2, 4, 8, 15, 30)
_BATCH_BYTES = 12_000_000
_PREFETCH_BATCH_COUNT = 3
_TAIL_BYTES = 4096
_EXPIRED_URL_STATUSES = (400, 401, 403, 404, 410)
_MAX_SERVER_MESSAGE_LENGTH = 400

_logger = logging.getLogger(__name__)

# The archive counts each redirect as a download, so the signed URL is cached until it expires. Never log one.
_signed_urls: dict[str, str] = {}
_redirect_lock = threading.Lock()
# A Retry-After that one thread receives delays every thread's requests to that host.
_retry_deadline_by_host: dict[str, float] = {}


class RangeNotSupportedError(RemoteError):
    """The server did not return the requested byte range."""


@dataclass
class RemoteBlob:
    """A file on an HTTP server."""

    url: str
    name: str
    size: int
    rejection_hint: str  # shown if the server rejects a request
    signed_url: str | None = None  # the target of the last redirect; a field, so that workers receive it

    def open(self) -> BinaryIO:
        return cast(BinaryIO, _SeekableStream(self))

    @contextmanager
    def open_reader(self, byte_ranges: Sequence[ByteRange]) -> Iterator[Callable[[ByteRange], memoryview]]:
        """Open a reader that merges adjacent ranges into one request, and prefetches a few batches."""
        batches = _split_into_batches(byte_ranges)
        batch_index_by_range = {byte_range: index for index, batch in enumerate(batches) for byte_range in batch}
        futures_by_batch: dict[int, dict[ByteRange, Future[bytes]]] = {}

        def read_prefetched(byte_range: ByteRange) -> memoryview:
            current_index = batch_index_by_range[byte_range]
            for index in list(futures_by_batch):
                if index < current_index:
                    del futures_by_batch[index]
            for index in range(current_index, min(current_index + _PREFETCH_BATCH_COUNT + 1, len(batches))):
                if index not in futures_by_batch:
                    merged_ranges = _merge_ranges(batches[index])
                    futures_by_batch[index] = {merged: pool.submit(self.read_range, merged) for merged in merged_ranges}

            start, end = byte_range
            futures = futures_by_batch[current_index]
            enclosing_range = next(merged for merged in futures if merged[0] <= start and end <= merged[1])
            offset = enclosing_range[0]
            return memoryview(futures[enclosing_range].result())[start - offset : end - offset]

        pool = ThreadPoolExecutor(_CONNECTIONS_PER_PROCESS)
        try:
            yield read_prefetched
        finally:
            pool.shutdown(wait=False, cancel_futures=True)

    def read_range(self, byte_range: ByteRange) -> bytes:
        return b"".join(self.stream_range(*byte_range))

    def stream_range(self, start: int, end: int) -> Iterator[bytes]:
        """Yield the bytes from `start` up to `end`, resuming after dropped connections and expired URLs."""
        while start < end:
            try:
                chunks = call_with_retry(partial(self._start_transfer, start, end), _RETRY_DELAYS_S, get_retry_delay_s)
            except httpx2.HTTPError as error:
                raise RemoteError(
                    f"The transfer of {self.name} failed after {len(_RETRY_DELAYS_S)} retries ({error}).",
                    "Check the network and run the same command again; finished work is kept.",
                ) from error
            # The transfer has made progress, so the remainder starts with a full set of retries.
            try:
                for chunk in chunks:
                    yield chunk
                    start += len(chunk)
            except httpx2.HTTPError as error:
                _logger.debug("Resuming %s at byte %d after %s", self.name, start, type(error).__name__)

    def _start_transfer(self, start: int, end: int) -> Iterator[bytes]:
        """Return the chunks of one response, after the first chunk has arrived."""
        chunks = self._iter_chunks(start, end)
        return chain([next(chunks)], chunks)

    def _iter_chunks(self, start: int, end: int) -> Iterator[bytes]:
        with closing(self._request_range(start, end)) as response:
            self._check_range_response(response, start, end)
            for chunk in response.iter_raw():
                yield chunk[: end - start]
                start += len(chunk)
                if start > end:
                    return
        if start < end:
            raise httpx2.HTTPError("the response ended early")

    def _request_range(self, start: int, end: int) -> httpx2.Response:
        def request_url(url: str) -> httpx2.Response:
            request = get_client().build_request("GET", url, headers={"Range": f"bytes={start}-{end - 1}"})
            return send_request(request)

        cached_url = _signed_urls.get(self.url, self.signed_url)
        if cached_url:
            response = request_url(cached_url)
            if response.status_code not in _EXPIRED_URL_STATUSES:
                self.signed_url = cached_url
                return response
            response.close()
            _logger.debug("Renewing the signed URL of %s after HTTP %d", self.name, response.status_code)

        # An expired URL fails in several threads at once, and only one of them should request a new one.
        with _redirect_lock if cached_url else nullcontext():
            latest_url = _signed_urls.get(self.url, cached_url)
            response = request_url(latest_url if latest_url and latest_url != cached_url else self.url)
            if response.is_success:
                self.signed_url = _signed_urls[self.url] = str(response.url)
            return response

    def _check_range_response(self, response: httpx2.Response, start: int, end: int) -> None:
        check_response(response, self.name, self.rejection_hint)
        content_range = response.headers.get("Content-Range", "")
        is_complete_file = response.status_code == 200 and (start, end) == (0, self.size)
        is_requested_range = response.status_code == 206 and content_range.startswith(f"bytes {start}-")
        if not (is_complete_file or is_requested_range):
            raise RangeNotSupportedError(
                f"The server does not support range requests for {self.name}, so zips cannot be read remotely.",
                "Fetch them with `c3vd-build download RAW`, then build from RAW.",
            )


@cache
def get_client() -> httpx2.Client:
    """Return this process's HTTP client for the archive."""
    headers = {"User-Agent": "c3vd-build (C3VD dataset converter)", "Accept-Encoding": "identity"}
    return httpx2.Client(headers=headers, follow_redirects=True, timeout=httpx2.Timeout(60, connect=15))


def send_request(request: httpx2.Request) -> httpx2.Response:
    """Wait for the host's Retry-After deadline, and return a streaming response whose body is not read yet."""
    retry_deadline = _retry_deadline_by_host.get(request.url.host, 0)
    time.sleep(max(0, retry_deadline - time.monotonic()))
    return get_client().send(request, stream=True)


def check_response(response: httpx2.Response, resource_name: str, rejection_hint: str) -> None:
    """Raise httpx2.HTTPError for a transient failure, and SourceUnavailableError for a permanent one."""
    status = response.status_code
    if status in (408, 429) or status >= 500:
        raise _TransientStatusError(response)
    if status >= 300 or "html" in response.headers.get("Content-Type", ""):
        description = f"HTTP {status}" if status >= 300 else "an HTML page"
        if server_message := _extract_server_message(response):
            description += f' ("{server_message}")'
        raise SourceUnavailableError(f"The archive returned {description} for {resource_name}.", rejection_hint)


def get_retry_delay_s(error: Exception, default_delay_s: float) -> float | None:
    """Return the server's Retry-After delay, else `default_delay_s`. Return None if `error` is not transient."""
    if not isinstance(error, httpx2.HTTPError):
        return None
    if isinstance(error, _TransientStatusError) and error.retry_after_s:
        _logger.warning("The archive is busy (%s). Waiting %.0f s (Retry-After).", error, error.retry_after_s)
        _retry_deadline_by_host[error.host] = time.monotonic() + error.retry_after_s
        return error.retry_after_s
    # The text of an httpx2 exception may contain a signed URL.
    reason = error if isinstance(error, _TransientStatusError) else type(error).__name__
    _logger.debug("Retrying an archive request in %g s after %s", default_delay_s, reason)
    return default_delay_s


class _TransientStatusError(httpx2.HTTPError):
    def __init__(self, response: httpx2.Response) -> None:
        super().__init__(f"HTTP {response.status_code}")
        self.host = response.url.host
        self.retry_after_s = parse_retry_after_s(response.headers)


class _SeekableStream(io.RawIOBase):
    """A minimal file object from which zipfile can read the central directory.

    The end of the file is cached, so that zipfile's small reads there take one request.
    """

    def __init__(self, blob: RemoteBlob) -> None:
        self._blob = blob
        self._position = 0
        self._tail_start = max(0, blob.size - _TAIL_BYTES)
        self._tail = blob.read_range((self._tail_start, blob.size))

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        origins = {io.SEEK_SET: 0, io.SEEK_CUR: self._position, io.SEEK_END: self._blob.size}
        self._position = max(0, origins[whence] + offset)
        return self._position

    def readinto(self, buffer: Any) -> int:
        start = self._position
        end = min(start + len(buffer), self._blob.size)
        fetched = self._blob.read_range((start, min(end, self._tail_start)))
        cached = self._tail[max(0, start - self._tail_start) : max(0, end - self._tail_start)]
        data = fetched + cached
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)


def _split_into_batches(byte_ranges: Sequence[ByteRange]) -> list[list[ByteRange]]:
    """Split the ranges, in order, into batches of about _BATCH_BYTES."""
    batches: list[list[ByteRange]] = []
    remaining_bytes = 0
    for start, end in byte_ranges:
        if remaining_bytes <= 0:
            batches.append([])
            remaining_bytes = _BATCH_BYTES
        batches[-1].append((start, end))
        remaining_bytes -= end - start
    return batches


def _merge_ranges(byte_ranges: list[ByteRange]) -> list[ByteRange]:
    """Merge ranges across every gap that is at most 5% of the length of the range after it."""
    merged: list[ByteRange] = []
    for start, end in sorted(byte_ranges):
        if merged and start - merged[-1][1] <= (end - start) // 20:
            previous_start, previous_end = merged[-1]
            merged[-1] = (previous_start, max(end, previous_end))
        else:
            merged.append((start, end))
    return merged


def _extract_server_message(response: httpx2.Response) -> str:
    """Return the error text in Dataverse's JSON, in its storage's XML, or in the title of a firewall's page."""
    text = next(response.iter_text(100_000), "")
    if match := re.search(r"<(title|message)>(.*?)</\1>", text, re.IGNORECASE | re.DOTALL):
        text = match[2]
    with suppress(ValueError, KeyError, TypeError):
        text = str(json.loads(text)["message"])
    words = re.sub(r"<[^>]*>", " ", text).split()
    return " ".join(words)[:_MAX_SERVER_MESSAGE_LENGTH]
