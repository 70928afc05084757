"""Base classes for the loopback HTTP servers that tests and benchmarks use."""

import json
import re
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class RequestHandler(BaseHTTPRequestHandler):
    """Reads the request body, and passes itself to the server's `route_request`."""

    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def dispatch(self):
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.route_request(self)

    do_GET = do_HEAD = do_POST = do_PUT = dispatch

    def send_headers(self, status, content_length, headers=()):
        """Send the status line and the headers. The caller sends the body."""
        self.send_response(status)
        for name, value in {"Content-Length": content_length, **dict(headers)}.items():
            self.send_header(name, str(value))
        self.end_headers()

    def respond(self, status, body=b"", headers=()):
        """Send a complete response. A `body` that is not bytes is encoded as JSON."""
        if not isinstance(body, bytes):
            body = json.dumps(body).encode()
            headers = {"Content-Type": "application/json", **dict(headers)}
        self.send_headers(status, len(body), headers)
        if self.command != "HEAD":
            self.wfile.write(body)

    def parse_range(self, file_size):
        """Return the response's status, start, exclusive end and headers for the Range header, if there is one."""
        match = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))
        if not match:
            return 200, 0, file_size, {}
        start = int(match[1])
        end = min(file_size, int(match[2] or file_size) + 1)
        return 206, start, end, {"Content-Range": f"bytes {start}-{end - 1}/{file_size}"}

    def log_message(self, *args):
        pass


class FakeServer(ThreadingHTTPServer):
    """Context manager that serves on a free loopback port in a background thread."""

    request_queue_size = 64

    def __init__(self):
        super().__init__(("127.0.0.1", 0), RequestHandler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.lock = threading.Lock()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, kwargs={"poll_interval": 0.01}, daemon=True).start()
        return self

    def __exit__(self, *exc_info):
        self.shutdown()
        self.server_close()

    def route_request(self, request):
        """Respond to `request`, a `RequestHandler`."""
        raise NotImplementedError

    def handle_error(self, request, client_address):
        if not isinstance(sys.exception(), ConnectionError):  # clients disconnect early by design
            super().handle_error(request, client_address)
