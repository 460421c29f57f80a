"""The select stage."""

from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

from shardmill import select as selecting
from shardmill.audit import decisions
from shardmill.samples.schema import SELECTED
from shardmill.store.keys import key_of, table_key
from shardmill.tasks.execution.executor import Executor
from shardmill.tasks.support.arrays import mapped, mapped_neighbors
from shardmill.tasks.support.caching import Contents, reuse_or_compute
from shardmill.tasks.support.graphs import graph_identity
from shardmill.tasks.support.public import advance, stage_task
from shardmill.tasks.support.samples import Samples
from shardmill.tasks.support.stages import stage
from shardmill.tasks.support.state import RunState
from shardmill.tasks.support.table import COLUMNS

_PATHS = ("source", "key")


@stage_task("select")
def select(samples: Samples) -> Samples:
    """Apply decisions, filters and `where`, then choose a balanced subset."""
    return Samples(advance("select", samples))


@stage("select")
def _select(state: RunState, executor: Executor) -> RunState:
    run, graphs, options = state.run, state.graphs, state.run.recipe.select
    state.require("neighbors" if options.needs_features else "ingest", "tasks.select")
    reviewing = run.recipe.audit.decisions
    names = [*selecting.INPUT_COLUMNS, *(decisions.READ_COLUMNS if reviewing else ())]
    named = selecting.named_columns(state.table.so_far(), options) if options.names_columns else {}
    table = undecided = state.table.load(*dict.fromkeys([*names, *named.values()]))
    classes, changed = state.listing.summary["classes"], ["status", "reason", *SELECTED.names]
    notes: list[str] = []
    if reviewing:
        table, notes, classes = decisions.apply_decisions(table, decisions.read_decisions(reviewing), classes)
        changed = list(dict.fromkeys([*changed, *decisions.CHANGED_COLUMNS]))
    matrix = graphs.matrix if graphs and options.needs_features else None
    graph = graphs.graph if graphs and options.strategy == "novel" else None

    def compute(scratch: Path) -> tuple[Contents, dict[str, Any]]:
        with ExitStack() as stack:
            features = stack.enter_context(mapped(matrix)) if matrix else None
            nearest = stack.enter_context(mapped_neighbors(graph)) if graph else None
            selection = selecting.select(table, features, classes, options, undecided, nearest)
        return {COLUMNS: selection.samples.select(changed)}, {"notes": [*notes, *selection.notes]}

    # Paths only find the samples that decisions name, and a folder that moved changes no result.
    inputs = [
        table_key(one.select([name for name in one.column_names if name in named or name not in _PATHS]))
        for one in ([table, undecided] if reviewing else [table])
    ]
    vectors = graph_identity(graph) if graph else matrix and matrix.key
    key = key_of(selecting.VERSION, inputs, vectors, classes, options.model_dump(), notes)
    result = executor.take(reuse_or_compute(run, "select", key, len(table), compute))
    listing = replace(state.listing, summary=state.listing.summary | {"classes": classes})
    return replace(state, table=state.table.under(result), listing=listing)
