"""The neighbors stage: the graph over distinct images, and evaluation splits against train."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardmill.knn import Neighbors, graph
from shardmill.knn.job import RECALL_AT, Graph
from shardmill.preflight.needs import needs_main_features
from shardmill.samples.schema import TRAIN
from shardmill.store.keys import key_of, table_key
from shardmill.store.results import Result
from shardmill.store.segments import read_matrix
from shardmill.tasks.execution.executor import Executor
from shardmill.tasks.execution.gpu_pool import Request, if_stored, on_gpu_pool
from shardmill.tasks.execution.gpus import gpu_task
from shardmill.tasks.execution.meters import meter
from shardmill.tasks.execution.progress import Work
from shardmill.tasks.support.arrays import MATRIX, QUERIES, mapped
from shardmill.tasks.support.caching import (
    Contents,
    Outcome,
    reuse_or_compute,
)
from shardmill.tasks.support.graph_reuse import (
    IDENTITIES,
    earlier_search,
    exact_key,
    graph_key,
    is_stored,
    latest_search,
    search_summary,
    wanted_recall,
)
from shardmill.tasks.support.graphs import (
    BASE,
    load_cells,
    mapped_parts,
    read_graph,
    save_arrays,
    save_cells,
    save_graph,
    save_neighbors,
    search_device,
)
from shardmill.tasks.support.public import advance, stage_task
from shardmill.tasks.support.samples import Samples
from shardmill.tasks.support.stages import stage
from shardmill.tasks.support.state import Graphs, Run, RunState
from shardmill.tasks.support.table import VECTORS, StoredTable

if TYPE_CHECKING:
    from shardmill.knn.approximate import Approximation

# A missed leak spoils an evaluation. So that search stays exact while it takes no longer than the largest
# exact graph of `auto`, and beyond that it must find more than the graph does.
EXACT_PAIRS_TO_TRAIN = graph.AUTO_EXACT_ROWS**2 // 2
RECALL_TO_TRAIN = 0.99
_GATHERED_AT_ONCE = 16_384


@stage_task("neighbors")
def neighbors(samples: Samples) -> Samples:
    """Find each image's nearest neighbours, and those of evaluation images in train."""
    return Samples(advance("neighbors", samples))


@stage("neighbors")
def _neighbors(state: RunState, executor: Executor) -> RunState:
    run, table, vectors = state.run, state.table, state.vectors
    if not needs_main_features(run.recipe):
        return state
    state.require("embed", "tasks.neighbors")
    assert vectors
    graphs = state.graphs_from_pool
    if not graphs and not run.dry and (run.recipe.compute.gpu_deployment or executor.cluster):
        graphs = if_stored(executor, lambda trial: compute_graphs(trial, table, vectors))
        if not graphs and run.recipe.compute.gpu_deployment:
            graphs = on_gpu_pool(
                executor, Request(run, table, run.recipe.embedding.spec, True, vectors)
            ).graphs
    return replace(state, graphs=graphs or compute_graphs(executor, table, vectors))


def compute_graphs(executor: Executor, table: StoredTable, vectors: Result) -> Graphs:
    run = executor.run
    matrix = executor.take(_gather_matrix(run, vectors))
    work = Work("neighbors", matrix.summary["count"])
    plan, parts = _search_apart(executor, matrix, work)
    if parts and not plan:
        built = executor.take(build_graph.fn(run, matrix, parts))
    else:
        built = executor.on_gpu(build_graph, work, matrix=matrix, parts=parts, plan=plan)
    return Graphs(matrix, built, executor.on_gpu(search_train, table=table, matrix=matrix))


