"""Aspect-ratio buckets: steps of one shape each, cut from an epoch's order by pure functions.

Each bucket's samples form a queue, which is cut into global batches as a whole epoch is. A step comes when
the epoch's order reaches its last sample, so buckets mix in proportion and shards are still read once.
A queue does not depend on the batch size, so a place in the epoch is how far each queue has come.
A loader without buckets has one.

Saved states rest on all of this (see `state.FORMAT_VERSION`).
"""

import heapq
from collections.abc import Iterator, Sequence
from operator import itemgetter

import numpy as np

from shardmill.loaders.order import BatchPlan, Order, lane_order, steps

# A height and a width.
Shape = tuple[int, int]

# A sample changes places only within this many positions, so that the cache still holds its piece.
_WINDOW = 4096


def nearest_buckets(sizes: np.ndarray, shapes: Sequence[Shape]) -> np.ndarray:
    """For each picture's width and height, the index of the shape that is nearest in proportions.

    Among equally near ones, it is the largest that the picture covers, or else the smallest.
    """
    widths, heights = sizes.T.astype(np.float64)
    buckets, least = np.zeros(len(sizes), np.int32), np.full(len(sizes), np.inf)
    for number, (height, width) in sorted(enumerate(shapes), key=lambda one: one[1][0] * one[1][1]):
        # A quotient of whole numbers rounds alike on every machine, which a logarithm need not.
        wide, tall = widths * height, heights * width
        stretch = np.maximum(wide, tall) / np.minimum(wide, tall)
        better = (stretch < least) | ((stretch == least) & (widths >= width) & (heights >= height))
        buckets[better], least[better] = number, stretch[better]
    return buckets


def bucket_steps(
    order: Order,
    buckets: np.ndarray,
    starts: Sequence[int],
    *,
    batch_size: int,
    rank: int,
    world_size: int,
    drop_last: bool,
) -> Iterator[BatchPlan]:
    """A rank's steps, given each row's bucket and how many samples each bucket has delivered."""
    by_position = buckets[order.rows]

    def timed_steps(bucket: int, start: int) -> Iterator[tuple[int, BatchPlan]]:
        positions = np.flatnonzero(by_position == bucket)
        queue = positions if len(positions) == len(by_position) else _in_lanes(positions, order.lanes)
        for step in steps(
            len(queue),
            order.lanes,
            start,
            batch_size=batch_size,
            rank=rank,
            world_size=world_size,
            drop_last=drop_last,
        ):
            yield positions[step.end - 1], step._replace(positions=queue[step.positions], bucket=bucket)

    queues = [timed_steps(bucket, start) for bucket, start in enumerate(starts)]
    return map(itemgetter(1), heapq.merge(*queues, key=itemgetter(0)))


def _in_lanes(positions: np.ndarray, lanes: int) -> np.ndarray:
    """A bucket's queue. Each lane's turn goes to a sample from that lane or one near it.

    A rank then keeps to its own lanes as it does without buckets, and nodes still fetch different blocks.
    """
    turns, windows = lane_order(lanes), positions // _WINDOW * lanes
    offered, wanted = (windows + turns[places % lanes] for places in (positions, np.arange(len(positions))))
    by_lane = np.argsort(wanted, kind="stable")
    dealt = np.empty_like(wanted)
    dealt[np.argsort(offered, kind="stable")] = wanted[by_lane]
    queue = np.empty_like(positions)
    queue[by_lane] = positions[np.argsort(dealt, kind="stable")]
    return queue
