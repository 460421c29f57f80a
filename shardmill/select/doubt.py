"""How little each candidate can be trusted to stand for its class."""

from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardmill.samples.blocks import blocks, copy_rows
from shardmill.samples.codes import encode, numbers

if TYPE_CHECKING:
    from shardmill.knn import Neighbors

_VOTERS = 10


def doubts(candidates: pa.Table, graph: "Neighbors | None", reviewed: np.ndarray) -> np.ndarray:
    """The share of its neighbours among the candidates with another label, plus 1 if the audit flagged it."""
    doubt = (numbers(pc.list_value_length(candidates["flags"])) > 0).astype(np.float32)
    label, image = encode(candidates["label"])[0], numbers(candidates["image"])
    labelled = np.flatnonzero((label >= 0) & (image >= 0))
    if graph is not None:
        label_of = np.full(len(graph.indices), -1, np.int32)
        label_of[image[labelled]] = label[labelled]
        for part in blocks(len(labelled), 1 << 16):
            items = labelled[part]
            theirs = label_of[copy_rows(graph.indices, image[items])[:, :_VOTERS]]
            others = ((theirs >= 0) & (theirs != label[items, None])).sum(1)
            doubt[items] += others / np.maximum((theirs >= 0).sum(1), 1)
    return np.where(reviewed, 0, doubt)
