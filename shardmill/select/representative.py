"""Samples that cover their class: the one nearest each k-means centre, among those with a trusted label."""

import numpy as np

from shardmill.select.kmeans import kmeans
from shardmill.select.pool import Pool


def choose(pool: Pool, count: int) -> np.ndarray:
    trusted = np.argsort(pool.doubt, kind="stable")[: max(count, int((pool.doubt < 0.5).sum()))]
    vectors = pool.vectors(trusted)
    closeness = kmeans(vectors, count, pool.lots[trusted]) @ vectors.T
    picks = np.empty(count, np.int64)
    for centre in range(count):
        picks[centre] = closeness[centre].argmax()
        closeness[:, picks[centre]] = -np.inf
    return trusted[picks]
