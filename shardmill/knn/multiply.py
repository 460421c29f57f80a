"""The int8 matrix product, register-blocked, for each instruction set that has a fast one.

Codes are packed as [panel][chunk][step][row of the panel][4 bytes]. A step is four coordinates, so one
vector holds a step of several rows, and one instruction multiplies them all by a broadcast step of
another row. x86 wants that broadcast operand unsigned, so it is given an offset; step 0 of each chunk
holds the sums that cancel it, and the accumulators start from there.
"""

import ctypes
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
from llvmlite import ir

from shardmill.machine_code import (
    CACHE_LINE,
    F64,
    I8,
    I16,
    I32,
    I64,
    POINTER,
    Routine,
    addresses,
    aligned_empty,
    host_features,
    splat,
)

# The rows of one call's left operand: a whole number of panels in every instruction set.
STRIP = 48
UNROLL = 4
# The scattered product fetches so many rows ahead.
ROWS_AHEAD = 8


def _sdot(code: Routine, sums: Any, left: Any, right: Any) -> Any:
    operands = (code.bitcast(operand, ir.VectorType(I8, 16)) for operand in (left, right))
    return code.instruction("llvm.aarch64.neon.sdot.v4i32.v16i8", sums.type, sums, *operands)


@dataclass(frozen=True)
class InstructionSet:
    """A register tile of `rows` by `vectors` vectors of `lanes` columns, and the codes that it can take.

    `narrow` sums are two int16 a column, which may wrap on the way: the quantiser keeps the norm of each
    one's share of a chunk under 181, so by Cauchy–Schwarz the total is in range, and exact.
    """

    name: str
    needs: frozenset[str]
    step: Callable[[Routine, Any, Any, Any], Any]
    lanes: int
    vectors: int
    rows: int
    offset: int
    largest_code: int = 127
    chunk_width: int = 256
    narrow: bool = False

    @property
    def panel(self) -> int:
        return self.lanes * self.vectors


# Fastest first. Without VNNI, codes stop at 90, so that vpmaddubsw's 2 × (90 + 90) × 90 can't saturate.
INSTRUCTION_SETS = (
    InstructionSet(
        "avx512-vnni", frozenset({"avx512vnni", "avx512bw"}), Routine.add_byte_quads, 16, 3, 8, 128
    ),
    InstructionSet("avx-vnni", frozenset({"avxvnni"}), Routine.add_byte_quads, 8, 3, 4, 128),
    InstructionSet(
        "avx512", frozenset({"avx512bw"}), Routine.add_byte_products, 16, 3, 8, 90, 90, 96, narrow=True
    ),
    InstructionSet("avx2", frozenset({"avx2"}), Routine.add_byte_products, 8, 2, 4, 90, 90, 96, narrow=True),
    InstructionSet("neon-dotprod", frozenset({"dotprod"}), _sdot, 4, 4, 4, 0),
)


def best_instruction_set() -> InstructionSet | None:
    usable = (isa for isa in INSTRUCTION_SETS if isa.needs <= host_features() and multiplies_exactly(isa))
    return next(usable, None)


