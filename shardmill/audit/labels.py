"""How likely each label is to be wrong, and which class the picture looks like."""

from dataclasses import dataclass

import numpy as np

from shardmill.audit.heads import Head, discriminant, network, softmax
from shardmill.audit.noise import Opinions, fit_noise
from shardmill.audit.rows import Rows
from shardmill.samples.blocks import blocks, copy_rows, in_threads, seeded_sample
from shardmill.samples.codes import leaders
from shardmill.samples.vectors import Space, pop_largest

SMALLEST_CLASS = 5
# People slip on the pictures that a model also finds hard, so the fitted chance runs low.
_SUSPECT = 0.15

_FOLDS = 4
_CANDIDATES = 8
_VOTERS = 30
# A voter whose cosine is 0.05 higher counts about double, and a class without votes is not ruled out.
_NEARNESS, _NO_VOTES = 15, 0.02
# The network pays with many samples a class, and costs too much with many classes.
_NETWORK_SAMPLES, _NETWORK_CLASSES = 50, 256


@dataclass(frozen=True)
class LabelScores:
    score: np.ndarray  # for each row; NaN when not judged
    suggested: np.ndarray  # for each row; −1 for none
    confidence: np.ndarray  # the chance that `suggested` is right, from the picture alone; NaN for none
    suspect: np.ndarray  # for each row
    too_small: np.ndarray  # the classes that were not judged


def score_labels(
    rows: Rows, space: Space, neighbors: np.ndarray, family: np.ndarray, distinct: np.ndarray
) -> LabelScores:
    """`family` joins the images that are copies, and `distinct` marks the rows that may be learnt from."""
    labelled = rows.live & ~rows.avoid & (rows.label >= 0)
    # Evaluation labels must not shape the training set.
    teachers = np.flatnonzero(labelled & distinct & (rows.train | ~(labelled & rows.train).any()))
    teachers = teachers[np.sort(np.unique(rows.image[teachers], return_index=True)[1])]
    enough = np.bincount(rows.label[teachers], minlength=len(rows.classes)) >= SMALLEST_CLASS
    too_small = np.flatnonzero(~enough & (np.bincount(rows.label[labelled], minlength=len(enough)) > 0))
    scores = LabelScores(
        np.full(len(rows), np.nan, np.float32),
        np.full(len(rows), -1, np.int32),
        np.full(len(rows), np.nan, np.float32),
        np.zeros(len(rows), bool),
        too_small,
    )
    judged = np.flatnonzero(enough)
    if len(judged) < 2:
        return scores

    label = np.append(np.where(enough, enough.cumsum() - 1, -1), -1)[rows.label]
    teachers = teachers[label[teachers] >= 0]
    panel = _Panel(space, neighbors, family, rows.image[teachers], label[teachers])

    def opinions(own: np.ndarray) -> Opinions:
        return panel.opinions(rows.image[own], label[own])

    sample = teachers[seeded_sample(len(teachers), 50_000)]
    heard = in_threads(opinions, panel.batches(sample, rows.image[sample]))
    every = Opinions(
        np.concatenate([one.classes for one in heard]), np.concatenate([one.logits for one in heard])
    )
    (model,) = in_threads(lambda start: fit_noise(every, panel.shares, start), [panel.usual_weights])

    def judge(own: np.ndarray, said: Opinions) -> None:
        scores.score[own] = np.where(label[own] >= 0, model.posterior(said)[:, 1:].sum(1).clip(0, 1), np.nan)
        belief = model.belief(said)
        best = (np.arange(len(own)), belief.argmax(1))
        scores.suggested[own], scores.confidence[own] = judged[said.classes[best]], belief[best]
        # The picture itself must speak against the label: that a class is rare accuses no sample of it.
        lift = belief / panel.shares[said.classes]
        scores.suspect[own] = (scores.score[own] > _SUSPECT) & (lift[best] > 2 * lift[:, 0])

    in_threads(lambda pair: judge(*pair), zip(panel.batches(sample, rows.image[sample]), heard, strict=True))
    waiting = rows.live & ~rows.avoid & ((label >= 0) | (rows.annotation < 0))
    waiting[sample] = False
    rest = np.flatnonzero(waiting)
    in_threads(lambda own: judge(own, opinions(own)), panel.batches(rest, rows.image[rest]))
    return scores


