"""Which images, at which size, make up each batch."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import torch

from shardmill.compat.whole_batches import WholeBatchLoader

Size = tuple[int, int]  # height, width


class ResolutionLoader(WholeBatchLoader):
    """Each batch comes through the transform of its own size, which travels to the worker with it."""

    # Gives the size of each of so many batches.
    sizes: Callable[[int], list[Size]]
    transform_for: Callable[[Size], Any]

    def plan(self) -> tuple[Callable[..., Any], Iterable[tuple]]:
        sizes = self.sizes(len(self))
        transforms = {size: self.transform_for(size) for size in dict.fromkeys(sizes)}
        jobs = zip(self.batch_sampler or (), sizes, strict=True)
        return functools.partial(_make_batch, self.dataset, transforms, self.collate_fn), jobs


def _make_batch(
    dataset: Any, transforms: dict[Size, Any], collate: Callable, indices: list[int], size: Size
) -> Any:
    own, dataset.transform = getattr(dataset, "transform", None), transforms[size]
    try:
        if getattr(dataset, "__getitems__", None):
            return collate(dataset.__getitems__(indices))
        return collate([dataset[index] for index in indices])
    finally:
        dataset.transform = own


def draw_sizes(candidates: list[Size], epoch: int, count: int) -> list[Size]:
    draws = torch.randint(len(candidates), (count,), generator=torch.Generator().manual_seed(epoch))
    return [candidates[draw] for draw in draws.tolist()]


def evaluation_batches(
    count: int, batch_size: int, rank: int, ranks: int, drop_last: bool
) -> list[list[int]]:
    """A rank's share of a dataset, in order and without padding.

    Training code reduces its meters after every batch, so all ranks need as many batches. A rank that is one
    image short halves a batch, if it has one to halve.
    """
    own = range(rank, count, ranks)
    batches = [list(own[start : start + batch_size]) for start in range(0, len(own), batch_size)]
    if drop_last:
        return batches[: count // ranks // batch_size]
    most = -(-count // (ranks * batch_size))
    if 0 < len(batches) < most and batch_size > 1:
        batches[-1:] = batches[-1][: batch_size // 2], batches[-1][batch_size // 2 :]
    return batches
