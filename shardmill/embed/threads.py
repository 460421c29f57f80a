"""One thread a core for the whole process, however many parts are embedded at once."""

import functools
import itertools
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from typing import TypeVar

from shardmill.cores import core_count

Item = TypeVar("Item")
Result = TypeVar("Result")


def in_batches(items: Iterable[Item], size: int) -> Iterator[list[Item]]:
    remaining = iter(items)
    return iter(lambda: list(itertools.islice(remaining, size)), [])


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


def map_on_cores(work: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
    cores = core_count()
    return map_ahead(_pool(os.getpid(), cores), work, items, ahead=4 * cores)


@functools.cache
def _pool(process: int, cores: int) -> Executor:
    """Keyed by process, because threads don't survive a fork."""
    return ThreadPoolExecutor(cores, thread_name_prefix="shardmill-embed")
