"""An image server on loopback that does what a test tells it to, and remembers what it was asked."""

import contextlib
import threading
import time
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any, NamedTuple


@dataclass
class Reply:
    body: Any = b""  # bytes, or a function that yields chunks, which are sent with no length
    status: int = 200
    headers: dict = field(default_factory=dict)
    delay: float = 0


class Raw(NamedTuple):
    """A whole answer as it goes on the wire. The server then hangs up."""

    data: bytes
    delay: float = 0


def redirect(location, delay=0):
    return Reply(status=302, headers={"Location": location}, delay=delay)


class Request(NamedTuple):
    path: str  # as sent: a whole URL when the server is used as a proxy
    headers: Any
    time: float
    client_port: int


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        site = self.server
        with site.lock:
            site.requests.append(Request(self.path, self.headers, time.monotonic(), self.client_address[1]))
            reply = site.next_reply(self.path)
            site.waiting += 1
            site.peak = max(site.peak, site.waiting)
        site.stopped.wait(reply.delay)
        with site.lock:
            site.waiting -= 1
        if isinstance(reply, Raw):
            self.wfile.write(reply.data)
            self.close_connection = True
            return
        whole = isinstance(reply.body, bytes)
        self.send_response(reply.status)
        framing = {"Content-Length": len(reply.body)} if whole else {"Connection": "close"}
        for name, value in (framing | reply.headers).items():
            self.send_header(name, value)
        self.end_headers()
        for chunk in [reply.body] if whole else reply.body():
            self.wfile.write(chunk)

    do_CONNECT = do_GET

    def handle(self):
        with contextlib.suppress(OSError):  # Clients hang up on purpose.
            super().handle()

    def log_message(self, *_):
        pass


class Site(ThreadingHTTPServer):
    """`pages` maps a path to bytes, a Reply, a Raw, or a list of them to give in turn. Others are 404."""

    request_queue_size = 256
    block_on_close = False

    def __init__(self, pages):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.pages = dict(pages)
        self.requests = []
        self.waiting = self.peak = 0  # requests in their delay: now, and at most
        self.lock = threading.Lock()
        self.stopped = threading.Event()

    def url(self, path="", host="127.0.0.1"):
        return f"http://{host}:{self.server_port}{path}"

    def asked(self):
        """The paths requested so far, robots.txt aside."""
        return [request.path for request in self.requests if not request.path.endswith("/robots.txt")]

    def next_reply(self, path):
        page = self.pages.get(path, Reply(status=404))
        if isinstance(page, list):
            page = page.pop(0) if len(page) > 1 else page[0]
        return Reply(page) if isinstance(page, bytes) else page


@contextlib.contextmanager
def serving(pages=()):
    """Run a Site for the length of the block. Downloads from it need `allow_private`."""
    with Site(pages) as site:
        threading.Thread(target=site.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield site
        finally:
            site.stopped.set()
            site.shutdown()
