"""Other ways to a k-NN graph of unit vectors. Each returns its seconds, its lists and its settings.

A peer that searches an index is given, outside its time, the least effort that reaches the recall.
"""

import time
from bisect import bisect_left
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from shardmill.cores import core_count

K = 50
RECALL = 0.95
TIMED_QUERIES = 30_000
Answer = tuple[float, np.ndarray, str]


class Truth(NamedTuple):
    """Sampled rows, their exact K nearest, and the rows that are planted copies."""

    rows: np.ndarray
    indices: np.ndarray
    copies: np.ndarray

    def recall(self, lists: np.ndarray, at: int = 10) -> float:
        """`lists` are ordered by exact distance, so a true neighbour that is in one is in its right place."""
        return float((self.indices[:, :at, None] == lists[:, None, :]).any(axis=2).mean())


def _searched(
    built: float, ask: Callable[[np.ndarray, int], np.ndarray], efforts: list[int], count: int, truth: Truth
) -> tuple[float, np.ndarray, str]:
    """Queries cost alike, so some are timed for all. Only the lists that are judged are filled."""
    enough = bisect_left(
        efforts[:-1], True, key=lambda effort: truth.recall(ask(truth.rows, effort)) >= RECALL
    )
    effort, timed, lists = efforts[enough], min(count, TIMED_QUERIES), np.full((count, K + 1), -1, np.int32)
    start = time.perf_counter()
    ask(np.arange(timed), effort)
    taken = built + (time.perf_counter() - start) * count / timed
    judged = np.union1d(truth.rows, truth.copies)
    lists[judged] = ask(judged, effort)
    return taken, lists, f"{effort} (queries timed on {timed:,})"


def _rising(first: float, last: float) -> list[int]:
    return np.unique(np.geomspace(first, last, round(12 * np.log2(last / first))).astype(int)).tolist()


def faiss_ivf(x: np.ndarray, truth: Truth, codes: str, cells_a_root: float, k_factor: float = 1) -> Answer:
    import faiss

    start = time.perf_counter()
    recipe = f"IVF{round(cells_a_root * len(x) ** 0.5)},{codes},RFlat"
    index = faiss.index_factory(x.shape[1], recipe, faiss.METRIC_L2)
    ivf = faiss.downcast_index(faiss.extract_index_ivf(index))
    ivf.cp.niter, ivf.cp.max_points_per_centroid, ivf.cp.min_points_per_centroid = 5, 40, 1
    ivf.pq.cp.niter, ivf.pq.cp.max_points_per_centroid = 8, 128
    index.k_factor = k_factor
    index.train(x)
    index.add(x)
    built = time.perf_counter() - start

    def ask(rows: np.ndarray, probes: int) -> np.ndarray:
        ivf.nprobe = probes
        return index.search(x[rows], K + 1)[1]

    taken, lists, probes = _searched(built, ask, _rising(8, 512), len(x), truth)
    return taken, lists, f"faiss {faiss.__version__}: {recipe}, k_factor {k_factor}, nprobe {probes}"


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
    return taken, lists, f"deglib: int8, {edges} edges, extend_eps {extend_eps}, distances a row {budget}"


def nn_descent(x: np.ndarray, truth: Truth, **settings: int) -> Answer:
    """From overlapping leaders, on int8 codes. Its effort is fixed before it builds."""
    import pynndescent

    fixed = {"metric": "dot", "n_neighbors": K + 1, "tree_init": "leaders", "progressive_build": True}
    build = partial(pynndescent.NNDescent, random_state=0, n_jobs=core_count(), **fixed, **settings)
    build(x[:5000])  # compiles
    start = time.perf_counter()
    lists = build(x).neighbor_graph[0]
    return time.perf_counter() - start, lists, f"pynndescent {pynndescent.__version__}: {settings}"


# The best settings of those tried at 100,000 rows. The two fastest go on, with more effort or more cells.
PEERS = [
    partial(faiss_ivf, codes="PQ96x4fs", cells_a_root=2, k_factor=1.5),
    partial(nn_descent, propagation_width=20, n_iters=3),
    partial(deglib_graph, edges=24, extend_eps=0.0),
]
PEERS_AT_A_MILLION = [
    partial(faiss_ivf, codes="PQ96x4fs", cells_a_root=4, k_factor=2),
    partial(nn_descent, propagation_width=32, n_iters=4),
]
