"""From a configuration to loaders."""

import functools
import random
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from shardmill import loaders
from shardmill.compat.detection.batches import Batch, BatchCollator, ImageList, Shape, pad
from shardmill.compat.detection.boxes import BoxList
from shardmill.compat.detection.buffers import Buffers
from shardmill.compat.detection.config import count_option, option
from shardmill.compat.detection.datasets import COCODataset
from shardmill.compat.detection.samplers import (
    DistributedSampler,
    make_batch_data_sampler,
    make_data_sampler,
    world,
)
from shardmill.compat.detection.transforms import Transform, build_transforms
from shardmill.compat.whole_batches import WholeBatchLoader
from shardmill.errors import InputError


class _Registry(dict[str, Callable[..., Any]]):
    def register(self, name: str, function: Callable[..., Any] | None = None) -> Any:
        """Add a function that makes loaders, by a call or as a decorator."""
        if function is None:
            return functools.partial(self.register, name)
        self[name] = function
        return function


DATASETS = _Registry()


def make_data_loader(
    cfg: Any,
    is_train: bool = True,
    is_distributed: bool = False,
    start_iter: int = 0,
    random_number_generator: Any = None,
    shapes: Sequence[Shape] | None = None,
) -> Any:
    """The loader and the iterations in an epoch or, for evaluation, a list of loaders.

    `cfg.INPUT.DATALOADER` names the entry of DATASETS that makes them.
    """
    name = option(cfg, "INPUT.DATALOADER")
    if name not in DATASETS:
        raise InputError(
            f"INPUT.DATALOADER is {name!r}; register it, or choose one of {', '.join(DATASETS)}."
        )
    return DATASETS[name](
        cfg,
        is_train=is_train,
        is_distributed=is_distributed,
        start_iter=start_iter,
        random_number_generator=random_number_generator,
        shapes=shapes,
    )


@DATASETS.register("COCO")
def make_coco_dataloader(
    cfg: Any,
    is_train: bool = True,
    is_distributed: bool = False,
    start_iter: int = 0,
    random_number_generator: Any = None,
    shapes: Sequence[Shape] | None = None,
) -> Any:
    """Loaders of one folder of images and its JSON file, or of one shardmill dataset."""
    rank, ranks = world()
    name = "SOLVER.IMS_PER_BATCH" if is_train else "TEST.IMS_PER_BATCH"
    batch_size = count_option(cfg, name)
    if batch_size % ranks:
        raise InputError(
            f"{name} is {batch_size}, which {ranks} ranks can't share; use a multiple of {ranks}."
        )
    stage = "TRAIN" if is_train else "VAL"
    annotations, root = (option(cfg, f"INPUT.{stage}_{kind}_DIR") for kind in ("ANNO", "INPUT"))
    dataset = COCODataset(annotations, root, is_train, build_transforms(cfg, is_train))
    if is_distributed and not is_train:
        sampler: Any = DistributedSampler(dataset, ranks, rank, shuffle=False, pad=False)
    else:
        sampler = make_data_sampler(dataset, is_train, is_distributed)
    bins = [1] if option(cfg, "DATALOADER.ASPECT_RATIO_GROUPING") else []
    iterations = count_option(cfg, "SOLVER.MAX_ITER", 0) if is_train else None
    loader = _DetectionLoader(
        dataset,
        batch_sampler=make_batch_data_sampler(
            dataset, sampler, bins, batch_size // ranks, iterations, start_iter, random_number_generator
        ),
        collate_fn=BatchCollator(count_option(cfg, "DATALOADER.SIZE_DIVISIBILITY", 0), shapes),
        num_workers=count_option(cfg, "DATALOADER.NUM_WORKERS", 0) if is_train else 0,
        pin_memory=torch.cuda.is_available(),
    )
    return (loader, -(-len(dataset) // batch_size)) if is_train else [loader]


class _DetectionLoader(WholeBatchLoader):
    def plan(self) -> tuple[Callable[..., Batch], Iterable[tuple]]:
        # Sizes and flips follow from the rank and the iteration, so a resumed run repeats them too.
        rank, first = world()[0], getattr(self.batch_sampler, "start_iter", 0)
        batches: Any = self.batch_sampler
        jobs = ((indices, f"{rank} {iteration}") for iteration, indices in enumerate(batches, first))
        return functools.partial(_make_batch, self.dataset, self.collate_fn, Buffers()), jobs


def _make_batch(dataset: Any, collate: Any, buffers: Buffers, indices: list[int], seed: str) -> Batch:
    transform = dataset.transforms
    if not isinstance(transform, Transform) or not isinstance(collate, BatchCollator):
        return collate([dataset[index] for index in indices])  # the caller has put in their own
    chance = random.Random(seed)
    pictures, targets = zip(*dataset.load(indices), strict=True)
    targets, flips = zip(*(transform.choose(target, chance) for target in targets), strict=True)
    sizes = [target.size[::-1] for target in targets]
    loan = buffers.lend(collate.shape(sizes), transform.dtype)
    for picture, flipped, place in zip(pictures, flips, pad(loan.to_fill(), sizes), strict=True):
        transform.draw(picture, flipped, place)
    return ImageList(loan.hand_over(), sizes), targets, tuple(indices)


class Prefetcher:
    """One pass of images and targets on `device`, copying the next batch while one is in use."""

    def __init__(self, data_loader: Iterable[Batch], device: str | int | torch.device) -> None:
        self._loader = loaders.Prefetcher(data_loader, device)
        self._batches = iter(self._loader)

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> "Prefetcher":
        return self

    def __next__(self) -> tuple[ImageList, list[BoxList]]:
        images, targets, _ = next(self._batches)
        return images, list(targets)
