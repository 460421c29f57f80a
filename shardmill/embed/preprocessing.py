"""From an image's bytes to the uint8 pixels that a network takes."""

import numpy as np
from PIL import Image

from shardmill.images import ImageError, decode
from shardmill.samples.features import FeatureSpec

# Decoding at a reduced scale barely moves a vector while twice the final size is left.
DECODE_MARGIN = 2


def prepare(data: bytes, spec: FeatureSpec) -> np.ndarray | None:
    """Pixels (height, width, 3), or None for bytes that give no picture."""
    least = DECODE_MARGIN * spec.size
    try:
        picture = decode(data, at_least=(least, least) if spec.preprocessing == "whole" else None)
    except ImageError:
        return None
    return fit(picture, spec)


def fit(picture: Image.Image, spec: FeatureSpec) -> np.ndarray:
    if spec.preprocessing == "crop_via":
        side = min(picture.size)
        left, top = round((picture.width - side) / 2), round((picture.height - side) / 2)
        picture = picture.crop((left, top, left + side, top + side))
    if spec.preprocessing == "whole":
        picture = picture.resize((spec.size, spec.size), Image.Resampling.BICUBIC)
    elif spec.preprocessing != "native":
        picture = picture.resize((spec.via, spec.via), Image.Resampling.BILINEAR)
    return np.array(picture.transpose(Image.Transpose.FLIP_LEFT_RIGHT) if spec.flip else picture)
