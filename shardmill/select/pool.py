"""What a strategy chooses from."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Pool:
    """The candidates of one class or cluster, in source order."""

    # A number from 0 to 1 for each, drawn from the seed and its id alone, so other samples don't move it.
    lots: np.ndarray
    # How far the audit or its neighbours doubt each one's label, from 0 to 1.
    doubt: np.ndarray
    # The features of some of the candidates, by their positions.
    vectors: Callable[[np.ndarray], np.ndarray]

    def __len__(self) -> int:
        return len(self.lots)


# Gives the positions of so many of the pool's candidates: at least one, and fewer than all.
Strategy = Callable[[Pool, int], np.ndarray]
