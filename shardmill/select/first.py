"""The first samples, in the order of the sources."""

import numpy as np

from shardmill.select.pool import Pool


def choose(pool: Pool, count: int) -> np.ndarray:
    return pool.rows[:count]
