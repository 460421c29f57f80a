"""The CPU back end: tiles of codes, multiplied and scanned on threads."""

import threading
from collections.abc import Iterator

import numpy as np

from shardmill.cores import core_count
from shardmill.knn import workers
from shardmill.knn.candidates import Lists, Pruning, Side, list_room, multiply_and_scan, scan
from shardmill.knn.codes import ROW_MULTIPLE, Screen, padded_rows
from shardmill.knn.job import Frame, Progress, SearchJob
from shardmill.knn.multiply import STRIP, compiled_product
from shardmill.knn.rerank import close, close_and_rerank, rerank
from shardmill.machine_code import aligned_empty, padded
from shardmill.samples.blocks import blocks

TILE = 8 * ROW_MULTIPLE
# What the candidate lists may take: a fixed part, and a part for each row of a self-search.
LIST_BYTES = 384 << 20
LIST_BYTES_A_ROW = 1800


class CpuIndex:
    """The codes of a job's base rows, which must be in random order."""

    def __init__(self, job: SearchJob, screen: Screen, frame: Frame) -> None:
        self.screen, self.frame = screen, frame
        self.codes = screen.encode(job.base, job.base_rows, frame, threads=True)
        self.tiles = blocks(len(job.base_rows), TILE)
        self.product = compiled_product(screen.isa) if screen.isa else 0

    def search(self, job: SearchJob, capacity: int, progress: Progress, *, guess: bool = True) -> np.ndarray:
        """Improve the job's answers, and return which of them are proven."""
        count = len(job.slots)
        size = queries_a_piece(count, capacity, TILE)
        proven, done = np.zeros(count, bool), np.zeros(-(-count // size))
        own = threading.local()

        def answer(block: slice) -> None:
            part = job.asking(block)
            codes = self.screen.encode(part.queries, part.query_rows, self.frame)
            # Fresh memory would cost a page fault a query, which is more than a short search does.
            if not hasattr(own, "room"):
                own.room = list_room(size, capacity)
            lists = Lists.empty(part.radii(self.frame.scale), own.room)
            closed = Lists.closed(TILE)
            for tile in self.tiles:
                workers.checkpoint()
                seen = done[block.start // size] = tile.stop / len(job.base_rows)
                rows = Side(codes, lists, 0, self._pruning(job, seen if guess else 1))
                self._tile(rows, Side(self.codes.part(tile), closed, tile.start, rows.pruning))
            proven[block] = close_and_rerank(part, rows, self.codes.errors, self.frame.scale)

        workers.run_all(answer, blocks(count, size), lambda: progress(float(done.mean())))
        return proven

    def search_self(self, job: SearchJob, capacity: int, progress: Progress) -> np.ndarray:
        """The same when the queries are the base rows, in order: a tile serves its rows and its columns."""
        count, tiles = len(job.slots), self.tiles
        lists = Lists.empty(job.radii(self.frame.scale), list_room(count, capacity))
        parts = [(self.codes.part(tile), lists.part(tile), tile.start) for tile in tiles]
        closed = Lists.closed(TILE)
        locks = [threading.RLock() for _ in tiles]
        seen = np.zeros(len(tiles), np.int64)
        everyone = Side(self.codes, lists, 0, self._pruning(job, 1))
        proven, lowest = np.zeros(count, bool), np.empty(padded_rows(count), np.int64)

        def side(own: int, other: int) -> Side:
            seen[own] += tiles[other].stop - tiles[other].start
            return Side(*parts[own], self._pruning(job, int(seen[own]) / count))

        def multiply(pair: tuple[int, int]) -> None:
            first, second = pair
            with locks[first], locks[second]:
                rows = side(first, second)
                self._tile(rows, rows._replace(lists=closed) if first == second else side(second, first))

        def finish(tile: slice) -> None:
            rows = Side(self.codes.part(tile), lists.part(tile), tile.start, everyone.pruning)
            lowest[tile.start : padded_rows(tile.stop)] = close(rows, self.codes.errors)

        def measure(which: np.ndarray) -> None:
            proven[which] = rerank(job, everyone, self.codes.errors, self.frame.scale, which)

        workers.run_all(multiply, _round_robin(len(tiles)), lambda: progress(0.9 * seen.mean() / count))
        workers.run_all(finish, tiles)
        order = _similar_together(lowest[:count])
        workers.run_all(measure, [order[tile] for tile in tiles], lambda: progress(0.9 + 0.1 * proven.mean()))
        return proven

    def _pruning(self, job: SearchJob, seen: float) -> Pruning:
        return Pruning.after(seen, job.k + job.skip_self, self.screen)

    def _tile(self, rows: Side, columns: Side) -> None:
        work = np.empty((2, max(TILE + 1, rows.lists.entries.shape[1])), np.int32)
        if self.screen.packing is None:
            scan(rows.codes.values @ columns.codes.values.T, 0, rows, columns, self.codes.errors, work)
            return
        strip = np.empty((STRIP, self.screen.row_bytes), np.uint8)
        # The spare columns keep the rows out of each other's cache sets.
        dots = aligned_empty((STRIP, TILE + 16), np.int32)
        multiply_and_scan(
            self.product, self.screen.packing, strip, dots, rows, columns, self.codes.errors, work
        )


def queries_a_piece(count: int, capacity: int, most: int) -> int:
    """Even pieces, a multiple of the threads in number, whose lists fit in memory together."""
    threads = core_count()
    affordable = LIST_BYTES // (8 * capacity * threads * ROW_MULTIPLE) * ROW_MULTIPLE
    pieces = padded(-(-count // most), threads)
    return max(ROW_MULTIPLE, min(-(-count // pieces), affordable))


def _similar_together(lowest: np.ndarray) -> np.ndarray:
    """An order in which consecutive queries share candidates, so that re-ranking finds them in the cache."""
    steps = [np.minimum(lowest, len(lowest) - 1)]
    for _ in range(3):
        steps.append(steps[-1][steps[-1]])
    return np.lexsort(steps)


def _round_robin(count: int) -> Iterator[tuple[int, int]]:
    """Every pair of blocks once, lower first. No block is twice in a round, so threads rarely wait."""
    for total in range(count):
        for first in range(count):
            if first <= (second := (total - first) % count):
                yield first, second
