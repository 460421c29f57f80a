"""A loopback proxy in front of an S3 server, which a test can break."""

import contextlib
import http.client
import os
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import s3fs

_ERRORS = {403: "AccessDenied", 501: "NotImplemented", 503: "ServiceUnavailable"}


class Proxy(ThreadingHTTPServer):
    """`fault(request)` may change the request's headers, and returns None to pass it on.

    Or it returns a status, "reset", "stall", "cut" (half the body, then a reset) or "trickle".
    """

    request_queue_size = 64

    def __init__(self, endpoint):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.upstream, self.closing = endpoint.removeprefix("http://"), threading.Event()
        self.fault = lambda request: None
        # Each request's method and path, and the bytes of its body and of the reply's.
        self.seen = []

    def handle_error(self, request, client_address):
        """A client that timed out has hung up."""


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def relay(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        fault = self.server.fault(self)
        self.close_connection = isinstance(fault, str)
        if fault == "stall":
            self.server.closing.wait()
        if fault in ("reset", "stall"):
            return
        if fault in _ERRORS:
            data = f"<Error><Code>{_ERRORS[fault]}</Code><Message>{_ERRORS[fault]}</Message></Error>".encode()
            status, headers = fault, [("Content-Length", len(data))]
        else:
            with contextlib.closing(http.client.HTTPConnection(self.server.upstream)) as upstream:
                upstream.request(self.command, self.path, body, dict(self.headers))
                reply = upstream.getresponse()
                status, headers, data = reply.status, reply.getheaders(), reply.read()
        self.server.seen.append((self.command, self.path, len(body), len(data)))
        self.send_response_only(status)
        for name, value in headers:
            if name.lower() == "transfer-encoding":
                name, value = "Content-Length", len(data)
            self.send_header(name, value)
        self.end_headers()
        while fault == "trickle" and data and not self.server.closing.wait(0.05):
            data = data[self.wfile.write(data[:1]) :]
        if self.command != "HEAD":
            self.wfile.write(data[: len(data) // 2] if fault == "cut" else data)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = relay

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def proxied(endpoint, monkeypatch):
    """Send this test's S3 requests through a Proxy."""
    with Proxy(endpoint) as proxy:
        threading.Thread(target=proxy.serve_forever, args=(0.02,), daemon=True).start()
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{proxy.server_port}")
        s3fs.S3FileSystem.clear_instance_cache()
        try:
            yield proxy
        finally:
            proxy.closing.set()
            proxy.shutdown()
            s3fs.S3FileSystem.clear_instance_cache()


def forget_credentials(monkeypatch, folder):
    """Leave botocore no credentials to find, and no metadata service to ask."""
    for name in list(os.environ):
        if name.startswith("AWS_") and name not in ("AWS_ENDPOINT_URL", "AWS_DEFAULT_REGION"):
            monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    for name in ("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE", "BOTO_CONFIG"):
        monkeypatch.setenv(name, str(folder / "absent"))
    s3fs.S3FileSystem.clear_instance_cache()
