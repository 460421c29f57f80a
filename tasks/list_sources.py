"""The list stage."""

import logging
import os
import time
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from shardmill.errors import DamagedError
from shardmill.preflight.checks import check_before_work, checked_stages
from shardmill.preflight.recipes import RecipeLike, load_recipe
from shardmill.recipe.secrets import resolved
from shardmill.samples.schema import with_columns
from shardmill.sources import Listing, list_recipe
from shardmill.sources.summary import describe
from shardmill.store import files
from shardmill.store.history import History
from shardmill.store.keys import key_of, table_key
from shardmill.store.objects import Store, open_store
from shardmill.store.versions import OBJECTS, SAMPLES
from shardmill.tasks.execution.executor import Executor
from shardmill.tasks.execution.progress import say
from shardmill.tasks.support.caching import save_unless_cached
from shardmill.tasks.support.dry_runs import draft_store
from shardmill.tasks.support.public import advance, stage_task
from shardmill.tasks.support.samples import Samples
from shardmill.tasks.support.stages import stage
from shardmill.tasks.support.state import Run, RunState
from shardmill.tasks.support.table import StoredTable


@stage_task("list")
def list_sources(
    recipe: RecipeLike,
    *,
    store: str | os.PathLike[str] | None = None,
    overrides: Sequence[str] = (),
    refresh: str | Sequence[str] = (),
    accept_loss: bool = False,
) -> Samples:
    """Start a run: list the sources, with ids, splits and classes. It takes what `flows.run` takes."""
    loaded, draft = resolved(load_recipe(recipe, overrides, store)), draft_store()
    check_before_work(loaded, writes=draft is None)
    run = Run(loaded, draft or open_store(loaded.store), checked_stages(refresh), accept_loss, bool(draft))
    return Samples(advance("list", Samples(RunState.before_listing(run))))


@stage("list")
def _list(state: RunState, executor: Executor) -> RunState:
    run, listed_at = state.run, time.time()
    listing = _listing(run)
    reading = f"Reading {describe(listing, (source.kind for source in run.recipe.sources))}."
    if run.dry:
        executor.ledger.remember([], [reading])
    else:
        say(reading, logging.INFO)
    samples, signed = listing.samples, _is_signed(listing.samples)
    summary: dict[str, Any] = {
        "classes": listing.classes,
        "categories": listing.categories,
        "sources": listing.counts,
        "objects": len(listing.objects),
        "signed": bool(pc.any(signed).as_py()),
    }
    if summary["signed"]:
        samples = with_columns(samples, {"uri": pc.if_else(signed, None, samples["uri"])})
    key = key_of(table_key(samples), table_key(listing.objects), summary)
    contents = {SAMPLES: samples, OBJECTS: listing.objects}
    result = executor.take(save_unless_cached(run, f"list/{key}", contents, summary, len(samples)))
    executor.ledger.remember(listing.uses, listing.notes)
    return replace(state, listing=result, listed_at=listed_at, table=StoredTable(result.only(SAMPLES)))


def _listing(run: Run) -> Listing:
    previous = History(run.store, run.recipe.name).last_listing()
    # Not a dry run's draft: an archive that had to be fetched or unpacked is worth keeping.
    return list_recipe(run.recipe, Store(run.store.url), previous_classes=previous.classes)


def _is_signed(samples: pa.Table) -> pa.ChunkedArray:
    return pc.match_substring_regex(samples["uri"], files.HAS_SECRET).fill_null(False)


def with_signed_urls(state: RunState, samples: pa.Table) -> pa.Table:
    """The stored listing has no URL with a password or a signature, so those are read from the sources."""
    if not state.listing.summary["signed"]:
        return samples
    again = _listing(state.run).samples.select(["id", "uri"])
    rows = pc.index_in(samples["id"], value_set=again["id"])
    if rows.null_count:
        raise DamagedError(state.run.store.url, "has an outdated listing: a source changed during the run")
    return with_columns(samples, {"uri": pc.coalesce(samples["uri"], again["uri"].take(rows))})
