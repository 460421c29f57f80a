"""The ways to ask for neighbours. Each checks its arguments, and hands the engine a job."""

from dataclasses import replace
from numbers import Integral
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from shardmill.errors import InputError
from shardmill.knn import engine
from shardmill.knn.arrays import as_matrix
from shardmill.knn.incremental import Earlier, resumed
from shardmill.knn.job import Graph, Neighbors, Progress, SearchJob, no_neighbors
from shardmill.knn.points import Points, checked_points
from shardmill.samples.blocks import row_blocks

if TYPE_CHECKING:
    from shardmill.knn.approximate import Approximation

Rows = range | np.ndarray
Exact = bool | Literal["auto"]
# `auto` is exact up to so many rows.
AUTO_EXACT_ROWS = 1_000_000
RECALL = 0.95
# With fewer rows than this on either side, making cells takes longer than the exact search.
FEWEST_ROWS_FOR_CELLS = 20_000


def search(
    x: Any, k: int = 50, queries: Any = None, metric: str = "l2", device: str = "auto", *, exact: Exact = True
) -> Neighbors:
    """Find the k nearest rows of `x`, for each of its rows or for each query.

    Parameters
    ----------
    x
        One vector a row, of any real dtype: an array, a memory map, an h5py dataset or a tensor.
    k
        How many neighbours each answer has.
    queries
        Vectors to search for. Without them each row of `x` is a query, and is left out of its own answer.
    metric
        "l2" or "cosine".
    device
        "auto", "cpu", "cuda" (every GPU) or "cuda:N". An exact answer is the same on each.
    exact
        False takes near-linear time, and finds at least 0.95 of the ten nearest, as measured on a sample.
        Distances are exact either way. "auto" is exact up to a million rows of `x`.

    Raises
    ------
    ValueError
        For NaN, infinity, a zero row under cosine, or too large a k; it names the rows or the limit.
    """
    return search_named(x, "x", queries, "queries", k, metric, device, exact).found


def search_named(
    x: Any,
    x_name: str,
    queries: Any,
    queries_name: str,
    k: int,
    metric: str,
    device: str,
    exact: Exact = True,
    progress: Progress | None = None,
) -> Graph:
    """`search`, with progress and the recall, and with the names by which errors call the two inputs."""
    engine.check_device(device)
    data = as_matrix(x, x_name)
    recall = None if is_exact(exact, len(data)) else RECALL
    if queries is None:
        return answer(self_job(data, k, metric, x_name), device, progress, recall=recall)
    _check_k(k, len(data), x_name, skip_self=False)
    asked = as_matrix(queries, queries_name)
    if asked.shape[1] != data.shape[1]:
        raise InputError(
            f"{queries_name} has {asked.shape[1]} columns and {x_name} has {data.shape[1]}; they must match."
        )
    asked_rows, rows = np.arange(len(asked)), np.arange(len(data))
    askers, base = _points(asked, asked_rows, metric, queries_name), _points(data, rows, metric, x_name)
    return answer(_job(askers, asked_rows, base, rows, k, skip_self=False), device, progress, recall=recall)


def is_exact(exact: Exact, rows: int) -> bool:
    if isinstance(exact, bool | np.bool_):
        return bool(exact)
    if not isinstance(exact, str) or exact != "auto":
        raise InputError(f"exact is {exact!r}; it must be true, false or auto.")
    return rows <= AUTO_EXACT_ROWS


def self_search(
    x: Any,
    k: int,
    metric: str,
    device: str,
    progress: Progress | None = None,
    earlier: Earlier | None = None,
) -> Neighbors:
    """Each row's nearest other rows. An `earlier` answer saves time, and changes no bit."""
    return answer(self_job(x, k, metric), device, progress, earlier).found


def search_rows(x: Any, rows: Rows, k: int, metric: str, device: str) -> Neighbors:
    """These rows of the self-search's answer, so that blocks can be searched apart and concatenated."""
    job = self_job(x, k, metric)
    asked = _row_numbers(rows, len(job.base_rows))
    return answer(_job(job.base, asked, job.base, job.base_rows, k, skip_self=True), device).found


