"""Graphs as stored results, with what a later run needs to update them."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from shardmill.knn.incremental import Earlier
from shardmill.knn.job import Cells, Frame, Graph, Neighbors
from shardmill.samples.blocks import row_blocks
from shardmill.store.keys import key_of
from shardmill.store.results import Result
from shardmill.tasks.support.arrays import QUERIES, mapped, mapped_neighbors
from shardmill.tasks.support.state import Graphs, Run

BASE = "base.npy"
_CELL_ARRAYS = ("centres", "center", "base_homes", "query_homes")
_CELL_COUNTS = ("probes", "changed", "probes_before_walking")
Stored = tuple[dict[str, Path], dict[str, Any]]


def search_device(run: Run) -> str:
    """The search has no path for MPS."""
    device = run.recipe.embedding.device
    return "cpu" if device == "mps" else device


def save_arrays(arrays: Mapping[str, np.ndarray], scratch: Path) -> dict[str, Path]:
    paths = {}
    for name, values in arrays.items():
        paths[name] = scratch / name
        with paths[name].open("wb") as file:
            header = {"descr": values.dtype.str, "fortran_order": False, "shape": values.shape}
            np.lib.format.write_array_header_1_0(file, header)
            # `np.save` would write some of an array's columns a value at a time.
            for block in row_blocks(len(values), values.size // len(values)) if values.size else ():
                file.write(np.ascontiguousarray(values[block]).data)
    return paths


def save_neighbors(found: Neighbors, scratch: Path, prefix: str = "") -> dict[str, Path]:
    return save_arrays({f"{prefix}{name}.npy": values for name, values in found._asdict().items()}, scratch)


def save_cells(cells: Cells, scratch: Path) -> Stored:
    arrays = cells.centres, cells.frame.center, cells.base_homes, cells.query_homes
    paths = save_arrays(
        {f"{name}.npy": values for name, values in zip(_CELL_ARRAYS, arrays, strict=True)}, scratch
    )
    counts = {name: getattr(cells, name) for name in _CELL_COUNTS}
    return paths, {"cells": counts | {"scale": cells.frame.scale}}


def save_graph(graph: Graph, scratch: Path) -> Stored:
    paths = save_neighbors(graph.found, scratch)
    if graph.cells is None or graph.spare is None:
        return paths, {}
    cell_paths, summary = save_cells(graph.cells, scratch)
    return paths | cell_paths | save_neighbors(graph.spare, scratch, "spare_"), summary | {
        "recall": graph.recall
    }


def read_graph(result: Result) -> Neighbors:
    with mapped_neighbors(result) as found:
        return Neighbors(*map(np.array, found))


def load_cells(result: Result) -> Cells:
    def load(name: str) -> np.ndarray:
        with mapped(result, f"{name}.npy") as values:
            return np.array(values)

    centres, center, base_homes, query_homes = map(load, _CELL_ARRAYS)
    facts = result.summary["cells"]
    return Cells(
        centres,
        Frame(center, facts["scale"]),
        base_homes,
        query_homes,
        *(facts[name] for name in _CELL_COUNTS),
    )


@contextmanager
def mapped_parts(parts: list[Result]) -> Iterator[list[dict[str, np.ndarray]]]:
    """All the arrays of each, by name."""
    with ExitStack() as stack:
        yield [
            {Path(name).stem: stack.enter_context(mapped(part, name)) for name in part.hashes}
            for part in parts
        ]


@contextmanager
def as_earlier(result: Result, rows: np.ndarray) -> Iterator[Earlier]:
    with ExitStack() as stack:

        def array(name: str) -> np.ndarray:
            return stack.enter_context(mapped(result, name))

        earlier = Earlier(stack.enter_context(mapped_neighbors(result)), rows)
        if BASE in result.hashes:
            earlier = earlier._replace(queries=array(QUERIES), base=array(BASE))
        if "cells" in result.summary:
            spare = Neighbors(array("spare_indices.npy"), array("spare_distances.npy"))
            earlier = earlier._replace(cells=load_cells(result), spare=spare)
        yield earlier


def graph_identity(result: Result) -> str:
    """For the keys of later stages. What an approximate search misses depends on its machine and its past."""
    return key_of(result.key, result.hashes["indices.npy"]) if "recall" in result.summary else result.key


def recall_entry(graphs: Graphs | None) -> dict[str, dict[str, float]]:
    """For the manifest: the measured recall of each search that was approximate, if any was."""
    searches = {"graph": graphs.graph, "to_train": graphs.to_train} if graphs else {}
    recalls = {name: found.summary["recall"] for name, found in searches.items() if "recall" in found.summary}
    return {"recall": recalls} if recalls else {}
