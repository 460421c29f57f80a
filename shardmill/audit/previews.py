"""The closer looks, at the colour previews, for the few pairs that the grey thumbnails leave open."""

import io
from collections.abc import Callable, Iterator

import numpy as np
from PIL import Image

from shardmill.audit.alignment import agreement
from shardmill.images.thumbnails import GRAY_SIDE
from shardmill.samples.vectors import blocks, in_threads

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
        return self._each(lambda *pair: np.abs(np.subtract(*map(_mean_colour, pair))).max(), first, second)

    def content(self, images: np.ndarray) -> np.ndarray:
        """The share of each picture that is not padding."""
        return self._each(lambda one: np.prod(np.divide(_unpadded(one.convert("L")).size, one.size)), images)

    def _each(self, look: Callable[..., np.generic], *images: np.ndarray) -> np.ndarray:
        def work(files: tuple[bytes, ...]) -> np.generic:
            return look(*(Image.open(io.BytesIO(data), formats=["JPEG"]) for data in files))

        found = []
        for part in blocks(len(images[0]), 4096):
            files = zip(*(list(self._read(some[part])) for some in images), strict=True)
            found.append(np.array(in_threads(work, files)))
        return np.concatenate(found) if found else np.empty(0)


def _mean_colour(picture: Image.Image) -> np.ndarray:
    return np.asarray(picture).mean((0, 1))


def _squares(pictures: list[Image.Image], side: int) -> np.ndarray:
    return np.stack([np.asarray(one.resize((side, side), Image.Resampling.BILINEAR)) for one in pictures])


def _views(first: Image.Image, second: Image.Image) -> list[tuple[Image.Image, Image.Image]]:
    """Each picture with and without padding, since a border may also belong to the original."""
    ours, theirs = ([luma, _unpadded(luma)] for luma in (first.convert("L"), second.convert("L")))
    ours, theirs = (views[: 1 + (views[0] is not views[1])] for views in (ours, theirs))
    return [(one, other) for one in ours for other in theirs]


def _best_agreement(first: Image.Image, second: Image.Image) -> np.generic:
    pairs = _views(first, second)
    whole = len(pairs)
    for part, full in (pairs[-1], pairs[-1][::-1]):
        if min(full.size) >= _DETAILED:
            size = np.array(full.size)
            for corner in np.array(_CORNERS) * (1 - _WINDOW) * size:
                pairs.append((part, full.crop(tuple(np.r_[corner, corner + _WINDOW * size].tolist()))))
    pairs.append(pairs[whole - 1][::-1])
    found = agreement(*(_squares(list(side), GRAY_SIDE) for side in zip(*pairs, strict=True)))
    found["edit"][whole:-1] += 1 - _WINDOW
    return found[found["correlation"].argmax()]


def _same(first: Image.Image, second: Image.Image) -> np.generic:
    side, limit = _FINE if min(*first.size, *second.size) >= _DETAILED else _COARSE
    found = agreement(*(_squares(list(views), side) for views in zip(*_views(first, second), strict=True)))
    return found["mismatch"].min() < limit


def _unpadded(luma: Image.Image) -> Image.Image:
    """A grey picture without its plain bars or frame. A plain background around an object stays."""
    levels = np.asarray(luma, np.int16)
    (top, bottom), (left, right) = _margins(levels), _margins(levels.T)
    height, width = levels.shape
    inside = levels[top : height - bottom, left : width - right]
    if min(inside.shape) < 8:
        return luma

    def padding(margin: int, line: np.ndarray, level: int) -> int:
        # Padding ends in an edge along much of the picture. One more pixel goes, being a blend of both.
        return margin + 1 if margin and (np.abs(line - level) > _NOISE).mean() > 0.5 else 0

    top, bottom = padding(top, inside[2], levels[0, 0]), padding(bottom, inside[-3], levels[-1, -1])
    left, right = padding(left, inside[:, 2], levels[0, 0]), padding(right, inside[:, -3], levels[-1, -1])
    return luma.crop((left, top, width - right, height - bottom)) if top + bottom + left + right else luma


def _margins(levels: np.ndarray) -> list[int]:
    """How many rows at the top, and at the bottom, are all of one level."""
    return [int((np.abs(rows - rows[0, 0]).mean(1) > _NOISE / 2).argmax()) for rows in (levels, levels[::-1])]
