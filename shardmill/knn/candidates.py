"""Each query's list of candidates, collected from tiles of dot products and pruned as it grows.

One invariant carries the proof: a row that is not on a query's list is farther than that query's radius.
A radius only ever shrinks, and may shrink to any value, even on a guess. If the k-th true distance ends up
within it, nothing that was left out can matter; if not, the query is searched again.
"""

import math
from typing import Any, NamedTuple

import numba
import numpy as np
from llvmlite import ir
from numba.cpython.unsafe.numbers import trailing_zeros
from numba.extending import intrinsic

from shardmill.knn.codes import Codes, Packing, Screen, padded_rows
from shardmill.knn.jit import call, kernel
from shardmill.knn.multiply import STRIP
from shardmill.machine_code import F32, I32, splat

# The radius of a query that takes no more candidates.
CLOSED = np.float32(-1e-30)
_WORD = 32


class Lists(NamedTuple):
    """An entry is the bits of a float32 estimate, above the candidate's position among the base codes.

    The estimate never overstates the distance between the two codes. A list is pruned when its count
    reaches its `due`.
    """

    entries: np.ndarray
    counts: np.ndarray
    due: np.ndarray
    radii: np.ndarray

    @classmethod
    def empty(cls, radii: np.ndarray, room: np.ndarray) -> "Lists":
        """Lists that keep their entries in `room`, which `list_room` makes."""
        count = padded_rows(len(radii))
        rounded_up = np.full(count, CLOSED)
        with np.errstate(over="ignore"):
            rounded_up[: len(radii)] = radii * (1 + 2.0**-20) + 1e-30
        due = np.full(count, min(room.shape[1], 16), np.int32)
        return cls(room[:count], np.zeros(count, np.int32), due, rounded_up)

    @classmethod
    def closed(cls, count: int) -> "Lists":
        return cls.empty(np.zeros(count), list_room(count, 1))._replace(radii=np.full(count, CLOSED))

    def part(self, rows: slice) -> "Lists":
        return Lists(*(array[rows.start : padded_rows(rows.stop)] for array in self))


def list_room(count: int, capacity: int) -> np.ndarray:
    return np.empty((padded_rows(count), capacity), np.int64)


class Pruning(NamedTuple):
    """A radius shrinks to the estimate at `rank`, plus margins for how far estimates usually stray."""

    rank: int
    error_margin: float
    shrink: float

    @classmethod
    def after(cls, seen: float, k: int, screen: Screen) -> "Pruning":
        """Rows come in random order, so the share `seen` very rarely holds `rank` of the best k."""
        rank = min(k, math.ceil(k * seen + 3.2 * math.sqrt(k * seen * (1 - seen)) + 3))
        return cls(rank, min(3.0, 7 / math.sqrt(screen.width)), screen.shrink)


class Side(NamedTuple):
    """The rows or the columns of a tile, starting at position `start` of their codes."""

    codes: Codes
    lists: Lists
    start: int
    pruning: Pruning


