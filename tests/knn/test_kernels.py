"""The generated machine code: exact products, and distances with NumPy's bits."""

import ctypes
import re

import llvmlite.binding as llvm
import numpy as np
import pytest

from shardmill.knn import multiply, points, rows
from shardmill.knn.codes import Screen, _signs
from shardmill.knn.job import Frame
from support.knn import RUNNABLE, as_points

TARGETS = {
    "avx512-vnni": ("x86_64-unknown-linux", "icelake-server", r"vpdpbusd\s+%zmm"),
    "avx-vnni": ("x86_64-unknown-linux", "alderlake", r"vpdpbusd\s+%ymm"),
    "avx512": ("x86_64-unknown-linux", "skylake-avx512", r"vpmaddubsw\s+%zmm"),
    "avx2": ("x86_64-unknown-linux", "haswell", r"vpmaddubsw\s+%ymm"),
    "neon-dotprod": ("aarch64-unknown-linux", "neoverse-n1", r"sdot\s+v"),
}


def unpack(values, packing):
    steps = values.reshape(-1, packing.chunks, packing.steps + 1, packing.panel, 4)[:, :, 1:]
    return steps.transpose(0, 3, 1, 2, 4).reshape(len(values), -1).astype(np.int64)


def unrotated(targets):
    """Rows that the quantiser's rotation turns into `targets`."""
    for _ in range(int(np.log2(targets.shape[1]))):
        targets = np.hstack([targets[:, ::2] + targets[:, 1::2], targets[:, ::2] - targets[:, 1::2]])
    return targets * _signs(targets.shape[1])


@pytest.mark.parametrize("name", RUNNABLE)
@pytest.mark.parametrize("width", [16, 96, 768])
def test_the_product_is_exact_on_codes_that_strain_its_sums(name, width):
    isa, rng = RUNNABLE[name], np.random.default_rng(0)
    screen = Screen.packed(width, isa)
    pair = np.arange(width) < 2
    strained = [np.ones(width), pair, np.arange(width) & 2, *rng.normal(size=(21, width))]
    x = unrotated(np.vstack([strained, np.negative(strained), rng.choice([-1, 1], size=(48, width))]))
    values = screen.encode(as_points(x, "l2"), np.arange(96), Frame(np.zeros(width), 1.0)).values
    codes = unpack(values, screen.packing)
    assert codes[1, :3].tolist() == [isa.largest_code, isa.largest_code, 0]

    strip, out = values[:48].view(np.uint8) + np.uint8(isa.offset), np.zeros((48, 96), np.int32)
    product = ctypes.CFUNCTYPE(ctypes.c_double, *[ctypes.c_int64] * 7)(multiply.compiled_product(isa))
    shape = 96 // isa.panel, screen.packing.chunks, screen.packing.steps
    product(strip.ctypes.data, values.ctypes.data, *shape, out.ctypes.data, out.strides[0])
    np.testing.assert_array_equal(out, codes[:48] @ codes.T)


@pytest.mark.parametrize("isa", multiply.INSTRUCTION_SETS, ids=lambda isa: isa.name)
def test_each_product_compiles_to_its_instruction(isa):
    triple, cpu, instruction = TARGETS[isa.name]
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    try:
        target = llvm.Target.from_triple(triple)
    except RuntimeError:
        pytest.skip(f"this LLVM can't compile for {triple}")
    module = llvm.parse_assembly(str(multiply.product(isa).module))
    module.triple = triple
    module.verify()
    assembly = target.create_target_machine(cpu=cpu, opt=3).emit_assembly(module)
    assert len(re.findall(instruction, assembly)) == multiply.UNROLL * isa.rows * isa.vectors


@pytest.mark.parametrize(
    ("features", "name"),
    [
        ({"avx2", "avx512bw", "avx512vnni", "avxvnni"}, "avx512-vnni"),
        ({"avx2", "avxvnni"}, "avx-vnni"),
        ({"avx2", "avx512bw"}, "avx512"),
        ({"avx2", "avx512f"}, "avx2"),
        ({"neon", "dotprod"}, "neon-dotprod"),
        ({"sse2"}, None),
    ],
)
def test_the_instruction_set_follows_the_cpu(monkeypatch, features, name):
    monkeypatch.setattr(multiply, "host_features", lambda: features)
    monkeypatch.setattr(multiply, "multiplies_exactly", lambda isa: True)
    assert getattr(multiply.best_instruction_set(), "name", None) == name


@pytest.mark.parametrize("dtype", ["f2", "f4", "f8", "i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8", "?"])
@pytest.mark.parametrize("metric", ["l2", "cosine"])
def test_compiled_distances_have_numpys_bits(dtype, metric):
    rng, dtype = np.random.default_rng(0), np.dtype(dtype)
    for width in (1, 16, 53, 2053):
        if dtype.kind in "iu":
            x = rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, (20, width), dtype)
        else:
            x = (rng.normal(size=(20, width)) * 10.0 ** rng.integers(-3, 3, (20, width))).astype(dtype)
        x[:, 0] = np.where(x[:, 0] == 0, 1, x[:, 0])
        both, (left, right) = as_points(x[::-2], metric), np.divmod(np.arange(100), 10)
        expected = points.measure(both, left, both, right)
        np.testing.assert_array_equal(rows.measure(both, left, both, right), expected)


def test_every_float16_is_read_right_on_a_cpu_that_cannot_convert_them(monkeypatch):
    monkeypatch.setattr(rows, "_converts_halves", lambda: False)
    halves, out = np.arange(1 << 16, dtype=np.uint16).view(np.float16), np.zeros(1 << 16)
    widen = ctypes.CFUNCTYPE(ctypes.c_double, *[ctypes.c_int64] * 4, ctypes.c_double)
    widen(rows.widen(halves.dtype).compile())(*[halves.ctypes.data] * 2, len(out), out.ctypes.data, 1.0)
    finite = np.isfinite(halves)
    np.testing.assert_array_equal(out[finite], halves[finite])
    assert not np.isfinite(out[~finite]).any()
