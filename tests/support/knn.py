"""Awkward vectors, two oracles, and a way to force each screen and back end of the k-NN search."""

from contextlib import contextmanager
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
from llvmlite import ir

from shardmill.knn import cascade, cpu, engine, points
from shardmill.knn.codes import ROW_MULTIPLE, Screen
from shardmill.knn.multiply import INSTRUCTION_SETS
from shardmill.machine_code import I8, I32, host_features


def _clusters(rng, n, d):
    centers = rng.normal(size=(3, d))
    return centers[rng.integers(3, size=n)] + 10.0 ** -rng.integers(3, 15) * rng.normal(size=(n, d))


def _outliers(rng, n, d):
    x = rng.normal(size=(n, d))
    x[rng.integers(n, size=3)] *= 10.0 ** rng.choice([13, 60, 290])
    return x


AWKWARD = {
    "normal": lambda rng, n, d: rng.normal(size=(n, d)).astype(np.float32),
    "halves": lambda rng, n, d: (rng.normal(size=(n, d)) * 10.0 ** rng.integers(-4, 4) + 1e-3).astype(
        np.float16
    ),
    "ties": lambda rng, n, d: rng.integers(1, 4, size=(n, d)).astype(
        rng.choice(["i1", "u1", "i2", "u4", "i8"])
    ),
    "copies": lambda rng, n, d: rng.normal(size=(1 + n // 60, d))[rng.integers(1 + n // 60, size=n)],
    "all the same": lambda rng, n, d: np.ones((n, d), np.float32),
    "tight clusters": _clusters,
    "wild rows": lambda rng, n, d: rng.normal(size=(n, d)) * 10.0 ** rng.integers(-280, 280, size=(n, 1)),
    "wild columns": lambda rng, n, d: rng.normal(size=(n, d)) * 10.0 ** rng.integers(-20, 20, size=d),
    "tiny or huge": lambda rng, n, d: (
        rng.normal(size=(n, d)) * 10.0 ** rng.choice([-290, -160, -40, 40, 290])
    ),
    "huge offset": lambda rng, n, d: rng.normal(size=(n, d)) + 10.0 ** rng.integers(6, 16),
    "heavy tails": lambda rng, n, d: rng.standard_cauchy(size=(n, d)).astype(np.float32),
    "outliers": _outliers,
    "sorted line": lambda rng, n, d: np.arange(1.0, n + 1)[:, None] * rng.normal(size=d),
    "one-hot": lambda rng, n, d: np.eye(d, dtype=bool)[rng.integers(d, size=n)],
}


def clustered(n, d, seed=0):
    """Something like real features: classes, and few directions that matter."""
    rng = np.random.default_rng(seed)
    latent = rng.normal(size=(20, 12))[rng.integers(20, size=n)] + rng.normal(size=(n, 12))
    return (latent @ rng.normal(size=(12, d)) + 0.3 * rng.normal(size=(n, d))).astype(np.float32)


def brute_force(x, queries=None, metric="l2"):
    """Every distance in float64, by code that shares nothing with the search."""

    def lengths(vectors):
        peaks = np.abs(vectors).max(axis=-1, keepdims=True)
        units = np.ldexp(1.0, np.frexp(peaks)[1])
        return np.linalg.norm(vectors / units, axis=-1) * units[..., 0]

    base = np.asarray(x, np.float64)
    asked = base if queries is None else np.asarray(queries, np.float64)
    if metric == "cosine":
        distances = 1 - (asked / lengths(asked)[:, None]) @ (base / lengths(base)[:, None]).T
    else:
        distances = np.array([lengths(base - query) for query in asked])
    if queries is None:
        np.fill_diagonal(distances, np.inf)
    return distances


def as_points(x, metric):
    return points.checked_points(x, np.arange(len(x)), metric, "x", points.measure)


def measure_all(x, queries=None, metric="l2"):
    """Every distance as the search defines it, to the bit, with no screen."""
    asked = x if queries is None else queries
    left, right = np.divmod(np.arange(len(asked) * len(x)), len(x))
    distances = points.measure(as_points(asked, metric), left, as_points(x, metric), right).reshape(
        -1, len(x)
    )
    if queries is None:
        np.fill_diagonal(distances, np.inf)
    return distances


def assert_exact(found, x, k, queries=None, metric="l2"):
    truth = brute_force(x, queries, metric)
    close = partial(np.testing.assert_allclose, rtol=1e-13, atol=1e-14 if metric == "cosine" else 0)
    close(found.distances, np.sort(truth)[:, :k])
    close(found.distances, np.take_along_axis(truth, found.indices, 1))
    defined = measure_all(x, queries, metric)
    order = np.argsort(defined, kind="stable")[:, :k]
    assert_same(found, (order, np.take_along_axis(defined, order, 1)))


def assert_same(found, expected):
    for ours, theirs in zip(found, expected, strict=True):
        np.testing.assert_array_equal(ours, theirs, strict=True)


def _portable_step(unsigned, code, sums, left, right):
    """What vpdpbusd and sdot compute, in instructions that every CPU has."""
    count = sums.type.count
    bytes_, wide = ir.VectorType(I8, 4 * count), ir.VectorType(I32, 4 * count)
    widened = (code.zext if unsigned else code.sext)(code.bitcast(left, bytes_), wide)
    products = code.mul(widened, code.sext(code.bitcast(right, bytes_), wide))
    for byte in range(4):
        picks = ir.VectorType(I32, count)(list(range(byte, 4 * count, 4)))
        sums = code.add(sums, code.shuffle_vector(products, products, picks))
    return sums


def _runnable(isa):
    if isa.needs <= host_features():
        return isa
    # A tile of one row compiles in a moment, and reads the same packing.
    return None if isa.narrow else replace(isa, step=partial(_portable_step, isa.offset > 0), rows=1)


# The real instruction where this CPU has it, and otherwise the same packing around a stand-in.
RUNNABLE = {isa.name: _runnable(isa) for isa in INSTRUCTION_SETS if _runnable(isa)}
SCREENS = [*RUNNABLE, "float32", "torch int8", "torch float"]
WAYS = ["plain", *SCREENS]


def screen_named(way, width):
    if way in RUNNABLE:
        return Screen.packed(width, RUNNABLE[way])
    return Screen.int8_matrix(width) if way == "torch int8" else Screen(width)


@contextmanager
def forced(way, devices=("cpu", "cpu")):
    """Search in one way only, then plainly, with tiles so small that little inputs fill several."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(engine, "PLAIN_WORK", 1 << 62 if way == "plain" else -1)
        patch.setattr(cpu, "TILE", ROW_MULTIPLE)
        patch.setattr("shardmill.knn.plain.QUERY_TILE", 70)
        patch.setattr("shardmill.knn.plain.BASE_TILE", 130)
        index = cpu.CpuIndex
        if way.startswith("torch"):
            from shardmill.knn import cuda, tiling

            patch.setattr(tiling, "MOST_PAIRS", ROW_MULTIPLE**2)
            index = partial(cuda.TorchIndex, devices)
        patch.setattr(cascade, "backend", lambda width, _: cascade.Backend([screen_named(way, width)], index))
        yield patch


def count_plain_queries(patch):
    """A list that gains the number of queries of each job that falls back to the plain search."""
    counts, improve = [], cascade.plain.improve

    def counting(job, measure, progress):
        counts.append(len(job.slots))
        improve(job, measure, progress)

    patch.setattr(cascade.plain, "improve", counting)
    return counts
