"""Antialiased bilinear resizing, in integers and portable vectors: every CPU gives the same pixels.

One pass resizes a matrix of bytes downwards, along whole vectors, and transposes it. The first pass turns
[y][x][channel] into [x][channel][y], and the second turns that into [channel][y][x].
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from llvmlite import ir
from PIL import Image

from shardmill.machine_code import I8, I16, I32, I64, POINTER, Routine, aligned_empty, padded, splat

# The side of a square of bytes. Two, one above the other, are transposed at once.
_TILE = 16
_STRIP = 2 * _TILE
# The bytes of a row that are blended at once.
_RUN = 64
# Pillow keeps four bytes to a pixel.
_PIXEL_BYTES = 4
# A row's weights add up to 1 << 8, so that a weighted sum of bytes fits 16 bits.
_WEIGHT_BITS = 8
# What one huge picture needed is given back.
_MOST_IDLE_BYTES = 64 << 20


class _Filter(NamedTuple):
    """For each new row: the first old row that it blends, then `taps` weights."""

    entries: np.ndarray
    address: int
    taps: int


class Resizer:
    """Works in the same memory for picture after picture, which so stays in the CPU's cache. One a thread."""

    def __init__(self) -> None:
        self._memory, self._address = np.empty(0, np.uint8), 0
        self._canvases: dict[int, Image.Image] = {}

    def crop_and_resize(
        self, picture: Image.Image, box: tuple[int, ...], flip: bool, out: np.ndarray
    ) -> None:
        """Put a box (left, top, right, bottom) of an RGB picture into `out`: uint8, (3, height, width)."""
        left, top, right, bottom = box
        height, width = out.shape[1:]
        rows, columns = padded(height, _STRIP), padded(width, _STRIP)
        line = padded((right - left) * _PIXEL_BYTES, _RUN)
        # The memory holds the crop, the first pass's result, a strip, and the second pass's result.
        by_x = (bottom - top) * line
        strip = by_x + padded((line // _PIXEL_BYTES * 3 + 1) * rows + _RUN, _RUN)
        planes = strip + _STRIP * max(line, padded(3 * rows, _RUN))
        end = planes + 3 * rows * columns
        if not end <= len(self._memory) <= max(2 * end, _MOST_IDLE_BYTES):
            self._memory, self._canvases = aligned_empty((end + end // 4,), np.uint8), {}
            self._address = self._memory.ctypes.data

        # Pasting onto an array's memory crops in one copy, where the public `crop` and `tobytes` make
        # four, which adds 4 to 7% to a photo's decoding and resizing.
        old_width, old_height = picture.size
        self._canvas(line).im.paste(picture.im, (-left, -top, old_width - left, old_height - top))
        start, one_pass = self._address, resize_kernel()
        down, across = _filter(bottom - top, height, False), _filter(right - left, width, flip)
        # Three rows to four columns: a pixel's unused byte is overwritten by the next pixel's red.
        one_pass(start, down.address, start + strip, start + by_x, line, height, down.taps, 3)
        fits = (rows, columns) == (height, width) and out.flags.c_contiguous
        target = out.ctypes.data if fits else start + planes
        one_pass(start + by_x, across.address, start + strip, target, 3 * rows, width, across.taps, 4)
        if not fits:
            out[:] = self._memory[planes:end].reshape(3, rows, columns)[:, :height, :width]

    def _canvas(self, line: int) -> Image.Image:
        """The whole memory as a picture whose rows have this many bytes."""
        if line not in self._canvases:
            size = line // _PIXEL_BYTES, len(self._memory) // line
            self._canvases[line] = Image.frombuffer("RGBX", size, self._memory, "raw", "RGBX", 0, 1)
        return self._canvases[line]


@functools.lru_cache(4096)
def _filter(old: int, new: int, mirrored: bool) -> _Filter:
    entries = _filter(old, new, False).entries[::-1].copy() if mirrored else _triangle(old, new)
    return _Filter(entries, entries.ctypes.data, entries.shape[1] - 1)


def _triangle(old: int, new: int) -> np.ndarray:
    """Pillow's filter, in units of 1 / (2 * new) old rows, where every centre is a whole number."""
    centres, reach = np.arange(old, 2 * new * old, 2 * old), 2 * max(old, new)
    taps = min(old, -(-reach // new))
    firsts = np.minimum(np.maximum((centres + (new - reach)) // (2 * new), 0), old - taps)
    distances = np.abs(2 * new * firsts - centres + np.arange(new, 2 * new * taps, 2 * new)[:, None])
    running = np.maximum(reach - distances, 0).cumsum(0)
    # Rounding the running total, and not each weight, keeps the sum exact.
    running = ((running << _WEIGHT_BITS) + running[-1] // 2) // running[-1]
    return np.vstack([firsts, running[0], running[1:] - running[:-1]]).T.astype(np.int32, order="C")


@functools.cache
def resize_kernel() -> Callable[..., float]:
    """One pass, a strip of new rows at a time. Every four columns become `kept` rows of whole strips.

    Nothing is unrolled that need not be, since the first batch waits while this is compiled.
    """
    code = Routine(*[POINTER] * 4, *[I64] * 4)
    matrix, filter, strip, target, columns, rows, taps, kept = code.function.args
    runs, strips = (
        code.udiv(code.add(count, I64(unit - 1)), I64(unit))
        for count, unit in ((columns, _RUN), (rows, _STRIP))
    )
    line = code.mul(runs, I64(_RUN))
    with code.loop(strips) as number:
        first = code.mul(number, I64(_STRIP))
        count = code.instruction("llvm.umin.i64", I64, code.sub(rows, first), I64(_STRIP))
        with code.loop(count) as row:
            entry = code.at(filter, code.mul(code.add(first, row), code.add(taps, I64(1))), 4)
            _blend_row(code, matrix, columns, runs, entry, taps, code.at(strip, row, line))
        _transpose(code, strip, line, columns, code.at(target, first), code.mul(strips, I64(_STRIP)), kept)
    return code.callable()


def _blend_row(
    code: Routine,
    matrix: ir.Value,
    columns: ir.Value,
    runs: ir.Value,
    entry: ir.Value,
    taps: ir.Value,
    target: ir.Value,
) -> None:
    bytes_, words = ir.VectorType(I8, _RUN), ir.VectorType(I16, _RUN)
    first = code.at(matrix, code.zext(code.read(I32, entry), I64), columns)
    with code.loop(runs) as run:
        start, total = code.at(first, run, _RUN), [splat(code, I16(1 << _WEIGHT_BITS - 1), _RUN)]
        with code.loop(taps, total) as tap:
            weight = code.trunc(code.read(I32, code.at(code.at(entry, 4), tap, 4)), I16)
            line = code.zext(code.read(bytes_, code.at(start, tap, columns)), words)
            total[0] = code.add(total[0], code.mul(line, splat(code, weight, _RUN)))
        mean = code.lshr(total[0], splat(code, I16(_WEIGHT_BITS), _RUN))
        code.write(code.trunc(mean, bytes_), code.at(target, run, _RUN))


def _transpose(
    code: Routine,
    strip: ir.Value,
    line: ir.Value,
    columns: ir.Value,
    target: ir.Value,
    target_line: ir.Value,
    kept: ir.Value,
) -> None:
    half, lanes = _TILE // 2, ir.VectorType(I32, _STRIP)
    # Each tile keeps to its own half of a vector, as the CPU's instructions do.
    riffles = [
        lanes([tile + first + n // 2 + n % 2 * _STRIP for tile in (0, _TILE) for n in range(_TILE)])
        for first in (0, half)
    ]
    with code.loop(code.udiv(columns, I64(_TILE))) as across:
        source = code.at(strip, across, _TILE)
        rows = [code.read(ir.VectorType(I8, _TILE), code.at(source, n, line)) for n in range(_STRIP)]
        both = lanes(list(range(_STRIP)))
        lines = [code.shuffle_vector(*pair, both) for pair in zip(rows[:_TILE], rows[_TILE:], strict=True)]
        # Riffling the first half of the lines with the second, once for each bit of an index.
        with code.loop(I64(half.bit_length()), lines):
            pairs = zip(lines[:half], lines[half:], strict=True)
            lines[:] = [code.shuffle_vector(*pair, riffle) for pair in pairs for riffle in riffles]
        group = code.mul(kept, target_line)
        corner = code.at(target, code.mul(across, I64(_TILE // 4)), group)
        for n, column in enumerate(lines):
            code.write(column, code.at(code.at(corner, n // 4, group), n % 4, target_line))
