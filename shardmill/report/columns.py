"""Columns of the sample table, as NumPy arrays with a value for every row."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardmill.samples.codes import encode, equals, numbers, places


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


def first_labels(samples: pa.Table) -> pa.ChunkedArray:
    """Each sample's label, else the first of its labels, else null."""
    has_some = pc.greater(pc.list_value_length(samples["labels"]), 0)
    return pc.coalesce(samples["label"], pc.list_element(pc.if_else(has_some, samples["labels"], None), 0))


def spread(samples: pa.Table, rows: np.ndarray) -> np.ndarray:
    """An order of these rows in which the classes take turns. Each class keeps the order given."""
    if not len(rows):
        return np.empty(0, np.int64)
    classes = encode(first_labels(samples))[0][rows]
    together = np.argsort(classes, kind="stable")
    turns = np.empty(len(rows), np.int64)
    turns[together] = np.arange(len(rows)) - np.searchsorted(classes[together], classes[together])
    return np.argsort(turns, kind="stable")


def examples(samples: pa.Table, rows: np.ndarray, most: int) -> np.ndarray:
    """A seeded sample of rows that have no order of their own, spread over the classes."""
    shuffled = np.random.default_rng(0).permutation(rows)
    return np.sort(shuffled[spread(samples, shuffled)[:most]])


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
