"""The audit stage."""

from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from shardmill import audit as auditing
from shardmill import ingest
from shardmill.audit import proof
from shardmill.images import thumbnails
from shardmill.knn.graph import label_agreement
from shardmill.recipe import Recipe
from shardmill.samples.codes import encode
from shardmill.samples.objects import displayed_objects
from shardmill.samples.pixels import IMAGE_COLUMNS, picture_keys, read_grays, read_images, read_previews
from shardmill.samples.rows import rows_of_images
from shardmill.samples.schema import AUDITED
from shardmill.sources.splits import split_name
from shardmill.store.history import History
from shardmill.store.keys import key_of, table_key
from shardmill.store.results import find_result
from shardmill.store.versions import OBJECTS
from shardmill.tasks.execution.executor import Executor
from shardmill.tasks.support.arrays import QUERIES, mapped, mapped_neighbors
from shardmill.tasks.support.caching import (
    Contents,
    reuse_or_compute,
)
from shardmill.tasks.support.caption_audit import audit_captions
from shardmill.tasks.support.graphs import graph_identity
from shardmill.tasks.support.public import advance, stage_task
from shardmill.tasks.support.samples import Samples
from shardmill.tasks.support.stages import stage
from shardmill.tasks.support.state import Graphs, Run, RunState
from shardmill.tasks.support.table import COLUMNS, StoredTable, first_row_of_each_image

_VERDICT = ["status", "reason", "label"]
_MEMO = "memo.parquet"
_MEASURED_BY = [auditing.VERSION, ingest.VERSION, thumbnails.VERSION]


@stage_task("audit")
def audit(samples: Samples) -> Samples:
    """Find duplicates, leaks, look-alikes, outliers, and wrong labels and captions, and drop or flag them."""
    return Samples(advance("audit", samples))


@stage("audit")
def _audit(state: RunState, executor: Executor) -> RunState:
    run, samples, graphs, options = state.run, state.table, state.graphs, state.run.recipe.audit
    state.require("neighbors" if options.needs_features else "ingest", "tasks.audit")
    table = samples.load(*auditing.INPUT_COLUMNS)
    objects, carved = _objects(state), _carved_splits(run.recipe, samples)

    def compute(scratch: Path) -> tuple[Contents, dict[str, Any]]:
        with ExitStack() as stack:
            verdicts = _verdict_cache(run, samples)
            evidence = _evidence(run, samples, graphs, verdicts, stack) if graphs else None
            findings = auditing.audit(table, evidence, options, carved=carved, objects=objects)
            agreement = _label_agreement(table, evidence.graph.indices) if evidence else None
        merged = [name for name in ("captions", "tokens") if findings.samples[name] != table[name]]
        contents = {COLUMNS: findings.samples.select([*_VERDICT, *merged, *AUDITED.names])}
        if evidence and evidence.memo:
            contents[_MEMO] = evidence.memo.table()
        return contents, {
            "measured_by": _MEASURED_BY,
            "notes": findings.notes,
            "label_agreement": agreement,
            "losses": auditing.count_losses(table, findings.samples),
            "uses": sorted(verdicts.used_segments),
        }

    key = key_of(
        (auditing.VERSION, proof.VERSION, ingest.VERSION, thumbnails.VERSION),
        # A user's own vectors may stay the same when a file changes.
        table_key(
            table.append_column("sha256", picture_keys(samples.load("sha256", "black_level", "white_level")))
        ),
        objects and table_key(objects),
        graphs and (graph_identity(graphs.graph), graph_identity(graphs.to_train)),
        options.model_dump(exclude={"decisions", "avoid", "captions", "caption_model"}),
        carved,
    )
    result = executor.take(reuse_or_compute(run, "audit", key, len(table), compute))
    auditing.check_losses(result.summary["losses"], run.recipe.max_dropped)
    state = replace(state, table=samples.under(result), label_agreement=result.summary["label_agreement"])
    return audit_captions(state, executor, table, carved)


def _objects(state: RunState) -> pa.Table | None:
    if not state.listing.summary["objects"] or not state.run.recipe.audit.compares_images:
        return None
    frames = state.table.load("id", "status", "width", "height", "drawn_width", "drawn_height", "orientation")
    return displayed_objects(state.listing.table(OBJECTS), frames)


def _carved_splits(recipe: Recipe, samples: StoredTable) -> list[str]:
    """The splits that hold nothing but a share of train. One that a source has too stays whole."""
    if not recipe.splits:
        return []
    given = samples.load("source_split")["source_split"].unique().to_pylist()
    given += [source.split for source in recipe.sources]
    return sorted(set(map(split_name, recipe.splits)) - {split_name(name) for name in given if name})


def _verdict_cache(run: Run, samples: StoredTable) -> auditing.VerdictCache:
    table = samples.load("image", "status", *IMAGE_COLUMNS)
    # The file of a sample that was left out may be gone.
    rows = rows_of_images(table)
    files = table.select(IMAGE_COLUMNS).take(rows[rows >= 0]).combine_chunks()
    return auditing.VerdictCache(
        run.store,
        picture_keys(files),
        lambda numbers: read_images(files.take(numbers)),
        refresh="audit" in run.refresh,
    )


def _evidence(
    run: Run, samples: StoredTable, graphs: Graphs, verdicts: auditing.VerdictCache, stack: ExitStack
) -> auditing.Evidence:
    table = samples.load("image", "segment", "gray", "preview", "sha256", "black_level", "white_level")
    images = table.take(first_row_of_each_image(table)).combine_chunks()
    return auditing.Evidence(
        features=stack.enter_context(mapped(graphs.matrix)),
        graph=stack.enter_context(mapped_neighbors(graphs.graph)),
        metric=run.recipe.neighbors.metric,
        to_train=stack.enter_context(mapped_neighbors(graphs.to_train)),
        evaluation_images=stack.enter_context(mapped(graphs.to_train, QUERIES)),
        grays=lambda numbers: read_grays(run.store, images.take(numbers)),
        previews=lambda numbers: read_previews(run.store, images.take(numbers)),
        verdicts=verdicts,
        memo=auditing.Memo(images, _latest_memo(run)),
    )


def _latest_memo(run: Run) -> pa.Table | None:
    history = History(run.store, run.recipe.name)
    record = None if "audit" in run.refresh else history.record(history.latest())
    for folder in record.uses if record else ():
        found = find_result(run.store, folder) if folder.startswith("cache/audit/") else None
        if found and _MEMO in found.hashes and found.summary.get("measured_by") == _MEASURED_BY:
            return found.table(_MEMO)
    return None


def _label_agreement(table: pa.Table, indices: np.ndarray) -> float | None:
    return label_agreement(indices, encode(table["label"])[0][first_row_of_each_image(table)])
