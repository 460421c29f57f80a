"""From steps to batches: the job for each step, and the batch around its pixels."""

import math
import weakref
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from shardmill.loaders.buckets import Shape
from shardmill.loaders.catalog import Catalog
from shardmill.loaders.order import BatchPlan, Order, hashed
from shardmill.loaders.views import Augment, boxes_in_view, choose_views
from shardmill.loaders.workers import Decoded, DecodeJob, Workers

# A step's bucket, and how many samples that has delivered after it.
Reached = tuple[int, int]

_RECYCLED = 3


class Normaliser:
    """uint8 NCHW pixels to `(pixels / 255 - mean) / std`. With `torch.uint8` they stay as they are.

    `largest` is the most values that a batch may have, so that one batch's memory serves any other.
    """

    def __init__(
        self, mean: Sequence[float], std: Sequence[float], dtype: torch.dtype, largest: int = 0
    ) -> None:
        self.dtype, self._largest = dtype, largest
        self._scale = (1 / (255 * np.array(std))).astype(np.float32).reshape(3, 1, 1)
        self._shift = (-np.array(mean) / std).astype(np.float32).reshape(3, 1, 1)
        self._on_device: list[torch.Tensor] = []
        self._lent: deque[tuple[np.ndarray, weakref.ref[np.ndarray]]] = deque(maxlen=_RECYCLED)

    def from_slot(self, pixels: np.ndarray) -> torch.Tensor:
        if self.dtype == torch.uint8:
            return torch.from_numpy(pixels.copy())
        # NumPy, because torch's threads would spin on the cores that the workers need.
        batch = self._floats(pixels.shape)
        for source, target in zip(pixels, batch, strict=True):
            # An image at a time stays in the CPU's cache through all three steps.
            target[:] = source
            target *= self._scale
            target += self._shift
        return torch.from_numpy(batch).to(self.dtype)

    def _floats(self, shape: tuple[int, ...]) -> np.ndarray:
        """The memory of a batch that nothing refers to any more, since new memory costs page faults."""
        size = math.prod(shape)
        for slot, (memory, lent) in enumerate(self._lent):
            if lent() is None and len(memory) >= size:
                del self._lent[slot]
                break
        else:
            memory = np.empty(max(size, self._largest), np.float32)
        # A tensor's storage keeps this view alive, for as long as any tensor or array shares it.
        view = memory[:size].reshape(shape)
        self._lent.append((memory, weakref.ref(view)))
        return view

    def on_device(self, pixels: torch.Tensor) -> torch.Tensor:
        if self.dtype == torch.uint8:
            return pixels
        if not self._on_device:
            self._on_device = [
                torch.from_numpy(values).to(pixels.device) for values in (self._shift, self._scale)
            ]
        return torch.addcmul(self._on_device[0], pixels, self._on_device[1]).to(self.dtype)


@dataclass(frozen=True)
class Batcher:
    """`normaliser` is applied on the CPU. Where a device will do that, it is one that keeps uint8."""

    catalog: Catalog
    workers: Workers
    # These two are by bucket.
    shapes: Sequence[Shape]
    augments: Sequence[Augment | None]
    normaliser: Normaliser
    pad: bool

    def batches(
        self, order: Order, steps: Iterator[BatchPlan], seed: int, epoch: int
    ) -> Iterator[tuple[dict[str, Any], Reached]]:
        catalog = self.catalog
        under_way: deque[tuple[BatchPlan, np.ndarray, np.ndarray]] = deque()

        def jobs() -> Iterator[DecodeJob]:
            for step in steps:
                rows = order.rows[step.positions]
                shape, augment = self.shapes[step.bucket], self.augments[step.bucket]
                seeds = hashed(order.copies[step.positions] << 40 | catalog.chosen[rows], seed, epoch, 0)
                views = choose_views(catalog.sizes[rows].astype(np.int64), seeds, shape, augment, self.pad)
                under_way.append((step, rows, views))
                features = catalog.records(rows, "features") if "features" in catalog.places else []
                yield DecodeJob(
                    catalog.records(rows),
                    features,
                    catalog.sizes[rows].tolist(),
                    views.tolist(),
                    seeds.tolist(),
                    catalog.levels(rows),
                    catalog.masks(rows),
                    catalog.ignore_index,
                    shape,
                )

        for decoded in self.workers.run(jobs()):
            step, rows, views = under_way.popleft()
            yield self._batch(step, rows, views, decoded), (step.bucket, step.end)

    def _batch(
        self, step: BatchPlan, rows: np.ndarray, views: np.ndarray, decoded: Decoded
    ) -> dict[str, Any]:
        catalog, pixels = self.catalog, decoded.pixels
        batch = {
            "image": decoded.own if pixels is None else self.normaliser.from_slot(pixels),
            "label": torch.from_numpy(catalog.labels[rows]),
            "id": catalog.ids.take(rows).to_pylist(),
            "repeated": torch.full((len(rows),), step.repeated),
            **catalog.notes(rows),
            **catalog.columns.batch(rows),
        }
        if "labels" in batch:
            batch["labels"] = torch.from_numpy(np.stack(batch["labels"]))
        if decoded.features is not None:
            batch["features"] = torch.from_numpy(decoded.features)
        if self.pad and pixels is not None:
            batch["image_box"] = torch.from_numpy(np.hstack([views[:, 6:8], views[:, 6:8] + views[:, 8:]]))
        if decoded.masks and pixels is None:
            batch["mask"] = [torch.from_numpy(mask.astype(np.int64)) for mask in decoded.masks]
        elif decoded.masks:
            batch["mask"] = torch.from_numpy(np.stack(decoded.masks, dtype=np.int64))
        if catalog.has_boxes:
            batch["boxes"], batch["box_labels"] = [], []
            for row, view in zip(rows, views, strict=True):
                boxes, labels = catalog.boxes(row)
                if pixels is not None:
                    boxes, shown = boxes_in_view(boxes, view)
                    boxes, labels = boxes[shown], labels[shown]
                batch["boxes"].append(torch.from_numpy(boxes))
                batch["box_labels"].append(torch.from_numpy(labels))
        return batch
