"""Starting a flow from a terminal, a script or a notebook."""

import contextlib
import gc
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from shardmill.errors import InputError
from shardmill.outcome import RunResult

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
    from shardmill.flows import server

    if not dry_run:
        server.start_early()
    with _importing():
        from shardmill.preflight.checks import check_before_work, checked_stages

    stages = checked_stages([refresh] if isinstance(refresh, str) else refresh)
    loaded = load_recipe(recipe, overrides, os.fspath(store) if store else None)
    check_before_work(loaded, writes=not dry_run)
    if dry_run:
        from shardmill.tasks.support.dry_runs import preview

        return preview(loaded, stages)
    with _on_a_server() as build:
        result: RunResult = build(loaded, list(stages))
    return result


def load_recipe(given: Any, overrides: Sequence[str] = (), store: str | None = None) -> "Recipe":
    from shardmill.recipe import Recipe
    from shardmill.recipe.loading import make_recipe, parse_recipe, read_recipe
    from shardmill.store import files

    if isinstance(given, Recipe):
        return make_recipe(given.model_dump(), overrides, store)
    if isinstance(given, Mapping):
        return make_recipe(given, overrides, store)
    uri = files.absolute(given)
    if uri.lower().endswith((".yaml", ".yml")):
        return read_recipe(uri, overrides, store)
    is_json = uri.lower().endswith(".json") and not os.path.isdir(uri)
    if is_json and re.search(r'"sources"\s*:', text := files.read_text(uri)):
        return parse_recipe(text, uri, overrides, store)
    if files.is_local(uri) and not os.path.exists(uri):
        raise InputError(f"{uri} does not exist; name a recipe file or a folder of images.")
    from shardmill.sources import name_for, recognise
    from shardmill.store.objects import open_store

    return make_recipe(
        {"name": name_for(uri), "sources": recognise(uri, open_store(store))}, overrides, store
    )


@contextlib.contextmanager
def _importing() -> Iterator[None]:
    """Imports make no garbage to speak of, and looking for it is a quarter of their time."""
    was_collecting = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_collecting:
            gc.enable()


@contextlib.contextmanager
def _on_a_server() -> Iterator[Any]:
    """The flow, with a server to run on and a clean terminal."""
    with _importing():
        from shardmill.flows import server
        from shardmill.flows.ui.terminal import progress_on_stderr

        embedded = server.embedded()
        # Imported while the server starts; each takes seconds.
        from shardmill.flows.pipeline import build

    with embedded.in_use() if embedded else server.answering(), progress_on_stderr():
        try:
            yield build
        finally:
            if embedded:
                _send_what_is_queued()


def _send_what_is_queued() -> None:
    """Prefect sends logs and task states in the background, and an embedded server ends with the process."""
    from prefect.events.worker import EventsWorker
    from prefect.logging.handlers import APILogWorker

    EventsWorker.drain_all(timeout=_DRAIN_SECONDS)
    APILogWorker.drain_all(timeout=_DRAIN_SECONDS)
