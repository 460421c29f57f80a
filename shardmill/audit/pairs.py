"""The pairs of images whose thumbnails have been compared."""

import tempfile

import numpy as np

from shardmill.audit.alignment import AGREEMENT, agreement
from shardmill.audit.evidence import Evidence
from shardmill.audit.links import lookup
from shardmill.audit.previews import best_agreement
from shardmill.images.thumbnails import GRAY_SIDE
from shardmill.samples.blocks import blocks, copy_rows, in_threads

# From this correlation on, two pictures are copies or look-alikes.
ALIKE = 0.85
# From this one on, a closer look has nothing to add.
_CLEAR = 0.93

_BATCH = 128
_READ_AT_ONCE = 1 << 15
_REGION = 1 << 19


class Pairs:
    """`first` is below `second`, and `found` has each pair's agreement. No pair is compared twice."""

    def __init__(self, evidence: Evidence) -> None:
        self._previews = evidence.previews
        self.found = np.empty(0, AGREEMENT)
        self._keys = np.empty(0, np.int64)
        self._looked = np.empty(0, np.int64)
        # Pairs come in any order and the store may be remote, so the thumbnails are read once, to disk.
        count = len(evidence.features)
        with tempfile.TemporaryFile() as file:
            for part in blocks(count, _READ_AT_ONCE):
                file.write(evidence.grays(np.arange(part.start, part.stop)).tobytes())
            file.flush()
            self._grays = np.memmap(file, np.uint8, "r", shape=(count, GRAY_SIDE, GRAY_SIDE))

    @property
    def keys(self) -> np.ndarray:
        return self._keys

    @property
    def first(self) -> np.ndarray:
        return (self._keys >> 32).astype(np.int32)

    @property
    def second(self) -> np.ndarray:
        return self._keys.astype(np.int32)

    @property
    def alike(self) -> np.ndarray:
        return self.found["correlation"] >= ALIKE

    def settled(self, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        """Whether each pair has been compared, and clearly agrees."""
        keys = np.minimum(first, second).astype(np.int64) << 32 | np.maximum(first, second)
        return lookup(keys, self._keys[self.found["correlation"] >= _CLEAR]) >= 0

    def compare(self, first: np.ndarray, second: np.ndarray) -> None:
        keys = pair_keys(first, second)
        keys = keys[lookup(keys, self._keys) < 0]
        found = np.empty(len(keys), AGREEMENT)
        # Region by region, or each batch would read all over a file that the page cache may not hold.
        order = np.lexsort(((keys & 0xFFFFFFFF) // _REGION, (keys >> 32) // _REGION))
        for part in blocks(len(keys), _READ_AT_ONCE):
            found[order[part]] = self._agreement(keys[order[part]])
        places = np.searchsorted(self._keys, keys)
        self._keys, self.found = np.insert(self._keys, places, keys), np.insert(self.found, places, found)

    def look_closer(self, first: np.ndarray, second: np.ndarray) -> None:
        """Compare these pairs, and try padding and deep crops on those that are not clearly the same."""
        self.compare(first, second)
        keys = pair_keys(first, second)
        places = lookup(keys, self._keys)
        unsettled = (self.found["correlation"][places] < _CLEAR) & (lookup(keys, self._looked) < 0)
        keys, places = keys[unsettled], places[unsettled]
        if len(keys):
            closer = best_agreement(self._previews, keys >> 32, keys & 0xFFFFFFFF)
            better = closer["correlation"] > self.found["correlation"][places]
            self.found[places[better]] = closer[better]
            self._looked = np.sort(np.concatenate([self._looked, keys]))

    def _agreement(self, keys: np.ndarray) -> np.ndarray:
        first, second = copy_rows(self._grays, keys >> 32), copy_rows(self._grays, keys & 0xFFFFFFFF)
        batches = blocks(len(keys), _BATCH)
        return np.concatenate(in_threads(lambda part: agreement(first[part], second[part]), batches))


def pair_keys(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Distinct pairs of distinct images, sorted. The two arrays broadcast."""
    keys = np.sort(
        (np.minimum(first, second).astype(np.int64) << 32 | np.maximum(first, second))[first != second]
    )
    return keys[np.diff(keys, prepend=-1) > 0]
