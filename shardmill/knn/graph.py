"""The ways to ask for neighbours. Each checks its arguments, and hands the engine a job."""

from numbers import Integral
from typing import Any

import numpy as np

from shardmill.errors import InputError
from shardmill.knn import engine
from shardmill.knn.arrays import as_matrix
from shardmill.knn.incremental import Earlier, resumed
from shardmill.knn.job import Neighbors, Progress, SearchJob, no_neighbors
from shardmill.knn.points import Points, checked_points
from shardmill.samples.blocks import row_blocks

Rows = range | np.ndarray


def search(x: Any, k: int = 50, queries: Any = None, metric: str = "l2", device: str = "auto") -> Neighbors:
    """Find the exact k nearest rows of `x`, for each of its rows or for each query.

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
        "auto", "cpu", "cuda" (every GPU) or "cuda:N". The answer is the same on each.

    Raises
    ------
    ValueError
        For NaN, infinity, a zero row under cosine, or too large a k; it names the rows or the limit.
    """
    return search_named(x, "x", queries, "queries", k, metric, device)


def search_named(
    x: Any,
    x_name: str,
    queries: Any,
    queries_name: str,
    k: int,
    metric: str,
    device: str,
    progress: Progress | None = None,
) -> Neighbors:
    """`search`, with progress, and with the names by which errors call the two inputs."""
    engine.check_device(device)
    data = as_matrix(x, x_name)
    rows = np.arange(len(data))
    _check_k(k, len(data), x_name, skip_self=queries is None)
    if queries is None:
        base = _points(data, rows, metric, x_name)
        return _answer(base, rows, base, rows, k, True, device, progress)
    asked = as_matrix(queries, queries_name)
    if asked.shape[1] != data.shape[1]:
        raise InputError(
            f"{queries_name} has {asked.shape[1]} columns and {x_name} has {data.shape[1]}; they must match."
        )
    asked_rows = np.arange(len(asked))
    askers, base = _points(asked, asked_rows, metric, queries_name), _points(data, rows, metric, x_name)
    return _answer(askers, asked_rows, base, rows, k, False, device, progress)


def self_search(
    x: Any,
    k: int,
    metric: str,
    device: str,
    progress: Progress | None = None,
    earlier: Earlier | None = None,
) -> Neighbors:
    """Each row's nearest other rows. An `earlier` answer saves time, and changes no bit."""
    base = _all_points(x, k, metric, device)
    rows = np.arange(len(base.data))
    return _answer(base, rows, base, rows, k, True, device, progress, earlier)


def search_rows(
    x: Any, rows: Rows, k: int, metric: str, device: str, progress: Progress | None = None
) -> Neighbors:
    """These rows of the self-search's answer, so that blocks can be searched apart and concatenated."""
    base = _all_points(x, k, metric, device)
    count = len(base.data)
    return _answer(base, _row_numbers(rows, count), base, np.arange(count), k, True, device, progress)


def search_between(
    x: Any,
    query_rows: Rows,
    base_rows: Rows,
    k: int,
    metric: str,
    device: str,
    progress: Progress | None = None,
    earlier: Earlier | None = None,
) -> Neighbors:
    """Each query row's nearest base rows, as rows of `x`. A row that is in both sets finds itself."""
    engine.check_device(device)
    data = as_matrix(x, "x")
    asked, among = _row_numbers(query_rows, len(data)), np.unique(_row_numbers(base_rows, len(data)))
    _check_k(k, len(among), "the base", skip_self=False)
    both = _points(data, np.union1d(asked, among), metric, "x")
    return _answer(both, asked, both, among, k, False, device, progress, earlier)


def label_agreement(indices: np.ndarray, labels: np.ndarray) -> float | None:
    """How often a labelled row's labelled neighbours share its label; None without such a pair."""
    same = pairs = 0
    for block in row_blocks(len(indices), max(1, indices.shape[1])):
        own, theirs = labels[block, None], labels[indices[block]]
        labelled = (own >= 0) & (theirs >= 0)
        pairs += int(labelled.sum())
        same += int((labelled & (own == theirs)).sum())
    return same / pairs if pairs else None


def _answer(
    queries: Points,
    query_rows: np.ndarray,
    base: Points,
    base_rows: np.ndarray,
    k: int,
    skip_self: bool,
    device: str,
    progress: Progress | None,
    earlier: Earlier | None = None,
) -> Neighbors:
    slots = np.arange(len(query_rows))
    if carried := earlier and resumed(earlier, query_rows, base_rows, k):
        job = SearchJob(queries, query_rows, base, base_rows, skip_self, carried.found, slots)
        engine.improve(job.asking(carried.stale), device, progress)
        engine.improve(job.asking(~carried.stale).among(carried.arrived), device)
        return job.found
    found = no_neighbors(len(query_rows), k)
    engine.improve(SearchJob(queries, query_rows, base, base_rows, skip_self, found, slots), device, progress)
    return found


def _all_points(x: Any, k: int, metric: str, device: str) -> Points:
    engine.check_device(device)
    data = as_matrix(x, "x")
    _check_k(k, len(data), "x", skip_self=True)
    return _points(data, np.arange(len(data)), metric, "x")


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
