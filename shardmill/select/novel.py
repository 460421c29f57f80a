"""What to label next: each pick is the farthest from the labelled samples and from the picks before it.

Distance alone favours junk, so it is weighted. A class that nobody has labelled is a neighbourhood with
few labelled samples, whose pictures are neither outliers nor all alike.
"""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from shardmill.knn import Neighbors
from shardmill.samples.blocks import blocks, copy_rows, in_threads, row_blocks
from shardmill.samples.codes import numbers
from shardmill.select.pool import Pool, VectorsOf

# Among as many labelled samples as is usual, a distance counts for 1 / (1 + this).
_FAMILIARITY = 2
# Between these outlier scores a sample loses its weight. The audit flags only the surer ones above.
_ODD = (0.15, 0.35)
_LEAST_WEIGHT = 0.01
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
    samples: pa.Table, rows: np.ndarray, labelled: np.ndarray, vectors_of: VectorsOf, graph: Neighbors | None
) -> Novelty:
    """Of the table's `rows`, beside its rows in `labelled`."""
    image = numbers(samples["image"])
    labelled, distance = labelled[image[labelled] >= 0], np.zeros(len(image), np.float32)

    def measure(part: slice) -> None:
        vectors, nearest = vectors_of(rows[part]), np.full(len(rows[part]), -1, np.float32)
        for some in blocks(len(labelled), 4096):
            nearest = np.maximum(nearest, (vectors @ vectors_of(labelled[some]).T).max(1))
        distance[rows[part]] = 1 - nearest

    in_threads(measure, blocks(len(rows), 4096))
    weight = np.interp(numbers(samples["outlier_score"], 0), _ODD, [1, _LEAST_WEIGHT]) * (image >= 0)
    if graph is not None and graph.indices.shape[1]:
        weight[rows] *= _variety(graph)[image[rows]]
        if len(labelled):
            weight[rows] *= _unfamiliarity(graph, image[labelled], image[rows])
    return Novelty(distance, weight.astype(np.float32))


def _unfamiliarity(graph: Neighbors, labelled: np.ndarray, images: np.ndarray) -> np.ndarray:
    known = np.zeros(len(graph.indices), np.float32)
    known[labelled] = 1
    # Twice, since one labelled neighbour more or less is mostly chance.
    share = _mean_of_nearest(_mean_of_nearest(known, graph.indices, 20), graph.indices, 20)
    return 1 / (1 + _FAMILIARITY * share[images] * len(np.union1d(labelled, images)) / known.sum())


def _variety(graph: Neighbors) -> np.ndarray:
    """Under 1 where images lie closer together than is usual, as noise, blanks and error pages do."""
    parts = row_blocks(*graph.distances.shape)
    apart = np.concatenate([copy_rows(graph.distances, part)[:, :5].mean(1) for part in parts])
    apart = _mean_of_nearest(apart, graph.indices, 10)
    return np.clip(apart / (np.median(apart) or 1), _LEAST_WEIGHT, 1)


def _mean_of_nearest(values: np.ndarray, indices: np.ndarray, count: int) -> np.ndarray:
    parts = row_blocks(*indices.shape)
    return np.concatenate([values[copy_rows(indices, part)[:, :count]].mean(1) for part in parts])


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
