"""Machine code for int8 products on x86 without VNNI.

Both operands are cut into blocks of channels, each with a scale that keeps its codes' norm under NORM. By
Cauchy–Schwarz a block's product then fits an int16, so a step takes two instructions where ONNX Runtime's
takes three. The sums may wrap on the way, and are still exact.

A position's record is its codes plus OFFSET, then its blocks' scales. Weights are [panel][tap][block][line]
[column of the panel][4 bytes]. A block's lines are the int16 sums that cancel OFFSET, the scales, and then
four channels at a time.
"""

import ctypes
import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from llvmlite import ir

from shardmill.machine_code import (
    F32,
    F64,
    I8,
    I16,
    I32,
    I64,
    POINTER,
    Routine,
    host_features,
    splat,
)

ACTIVATIONS = ("", "Relu", "Gelu")
OFFSET = 128
# An int16 sums half of a block. Rounding can lengthen that half by 4, and 181 squared is under 2 ** 15.
NORM = 177
WIDEST_BLOCK = 128
# The channels of one turn of the innermost loops.
TURN = 16
TILE_ROWS = 5
GELU_REACH = 4.0


@dataclass(frozen=True)
class Tile:
    """The sums that stay in registers: TILE_ROWS by `vectors` vectors. Every tile gives the same bits."""

    lanes: int
    vectors: int

    @classmethod
    def widest(cls, outputs: int) -> "Tile":
        return cls(16, 4) if outputs % 64 == 0 and "avx512bw" in host_features() else cls(8, 2)

    @property
    def panel(self) -> int:
        return self.lanes * self.vectors

    def parts(self, code: Routine, lines: Any, line: Any = 0) -> list[Any]:
        """Where each vector of a line starts."""
        start = code.at(lines, line, 4 * self.panel)
        return [code.at(start, vector, 4 * self.lanes) for vector in range(self.vectors)]

    def read(self, code: Routine, kind: Any, lines: Any, line: Any = 0) -> list[Any]:
        vector = ir.VectorType(kind, self.lanes * 32 // getattr(kind, "width", 32))
        return [code.read(vector, part) for part in self.parts(code, lines, line)]


@functools.cache
def encoder() -> Callable[..., float]:
    """Writes the records of `values * gains`, for float32 values (positions, blocks * width)."""
    code = Routine(POINTER, POINTER, POINTER, I64, I64, I64)
    values, gains, records, positions, blocks, width = code.function.args
    channels, turns = code.mul(blocks, width), code.udiv(width, I64(TURN))
    tile, zeros = Tile(8, 2), ir.VectorType(F32, 8)([0.0] * 8)
    with code.loop(positions) as position, code.loop(blocks) as block:
        record = code.at(records, position, code.add(channels, code.mul(blocks, I64(4))))
        first = code.mul(block, width)
        starts = code.at(values, code.add(code.mul(position, channels), first), 4), code.at(gains, first, 4)

        def levelled(turn: Any) -> list[Any]:
            return list(map(code.fmul, *(tile.read(code, F32, start, turn) for start in starts)))

        found = [zeros] * 2
        with code.loop(turns, found) as turn:
            low, high = (code.fmul(value, value) for value in levelled(turn))
            found[:] = code.fadd(found[0], code.fadd(low, high)), _max(code, found[1], _max(code, low, high))
        squares, peaks = found
        for distance in (4, 1):
            squares = code.fadd(squares, _swap(code, squares, distance))
        bound = _max(code, code.fmul(peaks, _all(zeros, 127**-2)), code.fmul(squares, _all(zeros, NORM**-2)))
        for distance in (4, 2, 1):
            bound = _max(code, _swap(code, bound, distance), bound)
        scale = _math(code, "sqrt", _max(code, _all(zeros, 1e-30), bound))
        code.write(code.extract_element(scale, I32(0)), code.at(code.at(record, channels), block, 4))
        inverse = code.fdiv(_all(zeros, 1), scale)
        with code.loop(turns) as turn:
            # Added to 2 ** 23, a number is rounded to a whole one, which stands in the lowest byte.
            rounded = (
                _math(code, "fma", each, inverse, _all(zeros, 2**23 + OFFSET)) for each in levelled(turn)
            )
            low, high = (code.bitcast(each, ir.VectorType(I32, 8)) for each in rounded)
            both = code.shuffle_vector(low, high, ir.VectorType(I32, TURN)(list(range(TURN))))
            code.write(code.trunc(both, ir.VectorType(I8, TURN)), code.at(code.at(record, first), turn, TURN))
    return _compiled(code)


@functools.cache
def multiplier(tile: Tile) -> Callable[..., float]:
    """Writes activation(product + bias + residual). The residual may be null, or the output itself.

    `sources` (rows, taps) names the record that each row reads at each tap.
    """
    code = Routine(*[POINTER] * 6, *[I64] * 7)
    records, sources, weights, bias, residual, out, *numbers = code.function.args
    rows, tiles_together, panels, taps, blocks, width, activation = numbers
    totals = [code.alloca(ir.VectorType(F32, tile.lanes)) for _ in range(TILE_ROWS * tile.vectors)]
    ahead = code.alloca(POINTER)
    block_bytes = code.mul(code.add(width, I64(8)), I64(tile.panel))
    record_bytes = code.mul(blocks, code.add(width, I64(4)))
    tap_bytes = code.mul(blocks, block_bytes)
    panel_bytes = code.mul(taps, tap_bytes)
    tiles = _ceiling(code, rows, I64(TILE_ROWS))
    with code.loop(_ceiling(code, tiles, tiles_together)) as group:
        first = code.mul(group, tiles_together)
        count = _min(code, tiles_together, code.sub(tiles, first))
        # While the tiles go through one panel, the next one comes into the cache, a little each turn.
        pace = _ceiling(code, I64((TURN + 2) * tile.panel), count)
        with code.loop(panels) as panel:
            columns = code.at(weights, panel, panel_bytes)
            code.store(code.at(columns, panel_bytes), ahead)
            with code.loop(count) as number:
                top = code.mul(code.add(first, number), I64(TILE_ROWS))
                # The last tile does its last row again, where it would run over.
                own = [_min(code, code.add(top, I64(r)), code.sub(rows, I64(1))) for r in range(TILE_ROWS)]
                places = [code.add(code.mul(row, panels), panel) for row in own]
                for place in places:
                    code.prefetch(code.at(out, place, 4 * tile.panel), 4 * tile.panel)
                for value, total in zip(tile.read(code, F32, bias, panel) * TILE_ROWS, totals, strict=True):
                    code.store(value, total)
                with code.loop(taps) as tap:
                    entries = (code.at(sources, code.add(code.mul(row, taps), tap), 4) for row in own)
                    read = [
                        code.at(records, code.zext(code.read(I32, at), I64), record_bytes) for at in entries
                    ]
                    with code.loop(blocks) as block:
                        lines = code.at(code.at(columns, tap, tap_bytes), block, block_bytes)
                        codes = [code.at(each, block, width) for each in read]
                        sums = _block_sums(code, tile, codes, lines, width, (ahead, pace))
                        scale_at = code.add(code.mul(blocks, width), code.mul(block, I64(4)))
                        _add_scaled(
                            code, tile, totals, sums, [code.at(each, scale_at) for each in read], lines
                        )
                _finish(code, tile, totals, places, (residual, activation, out))
    return _compiled(code)


def _compiled(code: Routine) -> Callable[..., float]:
    """It takes addresses and integers, and releases the GIL."""
    code.ret(F64(0))
    return ctypes.CFUNCTYPE(ctypes.c_double, *[ctypes.c_int64] * len(code.function.args))(code.compile())


def _block_sums(
    code: Routine, tile: Tile, rows: list[Any], lines: Any, width: Any, fetching: tuple[Any, Any]
) -> list[Any]:
    sums = tile.read(code, I16, lines) * TILE_ROWS
    ahead, pace = fetching
    with code.loop(code.udiv(width, I64(TURN)), sums) as turn:
        wanted = code.load(ahead)
        code.prefetch(wanted, 2 * tile.panel, nearest=False)
        code.store(code.at(wanted, pace), ahead)
        for step in range(TURN // 4):
            loaded = tile.read(code, I8, code.at(lines, turn, TURN * tile.panel), 2 + step)
            for row, codes in enumerate(rows):
                word = code.read(I32, code.at(code.at(codes, turn, TURN), step, 4))
                spread = splat(code, word, tile.lanes)
                for place, vector in enumerate(loaded, row * tile.vectors):
                    sums[place] = code.add_byte_products(sums[place], spread, vector)
    return sums


def _add_scaled(
    code: Routine, tile: Tile, totals: list[Any], sums: list[Any], scales: list[Any], lines: Any
) -> None:
    columns = tile.read(code, F32, lines, 1)
    for row, address in enumerate(scales):
        scale = splat(code, code.read(F32, address), tile.lanes)
        for place, column in enumerate(columns, row * tile.vectors):
            whole = code.pair_totals(sums[place])
            value = code.fmul(code.sitofp(whole, column.type), column)
            code.store(_math(code, "fma", value, scale, code.load(totals[place])), totals[place])


def _finish(code: Routine, tile: Tile, totals: list[Any], places: list[Any], ending: tuple[Any, ...]) -> None:
    residual, activation, out = ending
    with code.if_then(code.icmp_unsigned("!=", residual, POINTER(None))):
        terms = [term for place in places for term in tile.read(code, F32, residual, place)]
        for total, term in zip(totals, terms, strict=True):
            code.store(code.fadd(code.load(total), term), total)
    for name, function in {"Relu": _relu, "Gelu": _gelu}.items():
        with code.if_then(code.icmp_signed("==", activation, I64(ACTIVATIONS.index(name)))):
            for total in totals:
                code.store(function(code, code.load(total)), total)
    parts = [part for place in places for part in tile.parts(code, out, place)]
    for total, part in zip(totals, parts, strict=True):
        code.write(code.load(total), part)


def _relu(code: Routine, value: Any) -> Any:
    return _max(code, _all(value, 0), value)


def _gelu(code: Routine, value: Any) -> Any:
    """ReLU less a dip that depends on the magnitude alone."""
    size, reach = _math(code, "fabs", value), _all(value, GELU_REACH)
    size = code.select(code.fcmp_ordered("<", size, reach), size, reach)
    terms = (_all(value, term) for term in _dip_polynomial())
    dip = functools.reduce(lambda total, term: _math(code, "fma", total, size, term), terms)
    return code.fsub(_relu(code, value), dip)


@functools.cache
def _dip_polynomial() -> list[float]:
    """Highest power first. It is within 0.0003 of the dip. Rounding hides the last digits, which may vary."""
    sizes = np.linspace(0, GELU_REACH, 200)
    return np.polyfit(sizes, [size * math.erfc(size / 2**0.5) / 2 for size in sizes], 8).round(10).tolist()


def _all(like: Any, number: float) -> Any:
    return like.type([float(number)] * like.type.count)


def _math(code: Routine, name: str, *operands: Any) -> Any:
    kind = operands[0].type
    return code.instruction(f"llvm.{name}.v{kind.count}f32", kind, *operands)


def _max(code: Routine, first: Any, second: Any) -> Any:
    """A NaN in `second` comes through."""
    return code.select(code.fcmp_ordered(">", first, second), first, second)


def _swap(code: Routine, value: Any, distance: int) -> Any:
    order = [lane ^ distance for lane in range(value.type.count)]
    return code.shuffle_vector(value, value, ir.VectorType(I32, len(order))(order))


def _min(code: Routine, first: Any, second: Any) -> Any:
    return code.select(code.icmp_signed("<", first, second), first, second)


def _ceiling(code: Routine, count: Any, size: Any) -> Any:
    return code.udiv(code.add(count, code.sub(size, I64(1))), size)
