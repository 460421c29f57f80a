"""Columns of the sample table, as NumPy arrays with a value for every row."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardmill.samples.codes import equals, numbers, places


def list_items(samples: pa.Table, column: str) -> tuple[np.ndarray, pa.ChunkedArray]:
    """The row and the value of every item in a column of lists."""
    lengths = numbers(pc.list_value_length(samples[column]), 0)
    return np.repeat(np.arange(len(samples)), lengths), pc.list_flatten(samples[column])


def found(samples: pa.Table, finding: str) -> np.ndarray:
    """Whether each sample was dropped or flagged for a finding."""
    mask = equals(samples["status"], finding).copy()
    rows, flags = list_items(samples, "flags")
    mask[rows[places(flags, [finding]) == 0]] = True
    return mask


def pick(samples: pa.Table, rows: np.ndarray) -> pa.Table:
    """A few rows, in the order given. `take` alone would first join all of a column's chunks."""
    distinct, order = np.unique(np.asarray(rows, np.int64), return_inverse=True)
    mask = np.zeros(len(samples), bool)
    mask[distinct] = True
    return samples.filter(mask).take(order)


def rows_of_images(samples: pa.Table) -> np.ndarray:
    """A row for each value of `image`: the first kept sample with those bytes, else the first, else −1."""
    images = numbers(samples["image"])
    rows = np.full(images.max(initial=-1) + 1, -1)
    for chosen in (images >= 0, (images >= 0) & equals(samples["status"], "kept")):
        last_first = np.flatnonzero(chosen)[::-1]
        rows[images[last_first]] = last_first
    return rows
