"""Seeded k-means."""

import numpy as np

_ROUNDS = 15


def kmeans(vectors: np.ndarray, count: int, priority: np.ndarray) -> np.ndarray:
    """The centres of `count` clusters. The rows with the lowest priority are the candidates to start from."""
    centres = _seeds(vectors[np.argsort(priority, kind="stable")[: max(512, 4 * count)]], count)
    before = np.full(len(vectors), -1)
    for _ in range(_ROUNDS):
        cluster = nearest(vectors, centres)
        if (cluster != before).mean() < 0.01:
            break
        member = (cluster == np.arange(len(centres))[:, None]).astype(np.float32)
        sizes = member.sum(1, keepdims=True)
        centres = np.where(sizes > 0, member @ vectors / np.maximum(sizes, 1), centres)
        before = cluster
    return centres


def natural_count(vectors: np.ndarray, most: int, priority: np.ndarray) -> int:
    """The most clusters that still lie well apart."""
    counts = np.unique(np.rint(np.geomspace(2, most, 8)).astype(int))
    apart = np.array([_silhouette(vectors, kmeans(vectors, count, priority)) for count in counts])
    return int(counts[apart >= apart.max() - 0.15 * abs(apart.max())][-1])


def _silhouette(vectors: np.ndarray, centres: np.ndarray) -> float:
    """By squared distances, whose mean over a cluster follows from its centre and its variance."""
    away = np.vecdot(vectors, vectors)[:, None] - 2 * vectors @ centres.T + np.vecdot(centres, centres)
    own = (np.arange(len(vectors)), away.argmin(1))
    sizes = np.bincount(own[1], minlength=len(centres))
    variance = np.bincount(own[1], away[own], len(centres)) / np.maximum(sizes, 1)
    away = away + variance
    # A vector's distance to itself must not flatter a small cluster.
    inside = (away[own] * sizes[own[1]] / np.maximum(sizes[own[1]] - 1, 1)).clip(1e-9)
    away[own] = np.inf
    outside = away.min(1)
    return float(np.mean((sizes[own[1]] > 1) * (outside - inside) / np.maximum(outside, inside)))


def _seeds(vectors: np.ndarray, count: int) -> np.ndarray:
    """Greedily, the row that brings the others nearest to a seed, so that a small cluster gets one too."""
    nearness = vectors @ vectors.T
    best, seeds = np.full(len(vectors), -1, np.float32), []
    tries = np.arange(32)
    for step in range(count):
        tried = (tries + step * len(tries)) % len(vectors)
        seeds.append(tried[np.maximum(nearness[tried], best).sum(1).argmax()])
        best = np.maximum(best, nearness[seeds[-1]])
    return vectors[seeds]


def nearest(vectors: np.ndarray, centres: np.ndarray) -> np.ndarray:
    return (vectors @ centres.T - 0.5 * np.vecdot(centres, centres)).argmax(1)
