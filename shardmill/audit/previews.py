"""The closer looks, at the colour previews, for the few pairs that the grey thumbnails leave open."""

import io
from collections.abc import Callable, Iterator

import numpy as np
from PIL import Image

from shardmill.audit.alignment import agreement
from shardmill.images.thumbnails import GRAY_SIDE
from shardmill.samples.blocks import blocks, in_threads

Pictures = list[Image.Image]
Views = list[tuple[Image.Image, Image.Image]]

# The grey levels by which compression disturbs a plain border.
_NOISE = 10
# The corners and the centre, as shares of each side. A deep crop lies near one of them.
_WINDOW = 0.66
_CORNERS = [(0, 0), (0, 1), (1, 0), (1, 1), (0.5, 0.5)]
# A preview with a shorter side holds no more than the grey thumbnail does.
_DETAILED = 48
# The side to compare at, and the mismatch that resampling may cause. Other words on a form cause over 1.
_FINE, _COARSE = (2 * GRAY_SIDE, 0.6), (GRAY_SIDE, 0.3)


class Previews:
    def __init__(self, read: Callable[[np.ndarray], Iterator[bytes]]) -> None:
        self._read = read

    def best_agreement(self, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        """The best agreement of each pair, as it is, without padding, or with one side cropped."""
        return self._each(_best_agreement, first, second)

    def same(self, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        """Whether no spot of a pair differs, in finer detail than the grey thumbnails have."""
        return self._each(_same, first, second).astype(bool)

    def colour_change(self, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        """The largest difference between a channel's means, in levels."""
        return self._each(_colour_changes, first, second)

    def content(self, images: np.ndarray) -> np.ndarray:
        """The share of each picture that is not padding."""
        return self._each(_contents, images)

    def _each(self, look: Callable[..., np.ndarray], *images: np.ndarray) -> np.ndarray:
        """`look` gets a batch of pictures for each array of images."""

        def work(batch: list[list[bytes]]) -> np.ndarray:
            return look(
                *([Image.open(io.BytesIO(data), formats=["JPEG"]) for data in side] for side in batch)
            )

        found = []
        for part in blocks(len(images[0]), 4096):
            files = [list(self._read(some[part])) for some in images]
            found += in_threads(work, [[side[few] for side in files] for few in blocks(len(files[0]), 32)])
        return np.concatenate(found) if found else np.empty(0)


def _colour_changes(firsts: Pictures, seconds: Pictures) -> np.ndarray:
    means = [[np.asarray(one).mean((0, 1)) for one in side] for side in (firsts, seconds)]
    return np.abs(np.subtract(means[0], means[1])).max(1)


def _contents(pictures: Pictures) -> np.ndarray:
    return np.array([np.prod(np.divide(_unpadded(one.convert("L")).size, one.size)) for one in pictures])


def _agreements(views: list[Views], side: int) -> list[np.ndarray]:
    """The agreement of each pair's views, from one batch."""
    if not views:
        return []
    listed = [one for own in views for view in own for one in view]
    # A picture is in several views, and one tall sheet reaches NumPy far sooner than many small ones.
    distinct = {id(one): one for one in listed}
    sheet = Image.new("L", (side, side * len(distinct)))
    for place, one in enumerate(distinct.values()):
        sheet.paste(one.resize((side, side), Image.Resampling.BILINEAR), (0, place * side))
    place_of = dict(zip(distinct, range(len(distinct)), strict=True))
    squares = np.asarray(sheet).reshape(-1, side, side)[[place_of[id(one)] for one in listed]]
    return np.split(agreement(squares[::2], squares[1::2]), np.cumsum(list(map(len, views)))[:-1])


def _views(first: Image.Image, second: Image.Image) -> Views:
    """Each picture with and without padding, since a border may also belong to the original."""
    ours, theirs = ([luma, _unpadded(luma)] for luma in (first.convert("L"), second.convert("L")))
    ours, theirs = (views[: 1 + (views[0] is not views[1])] for views in (ours, theirs))
    return [(one, other) for one in ours for other in theirs]


def _windows(view: tuple[Image.Image, Image.Image]) -> Views:
    def window(full: Image.Image, across: float, down: float) -> Image.Image:
        left, top = across * (1 - _WINDOW) * full.width, down * (1 - _WINDOW) * full.height
        return full.crop((left, top, left + _WINDOW * full.width, top + _WINDOW * full.height))

    return [
        (part, window(full, *corner))
        for part, full in (view, view[::-1])
        if min(full.size) >= _DETAILED
        for corner in _CORNERS
    ]


def _best_agreement(firsts: Pictures, seconds: Pictures) -> np.ndarray:
    # The grey thumbnails have been compared as they are, one way round.
    wholes = [[*own[1:], own[-1][::-1]] for own in map(_views, firsts, seconds)]
    best = []
    for whole, found in zip(
        wholes, _agreements([own + _windows(own[-1]) for own in wholes], GRAY_SIDE), strict=True
    ):
        found["edit"][len(whole) :] += 1 - _WINDOW
        best.append(found[found["correlation"].argmax()])
    return np.array(best)


def _same(firsts: Pictures, seconds: Pictures) -> np.ndarray:
    views = list(map(_views, firsts, seconds))
    detailed = np.array([min(*own[0][0].size, *own[0][1].size) >= _DETAILED for own in views])
    same = np.empty(len(views), bool)
    for which, (side, limit) in ((detailed, _FINE), (~detailed, _COARSE)):
        found = _agreements([views[pair] for pair in np.flatnonzero(which)], side)
        same[which] = [own["mismatch"].min() < limit for own in found]
    return same


def _unpadded(luma: Image.Image) -> Image.Image:
    """A grey picture without its plain bars or frame. A plain background around an object stays."""
    levels = np.asarray(luma, np.int16)
    (top, bottom), (left, right) = _margins(levels), _margins(levels.T)
    height, width = levels.shape
    inside = levels[top : height - bottom, left : width - right]
    if min(inside.shape) < 8 or inside.size == levels.size:
        return luma

    def padding(margin: int, line: np.ndarray, level: int) -> int:
        # Padding ends in an edge along much of the picture. One more pixel goes, being a blend of both.
        return margin + 1 if margin and (np.abs(line - level) > _NOISE).mean() > 0.5 else 0

    top, bottom = padding(top, inside[2], levels[0, 0]), padding(bottom, inside[-3], levels[-1, -1])
    left, right = padding(left, inside[:, 2], levels[0, 0]), padding(right, inside[:, -3], levels[-1, -1])
    return luma.crop((left, top, width - right, height - bottom)) if top + bottom + left + right else luma


def _margins(levels: np.ndarray) -> list[int]:
    """How many rows at the top, and at the bottom, are all of one level."""

    def varied(rows: np.ndarray) -> np.ndarray:
        return np.abs(rows - rows[0, 0]).sum(1) > _NOISE / 2 * rows.shape[1]

    # Most pictures have no margin, and their first row says so.
    return [0 if varied(rows[:1])[0] else int(varied(rows).argmax()) for rows in (levels, levels[::-1])]
