"""Machine code for int8 products on AVX2, at about twice the rate of ONNX Runtime's.

Both operands are cut into blocks of channels, each with a scale that keeps its codes' norm under NORM. By
Cauchy–Schwarz a block's product then fits an int16, so a step takes two instructions and not three. The
sums may wrap on the way, and are still exact.

A position's record is its codes plus OFFSET, then its blocks' scales. Weights are [panel][tap][block] of
64-byte lines: the int16 sums that cancel OFFSET, the scales, then [column][4 channels] for each step.
"""

import ctypes
import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir

from shardmill.knn.jit import CACHE_LINE, F32, F64, I8, I16, I32, I64, POINTER, Routine, splat

ACTIVATIONS = ("", "Relu", "Gelu")
OFFSET = 128
WIDEST_BLOCK = 128
# An int16 sums half of a block. Rounding can lengthen that half by 4, and 181 squared is under 2 ** 15.
NORM = 177
PANEL = 16
TILE_ROWS = 5
GELU_REACH = 4.0

LANES = 8
FLOATS, WORDS = ir.VectorType(F32, LANES), ir.VectorType(I32, LANES)
SHORTS, BYTES = ir.VectorType(I16, 2 * LANES), ir.VectorType(I8, 4 * LANES)
ZEROS = FLOATS([0.0] * LANES)


@functools.cache
def kernels() -> tuple[Callable[..., float], Callable[..., float]]:
    """`_encode` and `_multiply`, compiled. They take addresses and integers, and release the GIL."""

    def compiled(code: Routine) -> Callable[..., float]:
        code.ret(F64(0))
        return ctypes.CFUNCTYPE(ctypes.c_double, *[ctypes.c_int64] * len(code.function.args))(code.compile())

    return compiled(_encode()), compiled(_multiply())


def _encode() -> Routine:
    """The records of `values * gains`, for float32 values (positions, blocks * width)."""
    code = Routine(POINTER, POINTER, POINTER, I64, I64, I64)
    values, gains, records, positions, blocks, width = code.function.args
    channels, turns = code.mul(blocks, width), code.udiv(width, I64(PANEL))
    with code.loop(positions) as position, code.loop(blocks) as block:
        record = code.at(records, position, code.add(channels, code.mul(blocks, I64(4))))
        first = code.mul(block, width)
        source = code.at(values, code.add(code.mul(position, channels), first), 4)

        def levelled(turn: Any) -> list[Any]:
            lines = (code.at(start, turn, CACHE_LINE) for start in (source, code.at(gains, first, 4)))
            return list(map(code.fmul, *(_read_line(code, FLOATS, line) for line in lines)))

        found = [ZEROS] * 2
        with code.loop(turns, found) as turn:
            low, high = (code.fmul(value, value) for value in levelled(turn))
            found[:] = code.fadd(found[0], code.fadd(low, high)), _max(code, found[1], _max(code, low, high))
        squares, peaks = found
        for distance in (4, 1):
            squares = code.fadd(squares, _swap(code, squares, distance))
        bound = _max(code, _times(code, peaks, 127**-2), _times(code, squares, NORM**-2))
        for distance in (4, 2, 1):
            bound = _max(code, _swap(code, bound, distance), bound)
        scale = code.instruction("llvm.sqrt.v8f32", FLOATS, _max(code, _all(1e-30), bound))
        code.write(code.extract_element(scale, I32(0)), code.at(code.at(record, channels), block, 4))
        inverse = code.fdiv(_all(1), scale)
        with code.loop(turns) as turn:
            shifted = (_fma(code, value, inverse, _all(OFFSET)) for value in levelled(turn))
            low, high = (code.instruction("llvm.x86.avx.cvt.ps2dq.256", WORDS, value) for value in shifted)
            both = code.shuffle_vector(low, high, ir.VectorType(I32, PANEL)(list(range(PANEL))))
            code.write(code.trunc(both, ir.VectorType(I8, PANEL)), code.at(code.at(record, first), turn, PANEL))
    return code


def _multiply() -> Routine:
    """activation(product + bias + residual), where a null residual is none.

    `sources` (rows, taps) names the record that each row reads at each tap.
    """
    code = Routine(*[POINTER] * 6, *[I64] * 7)
    records, sources, weights, bias, residual, out, *numbers = code.function.args
    rows, tiles_together, panels, taps, blocks, width, activation = numbers
    totals = [code.alloca(FLOATS) for _ in range(2 * TILE_ROWS)]
    block_bytes = code.add(code.mul(width, I64(PANEL)), I64(2 * CACHE_LINE))
    record_bytes = code.mul(blocks, code.add(width, I64(4)))
    tap_bytes = code.mul(blocks, block_bytes)
    panel_bytes = code.mul(taps, tap_bytes)
    tiles = _ceiling(code, rows, I64(TILE_ROWS))
    with code.loop(_ceiling(code, tiles, tiles_together)) as group, code.loop(panels) as panel:
        first = code.mul(group, tiles_together)
        columns = code.at(weights, panel, panel_bytes)
        with code.loop(_min(code, tiles_together, code.sub(tiles, first))) as tile:
            top = code.mul(code.add(first, tile), I64(TILE_ROWS))
            # The last tile does its last row again, where it would run over.
            own = [_min(code, code.add(top, I64(row)), code.sub(rows, I64(1))) for row in range(TILE_ROWS)]
            start = _read_line(code, FLOATS, code.at(bias, panel, CACHE_LINE))
            for value, total in zip(start * TILE_ROWS, totals, strict=True):
                code.store(value, total)
            with code.loop(taps) as tap:
                entries = (code.at(sources, code.add(code.mul(row, taps), tap), 4) for row in own)
                read = [code.at(records, code.zext(code.read(I32, at), I64), record_bytes) for at in entries]
                with code.loop(blocks) as block:
                    lines = code.at(code.at(columns, tap, tap_bytes), block, block_bytes)
                    sums = _block_sums(code, [code.at(each, block, width) for each in read], lines, width)
                    scale_at = code.add(code.mul(blocks, width), code.mul(block, I64(4)))
                    _add_scaled(code, totals, sums, [code.at(each, scale_at) for each in read], lines)
            places = [code.add(code.mul(row, panels), panel) for row in own]
            _finish(code, totals, places, residual, activation, out)
    return code


