"""Neighbours' neighbours. Where a row's nearest lie in very many cells, links reach them sooner.

Each row first lists the nearest in a few cells. It is linked to those, and to the rows that list it. A walk
then follows the links of a row's nearest so far, to rows outside the cells that it probed. The links never
change, so no walk depends on another.
"""

from typing import NamedTuple

import numpy as np

from shardmill.cores import core_count
from shardmill.knn import workers
from shardmill.knn.arrays import spilling
from shardmill.knn.cell_cpu import NOBODY, estimate_in, ordered
from shardmill.knn.cells import MEMORY_BYTES, CellCodes, Hardware, code_room
from shardmill.knn.jit import call, kernel
from shardmill.knn.job import Frame
from shardmill.knn.multiply import ROWS_AHEAD, compiled_scattered_product
from shardmill.knn.points import Points
from shardmill.machine_code import CACHE_LINE, padded
from shardmill.samples.blocks import blocks

# A row is linked to its `_OWN_LINKS` nearest, and then to rows that have it among their `LISTED` nearest.
_LINKS, _OWN_LINKS, LISTED = 48, 24, 40
# So many rows' links are followed together, which gives the memory time to fetch the codes.
_TOGETHER = 8
_FOLLOWED = 1


class Starts(NamedTuple):
    """For each row, the cells that it probed and the nearest rows in them, in order. −1 is none.

    Rows go by their numbers cell after cell, so that a walk finds the last one's rows in the cache.
    """

    cells: np.ndarray
    nearest: np.ndarray


class _Table(NamedTuple):
    """Codes with their offset, and side by side each row's scale and norm."""

    values: np.ndarray
    factors: np.ndarray
    offset: int
    product: int


