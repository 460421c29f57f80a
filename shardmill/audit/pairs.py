"""The pairs of images whose thumbnails have been compared."""

import tempfile
import weakref
from functools import partial

import numpy as np

from shardmill.audit.alignment import AGREEMENT, agreement
from shardmill.audit.evidence import Evidence
from shardmill.audit.links import lookup
from shardmill.audit.memo import Kind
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
        self._evidence = evidence
        self.found = np.empty(0, AGREEMENT)
        self._keys = np.empty(0, np.int64)
        self._looked = np.empty(0, np.int64)
        # Pairs come in any order and the store may be remote, so a thumbnail is read once, to disk.
        count = len(evidence.features)
        self._file = tempfile.TemporaryFile()  # noqa: SIM115 (it has no name, and goes with the pairs)
        weakref.finalize(self, self._file.close)
        self._file.truncate(count * GRAY_SIDE**2)
        self._grays = np.memmap(self._file, np.uint8, "r", shape=(count, GRAY_SIDE, GRAY_SIDE))
        # Each image's row there, once it is read.
        self._rows = np.full(count, -1)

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
        found = self._evidence.recall(
            Kind.THUMBNAILS, AGREEMENT, self._measure, keys >> 32, keys & 0xFFFFFFFF
        )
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
            measure = partial(best_agreement, self._evidence.previews)
            closer = self._evidence.recall(Kind.PREVIEWS, AGREEMENT, measure, keys >> 32, keys & 0xFFFFFFFF)
            better = closer["correlation"] > self.found["correlation"][places]
            self.found[places[better]] = closer[better]
            self._looked = np.sort(np.concatenate([self._looked, keys]))

    def _measure(self, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        unread, stored = np.union1d(first, second), int(self._rows.max()) + 1
        unread = unread[self._rows[unread] < 0]
        self._file.seek(stored * GRAY_SIDE**2)
        for part in blocks(len(unread), _READ_AT_ONCE):
            self._file.write(self._evidence.grays(unread[part]).tobytes())
        self._file.flush()
        self._rows[unread] = stored + np.arange(len(unread))

        first, second, found = self._rows[first], self._rows[second], np.empty(len(first), AGREEMENT)
        # Region by region, or each batch would read all over a file that the page cache may not hold.
        order = np.lexsort((second // _REGION, first // _REGION))
        for pairs in (order[part] for part in blocks(len(order), _READ_AT_ONCE)):
            found[pairs] = _agreement(
                copy_rows(self._grays, first[pairs]), copy_rows(self._grays, second[pairs])
            )
        return found


def _agreement(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    batches = blocks(len(first), _BATCH)
    return np.concatenate(in_threads(lambda part: agreement(first[part], second[part]), batches))


def pair_keys(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Distinct pairs of distinct images, sorted. The two arrays broadcast."""
    keys = np.sort(
        (np.minimum(first, second).astype(np.int64) << 32 | np.maximum(first, second))[first != second]
    )
    return keys[np.diff(keys, prepend=-1) > 0]
