"""The audit and select stages."""

from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from shardmill import audit, ingest, select
from shardmill.images import thumbnails
from shardmill.knn.graph import label_agreement
from shardmill.samples.codes import encode
from shardmill.samples.pixels import read_grays, read_previews
from shardmill.samples.schema import AUDITED, SELECTED
from shardmill.store.keys import key_of, table_key
from shardmill.store.results import Result
from shardmill.tasks.neighbors import QUERIES, Graphs, mapped, mapped_neighbors
from shardmill.tasks.support.caching import Contents, Run, Step, reuse_or_compute, stage_task
from shardmill.tasks.support.table import COLUMNS, Samples, first_rows

_VERDICT = ["status", "reason", "label"]


@stage_task("audit", "audit")
def audit_samples(run: Run, samples: Samples, graphs: Graphs | None) -> Step[Result]:
    table, options = samples.load(*audit.INPUT_COLUMNS), run.recipe.audit

    def compute(scratch: Path) -> tuple[Contents, dict[str, Any]]:
        with ExitStack() as stack:
            evidence = _evidence(run, samples, graphs, stack) if graphs else None
            findings = audit.audit(table, evidence, options)
            agreement = _label_agreement(table, evidence.graph.indices) if evidence else None
        columns = findings.samples.select([*_VERDICT, *AUDITED.names])
        return {COLUMNS: columns}, {"notes": findings.notes, "label_agreement": agreement}

    key = key_of(
        (audit.VERSION, ingest.VERSION, thumbnails.VERSION),
        table_key(table),
        graphs and (graphs.graph.key, graphs.to_train.key),
        options.model_dump(exclude={"decisions", "avoid"}),
    )
    return reuse_or_compute(run, "audit", key, len(table), compute)


def _evidence(run: Run, samples: Samples, graphs: Graphs, stack: ExitStack) -> audit.Evidence:
    table = samples.load("image", "segment", "gray", "preview")
    images = table.take(first_rows(table)).combine_chunks()
    return audit.Evidence(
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


@stage_task("select", "select")
def select_samples(run: Run, samples: Samples, graphs: Graphs | None, classes: list[str]) -> Step[Result]:
    table, options, notes = samples.load(*select.INPUT_COLUMNS), run.recipe.select, []
    if decisions := run.recipe.audit.decisions:
        reviewed = audit.apply_decisions(table, audit.read_decisions(decisions), classes)
        table, notes = reviewed.samples, reviewed.notes

    def compute(scratch: Path) -> tuple[Contents, dict[str, Any]]:
        with ExitStack() as stack:
            features = stack.enter_context(mapped(graphs.matrix)) if graphs else None
            graph = stack.enter_context(mapped_neighbors(graphs.graph)) if graphs else None
            selection = select.select(table, features, graph, classes, options)
        columns = selection.samples.select([*_VERDICT, "labels", *SELECTED.names])
        return {COLUMNS: columns}, {"notes": [*notes, *selection.notes]}

    inputs = table_key(table)
    key = key_of(select.VERSION, inputs, graphs and graphs.graph.key, classes, options.model_dump(), notes)
    return reuse_or_compute(run, "select", key, len(table), compute)
