"""Who reads which sample when: pure functions of integers, with no I/O.

Samples are known by their rows. A block is a run of them that lie together in a shard, and is what one
request fetches. A shuffled epoch deals the blocks of shuffled shards into lanes, shuffles within each lane,
and takes from the lanes in turn. A rank gets the same few lanes at every step, so nodes fetch different
blocks.

Saved states rest on this order, so it is part of their format (see `state.FORMAT_VERSION`).
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from shardmill.formats.sharding import copy_numbers
from shardmill.samples.hashing import scramble

# About this many shards are in use at once.
_STREAMS = 8
_MOST_LANES = 64
_BLOCKS_IN_A_LANE = 8
# The copies of a heavily weighted sample are spread over at most this many passes through the shards.
_MOST_PASSES = 8


def hashed(values: np.ndarray, *salts: int) -> np.ndarray:
    """A uint64 for each integer. No two salts share anything, and no library's generator can change it."""
    key = np.zeros(1, np.uint64)
    for salt in salts:
        key = scramble(key ^ np.uint64(salt % 2**64))
    return scramble(scramble(values.astype(np.uint64)) ^ key)


def uniform(hashes: np.ndarray) -> np.ndarray:
    return (hashes >> np.uint64(11)) * 2.0**-53


@dataclass(frozen=True)
class Order:
    """An epoch. For each position: its row, which copy of that row it is, and the pass that reads it."""

    rows: np.ndarray
    copies: np.ndarray
    passes: np.ndarray
    lanes: int


class BatchPlan(NamedTuple):
    """A rank's share of a global batch, after which its bucket has delivered `end` samples."""

    positions: np.ndarray
    repeated: bool
    end: int
    bucket: int = 0


def epoch_order(
    shards: np.ndarray,
    blocks: np.ndarray,
    weights: np.ndarray | None,
    buckets: np.ndarray,
    *,
    seed: int,
    epoch: int,
    shuffle: bool,
) -> Order:
    """The order of an epoch, given each row's shard, block and bucket. It is as long as there are rows."""
    counts = np.ones(len(blocks), np.int64)
    if weights is not None:
        for bucket, length in enumerate(bucket_lengths(buckets, weights)):
            own = buckets == bucket
            counts[own] = _draw_counts(weights[own], length, seed, epoch) if length else 0
    rows, copies = np.repeat(np.arange(len(blocks)), counts), copy_numbers(counts)
    passes = np.zeros(len(rows), np.int64)
    if not shuffle:
        return Order(rows, copies, passes, lanes=1)
    if (pass_count := min(int(counts.max()), _MOST_PASSES)) > 1:
        # Each pass starts at random, so that all of them hold the same mix of light and heavy rows.
        passes = (
            (hashed(rows, seed, epoch, 1) % np.uint64(pass_count)).astype(np.int64) + copies
        ) % pass_count

    groups = passes * (int(blocks.max()) + 1) + blocks[rows]
    sizes = np.bincount(groups)
    shard_of = np.zeros(len(sizes), np.int64)
    shard_of[groups] = passes * (int(shards.max()) + 1) + shards[rows]
    starts, lanes = _deal(sizes, shard_of, seed, epoch)

    # Each block spreads over twice its own length, so that it blends into the next one.
    chance = uniform(hashed(np.arange(len(rows)), seed, epoch, 2))
    sequence = np.argsort(starts[groups] + 2 * sizes[groups] * chance, kind="stable")
    chosen = sequence[_interleave(len(rows), lanes)]
    return Order(rows[chosen], copies[chosen], passes[chosen], lanes)


def bucket_lengths(buckets: np.ndarray, weights: np.ndarray | None, count: int = 0) -> list[int]:
    """How many samples each bucket delivers. It is the same in every epoch, so the number of steps is too."""
    shares = np.bincount(buckets, weights, count)
    expected = shares / shares.sum() * len(buckets)
    # However light a bucket is, its samples keep a chance.
    lengths = np.maximum(np.rint(expected), shares > 0).astype(np.int64)
    while excess := np.sign(lengths.sum() - len(buckets)):
        movable = lengths > max(excess, 0)
        lengths[np.argmax(np.where(movable, excess * (lengths - expected), -np.inf))] -= excess
    return lengths.tolist()


def _draw_counts(weights: np.ndarray, total: int, seed: int, epoch: int) -> np.ndarray:
    """How often each row comes: its expected count, rounded up or down at random, with the total exact."""
    mixed = np.argsort(hashed(np.arange(len(weights)), seed, epoch, 3))
    expected = np.cumsum(weights[mixed])
    phase = uniform(hashed(np.zeros(1), seed, epoch, 4))
    reached = np.minimum(np.floor(expected / expected[-1] * total + phase), total)
    counts = np.empty(len(weights), np.int64)
    counts[mixed] = np.diff(reached, prepend=0)
    return counts


def _deal(sizes: np.ndarray, shard_of: np.ndarray, seed: int, epoch: int) -> tuple[np.ndarray, int]:
    """Where each block starts when the lanes are laid end to end, and the number of lanes."""
    used = np.flatnonzero(sizes)
    lanes = _STREAMS
    while lanes < _MOST_LANES and len(used) >= 2 * lanes * _BLOCKS_IN_A_LANE:
        lanes *= 2
    used = used[np.lexsort((hashed(used, seed, epoch, 5), hashed(shard_of[used], seed, epoch, 6)))]
    # The lanes of one stream go through its shards side by side.
    stream = (np.cumsum(sizes[used]) - sizes[used]) * _STREAMS // sizes.sum()
    used = used[np.lexsort((np.arange(len(used)) % (lanes // _STREAMS), stream))]
    starts = np.zeros(len(sizes), np.int64)
    starts[used] = np.cumsum(sizes[used]) - sizes[used]
    return starts, lanes


def lane_order(lanes: int) -> np.ndarray:
    """The round-robin order of the lanes. Bit reversal spreads any run evenly, and is its own inverse."""
    turns = np.zeros(1, np.int64)
    while len(turns) < lanes:
        turns = np.concatenate([2 * turns, 2 * turns + 1])
    return turns


def _interleave(count: int, lanes: int) -> np.ndarray:
    turns = lane_order(lanes)
    lengths = (count - turns + lanes - 1) // lanes
    depth, slot = np.divmod(np.arange(count), lanes)
    return (np.cumsum(lengths) - lengths)[turns[slot]] + depth


def step_count(samples: int, global_batch: int, drop_last: bool) -> int:
    return samples // global_batch if drop_last else -(-samples // global_batch)


def steps(
    total: int, lanes: int, start: int, *, batch_size: int, rank: int, world_size: int, drop_last: bool
) -> Iterator[BatchPlan]:
    """A rank's steps through `total` positions, from `start`. The ranks share each global batch."""
    global_batch, turns = batch_size * world_size, lane_order(lanes)
    for number in range(step_count(total - start, global_batch, drop_last)):
        first = start + number * global_batch
        end = min(first + global_batch, total)
        positions = np.arange(first, end)
        positions = positions[np.argsort(turns[positions % lanes], kind="stable")]
        low, high = (-(-len(positions) * edge // world_size) for edge in (rank, rank + 1))
        # A rank with nothing left repeats its neighbour's sample, so that no collective waits for it.
        yield BatchPlan(positions[min(low, high - 1) : high], low == high, end)
