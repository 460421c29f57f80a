"""Which of the compared pairs are copies, and which only look alike."""

import numpy as np

from shardmill.audit.evidence import Evidence
from shardmill.audit.links import Links, families, lookup
from shardmill.audit.pairs import Pairs
from shardmill.audit.proposals import propose
from shardmill.samples.blocks import blocks, in_threads
from shardmill.samples.vectors import Space

# Information is the share of the picture that has detail, times the logarithm of how much closer the pair
# is than a baseline. A copy needs this much over the images' best strangers, or this much over no likeness.
_STANDS_OUT, _CERTAIN = 0.65, 1.8
# A small object on a plain ground counts as this rich, by baseline: more so where nothing else is like it.
_POOREST = ((0.25, 0.55), (0.4, 0.22))
# The baseline is the third best stranger, so that a copy or two that were missed don't set it.
_STRANGER = 3
# More alike images than this are a crowd (digits, forms, scans), unless this share of
# sampled pairs has no spot that differs.
_CROWD, _SAME_SHARE, _SAMPLED = 6, 0.3, 24


class Matcher:
    def __init__(self, evidence: Evidence, space: Space) -> None:
        self._space, self._count = space, len(evidence.features)
        self._pairs = Pairs(evidence)
        self.previews = self._pairs.previews
        self._sameness = (np.empty(0, np.int64), np.empty(0, bool))
        propose(self._pairs, evidence, space)
        first, second, alike = self._pairs.first, self._pairs.second, self._pairs.alike
        kin = families(self._count, first[alike], second[alike])
        self._crowded = self._crowds(kin)[kin]
        strangers = (kin[first] != kin[second]) | self._crowded[first]
        self._baseline = self._baselines(np.flatnonzero(strangers), np.bincount(kin)[kin] > 1)

    def compare(self, first: np.ndarray, second: np.ndarray) -> None:
        """Add pairs that a chain of copies already joins."""
        self._pairs.look_closer(first, second)

    def families(self) -> np.ndarray:
        sure = self._sure()
        return families(self._count, self._pairs.first[sure], self._pairs.second[sure])

    def links(self) -> Links:
        first, second, found = self._pairs.first, self._pairs.second, self._pairs.found
        score = np.empty(len(first), np.float32)

        def work(part: slice) -> None:
            similarity = self._space.similarity(first[part], second[part, None])[:, 0]
            score[part] = (2 * found["correlation"][part] + similarity) / 3 - 0.2 * found["edit"][part]

        in_threads(work, blocks(len(first), 4096))
        # Only an identical file scores 1.
        return Links.between(self._count, first, second, score.clip(0, 0.999), self._sure())

    def _sure(self) -> np.ndarray:
        sure = self._pairs.alike
        first, second, found = self._pairs.first[sure], self._pairs.second[sure], self._pairs.found[sure]
        gap = np.maximum(1 - found["correlation"], 0.002)
        baseline = np.maximum(self._baseline[first], self._baseline[second])
        usual = np.maximum(1 - baseline, 0.002)
        richness = np.maximum(found["richness"], np.interp(baseline, *_POOREST))
        copies = (richness * np.log(usual / gap) >= _STANDS_OUT) | (richness * -np.log(gap) >= _CERTAIN)
        doubtful = copies & self._crowded[first]
        copies[doubtful] = self._same(first[doubtful], second[doubtful])
        sure[np.flatnonzero(sure)] = copies
        return sure

    def _same(self, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        wanted, (keys, same) = first.astype(np.int64) << 32 | second, self._sameness
        new = lookup(wanted, keys) < 0
        keys = np.concatenate([keys, wanted[new]])
        same = np.concatenate([same, self.previews.same(first[new], second[new])])
        order = np.argsort(keys)
        self._sameness = keys, same = keys[order], same[order]
        return same[lookup(wanted, keys)]

    def _crowds(self, kin: np.ndarray) -> np.ndarray:
        """Whether each family of alike images is a crowd. Any two copies match; in a crowd, few do."""
        large = np.bincount(kin, minlength=self._count) > _CROWD
        images = np.random.default_rng(0).permutation(np.flatnonzero(large[kin]))
        images = images[np.argsort(kin[images], kind="stable")]
        images = images[np.arange(len(images)) - np.searchsorted(kin[images], kin[images]) <= _SAMPLED]
        paired = kin[images[1:]] == kin[images[:-1]]
        first, second = images[1:][paired], images[:-1][paired]
        same = np.bincount(kin[first], self._same(first, second), self._count)
        return large & (same < _SAME_SHARE * np.bincount(kin[first], minlength=self._count))

    def _baselines(self, pairs: np.ndarray, needed: np.ndarray) -> np.ndarray:
        image = np.concatenate([self._pairs.first[pairs], self._pairs.second[pairs]])
        correlation = np.tile(self._pairs.found["correlation"][pairs], 2)[needed[image]]
        image = image[needed[image]]
        order = np.lexsort((-correlation, image))
        image, correlation = image[order], correlation[order]
        chosen = np.arange(len(image)) - np.searchsorted(image, image) == _STRANGER - 1
        baseline = np.zeros(self._count, np.float32)
        baseline[image[chosen]] = correlation[chosen].clip(0)
        return baseline
