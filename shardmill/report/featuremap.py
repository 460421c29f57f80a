"""A 2-D map of a sample of the features, on which similar images lie together."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from shardmill.report.columns import first_labels
from shardmill.report.wording import clip
from shardmill.samples.blocks import copy_rows
from shardmill.samples.codes import equals, numbers, places
from shardmill.samples.rows import pick
from shardmill.samples.schema import AVOID
from shardmill.samples.vectors import pop_largest

_POINTS = 2500
_PICTURE_GRID = (24, 14)
_PULLING = 8
_PUSHING = 12
_ROUNDS = 160
# Rounded vectors no longer than this multiply exactly in float32, whatever order BLAS sums them in.
_LONGEST = 2000


@dataclass(frozen=True)
class FeatureMap:
    rows: np.ndarray
    # x and y from 0 to 1.
    positions: np.ndarray
    # Each point's class number, or −1.
    labels: np.ndarray
    # The points whose pictures stand for their part of the map.
    pictured: np.ndarray
    # How many samples could have been drawn.
    total: int


def feature_map(samples: pa.Table, classes: list[str], features: np.ndarray | None) -> FeatureMap | None:
    if features is None:
        return None
    images = numbers(samples["image"])
    hidden = equals(samples["status"], "failed") | equals(samples["split"], AVOID)
    usable = np.flatnonzero((images >= 0) & (images < len(features)) & ~hidden)
    rows = np.sort(np.random.default_rng(0).choice(usable, min(len(usable), _POINTS), replace=False))
    vectors = copy_rows(features, images[rows]).astype(np.float32)
    finite = np.isfinite(vectors).all(axis=1)
    rows = rows[finite]
    if len(rows) < 3:
        return None
    positions = lay_out(vectors[finite])
    labels = places(first_labels(pick(samples.select(["label", "labels"]), rows)), classes)
    return FeatureMap(rows, positions, labels, _one_per_cell(positions), len(usable))


def map_points(
    drawn: FeatureMap, samples: pa.Table, classes: list[str], picture: Callable[[int], str | None]
) -> dict[str, Any]:
    """What map.js draws. `picture` gives the address of a row's picture."""
    points = pick(samples.select(["key", "source", "status", "split"]), drawn.rows).to_pydict()
    x, y = np.rint(drawn.positions.T * 1000).astype(int).tolist()
    return {
        "x": x,
        "y": y,
        "name": [
            clip(key or source, 40) for key, source in zip(points["key"], points["source"], strict=True)
        ],
        "class": [clip(classes[number], 30) if number >= 0 else "no label" for number in drawn.labels],
        "status": points["status"],
        "split": [clip(split, 16) for split in points["split"]],
        "pictures": {int(point): picture(int(drawn.rows[point])) for point in drawn.pictured},
    }


def lay_out(vectors: np.ndarray) -> np.ndarray:
    """Start from the principal plane, then let neighbours pull on each other while random pairs push."""
    rng = np.random.default_rng(0)
    count = len(vectors)
    rounded = _rounded(vectors)
    near = _nearest(rounded, min(_PULLING, count - 1)).T.copy()
    ends = near.ravel()
    at = (_principal_plane(rounded, rng) * 3 + rng.normal(0, 0.01, (2, count))).astype(np.float32)
    strangers = rng.integers(0, count, (_PUSHING * 16, count))
    for step in np.linspace(1, 0.02, _ROUNDS, dtype=np.float32):
        towards = at.take(near, axis=1) - at[:, None]
        towards /= 1 + towards[0] ** 2 + towards[1] ** 2
        pull = towards.sum(axis=1) - [np.bincount(ends, axis.ravel(), count) for axis in towards]
        away = at[:, None] - at.take(strangers[rng.integers(0, len(strangers), _PUSHING)], axis=1)
        squared = away[0] ** 2 + away[1] ** 2
        away /= (0.05 + squared) * (1 + squared)
        at += step * (0.25 * pull + 0.8 * away.sum(axis=1) - 0.002 * at)
    low, high = at.min(axis=1), at.max(axis=1)
    return (at.T - low) / np.maximum(high - low, 1e-6)


def _rounded(vectors: np.ndarray) -> np.ndarray:
    centred = vectors - vectors.mean(axis=0, dtype=np.float64)
    lengths = np.sqrt(np.einsum("ij,ij->i", centred, centred))
    longest = 2 * np.median(lengths) or 1.0
    return np.rint(centred * (_LONGEST / np.maximum(lengths, longest))[:, None]).astype(np.float32)


def _nearest(rounded: np.ndarray, k: int) -> np.ndarray:
    closeness = rounded @ rounded.T
    closeness -= closeness.diagonal() / 2
    np.fill_diagonal(closeness, -np.inf)
    return pop_largest(closeness, k)


def _principal_plane(rounded: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Two rows of unit variance, by power iteration. einsum keeps BLAS and its thread count out of it."""
    plane = rng.normal(size=(2, len(rounded))).astype(np.float32)
    for _ in range(8):
        plane = np.einsum("ad,nd->an", np.einsum("an,nd->ad", plane, rounded), rounded)
        plane[0] /= plane[0].std() or 1
        plane[1] -= plane[0] * (plane[0] * plane[1]).mean()
        plane[1] /= plane[1].std() or 1
    return plane


def _one_per_cell(positions: np.ndarray) -> np.ndarray:
    scaled = np.minimum(positions, 0.999) * _PICTURE_GRID
    cells = scaled.astype(int)
    central_first = np.argsort(np.abs(scaled - cells - 0.5).sum(axis=1), kind="stable")
    _, first = np.unique(cells[central_first], axis=0, return_index=True)
    return central_first[first]
