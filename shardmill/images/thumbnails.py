"""What the audit and the report keep of a picture: two thumbnails and two quality measures."""

import io
from typing import NamedTuple

import numpy as np
from PIL import Image

# Raise it when anything here changes what is stored.
VERSION = 1
GRAY_SIDE = 32
PREVIEW_SIDE = 96
# The smallest width and height that a reduced-scale decode may hand to `make_thumbnails`.
DECODE_SIDE = 96


class Thumbnails(NamedTuple):
    gray: bytes
    preview: bytes
    sharpness: float
    contrast: float


def make_thumbnails(picture: Image.Image) -> Thumbnails:
    scale = min(1.0, PREVIEW_SIDE / max(picture.size))
    size = (max(1, round(picture.width * scale)), max(1, round(picture.height * scale)))
    small = picture.resize(size, Image.Resampling.BILINEAR)
    preview = io.BytesIO()
    small.save(preview, "JPEG", quality=75)
    luma = small.convert("L")
    levels = np.asarray(luma, np.float32)
    contrast = float(levels.std())
    edges = sum(float(np.square(np.diff(levels, 2, axis)).sum()) for axis in (0, 1)) / levels.size
    gray = luma.resize((GRAY_SIDE, GRAY_SIDE), Image.Resampling.BILINEAR)
    return Thumbnails(gray.tobytes(), preview.getvalue(), edges**0.5 / max(contrast, 1.0), contrast / 255)
