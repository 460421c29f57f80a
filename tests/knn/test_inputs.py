"""What `search` takes, what it refuses, and what it loads."""

import os
import subprocess
import sys

import h5py
import numba
import numpy as np
import pytest

from shardmill.errors import InputError
from shardmill.knn import arrays, engine, jit, search
from support.gpus import with_cards
from support.knn import SCREENS, assert_same, clustered, forced

X = (clustered(150, 10) * 4).round().clip(-100, 100)


def _memmap(folder):
    np.save(folder / "x.npy", X)
    return np.load(folder / "x.npy", mmap_mode="r")


def _hdf5(folder):
    return h5py.File(folder / "x.h5", "w").create_dataset("x", data=X, compression="gzip")


def _tensor(dtype):
    import torch

    return torch.tensor(X, dtype=getattr(torch, dtype), requires_grad=True)


HOLDERS = {
    "lists": lambda _: X.tolist(),
    "int8": lambda _: X.astype(np.int8),
    "long double": lambda _: X.astype(np.longdouble),
    "big-endian": lambda _: X.astype(">f4"),
    "column-major": lambda _: np.asfortranarray(X),
    "strided": lambda _: np.repeat(np.repeat(X[::-1], 2, axis=0), 2, axis=1)[::-2, ::2],
    "some columns": lambda _: np.hstack([X, X])[:, :10],
    "unaligned": lambda _: np.frombuffer(b"\0" + X.tobytes(), X.dtype, offset=1).reshape(X.shape),
    "memmap": _memmap,
    "hdf5": _hdf5,
    "tensor": lambda _: _tensor("float32"),
    "bfloat16": lambda _: _tensor("bfloat16"),
}


@pytest.mark.parametrize("holder", HOLDERS)
@pytest.mark.parametrize("way", ["plain", SCREENS[0]])
def test_the_holder_of_the_vectors_changes_nothing(tmp_path, holder, way):
    x, expected = HOLDERS[holder](tmp_path), search(X, 5)
    with forced(way) as patch:
        patch.setattr(arrays, "COPY_BYTES", X.nbytes)
        assert_same(search(x, 5), expected)


def test_a_file_larger_than_memory_is_searched_in_segments_and_not_copied(tmp_path):
    x, expected = _memmap(tmp_path), search(X, 5)
    assert np.shares_memory(arrays.as_matrix(x, "x"), x)
    with forced(SCREENS[0]) as patch:
        patch.setattr(os, "sysconf", lambda name: x.nbytes if name == "SC_PHYS_PAGES" else 1)
        patch.setattr("shardmill.knn.cpu.CpuIndex.search_self", None)
        assert_same(search(x, 5), expected)


def test_the_input_is_left_alone():
    x = X.astype(np.float64)
    search(x, 3, metric="cosine")
    np.testing.assert_array_equal(x, X)


def test_no_queries_get_no_answers():
    assert search(X, 3, queries=X[:0]).indices.shape == (0, 3)


def _with(value, rows):
    x = X.astype(np.float64)
    x[rows] = value
    return x


@pytest.mark.parametrize("way", ["plain", SCREENS[0]])
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"x": _with(np.nan, [3, 140])}, "x has NaN or infinity in rows 3, 140;"),
        ({"x": _with(-np.inf, slice(None)).astype(np.float16)}, "8, 9 and 140 more"),
        ({"queries": _with(np.inf, 7)}, "queries has NaN or infinity in row 7;"),
        ({"x": _with(0, 9), "metric": "cosine"}, "zero vector.* row 9;"),
        ({"x": _with(1e305, 2)}, r"limit of 1e\+300 in row 2;"),
        ({"x": _with(1.7e308, 2)}, r"limit of 1e\+300 in row 2;"),
        ({"k": 150}, "at most 149"),
        ({"k": 151, "queries": X}, "at most 150"),
        ({"x": X[:0]}, "at most 0"),
        ({"k": 0}, "1 or more"),
        ({"k": 2.5}, "whole number"),
        ({"metric": "dot"}, "l2 or cosine"),
        ({"device": "tpu"}, "auto, cpu, cuda"),
        ({"device": "cuda:99"}, "cuda:99 names a CUDA GPU that this machine lacks"),
        ({"queries": X[:, :4]}, "4 columns and x has 10"),
        ({"x": X[0]}, r"shape \(10,\)"),
        ({"x": X[:, :0]}, r"shape \(150, 0\)"),
        ({"x": X.astype(complex)}, "real numbers"),
        ({"x": [[1, 2], [3]]}, "same length"),
    ],
)
def test_bad_input_is_named(way, arguments, message):
    with forced(way), pytest.raises(InputError, match=message):
        search(**{"x": X, "k": 3, **arguments})


def test_cuda_means_every_gpu(monkeypatch):
    with_cards(monkeypatch, None, None, None)
    assert engine.gpus_for("cuda", 1) == ["cuda:0", "cuda:1", "cuda:2"]
    assert engine.gpus_for("cuda:1", 1) == ["cuda:1"]
    assert engine.gpus_for("auto", 1) == engine.gpus_for("cpu", engine.GPU_WORK) == []


def test_a_small_search_loads_nothing_heavy():
    script = """if True:
        import sys, numpy
        from shardmill.knn import search
        search(numpy.random.default_rng(0).normal(size=(750, 384)), 50)
        print(*{"torch", "numba", "h5py", "pydantic", "prefect", "s3fs"} & set(sys.modules))
    """
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert done.stdout.strip() == ""


def test_kernels_compile_where_no_cache_can_be_written(monkeypatch):
    def refuse(self):
        raise PermissionError

    def double(value):
        return 2 * value

    monkeypatch.setattr(numba.core.caching._CacheLocator, "ensure_cache_path", refuse)
    with pytest.raises(RuntimeError, match="cannot cache"):
        numba.njit(cache=True)(double)
    assert jit.kernel(double)(4) == 8
