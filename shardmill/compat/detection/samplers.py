"""Which images each rank gets at each iteration: an order, grouped into batches, pass after pass."""

import copy
from collections.abc import Iterable, Iterator, Sequence, Sized
from typing import Any

import numpy as np
import torch
from torch.utils.data import BatchSampler, RandomSampler, Sampler, SequentialSampler

from shardmill.errors import InputError
from shardmill.loaders.options import whole_number
from shardmill.loaders.ranks import rank_and_world


def world() -> tuple[int, int]:
    """This process's rank, and the number of ranks."""
    return rank_and_world(None, None)


class EpochRandomSampler(RandomSampler):
    """Seeded by the epoch value once it has one, so that a resumed run can find its place."""

    def set_epoch(self, epoch: int) -> None:
        # Ranks that don't share out the data must still not all see the same batches.
        rank, ranks = world()
        self.generator = torch.Generator().manual_seed(epoch * ranks + rank)


class DistributedSampler(Sampler[int]):
    """A rank's contiguous block of an order. With `pad`, the order repeats until the blocks are equal."""

    def __init__(self, dataset: Sized, num_replicas: int, rank: int, shuffle: bool, pad: bool = True) -> None:
        self.count = len(dataset)
        self.num_replicas = num_replicas
        self.rank = rank
        self.shuffle = shuffle
        self.pad = pad
        self.epoch = 0

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    def _block(self) -> np.ndarray:
        total = self.count + (-self.count % self.num_replicas if self.pad else 0)
        return np.array_split(np.arange(total), self.num_replicas)[self.rank] % max(self.count, 1)

    def __len__(self) -> int:
        return len(self._block())

    def __iter__(self) -> Iterator[int]:
        if not self.shuffle:
            return iter(self._block().tolist())
        order = torch.randperm(self.count, generator=torch.Generator().manual_seed(self.epoch))
        return iter(order[self._block()].tolist())


class GroupedBatchSampler(Sampler[list[int]]):
    """Batches within groups, each in the sampled order, and sorted by their first members."""

    def __init__(self, sampler: Iterable[int], group_ids: np.ndarray, batch_size: int) -> None:
        self.sampler = sampler
        self.group_ids = group_ids
        self.batch_size = batch_size

    def __len__(self) -> int:
        sizes = np.bincount(self.group_ids[np.fromiter(self.sampler, np.int64)])
        return int(np.ceil(sizes / self.batch_size).sum())

    def __iter__(self) -> Iterator[list[int]]:
        order = list(map(int, self.sampler))
        batches: list[list[int]] = []
        filling: dict[int, list[int]] = {}
        for index, group in zip(order, self.group_ids[order].tolist(), strict=True):
            if group not in filling or len(filling[group]) == self.batch_size:
                filling[group] = []
                batches.append(filling[group])
            filling[group].append(index)
        return iter(batches)


class IterationBasedBatchSampler(Sampler[list[int]]):
    """Batches `start_iter` to `num_iterations` of an endless run of passes.

    Grouping can give ranks different numbers of batches in a pass. All of them therefore take the epoch
    values of rank 0, and so share out each pass without overlap.
    """

    def __init__(self, batch_sampler: Any, num_iterations: int, start_iter: int, generator: Any) -> None:
        self.batch_sampler = batch_sampler
        self.num_iterations = num_iterations
        self.start_iter = start_iter
        self._generator = generator
        self._epochs: list[int] = []

    def __len__(self) -> int:
        return max(self.num_iterations - self.start_iter, 0)

    def __iter__(self) -> Iterator[list[int]]:
        iteration = passes = 0
        while len(self) and iteration < self.num_iterations:
            epoch = self._epoch(passes)
            count = len(_at_epoch(self.batch_sampler, epoch))
            if not count:
                raise InputError("The sampler gives no images, so there is nothing to train on.")
            if iteration + count > self.start_iter:
                batches = list(_at_epoch(self.batch_sampler, epoch))
                count = len(batches)  # A caller's sampler may draw other images than it did for the count.
                yield from batches[max(self.start_iter - iteration, 0) : self.num_iterations - iteration]
            iteration, passes = iteration + count, passes + 1

    def _epoch(self, number: int) -> int:
        if number == len(self._epochs):
            if self._generator is not None:
                self._epochs.append(int(self._generator.randint(0, 2**32 - 1)))
            elif number:
                self._epochs.append(
                    self._epochs[-1] + len(_at_epoch(self._on_first_rank(), self._epochs[-1]))
                )
            else:
                self._epochs.append(0)
        return self._epochs[number]

    def _on_first_rank(self) -> Any:
        if not getattr(self.batch_sampler.sampler, "rank", 0):
            return self.batch_sampler
        first = copy.copy(self.batch_sampler)
        first.sampler = copy.copy(first.sampler)
        first.sampler.rank = 0
        return first


def _at_epoch(batch_sampler: Any, epoch: int) -> Any:
    if hasattr(batch_sampler.sampler, "set_epoch"):
        batch_sampler.sampler.set_epoch(epoch)
    return batch_sampler


def make_data_sampler(dataset: Any, shuffle: bool, distributed: bool) -> Sampler[int]:
    """The order of one pass. When distributed, each rank of torch.distributed gets an equal block of it."""
    if distributed:
        rank, ranks = world()
        return DistributedSampler(dataset, ranks, rank, shuffle)
    return EpochRandomSampler(dataset) if shuffle else SequentialSampler(dataset)


def make_batch_data_sampler(
    dataset: Any,
    sampler: Iterable[int],
    aspect_grouping: float | Sequence[float] | None,
    images_per_batch: int,
    num_iters: int | None = None,
    start_iter: int = 0,
    random_number_generator: Any = None,
) -> Any:
    """Batches of one pass or, with `num_iters`, of as many passes as that takes.

    `aspect_grouping` has the values of height / width at which a new group starts.
    """
    images_per_batch = whole_number(images_per_batch, "images_per_batch")
    batches: Any = BatchSampler(sampler, images_per_batch, drop_last=False)
    if aspect_grouping:
        ratios = [info["height"] / info["width"] for info in map(dataset.get_img_info, range(len(dataset)))]
        groups = np.searchsorted(np.sort(np.atleast_1d(aspect_grouping)), ratios, side="right")
        batches = GroupedBatchSampler(sampler, groups, images_per_batch)
    if num_iters is None:
        return batches
    start_iter = whole_number(start_iter, "start_iter", 0)
    return IterationBasedBatchSampler(batches, num_iters, start_iter, random_number_generator)
