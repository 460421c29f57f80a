"""What an earlier graph still says about a changed set of rows."""

from bisect import bisect_left
from typing import NamedTuple

import numpy as np

from shardmill.knn.job import Cells, Neighbors
from shardmill.samples.blocks import row_blocks


class Earlier(NamedTuple):
    """The answer of an earlier search of the same kind and metric, and how it relates to today's rows.

    `rows[i]` is the number that today's row i had then, or −1 if it is new or its vector changed. `queries`
    and `base` are that search's two sides, in its own numbers; a self-search has neither. An approximate
    answer has its `cells` and `spare` neighbours.
    """

    found: Neighbors
    rows: np.ndarray
    queries: np.ndarray | None = None
    base: np.ndarray | None = None
    cells: Cells | None = None
    spare: Neighbors | None = None


class Carried(NamedTuple):
    """The `stale` queries' lists are empty. The others are right but for the base rows that `arrived`."""

    found: Neighbors
    stale: np.ndarray
    arrived: np.ndarray


def resumed(earlier: Earlier, query_rows: np.ndarray, base_rows: np.ndarray, k: int) -> Carried | None:
    """What is left of an earlier answer, unless searching afresh is no more work."""
    # An approximate or shorter list, or a rounded distance, proves nothing.
    if earlier.cells or earlier.found.indices.shape[1] < k or earlier.found.distances.dtype != np.float64:
        return None
    answers, base_numbers = matched(earlier, query_rows, base_rows)
    if (answers < 0).all() or (base_numbers < 0).all():
        return None
    carried = _carry_over(earlier.found, answers, base_numbers, base_rows, k)
    # A fresh self-search multiplies only half of the pairs.
    most = 0.6 if earlier.queries is None else 0.9
    return carried if carried.stale.mean() + carried.arrived.mean() < most else None


def matched(earlier: Earlier, query_rows: np.ndarray, base_rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each query's row of the earlier answer, and each base row's number in the earlier base, or −1."""
    numbers = _claimed_once(earlier.rows)
    answers, base_numbers = numbers[query_rows], numbers[base_rows]
    if earlier.queries is not None and earlier.base is not None:
        answers = places_in(answers, earlier.queries)
        base_numbers[places_in(base_numbers, earlier.base) < 0] = -1
    return answers, base_numbers


def _claimed_once(numbers: np.ndarray) -> np.ndarray:
    """Where several rows claim to be one earlier row, all but one of them are new."""
    return np.where(places_in(numbers, numbers) == np.arange(len(numbers)), numbers, -1)


def places_in(numbers: np.ndarray, among: np.ndarray) -> np.ndarray:
    """Where each number stands in `among`, or −1. So is the place of −1 itself."""
    # The spare last entry stands for −1, and for every number beyond the last.
    places = np.full(among.max(initial=-1) + 2, -1)
    places[among] = np.arange(len(among))
    places[-1] = -1
    return places[np.minimum(numbers, len(places) - 1)]


def _carry_over(
    previous: Neighbors, answers: np.ndarray, base_numbers: np.ndarray, base_rows: np.ndarray, k: int
) -> Carried:
    """Renumber the rows `answers` of `previous`, in which the base rows had `base_numbers`.

    A list that has lost nobody still beats every old row outside it, except in a tie with its last
    distance, where the order of the rows decides. So rows that changed order arrive anew, and a list is
    stale if one of them is in such a tie.
    """
    known = base_numbers >= 0
    arrived = ~known
    arrived[known] = ~_longest_rise(base_numbers[known])
    reordered = (arrived & known).any()
    place_of = places_in(np.arange(base_numbers.max() + 2), base_numbers)

    found = Neighbors(np.empty((len(answers), k), np.int64), np.empty((len(answers), k)))
    stale = answers < 0
    for block in row_blocks(len(answers), k, 1 << 16):
        places = place_of.take(previous.indices[answers[block], :k], mode="clip")
        distances = previous.distances[answers[block], :k]
        stale[block] |= places.min(axis=1) < 0
        if reordered:
            stale[block] |= (arrived[places] & (distances == distances[:, -1:])).any(axis=1)
            places = np.take_along_axis(places, np.lexsort((places, distances)), axis=1)
        found.indices[block], found.distances[block] = base_rows[places], distances
    found.indices[stale], found.distances[stale] = -1, np.inf
    return Carried(found, stale, arrived)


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