@cache
def multiplies_exactly(isa: InstructionSet) -> bool:
    """The proof rests on code that is compiled on the spot, so it must first get a known product right."""
    chunks, rng = 2, np.random.default_rng(0)
    shape = (STRIP // isa.panel, chunks, 1 + UNROLL, isa.panel, 4)
    left, right = rng.integers(-20, 21, shape) + isa.offset, rng.integers(-20, 21, shape)
    right[:, :, 0] = 0
    operands = [aligned_empty(shape, np.uint8), aligned_empty(shape, np.uint8)]
    operands[0][...], operands[1][...] = left, right
    out = aligned_empty((STRIP, STRIP), np.int32)
    call = ctypes.CFUNCTYPE(ctypes.c_double, *[ctypes.c_int64] * 7)(compiled_product(isa))
    call(*addresses(*operands), shape[0], chunks, UNROLL, out.ctypes.data, out.strides[0])
    return np.array_equal(out, np.einsum("pcsrb,qcstb->prqt", left, right).reshape(STRIP, STRIP))


@cache
def compiled_product(isa: InstructionSet) -> int:
    return product(isa).compile()


def product(isa: InstructionSet) -> Routine:
    """(left strip, right panels, their count, chunks, steps a chunk, int32 out, bytes an out row)."""
    code = Routine(POINTER, POINTER, I64, I64, I64, POINTER, I64)
    left, right, panels, chunks, steps, out, out_stride = code.function.args
    chunk_bytes = code.mul(code.add(steps, I64(1)), I64(4 * isa.panel))
    panel_bytes = code.mul(chunks, chunk_bytes)
    groups = isa.panel // isa.rows
    ahead = isa.chunk_width * isa.panel * isa.rows // STRIP
    # The chunk loop is outside the rows, so both operands stay in L1 however wide the vectors are.
    with code.loop(panels) as panel, code.loop(chunks) as chunk:
        columns = code.at(code.at(right, panel, panel_bytes), chunk, chunk_bytes)
        with code.loop(I64(STRIP // isa.panel)) as left_panel, code.loop(I64(groups)) as group:
            rows = code.at(code.at(left, left_panel, panel_bytes), chunk, chunk_bytes)
            iteration = code.add(code.mul(left_panel, I64(groups)), group)
            code.prefetch(code.at(code.at(columns, chunk_bytes), iteration, ahead), ahead)
            starts = [
                code.at(code.at(rows, group, 4 * isa.rows), isa.panel + row, 4) for row in range(isa.rows)
            ]
            sums = _chunk_sums(code, isa, starts, 4 * isa.panel, columns, steps)
            corner = code.at(
                code.at(out, panel, 4 * isa.panel), code.mul(iteration, I64(isa.rows)), out_stride
            )
            _add_sums(code, isa, sums, chunk, corner, out_stride)
    code.ret(F64(0))
    return code


@cache
def compiled_gathering_product(isa: InstructionSet) -> int:
    return gathering_product(isa).compile()


def gathering_product(isa: InstructionSet) -> Routine:
    """`product` for left rows that lie anywhere, unpacked: (their addresses, their count, right panels, …).

    It reads addresses, and writes rows, up to the next multiple of `isa.rows`.
    """
    code = Routine(POINTER, I64, POINTER, I64, I64, I64, POINTER, I64)
    left, count, right, panels, chunks, steps, out, out_stride = code.function.args
    chunk_bytes = code.mul(code.add(steps, I64(1)), I64(4 * isa.panel))
    groups = code.udiv(code.add(count, I64(isa.rows - 1)), I64(isa.rows))
    ahead = isa.chunk_width * isa.panel * isa.rows // STRIP
    with code.loop(panels) as panel, code.loop(chunks) as chunk, code.loop(groups) as group:
        columns = code.at(right, code.add(code.mul(panel, chunks), chunk), chunk_bytes)
        code.prefetch(code.at(code.at(columns, chunk_bytes), group, ahead), ahead)
        rows = [code.at(code.at(left, group, 8 * isa.rows), row, 8) for row in range(isa.rows)]
        starts = [code.at(code.read(POINTER, row), code.mul(chunk, steps), 4) for row in rows]
        sums = _chunk_sums(code, isa, starts, 4, columns, steps)
        corner = code.at(code.at(out, panel, 4 * isa.panel), code.mul(group, I64(isa.rows)), out_stride)
        _add_sums(code, isa, sums, chunk, corner, out_stride)
    code.ret(F64(0))
    return code


@cache
def compiled_scattered_product(isa: InstructionSet) -> int:
    return scattered_product(isa).compile()


def scattered_product(isa: InstructionSet) -> Routine:
    """(signed row, offset rows, their width, 8 more bytes to fetch for each, int32 picks, count, int32 out).

    The width is in whole cache lines. It reads `ROWS_AHEAD` picks beyond the count, only to fetch them.
    """
    code = Routine(POINTER, POINTER, I64, POINTER, POINTER, I64, POINTER)
    query, rows, width, beside, picks, count, out = code.function.args
    words, lines = ir.VectorType(I32, isa.lanes), code.udiv(width, I64(CACHE_LINE))

    def pick(place: Any) -> Any:
        return code.sext(code.read(I32, code.at(picks, place, 4)), I64)

    with code.loop(count) as place:
        own, upcoming = pick(place), pick(code.add(place, I64(ROWS_AHEAD)))
        code.prefetch(code.at(beside, own, 8), 8)
        row, ahead, sums = code.at(rows, own, width), code.at(rows, upcoming, width), [words(None)]
        with code.loop(lines, sums) as line:
            code.prefetch(code.at(ahead, line, CACHE_LINE), CACHE_LINE)
            for part in range(0, CACHE_LINE, 4 * isa.lanes):
                pair = [
                    code.read(words, code.at(code.at(side, line, CACHE_LINE), part)) for side in (row, query)
                ]
                if isa.narrow:
                    narrow = isa.step(code, ir.VectorType(I16, 2 * isa.lanes)(None), *pair)
                    sums[0] = code.add(sums[0], code.pair_totals(narrow))
                else:
                    sums[0] = isa.step(code, sums[0], *pair)
        total = code.instruction(f"llvm.vector.reduce.add.v{isa.lanes}i32", I32, sums[0])
        code.write(total, code.at(out, place, 4))
    code.ret(F64(0))
    return code


def _add_sums(
    code: Routine, isa: InstructionSet, sums: list[Any], chunk: Any, corner: Any, out_stride: Any
) -> None:
    lines = [code.at(corner, row, out_stride) for row in range(isa.rows)]
    places = [code.at(line, vector, 4 * isa.lanes) for line in lines for vector in range(isa.vectors)]
    with code.if_else(code.icmp_signed("==", chunk, I64(0))) as (first, later):
        with first:
            for total, place in zip(sums, places, strict=True):
                code.write(total, place)
        with later:
            for total, place in zip(sums, places, strict=True):
                code.write(code.add(total, code.read(total.type, place)), place)


def _chunk_sums(
    code: Routine, isa: InstructionSet, starts: list[Any], stride: int, columns: Any, steps: Any
) -> list[Any]:
    """`starts` has each left row's first step, and its next is `stride` bytes on."""
    words = ir.VectorType(I32, isa.lanes)
    accumulator = ir.VectorType(I16, 2 * isa.lanes) if isa.narrow else words
    step_bytes = 4 * isa.panel

    def vectors(kind: Any, pointer: Any) -> list[Any]:
        return [code.read(kind, code.at(pointer, vector, 4 * isa.lanes)) for vector in range(isa.vectors)]

    sums = vectors(accumulator, columns) * isa.rows
    with code.loop(code.udiv(steps, I64(UNROLL)), sums) as iteration:
        lefts = [code.at(start, iteration, UNROLL * stride) for start in starts]
        right = code.at(columns, iteration, UNROLL * step_bytes)
        for step in range(UNROLL):
            loaded = vectors(words, code.at(right, step + 1, step_bytes))
            for row, left in enumerate(lefts):
                word = splat(code, code.read(I32, code.at(left, step, stride)), isa.lanes)
                for place, vector in enumerate(loaded, row * isa.vectors):
                    sums[place] = isa.step(code, sums[place], word, vector)
    if isa.narrow:
        return list(map(code.pair_totals, sums))
    return sums
