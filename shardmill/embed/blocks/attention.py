"""Multi-head attention in int16, on x86. Each token's head is one block, with a scale of its own.

A panel of queries lies along the lanes, so that the softmax over keys never crosses them.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir

from shardmill.embed.blocks.codes import CHUNK, INT16, encoder
from shardmill.embed.blocks.kernels import Tile
from shardmill.embed.blocks.vector_math import (
    ROUNDER,
    bits,
    ceiling,
    constant,
    intrinsic,
    larger,
    power_of_two,
    smaller_count,
)
from shardmill.machine_code import F32, I16, I32, I64, POINTER, Routine, addresses, host_features, splat

# A query's weights sum to INT16.largest before rounding. With this many, their products still fit an int32.
MOST_KEYS = 60_000


def fits_attention(keys: tuple[int, ...], heads: int) -> bool:
    batch, count, channels = keys
    return batch == 1 and count <= MOST_KEYS and channels % (heads * CHUNK) == 0


def code_attention(channels: int, heads: int, scale: float) -> dict[str, np.ndarray]:
    """The arguments of a BlockAttention."""
    return {"heads": np.array([heads]), "gains": np.full(channels, scale / math.log(2), np.float32)}


class BlockAttention:
    def __init__(self, heads: np.ndarray, gains: np.ndarray) -> None:
        self._heads, self._width = int(heads[0]), len(gains) // int(heads[0])
        self._gains = gains, np.ones_like(gains), np.ones_like(gains)
        self._tile = attention_tile(self._width)
        self._encode, self._attend = encoder(INT16), _kernel(self._tile)

    def bind(
        self, inputs: list[np.ndarray], outputs: list[np.ndarray], scratch: Callable[[int], np.ndarray]
    ) -> Callable[[], object]:
        """A call that fills the output from queries, keys and values. The caller keeps the arrays alive."""
        heads, width, line = self._heads, self._width, 4 * self._tile.panel
        queries, keys = inputs[0].shape[1], inputs[1].shape[1]
        record_bytes = INT16.record_bytes(heads * width, heads)
        work = [line * (width // 2 + 1), line * (keys + 1), 2 * width * (keys + 1)]
        sizes = [*work, *(record_bytes * each.shape[1] for each in inputs)]
        parts = addresses(*np.split(scratch(sum(sizes)), np.cumsum(sizes[:-1])))
        calls = [
            functools.partial(self._encode, *addresses(values, gains), records, values.shape[1], heads, width)
            for values, gains, records in zip(inputs, self._gains, parts[len(work) :], strict=True)
        ]
        calls.append(
            functools.partial(self._attend, *parts, *addresses(*outputs), queries, keys, heads, width)
        )
        return lambda: [call() for call in calls]


def attention_tile(width: int) -> Tile:
    """Its rows divide its panel, which divides a head."""
    rows, lanes = (8, 16) if width % 32 == 0 and "avx512bw" in host_features() else (4, 8)
    return Tile(rows, lanes, 2, Routine.add_word_products)


@functools.cache
def _kernel(tile: Tile) -> Callable[..., float]:
    code = _Attention(tile)
    with code.loop(code.heads) as code.head:
        code.pair_values()
        with code.loop(ceiling(code, code.query_count, I64(tile.panel))) as panel:
            first = code.mul(panel, I64(tile.panel))
            code.turn_queries(first)
            code.weigh(code.score())
            code.mix(first)
    return code.callable()


class _Attention(Routine):
    """A line has a word for each query of the panel.

    `turned` has the queries' codes and then a line of their scales. `weights` has a line for each key, and in
    the end one for each pair of keys. `paired` has the values of two keys in each word.
    """

    def __init__(self, tile: Tile) -> None:
        super().__init__(*[POINTER] * 7, *[I64] * 4)
        self.turned, self.weights, self.paired, self.queries, self.keys, self.values = self.function.args[:6]
        self.out, self.query_count, self.key_count, self.heads, self.width = self.function.args[6:]
        self.tile, self.floats = tile, ir.VectorType(F32, tile.lanes)
        self.head: Any = None
        self.words, self.pairs = self.udiv(self.width, I64(2)), ceiling(self, self.key_count, I64(2))
        self.code_bytes = self.mul(self.mul(self.heads, self.width), I64(INT16.size))
        self.record_bytes = self.add(self.code_bytes, self.mul(self.heads, I64(4)))

    def pair_values(self) -> None:
        halves, wholes = (ir.VectorType(kind, self.tile.lanes) for kind in (I16, I32))
        with self.loop(self.pairs) as pair:
            even = self.add(pair, pair)
            sources = [self._codes(self.values, key) for key in (even, self._key(self.add(even, I64(1))))]
            target = self.at(self.paired, self.mul(pair, self.width), 4)
            with self.loop(self.udiv(self.width, I64(self.tile.lanes))) as part:
                read = (self.read(halves, self.at(each, part, 2 * self.tile.lanes)) for each in sources)
                both = self._joined(*(self.zext(each, wholes) for each in read))
                self.write(both, self.at(target, part, 4 * self.tile.lanes))

    def turn_queries(self, first: Any) -> None:
        line = 4 * self.tile.panel
        with self.loop(I64(self.tile.panel)) as lane:
            query, column = self._query(self.add(first, lane)), self.at(self.turned, lane, 4)
            codes = self._codes(self.queries, query)
            with self.loop(self.udiv(self.width, I64(CHUNK))) as iteration:
                source, target = (
                    self.at(codes, iteration, 2 * CHUNK),
                    self.at(column, iteration, CHUNK // 2 * line),
                )
                for word in range(CHUNK // 2):
                    self.write(self.read(I32, self.at(source, word, 4)), self.at(target, word, line))
            self.write(self._scale(self.queries, query), self.at(column, self.words, line))

    def score(self) -> list[Any]:
        """Write the scores, which still lack their query's scale, and return each query's highest."""
        tile = self.tile
        highest = [self.floats([-math.inf] * tile.lanes)] * tile.vectors
        with self.loop(ceiling(self, self.key_count, I64(tile.rows)), highest) as number:
            keys = [self._key(self.add(self.mul(number, I64(tile.rows)), I64(r))) for r in range(tile.rows)]
            rows = [self._codes(self.keys, key) for key in keys]
            sums = self._products(rows, 4, self.turned, 4 * tile.panel, self.words)
            for key, row in zip(keys, sums, strict=True):
                scale = splat(self, self._scale(self.keys, key), tile.lanes)
                scores = [self.fmul(each, scale) for each in row]
                highest[:] = [larger(self, *both) for both in zip(highest, scores, strict=True)]
                self._write_line(scores, self.weights, key)
        return highest

    def weigh(self, highest: list[Any]) -> None:
        """Turn scores into codes that carry the values' scales, and leave the codes' scales in `turned`."""
        tile, zeros = self.tile, self.floats([0.0] * self.tile.lanes)
        scales = tile.read(self, F32, self.turned, self.words)
        sums = [zeros] * (2 * tile.vectors)
        with self.loop(self.key_count, sums) as key:
            scale = splat(self, self._scale(self.values, key), tile.lanes)
            below = map(self.fsub, tile.read(self, F32, self.weights, key), highest)
            powers = [power_of_two(self, each) for each in map(self.fmul, below, scales)]
            scaled = [self.fmul(each, scale) for each in powers]
            sums[:] = map(self.fadd, sums, powers + scaled)
            self._write_line(scaled, self.weights, key)
        self._write_line([zeros] * tile.vectors, self.weights, self.key_count)
        steps = [self.fmul(each, constant(zeros, 1 / INT16.largest)) for each in sums[tile.vectors :]]
        inverses = [self.fdiv(constant(zeros, 1), step) for step in steps]
        self._write_line(list(map(self.fdiv, steps, sums)), self.turned, self.words)

        def rounded(key: Any) -> list[Any]:
            both = zip(tile.read(self, F32, self.weights, key), inverses, strict=True)
            return [bits(self, intrinsic(self, "fma", *each, constant(zeros, ROUNDER))) for each in both]

        with self.loop(self.pairs) as pair:
            even = self.add(pair, pair)
            both = map(self._joined, rounded(even), rounded(self.add(even, I64(1))))
            self._write_line(list(both), self.weights, pair)

    def mix(self, first: Any) -> None:
        tile, line = self.tile, 4 * self.tile.panel
        count = smaller_count(self, I64(tile.panel), self.sub(self.query_count, first))
        head_bytes, scales = self.mul(self.width, I64(4)), self.at(self.turned, self.words, line)
        with (
            self.loop(self.udiv(self.width, I64(tile.panel))) as part,
            self.loop(ceiling(self, count, I64(tile.rows))) as number,
        ):
            lanes = [self.add(self.mul(number, I64(tile.rows)), I64(row)) for row in range(tile.rows)]
            rows = [self.at(self.weights, lane, 4) for lane in lanes]
            sums = self._products(rows, line, self.at(self.paired, part, line), head_bytes, self.pairs)
            for lane, row in zip(lanes, sums, strict=True):
                scale = splat(self, self.read(F32, self.at(scales, lane, 4)), tile.lanes)
                place = self.add(self.mul(self._query(self.add(first, lane)), self.heads), self.head)
                self._write_line(
                    [self.fmul(each, scale) for each in row], self.at(self.out, place, head_bytes), part
                )

    def _products(
        self, rows: list[Any], row_step: int, lines: Any, line_step: Any, count: Any
    ) -> list[list[Any]]:
        """For each row, the float sums of its `count` words times as many lines."""
        tile = self.tile
        sums = [ir.VectorType(I32, tile.lanes)([0] * tile.lanes)] * (tile.rows * tile.vectors)
        with self.loop(count, sums) as step:
            words = [self.at(row, step, row_step) for row in rows]
            tile.add_products(self, sums, words, self.at(lines, step, line_step))
        totals = [self.sitofp(each, self.floats) for each in sums]
        return [totals[first : first + tile.vectors] for first in range(0, len(totals), tile.vectors)]

    def _key(self, key: Any) -> Any:
        """A tile that runs over does the last key, or query, again."""
        return smaller_count(self, key, self.sub(self.key_count, I64(1)))

    def _query(self, query: Any) -> Any:
        return smaller_count(self, query, self.sub(self.query_count, I64(1)))

    def _codes(self, records: Any, token: Any) -> Any:
        return self.at(
            self.at(records, token, self.record_bytes), self.mul(self.head, self.width), INT16.size
        )

    def _scale(self, records: Any, token: Any) -> Any:
        scales = self.at(self.at(records, token, self.record_bytes), self.code_bytes)
        return self.read(F32, self.at(scales, self.head, 4))

    def _joined(self, low: Any, high: Any) -> Any:
        """The lower halves of two vectors' words, in one."""
        return self.or_(self.and_(low, constant(low, 0xFFFF)), self.shl(high, constant(high, 16)))

    def _write_line(self, vectors: list[Any], lines: Any, line: Any) -> None:
        for vector, part in zip(vectors, self.tile.parts(self, lines, line), strict=True):
            self.write(vector, part)
