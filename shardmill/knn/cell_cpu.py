"""Scans cells on the CPU: each cell meets all the queries that probe it while it is in the cache."""

from typing import Any, NamedTuple

import numba
import numpy as np
from llvmlite import ir
from numba.cpython.unsafe.numbers import trailing_zeros
from numba.extending import intrinsic

from shardmill.knn import workers
from shardmill.knn.codes import Codes, Packing, Screen
from shardmill.knn.jit import call, kernel
from shardmill.knn.multiply import STRIP, compiled_gathering_product
from shardmill.machine_code import F32, I64, aligned_empty, splat

# So many columns are multiplied at a time.
_SPAN = 8 * STRIP
# The nearest cells go first, after which few rows of the others are near enough to be listed.
_FIRST_CELLS = 2
NOBODY = np.iinfo(np.int64).max


class _Lists(NamedTuple):
    """An entry is an ordered key of the estimate, above the position. Estimates over `limits` are refused."""

    entries: np.ndarray
    counts: np.ndarray
    limits: np.ndarray
    wanted: int


class CpuScanner:
    """The codes of cells, of which cell i lies from `starts[i]` to `starts[i + 1]`, in whole strips."""

    def __init__(self, screen: Screen, codes: Codes, starts: np.ndarray) -> None:
        self.packing, self.codes, self.starts = screen.packing, codes, starts
        self.product = compiled_gathering_product(screen.isa) if screen.isa else 0

    def nearest(self, queries: Codes, probes: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
        assert self.packing
        asked, kept = len(probes), _loosely(count)
        entries = np.empty((asked, kept + count // 2 + 8 + STRIP), np.int64)
        lists = _Lists(entries, np.zeros(asked, np.int32), np.full(asked, np.inf, np.float32), count)
        unsigned = queries._replace(values=queries.values.view(np.uint8) + np.uint8(self.packing.offset))
        work = np.empty(STRIP, np.int64), aligned_empty((STRIP, _SPAN + 16), np.int32)
        for columns in (probes[:, :_FIRST_CELLS], probes[:, _FIRST_CELLS:]):
            workers.checkpoint()
            visits = np.zeros(len(self.starts) + 1, np.int64), np.empty(columns.size, np.int32)
            _by_cell(np.ascontiguousarray(columns), *visits)
            _scan_cells(self.product, self.packing, unsigned, self.codes, self.starts, *visits, lists, *work)
        _close(lists, kept)
        entries[:, :kept].sort(axis=1)
        positions, squares = np.empty((asked, count), np.int64), np.empty((asked, count), np.float32)
        _unpack(entries, positions, squares)
        return positions, squares


@kernel
def _loosely(count: int) -> int:
    """A pruned list may keep this many, which saves most steps of the bisection."""
    return count + count // 8


@kernel
def _by_cell(probes: np.ndarray, bounds: np.ndarray, askers: np.ndarray) -> None:
    """A counting sort: cell i is probed by `askers[bounds[i] : bounds[i + 1]]`. A probe of −1 is none."""
    for query in range(len(probes)):
        for cell in probes[query]:
            bounds[cell + 2] += cell >= 0
    for cell in range(2, len(bounds)):
        bounds[cell] += bounds[cell - 1]
    for query in range(len(probes)):
        for cell in probes[query]:
            if cell >= 0:
                askers[bounds[cell + 1]] = query
                bounds[cell + 1] += 1


@kernel
def _scan_cells(
    product: int,
    packing: Packing,
    queries: Codes,
    base: Codes,
    starts: np.ndarray,
    bounds: np.ndarray,
    askers: np.ndarray,
    lists: _Lists,
    addresses: np.ndarray,
    dots: np.ndarray,
) -> None:
    for cell in range(len(starts) - 1):
        for start in range(starts[cell], starts[cell + 1], _SPAN):
            width = min(_SPAN, starts[cell + 1] - start)
            for first in range(bounds[cell], bounds[cell + 1], STRIP):
                strip = askers[first : min(first + STRIP, bounds[cell + 1])]
                if product:
                    for line in range(STRIP):
                        addresses[line] = queries.values[strip[min(line, len(strip) - 1)]].ctypes.data
                    left, right = (addresses.ctypes.data, len(strip)), base.values[start].ctypes.data
                    shape = width // packing.panel, packing.chunks, packing.steps
                    call(product, (*left, right, *shape, dots.ctypes.data, dots.strides[0]))
                else:
                    _multiply_plainly(queries.values, strip, base.values[start : start + width], dots)
                _take_in(dots, strip, queries, base, start, width, lists)


@kernel
def _multiply_plainly(left: np.ndarray, strip: np.ndarray, right: np.ndarray, dots: np.ndarray) -> None:
    for line in range(len(strip)):
        for column in range(len(right)):
            total = np.int32(0)
            for j in range(right.shape[1]):
                total = np.int32(total + np.int32(np.int8(left[strip[line], j])) * np.int32(right[column, j]))
            dots[line, column] = total


@intrinsic
def _within(typing: Any, dots: Any, scales: Any, norms: Any, row: Any) -> Any:
    """A bit for each of a strip's columns: whether its estimate, which replaces its dot, is in the limit."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        floats = ir.VectorType(F32, STRIP)
        arrays = [
            context.make_array(kind)(context, builder, value).data
            for kind, value in zip(signature.args[:3], values, strict=False)
        ]
        products, scales, norms = (
            builder.load(builder.bitcast(data, ir.VectorType(data.type.pointee, STRIP).as_pointer()), align=4)
            for data in arrays
        )
        twice_scale, norm, limit = (
            splat(builder, builder.extract_value(values[3], place), STRIP) for place in range(3)
        )
        products = builder.fmul(builder.fmul(builder.sitofp(products, floats), scales), twice_scale)
        squares = builder.fsub(builder.fadd(norms, norm), products)
        builder.store(squares, builder.bitcast(arrays[0], floats.as_pointer()), align=4)
        return builder.zext(
            builder.bitcast(builder.fcmp_ordered("<=", squares, limit), ir.IntType(STRIP)), I64
        )

    return numba.uint64(dots, scales, norms, row), generate


@kernel
def _take_in(
    dots: np.ndarray, strip: np.ndarray, queries: Codes, base: Codes, start: int, width: int, lists: _Lists
) -> None:
    scales, norms = base.scales[start:], base.norms[start:]
    full = lists.entries.shape[1] - STRIP
    for line in range(len(strip)):
        i = np.uint32(strip[line])
        row, entries, count, limit = dots[line], lists.entries[i], np.int64(lists.counts[i]), lists.limits[i]
        twice_scale, norm = queries.scales[i] + queries.scales[i], queries.norms[i]
        for at in range(0, width, STRIP):
            mask = _within(row[at:], scales[at:], norms[at:], (twice_scale, norm, limit))
            while mask:
                j = at + np.int64(trailing_zeros(mask))
                entries[np.uint64(count)] = np.int64(ordered(row[np.uint64(j)])) << 32 | start + j
                count += 1
                mask &= mask - np.uint64(1)
            if count > full:
                count, limit = _prune(entries[:count], lists.wanted)
        lists.counts[i], lists.limits[i] = count, limit


@kernel
def ordered(bits: np.int32) -> np.int32:
    """Turns a float32's bits into an integer that sorts as it does, and back."""
    return np.int32(bits ^ (bits >> 31 & 0x7FFFFFFF))


@kernel
def estimate_in(entry: int) -> np.float32:
    return np.int32(ordered(np.int32(entry >> 32))).view(np.float32)


@kernel
def _prune(entries: np.ndarray, wanted: int) -> tuple[int, np.float32]:
    """Keep the lowest `wanted` or a few more, by bisection. Returns their count, and the limit for others."""
    low = high = entries[0]
    for place in range(len(entries)):
        low, high = min(low, entries[place]), max(high, entries[place])
    # Halving the estimates is quick, where one near zero would leave most of the keys' range empty.
    guesses = 6
    while True:
        middle = (low >> 1) + (high >> 1) + (low & high & 1)
        if guesses:
            bits = np.float32(np.float32(0.5) * (estimate_in(low) + estimate_in(high))).view(np.int32)
            middle, guesses = min(max(np.int64(ordered(bits)) << 32, low), high), guesses - 1
        below = 0
        for place in range(len(entries)):
            below += entries[place] <= middle
        if wanted <= below <= _loosely(wanted):
            break
        low, high = (low, middle) if below > wanted else (middle + 1, high)
    kept = 0
    for place in range(len(entries)):
        entry = entries[place]
        entries[np.uint64(kept)] = entry
        kept += entry <= middle
    return kept, estimate_in(middle)


@kernel
def _close(lists: _Lists, kept: int) -> None:
    for i in range(len(lists.counts)):
        entries, count = lists.entries[i], np.int64(lists.counts[i])
        if count > kept:
            count = _prune(entries[:count], lists.wanted)[0]
        for place in range(count, kept):
            entries[place] = NOBODY


@kernel
def _unpack(entries: np.ndarray, positions: np.ndarray, squares: np.ndarray) -> None:
    for i in range(len(positions)):
        for place in range(positions.shape[1]):
            entry = entries[i, place]
            positions[i, place] = -1 if entry == NOBODY else entry & 0xFFFFFFFF
            squares[i, place] = np.float32(np.inf) if entry == NOBODY else estimate_in(entry)
