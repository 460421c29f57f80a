"""From opinions about a sample's class to the chance that its label is wrong.

A weighted sum of the opinions gives the true class, and a confusion matrix turns that into the label.
Both are fitted to the labels at hand by expectation-maximisation, so no model's scale is built in.
"""

from dataclasses import dataclass

import numpy as np

from shardmill.audit.heads import softmax
from shardmill.audit.links import lookup

_ROUNDS = 20
# The share of wrong labels that is assumed before any is seen, and how many samples that counts for.
_USUAL_RATE, _RATE_WEIGHT = 0.03, 100
# A class's own confusions count once it has about this many samples.
_CLASS_WEIGHT = 200


@dataclass(frozen=True)
class Opinions:
    """A few candidate classes for each sample, its own label first, and what each opinion says of each."""

    classes: np.ndarray  # (samples, candidates)
    logits: np.ndarray  # (samples, candidates, opinions)


@dataclass(frozen=True)
class NoiseModel:
    weights: np.ndarray
    rate: float
    shares: np.ndarray  # of each label
    pairs: np.ndarray  # true class << 32 | label, sorted
    counts: np.ndarray  # the samples expected of each pair
    totals: np.ndarray  # and of each true class

    def belief(self, opinions: Opinions) -> np.ndarray:
        """The chance of each candidate, from the picture alone."""
        return softmax(np.einsum("sco,o->sc", opinions.logits, self.weights))

    def posterior(self, opinions: Opinions) -> np.ndarray:
        """The chance of each candidate, from the picture and its label."""
        found = lookup(_pairs(opinions), self.pairs).reshape(opinions.classes.shape)
        belief, counts = self.belief(opinions), np.where(found >= 0, self.counts[found], 0)
        # A sample is no evidence for its own confusion.
        first = self.weigh(opinions, belief, counts)
        return self.weigh(opinions, belief, np.maximum(counts - first, 0))

    def weigh(self, opinions: Opinions, belief: np.ndarray, counts: np.ndarray) -> np.ndarray:
        true = opinions.classes
        # A slip may land on a common label more often, or on any label alike.
        landing = (self.shares + 1 / len(self.shares)) / 2
        usual = self.rate * landing[true[:, :1]] / (1 - landing[true])
        usual[:, 0] = 1 - self.rate
        joint = belief * (counts + _CLASS_WEIGHT * usual) / (self.totals[true] + _CLASS_WEIGHT)
        return joint / joint.sum(1, keepdims=True)


def fit_noise(opinions: Opinions, shares: np.ndarray, start: np.ndarray) -> NoiseModel:
    pairs, pair = np.unique(_pairs(opinions), return_inverse=True)
    pair = pair.reshape(opinions.classes.shape)
    model = NoiseModel(start, _USUAL_RATE, shares, pairs, np.zeros(len(pairs)), np.zeros(len(shares)))
    posterior = np.zeros(pair.shape)
    for _ in range(_ROUNDS):
        belief = model.belief(opinions)
        posterior = model.weigh(opinions, belief, model.counts[pair] - posterior)
        wrong = float(posterior[:, 1:].sum())
        model = NoiseModel(
            weights=_better_weights(opinions.logits, belief, posterior, model.weights, start),
            rate=(wrong + _USUAL_RATE * _RATE_WEIGHT) / (len(pair) + _RATE_WEIGHT),
            shares=shares,
            pairs=pairs,
            counts=np.bincount(pair.ravel(), posterior.ravel()),
            totals=np.bincount(opinions.classes.ravel(), posterior.ravel(), len(shares)),
        )
    return model


def _pairs(opinions: Opinions) -> np.ndarray:
    return (opinions.classes.astype(np.int64) << 32 | opinions.classes[:, :1]).ravel()


def _better_weights(
    logits: np.ndarray, belief: np.ndarray, posterior: np.ndarray, weights: np.ndarray, start: np.ndarray
) -> np.ndarray:
    """A damped Newton step. The pull toward the start holds the weights where labels are few or all easy."""
    centred = (logits - belief[:, None] @ logits).reshape(-1, len(weights))
    curvature = (centred * belief.reshape(-1, 1)).T @ centred + 10 * np.eye(len(weights))
    slope = posterior.astype(np.float32).ravel() @ centred - 10 * (weights - start)
    step = np.linalg.solve(curvature, slope)
    return (weights + step / max(1, np.abs(step).max() / 0.25)).astype(np.float32)
