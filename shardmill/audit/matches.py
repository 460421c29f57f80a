"""Which distinct images are copies of one another. Neighbours propose, and pixels confirm."""

import numpy as np

from shardmill.audit.alignment import agreement
from shardmill.audit.evidence import Evidence
from shardmill.audit.links import Links
from shardmill.samples.vectors import blocks, in_threads


class Matcher:
    def __init__(self, evidence: Evidence) -> None:
        self._evidence = evidence
        self._grays = evidence.grays(np.arange(len(evidence.features)))
        self._pairs = np.empty(0, np.int64)
        self._correlation = np.empty(0, np.float32)
        count = len(evidence.features)
        for asked, found in (
            (np.arange(count), evidence.graph),
            (evidence.evaluation_images, evidence.to_train),
        ):
            nearest = found.indices[:, :4]
            self.compare(np.repeat(asked, nearest.shape[1]), nearest.ravel())

    def compare(self, first: np.ndarray, second: np.ndarray) -> None:
        pairs = np.minimum(first, second).astype(np.int64) << 32 | np.maximum(first, second)
        new = np.setdiff1d(pairs[first != second], self._pairs)
        found = in_threads(
            lambda part: agreement(self._grays[new[part] >> 32], self._grays[new[part] & 0xFFFFFFFF])[0],
            blocks(len(new), 64),
        )
        self._pairs = np.concatenate([self._pairs, new])
        self._correlation = np.concatenate([self._correlation, *found])

    def links(self) -> Links:
        score = np.clip(self._correlation, 0, 0.999)
        return Links.between(
            len(self._grays), self._pairs >> 32, self._pairs & 0xFFFFFFFF, score, score > 0.9
        )
