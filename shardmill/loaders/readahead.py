"""Fetching the pieces of coming steps while earlier ones are decoded."""

from collections import deque
from collections.abc import Generator, Iterator
from concurrent.futures import Future, ThreadPoolExecutor

from shardmill.loaders.catalog import Catalog
from shardmill.loaders.order import BatchPlan, Order
from shardmill.loaders.reading import Piece, Reader

_CONNECTIONS = 8
_AHEAD_BYTES = 256 << 20
# The ranks of a node share the cache, and what one reads ahead must not evict what the others are using.
_AHEAD_SHARE_OF_CACHE = 1 / 32


def read_ahead(
    steps: Iterator[BatchPlan], order: Order, catalog: Catalog, reader: Reader
) -> Generator[BatchPlan, None, None]:
    """Yield each step once its pieces are in the cache. Each piece is asked for once in a pass."""
    if reader.cache is None:
        yield from steps
        return
    budget = min(_AHEAD_BYTES, reader.cache.limit * _AHEAD_SHARE_OF_CACHE)
    asked: set[tuple[int, int]] = set()
    waiting: deque[tuple[BatchPlan, dict[Piece, Future], int]] = deque()
    ahead = served = 0
    pool = ThreadPoolExecutor(_CONNECTIONS, "shardmill-fetch")

    def ask(step: BatchPlan) -> tuple[BatchPlan, dict[Piece, Future], int]:
        rows, passes = order.rows[step.positions], order.passes[step.positions].tolist()
        needed = {
            pair
            for one in catalog.places.values()
            for pair in zip(one.pieces[rows].tolist(), passes, strict=True)
        }
        pieces = [catalog.piece(number) for number, _ in sorted(needed - asked)]
        asked.update(needed)
        return (
            step,
            {piece: pool.submit(reader.fetch_once, piece) for piece in pieces},
            sum(p.end - p.start for p in pieces),
        )

    try:
        while True:
            # The lead grows by one with each step served, so that the first batch doesn't compete with it.
            while not waiting or (ahead < budget and len(waiting) <= served):
                if (step := next(steps, None)) is None:
                    break
                waiting.append(ask(step))
                ahead += waiting[-1][2]
            if not waiting:
                return
            step, fetches, size = waiting.popleft()
            for piece, fetch in fetches.items():
                # An outage is waited out here: a thread that waited would outlast a break or Ctrl-C.
                if fetch.exception():
                    reader.fetch(piece)
            ahead, served = ahead - size, served + 1
            yield step
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
