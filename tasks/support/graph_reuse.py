"""The keys of the neighbors stage's searches, and the latest version's search that one can update."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import numpy as np
import pyarrow.compute as pc

from shardmill.knn import graph
from shardmill.knn.incremental import Earlier
from shardmill.knn.job import Graph
from shardmill.store.history import History
from shardmill.store.keys import key_of
from shardmill.store.results import Result, find_result
from shardmill.tasks.support.graphs import as_earlier
from shardmill.tasks.support.state import Run

VERSION = 2
# Of approximate searches alone.
CELLS_VERSION = 1
IDENTITIES = "identities.parquet"


def exact_key(run: Run, matrix: Result) -> str:
    return key_of("graph", VERSION, matrix.key, run.recipe.neighbors.model_dump(exclude={"exact"}))


def graph_key(run: Run, matrix: Result, recall: float | None) -> str:
    return key_of(exact_key(run, matrix), CELLS_VERSION, recall) if recall else exact_key(run, matrix)


def is_stored(run: Run, key: str) -> bool:
    return "neighbors" not in run.refresh and find_result(run.store, f"cache/neighbors/{key}") is not None


def wanted_recall(run: Run, matrix: Result) -> float | None:
    """What the graph must reach, or None if it is exact. `auto` takes an exact one that is in the store."""
    exact = run.recipe.neighbors.exact
    if graph.is_exact(exact, matrix.summary["count"]):
        return None
    return None if exact == "auto" and is_stored(run, exact_key(run, matrix)) else graph.RECALL


def _kind(run: Run, kind: str, *, approximate: bool) -> list[Any]:
    return [kind, VERSION, run.recipe.neighbors.metric, *[CELLS_VERSION] * approximate]


def search_summary(run: Run, matrix: Result, kind: str, built: Graph) -> dict[str, Any]:
    """What a later run needs to know to update this search."""
    search = _kind(run, kind, approximate=built.recall is not None)
    return {"search": search, "k": built.found.indices.shape[1], "matrix": matrix.folder}


def latest_search(
    run: Run, matrix: Result, kind: str, k: int, recall: float | None
) -> tuple[Result, np.ndarray] | None:
    """The latest version's search of a kind, and each row's number in it, if most rows are there."""
    if "neighbors" in run.refresh:
        return None
    history = History(run.store, run.recipe.name)
    wanted = [_kind(run, kind, approximate=approximate) for approximate in (False, recall is not None)]
    record = history.record(history.latest())
    for folder in record.uses if record else ():
        found = find_result(run.store, folder) if folder.startswith("cache/neighbors/") else None
        if not found or found.summary.get("search") not in wanted or found.summary["k"] < k:
            continue
        if old := find_result(run.store, found.summary["matrix"]):
            rows = pc.index_in(
                matrix.table(IDENTITIES)["identity"], value_set=old.table(IDENTITIES)["identity"]
            )
            if rows.null_count < len(rows) / 2:
                return found, rows.fill_null(-1).to_numpy()
    return None


@contextmanager
def earlier_search(
    run: Run, matrix: Result, kind: str, k: int, recall: float | None
) -> Iterator[Earlier | None]:
    latest = latest_search(run, matrix, kind, k, recall)
    with as_earlier(*latest) if latest else nullcontext() as earlier:
        yield earlier
