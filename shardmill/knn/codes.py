"""Low-precision copies of rows, each with a proven bound on how far it is from its original.

If x̂ and ŷ are the codes of x and y, and e their errors, then ‖x − y‖ ≥ ‖x̂ − ŷ‖ − e_x − e_y by the triangle
inequality. A screen computes ‖x̂ − ŷ‖² as norm_x + norm_y − 2·scale_x·scale_y·dot in float32. The stored norms
are shrunk by more than all the rounding in that sum and in the comparisons after it, so it never overstates.
"""

import math
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import numpy as np

from shardmill.knn.jit import kernel, summing_kernel
from shardmill.knn.job import Frame
from shardmill.knn.multiply import STRIP, UNROLL, InstructionSet
from shardmill.knn.points import Points
from shardmill.knn.rows import Source, load_row, row_buffer, source
from shardmill.knn.workers import run_all
from shardmill.machine_code import aligned_empty, padded
from shardmill.samples.blocks import blocks

# Codes are padded to a multiple of this many rows: whole strips, and whole words of the scan.
ROW_MULTIPLE = 2 * STRIP
# Beyond this width an int8 dot product could overflow int32.
WIDEST_INT8 = 1 << 16
_EPSILON = 2.0**-23
# Clipping never moves two points apart, so it keeps a lower bound valid and its squares finite.
_CLIP = 2.0**40
# More than underflow can cost, even where denormal numbers are flushed to zero.
_ERROR_FLOOR = 2.0**-40
_NARROW_NORM = 181.0


class Codes(NamedTuple):
    """`values` has a row's worth of bytes for each row. Padding has NaN norms, so it is never a candidate."""

    values: np.ndarray
    scales: np.ndarray
    norms: np.ndarray
    errors: np.ndarray

    def part(self, rows: slice) -> "Codes":
        return Codes(*(array[rows.start : padded_rows(rows.stop)] for array in self))


class Packing(NamedTuple):
    """See `multiply`. With a panel of 1 and no `header` step, the codes are a plain matrix."""

    panel: int
    chunks: int
    steps: int
    header: int
    offset: int
    largest_code: int
    narrow: bool


def padded_rows(count: int) -> int:
    return padded(count, ROW_MULTIPLE)