@intrinsic
def _reachable(typing: Any, columns: Any, at: Any, row: Any) -> Any:
    """A bit for each of 32 columns from `at`: whether either of the pair could be in the other's radius."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        floats = ir.VectorType(F32, _WORD)
        loaded = []
        for place, kind in enumerate(columns):
            array = context.make_array(kind)(context, builder, builder.extract_value(values[0], place))
            vector = ir.VectorType(array.data.type.pointee, _WORD)
            pointer = builder.bitcast(builder.gep(array.data, [values[1]]), vector.as_pointer())
            value = builder.load(pointer, align=4)
            loaded.append(value if vector == floats else builder.sitofp(value, floats))
        dots, scales, norms, errors, radii = loaded
        twice_scale, norm, error, radius = (
            splat(builder, builder.extract_value(values[2], place), _WORD) for place in range(4)
        )
        products = builder.fmul(builder.fmul(dots, scales), twice_scale, flags=["contract"])
        squares = builder.fsub(builder.fadd(norms, norm), products, flags=["contract"])
        wider = builder.select(builder.fcmp_ordered(">", radius, radii), radius, radii)
        reach = builder.fadd(builder.fadd(wider, errors), error)
        return builder.bitcast(builder.fcmp_ordered("<=", squares, builder.fmul(reach, reach)), I32)

    return numba.uint32(columns, at, row), generate


@kernel
def scan(
    dots: np.ndarray, first: int, rows: Side, columns: Side, errors: np.ndarray, work: np.ndarray
) -> None:
    """Offer each pair of `dots`, whose rows start at `first`, to the lists of both sides.

    `errors` belongs to the base codes. `work` has room for a list and for a row of `dots`.
    """
    left, right = rows.codes, columns.codes
    hits, keys = work[0], work[1]
    row_lists, column_lists = rows.lists, columns.lists
    for line in range(len(dots)):
        i = first + line
        twice_scale, norm, error = left.scales[i] + left.scales[i], left.norms[i], left.errors[i]
        products = dots[line]
        arrays = products, right.scales, right.norms, right.errors, column_lists.radii
        own = twice_scale, norm, error, row_lists.radii[i]
        count = 0
        for at in range(0, len(right.norms), _WORD):
            mask = np.uint64(_reachable(arrays, at, own))
            # Most words have no hit or one: writing the first two blindly spares a mispredicted branch.
            for _ in range(2):
                hits[np.uint64(count)] = at + np.int64(trailing_zeros(mask))
                count += mask != 0
                mask &= mask - np.uint64(1)
            while mask:
                hits[np.uint64(count)] = at + np.int64(trailing_zeros(mask))
                count += 1
                mask &= mask - np.uint64(1)
        for hit in range(count):
            j = np.uint32(hits[hit])
            square = norm + right.norms[j] - np.float32(products[j]) * right.scales[j] * twice_scale
            estimate = np.sqrt(square if square > 0 else np.float32(0))
            slack = error + right.errors[j]
            bits = np.int64(np.float32(estimate).view(np.int32)) << 32
            if _offer(row_lists, np.uint32(i), bits | columns.start + j, estimate, slack):
                prune(row_lists, i, left, rows.pruning, errors, keys)
            if _offer(column_lists, j, bits | rows.start + i, estimate, slack):
                prune(column_lists, np.int64(j), right, columns.pruning, errors, keys)


@kernel
def _offer(lists: Lists, i: int, entry: int, estimate: float, slack: float) -> bool:
    """Whether the list is now due. The entry is written either way, and counted if it is within reach."""
    radius, count = lists.radii[i], np.uint32(lists.counts[i])
    taken = (estimate <= radius + slack) & (radius >= 0)
    lists.entries[i, count] = entry
    lists.counts[i] = count + taken
    return lists.counts[i] >= lists.due[i]


@kernel
def multiply_and_scan(
    product: int,
    packing: Packing,
    strip: np.ndarray,
    dots: np.ndarray,
    rows: Side,
    columns: Side,
    errors: np.ndarray,
    work: np.ndarray,
) -> None:
    """One tile of packed codes, a strip at a time, so that the dot products never leave the cache."""
    right = columns.codes.values
    shape = len(right) // packing.panel, packing.chunks, packing.steps
    for first in range(0, len(rows.codes.values), STRIP):
        if np.isnan(rows.codes.norms[first]):  # only padding is left
            return
        for line in range(STRIP):
            signed, unsigned = rows.codes.values[first + line], strip[line]
            for j in range(len(signed)):
                unsigned[j] = signed[j] + packing.offset
        call(product, (strip.ctypes.data, right.ctypes.data, *shape, dots.ctypes.data, dots.strides[0]))
        scan(dots, first, rows, columns, errors, work)


@kernel
def estimate_of(entry: int) -> np.float32:
    return np.int32(entry >> 32).view(np.float32)


@kernel
def prune(lists: Lists, i: int, codes: Codes, pruning: Pruning, errors: np.ndarray, keys: np.ndarray) -> None:
    """Shrink a radius and drop what falls outside. A list that stays full is closed, and so unproven."""
    entries, count, error = lists.entries[i], lists.counts[i], codes.errors[i]
    if count >= pruning.rank:
        for place in range(count):
            keys[place] = entries[place] >> 32
        guess = np.int32(ranked_key(keys[:count], pruning.rank)).view(np.float32)
        own_length = math.sqrt(codes.norms[i])
        unshrunk = math.sqrt(guess**2 + 2 * pruning.shrink * (own_length**2 + (own_length + guess) ** 2))
        usual_error = max(error, errors[entries[0] & 0xFFFFFFFF] if guess > own_length else error)
        lists.radii[i] = min(lists.radii[i], unshrunk + pruning.error_margin * usual_error)
    reach = lists.radii[i] + error
    kept = 0
    for place in range(count):
        entry = entries[place]
        entries[np.uint64(kept)] = entry
        kept += estimate_of(entry) <= reach + errors[np.uint32(entry)]
    if kept > len(entries) - len(entries) // 16 - 1:
        lists.radii[i], kept = CLOSED, 0
    lists.counts[i] = kept
    lists.due[i] = min(len(entries), kept + kept // 2 + 12)


@kernel
def ranked_key(keys: np.ndarray, rank: int) -> np.int32:
    """A value with `rank` keys at or below it. Counting vectorises, so bisection beats quickselect."""
    low = high = keys[0]
    for place in range(len(keys)):
        low, high = min(low, keys[place]), max(high, keys[place])
    while low < high:
        middle, below = np.int32(low + (high - low) // 2), np.int32(0)
        for place in range(len(keys)):
            below = np.int32(below + np.int32(keys[place] <= middle))
        if below == rank:
            return middle
        low, high = (low, middle) if below > rank else (np.int32(middle + 1), high)
    return high
