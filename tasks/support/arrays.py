"""The features and graphs of the neighbors stage, memory-mapped for the stages after it."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from shardmill.knn import Neighbors
from shardmill.store.results import Result

MATRIX = "features.npy"
QUERIES = "queries.npy"


@contextmanager
def mapped(result: Result, name: str = MATRIX) -> Iterator[np.ndarray]:
    with result.file(name) as path:
        yield np.load(path, mmap_mode="r")


@contextmanager
def mapped_neighbors(result: Result) -> Iterator[Neighbors]:
    with mapped(result, "indices.npy") as indices, mapped(result, "distances.npy") as distances:
        yield Neighbors(indices, distances)
