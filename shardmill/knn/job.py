"""A search in progress: who asks, among which rows, and the best answers so far."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from shardmill.knn.points import Points

Progress = Callable[[float], None]
# The recall of an approximate search is the share that it finds of so many nearest rows.
RECALL_AT = 10
_FRAME_SAMPLE = 255


class Neighbors(NamedTuple):
    """Each query's k nearest rows: nearest first, ties by index.

    Attributes
    ----------
    indices
        int64, one row of k for each query.
    distances
        float64, of the same shape: the L2 distance (not squared), or 1 − cosine.
    """

    indices: np.ndarray
    distances: np.ndarray


def no_neighbors(count: int, k: int) -> Neighbors:
    return Neighbors(np.full((count, k), -1, np.int64), np.full((count, k), np.inf))


@dataclass(frozen=True)
class SearchJob:
    """Row `slots[i]` of `found` is to take in whichever of `base_rows` are nearer to `query_rows[i]`.

    `found` only ever improves and never lists a row twice, so a search can be done in pieces, repeated
    with a finer screen, or continued from an earlier graph.
    """

    queries: Points
    query_rows: np.ndarray
    base: Points
    base_rows: np.ndarray
    skip_self: bool
    found: Neighbors
    slots: np.ndarray

    @property
    def k(self) -> int:
        return self.found.indices.shape[1]

    def asking(self, which: np.ndarray | slice) -> "SearchJob":
        return replace(self, query_rows=self.query_rows[which], slots=self.slots[which])

    def among(self, which: np.ndarray | slice) -> "SearchJob":
        return replace(self, base_rows=self.base_rows[which])

    def radii(self, scale: float) -> np.ndarray:
        """The Euclidean distance, times `scale`, beyond which each query has no use for a row."""
        last = self.found.distances[self.slots, -1]
        with np.errstate(over="ignore"):
            return (np.sqrt(2 * last) if self.base.cosine else last) * scale


@dataclass(frozen=True)
class Frame:
    """Coordinates that centre the rows and give them a size near 1. Any frame gives the same answer."""

    center: np.ndarray
    scale: float

    @classmethod
    def around(cls, points: Points, rows: np.ndarray) -> "Frame":
        sample = points.take(rows[:: len(rows) // _FRAME_SAMPLE + 1])
        center = np.median(sample, axis=0)
        peaks = np.abs(sample - center).max(axis=1)
        typical = np.median(peaks[peaks > 0]) if peaks.any() else 1.0
        # The cap keeps distances that have lost digits to underflow below the screens' error floors.
        return cls(center, 2.0 ** min(-int(np.frexp(typical)[1]), 100 if points.cosine else 900))


@dataclass(frozen=True)
class Cells:
    """The plan of an approximate search: centres in a frame, each row's own cell, and how many to probe.

    `changed` counts the base rows that have come or gone since the centres were made. A self-search
    with `probes_before_walking` probes only so many, and finds the rest among neighbours' neighbours.
    """

    centres: np.ndarray
    frame: Frame
    base_homes: np.ndarray
    query_homes: np.ndarray
    probes: int
    changed: int
    probes_before_walking: int = 0


class Graph(NamedTuple):
    """An answer. If it is approximate, it has its measured recall, and what an update of it needs."""

    found: Neighbors
    recall: float | None = None
    cells: Cells | None = None
    spare: Neighbors | None = None
