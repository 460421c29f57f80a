"""The ingest stage: find the misses, read them in parts, and join what is known to the listing."""

from dataclasses import replace
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
from prefect import Task

from shardmill import ingest as ingesting
from shardmill.cores import core_count
from shardmill.guard import check_failures
from shardmill.ingest import levels, masks, tokens
from shardmill.ingest.indexes import is_web
from shardmill.ingest.planning import host_names
from shardmill.samples.masks import MASK_FILE, mask_files
from shardmill.samples.objects import frame_notes
from shardmill.store.history import History
from shardmill.store.keys import key_of, table_key
from shardmill.store.versions import SAMPLES
from shardmill.tasks.execution.executor import Executor
from shardmill.tasks.execution.meters import meter
from shardmill.tasks.execution.progress import Work
from shardmill.tasks.execution.retries import part_task
from shardmill.tasks.list_sources import with_signed_urls
from shardmill.tasks.support.caching import Outcome, save_unless_cached
from shardmill.tasks.support.filters import filter_by_source_columns
from shardmill.tasks.support.guarding import check_losses
from shardmill.tasks.support.parts import Part, cut_into_parts, folders_of, store_parts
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
    listed = with_signed_urls(state, listed)
    samples, unread = ingest_rows(executor, listed)
    samples, summary = _with_levels(executor, samples)
    if MASK_FILE in samples.column_names:
        downloads = listed["id"].filter(is_web(listed["uri"]) & bool(state.run.recipe.download.resize))
        samples, summary["mask_colors"], unread_masks = _with_masks(executor, samples, downloads)
        unread += unread_masks
    if state.listing.summary["objects"]:
        executor.ledger.remember([], frame_notes(samples))
    if not unread:
        check_failures(samples, state.listing.summary["sources"], state.run.recipe)
    key = key_of(table_key(samples), summary)
    stored = save_unless_cached(state.run, f"ingested/{key}", {SAMPLES: samples}, summary)
    state = replace(state, table=StoredTable(executor.take(stored)), unread=unread)
    if not (unread or state.run.accept_loss or _is_latest(state.run, stored.value.folder)):
        # Write checks again. This check spares the hours in between.
        check_losses(state, samples)
    return state


def _is_latest(run: Run, folder: str) -> bool:
    history = History(run.store, run.recipe.name)
    record = history.record(history.latest())
    return record is not None and folder in record.uses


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
        if any(table["address"].null_count < len(table) for table in tables):
            tokens.bundle_answers(run.store)
    joined = ingesting.join(samples, run.store, recipe.download)
    executor.ledger.remember(joined.uses, joined.notes)
    return joined.samples, count if run.dry else 0


def _earlier(run: Run, name: str) -> Any:
    """What the latest version chose, so that new images change no old one. A refresh chooses anew."""
    history = History(run.store, run.recipe.name)
    latest = None if "ingest" in run.refresh else history.open(history.latest())
    return latest.manifest.get(name) if latest else None


def _with_levels(executor: Executor, samples: pa.Table) -> tuple[pa.Table, dict[str, Any]]:
    run, has_deep = executor.run, samples["depth"].null_count < len(samples)
    named = {source.name for source in (*run.recipe.sources, *run.recipe.audit.avoid) if source.name}
    samples, chosen, notes = levels.choose_levels(
        samples, named, (has_deep and _earlier(run, "levels")) or {}
    )
    if not has_deep:
        return samples, {}
    missing = levels.unscaled(samples, run.store, refresh="ingest" in run.refresh)
    if run.dry and len(missing):
        executor.take(Outcome(None, computed=len(missing)))
        return samples, {"levels": chosen}
    _in_parts(executor, scale_part, missing, "scale deep images")
    samples, uses = levels.join_scaled(samples, run.store)
    executor.ledger.remember(uses, notes)
    return samples, {"levels": chosen}


def _with_masks(
    executor: Executor, samples: pa.Table, shrunk_ids: pa.ChunkedArray
) -> tuple[pa.Table, list[str], int]:
    """The rows with their masks' columns, the masks' colours, and how many rows a dry run left out."""
    run, count = executor.run, len(samples)
    missing = masks.unread_masks(samples, run.store, refresh="ingest" in run.refresh)
    if run.dry and len(missing):
        executor.take(Outcome(None, computed=len(missing)))
        samples = samples.filter(pc.invert(pc.is_in(mask_files(samples)["stamp"], missing["stamp"])))
    else:
        _in_parts(executor, masks_part, missing, "read masks")
    shrunk = pc.is_in(samples["id"], shrunk_ids).to_numpy()
    joined = masks.join_masks(samples, run.store, shrunk, _earlier(run, "mask_colors") or [])
    executor.ledger.remember(joined.uses, joined.notes)
    return joined.samples, joined.colors, count - len(samples)


def _in_parts(executor: Executor, task: Task[..., Any], rows: pa.Table, title: str) -> None:
    if parts := cut_into_parts(executor.run, rows):
        executor.ledger.remember(folders_of(parts), [])
        at_once = executor.run.recipe.compute.workers or core_count()
        executor.map(task, [{"part": part} for part in parts], at_once, Work(title, len(rows)))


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


@part_task("scale deep images: {part}")
def scale_part(run: Run, part: Part) -> Outcome[None]:
    levels.scale_part(part.table(), run.store, meter().counter(str(part)))
    return Outcome(None)


@part_task("read masks: {part}")
def masks_part(run: Run, part: Part) -> Outcome[None]:
    masks.read_part(part.table(), run.store, meter().counter(str(part)))
    return Outcome(None)
