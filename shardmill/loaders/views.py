"""The part of a picture that a batch shows, chosen before decoding so that less is decoded."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from shardmill.errors import InputError
from shardmill.loaders.order import hashed, uniform

_TRIES = 10


@dataclass(frozen=True)
class Augment:
    """A random resized crop as torchvision draws it, and a mirror image half of the time.

    `scale` bounds the crop's share of the area, and `ratio` its width over its height.
    """

    scale: tuple[float, float] = (0.08, 1.0)
    ratio: tuple[float, float] = (3 / 4, 4 / 3)
    flip: bool = True

    def __post_init__(self) -> None:
        for name, bounds in (("scale", self.scale), ("ratio", self.ratio)):
            if np.shape(bounds) != (2,) or not 0 < bounds[0] <= bounds[1]:
                raise InputError(f"Augment's {name} is {bounds!r}; give two positive numbers, lowest first.")


class View(NamedTuple):
    """A part of a picture, and the part of the batch's image that it fills."""

    left: int
    top: int
    width: int
    height: int
    flip: int
    shrink: int  # how far decoding may shrink it
    out_left: int
    out_top: int
    out_width: int
    out_height: int

    @property
    def window(self) -> tuple[slice, slice]:
        return slice(self.out_top, self.out_top + self.out_height), slice(
            self.out_left, self.out_left + self.out_width
        )


def choose_views(
    sizes: np.ndarray, seeds: np.ndarray, shape: tuple[int, int], augment: Augment | None, pad: bool = False
) -> np.ndarray:
    """The fields of a View for each picture, given its width and height.

    Without `augment` it is the largest centred part with the proportions of `shape` (height, width), or
    with `pad` the whole picture. With `pad` it keeps its proportions, in the centre of the image.
    """
    low, high = augment.ratio if augment else (0, np.inf) if pad else (shape[1] / shape[0],) * 2
    ratio = np.clip(sizes[:, 0] / sizes[:, 1], low, high)
    largest = np.stack([sizes[:, 1] * ratio, sizes[:, 0] / ratio], axis=1)
    extent = np.clip(np.rint(largest), 1, sizes).astype(np.int64)
    corner, flip = (sizes - extent) // 2, np.zeros(len(sizes), np.int64)
    if augment:
        chance = uniform(hashed(seeds[:, None] ^ hashed(np.arange(2 * _TRIES + 3))))
        area = sizes.prod(1)[:, None] * np.interp(chance[:, :_TRIES], (0, 1), augment.scale)
        ratios = np.exp(np.interp(chance[:, _TRIES:-3], (0, 1), np.log(augment.ratio)))
        tries = np.rint(np.sqrt(np.stack([area * ratios, area / ratios], axis=2))).astype(np.int64)
        fits = ((tries > 0) & (tries <= sizes[:, None])).all(2)
        found = fits.any(1)[:, None]
        extent = np.where(found, tries[np.arange(len(sizes)), fits.argmax(1)], extent)
        corner = np.where(found, (chance[:, -3:-1] * (sizes - extent + 1)).astype(np.int64), corner)
        flip = ((chance[:, -1] < 0.5) & augment.flip).astype(np.int64)
    whole = np.broadcast_to(shape[::-1], extent.shape)
    filled = whole
    if pad:
        filled = np.maximum(np.rint(extent * (whole / extent).min(1, keepdims=True)), 1).astype(np.int64)
    # Evaluation keeps twice the pixels that it needs, and so stays close to a resize of the full picture.
    needed = filled * (1 if augment else 2)
    shrink = 2 ** np.log2(np.clip((extent // needed).min(1), 1, 8)).astype(np.int64)
    return np.column_stack([corner, extent, flip, shrink, (whole - filled) // 2, filled])


def boxes_in_view(boxes: np.ndarray, view: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Boxes (left, top, right, bottom) in the pixels of a rendered view, and which of them it shows."""
    corner, extent, start, limits = (np.tile(view[at : at + 2], 2) for at in (0, 2, 6, 8))
    moved = np.clip((boxes - corner) * limits / extent, 0, limits)
    if view[4]:
        moved[:, [0, 2]] = limits[0] - moved[:, [2, 0]]
    return (moved + start).astype(np.float32), (moved[:, 2:] > moved[:, :2]).all(1)
