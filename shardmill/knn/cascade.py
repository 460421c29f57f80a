"""The fast search: screen, re-rank and prove; what one screen can't prove goes to a finer one."""

import mmap
import os
import threading
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Protocol

import numpy as np
from threadpoolctl import threadpool_limits

from shardmill.errors import ShardmillError
from shardmill.knn import cpu, plain, rows
from shardmill.knn.codes import WIDEST_INT8, Screen
from shardmill.knn.copies import without_surplus_copies
from shardmill.knn.job import Frame, Neighbors, Progress, SearchJob
from shardmill.knn.multiply import best_instruction_set
from shardmill.samples.blocks import blocks

# Codes may take this much, beyond one byte for each value of the base rows.
CODE_BYTES = 384 << 20
# A job this large first tries a screen on a few queries. The share that is proven decides how long the
# candidate lists must be, or that the screen is too coarse for this data.
PILOT_FROM = 4096
_PILOT_QUERIES = 96
_NEARLY_ALL = 0.97
_ENOUGH = 0.6
_LONG_LIST = 8
_MANY_UNPROVEN = 256
# Each search takes every core, and changes the process's BLAS thread count while it does.
_one_search = threading.RLock()


class Index(Protocol):
    def search(self, job: SearchJob, capacity: int, progress: Progress, *, guess: bool = True) -> np.ndarray:
        """Improve the answers from lists of `capacity` candidates, and return which are proven."""


@dataclass(frozen=True)
class Backend:
    """Screens from coarse to fine, what holds their codes, and how many bytes of them it has room for."""

    screens: Sequence[Screen]
    index: Callable[[SearchJob, Screen, Frame], Index]
    room: float = float("inf")


def backend(width: int, gpus: Sequence[str]) -> Backend:
    if gpus:
        from shardmill.knn import cuda

        if screens := cuda.proven_screens(gpus, width):
            return Backend(screens, partial(cuda.TorchIndex, gpus), len(gpus) * min(map(cuda.room, gpus)))
        raise ShardmillError(
            f"The search failed its self-test on {', '.join(gpus)}; check that the GPU has free memory "
            "and that torch supports it, or use the device cpu."
        )
    isa, int8 = best_instruction_set(), width <= WIDEST_INT8
    return Backend(
        [Screen.packed(width, isa), Screen(width)] if isa and int8 else [Screen(width)], cpu.CpuIndex
    )


class _Meter:
    """Progress through stages of which any may be the last: each gets most of what is left."""

    def __init__(self, report: Progress) -> None:
        self.report, self.done = report, 0.0

    def stage(self, share: float) -> Progress:
        start, span = self.done, share * (1 - self.done)

        def advance(fraction: float) -> None:
            self.done = max(self.done, float(start + span * fraction))
            self.report(self.done)

        return advance


def improve(job: SearchJob, on: Backend, progress: Progress) -> None:
    meter = _Meter(progress)
    with _one_search:
        for screen in on.screens:
            segments = blocks(len(job.base_rows), _segment_rows(job, screen, on.room))
            proven = np.ones(len(job.slots), bool)
            with nullcontext() if screen.packing else threadpool_limits(1, "blas"):
                for number, segment in enumerate(segments):
                    report = meter.stage(1 / (len(segments) - number + 0.03))
                    proven[proven] = _screen(job.asking(proven).among(segment), screen, on, report)
                    if not proven.any():
                        break
            job = job.asking(~proven)
            if len(job.slots) == 0:
                return
            if len(job.slots) >= _MANY_UNPROVEN:
                job = without_surplus_copies(job)
        plain.improve(job, rows.measure, meter.stage(1))


def _screen(job: SearchJob, screen: Screen, on: Backend, progress: Progress) -> np.ndarray:
    count = len(job.base_rows)
    mutual = job.queries is job.base and np.array_equal(job.query_rows, job.base_rows)
    order = np.random.default_rng(0).permutation(count)
    job = job.among(order)
    index = on.index(job, screen, Frame.around(job.base, job.base_rows))
    # A list that holds every row has room to spare, so it is never closed.
    whole = count + count // 8 + 8
    short, capacity = (min(length, whole) for length in (4 * job.k + 48, 12 * job.k + 96))
    if len(job.slots) >= PILOT_FROM and count >= PILOT_FROM:
        if _pilot(job, index, short) >= _NEARLY_ALL:
            capacity = short
        elif _pilot(job, index, capacity) < _ENOUGH:
            return np.zeros(len(job.slots), bool)

    affordable = (cpu.LIST_BYTES // count + cpu.LIST_BYTES_A_ROW) // 8
    if mutual and isinstance(index, cpu.CpuIndex) and affordable >= min(capacity, 4 * job.k):
        proven = np.empty(count, bool)
        proven[order] = index.search_self(job.asking(order), min(capacity, affordable), progress)
    else:
        proven = index.search(job, capacity, progress)
    # A wrong guess or a full list is cheaper to fix with the codes at hand than with finer ones.
    if 0 < np.count_nonzero(~proven) <= max(_MANY_UNPROVEN, len(proven) * (1 - _ENOUGH)):
        longer = min(_LONG_LIST * capacity, whole)
        proven[~proven] = index.search(job.asking(~proven), longer, lambda _: progress(1), guess=False)
    return proven


def _pilot(job: SearchJob, index: Index, capacity: int) -> float:
    sample = job.asking(np.linspace(0, len(job.slots) - 1, _PILOT_QUERIES, dtype=np.int64))
    scratch = Neighbors(*(array[sample.slots] for array in job.found))
    trial = replace(sample, found=scratch, slots=np.arange(_PILOT_QUERIES))
    return float(index.search(trial, capacity, lambda _: None).mean())


def _segment_rows(job: SearchJob, screen: Screen, room: float) -> int:
    """How many base rows to search at a time."""
    data = job.base.data
    most = min(CODE_BYTES + len(job.base_rows) * (data.shape[1] + 64), room) // screen.row_bytes
    if _is_mapped(data) and hasattr(os, "sysconf"):
        # Re-ranking reads rows at random, so a segment of a file must fit in the page cache.
        memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        most = min(most, memory // 3 // (data.shape[1] * data.itemsize))
    return max(1, int(most))


def _is_mapped(array: object) -> bool:
    while isinstance(array, np.ndarray):
        array = array.base
    return isinstance(array, mmap.mmap)
