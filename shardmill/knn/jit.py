"""Compiling ordinary loops with numba."""

import hashlib
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import numba
from llvmlite import ir
from numba.extending import intrinsic

from shardmill import machine_code


def kernel(function: Callable[..., Any], fastmath: bool | set[str] = False) -> Callable[..., Any]:
    """Compile for Python threads. A kernel allocates nothing, which spares it reference counting."""
    options = {"nogil": True, "error_model": "numpy", "fastmath": fastmath, "_nrt": False}
    # numba's cache watches a kernel's own file only, and would miss a change in one that it calls.
    function.__qualname__ += f"_{_source_digest()}"
    try:
        return numba.njit(cache=True, **options)(function)
    except RuntimeError:  # neither the install nor the home folder can be written
        return numba.njit(**options)(function)


@cache
def _source_digest() -> str:
    paths = [*sorted(Path(__file__).parent.glob("*.py")), Path(machine_code.__file__)]
    return hashlib.sha256(b"".join(map(Path.read_bytes, paths))).hexdigest()[:8]


def summing_kernel(function: Callable[..., Any]) -> Callable[..., Any]:
    """A kernel whose sums may be taken in any order, so that they vectorise."""
    return kernel(function, {"reassoc", "nsz"})


@intrinsic
def call(typing: Any, address: Any, arguments: Any) -> Any:
    """In a kernel, call the `Routine` at `address` with a tuple of integers, addresses and floats."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        passed = [builder.extract_value(values[1], place) for place in range(len(arguments))]
        kind = ir.FunctionType(machine_code.F64, [value.type for value in passed])
        return builder.call(builder.inttoptr(values[0], kind.as_pointer()), passed)

    return numba.float64(address, arguments), generate
