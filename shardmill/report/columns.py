"""Each sample's findings and class, and examples that are spread over the classes."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardmill.samples.codes import encode, equals, places
from shardmill.samples.rows import list_items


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


def classes_in_turn(samples: pa.Table, rows: np.ndarray) -> np.ndarray:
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
    return np.sort(shuffled[classes_in_turn(samples, shuffled)[:most]])
