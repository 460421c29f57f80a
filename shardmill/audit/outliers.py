"""Images that don't belong in their dataset, alone or in a small group of their own kind.

Three signs add up: an image is far from every class, its close neighbours are too few to be a part of the
dataset, and its pixels look unlike the others'. Only the first is enough by itself.
"""

from collections.abc import Callable

import numpy as np

from shardmill.audit.appearance import oddness
from shardmill.audit.evidence import Evidence
from shardmill.audit.rows import Rows
from shardmill.samples.blocks import blocks, copy_rows, in_threads, seeded_sample
from shardmill.samples.vectors import unit_rows

FEWEST_IMAGES = 20
# The score of an image on the fence.
OUTLIER = 0.5

# The fence, and the most that the two lesser signs add, in robust standard deviations.
_FENCE, _MOST_FOR_ISOLATION, _MOST_FOR_APPEARANCE = 5.4, 2.4, 3.75
# In a set of one kind, distances hardly vary, and a slightly odd image would seem far out.
_LEAST_DEVIATION = 0.07
_LANDMARKS = 512
# A group that holds this share of the images is a part of the dataset.
_PART = 0.02
# So large a share of the samples can't all be strays.
_TOO_MANY = 0.2
# So many previews show what is usual.
_USUAL = 256


def score_outliers(rows: Rows, evidence: Evidence, family: np.ndarray) -> np.ndarray:
    """A score for each row, NaN where there is none. Images of one `family` are copies of each other."""
    judged = np.flatnonzero(rows.live & ~rows.avoid)
    score = _score(rows, judged, evidence, family)
    # Beside a uniform majority, such as a video's frames, all else seems far out. It is judged by itself.
    if len(far := np.flatnonzero(score > OUTLIER)) > _TOO_MANY * len(judged):
        score = np.fmin(score, _score(rows, far, evidence, family))
    return score


def _score(rows: Rows, own: np.ndarray, evidence: Evidence, family: np.ndarray) -> np.ndarray:
    score = np.full(len(rows), np.nan, np.float32)
    images, first, image_of_row = np.unique(rows.image[own], return_index=True, return_inverse=True)
    distinct = np.unique(family[images], return_index=True)[1]
    if len(distinct) < FEWEST_IMAGES or not evidence.graph.indices.shape[1]:
        return score

    def deviations(values: np.ndarray, scale: np.ndarray, *, by_tail: bool = False) -> np.ndarray:
        values = values - np.median(values[distinct])
        least = max(min(_LEAST_DEVIATION, 0.8 * np.median(scale[distinct])), 1e-5)
        deviation = max(1.4826 * np.median(np.abs(values[distinct])), least)
        if by_tail:  # some datasets have a long tail of their own, and many strays must not pass for one
            deviation = np.clip(np.quantile(values[distinct], 0.95) / 1.645, least, 2 * deviation)
        return values / deviation

    landmarks = images[distinct[seeded_sample(len(distinct), _LANDMARKS)]]
    to_class, reach, near = _distances(evidence, images, rows.label[own[first]] + 1, landmarks, family)
    # A large group that lies far from its class's centre still belongs.
    total = np.minimum(deviations(to_class, to_class, by_tail=True), deviations(reach, reach) + 3)
    total += np.clip(0.3 * deviations(reach - near, reach), 0, _MOST_FOR_ISOLATION)

    # Decoding costs the most, so only the most suspect by their vectors get a look at their pixels.
    examined = max(_USUAL, min(len(images) // 10, 1000) + len(images) // 100)
    suspects = np.argsort(-total, kind="stable")[:examined]
    suspects = np.sort(suspects[total[suspects] > _FENCE - _MOST_FOR_APPEARANCE])
    if len(suspects):
        usual = np.sort(landmarks[seeded_sample(len(landmarks), _USUAL)])
        odd = oddness(evidence, images[suspects], usual)
        total[suspects] += np.clip(2.5 * (odd - 1.5), 0, _MOST_FOR_APPEARANCE)
    score[own] = (0.5 + np.arctan(3 * (total / _FENCE - 1)) / np.pi)[image_of_row]
    return score


def _distances(
    evidence: Evidence, images: np.ndarray, label: np.ndarray, landmarks: np.ndarray, family: np.ndarray
) -> np.ndarray:
    """From each image to the nearest class, to the nearest `_PART` of the images, and to its two nearest.

    Each is half a squared distance, which between vectors of length 1 is the cosine distance. Images
    without a label count as one class, and no image counts toward its own class.
    """
    cosine, graph = evidence.metric == "cosine", evidence.graph
    read, unit = _reader(evidence, landmarks)
    points, parts = read(landmarks), blocks(len(images), 1024)
    sums, sizes = np.zeros((label.max() + 1, points.shape[1]), np.float32), np.bincount(label)

    def add_up(part: slice) -> None:
        present, place = np.unique(label[part], return_inverse=True)
        sums[present] += (place == np.arange(len(present))[:, None]).astype(np.float32) @ read(images[part])

    # One after another, so that the sums have one order.
    in_threads(lambda every: list(map(add_up, every)), [parts])
    label_of = np.full(len(family), -1)
    label_of[images] = label
    start, stop = max(3, int(_PART * len(points))), max(6, int(2 * _PART * len(points)))

    def measure(part: slice) -> np.ndarray:
        image, own = images[part], label[part]
        vectors, neighbors = read(image), copy_rows(graph.indices, image)
        to_class = np.full(len(image), np.inf, np.float32)
        # An image with a wrong label is near the class of its neighbours.
        for other in (own, *label_of[neighbors[:, :4]].T):
            at = np.flatnonzero((other != own) & (other >= 0)) if other is not own else np.arange(len(own))
            centres, count = sums[other[at]], sizes[other[at]] - (other is own)
            centres = centres - vectors if other is own else centres
            centres = unit_rows(centres) if cosine else centres / np.maximum(count, 1)[:, None]
            apart = vectors[at] - centres
            to_class[at] = np.minimum(to_class[at], np.where(count > 0, np.vecdot(apart, apart) / 2, np.inf))

        away = np.vecdot(points, points) / 2 - vectors @ points.T
        away[family[image, None] == family[landmarks]] = np.inf
        reach = np.sort(away)[:, start:stop].mean(1) + np.vecdot(vectors, vectors) / 2

        strangers = family[neighbors] != family[image, None]
        nearest = strangers & (strangers.cumsum(1) <= 2)
        distances = copy_rows(graph.distances, image).astype(np.float64)
        distances = distances if cosine else (distances / unit) ** 2 / 2
        near = np.where(nearest.any(1), (distances * nearest).sum(1) / np.maximum(nearest.sum(1), 1), reach)
        return np.stack([np.where(np.isfinite(to_class), to_class, reach), reach, near])

    return np.hstack(in_threads(measure, parts))


def _reader(evidence: Evidence, sample: np.ndarray) -> tuple[Callable[[np.ndarray], np.ndarray], float]:
    """Gives images' vectors at a length of about 1. Also the length that became 1."""
    some = copy_rows(evidence.features, sample).astype(np.float64)
    centre = np.zeros(some.shape[1]) if evidence.metric == "cosine" else np.median(some, 0)
    unit = float(np.median(np.linalg.norm(some - centre, axis=1))) or 1.0

    def read(images: np.ndarray) -> np.ndarray:
        vectors = (copy_rows(evidence.features, images) - centre.astype(np.float32)) / np.float32(unit)
        return unit_rows(vectors) if evidence.metric == "cosine" else vectors

    return read, unit
