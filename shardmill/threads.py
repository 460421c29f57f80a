"""The one map on threads: ordered, lazy, and bounded in what it holds."""

import functools
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from typing import TypeVar

from shardmill.cores import core_count

Item = TypeVar("Item")
Result = TypeVar("Result")

_AHEAD_PER_THREAD = 4


def thread_map(
    work: Callable[[Item], Result], items: Iterable[Item], threads: int | None = None
) -> Iterator[Result]:
    """Yield each item's result, in order.

    By default all callers share one thread a core, so `work` must not wait for another such map. Work that
    does, or that waits for a disk or a network, asks for `threads` of its own.
    """
    if threads is None:
        cores = core_count()
        yield from map_ahead(_shared_pool(os.getpid(), cores), work, items, _AHEAD_PER_THREAD * cores)
        return
    with ThreadPoolExecutor(threads) as pool:
        yield from map_ahead(pool, work, items, _AHEAD_PER_THREAD * threads)


def map_ahead(
    pool: Executor, work: Callable[[Item], Result], items: Iterable[Item], ahead: int
) -> Iterator[Result]:
    """`pool.map` that takes items only `ahead` of the results, and drops them if the caller gives up."""
    pending: deque[Future[Result]] = deque()
    try:
        for item in items:
            pending.append(pool.submit(work, item))
            if len(pending) > ahead:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        for future in pending:
            future.cancel()


@functools.cache
def _shared_pool(process: int, cores: int) -> Executor:
    """Keyed by process, because threads don't survive a fork."""
    return ThreadPoolExecutor(cores, thread_name_prefix="shardmill-core")
