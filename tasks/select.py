"""The select stage."""

from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

from shardmill import audit
from shardmill import select as selecting
from shardmill.samples.schema import SELECTED
from shardmill.store.keys import key_of, table_key
from shardmill.tasks.execution.executor import Executor
from shardmill.tasks.support.arrays import mapped, mapped_neighbors
from shardmill.tasks.support.caching import (
    Contents,
    reuse_or_compute,
)
from shardmill.tasks.support.public import advance, stage_task
from shardmill.tasks.support.samples import Samples
from shardmill.tasks.support.stages import stage
from shardmill.tasks.support.state import RunState
from shardmill.tasks.support.table import COLUMNS

_VERDICT = ["status", "reason", "label"]


@stage_task("select")
def select(samples: Samples) -> Samples:
    """Apply decisions, filters and `where`, then choose a balanced subset."""
    return Samples(advance("select", samples))


@stage("select")
def _select(state: RunState, executor: Executor) -> RunState:
    run, graphs, options = state.run, state.graphs, state.run.recipe.select
    state.require("neighbors" if options.needs_features else "ingest", "tasks.select")
    table, classes, notes = state.table.load(*selecting.INPUT_COLUMNS), state.listing.summary["classes"], []
    if decisions := run.recipe.audit.decisions:
        reviewed = audit.apply_decisions(table, audit.read_decisions(decisions), classes)
        table, notes = reviewed.samples, reviewed.notes

    def compute(scratch: Path) -> tuple[Contents, dict[str, Any]]:
        with ExitStack() as stack:
            features = stack.enter_context(mapped(graphs.matrix)) if graphs else None
            graph = stack.enter_context(mapped_neighbors(graphs.graph)) if graphs else None
            selection = selecting.select(table, features, graph, classes, options)
        columns = selection.samples.select([*_VERDICT, "labels", *SELECTED.names])
        return {COLUMNS: columns}, {"notes": [*notes, *selection.notes]}

    inputs = table_key(table)
    key = key_of(selecting.VERSION, inputs, graphs and graphs.graph.key, classes, options.model_dump(), notes)
    result = executor.take(reuse_or_compute(run, "select", key, len(table), compute))
    return replace(state, table=state.table.under(result))
