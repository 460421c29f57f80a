"""Which pairs of images look alike, and which of those are proven to be the same picture."""

import numpy as np

from shardmill.audit.evidence import Evidence
from shardmill.audit.links import Links, families, lookup
from shardmill.audit.pairs import Pairs, pair_keys
from shardmill.audit.previews import DETAILED
from shardmill.audit.proof import VERDICT, Match
from shardmill.audit.proposals import propose
from shardmill.audit.rows import Rows
from shardmill.samples.blocks import blocks, in_threads
from shardmill.samples.vectors import Space

# Information is the share of the picture that has detail, times the logarithm of how much closer the pair
# is than a baseline. A pair needs this much over the images' best strangers, or this much over no likeness.
_STANDS_OUT, _CERTAIN = 0.65, 1.8
# A small object on a plain ground counts as this rich, by baseline: more so where nothing else is like it.
_POOREST = ((0.25, 0.55), (0.4, 0.22))
# The baseline is the third best stranger, so that a copy or two that were missed don't set it.
_STRANGER = 3
# More alike images than this are a crowd (digits, forms, frames), unless half of their pairs are close:
# with no mismatch over what resampling may cause.
_CROWD, _CLOSE = 6, 0.3
# An image stops asking for proofs after so many have failed. In a large crowd, its nearest is its only hope.
_FAILURES, _LARGE_CROWD = 3, 24
# From so many alike pictures on, a pair whose noise differs is two shots of a series.
_SERIES = 5
# Where this share of all pictures is in a series, the smaller groups are series too.
_MOSTLY_SERIES = 0.25
# Thumbnails miss some crops, so the nearest pairs that they reject get a proof too, from this cosine on.
_NEAR = 0.4
# A batch of those has this many pairs and one for every so many images. Another follows if this share hold.
_EXTRA_PROOFS, _IMAGES_AN_EXTRA, _WORTHWHILE = 16, 200, 0.04