class _Panel:
    """Heads and neighbours that say what an image shows, none having seen the image or a copy of it."""

    def __init__(
        self, space: Space, neighbors: np.ndarray, family: np.ndarray, images: np.ndarray, labels: np.ndarray
    ) -> None:
        self._space, self._neighbors, self._family = space, neighbors, family
        counts = np.bincount(labels)
        self.shares = counts / len(labels)
        self._taught = np.full(len(family), -1, np.int32)
        self._taught[images] = labels

        # Each class is dealt round the folds, and a family goes where its first teacher does.
        dealt = np.empty(len(images), np.int8)
        dealt[np.argsort(labels, kind="stable")] = np.arange(len(images)) % _FOLDS
        fold = (np.arange(len(family)) % _FOLDS).astype(np.int8)
        fold[family[images]] = dealt[leaders(family[images], images)]
        if len(np.unique(fold[family[images]])) < _FOLDS:
            fold[images] = dealt
            self._fold = fold
        else:
            self._fold = fold[family]

        kinds = [discriminant]
        if len(counts) <= _NETWORK_CLASSES and counts.mean() >= _NETWORK_SAMPLES:
            kinds.append(network)

        def fit(fold: int) -> list[Head]:
            others = self._fold[images] != fold
            return [kind(space, images[others], labels[others], len(counts)) for kind in kinds]

        self._heads = in_threads(fit, range(_FOLDS))
        # In the order of `opinions`: the heads, the vote, the class's share.
        self.usual_weights = np.array([0.2, 0.5, 0.7, 0] if network in kinds else [0.4, 0.7, 0], np.float32)

    def batches(self, rows: np.ndarray, images: np.ndarray) -> list[np.ndarray]:
        """The rows in batches of one fold, small enough that a batch by classes array is."""
        size = int(np.clip((1 << 20) // len(self.shares), 16, 512))
        folds = [rows[self._fold[images] == fold] for fold in range(_FOLDS)]
        return [own[part] for own in folds for part in blocks(len(own), size)]

    def opinions(self, images: np.ndarray, labels: np.ndarray) -> Opinions:
        vectors = self._space.take(images)
        said = [head(vectors) for head in self._heads[self._fold[images[0]]]]
        said += [self._vote(images), np.broadcast_to(np.log(self.shares, dtype=np.float32), said[0].shape)]
        mixed = np.einsum("o,osc->sc", self.usual_weights[:-1], said[:-1])
        own = np.where(labels >= 0, labels, mixed.argmax(1))
        mixed[np.arange(len(own)), own] = -np.inf
        classes = np.column_stack([own, np.sort(pop_largest(mixed, min(_CANDIDATES, len(self.shares)) - 1))])
        return Opinions(classes, np.stack([np.take_along_axis(logits, classes, 1) for logits in said], -1))

    def _vote(self, images: np.ndarray) -> np.ndarray:
        count, classes = len(images), len(self.shares)
        near = copy_rows(self._neighbors, images)[:, :_VOTERS]
        votes = np.full(count * classes, np.log(_NO_VOTES), np.float32)
        if near.size:
            voting = (self._taught[near] >= 0) & (self._family[near] != self._family[images, None])
            weight = softmax(np.where(voting, _NEARNESS * self._space.similarity(images, near), -100))
            cells, cell = np.unique(
                (np.arange(count)[:, None] * classes + self._taught[near])[voting], return_inverse=True
            )
            votes[cells] = np.log(np.bincount(cell, weight[voting]) + _NO_VOTES)
        return votes.reshape(count, classes)
