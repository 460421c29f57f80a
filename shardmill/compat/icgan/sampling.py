"""Class balancing, and the loader that uses it."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, DistributedSampler, Sampler, WeightedRandomSampler

from shardmill.compat.icgan.dataset import InstanceDataset
from shardmill.errors import InputError


def class_weights(
    labels: Sequence[int] | np.ndarray,
    temperature: float | None = None,
    frequencies: Sequence[float] | None = None,
) -> torch.Tensor:
    """Each image's chance of being drawn.

    Classes are equally likely or, with a temperature, in proportion to frequency^(1/temperature).
    `frequencies`, by class, stand in for those of `labels`.
    """
    classes, members, counts = np.unique(labels, return_inverse=True, return_counts=True)
    shares = np.ones(len(classes))
    if temperature is not None:
        if not temperature > 0:
            raise InputError(f"longtail_temperature is {temperature}; it must be above 0.")
        if frequencies is not None and not 0 <= classes[0] <= classes[-1] < len(frequencies):
            raise InputError(
                f"class_probabilities has {len(frequencies)} entries, and the labels run from "
                f"{classes[0]} to {classes[-1]}; give one for each class."
            )
        given = counts if frequencies is None else np.asarray(frequencies)[classes]
        shares = (given / given.max()) ** (1 / temperature)
    return torch.from_numpy((shares / shares.sum() / counts)[members])


class _WeightedDistributedSampler(DistributedSampler):
    """Shares out weighted draws, seeded by the epoch, in place of a permutation."""

    def __init__(self, dataset: InstanceDataset, weights: torch.Tensor, rank: int, world_size: int) -> None:
        super().__init__(dataset, world_size, rank)
        self._count, self._weights = len(dataset), weights

    def __iter__(self) -> Iterator[int]:
        order = _draw(self._count, self._weights, torch.Generator().manual_seed(self.epoch))
        return _share(order, self)


class _CheckpointedSampler(DistributedSampler):
    """Epoch n is the nth draw of one seeded generator. Each pass moves on to the next epoch."""

    def __init__(
        self, dataset: InstanceDataset, weights: torch.Tensor | None, rank: int, world_size: int, seed: int
    ) -> None:
        super().__init__(dataset, world_size, rank, seed=seed)
        self._count, self._weights = len(dataset), weights
        self._generator = torch.Generator().manual_seed(seed)
        self._drawn = 0

    def __iter__(self) -> Iterator[int]:
        if self._drawn > self.epoch:
            self._generator, self._drawn = torch.Generator().manual_seed(self.seed), 0
        for _ in range(self._drawn, self.epoch + 1):
            order = _draw(self._count, self._weights, self._generator)
        self._drawn = self.epoch = self.epoch + 1
        yield from _share(order, self)


def _draw(count: int, weights: torch.Tensor | None, generator: torch.Generator) -> torch.Tensor:
    if weights is None:
        return torch.randperm(count, generator=generator)
    return torch.multinomial(weights, count, replacement=True, generator=generator)


def _share(order: torch.Tensor, sampler: DistributedSampler) -> Iterator[int]:
    return iter(np.resize(order.numpy(), sampler.total_size)[sampler.rank :: sampler.num_replicas].tolist())


def get_dataloader(
    dataset: InstanceDataset,
    batch_size: int = 64,
    num_workers: int = 8,
    shuffle: bool = True,
    pin_memory: bool = True,
    drop_last: bool = True,
    *,
    start_epoch: int = 0,
    use_checkpointable_sampler: bool = False,
    use_balanced_sampler: bool = False,
    custom_distrib_gen: bool = False,
    class_probabilities: Sequence[float] | None = None,
    longtail_temperature: float = 1,
    seed: int = 0,
    rank: int = 0,
    world_size: int = -1,
    **config: Any,
) -> DataLoader:
    """A PyTorch loader over the dataset.

    `use_balanced_sampler` draws as many images as there are, with replacement and with all classes equally
    likely, or with `custom_distrib_gen` at `longtail_temperature`. `use_checkpointable_sampler` makes each
    epoch's order follow from `seed`, beginning at `start_epoch`. Other keywords are ignored.
    """
    weights = None
    if use_balanced_sampler:
        temperature = longtail_temperature if custom_distrib_gen else None
        weights = class_weights(dataset.labels, temperature, class_probabilities)
    distributed = world_size > 0
    sampler: Sampler[int] | None = None
    if use_checkpointable_sampler:
        place = (rank, world_size) if distributed else (0, 1)
        sampler = resumed = _CheckpointedSampler(dataset, weights, *place, seed)
        resumed.set_epoch(start_epoch)
    elif distributed and weights is not None:
        sampler = _WeightedDistributedSampler(dataset, weights, rank, world_size)
    elif distributed:
        sampler = DistributedSampler(dataset, world_size, rank)
    elif weights is not None:
        sampler = WeightedRandomSampler(weights.tolist(), len(dataset))
    return DataLoader(
        dataset,
        batch_size,
        shuffle=shuffle and sampler is None,
        sampler=sampler,
        num_workers=num_workers,
        pin_memory=pin_memory and torch.cuda.is_available(),
        drop_last=drop_last,
    )
