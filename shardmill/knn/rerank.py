"""Measures the candidates that could be neighbours, and tells which answers are thereby proven."""

import math

import numpy as np

from shardmill.knn.candidates import Side, estimate_of, prune
from shardmill.knn.jit import kernel
from shardmill.knn.job import SearchJob
from shardmill.knn.rows import distance_to, load_row, row_buffer, source

_BUCKETS = 256
_ROWS_AHEAD = 2


def close(side: Side, errors: np.ndarray) -> np.ndarray:
    """Prune every list for the last time. Returns each one's lowest position, which similar lists share."""
    lowest = np.empty(len(side.lists.counts), np.int64)
    _close(side, errors, np.empty(side.lists.entries.shape[1], np.int32), lowest)
    return lowest


def rerank(job: SearchJob, side: Side, errors: np.ndarray, scale: float, which: np.ndarray) -> np.ndarray:
    """Improve the answers of the queries `which`, from their closed lists. Returns whether each is proven."""
    _rerank(
        (source(job.queries), job.query_rows, source(job.base), job.base_rows),
        (job.found.indices, job.found.distances, job.slots, job.skip_self),
        (row_buffer(job.queries), np.empty(_BUCKETS + 1, np.int32), np.empty_like(side.lists.entries[0])),
        side,
        errors,
        scale,
        which,
    )
    return job.asking(which).radii(scale) <= side.lists.radii[which]


def close_and_rerank(job: SearchJob, side: Side, errors: np.ndarray, scale: float) -> np.ndarray:
    close(side, errors)
    return rerank(job, side, errors, scale, np.arange(len(job.slots)))


@kernel
def _close(side: Side, errors: np.ndarray, keys: np.ndarray, lowest: np.ndarray) -> None:
    for i in range(len(lowest)):
        prune(side.lists, i, side.codes, side.pruning, errors, keys)
        lowest[i] = len(errors) - 1
        for place in range(side.lists.counts[i]):
            lowest[i] = min(lowest[i], side.lists.entries[i, place] & 0xFFFFFFFF)


@kernel
def _rerank(
    inputs: tuple,
    outputs: tuple,
    work: tuple,
    side: Side,
    errors: np.ndarray,
    scale: float,
    which: np.ndarray,
) -> None:
    queries, query_rows, base, base_rows = inputs
    all_indices, all_distances, slots, skip_self = outputs
    query, starts, ordered = work
    for iteration, i in enumerate(which):
        count = side.lists.counts[i]
        if count == 0:
            continue
        _order_roughly(side.lists.entries[i, :count], starts, ordered)
        load_row(queries, query_rows[i], query_rows[which[min(iteration + 1, len(which) - 1)]], query)
        indices, distances = all_indices[slots[i]], all_distances[slots[i]]
        filled = len(indices)
        while filled and indices[filled - 1] < 0:
            filled -= 1
        for place in range(count):
            position, last = np.uint32(ordered[place]), distances[-1]
            radius = (math.sqrt(2 * last) if base.cosine else last) * scale
            row = base_rows[position]
            if estimate_of(ordered[place]) > radius + side.codes.errors[i] + errors[position]:
                continue
            if not (skip_self and row == query_rows[i]):
                upcoming = base_rows[np.uint32(ordered[min(place + _ROWS_AHEAD, count - 1)])]
                filled = insert(indices, distances, filled, row, distance_to(query, base, row, upcoming))


@kernel
def _order_roughly(entries: np.ndarray, starts: np.ndarray, ordered: np.ndarray) -> None:
    """A bucket sort. The order decides how much is measured and moved, never the answer."""
    low, high = np.int64(1 << 62), np.int64(0)
    for entry in entries:
        low, high = min(low, entry), max(high, entry)
    # A query's own row, or a copy of it, would otherwise squeeze the rest into a few buckets.
    low = max(low, high - (1 << 55))
    shift = 0
    while (high - low) >> shift >= _BUCKETS:
        shift += 1
    for bucket in range(_BUCKETS + 1):
        starts[bucket] = 0
    for entry in entries:
        starts[(max(entry - low, 0) >> shift) + 1] += 1
    for bucket in range(_BUCKETS):
        starts[bucket + 1] += starts[bucket]
    for entry in entries:
        bucket = max(entry - low, 0) >> shift
        ordered[starts[bucket]] = entry
        starts[bucket] += 1


@kernel
def insert(indices: np.ndarray, distances: np.ndarray, filled: int, row: int, distance: float) -> int:
    place = filled
    while place and (distance, row) < (distances[place - 1], indices[place - 1]):
        place -= 1
    if place == len(indices) or (place and indices[place - 1] == row):
        return filled
    filled = min(filled + 1, len(indices))
    for later in range(filled - 1, place, -1):
        indices[later], distances[later] = indices[later - 1], distances[later - 1]
    indices[place], distances[place] = row, distance
    return filled
