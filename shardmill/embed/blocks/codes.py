"""Rounding values to integers, a block of channels at a time.

Each block has a scale that keeps the norm of either half of its codes under a bound. By Cauchy–Schwarz the
product of two blocks then fits its sums, which may wrap on the way and are still exact. For bytes those are
an int16 for each half, so that a step without VNNI takes two instructions where ONNX Runtime's takes three.

A position's record is its codes plus an offset, then its blocks' scales.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from llvmlite import ir

from shardmill.embed.blocks.vector_math import ROUNDER, bits, constant, intrinsic, larger
from shardmill.machine_code import F32, I32, I64, POINTER, Routine, halves, shuffled, splat

WIDEST_BLOCK = 128
# The channels of one iteration of the encoder, and the bytes of one iteration of a product.
CHUNK = 16


@dataclass(frozen=True)
class Coding:
    size: int
    largest: int
    norm: int
    offset: int

    def record_bytes(self, channels: int, blocks: int) -> int:
        return self.size * channels + 4 * blocks


# Rounding can lengthen half a block by 4, and 181 squared is under 2 ** 15.
INT8 = Coding(size=1, largest=127, norm=177, offset=128)
# For what eight bits would spoil. It multiplies at up to twice the rate of float32.
INT16 = Coding(size=2, largest=32_000, norm=32_000, offset=0)


@functools.cache
def encoder(coding: Coding) -> Callable[..., float]:
    """Writes the records of `values * gains`, for float32 values (positions, blocks * width)."""
    code = Routine(POINTER, POINTER, POINTER, I64, I64, I64)
    values, gains, records, positions, blocks, width = code.function.args
    channels, iterations = code.mul(blocks, width), code.udiv(width, I64(CHUNK))
    code_bytes = code.mul(channels, I64(coding.size))
    zeros = ir.VectorType(F32, CHUNK)([0.0] * CHUNK)
    with code.loop(positions) as position:
        record = code.at(records, position, code.add(code_bytes, code.mul(blocks, I64(4))))

        def levelled(block: Any, iteration: Any) -> Any:
            first = code.add(code.mul(block, width), code.mul(iteration, I64(CHUNK)))
            starts = (
                code.at(values, code.add(code.mul(position, channels), first), 4),
                code.at(gains, first, 4),
            )
            return code.fmul(*(code.read(zeros.type, start) for start in starts))

        # All the scales come first, so that one block's long wait for its scale overlaps the next one's.
        with code.loop(blocks) as block:
            found = [zeros] * 2
            with code.loop(iterations, found) as iteration:
                value = levelled(block, iteration)
                square = code.fmul(value, value)
                found[:] = code.fadd(found[0], square), larger(code, found[1], square)
            code.write(_scale(code, coding, *found), code.at(code.at(record, code_bytes), block, 4))
        with code.loop(blocks) as block:
            scale = code.read(F32, code.at(code.at(record, code_bytes), block, 4))
            inverse = splat(code, code.fdiv(F32(1), scale), CHUNK)
            with code.loop(iterations) as iteration:
                rounder = constant(zeros, ROUNDER + coding.offset)
                rounded = bits(code, intrinsic(code, "fma", levelled(block, iteration), inverse, rounder))
                first = code.add(code.mul(block, width), code.mul(iteration, I64(CHUNK)))
                codes = code.trunc(rounded, ir.VectorType(ir.IntType(8 * coding.size), CHUNK))
                code.write(codes, code.at(record, first, coding.size))
    return code.callable()


def _scale(code: Routine, coding: Coding, squares: Any, peaks: Any) -> Any:
    """Lanes 0 and 1 of every four hold one half of a block, and lanes 2 and 3 the other."""
    while squares.type.count > 4:
        squares, peaks = code.fadd(*halves(code, squares)), larger(code, *halves(code, peaks))
    squares = code.fadd(squares, shuffled(code, squares, [1, 0, 3, 2]))
    bound = larger(
        code,
        code.fmul(peaks, constant(peaks, coding.largest**-2)),
        code.fmul(squares, constant(squares, coding.norm**-2)),
    )
    for order in ([2, 3, 0, 1], [1, 0, 3, 2]):
        bound = intrinsic(code, "maximum", bound, shuffled(code, bound, order))  # it keeps a NaN
    return code.extract_element(intrinsic(code, "sqrt", larger(code, constant(bound, 1e-30), bound)), I32(0))
