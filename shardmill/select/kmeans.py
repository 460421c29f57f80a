"""Seeded k-means."""

import numpy as np

_ROUNDS = 15


def nearest(vectors: np.ndarray, centres: np.ndarray) -> np.ndarray:
    return (vectors @ centres.T - 0.5 * np.vecdot(centres, centres)).argmax(1)


def kmeans(vectors: np.ndarray, count: int, lots: np.ndarray) -> np.ndarray:
    """The centres of `count` clusters, grown from the rows with the lowest lots."""
    centres = vectors[np.argsort(lots, kind="stable")[:count]]
    before = np.full(len(vectors), -1)
    for _ in range(_ROUNDS):
        cluster = nearest(vectors, centres)
        if (cluster == before).all():
            break
        member = (cluster == np.arange(len(centres))[:, None]).astype(np.float32)
        sizes = member.sum(1, keepdims=True)
        centres = np.where(sizes > 0, member @ vectors / np.maximum(sizes, 1), centres)
        before = cluster
    return centres
