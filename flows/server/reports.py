"""Reports on the embedded server. A browser follows no file:// or s3:// link from a web page."""

import base64
import hmac
import json
import os
import re
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from fastapi import FastAPI

STORES_VARIABLE = "SHARDMILL_SERVED_STORES"
ROUTE = "/shardmill/report"
_VERSION = re.compile(r"datasets/\w[\w.-]*/\w+")


def create_app() -> "FastAPI":
    """Prefect's app, and the report of each version in the served stores."""
    from fastapi import HTTPException, Request, Response
    from prefect.server.api.server import create_app

    from shardmill.store import files
    from shardmill.store.report_links import ticket_for

    stores = json.loads(os.environ[STORES_VARIABLE])
    signed_in = b"Basic " + base64.b64encode(os.environ["PREFECT_SERVER_API_AUTH_STRING"].encode())

    def report(request: Request, version: str, ticket: str = "") -> Response:
        # Prefect's password guards only its API, and a report shows the images.
        if not (
            hmac.compare_digest(ticket.encode(), ticket_for(version).encode())
            or hmac.compare_digest(request.headers.get("Authorization", "").encode(), signed_in)
        ):
            challenge = {"WWW-Authenticate": 'Basic realm="shardmill"'}
            raise HTTPException(401, "Open the link in the run's artifacts, or sign in.", challenge)
        if any(_is_version(version, store) for store in stores):
            try:
                page = files.read_bytes(files.join(version, "report.html"))
                return Response(page, headers={"Referrer-Policy": "no-referrer"}, media_type="text/html")
            except FileNotFoundError:
                pass
        raise HTTPException(404, "The stores that are being served hold no such version.")

    app = create_app()
    app.add_api_route(ROUTE, report)
    app.router.routes.insert(0, app.router.routes.pop())  # ahead of the UI, which takes every path
    return app


def _is_version(uri: str, store: str) -> bool:
    return uri.startswith(f"{store}/") and bool(_VERSION.fullmatch(uri[len(store) + 1 :]))
