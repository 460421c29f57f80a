"""Arithmetic on feature vectors whose result does not depend on the number of threads."""

import os
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import numpy as np
from threadpoolctl import ThreadpoolController

Item = TypeVar("Item")
Result = TypeVar("Result")

# NumPy holds the interpreter's lock between calls, so more threads than this only wait for it.
_MOST_THREADS = 8


def in_threads(work: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
    """Map on the threads that BLAS would have used. Each product then sums in one fixed order."""
    blas = ThreadpoolController().select(user_api="blas")
    threads = min((library["num_threads"] for library in blas.info()), default=os.cpu_count() or 1)
    with blas.limit(limits=1):
        pool = ThreadPoolExecutor(min(threads, _MOST_THREADS))
        try:
            return list(pool.map(work, items))
        finally:
            pool.shutdown(cancel_futures=True)


def blocks(count: int, size: int) -> list[slice]:
    return [slice(start, min(start + size, count)) for start in range(0, count, size)]


def unit_rows(vectors: np.ndarray) -> np.ndarray:
    lengths = np.sqrt(np.einsum("ij,ij->i", vectors, vectors))
    return vectors / np.maximum(lengths, 1e-30)[:, None]


def spread(count: int, most: int) -> np.ndarray:
    """At most so many of the numbers below `count`, ascending: a seeded sample, so no period in the data shows."""
    if count <= most:
        return np.arange(count)
    return np.sort(np.random.default_rng(0).choice(count, most, replace=False))
