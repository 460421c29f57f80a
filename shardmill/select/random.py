"""A seeded draw. A larger draw holds the smaller, and new samples displace few of the chosen."""

import numpy as np

from shardmill.select.pool import Pool


def choose(pool: Pool, count: int) -> np.ndarray:
    return pool.sample(count).rows
