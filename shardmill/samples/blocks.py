"""Work on large arrays a block at a time, with a result that does not depend on the number of threads."""

import functools
import mmap
from collections.abc import Callable, Iterable
from typing import TypeVar

import numpy as np
from threadpoolctl import ThreadpoolController

from shardmill.cores import core_count
from shardmill.threads import thread_map

Item = TypeVar("Item")
Result = TypeVar("Result")

# NumPy holds the interpreter's lock between calls, so more threads than this only wait for it.
_MOST_THREADS = 8
_MAPPED_BYTES = 64 << 20
# The most that the kernel maps on either side of a byte that is read.
_AROUND = 2 << 20


def blocks(count: int, size: int) -> list[slice]:
    return [slice(start, min(start + size, count)) for start in range(0, count, size)]


def row_blocks(count: int, width: int, values: int = 1 << 20) -> list[slice]:
    """Slices of `count` rows, each of about `values` values."""
    return blocks(count, max(1, values // width))


def seeded_sample(count: int, most: int) -> np.ndarray:
    """A seeded sample of at most so many of the numbers below `count`, ascending."""
    if count <= most:
        return np.arange(count)
    return np.sort(np.random.default_rng(0).choice(count, most, replace=False))


def in_threads(work: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
    """Map on the threads that BLAS would have used. Each product then sums in one fixed order."""
    threads = min((library["num_threads"] for library in _blas().info()), default=core_count())
    with _blas().limit(limits=1):
        return list(thread_map(work, items, min(threads, _MOST_THREADS)))


@functools.cache
def _blas() -> ThreadpoolController:
    return ThreadpoolController().select(user_api="blas")


def copy_rows(array: np.ndarray, rows: np.ndarray | slice) -> np.ndarray:
    """A copy of these rows. The pages of a read-only map are handed back, or they would stay resident."""
    plain, file = np.asarray(array), array.base
    if isinstance(file, np.memmap) and file.shape == array.shape:  # a plain view of the whole map
        file = file.base
    if not isinstance(file, mmap.mmap) or array.flags.writeable or array.nbytes <= _MAPPED_BYTES:
        return plain[rows].copy() if isinstance(rows, slice) else plain.take(rows, 0)
    wanted = np.arange(*rows.indices(len(array))) if isinstance(rows, slice) else rows
    found = np.empty((len(wanted), *array.shape[1:]), array.dtype)
    header, size = len(file) - array.nbytes, array.strides[0]
    # One row brings the pages around it too, so scattered rows are read a window of the file at a time.
    window = wanted // (_MAPPED_BYTES // size + 1)
    order = np.argsort(window, kind="stable")
    for places in np.split(order, np.flatnonzero(np.diff(window[order])) + 1) if len(order) else ():
        own = wanted[places]
        found[places] = plain.take(own, 0)
        start = max(0, (header + int(own.min()) * size) // _AROUND - 1) * _AROUND
        file.madvise(mmap.MADV_DONTNEED, start, header + (int(own.max()) + 1) * size + _AROUND - start)
    return found
