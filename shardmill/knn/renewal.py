"""Brings an approximate graph up to date, at a cost near the share of rows that changed.

A list holds what was found within its last distance. Rows that are gone leave it, and new rows within that
distance join it, so it is as good as it was. Spare places take up the losses, and a list that is left with
fewer than k is searched again.
"""

import math

import numpy as np

from shardmill.knn import rows, workers
from shardmill.knn.cells import CellCodes, Router, by_home, query_blocks
from shardmill.knn.jit import kernel
from shardmill.knn.job import Frame, Neighbors, SearchJob
from shardmill.knn.probing import filled_length
from shardmill.knn.rerank import insert
from shardmill.samples.blocks import blocks

# A new row is near to a few times k lists. One that is near to more than this is in a crowd of copies.
_MOST_LISTS_A_NEIGHBOR = 128


def carry_over(job: SearchJob, earlier: list[Neighbors], answers: np.ndarray, rows_now: np.ndarray) -> None:
    """Fill the job's lists from the rows `answers` of the earlier ones, which lie side by side."""

    def fill(block: slice) -> None:
        for old in earlier:
            _carry(*map(np.asarray, old), answers[block], rows_now, *(new[block] for new in job.found))

    workers.run_all(fill, blocks(len(answers), 1 << 14))


def offer(
    job: SearchJob, homes: np.ndarray, askers: CellCodes, router: Router, frame: Frame, probes: int
) -> None:
    """Put the job's base rows, whose cells are `homes`, on the lists that they are near enough to.

    The search runs the other way, from each of them through the cells of `askers`, the job's queries.
    """
    slot_of = np.zeros(len(job.queries.data), np.int64)
    slot_of[job.query_rows] = job.slots
    reach = np.empty(len(askers.rows))
    _last_distances(*job.found, slot_of[askers.rows], job.base.cosine, reach)
    with np.errstate(over="ignore"):
        reach = np.minimum(reach * frame.scale + 2 * askers.codes.errors, 2.0**60)
    within = askers.less(reach**2)
    pending, length = job.base_rows[by_home(homes)], 4 * job.k
    while len(pending) and length <= _MOST_LISTS_A_NEIGHBOR * job.k:
        more = np.zeros(len(pending), bool)
        for block in query_blocks(len(pending), length + probes):
            new = pending[block]
            near = np.empty((len(new), length), np.int64)

            def find(part: slice, new: np.ndarray = new, near: np.ndarray = near) -> None:
                codes = router.on.encode_queries(job.base, new[part], frame)
                found, beyond = within.nearest(
                    codes, router.probes(codes, len(new[part]), probes), near.shape[1]
                )
                near[part] = np.where(beyond <= 0, found, -1)

            workers.run_all(find, blocks(len(new), 256))
            more[block] = near[:, -1] >= 0
            offered, takers = np.repeat(new, (near >= 0).sum(axis=1)), near[near >= 0]
            distances = rows.measure(job.base, offered, job.queries, takers)
            _join(*job.found, slot_of[takers], offered, distances)
        pending, length = pending[more], 4 * length


@kernel
def _carry(
    old_indices: np.ndarray,
    old_distances: np.ndarray,
    answers: np.ndarray,
    rows_now: np.ndarray,
    indices: np.ndarray,
    distances: np.ndarray,
) -> None:
    for i, answer in enumerate(answers):
        filled = filled_length(indices[i])
        for place in range(old_indices.shape[1] if answer >= 0 else 0):
            row = rows_now[min(old_indices[answer, place], len(rows_now) - 1)]
            if row >= 0:
                filled = insert(indices[i], distances[i], filled, row, old_distances[answer, place])


@kernel
def _last_distances(
    indices: np.ndarray, distances: np.ndarray, slots: np.ndarray, cosine: bool, out: np.ndarray
) -> None:
    """Euclidean, and NaN for an empty list, which takes no offer."""
    for i, slot in enumerate(slots):
        place = indices.shape[1] - 1
        while place >= 0 and distances[slot, place] == np.inf:
            place -= 1
        last = distances[slot, place] if place >= 0 else np.nan
        out[i] = math.sqrt(2 * last) if cosine else last


@kernel
def _join(
    indices: np.ndarray, distances: np.ndarray, slots: np.ndarray, offered: np.ndarray, away: np.ndarray
) -> None:
    for pair, slot in enumerate(slots):
        filled = filled_length(indices[slot])
        # Beyond its last distance, a list knows nothing of the older rows that may be nearer.
        if filled and away[pair] <= distances[slot, filled - 1]:
            insert(indices[slot], distances[slot], filled, offered[pair], away[pair])
