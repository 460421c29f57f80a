"""Finding a wrong column in select's options before any heavy work."""

from dataclasses import replace

import pyarrow as pa

from shardmill.errors import InputError
from shardmill.outcome import Ledger
from shardmill.samples.codes import equals
from shardmill.samples.schema import AVOID
from shardmill.select import named_columns
from shardmill.steps.batch import FeaturesNeededError
from shardmill.store.keys import table_key
from shardmill.store.versions import SAMPLES
from shardmill.tasks.execution.executor import Executor
from shardmill.tasks.ingest import ingest_rows
from shardmill.tasks.list_sources import with_signed_urls
from shardmill.tasks.steps import add_step_columns
from shardmill.tasks.support.caching import save_unless_cached
from shardmill.tasks.support.filters import filter_by_source_columns
from shardmill.tasks.support.samples import Samples
from shardmill.tasks.support.stages import with_repair
from shardmill.tasks.support.state import RunState
from shardmill.tasks.support.table import StoredTable, kept

_TRIED_SAMPLES = 3


def check_named_columns(samples: Samples) -> None:
    """For a flow that has no tasks of the user's, so that the recipe tells all of its columns."""
    # In place, since Prefect draws an edge only from the very object that a task returned.
    samples.state = with_repair(samples.state, _checked)


def _checked(state: RunState) -> RunState:
    recipe = state.run.recipe
    if not recipe.select.names_columns:
        return state
    try:
        named_columns(state.table.so_far(), recipe.select)
    except InputError:
        if not recipe.steps:
            raise
        state, sample = _try_the_steps(state)
        if sample:
            named_columns(sample, recipe.select)
    return state


def _try_the_steps(state: RunState) -> tuple[RunState, pa.Table | None]:
    """One sample with the columns of the steps, if it can be had. The run reuses that work."""
    if state.run.dry:
        return state, None
    run, made = replace(state.run, refresh=()), None
    listed = kept(filter_by_source_columns(state.table.so_far(), run.recipe))
    listed = with_signed_urls(state, listed.filter(~equals(listed["split"], AVOID))[:_TRIED_SAMPLES])
    executor = Executor(run, "ingest", Ledger())
    for row in range(len(listed)):
        executor.stage = "ingest"
        one, _ = ingest_rows(executor, listed[row : row + 1])
        table = StoredTable(
            executor.take(save_unless_cached(run, f"ingested/{table_key(one)}", {SAMPLES: one}, {}))
        )
        executor.stage = "steps"
        try:
            for step in run.recipe.steps:
                table = add_step_columns(executor, table, step, None)
        except FeaturesNeededError:
            break
        if made := kept(table.so_far()):
            break
    ledger = Ledger(state.ledger.totals(), [*state.ledger.uses, *executor.ledger.uses], state.ledger.notes)
    ledger.credit(executor.ledger.tally)
    return replace(state, ledger=ledger), made
