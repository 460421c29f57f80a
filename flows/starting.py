"""Starting a flow from a terminal, a script or a notebook."""

import contextlib
import gc
import inspect
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, get_args

from shardmill.errors import InputError
from shardmill.outcome import RunResult, Stop

if TYPE_CHECKING:
    from shardmill.recipe import Recipe


def run(
    recipe: "Recipe | Mapping[str, Any] | str | os.PathLike[str]",
    *,
    store: str | os.PathLike[str] | None = None,
    overrides: Sequence[str] = (),
    refresh: str | Sequence[str] = (),
    dry_run: bool = False,
    accept_loss: bool = False,
    until: str | None = None,
) -> RunResult:
    """Build a dataset, on the Prefect server that is configured or else on an embedded one.

    Parameters
    ----------
    recipe
        A Recipe, a mapping of its keys, a recipe file, a folder of images, or a pandas or Arrow table.
    store
        Where results go, in place of the recipe's `store`.
    overrides
        Changes to the recipe, each `dotted.key=value`.
    refresh
        Stages to compute again, whatever the cache holds.
    dry_run
        Only say what would be reused and computed.
    accept_loss
        Publish although the sources lost much of the latest version.
    until
        Stop after this stage, and publish nothing.
    """
    from shardmill.flows import server

    if not dry_run:
        server.start_early()
    with _importing():
        from shardmill.flows.warming import warming_up
        from shardmill.preflight.checks import check_before_work, checked_stages
        from shardmill.preflight.recipes import load_recipe
        from shardmill.recipe.secrets import resolved
        from shardmill.sources import tables_as_files

    stages = list(checked_stages(refresh))
    if until is not None and until not in (stops := get_args(Stop)):
        raise InputError(f"--until {until} names no stage before publish; those are {', '.join(stops)}.")
    with tables_as_files(recipe) as given:
        loaded = resolved(load_recipe(given, overrides, store))
        check_before_work(loaded, writes=not dry_run)
        with (
            contextlib.nullcontext() if dry_run else warming_up(loaded, until),
            _without_prefect(loaded) if dry_run else _on_a_server() as build,
        ):
            result: RunResult = build(loaded, stages, accept_loss, until)
    return result


@contextlib.contextmanager
def _without_prefect(recipe: "Recipe") -> Iterator[Any]:
    """The flow's function, for a dry run."""
    with _importing():
        from shardmill.flows.pipeline import build
        from shardmill.store.objects import open_store
        from shardmill.tasks.support.dry_runs import dry_run

    with dry_run(open_store(recipe.store)):
        yield inspect.unwrap(build.fn)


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

        embedded = server.embedded()
        # Imported while the server starts; each takes seconds.
        from shardmill.flows.pipeline import build
        from shardmill.flows.ui.terminal import progress_on_stderr

    with embedded.in_use() if embedded else server.answering(), progress_on_stderr():
        yield build
