"""The publish stage: the table, the graph, the report, the manifest, and last the `latest` pointer."""

import json
import time
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import pyarrow as pa

from shardmill.errors import DamagedError, InputError
from shardmill.outcome import RunResult, facts_of
from shardmill.samples.codes import tally
from shardmill.samples.schema import STATUSES
from shardmill.store import files
from shardmill.store.carrying import files_of, keeping_stamps
from shardmill.store.growth import bytes_added
from shardmill.store.history import History, Record
from shardmill.store.keys import table_key
from shardmill.store.publishing import describes_version
from shardmill.store.results import save_result
from shardmill.store.retention import apply_retention
from shardmill.store.tidying import tidy_after
from shardmill.store.versions import FORMAT_VERSION, MANIFEST, SAMPLES, Entries, Version
from shardmill.tasks.execution.executor import Executor
from shardmill.tasks.execution.progress import log
from shardmill.tasks.execution.session import end_session
from shardmill.tasks.support import artifacts
from shardmill.tasks.support.caching import Outcome
from shardmill.tasks.support.describing import describe
from shardmill.tasks.support.dry_runs import preview
from shardmill.tasks.support.filters import require_filters
from shardmill.tasks.support.graphs import recall_entry
from shardmill.tasks.support.public import advance, stage_task
from shardmill.tasks.support.samples import Samples
from shardmill.tasks.support.stages import stage
from shardmill.tasks.support.state import RunState, Written
from shardmill.tasks.support.table import kept

# What ingest found for the whole dataset. The next run starts from it, so that it does not drift.
_STEADY = ("levels", "mask_colors")


@stage_task("publish")
def publish(samples: Samples) -> RunResult:
    """Store the table, the report and the manifest, move `latest`, and apply the recipe's `keep_last`."""
    state = advance("publish", samples)
    if state.run.dry:
        return preview(state)
    run, written = state.run, _written(state)
    recipe, history, start = run.recipe, History(run.store, run.recipe.name), time.perf_counter()
    version, donor = history.open(written.version), written.target.donor
    assert version
    worked = any(stage["computed"] for stage in state.ledger.totals().values())
    added = bytes_added(history, version, state.listed_at) if worked else 0
    shared = donor.bytes_shared(version.files) if donor else 0
    end_session(run)
    with keeping_stamps(history, version.version) if recipe.keep_last else nullcontext():
        freed = apply_retention(
            run.store, recipe.name, recipe.keep_last, recipe.keep_days, recipe.keep_downloads_days
        )
    outdated = tidy_after(history, version) if state.moved_latest else 0
    state.ledger.count("publish", seconds=time.perf_counter() - start)
    result = RunResult(
        name=run.recipe.name,
        version=written.version,
        uri=version.uri,
        counts=version.manifest["counts"],
        stages=state.ledger.totals(),
        splits=version.manifest["splits"],
        label_agreement=state.label_agreement,
        notes=[*state.ledger.notes, *freed],
        published=state.moved_latest,
        table=version.file_uri(SAMPLES),
        bytes_added=added,
        bytes_shared=shared,
        bytes_freed=outdated,
    )
    return _summarised(result)


def unpublished(samples: Samples) -> RunResult:
    """The end of a run that stops early: its table goes to the cache."""
    state = samples.state
    if state.run.dry:
        return preview(state)
    table = samples.table()
    stored = save_result(state.run.store, f"cache/tables/{table_key(table)}", {SAMPLES: table})
    result = RunResult(
        name=state.run.recipe.name,
        version=None,
        uri=None,
        stages=state.ledger.totals(),
        label_agreement=state.label_agreement,
        notes=state.ledger.notes,
        table=stored.uri(SAMPLES),
        **_counts_and_splits(table),
    )
    return _summarised(result)


def _written(state: RunState) -> Written:
    if state.written is None:
        raise InputError("tasks.publish needs the result of tasks.write; call that just before it.")
    return state.written


