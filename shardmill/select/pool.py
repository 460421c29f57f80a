"""What a strategy chooses from."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardmill.samples.codes import Column, whole


@dataclass(frozen=True)
class Pool:
    """Candidates, in source order. Index it as an array for a smaller pool."""

    rows: np.ndarray
    # A number for each, drawn from the seed and its id alone, so that other samples don't move it.
    lots: np.ndarray
    # How little the audit and its neighbours trust each, from 0 up.
    doubt: np.ndarray
    vectors_of: Callable[[np.ndarray], np.ndarray]

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, which: np.ndarray | slice) -> "Pool":
        return Pool(self.rows[which], self.lots[which], self.doubt[which], self.vectors_of)

    def vectors(self) -> np.ndarray:
        return self.vectors_of(self.rows)

    def sample(self, most: int) -> "Pool":
        return self[np.sort(np.argsort(self.lots, kind="stable")[:most])]


# Gives the rows of so many of the pool's candidates: at least one, and fewer than all.
Strategy = Callable[[Pool, int], np.ndarray]


def draw_lots(ids: Column, seed: int) -> np.ndarray:
    fixed = whole(pc.binary_slice(pc.utf8_rpad(ids, 24).cast(pa.binary()), 0, 24).cast(pa.binary(24)))
    words = np.frombuffer(fixed.buffers()[1], "<u8", 3 * len(fixed), 24 * fixed.offset).reshape(-1, 3)
    lots = np.full(len(fixed), np.random.SeedSequence(seed).generate_state(1, np.uint64))
    for word in words.T:
        lots ^= word
        # SplitMix64's finaliser.
        for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
            lots = (lots ^ lots >> shift) * np.uint64(factor)
    return lots
