"""Identical rows tie at every distance, so no screen can part them. Most of them need no parting."""

import numpy as np

from shardmill.knn.job import SearchJob
from shardmill.samples.blocks import row_blocks


def without_surplus_copies(job: SearchJob) -> SearchJob:
    """Drop each base row with more than k earlier copies: ties go by index, so it is nobody's neighbour."""
    data, rows = job.base.data, job.base_rows
    mixers = np.random.default_rng(0).integers(0, 1 << 63, data.shape[1], np.uint64) * np.uint64(
        2
    ) + np.uint64(1)
    hashes = np.empty(len(rows), np.uint64)
    for block in row_blocks(len(rows), data.shape[1], 1 << 16):
        bits = data[rows[block]].view(f"u{data.itemsize}").astype(np.uint64)
        hashes[block] = (bits ^ (bits >> np.uint64(32))) @ mixers

    order = np.lexsort((rows, hashes))
    suspects = np.flatnonzero(np.diff(hashes[order]) == 0) + 1
    repeats = np.zeros(len(rows), bool)
    for block in row_blocks(len(suspects), data.shape[1]):
        later = suspects[block]
        repeats[later] = (data[rows[order[later]]] == data[rows[order[later - 1]]]).all(axis=1)

    places = np.arange(len(rows))
    earlier_copies = places - np.maximum.accumulate(np.where(repeats, 0, places))
    return job.among(np.sort(order[earlier_copies <= job.k]))
