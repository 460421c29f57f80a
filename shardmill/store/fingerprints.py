"""A perceptual fingerprint that tells a picture's copies from pictures that only look like it.

The picture is squeezed to squares of several sizes. The pixels of each are dealt at random into small groups,
and only a signed sum of each group is kept, modulo 256. That shows no picture. But the difference of two
fingerprints is the same sum over the pictures' difference: even noise for a re-encoded or resized copy, and
a few peaks where a word or a figure has changed. Tombstones store it, so its definition is a stored format.

One camera or scanner gives all its pictures one size and one compression, while saving a picture that way
again changes next to nothing. So two such files must also agree in their grain, which two shots never do.
"""

import functools
import hashlib
import io
from typing import NamedTuple

import numpy as np
from PIL import Image
from PIL.JpegImagePlugin import JpegImageFile

_SIDES = (8, 16, 32, 64, 128)
_COLOR_SIDE = 8
_GROUP = 8
_GRAY_SIDE = 32
_OUTLINE_SIDE = 4
_GRAIN_SIDE = 64
# The limits are in grey levels, from benchmarks/fingerprints.py.
OUTLINE_LIMIT = 12
_NOISE_LIMIT = 9
_COLOR_LIMIT = 12
_PEAK_OVER_NOISE = 4
_GRAIN_LIMIT = 1
# Under this many pixels, a JPEG's halved colour resolution shows in the colour sums.
_SMALL = 96


class Fingerprint(NamedTuple):
    shorter_side: int
    outline: bytes  # 16 mean grey levels, which rule out most pictures without a decode
    color: bytes
    sums: list[bytes]  # one for each of _SIDES
    encoding: bytes  # a hash of its size and its JPEG table, or of its size and its kind of file
    pixels: bytes  # a hash of them all
    grain: bytes  # sums of single pixels. Without it, a file of the same encoding must have the same pixels.


def fingerprint(data: bytes, picture: Image.Image) -> Fingerprint:
    """Of a file, and its RGB picture at full size."""
    luma, table = picture.convert("L"), _jpeg_table(data)
    single = luma.resize((_GRAIN_SIDE, _GRAIN_SIDE), Image.Resampling.NEAREST)
    return Fingerprint(
        shorter_side=min(picture.size),
        outline=outlines(_squeezed(luma, _GRAY_SIDE)[None]).tobytes(),
        color=_sums(picture, _COLOR_SIDE),
        sums=[_sums(luma, side) for side in _SIDES],
        encoding=hashlib.sha256(repr((picture.size, table or data[:2])).encode()).digest()[:8],
        pixels=hashlib.sha256(picture.tobytes()).digest(),
        grain=_sums(single, _GRAIN_SIDE) if table else b"",
    )


def _jpeg_table(data: bytes) -> list[int]:
    try:
        tables = JpegImageFile(io.BytesIO(data)).quantization
        return list(tables[min(tables)])
    except (OSError, SyntaxError, ValueError):
        return []


def outlines(grays: np.ndarray) -> np.ndarray:
    """The outline of each square grey thumbnail."""
    block = grays.shape[1] // _OUTLINE_SIDE
    means = grays.reshape(-1, _OUTLINE_SIDE, block, _OUTLINE_SIDE, block).mean(axis=(2, 4))
    return means.round().astype(np.uint8).reshape(-1, _OUTLINE_SIDE**2)


def same_picture(first: Fingerprint, second: Fingerprint) -> bool:
    """Whether the two differ only by noise, at each size that the smaller picture can show."""
    if first.encoding == second.encoding:
        if not (first.grain and second.grain):
            return first.pixels == second.pixels
        if np.median(_difference(first.grain, second.grain)) > _GRAIN_LIMIT:
            return False
    pixels = min(first.shorter_side, second.shorter_side)
    if _rms(_difference(first.color, second.color)) > _COLOR_LIMIT * (3 if pixels < _SMALL else 1):
        return False
    for side, ours, theirs in zip(_SIDES, first.sums, second.sums, strict=True):
        difference = _difference(ours, theirs)
        # A codec's noise is faint only where several pixels are averaged.
        if (side == _SIDES[0] or 3 * side <= pixels) and _rms(difference) > _NOISE_LIMIT:
            return False
        if 1.5 * side <= pixels and difference.max() > _PEAK_OVER_NOISE * (np.quantile(difference, 0.9) + 1):
            return False
    return True


def _squeezed(picture: Image.Image, side: int) -> np.ndarray:
    return np.asarray(picture.resize((side, side), Image.Resampling.BILINEAR))


def _sums(picture: Image.Image, side: int) -> bytes:
    pixels = _squeezed(picture, side).ravel()
    added, subtracted = pixels[_groups(len(pixels))].sum(axis=1, dtype=np.uint8)
    return bytes(added - subtracted)


@functools.cache
def _groups(count: int) -> np.ndarray:
    """From a hash, because NumPy doesn't promise that a seed keeps its sequence."""
    ranks = np.frombuffer(hashlib.shake_128(b"shardmill fingerprint").digest(8 * count), "<u8")
    return np.argsort(ranks, kind="stable").reshape(2, _GROUP // 2, -1)


def _difference(first: bytes, second: bytes) -> np.ndarray:
    wrapped = np.frombuffer(first, np.int8) - np.frombuffer(second, np.int8)
    return np.abs(wrapped.astype(np.float32))


def _rms(values: np.ndarray) -> float:
    return float(np.sqrt(np.mean(values**2)))
