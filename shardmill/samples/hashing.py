"""SplitMix64 on arrays of uint64. Stored orders, shards and selections rest on its exact values."""

import numpy as np


def mix(values: np.ndarray) -> np.ndarray:
    """The finaliser: a bijection whose outputs look independent."""
    values = (values ^ (values >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ (values >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return values ^ (values >> np.uint64(31))


def scramble(values: np.ndarray) -> np.ndarray:
    """One step of the generator from each value."""
    return mix(values + np.uint64(0x9E3779B97F4A7C15))
