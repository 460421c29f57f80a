"""The audit stage."""

from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from shardmill import audit as auditing
from shardmill import ingest
from shardmill.images import thumbnails
from shardmill.knn.graph import label_agreement
from shardmill.samples.codes import encode
from shardmill.samples.pixels import read_grays, read_previews
from shardmill.samples.schema import AUDITED
from shardmill.store.keys import key_of, table_key
from shardmill.tasks.execution.executor import Executor
from shardmill.tasks.support.arrays import QUERIES, mapped, mapped_neighbors
from shardmill.tasks.support.caching import (
    Contents,
    reuse_or_compute,
)
from shardmill.tasks.support.public import advance, stage_task
from shardmill.tasks.support.samples import Samples
from shardmill.tasks.support.stages import stage
from shardmill.tasks.support.state import Graphs, Run, RunState
from shardmill.tasks.support.table import COLUMNS, StoredTable, first_rows

_VERDICT = ["status", "reason", "label"]


@stage_task("audit")
def audit(samples: Samples) -> Samples:
    """Find duplicates, leaks, wrong labels and outliers, and drop or flag them."""
    return Samples(advance("audit", samples))


@stage("audit")
def _audit(state: RunState, executor: Executor) -> RunState:
    run, samples, graphs, options = state.run, state.table, state.graphs, state.run.recipe.audit
    state.require("neighbors" if options.needs_features else "ingest", "tasks.audit")
    table = samples.load(*auditing.INPUT_COLUMNS)

    def compute(scratch: Path) -> tuple[Contents, dict[str, Any]]:
        with ExitStack() as stack:
            evidence = _evidence(run, samples, graphs, stack) if graphs else None
            findings = auditing.audit(table, evidence, options)
            agreement = _label_agreement(table, evidence.graph.indices) if evidence else None
        columns = findings.samples.select([*_VERDICT, *AUDITED.names])
        return {COLUMNS: columns}, {"notes": findings.notes, "label_agreement": agreement}

    key = key_of(
        (auditing.VERSION, ingest.VERSION, thumbnails.VERSION),
        table_key(table),
        graphs and (graphs.graph.key, graphs.to_train.key),
        options.model_dump(exclude={"decisions", "avoid"}),
    )
    result = executor.take(reuse_or_compute(run, "audit", key, len(table), compute))
    return replace(state, table=samples.under(result), label_agreement=result.summary["label_agreement"])


def _evidence(run: Run, samples: StoredTable, graphs: Graphs, stack: ExitStack) -> auditing.Evidence:
    table = samples.load("image", "segment", "gray", "preview")
    images = table.take(first_rows(table)).combine_chunks()
    return auditing.Evidence(
        features=stack.enter_context(mapped(graphs.matrix)),
        graph=stack.enter_context(mapped_neighbors(graphs.graph)),
        metric=run.recipe.neighbors.metric,
        to_train=stack.enter_context(mapped_neighbors(graphs.to_train)),
        evaluation_images=stack.enter_context(mapped(graphs.to_train, QUERIES)),
        grays=lambda numbers: read_grays(run.store, images.take(numbers)),
        previews=lambda numbers: read_previews(run.store, images.take(numbers)),
    )


def _label_agreement(table: pa.Table, indices: np.ndarray) -> float | None:
    return label_agreement(indices, encode(table["label"])[0][first_rows(table)])
