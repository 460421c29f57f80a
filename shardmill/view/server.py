"""The web server: on loopback, and only for those who have the secret in its link."""

import hmac
import json
import re
import secrets
import socketserver
import sys
import traceback
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from typing import Any
from urllib.parse import parse_qs

from shardmill.errors import InputError, ShardmillError
from shardmill.store.files import redact
from shardmill.view.rendering import File
from shardmill.view.viewer import Viewer

_LARGEST_BODY = 256 << 20
# Any port, since a tunnel may change it. Any other name is a site that points its own at this machine.
_is_loopback = re.compile(r"(127\.0\.0\.1|localhost|\[::1\])(:\d+)?").fullmatch
_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; style-src-attr 'unsafe-inline'; "
        "img-src 'self' data:; connect-src 'self'; base-uri 'none'; form-action 'none'; "
        "frame-ancestors 'none'"
    ),
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Cross-Origin-Opener-Policy": "same-origin",
}


class ViewServer(socketserver.ThreadingTCPServer):
    """The secret is in the path. A cookie would go to every other port of this machine too."""

    allow_reuse_address = daemon_threads = True
    request_queue_size = 64

    def __init__(self, viewer: Viewer, port: int = 0) -> None:
        try:
            super().__init__(("127.0.0.1", port), _Handler)
        except OSError as error:
            raise InputError(
                f"Port {port} can't be used ({error.strerror}); choose another --port."
            ) from error
        self.viewer, self.secret = viewer, secrets.token_urlsafe(18)
        self.link = f"http://127.0.0.1:{self.server_address[1]}/{self.secret}/"

    def handle_error(self, request: Any, client_address: Any) -> None:
        # A browser hangs up on each picture that is scrolled past.
        if not isinstance(sys.exception(), ConnectionError):
            super().handle_error(request, client_address)


class _RefusedError(Exception):
    """Its arguments are a status and a sentence."""


class _Handler(BaseHTTPRequestHandler):
    server: ViewServer
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self) -> None:
        try:
            status, answer = HTTPStatus.OK, self._answer()
        except _RefusedError as error:
            status, answer = error.args[0], {"error": error.args[1]}
            self.close_connection = True  # its body was not read
        except Exception as error:
            status, answer = _status_of(error), {"error": redact(str(error)) or type(error).__name__}
        if not isinstance(answer, File):
            answer = File(json.dumps(answer, separators=(",", ":")).encode(), "application/json")
        self.send_response(status)
        # A version never changes, and a link lasts no longer than its server.
        caching = "private, max-age=3600" if answer.type.startswith("image/") else "no-store"
        headers = {"Content-Type": answer.type, "Content-Length": len(answer.data), "Cache-Control": caching}
        if self.close_connection:
            headers["Connection"] = "close"
        for name, value in (headers | _HEADERS).items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(answer.data)

    do_POST = do_GET

    def log_message(self, format: str, *args: Any) -> None:
        """Each line would hold the secret."""

    def _answer(self) -> Any:
        path, _, parameters = self.path.partition("?")
        secret, slash, name = path[1:].partition("/")
        knows_secret = hmac.compare_digest(secret.encode(), self.server.secret.encode())
        if not (knows_secret and slash and _is_loopback(self.headers.get("Host", ""))):
            raise _RefusedError(HTTPStatus.FORBIDDEN, "Open the whole link that `shardmill view` printed.")
        # Another site may link to the page, and no more.
        if name and self.headers.get("Sec-Fetch-Site", "none") not in ("none", "same-origin"):
            raise _RefusedError(HTTPStatus.FORBIDDEN, "Only the page itself may ask for this.")
        query, viewer = parse_qs(parameters, keep_blank_values=True), self.server.viewer
        if self.command == "GET" and name in viewer.gets:
            return viewer.gets[name](query)
        if self.command == "POST" and name in viewer.posts:
            return viewer.posts[name](query, self._body())
        raise _RefusedError(HTTPStatus.NOT_FOUND, "There is no such page.")

    def _body(self) -> bytes:
        length = self.headers.get("Content-Length", "0")
        if not length.isdecimal() or len(length) > 12 or int(length) > _LARGEST_BODY:
            raise _RefusedError(
                HTTPStatus.BAD_REQUEST, f"The limit for an upload is {_LARGEST_BODY >> 20} MiB."
            )
        return self.rfile.read(int(length))


def _status_of(error: Exception) -> HTTPStatus:
    if isinstance(error, InputError):
        return HTTPStatus.BAD_REQUEST
    if isinstance(error, FileNotFoundError):
        return HTTPStatus.NOT_FOUND
    if not isinstance(error, ShardmillError | OSError):
        print(redact("".join(traceback.format_exception(error))), file=sys.stderr)
    return HTTPStatus.INTERNAL_SERVER_ERROR
