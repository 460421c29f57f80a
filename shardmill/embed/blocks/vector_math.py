"""Arithmetic on vectors in a Routine. Each lane gets the same bits, however wide the vector is."""

import functools
import math
from typing import Any

import numpy as np
from llvmlite import ir

from shardmill.machine_code import F32, I32, I64, Routine

GELU_REACH = 4.0
# Added to this, a number is rounded to a whole one, which stands in the lowest bits.
ROUNDER = 3 * 2**22


def constant(like: Any, number: float) -> Any:
    return like.type([float(number) if like.type.element == F32 else number] * like.type.count)


def intrinsic(code: Routine, name: str, *operands: Any) -> Any:
    kind = operands[0].type
    return code.instruction(f"llvm.{name}.v{kind.count}f32", kind, *operands)


def bits(code: Routine, value: Any) -> Any:
    return code.bitcast(value, ir.VectorType(I32, value.type.count))


def larger(code: Routine, first: Any, second: Any) -> Any:
    """A NaN in `second` comes through."""
    return code.select(code.fcmp_ordered(">", first, second), first, second)


def relu(code: Routine, value: Any) -> Any:
    return larger(code, constant(value, 0), value)


def gelu(code: Routine, value: Any) -> Any:
    """ReLU less a dip that depends on the magnitude alone."""
    size, reach = intrinsic(code, "fabs", value), constant(value, GELU_REACH)
    size = code.select(code.fcmp_ordered("<", size, reach), size, reach)
    return code.fsub(relu(code, value), _polynomial(code, _dip_terms(), size))


def power_of_two(code: Routine, exponent: Any) -> Any:
    """Within 0.01%, for exponents from -60 to 0. Lower ones count as -60."""
    exponent = larger(code, constant(exponent, -60), exponent)
    rounded = code.fadd(exponent, constant(exponent, ROUNDER + 127))
    rest = code.fsub(exponent, code.fsub(rounded, constant(exponent, ROUNDER + 127)))
    whole = bits(code, rounded)
    power = code.bitcast(code.shl(whole, constant(whole, 23)), exponent.type)
    terms = [math.log(2) ** degree / math.factorial(degree) for degree in range(4, -1, -1)]
    return code.fmul(power, _polynomial(code, terms, rest))


def smaller_count(code: Routine, first: Any, second: Any) -> Any:
    return code.select(code.icmp_signed("<", first, second), first, second)


def ceiling(code: Routine, count: Any, size: Any) -> Any:
    return code.udiv(code.add(count, code.sub(size, I64(1))), size)


def _polynomial(code: Routine, terms: list[float], value: Any) -> Any:
    """The highest power comes first."""
    vectors = (constant(value, term) for term in terms)
    return functools.reduce(lambda total, term: intrinsic(code, "fma", total, value, term), vectors)


@functools.cache
def _dip_terms() -> list[float]:
    """They are within 0.0003 of the dip. Rounding hides the last digits, which may vary."""
    sizes = np.linspace(0, GELU_REACH, 200)
    return np.polyfit(sizes, [size * math.erfc(size / 2**0.5) / 2 for size in sizes], 8).round(10).tolist()