@stage("publish")
def _publish(state: RunState, executor: Executor) -> RunState:
    run, written = state.run, _written(state)
    require_filters(state)
    history, repairs = History(run.store, run.recipe.name), written.target.repairs
    if run.dry:
        executor.ledger.count("publish", **{"reused" if repairs == {} else "computed": written.kept})
        return state
    # The record comes first, so that gc never sees a version without knowing what it needs.
    uses, listed = [*state.ledger.uses, history.parts_folder(written.version)], state.listing.summary
    history.save_record(written.version, Record(state.listed_at, uses, listed["classes"], listed["sources"]))
    version = _complete(state, written, history)
    moved = history.advance(written.version)
    notes = [f"Rebuilt {len(repairs):,} lost or corrupt files of this version."] if repairs else []
    if not moved and (latest := history.latest()) != written.version:
        notes.append(f"latest stays at {latest}, which another run made from a newer listing.")
    artifacts.announce_version(history, written.version, version.manifest["counts"], notes)
    cached = repairs == {} and not moved
    count = written.kept
    executor.take(Outcome(None, cached, 0 if cached else count, count if cached else 0, notes=notes))
    if moved:
        artifacts.show_pictures(state)
    return replace(state, moved_latest=moved)


def _complete(state: RunState, written: Written, history: History) -> Version:
    """The version with its manifest, which is written now unless it is there."""
    store, target = state.run.store, written.target
    version = history.open(written.version)
    if version is None:
        previous = history.latest()
        story = {"previous": previous if previous != written.version else None, "notes": state.ledger.notes}
        table, entries = describe(state, written, story)
        for output in written.outputs:
            entries.update(files_of(output))
        if target.repairs is not None or not target.has(entries, target.sizes()):
            raise DamagedError(store.url, f"lost files of {target.folder} before it was published")
        return _commit(history, written, _manifest(state, written, table, entries) | story)
    if lost := list(filter(describes_version, target.repairs or ())):
        _, entries = describe(state, written, version.manifest)
        # The report may compare with a version that is gone, and the table may name a folder that moved.
        if (now := version.files | {path: entries[path] for path in lost}) != version.files:
            store.write(f"{target.folder}/{MANIFEST}", _encoded(version.manifest | {"files": now}))
    return version


def _encoded(manifest: dict[str, Any]) -> bytes:
    return json.dumps(manifest, indent=1).encode()


def _commit(history: History, written: Written, manifest: dict[str, Any]) -> Version:
    path, content = f"{written.target.folder}/{MANIFEST}", _encoded(manifest)
    if not history.store.create(path, content):
        if theirs := history.open(written.version):
            return theirs
        history.store.write(path, content)  # what was there was corrupt
    return Version(history.store.uri(written.target.folder), manifest)


def _manifest(state: RunState, written: Written, table: pa.Table, entries: Entries) -> dict[str, Any]:
    recipe = files.redact_within(state.run.recipe.model_dump(mode="json", exclude={"compute"}))
    ingested = state.table.base.summary
    return {
        "format_version": FORMAT_VERSION,
        "name": state.run.recipe.name,
        "version": written.version,
        "recipe": recipe,
        **{name: state.listing.summary[name] for name in ("classes", "categories", "sources")},
        **{name: ingested[name] for name in _STEADY if ingested.get(name)},
        **_counts_and_splits(table),
        **recall_entry(state.graphs),
        "outputs": {output["format"]: output for output in recipe["outputs"]},
        "files": dict(sorted(entries.items())),
    }


def _counts_and_splits(table: pa.Table) -> dict[str, Any]:
    counts = tally(table["status"])
    return {
        "counts": {status: counts[status] for status in STATUSES if status in counts},
        "splits": tally(kept(table.select(["status", "split"]))["split"]),
    }


def _summarised(result: RunResult) -> RunResult:
    for line in [*(f"{title}: {value}" for title, value in facts_of(result)), *result.notes]:
        log(line)
    artifacts.show_summary(result.name, result.uri, facts_of(result), result.notes)
    return result
