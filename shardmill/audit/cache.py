"""The verdicts on pairs of files, kept in the store so that no later run reads a pair again."""

from collections.abc import Callable, Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardmill.audit import proof
from shardmill.samples.blocks import blocks
from shardmill.samples.codes import Column, sentence
from shardmill.store.objects import Store
from shardmill.store.segments import Segments

# The key is the two files' SHA-256, the lower first.
_SCHEMA = pa.schema(
    {"key": pa.string(), "match": pa.int8(), "first_worse": pa.bool_(), "second_worse": pa.bool_()}
)
# A run that is stopped loses no more than this.
_PAIRS_A_SEGMENT = 4096


class VerdictCache:
    """Serves as `Evidence.verdicts`. `hashes` has each image's SHA-256, and `read` gives images' files."""

    def __init__(
        self,
        store: Store,
        hashes: Column,
        read: Callable[[np.ndarray], Iterator[bytes]],
        *,
        refresh: bool = False,
    ) -> None:
        self._segments = Segments(store, f"cache/verdicts/{proof.VERSION}", _SCHEMA)
        self._hashes, self._read, self._refresh = hashes, read, refresh
        self.used_segments: set[str] = set()

    def __call__(self, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        swapped = np.asarray(pc.greater(self._hashes.take(first), self._hashes.take(second)))
        first, second = np.where(swapped, second, first), np.where(swapped, first, second)
        keys = sentence(self._hashes.take(first), " ", self._hashes.take(second))
        found, cached = np.empty(len(first), proof.VERDICT), np.zeros(len(first), bool)
        if not self._refresh:
            known = self._segments.lookup(keys)
            cached = np.asarray(known["key"].is_valid())
            self.used_segments.update(known["segment"].unique().drop_null().to_pylist())
            for name in _SCHEMA.names[1:]:
                found[name][cached] = known[name].drop_null()

        missing = np.flatnonzero(~cached)
        for pairs in (missing[part] for part in blocks(len(missing), _PAIRS_A_SEGMENT)):
            found[pairs] = proof.compare_images(self._read, first[pairs], second[pairs])
            with self._segments.append() as segment:
                fields = {name: found[name][pairs] for name in _SCHEMA.names[1:]}
                segment.commit(pa.table({"key": keys.take(pairs), **fields}))
            self.used_segments.add(segment.name)
        worse = ["first_worse", "second_worse"]
        found[worse[0]], found[worse[1]] = (
            np.where(swapped, found[other], found[own]) for own, other in (worse, worse[::-1])
        )
        return found
