"""A perceptual fingerprint that tells a picture's copies from pictures that only look like it.

The picture is squeezed to squares of several sizes. The pixels of each are dealt at random into small groups,
and only a signed sum of each group is kept, modulo 256. That shows no picture. But the difference of two
fingerprints is the same sum over the pictures' difference: even noise for a re-encoded or resized copy, and
a few peaks where a word or a figure has changed. Tombstones store it, so its definition is a stored format.

Faint pictures all differ little, so the noise that a copy may have shrinks with the contrast, to none.

One camera or scanner gives all its pictures one size and one compression, and two shots may differ less than
a copy does. So two such files must have the very same pixels, at most after one of them is saved again.
"""

import contextlib
import functools
import hashlib
import io
from typing import Any, NamedTuple

import numpy as np
from PIL import Image
from PIL.JpegImagePlugin import JpegImageFile, get_sampling

_SIDES = (8, 16, 32, 64, 128)
_COLOR_SIDE = 8
_GROUP = 8
_GRAY_SIDE = 32
_OUTLINE_SIDE = 4
# Sums count in this fraction of a grey level, since whole levels would round a dark picture's detail away.
_STEPS = 256
_SAVES = 2
# The brightest share of a picture. A lamp or a clock doesn't make the rest of a night shot less faint.
_HIGHLIGHTS = 0.05
# The limits are in grey levels, from benchmarks/fingerprints.py. They hold in full from _FULL_CONTRAST on.
OUTLINE_LIMIT = 12
_NOISE_LIMIT = 9
_COLOR_LIMIT = 12
_FULL_CONTRAST = 24
_PEAK_OVER_NOISE = 4
# A peak that rounding alone can give.
_ROUNDING = 2
# Under this many pixels, a JPEG's halved colour resolution shows in the colour sums.
_SMALL = 96


class Fingerprint(NamedTuple):
    shorter_side: int
    contrast: float  # the standard deviation of its grey levels, without _HIGHLIGHTS
    outline: bytes  # 16 mean grey levels, which rule out most pictures without a decode
    color: bytes
    sums: list[bytes]  # one for each of _SIDES
    encoding: bytes  # a hash of its size and its JPEG settings, or of its size and its kind of file
    pixels: list[bytes]  # a hash of them all, and for a JPEG one after each of _SAVES with its own settings


def fingerprint(data: bytes, picture: Image.Image) -> Fingerprint:
    """Of a file, and its RGB picture at full size."""
    luma, settings = picture.convert("L"), _jpeg_settings(data)
    exact = luma.convert("F")
    squares = [_squeezed(exact, side) for side in _SIDES]
    return Fingerprint(
        shorter_side=min(picture.size),
        contrast=float(np.minimum(squares[-1], np.quantile(squares[-1], 1 - _HIGHLIGHTS)).std()),
        outline=outlines(_squeezed(luma, _GRAY_SIDE)[None]).tobytes(),
        color=_sums(np.stack([_squeezed(band.convert("F"), _COLOR_SIDE) for band in picture.split()])),
        sums=list(map(_sums, squares)),
        encoding=hashlib.sha256(repr((picture.size, settings or data[:2])).encode()).digest()[:8],
        pixels=_pixel_hashes(picture, settings),
    )


def _jpeg_settings(data: bytes) -> dict[str, Any]:
    try:
        file = JpegImageFile(io.BytesIO(data))
        tables = [list(table) for _, table in sorted(file.quantization.items())]
        return {"qtables": tables, "subsampling": get_sampling(file)}
    except (OSError, SyntaxError, ValueError):
        return {}


def _pixel_hashes(picture: Image.Image, settings: dict[str, Any]) -> list[bytes]:
    def hashed(picture: Image.Image) -> bytes:
        digest = hashlib.sha256(repr(picture.size).encode())
        digest.update(picture.tobytes())
        return digest.digest()

    hashes = [hashed(picture)]
    with contextlib.suppress(OSError, ValueError):  # settings that can't be written
        for _ in range(_SAVES if settings else 0):
            picture.save(saved := io.BytesIO(), "JPEG", **settings)
            picture = JpegImageFile(io.BytesIO(saved.getvalue()))
            hashes.append(hashed(picture))
    return hashes


def outlines(grays: np.ndarray) -> np.ndarray:
    """The outline of each square grey thumbnail."""
    block = grays.shape[1] // _OUTLINE_SIDE
    means = grays.reshape(-1, _OUTLINE_SIDE, block, _OUTLINE_SIDE, block).mean(axis=(2, 4))
    return means.round().astype(np.uint8).reshape(-1, _OUTLINE_SIDE**2)


def same_picture(first: Fingerprint, second: Fingerprint) -> bool:
    """Whether the two differ only by noise, at each size that the smaller picture can show."""
    if not set(first.pixels).isdisjoint(second.pixels):
        return True
    if first.encoding == second.encoding:
        return False
    contrast = min(first.contrast, second.contrast)
    share = min(1, contrast / _FULL_CONTRAST)
    pixels = min(first.shorter_side, second.shorter_side)
    if _rms(_difference(first.color, second.color)) >= share * _COLOR_LIMIT * (3 if pixels < _SMALL else 1):
        return False
    for side, ours, theirs in zip(_SIDES, first.sums, second.sums, strict=True):
        difference = _difference(ours, theirs)
        # A codec's noise is faint only where several pixels are averaged.
        if (side == _SIDES[0] or 3 * side <= pixels) and _rms(difference) >= share * _NOISE_LIMIT:
            return False
        peak = _PEAK_OVER_NOISE * (np.quantile(difference, 0.9) + share)
        if contrast < _NOISE_LIMIT:  # a codec's noise would hide any change in it
            peak = min(peak, contrast)
        if 1.5 * side <= pixels and difference.max() > max(peak, _ROUNDING):
            return False
    return True


def _squeezed(picture: Image.Image, side: int) -> np.ndarray:
    return np.asarray(picture.resize((side, side), Image.Resampling.BILINEAR))


def _sums(levels: np.ndarray) -> bytes:
    steps = (levels.ravel() * _STEPS).round().astype(np.uint16)
    added, subtracted = steps[_groups(len(steps))].sum(axis=1, dtype=np.uint16)
    return (added - subtracted).astype("<u2").tobytes()


@functools.cache
def _groups(count: int) -> np.ndarray:
    """From a hash, because NumPy doesn't promise that a seed keeps its sequence."""
    ranks = np.frombuffer(hashlib.shake_128(b"shardmill fingerprint").digest(8 * count), "<u8")
    return np.argsort(ranks, kind="stable").reshape(2, _GROUP // 2, -1)


def _difference(first: bytes, second: bytes) -> np.ndarray:
    wrapped = np.frombuffer(first, "<i2") - np.frombuffer(second, "<i2")
    return np.abs(wrapped / _STEPS)


def _rms(values: np.ndarray) -> float:
    return float(np.sqrt(np.mean(values**2)))
