"""Reading and measuring rows of any dtype from compiled code, to the same bits as `points.measure`."""

import math
import platform
from collections.abc import Iterator
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir

from shardmill.knn.jit import call, kernel
from shardmill.knn.points import LANES, RESCALE, TINY_SUM, Points
from shardmill.knn.workers import run_all
from shardmill.machine_code import F32, F64, I32, I64, POINTER, Routine, halves, host_features, padded, splat
from shardmill.samples.blocks import row_blocks

_DOUBLES = ir.VectorType(F64, LANES)


class Source(NamedTuple):
    """`Points` for a kernel. It holds bare addresses, so the points must outlive it."""

    address: int
    stride: int
    width: int
    weights: np.ndarray
    cosine: bool
    widen: int
    sum_squares: int


def source(points: Points) -> Source:
    data = points.data
    layout = data.ctypes.data, data.strides[0], points.width
    return Source(*layout, points.weights, points.cosine, *_compiled(data.dtype))


def row_buffer(points: Points) -> np.ndarray:
    return np.zeros(padded(points.width, LANES))


def measure(left: Points, left_rows: np.ndarray, right: Points, right_rows: np.ndarray) -> np.ndarray:
    distances = np.empty(len(left_rows))
    lefts, rights = source(left), source(right)

    def fill(block: slice) -> None:
        _measure(lefts, left_rows[block], rights, right_rows[block], row_buffer(left), distances[block])

    run_all(fill, row_blocks(len(left_rows), left.width, 1 << 22))
    return distances


@kernel
def load_row(points: Source, row: int, upcoming: int, out: np.ndarray) -> None:
    start, ahead = points.address + row * points.stride, points.address + upcoming * points.stride
    call(points.widen, (start, ahead, points.width, out.ctypes.data, points.weights[row]))


@kernel
def distance_to(query: np.ndarray, points: Source, row: int, upcoming: int) -> float:
    """From a loaded row to `row`, while the row `upcoming` is fetched into the cache."""
    start, ahead = points.address + row * points.stride, points.address + upcoming * points.stride
    weight = points.weights[row] if points.cosine else 1.0
    total = call(points.sum_squares, (start, ahead, points.width, query.ctypes.data, weight, 1.0))
    if points.cosine:
        return total * 0.5
    if total < TINY_SUM or total == np.inf:
        factor = RESCALE if total < TINY_SUM else 1 / RESCALE
        total = call(points.sum_squares, (start, start, points.width, query.ctypes.data, weight, factor))
        return math.sqrt(total) / factor
    return math.sqrt(total)


@kernel
def _measure(
    left: Source,
    left_rows: np.ndarray,
    right: Source,
    right_rows: np.ndarray,
    query: np.ndarray,
    out: np.ndarray,
) -> None:
    for pair in range(len(out)):
        if pair == 0 or left_rows[pair] != left_rows[pair - 1]:
            load_row(left, left_rows[pair], left_rows[pair], query)
        out[pair] = distance_to(query, right, right_rows[pair], right_rows[min(pair + 1, len(out) - 1)])


@cache
def _compiled(dtype: np.dtype) -> tuple[int, int]:
    return widen(dtype).compile(), sum_squares(dtype).compile()


def widen(dtype: np.dtype) -> Routine:
    """(row, upcoming row, width, float64 out, weight). `out` is padded with zeros to whole lanes."""
    code = Routine(POINTER, POINTER, I64, POINTER, F64)
    for values, place in _weighted_groups(code, dtype, []):
        code.write(values, place)
    code.ret(F64(0))
    return code


def sum_squares(dtype: np.dtype) -> Routine:
    """(row, upcoming row, width, widened query, weight, factor of the gaps)."""
    code = Routine(POINTER, POINTER, I64, POINTER, F64, F64)
    factor = splat(code, code.function.args[5], LANES)
    sums = [_DOUBLES(None)]
    for values, place in _weighted_groups(code, dtype, sums):
        gaps = code.fmul(code.fsub(code.read(_DOUBLES, place), values), factor)
        sums[0] = code.fadd(sums[0], code.fmul(gaps, gaps))
    lanes = sums[0]
    while lanes.type.count > 1:
        lanes = code.fadd(*halves(code, lanes))
    code.ret(code.extract_element(lanes, I32(0)))
    return code


def _weighted_groups(code: Routine, dtype: np.dtype, carried: list[Any]) -> Iterator[tuple[Any, Any]]:
    """Yield inside the loop over whole groups of lanes, then for the last part: values, and their place."""
    row, upcoming, width, doubles, weight = code.function.args[:5]
    weights = splat(code, weight, LANES)
    size = dtype.itemsize
    raw = ir.VectorType(ir.IntType(8 * size), LANES)
    whole, rest = code.udiv(width, I64(LANES)), code.urem(width, I64(LANES))
    with code.loop(whole, carried) as group:
        code.prefetch(code.at(upcoming, group, LANES * size), LANES * size)
        values = _as_doubles(code, code.read(raw, code.at(row, group, LANES * size)), dtype)
        yield code.fmul(values, weights), code.at(doubles, group, LANES * 8)
    with code.loop(code.zext(code.icmp_signed("!=", rest, I64(0)), I64), carried):
        last = [raw(None)]
        with code.loop(rest, last) as lane:
            value = code.read(raw.element, code.at(code.at(row, whole, LANES * size), lane, size))
            last[0] = code.insert_element(last[0], value, lane)
        yield code.fmul(_as_doubles(code, last[0], dtype), weights), code.at(doubles, whole, LANES * 8)


def _as_doubles(code: Routine, raw: Any, dtype: np.dtype) -> Any:
    if dtype.kind != "f":
        return code.sitofp(raw, _DOUBLES) if dtype.kind == "i" else code.uitofp(raw, _DOUBLES)
    if dtype.itemsize == 8:
        return code.bitcast(raw, _DOUBLES)
    if dtype.itemsize == 2 and not _converts_halves():
        return _halves_by_hand(code, raw)
    kind = ir.HalfType() if dtype.itemsize == 2 else F32
    return code.fpext(code.bitcast(raw, ir.VectorType(kind, LANES)), _DOUBLES)


def _converts_halves() -> bool:
    return "f16c" in host_features() or platform.machine().lower() in ("aarch64", "arm64")


def _halves_by_hand(code: Routine, raw: Any) -> Any:
    """Without an instruction for float16, LLVM would call a library function that may be missing."""
    longs = ir.VectorType(I64, LANES)

    def each(value: int) -> Any:
        return longs([value] * LANES)

    bits = code.zext(raw, longs)
    magnitude = code.and_(bits, each(0x7FFF))
    normal = code.add(code.shl(magnitude, each(42)), each((1023 - 15) << 52))
    subnormal = code.bitcast(code.fmul(code.sitofp(magnitude, _DOUBLES), _DOUBLES([2.0**-24] * LANES)), longs)
    value = code.select(code.icmp_signed("<", magnitude, each(0x400)), subnormal, normal)
    value = code.select(code.icmp_signed("<", magnitude, each(0x7C00)), value, each(0x7FF << 52))
    return code.bitcast(code.or_(value, code.shl(code.lshr(bits, each(15)), each(63))), _DOUBLES)
