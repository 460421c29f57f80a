"""The processes that turn records into pixels. They hold nothing of the dataset: each job says all."""

import contextlib
import os
import random
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.data import DataLoader, Dataset, default_collate

from shardmill.errors import DamagedError, ShardmillError
from shardmill.images import ImageError, decode
from shardmill.loaders.reading import Reader, Record
from shardmill.loaders.resizing import resize_kernel
from shardmill.loaders.views import render

Transform = Callable[[Image.Image], Any]

_JOBS_A_WORKER = 2


class Job(NamedTuple):
    images: list[Record]
    features: list[Record]
    sizes: list[list[int]]
    views: list[list[int]]
    seeds: list[int]


class Decoded(NamedTuple):
    """`pixels` is uint8 NCHW, and lasts until the next job is asked for. A transform gives `own` instead."""

    pixels: np.ndarray | None
    own: Any
    features: np.ndarray | None


@contextlib.contextmanager
def decoding(record: Record) -> Iterator[None]:
    try:
        yield
    except ImageError as error:
        raise DamagedError(record.piece.uri, f"holds sample {record.id}, which {error}.") from error


class _Decoder(Dataset):
    def __init__(self, reader: Reader, transform: Transform | None, slots: torch.Tensor) -> None:
        self.reader = reader
        self.transform = transform
        self.slots = slots

    def __getitem__(self, task: tuple[int, Job]) -> tuple[Any, np.ndarray | None] | ShardmillError:
        slot, job = task
        try:
            vectors = [np.frombuffer(self.reader.read(record), "<f4") for record in job.features]
            features = np.stack(vectors) if vectors else None
            if self.transform is not None:
                return self._transformed(job, self.transform), features
            for record, size, view, out in zip(
                job.images, job.sizes, job.views, self.slots[slot].numpy(), strict=False
            ):
                with decoding(record):
                    render(self.reader.read(record), size, view, out)
        except ShardmillError as error:
            # If raised here, it would reach the caller as a RuntimeError around a traceback.
            return error
        return None, features

    def _transformed(self, job: Job, transform: Transform) -> Any:
        results = []
        with _generators_restored():
            for record, seed in zip(job.images, job.seeds, strict=True):
                with decoding(record):
                    picture = decode(self.reader.read(record))
                random.seed(seed)
                np.random.seed(seed % 2**32)
                torch.default_generator.manual_seed(seed)
                results.append(tree_map_only(Image.Image, _to_tensor, transform(picture)))
        shapes = {tuple(getattr(leaf, "shape", None) for leaf in tree_leaves(result)) for result in results}
        return results if len(shapes) > 1 else default_collate(results)


def _to_tensor(picture: Image.Image) -> torch.Tensor:
    return torch.from_numpy(np.atleast_3d(np.array(picture))).permute(2, 0, 1)


@contextlib.contextmanager
def _generators_restored() -> Iterator[None]:
    """Without workers, a transform shares the global generators with the training loop."""
    states = random.getstate(), np.random.get_state(), torch.get_rng_state()
    try:
        yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])
        torch.set_rng_state(states[2])


class _Tasks:
    """The sampler of a DataLoader that outlives an epoch."""

    current: Iterator[tuple[int, Job]]

    def __iter__(self) -> Iterator[tuple[int, Job]]:
        return self.current


def unchanged(result: Any) -> Any:
    """A `collate_fn` for what is a batch already."""
    return result


class Workers:
    """A DataLoader's processes, which write pixels into a ring of shared slots instead of new tensors."""

    def __init__(
        self, reader: Reader, transform: Transform | None, shape: tuple[int, ...], count: int, context: Any
    ) -> None:
        self._reader, self._transform, self._count, self._context = reader, transform, count, context
        # One slot more than the jobs in flight, for the batch that is being handed over.
        self._shape = (_JOBS_A_WORKER * count + 1, *(shape if transform is None else (0,)))
        # By process: ranks that were forked or spawned from one loader must not share slots.
        self._started: dict[int, tuple[DataLoader, _Tasks, torch.Tensor]] = {}

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_started": {}}

    def run(self, jobs: Iterator[Job]) -> Iterator[Decoded]:
        """Do the jobs in order. A new run ends the one before it."""
        if os.getpid() not in self._started:
            self._started[os.getpid()] = self._start()
        loader, tasks, slots = self._started[os.getpid()]
        ring = len(slots)
        tasks.current = ((number % ring, job) for number, job in enumerate(jobs))
        for number, result in enumerate(loader):
            if isinstance(result, ShardmillError):
                raise result
            yield Decoded(slots[number % ring].numpy() if self._transform is None else None, *result)

    def _start(self) -> tuple[DataLoader, _Tasks, torch.Tensor]:
        if self._transform is None:
            resize_kernel()  # forked workers inherit it
        tasks, slots = _Tasks(), torch.empty(self._shape, dtype=torch.uint8, device="cpu")
        loader = DataLoader(
            _Decoder(self._reader, self._transform, slots.share_memory_() if self._count else slots),
            batch_size=None,
            sampler=tasks,
            num_workers=self._count,
            collate_fn=unchanged,
            multiprocessing_context=self._context if self._count else None,
            # Its own, so that starting an epoch draws nothing from the global one.
            generator=torch.Generator(),
            prefetch_factor=_JOBS_A_WORKER if self._count else None,
            persistent_workers=bool(self._count),
        )
        return loader, tasks, slots
