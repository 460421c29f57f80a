"""Other ways to a k-NN graph of unit vectors. Each returns its seconds, its lists and its settings.

A peer that searches an index is given, outside its time, the least effort that reaches the recall.
"""

import time
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from shardmill.cores import core_count

K = 50
RECALL = 0.95
Answer = tuple[float, np.ndarray, str]


class Truth(NamedTuple):
    """Sampled rows, and their exact K nearest."""

    rows: np.ndarray
    indices: np.ndarray

    def recall(self, lists: np.ndarray, at: int = 10) -> float:
        """`lists` are ordered by exact distance, so a true neighbour that is in one is in its right place."""
        return float((self.indices[:, :at, None] == lists[:, None, :]).any(axis=2).mean())


def _searched(
    built: float, ask: Callable[[Any, Any], np.ndarray], efforts: Iterable[Any], count: int, truth: Truth
) -> tuple[float, np.ndarray, Any]:
    for effort in efforts:
        if truth.recall(ask(truth.rows, effort)) >= RECALL:
            break
    start = time.perf_counter()
    lists = np.concatenate(
        [ask(rows, effort) for rows in np.array_split(np.arange(count), count // 50_000 + 1)]
    )
    return built + time.perf_counter() - start, lists, effort


def _rising(first: float, last: float) -> list[int]:
    return np.unique(np.geomspace(first, last, round(12 * np.log2(last / first))).astype(int)).tolist()


def faiss_ivf(
    x: np.ndarray, truth: Truth, codes: str, cells_a_root: float, coarse: str = "", k_factor: float = 1
) -> Answer:
    import faiss

    start = time.perf_counter()
    recipe = f"IVF{round(cells_a_root * len(x) ** 0.5)}{coarse},{codes},RFlat"
    index = faiss.index_factory(x.shape[1], recipe, faiss.METRIC_L2)
    ivf = faiss.downcast_index(faiss.extract_index_ivf(index))
    ivf.cp.niter, ivf.cp.max_points_per_centroid, ivf.cp.min_points_per_centroid = 5, 40, 1
    if hasattr(ivf, "pq"):
        ivf.pq.cp.niter, ivf.pq.cp.max_points_per_centroid = 8, 128
    index.k_factor = k_factor
    index.train(x)
    index.add(x)
    built = time.perf_counter() - start

    def ask(rows: np.ndarray, probes: int) -> np.ndarray:
        ivf.nprobe = probes
        if coarse:
            faiss.downcast_index(ivf.quantizer).k_factor = 2
        return index.search(x[rows], K + 1)[1]

    taken, lists, probes = _searched(built, ask, _rising(4, 256), len(x), truth)
    return taken, lists, f"faiss {faiss.__version__}: {recipe}, nprobe {probes}, k_factor {k_factor}"


def deglib_graph(x: np.ndarray, truth: Truth, edges: int, extend_eps: float) -> Answer:
    """Built and explored on int8 codes, and re-ranked."""
    import deglib

    start = time.perf_counter()
    quantizer = deglib.optimization.ScalarQuantizerInt8()
    quantizer.fit(x[:50_000])
    graph = deglib.builder.build_from_data(
        quantizer.quantize(x),
        metric=deglib.Metric.Int8_InnerProduct,
        edges_per_vertex=edges,
        extend_k=edges + 2,
        extend_eps=extend_eps,
        thread_count=core_count(),
    ).to_readonly()
    space = deglib.FloatSpace.create(x.shape[1], deglib.Metric.FP32_InnerProduct)
    built = time.perf_counter() - start

    def ask(rows: np.ndarray, budget: int) -> np.ndarray:
        near = graph.explore(rows, K + 1, budget, threads=core_count(), return_distances=False, unsorted=True)
        return deglib.search.rerank(space, x[rows], near, x, return_distances=True)[0]

    taken, lists, budget = _searched(built, ask, _rising(100, 12_800), len(x), truth)
    return taken, lists, f"deglib: int8, {edges} edges, extend_eps {extend_eps}, {budget} distances a row"


def nn_descent(x: np.ndarray, truth: Truth, **settings: Any) -> Answer:
    """Its effort is fixed before it builds, so it builds again with another round until that is enough."""
    import pynndescent

    build = partial(
        pynndescent.NNDescent, metric="dot", n_neighbors=K + 1, random_state=0, n_jobs=core_count()
    )
    build(x[:20_000], **settings)  # compiles
    while True:
        start = time.perf_counter()
        lists = build(x, **settings).neighbor_graph[0]
        taken = time.perf_counter() - start
        if truth.recall(lists[truth.rows]) >= RECALL or settings["n_iters"] > 8:
            return taken, lists, f"pynndescent {pynndescent.__version__}: {settings}"
        settings["n_iters"] += 1


PEERS = [
    partial(faiss_ivf, codes="PQ96x4fs", cells_a_root=2),
    partial(deglib_graph, edges=24, extend_eps=0.0),
    partial(nn_descent, tree_init="leaders", progressive_build=True, propagation_width=20, n_iters=2),
]
