"""What the audit measured on thumbnails, handed from one night to the next.

A measurement depends on nothing but its one or two pictures, so the findings are those of a fresh run.
"""

from collections.abc import Callable
from enum import IntEnum

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardmill.audit.links import lookup
from shardmill.samples.hashing import scramble

# Each kind of measurement is four float32 numbers.
_VALUES = pa.binary(16)
_SCHEMA = pa.schema({"key": pa.uint64(), "values": _VALUES})


class Kind(IntEnum):
    THUMBNAILS = 1
    PREVIEWS = 2
    APPEARANCE = 3


class Memo:
    """`images` has each image's `sha256` and levels, and `earlier` is another run's `table`."""

    def __init__(self, images: pa.Table, earlier: pa.Table | None = None) -> None:
        starts = "".join(pc.utf8_slice_codeunits(images["sha256"], 0, 16).to_pylist())
        self._hashes = np.frombuffer(bytes.fromhex(starts), np.uint64)
        for name in ("black_level", "white_level"):
            self._hashes = scramble(self._hashes) ^ images[name].fill_null(0).to_numpy().view(np.uint64)
        earlier = _SCHEMA.empty_table() if earlier is None else earlier
        self._keys = earlier["key"].to_numpy()
        values = earlier["values"].combine_chunks()
        self._values = np.frombuffer(values.buffers()[1] or b"", "V16", len(values))
        self._asked: list[tuple[np.ndarray, np.ndarray]] = []

    def recall(
        self, kind: Kind, dtype: np.dtype, measure: Callable[..., np.ndarray], *images: np.ndarray
    ) -> np.ndarray:
        """`measure(*images)`, which is called only for those that no earlier run measured."""
        keys = np.full(len(images[0]), kind, np.uint64)
        for numbers in images:
            keys = scramble(scramble(keys) ^ self._hashes[numbers])
        places, found = lookup(keys, self._keys), np.empty(len(keys), "V16")
        found[places >= 0] = self._values[places[places >= 0]]
        if (missing := places < 0).any():
            found[missing] = measure(*(numbers[missing] for numbers in images)).view("V16").ravel()
        self._asked.append((keys, found))
        return np.frombuffer(found.tobytes(), dtype).copy()

    def table(self) -> pa.Table:
        """All that this run asked for."""
        if not self._asked:
            return _SCHEMA.empty_table()
        keys, found = (np.concatenate(column) for column in zip(*self._asked, strict=True))
        keys, first = np.unique(keys, return_index=True)
        values = pa.Array.from_buffers(_VALUES, len(keys), [None, pa.py_buffer(found[first].tobytes())])
        return pa.table([keys, values], schema=_SCHEMA)