class Walker:
    def __init__(self, points: Points, cells: CellCodes, frame: Frame, starts: Starts, on: Hardware) -> None:
        self.cells, self.starts = cells, starts
        self._table = _table(points, cells.members, frame, on)
        self._bounds = np.r_[0, np.cumsum(cells.sizes)]
        count = len(cells.members)
        self._links, filled = spilling((count, _LINKS), np.int32, MEMORY_BYTES), np.empty(count, np.uint8)
        # Each piece reads all the lists, so more pieces than a few would gain nothing.
        pieces = blocks(count, -(-count // min(core_count(), 8)))
        workers.run_all(lambda own: _link(starts.nearest, own.start, own.stop, self._links, filled), pieces)

    def nearest(self, rows: np.ndarray, count: int, breadth: int) -> tuple[np.ndarray, np.ndarray]:
        """As `CellCodes.nearest`. A walk ends once it has followed the links of its `breadth` nearest."""
        found, squares = np.full((len(rows), count), -1), np.full((len(rows), count), np.inf, np.float32)
        batch = _TOGETHER * _LINKS + self.starts.nearest.shape[1]
        most = batch + 3 * breadth * _LINKS
        work = (
            np.zeros(len(self._links) // 32 + 1, np.uint32),
            np.zeros(most + batch + ROWS_AHEAD + 1, np.int32),
            np.empty(batch, np.int32),
            np.empty(batch, np.int64),
            np.empty(max(count, breadth), np.int64),
            np.empty(self._table.values.shape[1], np.int8),
        )
        ways = self._links, self.starts, self._bounds
        _walk(self._table, ways, self.cells.numbers[rows], breadth, most, work, found, squares)
        return np.where(found < 0, -1, self.cells.members[found]), squares


def _table(points: Points, rows: np.ndarray, frame: Frame, on: Hardware) -> _Table:
    isa, width = on.screen.isa, on.query_screen.row_bytes
    assert isa
    values = code_room(len(rows), padded(width, CACHE_LINE)).view(np.uint8)
    factors = np.empty((len(rows), 2), np.float32)

    def fill(block: slice) -> None:
        codes, count = on.encode_queries(points, rows[block], frame), block.stop - block.start
        np.add(codes.values[:count].view(np.uint8), isa.offset, out=values[block, :width])
        values[block, width:] = isa.offset
        factors[block, 0], factors[block, 1] = codes.scales[:count], codes.norms[:count]

    workers.run_all(fill, blocks(len(rows), 2048))
    return _Table(values, factors, isa.offset, compiled_scattered_product(isa))


@kernel
def _link(nearest: np.ndarray, start: int, stop: int, links: np.ndarray, filled: np.ndarray) -> None:
    """Link the rows from `start` to `stop`. An unused place has the row's own number."""
    for i in range(start, stop):
        for place in range(_LINKS):
            other = nearest[i, place + 1] if place < LISTED else -1
            links[i, place] = other if other >= 0 else i
        filled[i] = _OWN_LINKS
    # Rows that list one early come first, since its links may fill up.
    for first, last in ((1, 9), (9, LISTED + 1)):
        for i in range(len(nearest)):
            for place in range(first, last):
                j = nearest[i, place]
                if start <= j < stop and filled[j] < _LINKS:
                    known = False
                    for own in range(_OWN_LINKS):
                        known |= links[np.uint32(j), own] == i
                    if not known:
                        links[j, filled[j]] = i
                        filled[j] += 1


@kernel
def _walk(
    table: _Table,
    ways: tuple,
    numbers: np.ndarray,
    breadth: int,
    most: int,
    work: tuple,
    found: np.ndarray,
    squares: np.ndarray,
) -> None:
    """An entry of `best` is an ordered estimate, a row's number, and a bit for whether it was followed."""
    links, starts, bounds = ways
    seen, met, dots, near, best, query = work
    for line, i in enumerate(numbers):
        if i < 0:
            continue
        total = done = count = filled = 0
        for j in range(len(query)):
            query[j] = table.values[i, j] - table.offset
            total += query[j]
        for place in range(len(best)):
            best[place] = NOBODY
        _mark(seen, i, i + 1)
        for cell in starts.cells[i]:
            if cell >= 0:
                _mark(seen, bounds[cell], bounds[cell + 1])
        for other in starts.nearest[i]:
            met[count] = other
            count += other >= 0 and other != i
        count, following = _meet(links[i], seen, met, count), 1
        while following and count < most:
            fresh = met[done:count]
            rows = table.values.ctypes.data, len(query), table.factors.ctypes.data
            call(table.product, (query.ctypes.data, *rows, fresh.ctypes.data, len(fresh), dots.ctypes.data))
            for place in range(_nearer(table, i, fresh, dots, table.offset * total, best[-1], near)):
                filled = min(filled + 1, len(best))
                _place(best[:filled], near[place])
            done, following = count, 0
            for place in range(breadth):
                if following < _TOGETHER and not best[place] & _FOLLOWED:
                    best[place] |= _FOLLOWED
                    count = _meet(links[np.uint32(best[place]) >> 1], seen, met, count)
                    following += 1
        _forget(seen, i, met[:count], starts.cells[i], bounds)
        for place in range(found.shape[1]):
            if best[place] != NOBODY:
                found[line, place] = np.uint32(best[place]) >> 1
                squares[line, place] = estimate_in(best[place])


@kernel
def _nearer(
    table: _Table, i: int, fresh: np.ndarray, dots: np.ndarray, excess: int, limit: int, near: np.ndarray
) -> int:
    """Put the entries that are under the limit into `near`, and count them."""
    taken, twice_scale, norm = 0, table.factors[i, 0] + table.factors[i, 0], table.factors[i, 1]
    for place in range(len(fresh)):
        other = np.uint32(fresh[place])
        product = np.float32(dots[place] - excess) * table.factors[other, 0] * twice_scale
        square = np.float32(norm + table.factors[other, 1] - product)
        entry = np.int64(ordered(square.view(np.int32))) << 32 | np.int64(other) << 1
        near[np.uint64(taken)] = entry
        taken += int(entry < limit)
    return taken


@kernel
def _mark(seen: np.ndarray, start: int, stop: int) -> None:
    for word in range(start >> 5, (stop + 31) >> 5):
        seen[word] |= np.uint32((1 << min(stop - 32 * word, 32)) - (1 << max(start - 32 * word, 0)))


@kernel
def _forget(seen: np.ndarray, i: int, met: np.ndarray, cells: np.ndarray, bounds: np.ndarray) -> None:
    seen[i >> 5] = 0
    for place in range(len(met)):
        seen[np.uint32(met[place]) >> 5] = 0
    for cell in cells:
        for word in range(bounds[cell] >> 5, (bounds[cell + 1] + 31) >> 5 if cell >= 0 else 0):
            seen[word] = 0


@kernel
def _meet(links: np.ndarray, seen: np.ndarray, met: np.ndarray, count: int) -> int:
    for place in range(len(links)):
        other = np.uint32(links[place])
        word, bit = seen[other >> np.uint32(5)], np.uint32(np.uint32(1) << (other & np.uint32(31)))
        seen[other >> np.uint32(5)] = word | bit
        met[np.uint64(count)] = other
        count += word & bit == 0
    return count


@kernel
def _place(best: np.ndarray, entry: int) -> None:
    """Insert it in order, and drop the last."""
    place = len(best) - 1
    if entry < best[place]:
        while place and entry < best[np.uint64(place - 1)]:
            best[np.uint64(place)] = best[np.uint64(place - 1)]
            place -= 1
        best[place] = entry
