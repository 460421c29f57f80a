"""Work on large arrays a block at a time, with a result that does not depend on the number of threads."""

import functools
import mmap
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import numpy as np
from threadpoolctl import ThreadpoolController

from shardmill.cores import core_count

Item = TypeVar("Item")
Result = TypeVar("Result")

# NumPy holds the interpreter's lock between calls, so more threads than this only wait for it.
_MOST_THREADS = 8
_MAPPED_BYTES = 64 << 20


def blocks(count: int, size: int) -> list[slice]:
    return [slice(start, min(start + size, count)) for start in range(0, count, size)]


def spread(count: int, most: int) -> np.ndarray:
    """A seeded sample of at most so many of the numbers below `count`, ascending."""
    if count <= most:
        return np.arange(count)
    return np.sort(np.random.default_rng(0).choice(count, most, replace=False))


def in_threads(work: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
    """Map on the threads that BLAS would have used. Each product then sums in one fixed order."""
    threads = min((library["num_threads"] for library in _blas().info()), default=core_count())
    with _blas().limit(limits=1):
        pool = ThreadPoolExecutor(min(threads, _MOST_THREADS))
        try:
            return list(pool.map(work, items))
        finally:
            pool.shutdown(cancel_futures=True)


@functools.cache
def _blas() -> ThreadpoolController:
    return ThreadpoolController().select(user_api="blas")


def copy_rows(array: np.ndarray, rows: np.ndarray | slice) -> np.ndarray:
    """A copy of these rows. The pages of a read-only map are handed back, or they would stay resident."""
    if not isinstance(array.base, mmap.mmap) or array.flags.writeable or array.nbytes <= _MAPPED_BYTES:
        return np.array(array[rows]) if isinstance(rows, slice) else np.asarray(array).take(rows, 0)
    wanted = np.arange(*rows.indices(len(array))) if isinstance(rows, slice) else rows
    found = np.empty((len(wanted), *array.shape[1:]), array.dtype)
    # One row brings the pages around it too, so scattered rows are read a window of the file at a time.
    window = wanted // (_MAPPED_BYTES // array.strides[0] + 1)
    order = np.argsort(window, kind="stable")
    for places in np.split(order, np.flatnonzero(np.diff(window[order])) + 1):
        found[places] = array[wanted[places]]
        array.base.madvise(mmap.MADV_DONTNEED)
    return found