@dataclass(frozen=True)
class Screen:
    """A kind of code for vectors of `width`: int8 in some packing, or float32 without one."""

    width: int
    packing: Packing | None = None
    isa: InstructionSet | None = None

    @classmethod
    def packed(cls, width: int, isa: InstructionSet) -> "Screen":
        chunks = -(-width // isa.chunk_width)
        steps = padded(-(-width // (4 * chunks)), UNROLL)
        return cls(width, Packing(isa.panel, chunks, steps, 1, isa.offset, isa.largest_code, isa.narrow), isa)

    @classmethod
    def int8_matrix(cls, width: int) -> "Screen":
        return cls(width, Packing(1, 1, padded(width, 32) // 4, 0, 0, 127, False))

    @property
    def row_bytes(self) -> int:
        packing = self.packing
        return 4 * (packing.chunks * (packing.steps + packing.header) if packing else self.width)

    @property
    def shrink(self) -> float:
        """The share that is taken off the norms. An integer dot product is exact; a float32 one is not."""
        return _EPSILON * (32 if self.packing else 32 + self.width)

    def encode(
        self,
        points: Points,
        rows: np.ndarray,
        frame: Frame,
        *,
        threads: bool = False,
        least_scales: np.ndarray | None = None,
    ) -> Codes:
        count = padded_rows(len(rows))
        dtype = np.dtype(np.int8 if self.packing else np.float32)
        values = aligned_empty((count, self.row_bytes // dtype.itemsize), dtype)
        values[-ROW_MULTIPLE:] = 0
        scales, norms, errors = (np.full(count, value, np.float32) for value in (1, np.nan, 0))
        if self.packing:
            scales[: len(rows)] = 0 if least_scales is None else least_scales
        codes = Codes(values, scales, norms, errors)
        origin = source(points)

        def fill(block: slice) -> None:
            framing = origin, rows[block], frame.center, frame.scale, row_buffer(points)
            if self.packing is None:
                _encode_floats(*framing, 1 - self.shrink, codes.part(block))
                return
            width = 4 * self.packing.chunks * self.packing.steps
            work = _signs(width), np.zeros((2, width), np.float32), np.zeros(width, np.int8)
            part = codes.part(block)
            words = part.values.reshape(-1).view(np.uint32)
            _encode_int8(*framing, 1 - self.shrink, part, self.packing, words, *work, work[2].view(np.uint32))

        run_all(fill, blocks(len(rows), 32 * ROW_MULTIPLE if threads else count))
        return codes


@cache
def _signs(width: int) -> np.ndarray:
    return np.random.default_rng(0).choice(np.array([-1, 1], np.float32), width)


@kernel
def frame_row(loaded: np.ndarray, center: np.ndarray, scale: float, out: np.ndarray) -> None:
    for j in range(len(center)):
        out[j] = min(max((loaded[j] - center[j]) * scale, -_CLIP), _CLIP)
    for j in range(len(center), len(out)):
        out[j] = 0


@summing_kernel
def _squared_norm(values: np.ndarray) -> float:
    total = 0.0
    for j in range(len(values)):
        total += np.float64(values[j]) * np.float64(values[j])
    return total


@kernel
def _encode_floats(
    points: Source,
    rows: np.ndarray,
    center: np.ndarray,
    scale: float,
    loaded: np.ndarray,
    kept_share: float,
    codes: Codes,
) -> None:
    for i in range(len(rows)):
        load_row(points, rows[i], rows[min(i + 1, len(rows) - 1)], loaded)
        frame_row(loaded, center, scale, codes.values[i])
        norm = _squared_norm(codes.values[i])
        codes.norms[i] = norm * kept_share
        codes.errors[i] = _EPSILON * math.sqrt(norm) + _ERROR_FLOOR


@kernel
def _encode_int8(
    points: Source,
    rows: np.ndarray,
    center: np.ndarray,
    scale: float,
    loaded: np.ndarray,
    kept_share: float,
    codes: Codes,
    packing: Packing,
    words: np.ndarray,
    signs: np.ndarray,
    work: np.ndarray,
    code: np.ndarray,
    code_words: np.ndarray,
) -> None:
    width = len(code)
    passes = int(math.log2(width))
    gain = math.sqrt(2.0**passes)
    for i in range(len(rows)):
        load_row(points, rows[i], rows[min(i + 1, len(rows) - 1)], loaded)
        frame_row(loaded, center, scale, work[0])
        _rotate(work, signs, passes)
        rotated = work[passes % 2]
        unit = max(_unit(rotated, packing), np.float32(codes.scales[i] * gain))
        residue, squares = _round(rotated, unit, code)
        _pack(code_words, packing, i, words)
        codes.scales[i] = unit / gain
        codes.norms[i] = (unit / gain) ** 2 * squares * kept_share
        error = math.sqrt(residue) * (1 + width * _EPSILON) / gain
        # Each pass of the rotation, and each step around it, rounds by half an epsilon of the length.
        rounding = (passes + 4) * _EPSILON * (math.sqrt(squares) * unit / gain + error)
        codes.errors[i] = error + rounding + _ERROR_FLOOR


@kernel
def _rotate(work: np.ndarray, signs: np.ndarray, passes: int) -> None:
    """Spread large coordinates over the others, by Hadamard passes from one row of `work` to the other."""
    for j in range(len(signs)):
        work[0, j] *= signs[j]
    for iteration in range(passes):
        _butterflies(work[iteration & 1], work[1 - (iteration & 1)])


@kernel
def _butterflies(values: np.ndarray, out: np.ndarray) -> None:
    """√2 times an orthogonal map, at any even width. Unsigned indices let it vectorise."""
    half = len(values) // 2
    for j in range(half):
        first, second = values[j], values[np.uint64(j + half)]
        out[np.uint64(2 * j)], out[np.uint64(2 * j + 1)] = first + second, first - second


@summing_kernel
def _unit(values: np.ndarray, packing: Packing) -> np.float32:
    """The smallest quantisation step at which the product can't overflow."""
    bits, peak = values.view(np.int32), np.int32(0)
    for j in range(len(bits)):
        peak = max(peak, np.int32(bits[j] & 0x7FFFFFFF))
    unit = max(np.int32(peak).view(np.float32) / packing.largest_code, _ERROR_FLOOR**1.25)
    if packing.narrow:
        size = 4 * packing.steps
        # Rounding moves each of a sum's size / 2 coordinates by at most one half.
        room = _NARROW_NORM - 0.51 * math.sqrt(size / 2)
        for chunk in range(packing.chunks):
            part = values[chunk * size : (chunk + 1) * size]
            low = high = np.float32(0)
            for j in range(size):
                square = part[j] * part[j]
                low += np.float32(0) if j & 2 else square
                high += square if j & 2 else np.float32(0)
            unit = max(unit, math.sqrt(max(low, high)) / room)
    return np.float32(unit)


@summing_kernel
def _round(values: np.ndarray, unit: np.float32, code: np.ndarray) -> tuple[np.float64, np.int64]:
    inverse, residue, squares = np.float32(1) / unit, np.float32(0), np.int32(0)
    for j in range(len(values)):
        rounded = np.rint(values[j] * inverse)
        gap = values[j] - rounded * unit
        residue += gap * gap
        whole = np.int32(rounded)
        code[j] = whole
        squares = np.int32(squares + np.int32(whole * whole))
    return np.float64(residue), np.int64(squares)


@kernel
def _pack(code: np.ndarray, packing: Packing, row: int, words: np.ndarray) -> None:
    panel, steps = packing.panel, packing.steps
    chunk_words = (steps + packing.header) * panel
    for chunk in range(packing.chunks):
        part = code[chunk * steps : (chunk + 1) * steps]
        out = words[(row // panel * packing.chunks + chunk) * chunk_words + row % panel :]
        for step in range(steps):
            out[np.uint64((step + packing.header) * panel)] = part[step]
        if packing.header:
            low = high = np.int32(0)
            for step in range(steps):
                word = part[step]
                low = np.int32(low + np.int8(word) + np.int8(word >> 8))
                high = np.int32(high + np.int8(word >> 16) + np.int8(word >> 24))
            if packing.narrow:
                out[0] = (-packing.offset * low & 0xFFFF) | (-packing.offset * high & 0xFFFF) << 16
            else:
                out[0] = -packing.offset * (low + high)
