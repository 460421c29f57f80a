"""The processes that turn records into pixels. They hold nothing of the dataset: each job says all."""

import contextlib
import functools
import math
import os
from collections.abc import Iterator
from itertools import cycle, islice, tee
from typing import Any, NamedTuple

import numpy as np
import torch

from shardmill.errors import DamagedError, ShardmillError
from shardmill.images import ImageError, decode
from shardmill.images.deep import with_levels
from shardmill.loaders.masks import Outlines, mask_in_view, whole_view
from shardmill.loaders.pool import JOBS_A_WORKER, Pool, WorkerDiedError, process_context
from shardmill.loaders.reading import Reader, Record
from shardmill.loaders.rendering import draw, prepare
from shardmill.loaders.transforms import (
    Transform,
    apply_transform,
    collate,
    generators_restored,
    seed_generators,
)
from shardmill.loaders.views import View

_NAMED_SAMPLES = 8
# Decoding empties the CPU's caches, so Python is several times as fast at preparing some images in a row.
_PREPARED_BYTES = 1 << 20


class DecodeJob(NamedTuple):
    images: list[Record]
    features: list[Record]
    sizes: list[list[int]]
    views: list[list[int]]
    seeds: list[int]
    # These two are empty where no sample has any.
    levels: list[list[float | None]]
    masks: list[Record | Outlines | None]
    ignore_index: int
    shape: tuple[int, int]

    def pixels_in(self, slot: torch.Tensor) -> np.ndarray:
        shape = (len(self.images), 3, *self.shape)
        return slot.numpy()[: math.prod(shape)].reshape(shape)


class Decoded(NamedTuple):
    """`pixels` is uint8 NCHW, and lasts until the next job is asked for. A transform gives `own` instead."""

    pixels: np.ndarray | None
    own: Any
    features: np.ndarray | None
    masks: list[np.ndarray]


@contextlib.contextmanager
def decoding(record: Record) -> Iterator[None]:
    try:
        yield
    except ImageError as error:
        raise _undecodable(record, error) from error


def _undecodable(record: Record, error: ImageError) -> DamagedError:
    return DamagedError(record.piece.uri, f"holds sample {record.id}, which {error}.")


@functools.cache
def _keep_freed_memory() -> None:
    """After freeing a block of up to 32 MB, glibc keeps smaller ones for reuse.

    Each picture's buffers would otherwise cost page faults, which can take longer than its resizing.
    """
    np.empty(30 << 20, np.uint8)


class _Decoder:
    def __init__(
        self, reader: Reader, transform: Transform | None, slots: torch.Tensor, in_worker: bool
    ) -> None:
        self.reader = reader
        self.transform = transform
        self.slots = slots.share_memory_() if in_worker else slots
        self.in_worker = in_worker

    def __call__(self, task: tuple[int, DecodeJob]) -> tuple[Any, np.ndarray | None, list[np.ndarray]]:
        slot, job = task
        vectors = [np.frombuffer(self.reader.read(record), "<f4") for record in job.features]
        features = np.stack(vectors) if vectors else None
        if self.transform is not None:
            return self._transformed(job, self.transform), features, self._masks(job)
        _keep_freed_memory()
        self._render(job, job.pixels_in(self.slots[slot]))
        return None, features, self._masks(job)

    def _render(self, job: DecodeJob, pixels: np.ndarray) -> None:
        images = map(prepare, self._images(job), job.sizes, map(View._make, job.views))
        waiting = zip(job.images, images, pixels, strict=True)
        count = max(1, _PREPARED_BYTES * len(pixels) // sum(record.length for record in job.images))
        while prepared := list(islice(waiting, count)):
            for record, image, out in prepared:
                try:
                    draw(image, out)
                except ImageError as error:
                    raise _undecodable(record, error) from error

    def _images(self, job: DecodeJob) -> Iterator[bytes]:
        images = map(self.reader.read, job.images)
        return map(with_levels, images, *job.levels) if job.levels else images

    def _masks(self, job: DecodeJob) -> list[np.ndarray]:
        masks = []
        for record, source, size, view in zip(job.images, job.masks, job.sizes, job.views, strict=False):
            frame = job.shape if self.transform is None else size[::-1]
            shown = View(*view) if self.transform is None else whole_view(*size)
            content = self.reader.read(source) if isinstance(source, Record) else source
            with decoding(record):
                masks.append(mask_in_view(content, shown, (frame[0], frame[1]), job.ignore_index))
        return masks

    def _transformed(self, job: DecodeJob, transform: Transform) -> Any:
        results = []
        with generators_restored():
            for record, data, seed in zip(job.images, self._images(job), job.seeds, strict=True):
                with decoding(record):
                    picture = decode(data)
                seed_generators(seed)
                results.append(apply_transform(transform, picture, sample=record.id))
        return collate(results, shared=self.in_worker)


def unchanged(result: Any) -> Any:
    """A `collate_fn` for what is a batch already."""
    return result


class Workers:
    """Processes that write pixels into a ring of shared slots instead of new tensors."""

    def __init__(
        self, reader: Reader, transform: Transform | None, slot_size: int, count: int, context: Any
    ) -> None:
        self._reader, self._transform, self._count = reader, transform, count
        self._context = process_context(context)
        # One slot more than the jobs in flight, for the batch that is being handed over.
        self._shape = (JOBS_A_WORKER * count + 1, slot_size if transform is None else 0)
        # By process: ranks that were forked or spawned from one loader must not share slots.
        self._started: dict[int, tuple[Pool, torch.Tensor]] = {}

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_started": {}}

    def run(self, jobs: Iterator[DecodeJob]) -> Iterator[Decoded]:
        """Do the jobs in order. A new run ends the one before it."""
        if os.getpid() not in self._started:
            self._started[os.getpid()] = self._start()
        pool, slots = self._started[os.getpid()]
        tasks, sent = tee(zip(cycle(range(len(slots))), jobs))
        try:
            for result, (slot, job) in zip(pool.map(tasks), sent, strict=True):
                yield Decoded(job.pixels_in(slots[slot]) if self._transform is None else None, *result)
        except WorkerDiedError as error:
            ids = [record.id for _, job in error.tasks for record in job.images]
            raise ShardmillError(
                f"{error} Its samples were {', '.join(ids[:_NAMED_SAMPLES])}"
                f"{' and more' * (len(ids) > _NAMED_SAMPLES)}. If memory is short, lower batch_size or "
                "num_workers; num_workers=0 shows a crash in a transform."
            ) from None

    def _start(self) -> tuple[Pool, torch.Tensor]:
        slots = torch.empty(self._shape, dtype=torch.uint8, device="cpu")
        decoder = _Decoder(self._reader, self._transform, slots, in_worker=bool(self._count))
        return Pool(decoder, self._count, self._context), slots
