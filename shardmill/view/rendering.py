"""Pictures and masks as files that a browser shows."""

import colorsys
import io
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from shardmill.images.decoder import decode, decode_and_probe, probe
from shardmill.images.masks import IGNORE, decode_mask, resize_mask

_AS_THEY_ARE = ("jpeg", "png", "webp")
# Below this many pixels a picture is sent without loss: enlarged, JPEG's blocks would pass for its own.
_LOSSLESS_THUMBNAIL, _LOSSLESS_WHOLE = 128 * 128, 4_000_000
_LONGEST_SIDE = 8192
_MASK_ALPHA = 140


class File(NamedTuple):
    data: bytes
    type: str


def thumbnail(data: bytes, side: int) -> File:
    """To fit a square."""
    found = probe(data)
    longer = max(found.width, found.height)
    if found.plain and found.format == "jpeg" and longer <= side:
        return File(data, "image/jpeg")
    picture = decode(data, at_least=(found.width * side // longer, found.height * side // longer))
    picture.thumbnail((side, side), Image.Resampling.BICUBIC, reducing_gap=None)
    return _encoded(picture, _LOSSLESS_THUMBNAIL, quality=88)


def whole(data: bytes) -> File:
    """As the loader sees it: upright, in RGB and in 8 bits."""
    picture, found = decode_and_probe(data, longer_side=_LONGEST_SIDE)
    if found.plain and found.format in _AS_THEY_ARE and max(found.width, found.height) <= _LONGEST_SIDE:
        return File(data, f"image/{found.format}")
    picture.thumbnail((_LONGEST_SIDE, _LONGEST_SIDE))
    return _encoded(picture, _LOSSLESS_WHOLE, quality=95)


def mask_overlay(data: bytes, side: int | None) -> File:
    """A colour for each value, and none for 0."""
    mask = decode_mask(data)
    if (scale := min(side or _LONGEST_SIDE, _LONGEST_SIDE) / max(mask.shape)) < 1:
        height, width = (max(1, round(length * scale)) for length in mask.shape)
        mask = resize_mask(mask, width, height)
    values, places = np.unique(mask, return_inverse=True)
    colors = np.array([(*_color(value), _MASK_ALPHA * bool(value)) for value in values.tolist()], np.uint8)
    Image.fromarray(colors[places.reshape(mask.shape)]).save(file := io.BytesIO(), "PNG", compress_level=1)
    return File(file.getvalue(), "image/png")


def mask_legend(data: bytes, most: int = 24) -> list[dict[str, Any]]:
    """The commonest values, each with its colour and its share of the pixels."""
    values, counts = np.unique(decode_mask(data), return_counts=True)
    commonest = np.argsort(-counts, kind="stable")[:most]
    return [
        {
            "value": value,
            "share": share,
            "color": f"#{bytes(_color(value)).hex()}" if value else "transparent",
        }
        for value, share in zip(values[commonest].tolist(), counts[commonest] / counts.sum(), strict=True)
    ]


def _color(value: int) -> tuple[int, ...]:
    if value == IGNORE:
        return 255, 255, 255
    # Steps of the golden angle keep neighbouring values far apart.
    return tuple(round(255 * part) for part in colorsys.hls_to_rgb(value * 0.382 % 1, 0.55, 0.9))


def _encoded(picture: Image.Image, lossless_pixels: int, quality: int) -> File:
    file = io.BytesIO()
    if picture.width * picture.height <= lossless_pixels:
        picture.save(file, "PNG", compress_level=1)
        return File(file.getvalue(), "image/png")
    picture.save(file, "JPEG", quality=quality, subsampling=0)
    return File(file.getvalue(), "image/jpeg")
