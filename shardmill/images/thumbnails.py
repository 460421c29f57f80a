"""What the audit and the report keep of a picture: two thumbnails and two quality measures."""

from typing import NamedTuple, cast

import numpy as np
from PIL import Image

# Raise it when anything here changes what is stored.
VERSION = 3
GRAY_SIDE = 32
PREVIEW_SIDE = 96
# The least that a reduced-scale decode may leave of the longer side.
DECODE_SIDE = 96
_PREVIEW_QUALITY = 75


class Thumbnails(NamedTuple):
    gray: bytes  # the whole picture, squeezed to a square
    preview: bytes  # a JPEG
    sharpness: float  # about one over the width of its strongest edges, in preview pixels
    contrast: float  # the range of its most varied colour channel, from 0 to 1


def make_thumbnails(picture: Image.Image) -> Thumbnails:
    return thumbnails_of([picture])[0]


def thumbnails_of(pictures: list[Image.Image]) -> list[Thumbnails]:
    """Each step goes over all the pictures, which keeps its code in the processor's cache."""
    smalls = list(map(_fitted, pictures))
    # The bytes that `save` gives, without the cost of its options and its plugins.
    previews = [small.tobytes("jpeg", "RGB", _PREVIEW_QUALITY) for small in smalls]
    contrasts = list(map(_contrast, smalls))
    lumas = [small.convert("L") for small in smalls]
    grays = [luma.resize((GRAY_SIDE, GRAY_SIDE), Image.Resampling.BILINEAR).tobytes() for luma in lumas]
    return list(map(Thumbnails, grays, previews, map(_sharpness, lumas), contrasts))


def _fitted(picture: Image.Image) -> Image.Image:
    if (scale := PREVIEW_SIDE / max(picture.size)) >= 1:
        return picture
    size = (max(1, round(picture.width * scale)), max(1, round(picture.height * scale)))
    return picture.resize(size, Image.Resampling.BILINEAR, reducing_gap=3)


def _contrast(picture: Image.Image) -> float:
    return max(high - low for low, high in cast(list[tuple[int, int]], picture.getextrema())) / 255


def _sharpness(luma: Image.Image) -> float:
    """Fourth powers let the strongest edges speak, so a sharp subject on a soft background is sharp."""
    levels = np.frombuffer(luma.tobytes(), np.uint8).reshape(luma.size[::-1])
    slope = bend = 0.0
    for lines in (levels.astype(np.float32), levels.T.astype(np.float32, order="C")):
        slopes = lines[1:] - lines[:-1]
        bends = slopes[1:] - slopes[:-1]
        slopes *= slopes
        bends *= bends
        slope += float(np.vdot(slopes, slopes))
        bend += float(np.vdot(bends, bends))
    return (bend / max(slope, 1)) ** 0.25
