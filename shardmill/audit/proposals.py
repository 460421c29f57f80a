"""Which pairs are worth comparing. Features propose few, and more where the pixels agree."""

import numpy as np

from shardmill.audit.evidence import Evidence
from shardmill.audit.links import families
from shardmill.audit.pairs import Pairs
from shardmill.knn import search
from shardmill.samples.blocks import blocks, copy_rows, in_threads, row_blocks
from shardmill.samples.vectors import Space

# The neighbours that are ranked again in the whitened space, and how many of those are kept.
_RERANKED, _KEPT = 24, 8
# A neighbour stands out when its distance is under this share of the last kept one's.
_NEAR, _VERY_NEAR = 0.85, 0.7
# So many closer looks cost little, and padding leaves a weak model's neighbour only fairly near.
_CLOSER_LOOKS = 300
_SEARCH_ROUNDS = 4
_SEARCHED_VALUES = 1 << 25


def propose(pairs: Pairs, evidence: Evidence, space: Space) -> None:
    images = np.arange(len(evidence.features))
    graph = evidence.graph.indices
    if not graph.size:
        return
    near, ratio = _rerank(space, images, graph)
    _compare_nearest(pairs, images, near, ratio, always=1)
    # A missed leak spoils an evaluation, so those images get a longer look.
    if evidence.to_train.indices.size:
        asked = evidence.evaluation_images
        _compare_nearest(pairs, asked, *_rerank(space, asked, evidence.to_train.indices), always=_KEPT)

    # An image with a match may have more, and its other neighbours show how alike strangers get here.
    far = np.unique(np.linspace(0, graph.shape[1] - 1, 4)[1:].astype(int))
    probed = np.zeros(len(images), bool)
    for _ in range(_SEARCH_ROUNDS):
        fresh = np.setdiff1d(_matched(pairs), np.flatnonzero(probed))
        pairs.compare(fresh[:, None], np.hstack([near[fresh], copy_rows(graph, fresh)[:, far]]))
        probed[fresh] = True
    _search_past_families(pairs, evidence)


def _matched(pairs: Pairs) -> np.ndarray:
    return np.union1d(pairs.first[pairs.alike], pairs.second[pairs.alike])


def _rerank(space: Space, images: np.ndarray, neighbors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each image's nearest few, and their distances as shares of the last one's."""
    shape = (len(images), min(_KEPT, neighbors.shape[1]))
    near, ratio = np.empty(shape, np.int32), np.empty(shape, np.float32)

    def work(part: slice) -> None:
        listed = copy_rows(neighbors, part)[:, :_RERANKED]
        distance = np.maximum(1 - space.similarity(images[part], listed), 0.01)
        order = np.argsort(distance, 1, kind="stable")[:, :_KEPT]
        near[part], distance = np.take_along_axis(listed, order, 1), np.take_along_axis(distance, order, 1)
        # With too few neighbours to show what is usual, strangers are taken to be at right angles.
        ratio[part] = distance / (distance[:, -1:] if shape[1] == _KEPT else 1)

    in_threads(work, blocks(len(images), 1024))
    return near, ratio


def _compare_nearest(
    pairs: Pairs, images: np.ndarray, near: np.ndarray, ratio: np.ndarray, always: int
) -> None:
    rank = np.arange(near.shape[1])
    row, column = np.nonzero((rank < always) | (ratio < _NEAR))
    pairs.compare(images[row], near[row, column])
    # Pairs that are settled need no look, so they don't use up the allowance.
    unsettled = ratio[~pairs.settled(images, near[:, 0]), 0]
    limit = np.sort(unsettled)[:_CLOSER_LOOKS].max(initial=_VERY_NEAR)
    row, column = np.nonzero((rank < 2) & (ratio <= min(limit, _NEAR)))
    pairs.look_closer(images[row], near[row, column])


def _search_past_families(pairs: Pairs, evidence: Evidence) -> None:
    """A family that fills its members' lists hides what lies beyond it: more copies, or only strangers."""
    count = len(evidence.features)
    asked = np.zeros(count, bool)
    for _ in range(_SEARCH_ROUNDS):
        family = families(count, pairs.first[pairs.alike], pairs.second[pairs.alike])
        filled = _surrounded(_matched(pairs), evidence.graph.indices, family)
        askers = filled[np.unique(family[filled], return_index=True)[1]]
        others = np.flatnonzero(family == np.arange(count))
        if asked[askers].all() or len(others) < 2:
            return
        pairs.compare(askers[:, None], _nearest_among(evidence, askers, others))
        asked[askers] = True


def _surrounded(images: np.ndarray, graph: np.ndarray, family: np.ndarray) -> np.ndarray:
    """Those of the images whose neighbours are mostly of their own family."""
    share = np.empty(len(images))
    for part in row_blocks(len(images), graph.shape[1]):
        share[part] = (family[copy_rows(graph, images[part])] == family[images[part], None]).mean(1)
    return images[share > 0.5]


def _nearest_among(evidence: Evidence, askers: np.ndarray, others: np.ndarray) -> np.ndarray:
    """An exact search, a block at a time, since one search of all the features would keep them resident."""
    queries = copy_rows(evidence.features, askers)
    near, away = np.empty((len(askers), 0), np.int64), np.empty((len(askers), 0))
    for part in row_blocks(len(others), queries.shape[1], _SEARCHED_VALUES):
        block = copy_rows(evidence.features, others[part])
        found = search(block, min(_KEPT, len(block)), queries, evidence.metric, "cpu")
        near, away = np.hstack([near, others[part][found.indices]]), np.hstack([away, found.distances])
        best = np.argsort(away, 1, kind="stable")[:, :_KEPT]
        near, away = np.take_along_axis(near, best, 1), np.take_along_axis(away, best, 1)
    return near
