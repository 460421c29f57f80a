"""Which sample goes into which shard: a pure function of ids, splits and sizes."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardmill.samples.hashing import scramble
from shardmill.samples.schema import TRAIN

_ID_BYTES = 24


def hash_ids(ids: pa.ChunkedArray) -> np.ndarray:
    """A uint64 for each id."""
    padded = pc.binary_slice(pc.utf8_rpad(ids, _ID_BYTES).cast(pa.binary()), 0, _ID_BYTES)
    fixed = padded.cast(pa.binary(_ID_BYTES)).combine_chunks()
    words = np.frombuffer(fixed.buffers()[1] or b"", "<u8", 3 * len(ids)).reshape(-1, 3)
    return scramble(scramble(scramble(words[:, 0]) ^ words[:, 1]) ^ words[:, 2])


def copy_numbers(repeats: np.ndarray) -> np.ndarray:
    """0, 1, 2 and so on for the copies of each item in turn."""
    return np.arange(repeats.sum()) - np.repeat(np.cumsum(repeats) - repeats, repeats)


def cut_shards(
    samples: pa.Table, sizes: np.ndarray, shard_size: int
) -> Iterator[tuple[str, int, np.ndarray, np.ndarray]]:
    """Yield each shard's split, its number in the split, its rows, and which copy of its sample each is.

    Hashes of the id set the order, which mixes the classes and spreads an oversampled image's copies.
    """
    repeats = samples["repeat"].to_numpy()
    rows, copies = np.repeat(np.arange(len(samples)), repeats), copy_numbers(repeats)
    mixed = np.argsort(scramble(hash_ids(samples["id"])[rows] + copies.astype(np.uint64)), kind="stable")
    rows, copies = rows[mixed], copies[mixed]
    for split in sorted(samples["split"].unique().to_pylist(), key=lambda name: (name != TRAIN, name)):
        members = np.flatnonzero(pc.equal(samples["split"], split).to_numpy()[rows])
        ends = np.cumsum(sizes[rows[members]])
        count = min(len(members), int(np.ceil(ends[-1] / shard_size)))
        # Even shards, so that none is a small remainder.
        cuts = np.searchsorted(ends, ends[-1] * np.arange(1, count) / count, side="right")
        for number, shard in enumerate(np.split(members, np.unique(cuts[cuts > 0]))):
            yield split, number, rows[shard], copies[shard]
