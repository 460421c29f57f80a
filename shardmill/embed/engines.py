"""What an engine is, and the one that runs on CPU cores."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Protocol, TypeVar

import numpy as np

from shardmill.threads import thread_map

Item = TypeVar("Item")
Pixels = np.ndarray | None


class Engine(Protocol):
    def rows(self, prepare: Callable[[Item], Pixels], items: Iterable[Item]) -> Iterator[np.ndarray | None]:
        """A row for each item in order, or None where `prepare` gives no pixels."""


@dataclass(frozen=True)
class CoreEngine:
    """Each core takes a batch from bytes to vectors alone. Only small pictures come several to a batch."""

    infer: Callable[[np.ndarray], np.ndarray]
    batch: int = 1
    in_torch: bool = False

    def rows(self, prepare: Callable[[Item], Pixels], items: Iterable[Item]) -> Iterator[np.ndarray | None]:
        def run(batch: list[Item]) -> list[np.ndarray | None]:
            pictures = [prepare(item) for item in batch]
            good = [pixels for pixels in pictures if pixels is not None]
            # A short batch is padded: the same shape selects the same kernels, and so the same rounding.
            found = iter(self.infer(np.stack(good + good[:1] * (self.batch - len(good)))) if good else ())
            return [None if pixels is None else next(found) for pixels in pictures]

        return itertools.chain.from_iterable(thread_map(run, in_batches(items, self.batch)))


def in_batches(items: Iterable[Item], size: int) -> Iterator[list[Item]]:
    remaining = iter(items)
    return iter(lambda: list(itertools.islice(remaining, size)), [])
