"""When to merge the small pieces that each night leaves: shards, and segments of the cache."""

import numpy as np

MOST_SMALL = 8


def to_merge(sizes: np.ndarray) -> np.ndarray:
    """Which of these small pieces to merge now, smallest first. None while they are few.

    The largest stay unless the others outweigh them, so the same bytes are seldom written again.
    """
    order = np.argsort(sizes, kind="stable")
    if len(sizes) <= MOST_SMALL:
        return order[:0]
    count = len(sizes) - MOST_SMALL // 2
    while count < len(sizes) and sizes[order[count]] <= sizes[order[:count]].sum():
        count += 1
    return order[:count]
