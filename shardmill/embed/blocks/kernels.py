"""Machine code for a layer's product of block-coded values and weights, on x86.

Weights are [panel][tap][block][line][column of the panel][4 bytes]. A block's lines are the sums that cancel
the records' offset, the scales, and then the codes, four bytes at a time.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from llvmlite import ir

from shardmill.embed.blocks.codes import CHUNK, INT8, Coding
from shardmill.embed.blocks.vector_math import ceiling, gelu, intrinsic, relu, smaller_count
from shardmill.machine_code import F32, I16, I32, I64, POINTER, Routine, host_features, splat

ACTIVATIONS = ("", "Relu", "Gelu")
ProgramStep = Callable[[Routine, Any, Any, Any], Any]


@dataclass(frozen=True)
class Tile:
    """The sums that stay in registers: `rows` by `vectors` vectors. Every tile gives the same bits."""

    rows: int
    lanes: int
    vectors: int
    step: ProgramStep

    @classmethod
    def fastest(cls, outputs: int, coding: Coding) -> "Tile":
        features = host_features()
        wide = outputs % 64 == 0 and "avx512bw" in features
        step: ProgramStep
        if coding != INT8:
            step = Routine.add_word_products
        elif "avx512vnni" in features or ("avxvnni" in features and not wide):
            step = Routine.add_byte_quads
        else:
            step = Routine.add_byte_products
        return cls(6, 16, 4, step) if wide else cls(5, 8, 2, step)

    @property
    def narrow(self) -> bool:
        """Whether a column has two int16 sums in place of an int32."""
        return self.step is Routine.add_byte_products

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

    def add_products(self, code: Routine, sums: list[Any], words: list[Any], line: Any) -> None:
        """Add to each row's sums its word times every word of the line."""
        loaded = self.read(code, I32, line)
        for row, word in enumerate(words):
            spread = splat(code, code.read(I32, word), self.lanes)
            for place, vector in enumerate(loaded, row * self.vectors):
                sums[place] = self.step(code, sums[place], spread, vector)


@functools.cache
def multiplier(tile: Tile) -> Callable[..., float]:
    """Writes activation(product + bias + residual). The residual may be null, or the output itself.

    `sources` (rows, taps) names the record that each row reads at each tap. `width` is in bytes.
    """
    code = Routine(*[POINTER] * 6, *[I64] * 7)
    records, sources, weights, bias, residual, out, *numbers = code.function.args
    rows, tiles_together, panels, taps, blocks, width, activation = numbers
    totals = [code.alloca(ir.VectorType(F32, tile.lanes)) for _ in range(tile.rows * tile.vectors)]
    ahead = code.alloca(POINTER)
    block_bytes = code.mul(code.add(width, I64(8)), I64(tile.panel))
    record_bytes = code.mul(blocks, code.add(width, I64(4)))
    tap_bytes = code.mul(blocks, block_bytes)
    panel_bytes = code.mul(taps, tap_bytes)
    tiles = ceiling(code, rows, I64(tile.rows))
    with code.loop(ceiling(code, tiles, tiles_together)) as group:
        first = code.mul(group, tiles_together)
        count = smaller_count(code, tiles_together, code.sub(tiles, first))
        # While the tiles go through one panel, the next one comes into the cache, a little each iteration.
        pace = ceiling(code, I64((CHUNK + 2) * tile.panel), count)
        with code.loop(panels) as panel:
            columns = code.at(weights, panel, panel_bytes)
            code.store(code.at(columns, panel_bytes), ahead)
            with code.loop(count) as number:
                top = code.mul(code.add(first, number), I64(tile.rows))
                # The last tile does its last row again, where it would run over.
                own = [
                    smaller_count(code, code.add(top, I64(r)), code.sub(rows, I64(1)))
                    for r in range(tile.rows)
                ]
                places = [code.add(code.mul(row, panels), panel) for row in own]
                for place in places:
                    code.prefetch(code.at(out, place, 4 * tile.panel), 4 * tile.panel)
                for value, total in zip(tile.read(code, F32, bias, panel) * tile.rows, totals, strict=True):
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
    return code.callable()


def _block_sums(
    code: Routine, tile: Tile, rows: list[Any], lines: Any, width: Any, fetching: tuple[Any, Any]
) -> list[Any]:
    sums = tile.read(code, I16 if tile.narrow else I32, lines) * tile.rows
    ahead, pace = fetching
    with code.loop(code.udiv(width, I64(CHUNK)), sums) as iteration:
        wanted = code.load(ahead)
        code.prefetch(wanted, 2 * tile.panel, nearest=False)
        code.store(code.at(wanted, pace), ahead)
        for step in range(CHUNK // 4):
            words = [code.at(code.at(codes, iteration, CHUNK), step, 4) for codes in rows]
            line = code.at(code.at(lines, iteration, CHUNK * tile.panel), 2 + step, 4 * tile.panel)
            tile.add_products(code, sums, words, line)
    return sums


def _add_scaled(
    code: Routine, tile: Tile, totals: list[Any], sums: list[Any], scales: list[Any], lines: Any
) -> None:
    columns = tile.read(code, F32, lines, 1)
    for row, address in enumerate(scales):
        scale = splat(code, code.read(F32, address), tile.lanes)
        for place, column in enumerate(columns, row * tile.vectors):
            whole = code.pair_totals(sums[place]) if tile.narrow else sums[place]
            value = code.fmul(code.sitofp(whole, column.type), column)
            code.store(intrinsic(code, "fma", value, scale, code.load(totals[place])), totals[place])


def _finish(code: Routine, tile: Tile, totals: list[Any], places: list[Any], ending: tuple[Any, ...]) -> None:
    residual, activation, out = ending
    with code.if_then(code.icmp_unsigned("!=", residual, POINTER(None))):
        terms = [term for place in places for term in tile.read(code, F32, residual, place)]
        for total, term in zip(totals, terms, strict=True):
            code.store(code.fadd(code.load(total), term), total)
    for name, function in {"Relu": relu, "Gelu": gelu}.items():
        with code.if_then(code.icmp_signed("==", activation, I64(ACTIVATIONS.index(name)))):
            for total in totals:
                code.store(function(code, code.load(total)), total)
    parts = [part for place in places for part in tile.parts(code, out, place)]
    for total, part in zip(totals, parts, strict=True):
        code.write(code.load(total), part)
