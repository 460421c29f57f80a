"""The embedded server's app: Prefect's, with what `serve` adds to it."""

import asyncio
import contextlib
import json
import os
from collections.abc import AsyncIterator

from fastapi import FastAPI
from prefect.server.api import server

from shardmill.flows.server import database, history, own_runs, reports
from shardmill.flows.server.refreshing import with_refresh_script


def create_app() -> FastAPI:
    keep = own_runs.runs_to_keep(own_runs.USUALLY_KEPT if database.prepare() else 0)
    history.skip_routine_events()
    app = server.create_app()
    prefects = app.router.lifespan_context

    @contextlib.asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        async with prefects(app):
            pruning = asyncio.create_task(history.keep_pruning(keep))
            yield
            pruning.cancel()

    if keep:
        app.router.lifespan_context = lifespan
    if stores := os.environ.get(reports.STORES_VARIABLE):
        reports.add_route(app, json.loads(stores))
        app.add_middleware(with_refresh_script)
    return app
