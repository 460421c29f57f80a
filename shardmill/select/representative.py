"""Samples that stand for their class: together they have its mean vector.

Nothing outside the pool has a say. Picking one sample after another would let one change alter every later
pick, so all get a share at once, and those with the least are eliminated.
"""

import numpy as np

from shardmill.samples.codes import members
from shardmill.samples.hashing import mix
from shardmill.select.pool import Pool
from shardmill.select.quotas import even

# A larger choice is made in independent buckets, so that time grows with the data and no faster.
_BUCKET = 128
_MOST_VECTORS = 8192
# What a sample's random priority counts for, by the root of the count. It settles the many near ties in the
# same way on every run. More would hold stiller, and match the mean less well.
_TIE_BREAK = 0.01
_STEPS_A_ROUND = 4
_SURVIVING = 0.7
# A few picks from very many are each worth choosing well, and a change seldom reaches them.
_FEW, _MANY_TIMES = 16, 100
# Keeps the exponential finite for a vector that lies far out.
_MOST_PRODUCT = 30


def choose(pool: Pool, count: int) -> np.ndarray:
    trusted = pool[~pool.suspect]
    if count >= len(trusted):
        return np.concatenate([trusted.rows, pool[pool.suspect].first(count - len(trusted)).rows])
    buckets = 1 << ((count - 1) // _BUCKET).bit_length()
    parts = members((mix(trusted.priority.view(np.uint64)) % np.uint64(buckets)).astype(np.int64), buckets)
    quotas = even(np.array([len(part) for part in parts]), count).tolist()
    return np.concatenate(
        [_match_mean(trusted[part], quota) for part, quota in zip(parts, quotas, strict=True)]
    )


def _match_mean(pool: Pool, count: int) -> np.ndarray:
    if count in (0, len(pool)):
        return pool.rows[:count]
    pool = pool.first(_MOST_VECTORS)
    vectors, weight = pool.vectors(), (pool.weight / pool.weight.sum()).astype(np.float32)
    vectors -= weight @ vectors
    vectors /= np.sqrt(weight @ np.vecdot(vectors, vectors)) or 1
    priority = pool.priority / pool.weight
    shortlist = np.argsort(priority, kind="stable")[: max(512, 8 * count)]
    if count <= _FEW and len(pool) > _MANY_TIMES * count:
        return pool.rows[_herd(vectors, shortlist, count)]
    cost = (_TIE_BREAK * count**0.5 * np.log(priority[shortlist])).astype(np.float32)
    return pool.rows[shortlist[_eliminate(vectors[shortlist], cost, count)]]


def _herd(vectors: np.ndarray, witnesses: np.ndarray, count: int) -> list[int]:
    """Kernel herding: each pick is where the pool is densest and the picks so far are thinnest."""
    falloff = np.exp(-np.vecdot(vectors, vectors) / 2)
    products = np.minimum(vectors @ vectors[witnesses].T, _MOST_PRODUCT)
    # The mean is known to be zero, so the witnesses estimate only the rest of the kernel.
    density = falloff * ((np.exp(products) - products) @ falloff[witnesses]) / len(witnesses)
    lack, picks = np.zeros_like(density), []
    for _ in range(count):
        lack += density
        picks.append(pick := int(lack.argmax()))
        lack -= np.exp(np.minimum(vectors @ vectors[pick], _MOST_PRODUCT)) * falloff * falloff[pick]
        lack[pick] = -np.inf
    return picks


def _eliminate(vectors: np.ndarray, cost: np.ndarray, count: int) -> np.ndarray:
    """Rows whose sum is near zero and whose cost is low, by projected gradient descent on their shares."""
    rows, share = np.arange(len(vectors)), np.full(len(vectors), count / len(vectors), np.float32)
    while len(rows) > count:
        squares = np.vecdot(vectors, vectors)
        for _ in range(_STEPS_A_ROUND):
            # The middle term is the variance of taking a row with that chance, which drives shares to 0 or 1.
            gradient = vectors @ (share @ vectors) + (0.5 - share) * squares + cost
            free = (share > 0) | (gradient < gradient[share > 0].mean())
            direction = (gradient - gradient[free].mean()) * free
            length, moved = direction @ direction, direction @ vectors
            wanted = share - length / (moved @ moved + 1e-3 * length + 1e-12) * gradient
            share = _project(wanted, count)
        best = np.argsort(-wanted, kind="stable")[: count + int((len(rows) - count) * _SURVIVING)]
        rows, vectors, cost, share = rows[best], vectors[best], cost[best], share[best]
    return rows


def _project(values: np.ndarray, total: int) -> np.ndarray:
    """The nearest shares from 0 to 1 that have this sum. The sum is piecewise linear in a common shift."""
    knots = np.concatenate([values, values - 1]).astype(np.float64)
    order = np.argsort(-knots)
    slopes = np.where(order < len(values), 1, -1).cumsum()[:-1]
    sums = np.concatenate([[0], (slopes * -np.diff(knots[order])).cumsum()])
    return np.clip(values - np.float32(np.interp(total, sums, knots[order])), 0, 1)
