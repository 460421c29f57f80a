"""What an earlier graph still says about a changed set of rows."""

from bisect import bisect_left
from typing import NamedTuple

import numpy as np

from shardmill.knn.arrays import row_blocks
from shardmill.knn.job import Neighbors


class Carried(NamedTuple):
    """The `stale` rows of `found` are empty. The others are right but for the `arrivals`."""

    found: Neighbors
    stale: np.ndarray
    arrivals: np.ndarray


def carry_over(previous: Neighbors, previous_rows: np.ndarray, k: int) -> Carried:
    """Renumber `previous`, and find the rows for which it no longer proves anything.

    A list that has lost nobody still beats every old row outside it, except in a tie with its last
    distance, where the order of the rows decides. So rows that changed order arrive anew, and a list is
    stale if one of them is in such a tie.
    """
    count = len(previous_rows)
    # The spare last entry absorbs the −1 of new rows.
    renumber = np.full(len(previous.indices) + 1, -1)
    renumber[previous_rows] = np.arange(count)
    known = (previous_rows >= 0) & (renumber[previous_rows] == np.arange(count))
    arrived = ~known
    arrived[known] = ~_longest_rise(previous_rows[known])
    reordered = (arrived & known).any()

    found = Neighbors(np.empty((count, k), np.int64), np.empty((count, k)))
    stale = ~known
    for block in row_blocks(count, k, 1 << 16):
        indices = renumber[previous.indices[previous_rows[block], :k]]
        distances = previous.distances[previous_rows[block], :k]
        stale[block] |= indices.min(axis=1) < 0
        if reordered:
            stale[block] |= (arrived[indices] & (distances == distances[:, -1:])).any(axis=1)
            indices = np.take_along_axis(indices, np.lexsort((indices, distances)), axis=1)
        found.indices[block], found.distances[block] = indices, distances
    found.indices[stale], found.distances[stale] = -1, np.inf
    return Carried(found, stale, np.flatnonzero(arrived))


def _longest_rise(values: np.ndarray) -> np.ndarray:
    """A mask of a longest increasing subsequence of distinct values."""
    if (values[1:] > values[:-1]).all():
        return np.ones(len(values), bool)
    ends: list[int] = []
    lengths = []
    for value in values.tolist():
        length = bisect_left(ends, value)
        ends[length : length + 1] = [value]
        lengths.append(length)
    chosen = np.zeros(len(values), bool)
    wanted = len(ends) - 1
    for position in reversed(range(len(values))):
        if lengths[position] == wanted:
            chosen[position] = True
            wanted -= 1
    return chosen
