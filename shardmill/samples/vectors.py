"""Arithmetic on feature vectors whose result does not depend on the number of threads."""

import numpy as np

from shardmill.samples.blocks import blocks, copy_rows, in_threads, row_blocks, seeded_sample

_DIRECTIONS = 384
_SAMPLE_VALUES = 1 << 23
# So many numbers stay in the processor's cache from one step to the next.
_CACHED_VALUES = 1 << 18


def unit_rows(vectors: np.ndarray) -> np.ndarray:
    lengths = np.sqrt(np.einsum("ij,ij->i", vectors, vectors))
    return vectors / np.maximum(lengths, 1e-30)[:, None]


def pop_largest(scores: np.ndarray, count: int) -> np.ndarray:
    """The columns of each row's few highest scores, which become −inf. Far quicker than a partition."""
    found = np.empty((len(scores), count), np.intp)
    for place in range(count):
        found[:, place] = scores.argmax(1)
        scores[np.arange(len(scores)), found[:, place]] = -np.inf
    return found


class Space:
    """Features in their main directions, half whitened and of length 1, at a byte a number.

    A few loud directions rule raw features, and full whitening gives noise as much say as signal.
    """

    def __init__(self, features: np.ndarray, images: np.ndarray, *, cosine: bool = True) -> None:
        """The directions are those of `images`. Every row of `features` can be taken."""

        def scaled(vectors: np.ndarray) -> np.ndarray:
            vectors = vectors.astype(np.float32, copy=False)
            vectors /= peak
            return unit_rows(vectors) if cosine else vectors

        def store(rows: slice) -> None:
            vectors = scaled(copy_rows(features, rows))
            vectors -= centre
            vectors = unit_rows(vectors @ axes)
            vectors /= self._step
            self._codes[rows] = np.rint(vectors.clip(-127, 127, out=vectors), out=vectors)

        sample = copy_rows(
            features, images[seeded_sample(len(images), _SAMPLE_VALUES // features.shape[1] + 1)]
        )
        peak = np.abs(sample).max().astype(np.float32) or 1
        sample = scaled(sample)
        centre = sample.mean(0)
        sample -= centre
        ((axes, deviation),) = in_threads(_half_whitening, [sample])
        self._step = deviation * 5 / 127
        self._codes = np.empty((len(features), axes.shape[1]), np.int8)
        in_threads(store, blocks(len(features), 2048))
        self.width: int = axes.shape[1]

    def take(self, images: np.ndarray) -> np.ndarray:
        return self._codes.take(images, 0) * self._step

    def similarity(self, images: np.ndarray, others: np.ndarray) -> np.ndarray:
        """The cosine of each image to each of its row of others."""
        own, found = (self.take(images) * self._step)[:, None], np.empty(others.shape, np.float32)
        for part in row_blocks(len(images), others.shape[1] * self.width, _CACHED_VALUES):
            np.vecdot(self._codes.take(others[part], 0).astype(np.float32), own[part], out=found[part])
        return found


def _half_whitening(centred: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The projection, and how far each of its outputs spreads in rows of length 1."""
    count, width = centred.shape
    if count < width:
        variance, mixtures = np.linalg.eigh((centred @ centred.T).astype(np.float64))
        axes = unit_rows(mixtures[:, -_DIRECTIONS:].T @ centred).T
    else:
        variance, axes = np.linalg.eigh((centred.T @ centred).astype(np.float64))
    variance = np.maximum(variance[-_DIRECTIONS:], 0)
    variance = variance / (variance.mean() or 1) + 0.1
    deviation = np.sqrt(variance**0.5 / (variance**0.5).sum())
    return (axes[:, -_DIRECTIONS:] / variance**0.25).astype(np.float32), deviation.astype(np.float32)
