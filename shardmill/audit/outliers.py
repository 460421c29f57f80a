"""Images that lie far from all others, by the dataset's own measure of far."""

import numpy as np

from shardmill.audit.evidence import Evidence
from shardmill.audit.rows import Rows
from shardmill.samples.blocks import blocks, copy_rows, in_threads

FEWEST_IMAGES = 20
# The score of an image on the fence.
OUTLIER = 0.5

# Far enough out that a handful of strays can't vouch for each other.
_RANK = 10
# In robust standard deviations: the usual fence for a modified z-score.
_FENCE = 3.5
# A stray is this much farther from its neighbours than they are from theirs. A loose class is not.
_LONELIER = 1.15


def score_outliers(rows: Rows, evidence: Evidence, family: np.ndarray) -> np.ndarray:
    """A score for each row, NaN where there is none."""
    score = np.full(len(rows), np.nan, np.float32)
    own = np.flatnonzero(rows.live & ~rows.avoid)
    images = rows.image[own]
    families = np.unique(family[images], return_index=True)[1]
    if len(families) < FEWEST_IMAGES or not evidence.graph.indices.shape[1]:
        return score

    # A rare class is not a stray: its members need only be near each other.
    rank = np.full(len(family), min(_RANK, len(families) // 5))
    label = rows.label[own]
    sizes = np.bincount(label[families] + 1, minlength=len(rows.classes) + 1)[label + 1]
    rank[images] = np.where(label >= 0, np.clip(sizes // 3, 1, rank[images]), rank[images])

    def reach_of(part: slice) -> np.ndarray:
        others = family[copy_rows(evidence.graph.indices, part)[:, : 5 * _RANK]] != family[part, None]
        place = np.minimum((others.cumsum(1) < rank[part, None]).sum(1), others.shape[1] - 1)
        distance = copy_rows(evidence.graph.distances, part)[np.arange(len(place)), place].astype(np.float64)
        return np.sqrt(2 * np.maximum(distance, 0)) if evidence.metric == "cosine" else distance

    def usual_reach_near(part: slice) -> np.ndarray:
        return np.median(reach[copy_rows(evidence.graph.indices, part)[:, : 2 * _RANK]], 1)

    reach = np.concatenate(in_threads(reach_of, blocks(len(family), 4096)))
    around = np.concatenate(in_threads(usual_reach_near, blocks(len(family), 4096)))
    usual = np.median(reach[images[families]])
    deviation = max(1.4826 * np.median(np.abs(reach[images[families]] - usual)), 0.02 * usual, 1e-30)
    far = (reach - usual) / deviation / _FENCE
    lonely = (reach / np.maximum(around, 1e-30) - 1) / (_LONELIER - 1)
    beyond = np.minimum(far, np.maximum(lonely, far / 4))[images]
    score[own] = 0.5 + np.arctan(3 * (beyond - 1)) / np.pi
    return score
