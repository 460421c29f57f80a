"""Seeded k-means."""

import numpy as np

from shardmill.samples.vectors import blocks
from shardmill.select.pool import Pool

_ROUNDS = 15


def kmeans(vectors: np.ndarray, count: int, lots: np.ndarray) -> np.ndarray:
    """The centres of `count` clusters, grown from the rows with the lowest lots."""
    centres = vectors[np.argsort(lots, kind="stable")[:count]]
    before = np.full(len(vectors), -1)
    for _ in range(_ROUNDS):
        cluster = _nearest(vectors, centres)
        if (cluster != before).mean() < 0.01:
            break
        member = (cluster == np.arange(len(centres))[:, None]).astype(np.float32)
        sizes = member.sum(1, keepdims=True)
        centres = np.where(sizes > 0, member @ vectors / np.maximum(sizes, 1), centres)
        before = cluster
    return centres


def clusters(pool: Pool, count: int) -> np.ndarray:
    """Each candidate's cluster. The centres come from a sample, so memory holds few vectors."""
    sample = pool.sample(min(max(4096, 32 * count), max(count, 16384)))
    centres = kmeans(sample.vectors(), count, sample.lots)
    return np.concatenate([_nearest(pool[part].vectors(), centres) for part in blocks(len(pool), 4096)])


def _nearest(vectors: np.ndarray, centres: np.ndarray) -> np.ndarray:
    return (vectors @ centres.T - 0.5 * np.vecdot(centres, centres)).argmax(1)
