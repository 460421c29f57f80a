"""A view's mask: from a mask's file, or drawn from COCO's polygons and RLE, at the pixels' centres."""

from typing import Any, NamedTuple

import numpy as np

from shardmill.images.masks import decode_mask
from shardmill.loaders.views import View

OUTLINE_COLUMNS = ["bbox", "polygons", "rle"]


class Outlines(NamedTuple):
    """A sample's objects, with the value of each, in a frame of this width and height."""

    frame: list[int]
    values: list[int]
    objects: list[dict[str, Any]]
    # The stored image's width and height, in which views are given.
    size: list[int]


def whole_view(width: int, height: int) -> View:
    return View(0, 0, width, height, 0, 1, 0, 0, width, height)


def mask_in_view(
    source: bytes | Outlines | None, view: View, shape: tuple[int, int], ignore: int
) -> np.ndarray:
    """Of `shape` (height, width), in a small type, since it crosses between processes."""
    if source is None:
        return np.full(shape, ignore, np.min_scalar_type(ignore))
    xs = view.left + (np.arange(view.out_width) + 0.5) * view.width / view.out_width
    ys = view.top + (np.arange(view.out_height) + 0.5) * view.height / view.out_height
    if isinstance(source, Outlines):
        shown = _draw(
            source, xs * source.frame[0] / source.size[0], ys * source.frame[1] / source.size[1], ignore
        )
    else:
        shown = decode_mask(source)[ys.astype(np.intp)][:, xs.astype(np.intp)]
    mask = np.full(shape, ignore, np.promote_types(shown.dtype, np.min_scalar_type(ignore)))
    mask[view.window] = shown[:, ::-1] if view.flip else shown
    return mask


def _draw(outlines: Outlines, xs: np.ndarray, ys: np.ndarray, ignore: int) -> np.ndarray:
    """Smaller objects lie on top. Under them all, the box of an object without an outline is ignored."""
    kind = np.promote_types(np.min_scalar_type(max(outlines.values, default=0)), np.min_scalar_type(ignore))
    mask, layers = np.zeros((len(ys), len(xs)), kind), []
    for value, found in zip(outlines.values, outlines.objects, strict=True):
        left, top, width, height = found["bbox"]
        if found["rle"] is None and not found["polygons"]:
            mask[
                slice(*ys.searchsorted([top, top + height])), slice(*xs.searchsorted([left, left + width]))
            ] = ignore
        else:
            layers.append((width * height, value, found))
    for _, value, found in sorted(layers, key=lambda layer: -layer[0]):
        if found["rle"] is not None:
            mask[_in_runs(found["rle"], outlines.frame[1], xs, ys)] = value
        for ring in found["polygons"] or ():
            _fill(mask, np.reshape(ring, (-1, 2)), xs, ys, value)
    return mask


def _fill(mask: np.ndarray, points: np.ndarray, xs: np.ndarray, ys: np.ndarray, value: int) -> None:
    """A point is inside if an odd number of edges cross its row to its left."""
    x, y = points.T
    next_x, next_y = np.concatenate([points[1:], points[:1]]).T
    firsts = ys.searchsorted(np.minimum(y, next_y))
    counts = ys.searchsorted(np.maximum(y, next_y)) - firsts
    if not counts.any():
        return
    edges = np.repeat(np.arange(len(points)), counts)
    rows = np.arange(len(edges)) + (firsts - counts.cumsum() + counts)[edges]
    columns = xs.searchsorted(x[edges] + (ys[rows] - y[edges]) * (next_x - x)[edges] / (next_y - y)[edges])
    top, left = rows.min(), columns.min()
    crossings = np.zeros((rows.max() + 1 - top, columns.max() + 1 - left), bool)
    np.logical_xor.at(crossings, (rows - top, columns - left), True)
    inside = np.logical_xor.accumulate(crossings, axis=1)[:, :-1]
    mask[top : top + inside.shape[0], left : left + inside.shape[1]][inside] = value


def _in_runs(text: str, height: int, xs: np.ndarray, ys: np.ndarray) -> np.ndarray:
    """COCO's compressed RLE, read here so that a machine that only trains needs no pycocotools.

    A number is groups of five bits, lowest first; from the fourth on, it adds to the run before the last.
    """
    codes = np.frombuffer(text.encode(), np.uint8).astype(np.int64) - ord("0")
    ends = np.flatnonzero(codes & 0x20 == 0)
    starts = np.r_[0, ends[:-1] + 1]
    shifts = 5 * (np.arange(len(codes)) - np.repeat(starts, ends + 1 - starts))
    runs = np.add.reduceat((codes & 0x1F) << shifts, starts) - ((codes[ends] & 0x10) << shifts[ends] + 1)
    runs[1::2], runs[2::2] = runs[1::2].cumsum(), runs[2::2].cumsum()
    places = xs.astype(np.int64)[:, None] * height + ys.astype(np.int64)
    return (runs.cumsum().searchsorted(places, side="right") & 1).astype(bool).T
