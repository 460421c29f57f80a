"""The graphs that outputs declare, such as IC-GAN's. They are searched where the GPUs are."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardmill.formats.base import Graph
from shardmill.formats.icgan_files import checked_unit_rows
from shardmill.knn.graph import self_search
from shardmill.samples.blocks import blocks
from shardmill.store.keys import key_of, table_key
from shardmill.store.results import Result
from shardmill.store.segments import read_matrix
from shardmill.store.versions import SAMPLES
from shardmill.tasks.execution.executor import Executor
from shardmill.tasks.execution.gpu_pool import Request, if_stored, on_gpu_pool
from shardmill.tasks.execution.gpus import gpu_task
from shardmill.tasks.execution.meters import meter
from shardmill.tasks.support.arrays import MATRIX
from shardmill.tasks.support.caching import Contents, Outcome, reuse_or_compute
from shardmill.tasks.support.graphs import save_neighbors, search_device
from shardmill.tasks.support.state import Run, RunState

VERSION = 1
_GATHERED_AT_ONCE = 4096


def output_graphs(
    executor: Executor, state: RunState, parts: Sequence[tuple[Graph | None, Result]]
) -> list[Result | None]:
    """For each part's declared graph and stored inputs, the graph: from the store, here or the GPU pool."""
    run, wanted = executor.run, [(graph, inputs) for graph, inputs in parts if graph]
    if not wanted:
        return [None] * len(parts)
    search = partial(compute_output_graphs, wanted=wanted)
    with executor.counting_as("neighbors"):
        found = if_stored(executor, search)
        if not found and run.recipe.compute.gpu_deployment:
            request = Request(run, state.table, run.recipe.embedding.spec, main=False, output_graphs=wanted)
            found = on_gpu_pool(executor, request).output_graphs
        results = iter(found or search(executor))
    return [next(results) if graph else None for graph, _ in parts]


def compute_output_graphs(executor: Executor, wanted: Sequence[tuple[Graph, Result]]) -> list[Result]:
    return [executor.on_gpu(search_output_graph, graph=graph, inputs=inputs) for graph, inputs in wanted]


@gpu_task("neighbors: {graph.name}")
def search_output_graph(run: Run, graph: Graph, inputs: Result) -> Outcome[Result]:
    samples = inputs.table(SAMPLES)
    segments, spans = samples[f"segment.{graph.features}"], samples[f"vector.{graph.features}"]

    def search(scratch: Path) -> tuple[Contents, dict[str, Any]]:
        shape = len(samples), spans[0]["length"].as_py() // 4
        matrix = np.lib.format.open_memmap(scratch / MATRIX, "w+", np.float32, shape)
        for block in blocks(len(samples), _GATHERED_AT_ONCE):
            matrix[block] = read_matrix(run.store, segments[block], spans[block], np.float32)
        device = search_device(run)
        units, progress = checked_unit_rows(matrix, graph.name, matrix), partial(meter().set, graph.name)
        return save_neighbors(self_search(units, graph.k, "l2", device, progress), scratch), {}

    vectors = table_key(pa.table({"sha256": samples["sha256"], "crc": pc.struct_field(spans, "crc")}))
    return reuse_or_compute(run, "neighbors", key_of("output graph", VERSION, vectors, graph.k), 0, search)
