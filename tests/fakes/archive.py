"""A fake Dataverse server, written from the Dataverse API's contract."""

import hashlib
import threading
import time
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from fakes.server import FakeServer


@cache
def _compute_checksum(path, checksum_type, mtime_ns):  # mtime_ns is only part of the cache key
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, checksum_type.replace("-", "").lower()).hexdigest()


def _build_file_entry(file_id, path, root_directory, checksum_type):
    entry = {"label": path.name}
    if path.parent != root_directory:
        entry["directoryLabel"] = path.parent.relative_to(root_directory).as_posix()
    checksum = {"type": checksum_type, "value": _compute_checksum(path, checksum_type, path.stat().st_mtime_ns)}
    entry["dataFile"] = {"id": file_id, "filesize": path.stat().st_size, "checksum": checksum}
    return entry


@dataclass
class _SignedUrl:
    file_path: Path
    use_count: int = 0


class FakeArchive(FakeServer):
    """Serves the files under `directory` as one dataset."""

    def __init__(self, directory, checksum_type="MD5"):
        super().__init__()
        self.file_paths = sorted(path for path in directory.rglob("*") if path.is_file())
        self.file_entries = [
            _build_file_entry(file_id, path, directory, checksum_type) for file_id, path in enumerate(self.file_paths)
        ]

        # Behavior that tests configure.
        self.license = None  # the listing's "license" field
        self.latency_s = 0
        self.use_redirects = True  # redirect each download to a signed URL
        self.max_url_uses = None  # a signed URL expires after this many requests
        self.supports_ranges = True
        self.requires_guestbook = False
        self.restricted_names = set()  # these files return 403
        self.file_error_response = None  # (status, content type) returned for every file
        self.requests_to_rate_limit = 0  # this many requests return 429 with Retry-After
        self.transfers_to_truncate = 0  # this many transfers are disconnected halfway
        self.stall_path = None  # requests whose path contains this string get no response

        # Records that tests assert on.
        self.downloaded_names = []
        self.user_agents = set()
        self.bytes_sent = 0
        self.max_active_transfers = 0
        self.early_retry_count = 0  # requests received before Retry-After had elapsed
        self.stall_started = threading.Event()

        self._active_transfers = 0
        self._retry_deadline = 0
        self._signed_urls = {}
        self._closed = threading.Event()

    def server_close(self):
        self._closed.set()
        super().server_close()

    def route_request(self, request):
        time.sleep(self.latency_s)
        if self.stall_path and self.stall_path in request.path:
            self.stall_started.set()
            return self._closed.wait()
        if time.monotonic() < self._retry_deadline:
            self.early_retry_count += 1
        if self.requests_to_rate_limit:
            self.requests_to_rate_limit -= 1
            self._retry_deadline = time.monotonic() + 1
            return request.respond(429, {"status": "ERROR", "message": "Too many requests"}, {"Retry-After": 1})
        self.user_agents.add(request.headers["User-Agent"])
        if request.path.startswith("/api/datasets/:persistentId?persistentId=doi"):
            version = {"files": self.file_entries, "license": self.license}
            return request.respond(200, {"data": {"latestVersion": version}})
        if self.file_error_response:
            status, content_type = self.file_error_response
            return request.respond(status, b"<html>Are you human?</html>", {"Content-Type": content_type})
        if request.path.startswith("/api/access/datafile/"):
            return self._handle_datafile(request)
        return self._handle_signed_url(request)

    def _handle_datafile(self, request):
        file_id = int(request.path.rpartition("/")[2])
        path = self.file_paths[file_id]
        if path.name in self.restricted_names:
            return request.respond(403, {"status": "ERROR", "message": "Not authorized to access this object."})
        if self.requires_guestbook:
            return request.respond(400, {"status": "ERROR", "message": "A Guestbook response is required."})
        with self.lock:
            self.downloaded_names.append(path.name)
            location = f"/store/{len(self.downloaded_names)}"
            self._signed_urls[location] = _SignedUrl(path)
        if self.use_redirects:
            return request.respond(303, headers={"Location": location})
        return self._send_file(request, path)

    def _handle_signed_url(self, request):
        signed_url = self._signed_urls[request.path]
        signed_url.use_count += 1
        is_expired = self.max_url_uses and signed_url.use_count > self.max_url_uses
        if request.command != "GET" or is_expired:
            return request.respond(403, b"<Error>Request has expired</Error>", {"Content-Type": "application/xml"})
        return self._send_file(request, signed_url.file_path)

    def _send_file(self, request, path):
        size = path.stat().st_size
        status, start, end, headers = request.parse_range(size) if self.supports_ranges else (200, 0, size, {})
        byte_count = end - start
        with self.lock:
            if self.transfers_to_truncate and byte_count > 5000:
                self.transfers_to_truncate -= 1
                byte_count //= 2
                request.close_connection = True
            self.bytes_sent += byte_count
            self._active_transfers += 1
            self.max_active_transfers = max(self.max_active_transfers, self._active_transfers)
        try:
            request.send_headers(status, end - start, headers)
            with path.open("rb") as stream:
                request.connection.sendfile(stream, start, byte_count)
        finally:
            with self.lock:
                self._active_transfers -= 1
