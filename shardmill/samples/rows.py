"""Finding rows of the sample table, and picking a few of them."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardmill.samples.codes import equals, numbers, places


def list_items(samples: pa.Table, column: str) -> tuple[np.ndarray, pa.ChunkedArray]:
    """The row and the value of every item in a column of lists."""
    lengths = numbers(pc.list_value_length(samples[column]), 0)
    return np.repeat(np.arange(len(samples)), lengths), pc.list_flatten(samples[column])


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


def rows_with_ids(samples: pa.Table, ids: pa.ChunkedArray) -> np.ndarray:
    """The row of each id, or −1. It hashes the ids asked for, which are far fewer than the table's."""
    if not len(ids):
        return np.empty(0, np.int64)
    asked = places(samples["id"], ids)
    rows = np.full(len(ids), -1)
    rows[asked[asked >= 0]] = np.flatnonzero(asked >= 0)
    return rows[places(ids, ids)]