class Matcher:
    def __init__(self, rows: Rows, evidence: Evidence, space: Space) -> None:
        self._space, self._count, self._read_verdicts = space, len(evidence.features), evidence.verdicts
        self._side = np.zeros(self._count, np.int32)  # 0 for an image without a row to judge
        self._side[rows.image[rows.live]] = rows.shorter_side[rows.live]
        self._pairs = Pairs(evidence)
        propose(self._pairs, evidence, space)
        first, second, alike = self._pairs.first, self._pairs.second, self._pairs.alike
        kin = families(self._count, first[alike], second[alike])
        close = np.where(self._pairs.found["mismatch"][alike] < _CLOSE, 1, -1)
        mostly_close = np.bincount(kin[first[alike]], close, self._count) > 0
        self._crowded = (np.bincount(kin)[kin] > _CROWD) & ~mostly_close[kin]
        strangers = (kin[first] != kin[second]) | self._crowded[first]
        self._baseline = self._baselines(np.flatnonzero(strangers), np.bincount(kin)[kin] > 1)

        self._judged, self._verdicts = np.empty(0, np.int64), np.empty(0, VERDICT)
        self._in_series = np.zeros(self._count, bool)
        self._prove_likeliest()

    def compare(self, first: np.ndarray, second: np.ndarray, *, prove: bool) -> None:
        """Add pairs that a chain of copies or of look-alikes already joins."""
        self._pairs.compare(first, second)
        if prove:
            self._prove(pair_keys(first, second))

    def copy_families(self) -> np.ndarray:
        """For each image, the lowest image that a chain of copies leads to."""
        return self._families(self._judged[self._proven()])

    def lookalike_families(self) -> np.ndarray:
        return self._families(self._pairs.keys[self._resembling()])

    def close_families(self) -> np.ndarray:
        """Joined by copies, and by look-alikes that nothing else resembles."""
        rare = self._distinctive() & ~self._crowded[self._pairs.first]
        return self._families(np.concatenate([self._judged[self._proven()], self._pairs.keys[rare]]))

    def worse(self) -> np.ndarray:
        """Whether each image has a copy that shows more, or from which it was enlarged or padded."""
        keys, verdicts = self._judged[self._proven()], self._verdicts[self._proven()]
        worse = np.zeros(self._count, bool)
        worse[keys[verdicts["first_worse"]] >> 32] = worse[keys[verdicts["second_worse"]] & 0xFFFFFFFF] = True
        return worse

    def copies(self) -> Links:
        """Every compared pair. The sure ones are the same picture."""
        sure = lookup(self._pairs.keys, self._judged[self._proven()]) >= 0
        return self._links(np.arange(len(sure)), sure)

    def lookalikes(self) -> Links:
        """The pairs that resemble each other and are not the same picture. All are sure."""
        proven = lookup(self._pairs.keys, self._judged[self._proven()]) >= 0
        pairs = np.flatnonzero(self._resembling() & ~proven)
        return self._links(pairs, np.ones(len(pairs), bool))

    def _links(self, pairs: np.ndarray, sure: np.ndarray) -> Links:
        first, second = self._pairs.first[pairs], self._pairs.second[pairs]
        # Only an identical file scores 1.
        return Links.between(self._count, first, second, self._scores(pairs).clip(sure / 2, 0.999), sure)

    def _scores(self, pairs: np.ndarray) -> np.ndarray:
        found = self._pairs.found[pairs]
        return (4 * found["correlation"] + self._cosines(pairs)) / 5 - 0.2 * found["edit"]

    def _cosines(self, pairs: np.ndarray) -> np.ndarray:
        first, second = self._pairs.first[pairs], self._pairs.second[pairs]
        cosines = np.empty(len(pairs), np.float32)

        def work(part: slice) -> None:
            cosines[part] = self._space.similarity(first[part], second[part, None])[:, 0]

        in_threads(work, blocks(len(pairs), 4096))
        return cosines

    def _families(self, keys: np.ndarray) -> np.ndarray:
        return families(self._count, keys >> 32, keys & 0xFFFFFFFF)

    def _resembling(self) -> np.ndarray:
        """Tiny pictures agree by chance, as handwritten ones do, so a pair of them must also stand out."""
        side = np.minimum(self._side[self._pairs.first], self._side[self._pairs.second])
        return self._pairs.alike & (side > 0) & ((side >= DETAILED) | self._distinctive())

    def _distinctive(self) -> np.ndarray:
        """Whether each pair is far more alike than its images and their other neighbours are."""
        chosen = self._pairs.alike
        first, second = self._pairs.first[chosen], self._pairs.second[chosen]
        found = self._pairs.found[chosen]
        gap = np.maximum(1 - found["correlation"], 0.002)
        baseline = np.maximum(self._baseline[first], self._baseline[second])
        usual = np.maximum(1 - baseline, 0.002)
        richness = np.maximum(found["richness"], np.interp(baseline, *_POOREST))
        stands_out = (richness * np.log(usual / gap) >= _STANDS_OUT) | (richness * -np.log(gap) >= _CERTAIN)
        chosen[np.flatnonzero(chosen)] = stands_out & (~self._crowded[first] | (found["mismatch"] < _CLOSE))
        return chosen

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

    def _prove_likeliest(self) -> None:
        """In rounds, each image tries its best match outside its copies. So proofs grow as images do."""
        pairs = np.flatnonzero(self._resembling())
        keys = self._pairs.keys[pairs[np.argsort(-self._scores(pairs), kind="stable")]]
        kin = self._families(keys)
        tries = np.where(np.bincount(kin)[kin] > _LARGE_CROWD, 1, _FAILURES)
        while True:
            family = self._families(self._judged[self._verdicts["match"] > Match.DIFFERENT])
            keys = keys[(family[keys >> 32] != family[keys & 0xFFFFFFFF]) & (lookup(keys, self._judged) < 0)]
            askers, places = np.unique(np.stack([keys >> 32, keys & 0xFFFFFFFF], 1), return_index=True)
            askers, asked = askers[tries[askers] > 0], keys[places[tries[askers] > 0] // 2]
            if not len(asked):
                break
            self._prove(np.unique(asked))
            tries[askers] -= self._verdicts["match"][lookup(asked, self._judged)] == Match.DIFFERENT
        self._prove_nearest_rejected(kin)
        picture = self._families(self._judged[self._verdicts["match"] == Match.SAME])
        self._in_series = np.bincount(kin[np.unique(picture)], minlength=self._count)[kin] >= _SERIES
        self._in_series |= np.mean(self._in_series[np.unique(picture)]) > _MOSTLY_SERIES

    def _prove_nearest_rejected(self, kin: np.ndarray) -> None:
        first, second = self._pairs.first, self._pairs.second
        detailed = np.minimum(self._side[first], self._side[second]) >= DETAILED
        pairs = np.flatnonzero(detailed & (kin[first] != kin[second]))
        cosines = self._cosines(pairs)
        promise = cosines + self._pairs.found["correlation"][pairs].clip(0.5)
        order = np.argsort(-promise, kind="stable")
        keys = self._pairs.keys[pairs[order[cosines[order] > _NEAR]]]
        for part in blocks(len(keys), _EXTRA_PROOFS + self._count // _IMAGES_AN_EXTRA):
            self._prove(np.sort(keys[part]))
            if (
                np.mean(self._verdicts["match"][lookup(keys[part], self._judged)] > Match.DIFFERENT)
                < _WORTHWHILE
            ):
                break

    def _prove(self, keys: np.ndarray) -> None:
        keys = keys[lookup(keys, self._judged) < 0]
        if len(keys):
            places = np.searchsorted(self._judged, keys)
            verdicts = self._read_verdicts(keys >> 32, keys & 0xFFFFFFFF)
            self._judged = np.insert(self._judged, places, keys)
            self._verdicts = np.insert(self._verdicts, places, verdicts)

    def _proven(self) -> np.ndarray:
        in_series = self._in_series[self._judged >> 32] | self._in_series[self._judged & 0xFFFFFFFF]
        needed = np.where(in_series, Match.SAME, Match.NO_SPOT_DIFFERS)
        return self._verdicts["match"] >= needed
