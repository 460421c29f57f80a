"""What a strategy chooses from."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardmill.samples.codes import Column, whole
from shardmill.samples.hashing import mix

# Gives the vectors of the table's rows, at length 1.
VectorsOf = Callable[[np.ndarray], np.ndarray]


@dataclass(frozen=True)
class Pool:
    """Candidates, in source order. Index it as an array for a smaller pool."""

    rows: np.ndarray
    # Lower comes first.
    priority: np.ndarray
    # Whether the audit found fault with each.
    suspect: np.ndarray
    # How much each counts toward what the pool is like.
    weight: np.ndarray
    vectors_of: VectorsOf

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, which: np.ndarray | slice) -> "Pool":
        parts = (self.rows, self.priority, self.suspect, self.weight)
        rows, priority, suspect, weight = (part[which] for part in parts)
        return Pool(rows, priority, suspect, weight, self.vectors_of)

    def vectors(self) -> np.ndarray:
        return self.vectors_of(self.rows)

    def first(self, most: int) -> "Pool":
        return self[np.sort(np.argsort(self.priority, kind="stable")[:most])]


# Gives the rows of so many of the pool's candidates: at least one, and fewer than all.
Strategy = Callable[[Pool, int], np.ndarray]


def by_priority(pool: Pool, count: int) -> np.ndarray:
    return pool.first(count).rows


def random_priorities(ids: Column, seed: int) -> np.ndarray:
    """An exponential draw from the seed and each id alone, so that other samples don't move it.

    Divided by weights, the lowest draws are a weighted sample.
    """
    fixed = whole(pc.binary_slice(pc.utf8_rpad(ids, 24).cast(pa.binary()), 0, 24).cast(pa.binary(24)))
    words = np.frombuffer(fixed.buffers()[1], "<u8", 3 * len(fixed), 24 * fixed.offset).reshape(-1, 3)
    hashes = np.full(len(fixed), np.random.SeedSequence(seed).generate_state(1, np.uint64))
    for word in words.T:
        hashes = mix(hashes ^ word)
    return -np.log1p(-((hashes >> np.uint64(12)) + 0.5) / 2**52)
