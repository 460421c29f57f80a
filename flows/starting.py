"""Starting a flow from a terminal, a script or a notebook."""

import contextlib
import os
import re
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from shardmill.errors import InputError, ShardmillError
from shardmill.flows.outcome import RunResult

if TYPE_CHECKING:
    from shardmill.recipe import Recipe

_DRAIN_SECONDS = 5


def run(
    recipe: "Recipe | Mapping[str, Any] | str | os.PathLike[str]",
    *,
    store: str | os.PathLike[str] | None = None,
    overrides: Sequence[str] = (),
    refresh: str | Sequence[str] = (),
    dry_run: bool = False,
) -> RunResult:
    """Build a dataset, on the Prefect server that is configured or else on an embedded one.

    Parameters
    ----------
    recipe
        A Recipe, a mapping of its keys, a recipe file, or a folder of images.
    store
        Where results go, in place of the recipe's `store`.
    overrides
        Changes to the recipe, each `dotted.key=value`.
    refresh
        Stages to compute again, whatever the cache holds.
    dry_run
        Only say what would be reused and computed.
    """
    from shardmill.flows.checks import check_before_work, checked_stages

    stages = checked_stages([refresh] if isinstance(refresh, str) else refresh)
    loaded = load_recipe(recipe, overrides, store and os.fspath(store))
    check_before_work(loaded, writes=not dry_run)
    if dry_run:
        from shardmill.flows.preview import preview

        return preview(loaded, stages)
    with on_a_server("shardmill.flows.pipeline") as pipeline:
        result: RunResult = pipeline.build.with_options(flow_run_name=loaded.name)(loaded, list(stages))
    return result


def load_recipe(given: Any, overrides: Sequence[str] = (), store: str | None = None) -> "Recipe":
    from shardmill.recipe import Recipe
    from shardmill.recipe.loading import make_recipe, read_recipe
    from shardmill.store import files

    if isinstance(given, Recipe):
        return make_recipe(given.model_dump(), overrides, store)
    if isinstance(given, Mapping):
        return make_recipe(given, overrides, store)
    uri = files.absolute(given)
    if uri.lower().endswith((".yaml", ".yml")) or (uri.lower().endswith(".json") and not os.path.isdir(uri)):
        return read_recipe(uri, overrides, store)
    if files.is_local(uri) and not os.path.exists(uri):
        raise InputError(f"{uri} does not exist; name a recipe file or a folder of images.")
    from shardmill.sources import recognise

    return make_recipe({"name": _name_for(uri), "sources": recognise(uri)}, overrides, store)


def _name_for(uri: str) -> str:
    last = uri.split("?")[0].rstrip("/").rsplit("/", 1)[-1]
    return re.sub(r"[^A-Za-z0-9._-]+", "-", last)[:100].strip("._-") or "images"


@contextlib.contextmanager
def on_a_server(module: str) -> Iterator[Any]:
    """Import a module of flows, while a server starts if one must, and keep the terminal clean for them."""
    import importlib

    from shardmill.flows import server
    from shardmill.flows.terminal import progress_on_stderr

    embedded = None if server.is_configured() else server.embedded()
    flows = importlib.import_module(module)
    with embedded.in_use() if embedded else contextlib.nullcontext(), progress_on_stderr():
        _check_server()
        try:
            yield flows
        finally:
            _send_what_is_queued(wait_for_recorder=embedded is not None)


def _check_server() -> None:
    from prefect import get_client

    from shardmill.store.files import redact

    with get_client(sync_client=True) as client:
        if problem := client.api_healthcheck():
            raise ShardmillError(
                redact(f"The Prefect server at {client.api_url} does not answer ({problem}); ")
                + "start it, or unset PREFECT_API_URL to use an embedded one."
            )


def _send_what_is_queued(*, wait_for_recorder: bool) -> None:
    """Prefect sends logs and task states in the background, and an embedded server ends with the process."""
    from prefect.events.worker import EventsWorker
    from prefect.logging.handlers import APILogWorker

    EventsWorker.drain_all(timeout=_DRAIN_SECONDS)
    APILogWorker.drain_all(timeout=_DRAIN_SECONDS)
    if wait_for_recorder:
        time.sleep(0.5)
