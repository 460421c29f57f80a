"""Rows sorted into cells around k-means centres. Where the centres are many, they get cells too."""

import copy
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Protocol

import numpy as np

from shardmill.knn import workers
from shardmill.knn.arrays import spilling
from shardmill.knn.cell_cpu import CpuScanner
from shardmill.knn.codes import ROW_MULTIPLE, Codes, Screen, frame_row, padded_rows
from shardmill.knn.jit import kernel
from shardmill.knn.job import Frame
from shardmill.knn.multiply import STRIP, best_instruction_set
from shardmill.knn.points import Points
from shardmill.knn.rows import Source, load_row, row_buffer, source
from shardmill.machine_code import CACHE_LINE
from shardmill.samples.blocks import blocks, seeded_sample

CELL_ROWS = 160
# So few centres are one cell. More go into cells of `GROUP_ROWS`.
FEW_CENTRES = 768
GROUP_ROWS = 96
# An array of codes or lists above this size go to a temporary file.
MEMORY_BYTES = 2 << 30
_TRAINING_ROWS_A_CELL = 32
_TRAINING_ROUNDS = 4
_BLOCK_QUERIES = 8192
_BLOCK_ENTRIES = 1 << 21


class Scanner(Protocol):
    def nearest(self, queries: Codes, probes: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
        """The positions of each query's nearest codes in its cells, and their estimated squared distances.

        They are in order. Where the cells run out, they are −1 and infinity.
        """


@dataclass(frozen=True)
class Hardware:
    """The codes that it multiplies, what scans them, and the multiple of rows to which a cell is padded."""

    screen: Screen
    scanner: Callable[[Codes, np.ndarray], Scanner]
    multiple: int

    @classmethod
    def choose(cls, width: int, rows: int, gpus: list[str]) -> "Hardware":
        """The GPUs, if each has room for the codes of so many rows."""
        matrix = Screen.int8_matrix(width)
        if gpus:
            from shardmill.knn import cuda

            if rows * matrix.row_bytes <= min(map(cuda.room, gpus)):
                return cls.on_torch(width, gpus)
        return cls.on_cpu(Screen.packed(width, isa) if (isa := best_instruction_set()) else matrix)

    @classmethod
    def on_cpu(cls, screen: Screen) -> "Hardware":
        return cls(screen, partial(CpuScanner, screen), STRIP)

    @classmethod
    def on_torch(cls, width: int, devices: list[str]) -> "Hardware":
        from shardmill.knn.cell_cuda import PAGE, TorchScanner

        return cls(Screen.int8_matrix(width), partial(TorchScanner, devices), PAGE)

    @property
    def query_screen(self) -> Screen:
        """The same codes, as a plain matrix."""
        assert self.screen.packing
        return replace(self.screen, packing=self.screen.packing._replace(panel=1, header=0))

    def encode_queries(self, points: Points, rows: np.ndarray, frame: Frame) -> Codes:
        return self.query_screen.encode(points, rows, frame)


class CellCodes:
    """The codes of rows, cell after cell. `rows` has the row at each position, and −1 in the padding."""

    def __init__(
        self, points: Points, rows: np.ndarray, homes: np.ndarray, cells: int, frame: Frame, on: Hardware
    ) -> None:
        self.on, self.sizes = on, np.bincount(homes, minlength=cells)
        self.members, self._row_count = rows[by_home(homes)], len(points.data)
        room = -(-self.sizes // on.multiple) * on.multiple
        self.starts = np.r_[0, np.cumsum(room)]
        padding_before = np.cumsum(room - self.sizes) - (room - self.sizes)
        count, row_bytes = padded_rows(self.starts[-1]), on.screen.row_bytes
        self.rows = np.full(count, -1)
        self.rows[np.arange(len(rows)) + np.repeat(padding_before, self.sizes)] = self.members
        self.codes = Codes(code_room(count, row_bytes), *np.empty((3, count), np.float32))

        def fill(block: slice) -> None:
            own = self.rows[block]
            encoded = on.screen.encode(points, np.where(own < 0, rows[0], own), frame)
            encoded.norms[own < 0] = np.nan
            for whole, part in zip(self.codes, encoded, strict=True):
                whole[block] = part

        workers.run_all(fill, blocks(count, 16 * ROW_MULTIPLE))
        self._scanner = on.scanner(self.codes, self.starts)

    def nearest(self, queries: Codes, probes: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
        """As a `Scanner` does, but with rows for positions."""
        positions, squares = self._scanner.nearest(queries, probes, count)
        return np.where(positions < 0, -1, self.rows[positions]), squares

    @cached_property
    def numbers(self) -> np.ndarray:
        """Each row's place among the `members`, or −1. The spare last entry is for row −1."""
        numbers = np.full(self._row_count + 1, -1, np.int32)
        numbers[self.members] = np.arange(len(self.members))
        return numbers

    def less(self, amounts: np.ndarray) -> "CellCodes":
        """The same codes, whose estimates are lower by an amount for each position."""
        lowered = copy.copy(self)
        norms = (self.codes.norms - amounts).astype(np.float32)
        lowered._scanner = self.on.scanner(self.codes._replace(norms=norms), self.starts)
        return lowered


class Router:
    """Finds the centres that are nearest to a query. They are in the frame of the queries' codes."""

    def __init__(self, centres: np.ndarray, on: Hardware) -> None:
        points, rows = Points(centres, np.ones(len(centres)), cosine=False), np.arange(len(centres))
        frame = Frame(np.zeros(points.width), 1.0)
        self.on, self.count, self.above = on, len(centres), None
        homes = np.zeros_like(rows)
        if len(centres) > FEW_CENTRES:
            self.above = Router(k_means(points, rows, frame, GROUP_ROWS, on), on)
            homes = self.above.homes(points, rows, frame)
        self.groups = CellCodes(points, rows, homes, self.above.count if self.above else 1, frame, on)

    def probes(self, queries: Codes, asked: int, count: int) -> np.ndarray:
        """The nearest `count` cells for each of the first `asked` queries, or −1."""
        above = self.above
        groups = above.probes(queries, asked, 4 + count // 4) if above else np.zeros((asked, 1), np.int64)
        return self.groups.nearest(queries, groups, min(count, self.count))[0]

    def homes(self, points: Points, rows: np.ndarray, frame: Frame) -> np.ndarray:
        homes = np.empty(len(rows), np.int32)

        def place(block: slice) -> None:
            codes = self.on.encode_queries(points, rows[block], frame)
            homes[block] = self.probes(codes, block.stop - block.start, 1)[:, 0]

        workers.run_all(place, query_blocks(len(rows), 1))
        # A query that met only empty groups has no nearest centre, and any will do.
        return np.maximum(homes, 0)


def k_means(points: Points, rows: np.ndarray, frame: Frame, cell_rows: int, on: Hardware) -> np.ndarray:
    """Centres for cells of about so many rows, from a seeded sample. Similar ones are next to each other."""
    count = -(-len(rows) // cell_rows)
    sample = rows[seeded_sample(len(rows), count * _TRAINING_ROWS_A_CELL)]
    seeds = np.random.default_rng(1).choice(sample, count, replace=False)
    centres = _means(points, seeds, np.arange(count), frame)
    for _ in range(_TRAINING_ROUNDS):
        router = Router(centres, on)
        places = np.argsort(router.groups.members)
        centres = _means(points, sample, places[router.homes(points, sample, frame)], frame)
    return centres


def code_room(count: int, row_bytes: int) -> np.ndarray:
    memory = spilling((count * row_bytes + CACHE_LINE,), np.int8, MEMORY_BYTES)
    return np.ndarray((count, row_bytes), np.int8, memory, -memory.ctypes.data % CACHE_LINE)


def by_home(homes: np.ndarray) -> np.ndarray:
    """A stable order. Sorting plain integers is several times quicker than `argsort`."""
    return np.sort(homes.astype(np.int64) << 32 | np.arange(len(homes))) & 0xFFFFFFFF


def query_blocks(count: int, entries: int) -> list[slice]:
    """Blocks of queries with so many entries each. Their size never depends on the number of threads."""
    return blocks(count, max(1, min(_BLOCK_QUERIES, _BLOCK_ENTRIES // entries, max(512, -(-count // 16)))))


def _means(points: Points, rows: np.ndarray, homes: np.ndarray, frame: Frame) -> np.ndarray:
    """The mean of each cell that has rows."""
    sizes = np.bincount(homes)
    members, bounds = rows[by_home(homes)], np.r_[0, np.cumsum(sizes[sizes > 0])]
    means = np.zeros((len(bounds) - 1, points.width), np.float32)

    def fill(block: slice) -> None:
        work = row_buffer(points), np.empty(points.width, np.float32)
        _add_up(
            source(points), members, bounds[block.start :], frame.center, frame.scale, *work, means[block]
        )

    workers.run_all(fill, blocks(len(means), 256))
    return means / np.diff(bounds).astype(np.float32)[:, None]


@kernel
def _add_up(
    points: Source,
    members: np.ndarray,
    bounds: np.ndarray,
    center: np.ndarray,
    scale: float,
    loaded: np.ndarray,
    framed: np.ndarray,
    sums: np.ndarray,
) -> None:
    for cell in range(len(sums)):
        total = sums[cell]
        for place in range(bounds[cell], bounds[cell + 1]):
            load_row(points, members[place], members[min(place + 2, len(members) - 1)], loaded)
            frame_row(loaded, center, scale, framed)
            for j in range(len(total)):
                total[j] += framed[j]