def _gather_matrix(run: Run, vectors: Result) -> Outcome[Result]:
    def gather(scratch: Path) -> tuple[Contents, dict[str, Any]]:
        rows = vectors.table(VECTORS)
        shape = (len(rows), rows["vector"][0]["length"].as_py() // 4)
        with (scratch / MATRIX).open("wb") as file:
            np.lib.format.write_array_header_1_0(
                file, {"descr": "<f4", "fortran_order": False, "shape": shape}
            )
            for start in range(0, len(rows), _GATHERED_AT_ONCE):
                block = rows.slice(start, _GATHERED_AT_ONCE)
                file.write(read_matrix(run.store, block["segment"], block["vector"], np.float32).data)
        crcs = pc.struct_field(rows["vector"], "crc").cast(pa.string())
        identities = pa.table({"identity": pc.binary_join_element_wise(rows["sha256"], crcs, " ")})
        return {MATRIX: scratch / MATRIX, IDENTITIES: identities}, {"count": len(rows)}

    return reuse_or_compute(run, "neighbors", key_of("matrix", vectors.summary["content"]), 0, gather)


def _k(run: Run, matrix: Result) -> int:
    return int(min(run.recipe.neighbors.k, matrix.summary["count"] - 1))


def _search_apart(executor: Executor, matrix: Result, work: Work) -> tuple[Result | None, list[Result]]:
    """Spread the graph over a cluster, unless it is stored or needs only an update.

    Returns the cells and their parts, or no cells and exact blocks of rows.
    """
    run, count = executor.run, matrix.summary["count"]
    if not executor.cluster:
        return None, []
    # Each part reads the whole matrix, so they are few and large.
    size = max(run.recipe.compute.part_size * 16, -(-count // (2 * executor.cluster.searchers())))
    recall = wanted_recall(run, matrix)
    if count <= size or is_stored(run, graph_key(run, matrix, recall)):
        return None, []
    latest = latest_search(run, matrix, "graph", _k(run, matrix), recall)
    spans = [{"matrix": matrix, "start": at, "stop": min(at + size, count)} for at in range(0, count, size)]
    if recall and not (latest and "cells" in latest[0].summary):
        plan = executor.on_gpu(plan_cells, matrix=matrix)
        if "cells" in plan.summary:
            return plan, executor.map(
                search_cells, [span | {"plan": plan} for span in spans], 1, work, gpu=True
            )
    return None, [] if latest else executor.map(search_block, spans, 1, work, gpu=True)


@gpu_task("neighbors: rows {start} to {stop}")
def search_block(run: Run, matrix: Result, start: int, stop: int) -> Outcome[Result]:
    def search(scratch: Path) -> tuple[Contents, dict[str, Any]]:
        with mapped(matrix) as x:
            found = graph.search_rows(
                x, range(start, stop), _k(run, matrix), _metric(run), search_device(run)
            )
        return save_neighbors(found, scratch), {}

    return reuse_or_compute(run, "neighbors", key_of(exact_key(run, matrix), start, stop), 0, search)


@gpu_task("neighbors: cells")
def plan_cells(run: Run, matrix: Result) -> Outcome[Result]:
    def plan(scratch: Path) -> tuple[Contents, dict[str, Any]]:
        with mapped(matrix) as x:
            search = _approximation(run, matrix, x)
            cells = search.plan() if search else None
        return save_cells(cells, scratch) if cells else ({}, {})

    return reuse_or_compute(run, "neighbors", key_of(graph_key(run, matrix, graph.RECALL), "cells"), 0, plan)


@gpu_task("neighbors: rows {start} to {stop}, by cell")
def search_cells(run: Run, matrix: Result, plan: Result, start: int, stop: int) -> Outcome[Result]:
    def search(scratch: Path) -> tuple[Contents, dict[str, Any]]:
        with mapped(matrix) as x:
            search = _approximation(run, matrix, x, plan)
            assert search
            arrays = search.search_part(start, stop)
        return save_arrays({f"{name}.npy": values for name, values in arrays.items()}, scratch), {}

    key = key_of(plan.key, plan.hashes, plan.summary, start, stop)
    return reuse_or_compute(run, "neighbors", key, 0, search)


@gpu_task("neighbors: graph")
def build_graph(run: Run, matrix: Result, parts: list[Result], plan: Result | None = None) -> Outcome[Result]:
    count, k, recall = matrix.summary["count"], _k(run, matrix), wanted_recall(run, matrix)

    def build(scratch: Path) -> tuple[Contents, dict[str, Any]]:
        built = (
            Graph(_concatenated(parts)) if parts and not plan else _search(run, matrix, recall, plan, parts)
        )
        asked = run.recipe.neighbors.k
        notes = [f"k is {k}, not {asked}: there are only {count} distinct images."] if k < asked else []
        notes += _recall_notes("The neighbour graph", built)
        contents, summary = save_graph(built, scratch)
        return contents, summary | search_summary(run, matrix, "graph", built) | {"notes": notes}

    return reuse_or_compute(run, "neighbors", graph_key(run, matrix, recall), count, build)


def _search(
    run: Run, matrix: Result, recall: float | None, plan: Result | None, parts: list[Result]
) -> Graph:
    count, k, watcher = matrix.summary["count"], _k(run, matrix), meter()
    if k == 0:
        return Graph(_nobody(count))

    def progress(share: float) -> None:
        watcher.set("graph", share * count)

    with (
        mapped(matrix) as x,
        earlier_search(run, matrix, "graph", k, recall) as earlier,
        mapped_parts(parts) as arrays,
    ):
        search = _approximation(run, matrix, x, plan) if plan else None
        if search and (assembled := search.assemble(arrays, progress)):
            return assembled
        job = graph.self_job(x, k, _metric(run))
        return graph.answer(
            job, search_device(run), progress, earlier, recall=None if plan else recall, updatable=True
        )


def _approximation(
    run: Run, matrix: Result, x: np.ndarray, plan: Result | None = None
) -> "Approximation | None":
    job = graph.self_job(x, _k(run, matrix), _metric(run))
    search = graph.approximation(job, search_device(run), graph.RECALL, updatable=True)
    if search and plan:
        search.adopt(load_cells(plan))
    return search


@gpu_task("neighbors: evaluation against train")
def search_train(run: Run, table: StoredTable, matrix: Result) -> Outcome[Result]:
    samples = table.load("image", "split").drop_null()
    images, is_train = samples["image"].to_numpy(), pc.equal(samples["split"], TRAIN).to_numpy()
    train, evaluation = (np.flatnonzero(np.bincount(images[side])) for side in (is_train, ~is_train))
    large = len(train) * len(evaluation) > EXACT_PAIRS_TO_TRAIN
    recall = RECALL_TO_TRAIN if large and wanted_recall(run, matrix) else None

    def search(scratch: Path) -> tuple[Contents, dict[str, Any]]:
        k, built = min(run.recipe.neighbors.k, len(train)), Graph(_nobody(len(evaluation)))
        if k and len(evaluation):
            progress = partial(meter().set, "train")
            with mapped(matrix) as x, earlier_search(run, matrix, "to train", k, recall) as earlier:
                job = graph.job_between(x, evaluation, train, k, _metric(run))
                built = graph.answer(
                    job, search_device(run), progress, earlier, recall=recall, updatable=True
                )
        contents, summary = save_graph(built, scratch)
        contents |= save_arrays({QUERIES: evaluation, BASE: train}, scratch)
        notes = _recall_notes("The search of evaluation images in train", built)
        return contents, summary | search_summary(run, matrix, "to train", built) | {"notes": notes}

    sides = [table_key(pa.table({"image": side})) for side in (train, evaluation)]
    return reuse_or_compute(run, "neighbors", key_of(graph_key(run, matrix, recall), sides), 0, search)


def _recall_notes(what: str, built: Graph) -> list[str]:
    if built.recall is None:
        return []
    nearest = min(RECALL_AT, built.found.indices.shape[1])
    return [
        f"{what} is approximate: on a sample, it found {built.recall:.1%} of each image's {nearest} nearest."
    ]


def _metric(run: Run) -> str:
    return run.recipe.neighbors.metric


def _nobody(count: int) -> Neighbors:
    return Neighbors(np.zeros((count, 0), np.int64), np.zeros((count, 0)))


def _concatenated(blocks: list[Result]) -> Neighbors:
    pieces = map(read_graph, blocks)
    return Neighbors(*(np.concatenate(column) for column in zip(*pieces, strict=True)))
