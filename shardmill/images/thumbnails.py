"""What the audit and the report keep of a picture: two thumbnails and two quality measures."""

import io
from typing import NamedTuple, cast

import numpy as np
from PIL import Image

# Raise it when anything here changes what is stored.
VERSION = 3
GRAY_SIDE = 32
PREVIEW_SIDE = 96
# The least that a reduced-scale decode may leave of the longer side.
DECODE_SIDE = 96


class Thumbnails(NamedTuple):
    gray: bytes  # the whole picture, squeezed to a square
    preview: bytes  # a JPEG
    sharpness: float  # about one over the width of its strongest edges, in preview pixels
    contrast: float  # the range of its most varied colour channel, from 0 to 1


def make_thumbnails(picture: Image.Image) -> Thumbnails:
    scale = min(1.0, PREVIEW_SIDE / max(picture.size))
    size = (max(1, round(picture.width * scale)), max(1, round(picture.height * scale)))
    small = picture.resize(size, Image.Resampling.BILINEAR, reducing_gap=3)
    preview = io.BytesIO()
    small.save(preview, "JPEG", quality=75)
    luma = small.convert("L")
    gray = luma.resize((GRAY_SIDE, GRAY_SIDE), Image.Resampling.BILINEAR)
    contrast = max(high - low for low, high in cast(list[tuple[int, int]], small.getextrema())) / 255
    return Thumbnails(gray.tobytes(), preview.getvalue(), _sharpness(np.asarray(luma, np.float32)), contrast)


def _sharpness(levels: np.ndarray) -> float:
    """Fourth powers let the strongest edges speak, so a sharp subject on a soft background is sharp."""
    slope = bend = 0.0
    for lines in (levels, levels.T):
        steps = lines[1:] - lines[:-1]
        slopes, bends = np.square(steps), np.square(steps[1:] - steps[:-1])
        slope += float(np.einsum("ij,ij->", slopes, slopes))
        bend += float(np.einsum("ij,ij->", bends, bends))
    return (bend / max(slope, 1)) ** 0.25
