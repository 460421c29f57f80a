"""Samples that stand for their class: one near each k-means centre, among those not in doubt."""

import numpy as np

from shardmill.samples.codes import members
from shardmill.select.kmeans import clusters, kmeans
from shardmill.select.pool import Pool
from shardmill.select.quotas import proportional

# Nearly all of its neighbours have another label, or the audit flagged it.
_DOUBTED = 0.8
# Beside closeness to its centre, what a pick's doubt and its help toward the mean count for.
_CAUTION, _MAKE_UP = 0.1, 0.3
# Beyond this many centres, a pool is first cut into regions, so that time grows with the data and no faster.
_CENTRES, _REGIONS = 128, 16
_CANDIDATES = 8192


def choose(pool: Pool, count: int) -> np.ndarray:
    # In a class that is hard all over, the better half is still trusted.
    trusted = max(count, len(pool) // 2, np.count_nonzero(pool.doubt <= _DOUBTED))
    return _cover(pool[np.sort(np.lexsort((pool.lots, pool.doubt))[:trusted])], count)


def _cover(pool: Pool, count: int) -> np.ndarray:
    if count in (0, len(pool)):
        return pool.rows[:count]
    if count > _CENTRES:
        region = clusters(pool, min(_REGIONS, 2 + count // _CENTRES))
        if np.bincount(region).max() > 0.9 * len(pool):
            # Equal vectors can't be told apart, so halve them.
            region = np.arange(len(pool)) % 2
        parts = members(region, region.max() + 1)
        quotas = proportional(np.bincount(region), count)
        return np.concatenate([_cover(pool[part], quota) for part, quota in zip(parts, quotas, strict=True)])

    pool = pool.sample(_CANDIDATES)
    vectors = pool.vectors()
    centres = kmeans(vectors, count, pool.lots)
    closeness = centres @ vectors.T - _CAUTION * pool.doubt
    # Each pick also makes up for how the others miss, so that together they have the class's mean.
    mean = vectors.mean(0)
    picks, chosen, taken = np.full(count, -1), np.tile(mean, (count, 1)), np.zeros(len(pool), bool)
    missing = np.zeros_like(mean)
    for turn in range(2 * count):
        centre = turn % count
        if turn >= count:
            taken[picks[centre]] = False
        missing += chosen[centre]
        picks[centre] = np.where(taken, -np.inf, closeness[centre] + _MAKE_UP * (vectors @ missing)).argmax()
        chosen[centre], taken[picks[centre]] = vectors[picks[centre]], True
        missing -= chosen[centre]
    return pool.rows[picks]
