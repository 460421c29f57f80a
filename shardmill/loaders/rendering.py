"""From a stored image and a view of it to pixels, decoding no more than the view needs."""

from typing import NamedTuple

import numpy as np

from shardmill.images import decode
from shardmill.images.containers import START_OF_SCAN, jpeg_segments
from shardmill.loaders.resizing import crop_and_resize
from shardmill.loaders.views import View

_BASELINE_FRAME = 0xC0
# A JPEG's colour is interpolated between rows, and a reduced scale merges up to eight of them.
_ROWS_THAT_BLEND = 8


class Prepared(NamedTuple):
    data: bytes
    stored_width: int
    at_least: tuple[int, int]
    view: View


def prepare(data: bytes, size: list[int], view: View) -> Prepared:
    rows = min(size[1], view.top + view.height + _ROWS_THAT_BLEND)
    return Prepared(_first_rows(data, rows), size[0], (size[0] // view.shrink, rows // view.shrink), view)


def draw(prepared: Prepared, out: np.ndarray) -> None:
    """`out` is uint8, of shape (3, height, width). What the view does not fill becomes black."""
    data, stored_width, at_least, view = prepared
    left, top, width, height, flip, shrink, _, _, out_width, out_height = view
    picture = decode(data, at_least=at_least)
    box: tuple[int, ...] = left, top, left + width, top + height
    if shrink > 1 and picture.width != stored_width:
        box = tuple((edge + shrink // 2) // shrink for edge in box)
    if (out_height, out_width) != out.shape[1:]:
        out[:] = 0
        out = out[:, *view.window]
    crop_and_resize(picture, box, bool(flip), out)


def _first_rows(data: bytes, rows: int) -> bytes:
    """A baseline JPEG whose header claims fewer rows, so that decoding stops there. Others stay whole.

    Stored images are upright, so no rotation can turn the top into a side.
    """
    if data.startswith(b"\xff\xd8"):
        for marker, start, _ in jpeg_segments(data):
            if marker == _BASELINE_FRAME:
                return b"".join(
                    [data[: start + 5], min(rows, 0xFFFF).to_bytes(2), memoryview(data)[start + 7 :]]
                )
            if marker == START_OF_SCAN:
                break
    return data
