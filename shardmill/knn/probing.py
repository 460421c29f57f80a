"""Searches each query's nearest cells: the codes make a shortlist, and its rows are measured exactly."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from shardmill.knn import engine, workers
from shardmill.knn.arrays import spilling
from shardmill.knn.cells import CELL_ROWS, MEMORY_BYTES, CellCodes, Router, by_home, query_blocks
from shardmill.knn.copies import without_surplus_copies
from shardmill.knn.jit import kernel
from shardmill.knn.job import Cells, Progress, SearchJob
from shardmill.knn.rerank import insert
from shardmill.knn.rows import distance_to, load_row, row_buffer, source
from shardmill.knn.walking import LISTED, Starts

_LONGER = 8
CROWDED = 8 * CELL_ROWS
_ROWS_AHEAD = 3
# So many of each query's nearest rows by the codes, and their estimated squared distances.
Shortlist = Callable[[SearchJob, int], tuple[np.ndarray, np.ndarray]]


def shortlist_length(k: int) -> int:
    """Room for the query's own row, and for the few that the codes put in the wrong order."""
    return k + k // 16 + 6


class CellSearch:
    """A job's base rows, encoded cell by cell."""

    def __init__(self, job: SearchJob, cells: Cells, router: Router, device: str) -> None:
        self.frame, self.router, self.device = cells.frame, router, device
        homes = cells.base_homes
        # Identical rows share a cell, whose cost grows as the square of their number.
        crowded = np.bincount(homes)[homes] > CROWDED
        kept = ~crowded
        kept[crowded] = np.isin(job.base_rows[crowded], without_surplus_copies(job.among(crowded)).base_rows)
        self.base = CellCodes(job.base, job.base_rows[kept], homes[kept], router.count, self.frame, router.on)

    def improve(
        self,
        job: SearchJob,
        homes: np.ndarray,
        probes: int,
        progress: Progress,
        walk: Shortlist | None = None,
    ) -> None:
        """Fill the job's answers from so many cells each, or by a `walk`. `homes` has the queries' cells."""

        def probe(part: SearchJob, length: int) -> tuple[np.ndarray, np.ndarray]:
            codes = self.router.on.encode_queries(part.queries, part.query_rows, self.frame)
            return self.base.nearest(codes, self.router.probes(codes, len(part.slots), probes), length)

        length = shortlist_length(job.k)
        blurred = by_home(homes)
        tries = [(walk, length)] if walk else []
        for shortlist, size in [*tries, (probe, length), (probe, _LONGER * length)]:
            blurred = blurred[self._take_in(job.asking(blurred), shortlist, size, probes, progress)]
            progress = partial(_finished, progress)
        # These are among hundreds of rows that the codes can't tell apart, or in nearly empty cells.
        for family in np.split(blurred, np.flatnonzero(np.diff(homes[blurred])) + 1) if len(blurred) else ():
            engine.improve(self._among_nearby(job.asking(family), probes), self.device)
            progress(1)
        engine.improve(job.asking(job.found.indices[job.slots, -1] < 0), self.device)

    def starts(self, job: SearchJob, span: slice, probes: int, progress: Progress) -> Starts:
        """Where the walks of a self-search start, for this span of the cells' members."""
        rows, length = self.base.members[span], max(shortlist_length(job.k), LISTED) + 1
        shapes = (len(rows), min(probes, self.router.count)), (len(rows), length)
        starts, done = Starts(*(spilling(shape, np.int32, MEMORY_BYTES) for shape in shapes)), [0]
        numbers = self.base.numbers

        def fill(block: slice) -> None:
            codes = self.router.on.encode_queries(job.base, rows[block], self.frame)
            starts.cells[block] = cells = self.router.probes(codes, len(rows[block]), probes)
            starts.nearest[block] = numbers[self.base.nearest(codes, cells, length)[0]]
            done.append(len(cells))

        workers.run_all(
            fill, query_blocks(len(rows), length + probes), lambda: progress(sum(done) / max(1, len(rows)))
        )
        return starts

    def rows_scanned(self, job: SearchJob, probes: int) -> float:
        """For each query, on average."""
        cells = self._probes(job, probes)
        return float(self.base.sizes[cells[cells >= 0]].sum() / len(cells))

    def _probes(self, job: SearchJob, probes: int) -> np.ndarray:
        codes = self.router.on.encode_queries(job.queries, job.query_rows, self.frame)
        return self.router.probes(codes, len(job.slots), probes)

    def _among_nearby(self, job: SearchJob, probes: int) -> SearchJob:
        cells = np.unique(self._probes(job.asking(slice(0, None, len(job.slots) // 256 + 1)), probes))
        starts, sizes = self.base.starts, self.base.sizes
        rows = [self.base.rows[starts[cell] : starts[cell] + sizes[cell]] for cell in cells[cells >= 0]]
        return replace(job, base_rows=np.sort(np.concatenate([job.base_rows[:0], *rows])))

    def _take_in(
        self, job: SearchJob, shortlist: Shortlist, length: int, probes: int, progress: Progress
    ) -> np.ndarray:
        """Measure each query's shortlist. Returns which lists are too short or too blurred to trust."""
        count = len(job.slots)
        blurred, done = np.zeros(count, bool), [0]

        def answer(block: slice) -> None:
            part = job.asking(block)
            rows, squares = shortlist(part, length)
            _measure(
                (source(part.queries), part.query_rows, source(part.base), row_buffer(part.queries)),
                (part.found.indices, part.found.distances, part.slots, part.skip_self),
                rows,
                squares,
                self.frame.scale,
                blurred[block],
            )
            done.append(len(part.slots))

        if count:
            workers.run_all(answer, query_blocks(count, length + probes), lambda: progress(sum(done) / count))
        return blurred


def _finished(progress: Progress, _: float) -> None:
    progress(1)


@kernel
def _measure(
    inputs: tuple, outputs: tuple, rows: np.ndarray, squares: np.ndarray, scale: float, blurred: np.ndarray
) -> None:
    """A list is blurred if a row beyond it could be in its nearer half, by twice its worst error."""
    queries, query_rows, base, query = inputs
    all_indices, all_distances, slots, skip_self = outputs
    length = rows.shape[1]
    for i in range(len(rows)):
        load_row(queries, query_rows[i], query_rows[i], query)
        indices, distances = all_indices[slots[i]], all_distances[slots[i]]
        filled, worst = filled_length(indices), 0.0
        for place in range(length):
            row, ahead = rows[i, place], place + _ROWS_AHEAD
            if row < 0 or (skip_self and row == query_rows[i]):
                continue
            upcoming = rows[i, ahead] if ahead < length else rows[min(i + 1, len(rows) - 1), ahead - length]
            distance = distance_to(query, base, row, upcoming)
            filled = insert(indices, distances, filled, row, distance)
            worst = max(worst, abs(squares[i, place] - _framed_square(distance, base.cosine, scale)))
        middle = _framed_square(distances[(len(distances) - 1) // 2], base.cosine, scale)
        blurred[i] = distances[-1] > 0 and not (rows[i, -1] >= 0 and squares[i, -1] - 2 * worst > middle)


@kernel
def filled_length(indices: np.ndarray) -> int:
    filled = 0
    for place in range(len(indices)):
        filled += indices[place] >= 0
    return filled


@kernel
def _framed_square(distance: float, cosine: bool, scale: float) -> float:
    return ((math.sqrt(2 * distance) if cosine else distance) * scale) ** 2
