"""The report's map, on which every sample has a place: that of the drawn one that is nearest to it."""

from dataclasses import replace

import numpy as np
import pyarrow as pa

from shardmill.errors import InputError
from shardmill.report.featuremap import FeatureMap, feature_map
from shardmill.samples.blocks import blocks, in_threads, seeded_sample
from shardmill.samples.codes import equals, numbers
from shardmill.samples.rows import pick
from shardmill.samples.schema import AVOID, with_columns
from shardmill.view.lazy import once
from shardmill.view.search import Search

_POINTS = 2500
# Samples are placed by this many principal components of their features.
_COMPONENTS = 48
_PLACED_AT_ONCE = 1024


class Atlas:
    def __init__(self, samples: pa.Table, classes: list[str], search: Search) -> None:
        self._samples, self._classes, self._search = samples, classes, search
        self._images = once(lambda: numbers(samples["image"]))
        self.drawn = once(self._draw)
        self._points = once(self._place)

    def within(self, area: str) -> np.ndarray:
        """Whether each sample lies in `left,top,right,bottom`, which run from 0 to 1."""
        try:
            low, high = np.array(area.split(","), float).reshape(2, 2)
        except ValueError:
            raise InputError(f"The area is {area[:80]!r}; drag over the map again.") from None
        if (drawn := self.drawn()) is None:
            return np.zeros(len(self._samples), bool)
        inside = ((drawn.positions >= low) & (drawn.positions <= high)).all(axis=1)
        return np.append(inside, False)[self._points()]

    def _usable(self) -> np.ndarray:
        hidden = equals(self._samples["status"], "failed") | equals(self._samples["split"], AVOID)
        return np.flatnonzero((self._images() >= 0) & ~hidden)

    def _features(self, rows: np.ndarray) -> np.ndarray:
        return self._search.features(self._images()[rows])

    def _draw(self) -> FeatureMap | None:
        usable = self._usable()
        rows = usable[seeded_sample(len(usable), _POINTS)]
        few = with_columns(pick(self._samples, rows), {"image": np.arange(len(rows))})
        drawn = feature_map(few, self._classes, self._features(rows))
        return drawn and replace(drawn, rows=rows[drawn.rows], total=len(usable))

    def _place(self) -> np.ndarray:
        """Each sample's point, or −1."""
        drawn = self.drawn()
        assert drawn
        points = np.full(len(self._samples), -1, np.int32)
        points[drawn.rows] = np.arange(len(drawn.rows))
        others = self._usable()
        if not len(others := others[points[others] < 0]):
            return points
        anchors = self._features(drawn.rows)
        mean = anchors.mean(axis=0)
        axes = np.linalg.svd(anchors - mean, full_matrices=False)[2][:_COMPONENTS].T
        anchors = (anchors - mean) @ axes
        halves = np.einsum("ij,ij->i", anchors, anchors) / 2

        def nearest(part: slice) -> np.ndarray:
            vectors = self._features(others[part]) @ axes - mean @ axes
            closeness = vectors @ anchors.T
            closeness -= halves
            return np.where(np.isnan(vectors[:, 0]), -1, closeness.argmax(axis=1))

        points[others] = np.concatenate(in_threads(nearest, blocks(len(others), _PLACED_AT_ONCE)))
        return points
