"""What versions need of the cache and the downloads, as their records and tables tell it."""

import functools
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardmill.errors import DamagedError
from shardmill.store.segments import origin_of
from shardmill.store.versions import Version


@dataclass
class Usage:
    """One version's. `until` is the latest time at which its images can have been in the dataset's list."""

    dataset: str
    version: Version | None
    kept: bool
    until: float
    # Results, and segments by their names before any compaction.
    uses: set[str]
    # Then nothing says which downloads it needs.
    lacks_record: bool

    @functools.cached_property
    def hashes(self) -> pa.Array | None:
        """The SHA-256 of its images. None if its table is lost: it then needs all that it `uses`."""
        try:
            table = self.version.table(columns=["sha256"]) if self.version else None
        except DamagedError:
            return None
        if table is None or table.column_names != ["sha256"]:
            return None
        return pc.unique(table["sha256"].drop_null().cast(pa.string()))


def uses_of(usages: Iterable[Usage]) -> set[str]:
    return {used for usage in usages for used in usage.uses}


def needed_rows(usages: Iterable[Usage], hashes: pa.ChunkedArray, segments: pa.ChunkedArray) -> np.ndarray:
    """Which rows of an index these versions need, given each row's image and segment."""
    usages = list(usages)
    images = pa.chunked_array([usage.hashes for usage in usages if usage.hashes is not None], pa.string())
    unread = uses_of(usage for usage in usages if usage.hashes is None)
    return is_among(hashes, images) | in_segments(segments, unread)


def in_segments(segments: pa.ChunkedArray, wanted: set[str]) -> np.ndarray:
    """Which of these names belong to the wanted origins."""
    names = [name for name in pc.unique(segments).to_pylist() if origin_of(name) in wanted]
    return is_among(segments, pa.array(names, pa.string()))


def is_among(values: pa.Array | pa.ChunkedArray, wanted: pa.Array | pa.ChunkedArray) -> np.ndarray:
    if not len(wanted):
        return np.zeros(len(values), bool)
    return np.asarray(pc.is_in(values, value_set=wanted, skip_nulls=True), bool)
