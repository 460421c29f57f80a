"""Reports on the embedded server. A browser follows no file:// or s3:// link from a web page."""

import base64
import contextlib
import hashlib
import hmac
import os
import re
from typing import TYPE_CHECKING

from shardmill.errors import ShardmillError

if TYPE_CHECKING:
    from fastapi import FastAPI

STORES_VARIABLE = "SHARDMILL_SERVED_STORES"
ROUTE = "/shardmill/report"
_VERSION = re.compile(r"(.*)/datasets/\w[\w.-]*/\w+")


def add_route(app: "FastAPI", stores: list[str]) -> None:
    """A run's ticket opens the version that it made, in any store. The password opens those in `stores`."""
    from fastapi import HTTPException, Request, Response

    from shardmill.store.report_links import ticket_for

    signed_in = b"Basic " + base64.b64encode(os.environ["PREFECT_SERVER_API_AUTH_STRING"].encode())

    def report(request: Request, version: str, ticket: str = "") -> Response:
        # Prefect's password guards only its API, and a report shows the images.
        has_ticket = hmac.compare_digest(ticket.encode(), ticket_for(version).encode())
        if not (
            has_ticket or hmac.compare_digest(request.headers.get("Authorization", "").encode(), signed_in)
        ):
            challenge = {"WWW-Authenticate": 'Basic realm="shardmill"'}
            raise HTTPException(401, "Open the link in the run's artifacts, or sign in.", challenge)
        named = _VERSION.fullmatch(version)
        if not (named and (has_ticket or named[1] in stores) and (page := _published_report(version))):
            raise HTTPException(404, "There is no such version, or its report was changed or removed.")
        return Response(page, headers={"Referrer-Policy": "no-referrer"}, media_type="text/html")

    app.add_api_route(ROUTE, report)
    app.router.routes.insert(0, app.router.routes.pop())  # ahead of the UI, which takes every path


def _published_report(uri: str) -> bytes | None:
    """Only the bytes that the manifest lists, and so not a file that a link in their place leads to."""
    from shardmill.store import files
    from shardmill.store.versions import REPORT, open_version

    with contextlib.suppress(ShardmillError, FileNotFoundError):
        version = open_version(uri)
        page = files.read_bytes(version.file_uri(REPORT))
        if hashlib.sha256(page).hexdigest() == version.files.get(REPORT, {}).get("sha256"):
            return page
    return None
