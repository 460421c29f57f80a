"""Reports on the embedded server. A browser follows no file:// or s3:// link from a web page."""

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
    from fastapi import HTTPException, Response
    from prefect.server.api.server import create_app

    from shardmill.store import files

    stores = json.loads(os.environ[STORES_VARIABLE])

    def report(version: str) -> Response:
        if any(_is_version(version, store) for store in stores):
            try:
                return Response(files.read_bytes(files.join(version, "report.html")), media_type="text/html")
            except FileNotFoundError:
                pass
        raise HTTPException(404, "The stores that are being served hold no such version.")

    app = create_app()
    app.add_api_route(ROUTE, report)
    app.router.routes.insert(0, app.router.routes.pop())  # ahead of the UI, which takes every path
    return app


def _is_version(uri: str, store: str) -> bool:
    return uri.startswith(f"{store}/") and bool(_VERSION.fullmatch(uri[len(store) + 1 :]))
