"""What to label next: each pick is the farthest from the labelled samples and from the picks before it.

Distance alone favours odd single pictures. So it counts for more in a neighbourhood with few labelled
samples, which is what a class that nobody has labelled looks like.
"""

from dataclasses import dataclass

import numpy as np

from shardmill.samples.blocks import blocks, copy_rows, in_threads, row_blocks
from shardmill.select.pool import Pool, VectorsOf

_NEIGHBORS = 10
# Among as many labelled samples as is usual, a distance counts for 1 / (1 + this).
_FAMILIARITY = 3
_SHORTLIST, _SHORTLIST_A_PICK = 100_000, 8
# So many contenders are followed pick by pick. The others catch up in one product.
_CONTENDERS = 512


@dataclass(frozen=True)
class Novelty:
    """A strategy. For each row of the table: its cosine distance to the labelled ones, and its weight."""

    distance: np.ndarray
    weight: np.ndarray

    def __call__(self, pool: Pool, count: int) -> np.ndarray:
        order = np.lexsort((pool.priority, -(self.distance * self.weight)[pool.rows], pool.suspect))
        trusted = np.count_nonzero(~pool.suspect)
        if count >= trusted:
            return pool.rows[order[:count]]
        rows = pool.rows[order[: min(trusted, max(_SHORTLIST, _SHORTLIST_A_PICK * count))]]
        return rows[farthest_first(pool.vectors_of(rows), self.distance[rows], self.weight[rows], count)]


def novelty(
    image: np.ndarray, rows: np.ndarray, labelled: np.ndarray, vectors_of: VectorsOf, graph: np.ndarray | None
) -> Novelty:
    """Of `rows`, beside the rows in `labelled`. `image` numbers each row in the graph, and is −1 for none."""
    labelled = labelled[image[labelled] >= 0]
    distance, weight = np.zeros(len(image), np.float32), np.ones(len(image), np.float32)

    def measure(part: slice) -> None:
        vectors, nearest = vectors_of(rows[part]), np.full(len(rows[part]), -1, np.float32)
        for some in blocks(len(labelled), 4096):
            nearest = np.maximum(nearest, (vectors @ vectors_of(labelled[some]).T).max(1))
        distance[rows[part]] = 1 - nearest

    in_threads(measure, blocks(len(rows), 4096))
    if len(labelled) and graph is not None and graph.shape[1]:
        known = np.zeros(len(graph), np.float32)
        known[image[labelled]] = 1
        usual = known.sum() / len(np.unique(image[np.concatenate([rows, labelled])]))
        # Twice, since one labelled neighbour more or less is mostly chance.
        share = _among_neighbors(_among_neighbors(known, graph), graph)
        weight[rows] = 1 / (1 + _FAMILIARITY * share[image[rows]] / usual)
    return Novelty(distance, weight * (image >= 0))


def _among_neighbors(values: np.ndarray, graph: np.ndarray) -> np.ndarray:
    parts = row_blocks(*graph.shape)
    return np.concatenate([values[copy_rows(graph, part)[:, :_NEIGHBORS]].mean(1) for part in parts])


def farthest_first(vectors: np.ndarray, distance: np.ndarray, weight: np.ndarray, count: int) -> list[int]:
    """Greedy weighted k-centre on unit vectors, which start at these distances. Ties go to the first."""
    score = (distance.clip(0) * weight).astype(np.float32)
    picks: list[int] = []

    def lowered(which: np.ndarray | slice, by: list[int]) -> np.ndarray:
        return (1 - (vectors[which] @ vectors[by].T).max(1)).clip(0) * weight[which]

    while len(picks) < count:
        order = np.argsort(-score, kind="stable")
        contenders, start = np.sort(order[:_CONTENDERS]), len(picks)
        # Scores only fall, so a contender that reaches the best outsider's is the best of all.
        bar = max(0, score[order[_CONTENDERS:][:1]].max(initial=0))
        own = score[contenders]
        while len(picks) < count and own[best := int(own.argmax())] >= bar:
            picks.append(int(contenders[best]))
            own = np.minimum(own, lowered(contenders, picks[-1:]))
            own[best] = -1
        for part in blocks(len(score), 8192):
            score[part] = np.minimum(score[part], lowered(part, picks[start:]))
        score[picks[start:]] = -1
    return picks
