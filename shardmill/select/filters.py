"""Limits on an image's size, shape and quality."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from shardmill.recipe.select import Filters
from shardmill.samples.codes import Column, sentence

# A blur whose radius is a hundredth of the picture gives about this. Photographs in focus give over 0.9.
_BLURRY = 0.72
# Compression and sensor noise leave one colour within a dozen of the 255 levels.
_BLANK = 12.5 / 255


def failures(
    samples: pa.Table, among: np.ndarray, filters: Filters
) -> Iterator[tuple[np.ndarray, Column | str]]:
    """The rows that each filter drops, and why. A row fails one filter at most."""
    width, height, sharpness, contrast = (
        samples[name].to_numpy().astype(np.float32) for name in ("width", "height", "sharpness", "contrast")
    )
    short, long = np.minimum(width, height), np.maximum(width, height)
    left = among.copy()

    def failing(test: np.ndarray) -> np.ndarray:
        rows = np.flatnonzero(left & test)
        left[rows] = False
        return rows

    def sized(rows: np.ndarray, fault: str, limit: str) -> tuple[np.ndarray, Column]:
        size = (samples["width"].take(rows), "×", samples["height"].take(rows))
        return rows, sentence(f"{fault}: ", *size, f" pixels, and {limit}.")

    if filters.min_side:
        yield sized(failing(short < filters.min_side), "Too small", f"min_side is {filters.min_side}")
    if filters.max_aspect:
        yield sized(
            failing(long / short > filters.max_aspect), "Too narrow", f"max_aspect is {filters.max_aspect:g}"
        )
    if filters.blank:
        yield failing(contrast < _BLANK), "Blank: the image is all one colour."
    if filters.blurry:
        yield failing((sharpness < _BLURRY) & (contrast >= _BLANK)), "Blurry: no part of the image is sharp."
