"""The neighbors stage: the exact graph over distinct images, and evaluation splits against train."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardmill.knn import Neighbors, graph
from shardmill.knn.incremental import Earlier
from shardmill.preflight.needs import needs_main_features
from shardmill.samples.schema import TRAIN
from shardmill.store.history import History
from shardmill.store.keys import key_of, table_key
from shardmill.store.results import Result, find_result
from shardmill.store.segments import read_matrix
from shardmill.tasks.execution.executor import Executor
from shardmill.tasks.execution.gpu_pool import Request, if_stored, on_gpu_pool
from shardmill.tasks.execution.meters import meter
from shardmill.tasks.execution.progress import Work
from shardmill.tasks.execution.retries import part_task
from shardmill.tasks.support.arrays import MATRIX, QUERIES, mapped, mapped_neighbors
from shardmill.tasks.support.caching import (
    Contents,
    Outcome,
    reuse_or_compute,
)
from shardmill.tasks.support.public import advance, stage_task
from shardmill.tasks.support.samples import Samples
from shardmill.tasks.support.stages import stage
from shardmill.tasks.support.state import Graphs, Run, RunState
from shardmill.tasks.support.table import VECTORS, StoredTable

VERSION = 2
IDENTITIES = "identities.parquet"
_BASE = "base.npy"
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
    run, cluster = executor.run, executor.cluster
    matrix = executor.take(_gather_matrix(run, vectors))
    work = Work("neighbors", matrix.summary["count"])
    blocks = _row_blocks(run, matrix, cluster.searchers()) if cluster else []
    searches = [{"matrix": matrix, "start": block.start, "stop": block.stop} for block in blocks]
    if found := executor.map(search_block, searches, 1, work, gpu=True):
        graph = executor.take(build_graph.fn(run, matrix, found))
    else:
        graph = executor.on_gpu(build_graph, work, matrix=matrix, blocks=[])
    return Graphs(matrix, graph, executor.on_gpu(search_train, table=table, matrix=matrix))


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


def _graph_key(run: Run, matrix: Result) -> str:
    return key_of("graph", VERSION, matrix.key, run.recipe.neighbors.model_dump())


def _row_blocks(run: Run, matrix: Result, workers: int) -> list[range]:
    """Rows for several machines to search apart, unless the graph is stored or needs only an update."""
    count = matrix.summary["count"]
    known = "neighbors" not in run.refresh and (
        find_result(run.store, f"cache/neighbors/{_graph_key(run, matrix)}")
        or _latest(run, matrix, "graph", _k(run, matrix))
    )
    # Each block reads the whole matrix and gains nothing from symmetry, so they are few and large.
    size = max(run.recipe.compute.part_size * 16, -(-count // (2 * workers)))
    return (
        [] if known or count <= size else [range(at, min(at + size, count)) for at in range(0, count, size)]
    )


@part_task("neighbors: rows {start} to {stop}")
def search_block(run: Run, matrix: Result, start: int, stop: int) -> Outcome[Result]:
    def search(scratch: Path) -> tuple[Contents, dict[str, Any]]:
        with mapped(matrix) as x:
            found = graph.search_rows(x, range(start, stop), _k(run, matrix), *_metric_and_device(run))
        return _saved(found, scratch), {}

    return reuse_or_compute(run, "neighbors", key_of(_graph_key(run, matrix), start, stop), 0, search)


@part_task("neighbors: graph")
def build_graph(run: Run, matrix: Result, blocks: list[Result]) -> Outcome[Result]:
    count, k = matrix.summary["count"], _k(run, matrix)

    def build(scratch: Path) -> tuple[Contents, dict[str, Any]]:
        found = _concatenated(blocks) if blocks else _search(run, matrix, k)
        asked = run.recipe.neighbors.k
        notes = [f"k is {k}, not {asked}: there are only {count} distinct images."] if k < asked else []
        return _saved(found, scratch), _summary(run, matrix, "graph", k) | {"notes": notes}

    return reuse_or_compute(run, "neighbors", _graph_key(run, matrix), count, build)


def _search(run: Run, matrix: Result, k: int) -> Neighbors:
    count, watcher = matrix.summary["count"], meter()
    if k == 0:
        return _nobody(count)

    def progress(share: float) -> None:
        watcher.set("graph", share * count)

    with mapped(matrix) as x, _earlier(run, matrix, "graph", k) as earlier:
        return graph.self_search(x, k, *_metric_and_device(run), progress, earlier)


@part_task("neighbors: evaluation against train")
def search_train(run: Run, table: StoredTable, matrix: Result) -> Outcome[Result]:
    samples = table.load("image", "split").drop_null()
    images, is_train = samples["image"].to_numpy(), pc.equal(samples["split"], TRAIN).to_numpy()
    train, evaluation = (np.flatnonzero(np.bincount(images[side])) for side in (is_train, ~is_train))

    def search(scratch: Path) -> tuple[Contents, dict[str, Any]]:
        k, found = min(run.recipe.neighbors.k, len(train)), _nobody(len(evaluation))
        if k and len(evaluation):
            progress = partial(meter().set, "train")
            with mapped(matrix) as x, _earlier(run, matrix, "to train", k) as earlier:
                found = graph.search_between(
                    x, evaluation, train, k, *_metric_and_device(run), progress, earlier
                )
        np.save(scratch / QUERIES, evaluation)
        np.save(scratch / _BASE, train)
        contents = _saved(found, scratch) | {name: scratch / name for name in (QUERIES, _BASE)}
        return contents, _summary(run, matrix, "to train", found.indices.shape[1])

    sides = [table_key(pa.table({"image": side})) for side in (train, evaluation)]
    return reuse_or_compute(run, "neighbors", key_of(_graph_key(run, matrix), sides), 0, search)


def _summary(run: Run, matrix: Result, kind: str, k: int) -> dict[str, Any]:
    """What a later run needs to know to update this search."""
    return {"search": [kind, VERSION, run.recipe.neighbors.metric], "k": k, "matrix": matrix.folder}


def _latest(run: Run, matrix: Result, kind: str, k: int) -> tuple[Result, np.ndarray] | None:
    """The latest version's search of a kind, and each row's number in it, if most rows are there."""
    history, wanted = History(run.store, run.recipe.name), _summary(run, matrix, kind, k)["search"]
    record = history.record(history.latest())
    for folder in record.uses if record else ():
        found = find_result(run.store, folder) if folder.startswith("cache/neighbors/") else None
        if not found or found.summary.get("search") != wanted or found.summary["k"] < k:
            continue
        if old := find_result(run.store, found.summary["matrix"]):
            rows = pc.index_in(
                matrix.table(IDENTITIES)["identity"], value_set=old.table(IDENTITIES)["identity"]
            )
            if rows.null_count < len(rows) / 2:
                return found, rows.fill_null(-1).to_numpy()
    return None


@contextmanager
def _earlier(run: Run, matrix: Result, kind: str, k: int) -> Iterator[Earlier | None]:
    if "neighbors" in run.refresh or not (latest := _latest(run, matrix, kind, k)):
        yield None
        return
    result, rows = latest
    with ExitStack() as stack:
        sides = [
            stack.enter_context(mapped(result, name)) for name in (QUERIES, _BASE) if name in result.hashes
        ]
        yield Earlier(stack.enter_context(mapped_neighbors(result)), rows, *sides)


def _metric_and_device(run: Run) -> tuple[str, str]:
    device = run.recipe.embedding.device
    return run.recipe.neighbors.metric, "cpu" if device == "mps" else device


def _nobody(count: int) -> Neighbors:
    return Neighbors(np.zeros((count, 0), np.int64), np.zeros((count, 0)))


def _concatenated(blocks: list[Result]) -> Neighbors:
    pieces = []
    for block in blocks:
        with mapped_neighbors(block) as found:
            pieces.append([np.array(values) for values in found])
    return Neighbors(*(np.concatenate(column) for column in zip(*pieces, strict=True)))


def _saved(found: Neighbors, scratch: Path) -> dict[str, Path]:
    paths = {f"{name}.npy": scratch / f"{name}.npy" for name in found._fields}
    for path, values in zip(paths.values(), found, strict=True):
        np.save(path, values)
    return paths