def self_job(x: Any, k: int, metric: str, name: str = "x") -> SearchJob:
    data = as_matrix(x, name)
    _check_k(k, len(data), name, skip_self=True)
    rows = np.arange(len(data))
    base = _points(data, rows, metric, name)
    return _job(base, rows, base, rows, k, skip_self=True)


def job_between(x: Any, query_rows: Rows, base_rows: Rows, k: int, metric: str) -> SearchJob:
    """Each query row's nearest base rows, as rows of `x`. A row that is in both sets finds itself."""
    data = as_matrix(x, "x")
    asked, among = _row_numbers(query_rows, len(data)), np.unique(_row_numbers(base_rows, len(data)))
    _check_k(k, len(among), "the base", skip_self=False)
    used = np.zeros(len(data), bool)
    used[asked] = used[among] = True
    both = _points(data, np.flatnonzero(used), metric, "x")
    return _job(both, asked, both, among, k, skip_self=False)


def answer(
    job: SearchJob,
    device: str,
    progress: Progress | None = None,
    earlier: Earlier | None = None,
    *,
    recall: float | None = None,
    updatable: bool = False,
) -> Graph:
    """Exactly, unless less `recall` will do and cells reach it sooner."""
    engine.check_device(device)
    cells = recall and approximation(job, device, recall, updatable=updatable)
    if cells and (graph := cells.search(progress or (lambda _: None), earlier)):
        return graph
    if carried := earlier and resumed(earlier, job.query_rows, job.base_rows, job.k):
        job = replace(job, found=carried.found)
        engine.improve(job.asking(carried.stale), device, progress)
        engine.improve(job.asking(~carried.stale).among(carried.arrived), device)
    else:
        job = replace(job, found=no_neighbors(len(job.slots), job.k))
        engine.improve(job, device, progress)
    return Graph(job.found)


def approximation(job: SearchJob, device: str, recall: float, *, updatable: bool) -> "Approximation | None":
    if min(len(job.query_rows), len(job.base_rows)) < FEWEST_ROWS_FOR_CELLS:
        return None
    from shardmill.knn.approximate import Approximation

    return Approximation(job, device, recall, spare=job.k // 8 + 2 if updatable else 0)


def label_agreement(indices: np.ndarray, labels: np.ndarray) -> float | None:
    """How often a labelled row's labelled neighbours share its label; None without such a pair."""
    same = pairs = 0
    for block in row_blocks(len(indices), max(1, indices.shape[1])):
        own, theirs = labels[block, None], labels[indices[block]]
        labelled = (own >= 0) & (theirs >= 0)
        pairs += int(labelled.sum())
        same += int((labelled & (own == theirs)).sum())
    return same / pairs if pairs else None


def _job(
    queries: Points, query_rows: np.ndarray, base: Points, base_rows: np.ndarray, k: int, *, skip_self: bool
) -> SearchJob:
    """It has no lists yet: the way that it is answered decides how long they are, and where they lie."""
    slots = np.arange(len(query_rows))
    return SearchJob(queries, query_rows, base, base_rows, skip_self, no_neighbors(0, k), slots)


def _points(data: np.ndarray, rows: np.ndarray, metric: str, name: str) -> Points:
    return checked_points(data, rows, metric, name, engine.measure_for(len(rows) * data.shape[1]))


def _check_k(k: int, count: int, name: str, *, skip_self: bool) -> None:
    if isinstance(k, bool) or not isinstance(k, Integral) or k < 1:
        raise InputError(f"k is {k!r}; it must be a whole number, 1 or more.")
    if k > count - skip_self:
        why = ", and a row is not its own neighbour" * skip_self
        limit = max(0, count - skip_self)
        raise InputError(f"k is {k}, but can be at most {limit}: {name} has {count} rows{why}.")


def _row_numbers(rows: Rows, count: int) -> np.ndarray:
    numbers = np.arange(rows.start, rows.stop, rows.step) if isinstance(rows, range) else np.asarray(rows)
    whole = numbers.dtype.kind in "iu"
    if numbers.ndim != 1 or (len(numbers) and not (whole and numbers.min() >= 0 and numbers.max() < count)):
        raise InputError(f"Row numbers must be a list of whole numbers from 0 to {count - 1}.")
    return numbers.astype(np.int64)
