"""Images of different sizes, padded into one tensor."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch

from shardmill.compat.detection.boxes import BoxList
from shardmill.compat.detection.outlines import moved
from shardmill.errors import InputError

Shape = tuple[int, int]  # height, width


class ImageList:
    """`tensors` is (images, 3, height, width), and `image_sizes` has each (height, width) before padding."""

    def __init__(self, tensors: torch.Tensor, image_sizes: Sequence[Shape]) -> None:
        self.tensors = tensors
        self.image_sizes = image_sizes

    @property
    def image_sizes_wh(self) -> list[list[int]]:
        return [[width, height] for height, width in self.image_sizes]

    @property
    def image_sizes_tensor(self) -> torch.Tensor:
        return torch.tensor(self.image_sizes_wh, dtype=torch.float32, device=self.tensors.device)

    def to(self, *arguments: Any, **options: Any) -> Self:
        return type(self)(moved(self.tensors, *arguments, **options), self.image_sizes)

    def pin_memory(self) -> Self:
        return type(self)(self.tensors.pin_memory(), self.image_sizes)


Batch = tuple[ImageList, tuple[BoxList, ...], tuple[int, ...]]


@dataclass(frozen=True)
class BatchCollator:
    """Pads to a multiple of `size_divisible`, or to the smallest of `shapes` (height, width) that fits."""

    size_divisible: int = 0
    shapes: Sequence[Shape] | None = None

    def __call__(self, items: Sequence[tuple[torch.Tensor, BoxList, int]]) -> Batch:
        pictures, targets, indices = zip(*items, strict=True)
        sizes: list[Any] = [tuple(picture.shape[1:]) for picture in pictures]
        tensors = pictures[0].new_empty(self.shape(sizes))
        for place, picture in zip(pad(tensors, sizes), pictures, strict=True):
            place.copy_(picture)
        return ImageList(tensors, sizes), targets, indices

    def shape(self, sizes: list[Shape]) -> tuple[int, ...]:
        height, width = map(max, zip(*sizes, strict=True))
        if self.shapes is None or not len(self.shapes):
            step = max(self.size_divisible, 1)
            return len(sizes), 3, height + -height % step, width + -width % step
        fitting = [(high, wide) for high, wide in self.shapes if high >= height and wide >= width]
        if not fitting:
            raise InputError(
                f"A batch is {height} high and {width} wide, and none of the shapes {list(self.shapes)} "
                "holds it; add a larger shape."
            )
        return len(sizes), 3, *min(fitting, key=math.prod)


def pad(tensors: torch.Tensor, sizes: list[Shape]) -> list[torch.Tensor]:
    """Zero a batch's padding, and return the part of it that each image must fill."""
    places = []
    for tensor, (height, width) in zip(tensors, sizes, strict=True):
        tensor[:, height:] = 0
        tensor[:, :height, width:] = 0
        places.append(tensor[:, :height, :width])
    return places
