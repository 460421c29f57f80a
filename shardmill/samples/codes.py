"""Whole-table arithmetic on columns of the sample table, for the stages that judge and choose rows."""

from collections.abc import Sequence
from typing import TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

Column: TypeAlias = pa.Array | pa.ChunkedArray


def encode(column: Column) -> tuple[np.ndarray, pa.Array]:
    """Each value's number, −1 for null, and the values in order of first appearance."""
    values = pc.unique(column).drop_null()
    return places(column, values), values


def equals(column: Column, value: str) -> np.ndarray:
    return pc.equal(column, value).fill_null(False).to_numpy(zero_copy_only=False)


def numbers(column: Column, missing: float = -1) -> np.ndarray:
    return np.asarray(column.fill_null(missing))


def places(values: Column, among: list[str] | Column) -> np.ndarray:
    """Where each value first is among others, or −1."""
    return numbers(pc.index_in(values, pa.array(among, pa.string()) if isinstance(among, list) else among))


def tally(column: Column) -> dict[str, int]:
    return {row["values"]: row["counts"] for row in pc.value_counts(column).to_pylist()}


def combine(*codes: np.ndarray) -> np.ndarray:
    """A number from 0 for each combination of codes, which are −1 or more."""
    combined = np.zeros(len(codes[0]), np.int64)
    for code in codes:
        combined = encode(pa.array(combined * (int(code.max(initial=0)) + 2) + code))[0].astype(np.int64)
    return combined


def leaders(groups: np.ndarray, cost: np.ndarray) -> np.ndarray:
    """For each item, the item of its group that costs least, or the first of those."""
    order = np.lexsort((cost, groups))
    starts = np.flatnonzero(np.diff(groups[order], prepend=-2))
    found = np.empty(len(groups), np.int64)
    found[order] = np.repeat(order[starts], np.diff(starts, append=len(order)))
    return found


def members(groups: np.ndarray, count: int) -> list[np.ndarray]:
    """The items of each of the groups numbered 0 to count − 1, in order."""
    order = np.argsort(groups, kind="stable")
    return np.split(order, np.searchsorted(groups[order], np.arange(count + 1)))[1:-1]


def replace(column: Column, rows: np.ndarray, values: Column | str) -> Column:
    """The column with one value, or a value for each, in these rows."""
    if not len(rows):
        return column
    new = pa.array([values]) if isinstance(values, str) else whole(values)
    origins = np.arange(len(column))
    origins[rows] = len(column) + np.arange(len(new))
    return pa.concat_arrays([whole(column), new.cast(column.type)]).take(origins)


def whole(column: Column) -> pa.Array:
    return column.combine_chunks() if isinstance(column, pa.ChunkedArray) else column


def sentence(*parts: Column | np.ndarray | str) -> Column:
    """A text for each row, from fixed words and columns."""
    texts = [part if isinstance(part, str) else pc.cast(part, pa.string()) for part in parts]
    return pc.binary_join_element_wise(*texts, "", null_handling="replace")


def some(names: Sequence[str], most: int = 8) -> str:
    """Names for a note, cut short when there are many."""
    shown = ", ".join(name[:80] for name in names[:most])
    return shown if len(names) <= most else f"{shown} and {len(names) - most:,} more"
