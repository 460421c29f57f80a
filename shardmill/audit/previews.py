"""A closer look, at the previews, for the few pairs that the grey thumbnails leave open."""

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
DETAILED = 48


def best_agreement(
    read: Callable[[np.ndarray], Iterator[bytes]], first: np.ndarray, second: np.ndarray
) -> np.ndarray:
    """The best agreement of each pair of images, as it is, without padding, or with one side cropped."""

    def work(batch: list[list[bytes]]) -> np.ndarray:
        firsts, seconds = (list(map(_opened, side)) for side in batch)
        return _best_agreement(firsts, seconds)

    found = []
    for part in blocks(len(first), 4096):
        files = [list(read(images[part])) for images in (first, second)]
        found += in_threads(work, [[side[few] for side in files] for few in blocks(len(files[0]), 32)])
    return np.concatenate(found)


def _opened(preview: bytes) -> Image.Image:
    return Image.open(io.BytesIO(preview), formats=["JPEG"])


def _agreements(views: list[Views]) -> list[np.ndarray]:
    """The agreement of each pair's views, from one batch."""
    side, listed = GRAY_SIDE, [one for own in views for view in own for one in view]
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
        if min(full.size) >= DETAILED
        for corner in _CORNERS
    ]


def _best_agreement(firsts: Pictures, seconds: Pictures) -> np.ndarray:
    # The grey thumbnails have been compared as they are, one way round.
    wholes = [[*own[1:], own[-1][::-1]] for own in map(_views, firsts, seconds)]
    best = []
    for whole, found in zip(wholes, _agreements([own + _windows(own[-1]) for own in wholes]), strict=True):
        found["edit"][len(whole) :] += 1 - _WINDOW
        best.append(found[found["correlation"].argmax()])
    return np.array(best)


def _unpadded(luma: Image.Image) -> Image.Image:
    box = tuple(content_box(luma).ravel().tolist())
    return luma if box == (0, 0, *luma.size) else luma.crop(box)


def content_box(luma: Image.Image) -> np.ndarray:
    """The corners of a grey picture inside its plain bars or frame. A ground around an object is content."""
    levels = np.asarray(luma, np.int16)
    (top, bottom), (left, right) = _margins(levels), _margins(levels.T)
    height, width = levels.shape
    inside = levels[top : height - bottom, left : width - right]
    if min(inside.shape) < 8 or inside.size == levels.size:
        return np.array([(0, 0), luma.size])

    def padding(margin: int, line: np.ndarray, level: int) -> int:
        # Padding ends in an edge along much of the picture. One more pixel goes, being a blend of both.
        return margin + 1 if margin and (np.abs(line - level) > _NOISE).mean() > 0.5 else 0

    top, bottom = padding(top, inside[2], levels[0, 0]), padding(bottom, inside[-3], levels[-1, -1])
    left, right = padding(left, inside[:, 2], levels[0, 0]), padding(right, inside[:, -3], levels[-1, -1])
    return np.array([(left, top), (width - right, height - bottom)])


def _margins(levels: np.ndarray) -> list[int]:
    """How many rows at the top, and at the bottom, are all of one level."""

    def varied(rows: np.ndarray) -> np.ndarray:
        return np.abs(rows - rows[0, 0]).sum(1) > _NOISE / 2 * rows.shape[1]

    # Most pictures have no margin, and their first row says so.
    return [0 if varied(rows[:1])[0] else int(varied(rows).argmax()) for rows in (levels, levels[::-1])]
