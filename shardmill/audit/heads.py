"""Two classifiers on fixed features. Each is fitted without the samples that it is later asked about."""

from collections.abc import Callable

import numpy as np

from shardmill.samples.blocks import blocks, seeded_sample
from shardmill.samples.vectors import Space

# Gives a logit for each class.
Head = Callable[[np.ndarray], np.ndarray]

_HIDDEN = 128
_BATCH = 256
_EPOCHS = 3
_STEPS = (100, 1500)
_RATE = 0.004


def softmax(logits: np.ndarray) -> np.ndarray:
    odds = np.exp(np.maximum(logits - logits.max(-1, keepdims=True), -40))
    return odds / odds.sum(-1, keepdims=True)


def discriminant(space: Space, images: np.ndarray, labels: np.ndarray, classes: int) -> Head:
    """Linear discriminant analysis. It needs only class means, so it suits few samples and many classes."""
    counts = np.bincount(labels, minlength=classes)
    sums = np.zeros((classes, space.width), np.float32)
    order = np.argsort(labels, kind="stable")
    for part in blocks(len(order), 8192):
        present, starts = np.unique(labels[order[part]], return_index=True)
        for label, vectors in zip(
            present, np.split(space.take(images[order[part]]), starts[1:]), strict=True
        ):
            sums[label] += vectors.sum(0)
    means = sums / np.maximum(counts, 1).astype(np.float32)[:, None]

    sample = seeded_sample(len(images), 16384)
    residuals = space.take(images[sample]) - means[labels[sample]]
    freedom = max(1.0, len(sample) * (1 - np.count_nonzero(counts) / len(images)))
    measured = (residuals.T @ residuals).astype(np.float64) / freedom
    # With few samples the covariance is mostly noise, and leans on a sphere.
    lean = 0.05 + 0.95 * 4 * space.width / (4 * space.width + freedom)
    sphere = (lean * np.trace(measured) / space.width + 1e-6) * np.eye(space.width)
    precision = np.linalg.inv((1 - lean) * measured + sphere)

    # A small class's mean is mostly noise too: draw it to the centre, by how far true means lie apart.
    directions = precision @ means.T
    squared = np.vecdot(directions.T, means)
    noise = np.vdot(measured, precision) / np.maximum(counts, 1)
    signal = max(float(np.mean((squared - noise)[counts > 0])), 0.1)
    trust = signal / (signal + noise)
    weights, bias = (directions * trust).astype(np.float32), (-0.5 * squared * trust**2).astype(np.float32)
    return lambda vectors: vectors @ weights + bias


def network(space: Space, images: np.ndarray, labels: np.ndarray, classes: int) -> Head:
    """One hidden layer beside a linear one, trained briefly by Adam, so it learns classes, not slips."""
    rng = np.random.default_rng(0)
    gain = np.float32(space.width**0.5)
    shapes = [(space.width, _HIDDEN), (_HIDDEN, classes), (space.width, classes), (classes,)]
    sizes = [int(np.prod(shape)) for shape in shapes]
    values, gradient, mean, power = np.zeros((4, sum(sizes)), np.float32)

    def layers(flat: np.ndarray) -> list[np.ndarray]:
        return list(map(np.reshape, np.split(flat, np.cumsum(sizes)[:-1]), shapes))

    inner, outer, linear, bias = layers(values)
    d_inner, d_outer, d_linear, d_bias = layers(gradient)
    inner[:] = rng.normal(0, 0.3 / gain, inner.shape)
    bias[:] = np.log(np.bincount(labels, minlength=classes) + 0.5)

    def forward(inputs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        hidden = np.maximum(inputs @ inner, 0)
        return hidden, hidden @ outer + inputs @ linear + bias

    steps = int(np.clip(_EPOCHS * len(images) // _BATCH, *_STEPS))
    order = np.concatenate([rng.permutation(len(images)) for _ in range(steps * _BATCH // len(images) + 1)])
    for step, batch in enumerate(order[: steps * _BATCH].reshape(steps, _BATCH), 1):
        inputs = space.take(images[batch]) * gain
        hidden, logits = forward(inputs)
        error = softmax(logits)
        own = (np.arange(_BATCH), labels[batch])
        # Generalised cross-entropy: a label that the network already disbelieves pulls on it less.
        pull = error[own][:, None] ** 0.3
        error[own] -= 1
        error *= pull
        np.matmul(inputs.T, (error @ outer.T) * (hidden > 0), out=d_inner)
        np.matmul(hidden.T, error, out=d_outer)
        np.matmul(inputs.T, error, out=d_linear)
        d_bias[:] = error.sum(0)
        mean += 0.1 * (gradient - mean)
        power += 0.01 * (gradient * gradient - power)
        values -= _RATE * (1 - step / steps) * (1 - 0.99**step) ** 0.5 * mean / (np.sqrt(power) + 1e-6)
    return lambda vectors: forward(vectors * gain)[1]