def _block_sums(code: Routine, rows: list[Any], lines: Any, width: Any) -> list[Any]:
    sums = _read_line(code, SHORTS, lines) * TILE_ROWS
    with code.loop(code.udiv(width, I64(PANEL)), sums) as turn:
        for step in range(4):
            line = code.at(code.at(lines, turn, 4 * CACHE_LINE), 2 + step, CACHE_LINE)
            loaded = _read_line(code, BYTES, line)
            for row, codes in enumerate(rows):
                word = code.read(I32, code.at(code.at(codes, turn, PANEL), step, 4))
                spread = code.bitcast(splat(code, word, LANES), BYTES)
                for place, vector in enumerate(loaded, 2 * row):
                    pairs = code.instruction("llvm.x86.avx2.pmadd.ub.sw", SHORTS, spread, vector)
                    # An empty statement pins the sum in a register, or LLVM regroups the sums and spills.
                    pin = ir.FunctionType(SHORTS, [SHORTS])
                    sums[place] = code.asm(pin, "", "=x,0", [code.add(sums[place], pairs)], side_effect=True)
    return sums


def _add_scaled(code: Routine, totals: list[Any], sums: list[Any], scales: list[Any], lines: Any) -> None:
    columns = _read_line(code, FLOATS, code.at(lines, CACHE_LINE))
    for place, total in enumerate(totals):
        whole = code.instruction("llvm.x86.avx2.pmadd.wd", WORDS, sums[place], SHORTS([1] * SHORTS.count))
        value = code.fmul(code.sitofp(whole, FLOATS), columns[place % 2])
        scale = splat(code, code.read(F32, scales[place // 2]), LANES)
        code.store(_fma(code, value, scale, code.load(total)), total)


def _finish(
    code: Routine, totals: list[Any], places: list[Any], residual: Any, activation: Any, out: Any
) -> None:
    def halves(matrix: Any) -> list[Any]:
        return [code.at(code.at(matrix, place, CACHE_LINE), half, 32) for place in places for half in (0, 1)]

    with code.if_then(code.icmp_unsigned("!=", residual, POINTER(None))):
        for total, half in zip(totals, halves(residual), strict=True):
            code.store(code.fadd(code.load(total), code.read(FLOATS, half)), total)
    for name, function in {"Relu": _relu, "Gelu": _gelu}.items():
        with code.if_then(code.icmp_signed("==", activation, I64(ACTIVATIONS.index(name)))):
            for total in totals:
                code.store(function(code, code.load(total)), total)
    for total, half in zip(totals, halves(out), strict=True):
        code.write(code.load(total), half)


def _relu(code: Routine, value: Any) -> Any:
    return _max(code, ZEROS, value)


def _gelu(code: Routine, value: Any) -> Any:
    """ReLU less a dip that depends on the magnitude alone."""
    size = code.instruction("llvm.fabs.v8f32", FLOATS, value)
    size = code.select(code.fcmp_ordered("<", size, _all(GELU_REACH)), size, _all(GELU_REACH))
    dip = functools.reduce(lambda total, term: _fma(code, total, size, term), map(_all, _dip_polynomial()))
    return code.fsub(_relu(code, value), dip)


@functools.cache
def _dip_polynomial() -> list[float]:
    """Highest power first. It is within 0.0003 of the dip."""
    sizes = np.linspace(0, GELU_REACH, 200)
    return np.polyfit(sizes, [size * math.erfc(size / 2**0.5) / 2 for size in sizes], 8).tolist()


def _read_line(code: Routine, kind: Any, line: Any) -> list[Any]:
    return [code.read(kind, code.at(line, half, 32)) for half in (0, 1)]


def _all(number: float) -> Any:
    return FLOATS([float(number)] * LANES)


def _times(code: Routine, value: Any, number: float) -> Any:
    return code.fmul(value, _all(number))


def _fma(code: Routine, *operands: Any) -> Any:
    return code.instruction("llvm.fma.v8f32", FLOATS, *operands)


def _max(code: Routine, first: Any, second: Any) -> Any:
    """A NaN in `second` comes through."""
    return code.select(code.fcmp_ordered(">", first, second), first, second)


def _swap(code: Routine, value: Any, distance: int) -> Any:
    return code.shuffle_vector(value, value, WORDS([lane ^ distance for lane in range(LANES)]))


def _min(code: Routine, first: Any, second: Any) -> Any:
    return code.select(code.icmp_signed("<", first, second), first, second)


def _ceiling(code: Routine, count: Any, size: Any) -> Any:
    return code.udiv(code.add(count, code.sub(size, I64(1))), size)
