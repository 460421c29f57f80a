"""Functions written in LLVM IR, for the loops whose vector instructions must be chosen by hand."""

import ctypes
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

import llvmlite.binding as llvm
import numpy as np
from llvmlite import ir
from numpy.typing import DTypeLike

I8, I16, I32, I64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))
F32, F64 = ir.FloatType(), ir.DoubleType()
POINTER = I8.as_pointer()
CACHE_LINE = 64
# By the number of int16 sums in a vector.
_VPMADDUBSW = {16: "llvm.x86.avx2.pmadd.ub.sw", 32: "llvm.x86.avx512.pmaddubs.w.512"}
_VPMADDWD = {16: "llvm.x86.avx2.pmadd.wd", 32: "llvm.x86.avx512.pmaddw.d.512"}
# Machine code lives only as long as its engine.
_engines: list[Any] = []


@cache
def host_features() -> frozenset[str]:
    return frozenset(name[1:] for name in _feature_list().split(",") if name.startswith("+"))


def _feature_list() -> str:
    try:
        return llvm.get_host_cpu_features().flatten()
    except RuntimeError:  # LLVM can't ask on this platform
        return ""


def padded(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple


def aligned_empty(shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
    """An array that starts on a cache line, since a vector load that straddles two costs double."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    memory = np.empty(size + CACHE_LINE, np.uint8)
    return np.ndarray(shape, dtype, memory, -memory.ctypes.data % CACHE_LINE)


def addresses(*arrays: np.ndarray) -> list[int]:
    return [array.ctypes.data for array in arrays]


def splat(builder: Any, value: Any, count: int) -> Any:
    vector = builder.insert_element(ir.VectorType(value.type, count)(None), value, I32(0))
    return builder.shuffle_vector(vector, vector, ir.VectorType(I32, count)(None))


def shuffled(builder: Any, vector: Any, lanes: Sequence[int]) -> Any:
    return builder.shuffle_vector(vector, vector, ir.VectorType(I32, len(lanes))(list(lanes)))


def halves(builder: Any, vector: Any) -> list[Any]:
    count = vector.type.count // 2
    return [shuffled(builder, vector, range(first, first + count)) for first in (0, count)]


class Routine(ir.IRBuilder):
    """One function of LLVM IR under construction. It is compiled as written, and returns a double."""

    def __init__(self, *parameters: Any) -> None:
        function = ir.Function(ir.Module(), ir.FunctionType(F64, parameters), "routine")
        super().__init__(function.append_basic_block())

    def at(self, pointer: Any, offset: Any, stride: Any = 1) -> Any:
        """`pointer` advanced by `offset * stride` bytes."""
        if isinstance(offset, int) and isinstance(stride, int):
            return self.gep(pointer, [I64(offset * stride)])
        factors = (I64(value) if isinstance(value, int) else value for value in (offset, stride))
        return self.gep(pointer, [self.mul(*factors)])

    def read(self, kind: Any, pointer: Any) -> Any:
        return self.load(self.bitcast(pointer, kind.as_pointer()), align=1)

    def write(self, value: Any, pointer: Any) -> None:
        self.store(value, self.bitcast(pointer, value.type.as_pointer()), align=1)

    def instruction(self, name: str, result: Any, *operands: Any) -> Any:
        kind = ir.FunctionType(result, [operand.type for operand in operands])
        return self.call(self.module.globals.get(name) or ir.Function(self.module, kind, name), operands)

    def add_byte_products(self, sums: Any, unsigned: Any, signed: Any) -> Any:
        """On x86, int16 `sums` plus the products of two vectors' bytes, added in adjacent pairs."""
        bytes_ = ir.VectorType(I8, 2 * sums.type.count)
        operands = self.bitcast(unsigned, bytes_), self.bitcast(signed, bytes_)
        return self._pinned(
            self.add(sums, self.instruction(_VPMADDUBSW[sums.type.count], sums.type, *operands))
        )

    def add_byte_quads(self, sums: Any, unsigned: Any, signed: Any) -> Any:
        """With VNNI, int32 `sums` plus the products of two vectors' bytes, added in fours."""
        operands = self.bitcast(unsigned, sums.type), self.bitcast(signed, sums.type)
        return self.instruction(
            f"llvm.x86.avx512.vpdpbusd.{32 * sums.type.count}", sums.type, sums, *operands
        )

    def add_word_products(self, sums: Any, left: Any, right: Any) -> Any:
        """On x86, int32 `sums` plus the products of two vectors' int16s, added in adjacent pairs."""
        words = ir.VectorType(I16, 2 * sums.type.count)
        operands = self.bitcast(left, words), self.bitcast(right, words)
        return self._pinned(self.add(sums, self.instruction(_VPMADDWD[words.count], sums.type, *operands)))

    def _pinned(self, total: Any) -> Any:
        """An empty statement keeps a sum in a register, or LLVM would regroup the additions, and spill."""
        return self.asm(ir.FunctionType(total.type, [total.type]), "", "=v,0", [total], side_effect=True)

    def pair_totals(self, sums: Any) -> Any:
        """On x86, each two adjacent int16 sums as one int32."""
        count = sums.type.count
        return self.instruction(
            _VPMADDWD[count], ir.VectorType(I32, count // 2), sums, sums.type([1] * count)
        )

    def prefetch(self, pointer: Any, size: int, *, nearest: bool = True) -> None:
        """Into the nearest cache, or only as far as the second."""
        for offset in range(0, size, CACHE_LINE):
            self.instruction(
                "llvm.prefetch.p0",
                ir.VoidType(),
                self.at(pointer, offset),
                *map(I32, (0, 3 if nearest else 2, 1)),
            )

    @contextmanager
    def loop(self, count: Any, carried: list[Any] | None = None) -> Iterator[Any]:
        """Yield the index. The body replaces items of `carried`, which holds their last values afterwards."""
        state = [] if carried is None else carried
        before = self.block
        head, body, after = (self.append_basic_block() for _ in range(3))
        self.branch(head)
        self.position_at_end(head)
        index, *phis = [self.phi(value.type) for value in (count, *state)]
        self._feed([index, *phis], [I64(0), *state], before)
        self.cbranch(self.icmp_signed("!=", index, count), body, after)
        self.position_at_end(body)
        state[:] = phis
        yield index
        self._feed([index, *phis], [self.add(index, I64(1)), *state], self.block)
        self.branch(head)
        self.position_at_end(after)
        state[:] = phis

    @staticmethod
    def _feed(phis: Sequence[Any], values: Sequence[Any], block: Any) -> None:
        for phi, value in zip(phis, values, strict=True):
            phi.add_incoming(value, block)

    def callable(self) -> Callable[..., float]:
        """End the function and compile it. The call takes addresses and integers, and releases the GIL."""
        self.ret(F64(0))
        return ctypes.CFUNCTYPE(ctypes.c_double, *[ctypes.c_int64] * len(self.function.args))(self.compile())

    def compile(self) -> int:
        """The address of this function's machine code for this CPU."""
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        machine = llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine(
            cpu=llvm.get_host_cpu_name(), features=_feature_list(), opt=3, jit=True
        )
        module = llvm.parse_assembly(str(self.module))
        module.triple = machine.triple
        module.verify()
        engine = llvm.create_mcjit_compiler(module, machine)
        engine.finalize_object()
        _engines.append(engine)
        return engine.get_function_address("routine")
