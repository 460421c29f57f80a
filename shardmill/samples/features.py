"""What a vector means: the request that outputs and the audit hand to the embed stage."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class FeatureSpec:
    """A model and the way that pictures go through it.

    `preprocessing` is one of:

    - `whole`: the whole picture, resized to `size` by `size`.
    - `crop_via`: the centre square, resized bilinearly to `via` pixels, normalised, then resized
      bicubically to `size`.
    - `whole_via`: the same without the crop.
    - `native`: the picture at its own size.
    - `text`: no picture, but `size` tokens for the model's text tower.

    `grid` of 0 gives the model's pooled vector. Otherwise a row holds the mean of the last feature map,
    then that map's adaptive average pool to `grid` by `grid`: (1 + grid * grid) * channels numbers.
    """

    model: str
    size: int = 224
    preprocessing: Literal["whole", "crop_via", "whole_via", "native", "text"] = "whole"
    via: int = 0
    grid: int = 0
    flip: bool = False
    precision: str = "auto"
