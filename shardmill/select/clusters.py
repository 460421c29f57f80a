"""What stands in for classes where there are no labels: how rare each picture is, and its cluster."""

from dataclasses import replace

import numpy as np

from shardmill.samples.blocks import blocks, in_threads
from shardmill.select.kmeans import kmeans, natural_count, nearest
from shardmill.select.pool import Pool

_LANDMARKS = 2048
# The kernel's width, as a share of the mean distance. A narrower one takes odd pictures for rare kinds.
_BANDWIDTH = 0.22
_ROUNDS = 3
# No picture counts for more than so many average ones.
_HEAVIEST = 8


def rarity(pool: Pool) -> np.ndarray:
    """Weights under which the pictures are about equally dense everywhere, so that each kind weighs alike."""
    landmarks = pool.first(_LANDMARKS)
    if len(landmarks) < 2:
        return np.ones(len(pool))
    points = landmarks.vectors()
    place = np.searchsorted(pool.rows, landmarks.rows)

    def fit(points: np.ndarray) -> tuple[float, np.ndarray]:
        distances = np.maximum(1 - points @ points.T, 0)
        width = max(_BANDWIDTH * float(distances.mean()), 1e-4)
        kernel = np.exp(-distances / width)
        np.fill_diagonal(kernel, 0)
        # Column r has the landmarks' weights before round r.
        weights = np.ones((len(points), _ROUNDS + 1), np.float32)
        limits = np.empty(_ROUNDS + 1)
        for step in range(_ROUNDS + 1):
            weight = weights[:, step] / (kernel @ weights[:, step] + 1e-20)
            limits[step] = _limit(weight)
            weights[:, step + 1 : step + 2] = np.minimum(weight / limits[step], 1)[:, None]
        return width, np.vstack([weights, limits])

    ((width, fitted),) = in_threads(fit, [points])
    weights, limits = fitted[:-1].astype(np.float32), fitted[-1]

    def weigh(part: slice) -> np.ndarray:
        kernel = np.exp(np.minimum(pool[part].vectors() @ points.T - 1, 0) / width)
        own = np.flatnonzero((place >= part.start) & (place < part.stop))
        kernel[place[own] - part.start, own] = 0
        weight = np.ones(len(kernel))
        for density, limit in zip((kernel @ weights).T, limits, strict=True):
            weight = np.minimum(weight / (density + 1e-20) / limit, 1)
        return weight

    return np.concatenate(in_threads(weigh, blocks(len(pool), 2048))) + 1e-12


def _limit(weights: np.ndarray) -> float:
    """The cap that is `_HEAVIEST` times the mean of the capped weights."""
    limit = _HEAVIEST * float(np.median(weights))
    for _ in range(8):
        limit = _HEAVIEST * float(np.minimum(weights, limit).mean())
    return limit


def find_clusters(pool: Pool, others: Pool, count: int, *, exactly: bool) -> np.ndarray:
    """The cluster of each of `others`, among so many, or at most so many, that are fitted to the pool.

    The centres come from a weighted sample, so memory holds few vectors and rare kinds get their own.
    """
    size = min(max(2048, 32 * count), max(count, 16384))
    sample = replace(pool, priority=pool.priority / pool.weight).first(size)

    def fit(vectors: np.ndarray) -> np.ndarray:
        number = count if exactly or count < 2 else natural_count(vectors, count, sample.priority)
        return kmeans(vectors, number, sample.priority)

    (centres,) = in_threads(fit, [sample.vectors()])
    found = in_threads(lambda part: nearest(others[part].vectors(), centres), blocks(len(others), 4096))
    return np.unique(np.concatenate(found), return_inverse=True)[1]
