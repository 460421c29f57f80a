"""The processes that turn records into pixels. They hold nothing of the dataset: each job says all."""

import contextlib
import os
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from shardmill.errors import DamagedError, ShardmillError
from shardmill.images import ImageError, decode
from shardmill.loaders.pool import JOBS_A_WORKER, Pool, WorkerDiedError, process_context
from shardmill.loaders.reading import Reader, Record
from shardmill.loaders.transforms import (
    Transform,
    apply_transform,
    collate,
    generators_restored,
    seed_generators,
)
from shardmill.loaders.views import render

_NAMED_SAMPLES = 8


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


class _Decoder:
    def __init__(
        self, reader: Reader, transform: Transform | None, slots: torch.Tensor, in_worker: bool
    ) -> None:
        self.reader = reader
        self.transform = transform
        self.slots = slots.share_memory_() if in_worker else slots
        self.in_worker = in_worker

    def __call__(self, task: tuple[int, Job]) -> tuple[Any, np.ndarray | None]:
        slot, job = task
        vectors = [np.frombuffer(self.reader.read(record), "<f4") for record in job.features]
        features = np.stack(vectors) if vectors else None
        if self.transform is not None:
            return self._transformed(job, self.transform), features
        for record, size, view, out in zip(
            job.images, job.sizes, job.views, self.slots[slot].numpy(), strict=False
        ):
            with decoding(record):
                render(self.reader.read(record), size, view, out)
        return None, features

    def _transformed(self, job: Job, transform: Transform) -> Any:
        results = []
        with generators_restored():
            for record, seed in zip(job.images, job.seeds, strict=True):
                with decoding(record):
                    picture = decode(self.reader.read(record))
                seed_generators(seed)
                results.append(apply_transform(transform, picture, sample=record.id))
        return collate(results, shared=self.in_worker)


def unchanged(result: Any) -> Any:
    """A `collate_fn` for what is a batch already."""
    return result


class Workers:
    """Processes that write pixels into a ring of shared slots instead of new tensors."""

    def __init__(
        self, reader: Reader, transform: Transform | None, shape: tuple[int, ...], count: int, context: Any
    ) -> None:
        self._reader, self._transform, self._count = reader, transform, count
        self._context = process_context(context)
        # One slot more than the jobs in flight, for the batch that is being handed over.
        self._shape = (JOBS_A_WORKER * count + 1, *(shape if transform is None else (0,)))
        # By process: ranks that were forked or spawned from one loader must not share slots.
        self._started: dict[int, tuple[Pool, torch.Tensor]] = {}

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_started": {}}

    def run(self, jobs: Iterator[Job]) -> Iterator[Decoded]:
        """Do the jobs in order. A new run ends the one before it."""
        if os.getpid() not in self._started:
            self._started[os.getpid()] = self._start()
        pool, slots = self._started[os.getpid()]
        ring = len(slots)
        try:
            for number, result in enumerate(pool.map((n % ring, job) for n, job in enumerate(jobs))):
                yield Decoded(slots[number % ring].numpy() if self._transform is None else None, *result)
        except WorkerDiedError as error:
            ids = [record.id for _, job in error.tasks for record in job.images]
            raise ShardmillError(
                f"{error} Its samples were {', '.join(ids[:_NAMED_SAMPLES])}"
                f"{' and more' * (len(ids) > _NAMED_SAMPLES)}. If memory is short, lower batch_size or "
                "num_workers; num_workers=0 shows a crash in a transform."
            ) from None

    def _start(self) -> tuple[Pool, torch.Tensor]:
        if self._transform is None:
            from shardmill.loaders.resizing import resize_kernel

            resize_kernel()  # forked workers inherit it
        slots = torch.empty(self._shape, dtype=torch.uint8, device="cpu")
        decoder = _Decoder(self._reader, self._transform, slots, in_worker=bool(self._count))
        return Pool(decoder, self._count, self._context), slots
