"""Antialiased bilinear resizing, in integers and portable vectors: every CPU gives the same pixels.

One pass resizes a matrix of bytes downwards, along whole vectors, and transposes it. The first pass turns
[y][x][channel] into [x][channel][y], and the second turns that into [channel][y][x].
"""

import functools
from collections.abc import Callable

import numpy as np
from llvmlite import ir
from PIL import Image

from shardmill.machine_code import I8, I16, I32, I64, POINTER, Routine, addresses, padded, splat

# The side of the square of bytes that is transposed at once.
_TILE = 16
# The bytes of a row that are blended at once.
_RUN = 64
# Pillow keeps four bytes to a pixel.
_PIXEL_BYTES = 4
# A row's weights add up to 1 << 8, so that a weighted sum of bytes fits 16 bits.
_WEIGHT_BITS = 8


def crop_and_resize(picture: Image.Image, box: tuple[int, ...], flip: bool, out: np.ndarray) -> None:
    """Put a box (left, top, right, bottom) of an RGB picture into `out`: uint8, (3, height, width)."""
    left, top, right, bottom = box
    height, width = out.shape[1:]
    cropped = np.empty((bottom - top, padded((right - left) * _PIXEL_BYTES, _RUN)), np.uint8)
    # Pasting onto an array's memory crops in one copy, where the public `crop` and `tobytes` make
    # four, which adds 4 to 7% to a photo's decoding and resizing.
    size = cropped.shape[1] // _PIXEL_BYTES, len(cropped)
    canvas = Image.frombuffer("RGBX", size, cropped, "raw", "RGBX", 0, 1)
    canvas.im.paste(picture.im, (-left, -top, picture.width - left, picture.height - top))
    by_x = _blend_and_transpose(cropped, _filter(bottom - top, height))
    across = _filter(right - left, width)
    planes = _blend_and_transpose(by_x.reshape(size[0], -1), across[::-1].copy() if flip else across)
    out[:] = planes.reshape(_PIXEL_BYTES, -1, planes.shape[1])[:3, :height, :width]


@functools.lru_cache(1024)
def _filter(old: int, new: int) -> np.ndarray:
    """Pillow's triangle filter. For each new row: the first old row that it blends, then the weights."""
    # In units of 1 / (2 * new) old rows, where every centre is a whole number.
    centres, reach = np.arange(old, 2 * new * old, 2 * old), 2 * max(old, new)
    taps = min(old, -(-reach // new))
    firsts = np.minimum(np.maximum((centres + (new - reach)) // (2 * new), 0), old - taps)
    distances = np.abs(2 * new * firsts - centres + np.arange(new, 2 * new * taps, 2 * new)[:, None])
    running = np.maximum(reach - distances, 0).cumsum(0)
    # Rounding the running total, and not each weight, keeps the sum exact.
    running = ((running << _WEIGHT_BITS) + running[-1] // 2) // running[-1]
    return np.vstack([firsts, running[0], running[1:] - running[:-1]]).T.astype(np.int32, order="C")


def _blend_and_transpose(matrix: np.ndarray, filter: np.ndarray) -> np.ndarray:
    """`matrix` has rows of whole runs. The result's rows are padded to whole tiles."""
    columns, (rows, entries) = matrix.shape[1], filter.shape
    blended = np.empty((padded(rows, _TILE), columns), np.uint8)
    target = np.empty(blended.shape[::-1], np.uint8)
    resize_kernel()(*addresses(matrix, filter, blended, target), columns, rows, len(blended), entries)
    return target


@functools.cache
def resize_kernel() -> Callable[..., float]:
    """Nothing is unrolled that need not be, since the first batch waits while this is compiled."""
    code = Routine(*[POINTER] * 4, *[I64] * 4)
    matrix, filter, blended, target, columns, rows, padded_rows, entries = code.function.args
    with code.loop(rows) as row:
        own = code.at(filter, code.mul(row, entries), 4)
        _blend_row(code, matrix, columns, own, code.sub(entries, I64(1)), code.at(blended, row, columns))
    _transpose(code, blended, padded_rows, columns, target)
    return code.callable()


def _blend_row(
    code: Routine, matrix: ir.Value, columns: ir.Value, entry: ir.Value, taps: ir.Value, target: ir.Value
) -> None:
    bytes_, words = ir.VectorType(I8, _RUN), ir.VectorType(I16, _RUN)
    first = code.at(matrix, code.zext(code.read(I32, entry), I64), columns)
    with code.loop(code.udiv(columns, I64(_RUN))) as run:
        start, total = code.at(first, run, _RUN), [splat(code, I16(1 << _WEIGHT_BITS - 1), _RUN)]
        with code.loop(taps, total) as tap:
            weight = code.trunc(code.read(I32, code.at(code.at(entry, 4), tap, 4)), I16)
            line = code.zext(code.read(bytes_, code.at(start, tap, columns)), words)
            total[0] = code.add(total[0], code.mul(line, splat(code, weight, _RUN)))
        mean = code.lshr(total[0], splat(code, I16(_WEIGHT_BITS), _RUN))
        code.write(code.trunc(mean, bytes_), code.at(target, run, _RUN))


def _transpose(code: Routine, matrix: ir.Value, rows: ir.Value, columns: ir.Value, target: ir.Value) -> None:
    half = _TILE // 2
    riffles = [
        ir.VectorType(I32, _TILE)([first + lane // 2 + lane % 2 * _TILE for lane in range(_TILE)])
        for first in (0, half)
    ]
    with code.loop(code.udiv(rows, I64(_TILE))) as down, code.loop(code.udiv(columns, I64(_TILE))) as across:
        source = code.at(matrix, code.add(code.mul(down, columns), across), _TILE)
        lines = [code.read(ir.VectorType(I8, _TILE), code.at(source, n, columns)) for n in range(_TILE)]
        # Riffling the first half of the lines with the second, once for each bit of an index.
        with code.loop(I64(half.bit_length()), lines):
            pairs = zip(lines[:half], lines[half:], strict=True)
            lines[:] = [code.shuffle_vector(*pair, riffle) for pair in pairs for riffle in riffles]
        corner = code.at(target, code.add(code.mul(across, rows), down), _TILE)
        for n, line in enumerate(lines):
            code.write(line, code.at(corner, n, rows))
