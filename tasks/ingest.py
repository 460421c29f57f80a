"""The ingest stage: find the misses, read them in parts, and join what is known to the listing."""

from dataclasses import replace

import pyarrow as pa
import pyarrow.compute as pc

from shardmill import ingest as ingesting
from shardmill.guard import check_failures
from shardmill.ingest.planning import host_names
from shardmill.store.keys import table_key
from shardmill.store.versions import SAMPLES
from shardmill.tasks.execution.executor import Executor
from shardmill.tasks.execution.meters import meter
from shardmill.tasks.execution.progress import Work
from shardmill.tasks.execution.retries import part_task
from shardmill.tasks.list_sources import with_signed_urls
from shardmill.tasks.support.caching import Outcome, save_unless_cached
from shardmill.tasks.support.filters import filter_by_source_columns
from shardmill.tasks.support.guarding import check_losses
from shardmill.tasks.support.parts import Part, folders_of, store_parts
from shardmill.tasks.support.public import advance, stage_task
from shardmill.tasks.support.samples import Samples
from shardmill.tasks.support.stages import stage
from shardmill.tasks.support.state import Run, RunState
from shardmill.tasks.support.table import StoredTable


@stage_task("ingest")
def ingest(samples: Samples) -> Samples:
    """Download or read each image that is new, hash it, decode it once, and keep its thumbnails."""
    return Samples(advance("ingest", samples))


@stage("ingest")
def _ingest(state: RunState, executor: Executor) -> RunState:
    if "ingest" in state.trail:
        return state
    listed = filter_by_source_columns(state.table.so_far(), state.run.recipe)
    samples, unread = ingest_rows(executor, with_signed_urls(state, listed))
    if not unread:
        check_failures(samples, state.listing.summary["sources"], state.run.recipe)
    stored = save_unless_cached(state.run, f"ingested/{table_key(samples)}", {SAMPLES: samples}, {})
    state = replace(state, table=StoredTable(executor.take(stored)), unread=unread)
    if not (unread or state.run.accept_loss or stored.cached):
        # Write checks again. This check spares the hours in between.
        check_losses(state, samples)
    return state


def ingest_rows(executor: Executor, samples: pa.Table) -> tuple[pa.Table, int]:
    """The rows with ingest's columns. A dry run leaves out those that it would read, and counts them."""
    run, recipe = executor.run, executor.run.recipe
    plan = ingesting.plan(
        samples,
        run.store,
        recipe.download,
        part_size=recipe.compute.part_size,
        refresh="ingest" in run.refresh,
    )
    tables = [plan.rows(part) for part in plan.parts]
    count = sum(map(len, tables))
    executor.take(Outcome(None, cached=True, reused=plan.reused))
    if run.dry and tables:
        executor.take(Outcome(None, computed=count))
        unread = pa.concat_tables(tables)["source"]
        samples = samples.filter(pc.invert(pc.is_in(samples["source"], value_set=unread)))
    elif tables:
        at_once = recipe.compute.workers or ingesting.parts_at_once(plan, recipe.download)
        _read(executor, tables, at_once)
    joined = ingesting.join(samples, run.store, recipe.download)
    executor.ledger.remember(joined.uses, joined.notes)
    return joined.samples, count if run.dry else 0


def _read(executor: Executor, tables: list[pa.Table], at_once: int) -> None:
    if not executor.cluster:
        ingesting.start_decoders(len(tables))
    # URLs may hold secrets, so they go to each task in memory, and not through the store.
    parts = store_parts(executor.run, [table.drop_columns("url") for table in tables])
    executor.ledger.remember(folders_of(parts), [])
    arguments = [
        {
            "part": replace(part, follows=n > 0 and _share_a_host(tables[n - 1], tables[n])),
            "urls": tables[n]["url"],
        }
        for n, part in enumerate(parts)
    ]
    executor.map(ingest_part, arguments, at_once, Work("ingest", sum(map(len, tables))))


def _share_a_host(first: pa.Table, second: pa.Table) -> bool:
    """Downloads are in order of host, so only the rows at the cut can."""
    ends = pa.concat_tables([first.slice(len(first) - 1), second.slice(0, 1)])
    return all(ends["fetch"].to_pylist()) and len(host_names(ends["url"]).unique()) == 1


@part_task("ingest: {part}")
def ingest_part(run: Run, part: Part, urls: pa.ChunkedArray) -> Outcome[None]:
    rows = part.table().append_column("url", urls)
    ingesting.ingest_part(rows, run.store, run.recipe.download, meter().counter(str(part)))
    return Outcome(None, computed=part.size)
