"""Which sample goes into which shard: a pure function of ids, splits, sizes and any earlier shards."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardmill.samples import codes
from shardmill.samples.hashing import scramble
from shardmill.samples.schema import TRAIN
from shardmill.store.tiers import to_merge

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
    samples: pa.Table, sizes: np.ndarray, shard_size: int, earlier: pa.Table | None = None
) -> Iterator[tuple[str, int, np.ndarray, np.ndarray]]:
    """Yield each shard's split, its number in the split, its rows, and which copy of its sample each is.

    Hashes of the id set the order, which mixes the classes and spreads an oversampled image's copies.
    Samples stay in the shards that an `earlier` index has them in. With no change, all shards stay.
    """
    repeats = samples["repeat"].to_numpy()
    rows, copies = np.repeat(np.arange(len(samples)), repeats), copy_numbers(repeats)
    numbers = np.full(len(rows), -1) if earlier is None else _earlier_numbers(samples, earlier)
    mixed = np.argsort(scramble(hash_ids(samples["id"])[rows] + copies.astype(np.uint64)), kind="stable")
    rows, copies, numbers = rows[mixed], copies[mixed], numbers[mixed]
    for split in sorted(samples["split"].unique().to_pylist(), key=lambda name: (name != TRAIN, name)):
        members = np.flatnonzero(pc.equal(samples["split"], split).to_numpy()[rows])
        own = _shard_numbers(numbers[members], sizes[rows[members]], shard_size)
        for number, shard in enumerate(codes.members(own, own.max() + 1)):
            yield split, number, rows[members[shard]], copies[members[shard]]


def _earlier_numbers(samples: pa.Table, earlier: pa.Table) -> np.ndarray:
    """For each copy of each sample in turn, the number of its shard, or −1 if it is new to its split."""
    repeats, rows = samples["repeat"].to_numpy(), codes.places(earlier["id"], samples["id"])
    earlier, rows = earlier.filter(rows >= 0), rows[rows >= 0]
    copies = _number_in(earlier["key"], r"-(?P<n>[0-9]+)$")
    stays = (copies < repeats[rows]) & pc.equal(earlier["split"], samples["split"].take(rows)).to_numpy()
    shards, names = codes.encode(earlier["shard"])
    numbers = np.full(repeats.sum(), -1)
    places = (np.cumsum(repeats) - repeats)[rows] + copies
    numbers[places[stays]] = _number_in(names, r"^[^-]*-(?P<n>[0-9]{6,9})")[shards[stays]]
    return numbers


def _number_in(names: codes.Column, pattern: str) -> np.ndarray:
    return np.asarray(pc.struct_field(pc.extract_regex(names, pattern), "n").cast(pa.int64()).fill_null(0))


def _shard_numbers(numbers: np.ndarray, sizes: np.ndarray, shard_size: int) -> np.ndarray:
    """Give one split's new samples new shards, which small ones join once there are many."""
    loose = numbers < 0
    if loose.any():
        old, places = np.unique(numbers, return_inverse=True)
        totals = np.bincount(places, sizes)
        small = totals < shard_size / 2
        loose |= np.isin(numbers, old[small][to_merge(totals[small])])
    staying, places = np.unique(numbers[~loose], return_inverse=True)
    cut = _even_shards(sizes[loose], shard_size)
    # Readers name shards by a range of numbers, so the last ones fill any gaps.
    count = len(staying) + cut.max(initial=-1) + 1
    free, moving = np.setdiff1d(np.arange(count), staying), staying >= count
    staying[moving] = free[: moving.sum()]
    numbers = np.empty_like(numbers)
    numbers[~loose], numbers[loose] = staying[places], free[moving.sum() :][cut]
    return numbers


def _even_shards(sizes: np.ndarray, shard_size: int) -> np.ndarray:
    """Each sample's shard, from 0. They are even, so that none is a small remainder."""
    if not len(sizes):
        return np.zeros(0, np.int64)
    ends = np.cumsum(sizes)
    count = min(len(sizes), int(np.ceil(ends[-1] / shard_size)))
    cuts = np.searchsorted(ends, ends[-1] * np.arange(1, count) / count, side="right")
    return np.searchsorted(np.unique(cuts[cuts > 0]), np.arange(len(sizes)), side="right")
