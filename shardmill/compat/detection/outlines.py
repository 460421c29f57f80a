"""Masks and keypoints. Each keeps all its points in one tensor, which moves in one step."""

import copy
import itertools
import re
from collections.abc import Iterator, Sequence
from typing import Any, Self

import numpy as np
import torch

from shardmill.errors import InputError
from shardmill.extras import require_extra

Size = tuple[int, int]  # width, height
_OTHER_SIDE = {"left": "right", "right": "left"}


def flipped_axis(method: int) -> int:
    if method not in (0, 1):
        raise InputError(f"transpose takes 0 (left to right) or 1 (top to bottom), not {method!r}.")
    return int(method)


def moved(tensor: torch.Tensor, *arguments: Any, **options: Any) -> torch.Tensor:
    """`Tensor.to`, which doesn't wait for a copy from pinned memory."""
    options.setdefault("non_blocking", tensor.is_pinned())
    return tensor.to(*arguments, **options)


def chosen_rows(count: int, item: Any) -> torch.Tensor:
    """The positions that a number, a slice, a mask or a list of positions selects."""
    if isinstance(item, torch.Tensor):
        item = item.cpu().bool() if item.dtype == torch.uint8 else item.cpu()
    return torch.arange(count)[item].reshape(-1)


class _Points:
    def __init__(self, points: torch.Tensor, size: Size) -> None:
        self._points = points
        self.size = size

    def _with(self, points: torch.Tensor, size: Size) -> Self:
        changed = copy.copy(self)
        changed._points, changed.size = points, size
        return changed

    def resize(self, size: Size) -> Self:
        points = self._points.clone()
        points[..., :2] *= points.new_tensor([size[0] / self.size[0], size[1] / self.size[1]])
        return self._with(points, size)

    def transpose(self, method: int) -> Self:
        axis, points = flipped_axis(method), self._points.clone()
        points[..., axis] = self.size[axis] - points[..., axis] - 1
        return self._with(points, self.size)

    def crop(self, box: Sequence[Any]) -> Self:
        left, top, right, bottom = box
        points = self._points.clone()
        points[..., :2] -= points.new_tensor([float(left), float(top)])
        return self._with(points, (max(right - left, 1), max(bottom - top, 1)))

    def to(self, *arguments: Any, **options: Any) -> Self:
        return self._with(moved(self._points, *arguments, **options), self.size)

    def pin_memory(self) -> Self:
        return self._with(self._points.pin_memory(), self.size)


class Polygons(_Points):
    """One object's mask: the union of its polygons."""

    def __init__(self, points: torch.Tensor, corners: list[int], size: Size) -> None:
        super().__init__(points, size)
        self._corners = corners

    @property
    def polygons(self) -> list[torch.Tensor]:
        """Each as x, y, x, y and so on."""
        return [ring.reshape(-1) for ring in self._points.split(self._corners)] if self._corners else []

    def convert(self, mode: str) -> torch.Tensor:
        """The uint8 mask, of shape (height, width)."""
        require_extra("coco", "Drawing a mask")
        from pycocotools import mask as rle

        if mode != "mask":
            raise InputError(f"Polygons convert to 'mask', not to {mode!r}.")
        width, height = map(int, self.size)
        # pycocotools takes four numbers for a box, and fails on fewer.
        rings = [ring.tolist() for ring in self.polygons if len(ring) >= 6]
        if not rings:
            return torch.zeros(height, width, dtype=torch.uint8)
        return torch.from_numpy(rle.decode(rle.merge(rle.frPyObjects(rings, height, width))))


class SegmentationMask(_Points):
    """An image's masks, from a list of polygons for each object. Iterating gives each object's Polygons."""

    def __init__(self, polygons: Sequence[Sequence[Any]], size: Size) -> None:
        rings = [np.asarray(ring, np.float32) for rings in polygons for ring in rings]
        points = np.concatenate([np.empty(0, np.float32), *rings]).reshape(-1, 2)
        super().__init__(torch.from_numpy(points), size)
        self._corners = [[len(ring) // 2 for ring in rings] for rings in polygons]

    @property
    def polygons(self) -> list[Polygons]:
        starts = itertools.accumulate(map(sum, self._corners), initial=0)
        return [
            Polygons(self._points[start:end], corners, self.size)
            for (start, end), corners in zip(itertools.pairwise(starts), self._corners, strict=True)
        ]

    def __len__(self) -> int:
        return len(self._corners)

    def __iter__(self) -> Iterator[Polygons]:
        return iter(self.polygons)

    def __getitem__(self, item: Any) -> Self:
        starts = [0, *itertools.accumulate(map(sum, self._corners))]
        rows = chosen_rows(len(self), item).tolist()
        points = [self._points[starts[row] : starts[row + 1]] for row in rows]
        chosen = self._with(torch.cat([self._points[:0], *points]), self.size)
        chosen._corners = [self._corners[row] for row in rows]
        return chosen


class Keypoints(_Points):
    """`keypoints` is (objects, points, 3): x, y and visibility. A point that isn't marked stays all zero."""

    def __init__(self, keypoints: torch.Tensor, size: Size, names: Sequence[str]) -> None:
        super().__init__(keypoints, size)
        self.names = names

    @property
    def keypoints(self) -> torch.Tensor:
        return self._points

    def crop(self, box: Sequence[Any]) -> Self:
        """A point that falls outside is no longer marked."""
        cropped = super().crop(box)
        xy = cropped.keypoints[..., :2]
        inside = ((xy >= 0) & (xy < xy.new_tensor([float(side) for side in cropped.size]))).all(
            -1, keepdim=True
        )
        return self._with(cropped.keypoints * inside * (self._points[..., 2:] > 0), cropped.size)

    def transpose(self, method: int) -> Self:
        """In a mirror, a left eye is a right eye."""
        places = {name.lower(): place for place, name in enumerate(self.names)}
        mirrored = (
            re.sub("left|right", lambda side: _OTHER_SIDE[side[0]], name.lower()) for name in self.names
        )
        order = [places.get(name, place) for place, name in enumerate(mirrored)]
        points = super().transpose(method).keypoints[:, order]
        return self._with(points * (points[..., 2:] > 0), self.size)

    def __len__(self) -> int:
        return len(self._points)

    def __getitem__(self, item: Any) -> Self:
        return self._with(self._points[chosen_rows(len(self), item)], self.size)


def trace(mask: np.ndarray) -> list[np.ndarray]:
    """Polygons whose union is exactly this mask, holes and all.

    The first run of pixels in each of some adjacent columns makes one stepped band, the second runs
    another, and so on.
    """
    columns, edges = np.nonzero(np.diff(mask.T.astype(np.int8), axis=1, prepend=0, append=0))
    x, top, bottom = columns[::2], edges[::2], edges[1::2]
    if not len(x):
        return []
    layer = np.arange(len(x)) - np.searchsorted(x, x)
    order = np.lexsort((x, layer))
    breaks = np.flatnonzero((np.diff(x[order]) != 1) | (np.diff(layer[order]) != 0)) + 1
    bands = []
    for runs in np.split(order, breaks):
        steps = np.stack([x[runs], x[runs] + 1], axis=1).ravel()
        heights = np.concatenate([top[runs].repeat(2), bottom[runs].repeat(2)[::-1]])
        bands.append(np.stack([np.concatenate([steps, steps[::-1]]), heights], axis=1).ravel())
    return bands
