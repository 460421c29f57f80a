"""Exact self k-NN beside faiss's flat index: time, working memory, and the cost of an update."""

import argparse
import os
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import product

import numpy as np
from common import parser, seconds, show

from shardmill.cores import core_count
from shardmill.knn import Neighbors, search
from shardmill.knn.graph import self_search
from shardmill.knn.incremental import Earlier
from shardmill.knn.multiply import best_instruction_set

K = 50
MIB = 1 << 20


def synthetic(rows: int, width: int) -> np.ndarray:
    """Classes in a space whose spectrum falls off, as that of real features does."""
    rng = np.random.default_rng(0)
    centers = rng.standard_normal((100, width), np.float32)
    spectrum = np.arange(4, width + 4, dtype=np.float32) ** -0.6
    x = rng.standard_normal((rows, width), np.float32)
    for part in np.array_split(x, rows // 10_000 + 1):
        part += centers[rng.integers(100, size=len(part))]
        part *= spectrum
    return x


def widened(x: np.ndarray, width: int) -> np.ndarray:
    """A seeded projection, with noise at a tenth of its spread."""
    rng = np.random.default_rng(0)
    wide = x @ rng.standard_normal((x.shape[1], width), np.float32)
    return wide + 0.1 * wide.std() * rng.standard_normal(wide.shape, np.float32)


def faiss_search(x: np.ndarray) -> tuple[float, np.ndarray, str]:
    """Seconds, indices and settings of the flat index, at the fastest of its settings."""
    import faiss
    from threadpoolctl import threadpool_info

    def flat(base: np.ndarray, queries: np.ndarray, settings: tuple[int, int, str]) -> np.ndarray:
        callers, faiss.cvar.distance_compute_blas_database_bs, selection = settings
        faiss.cvar.distance_compute_blas_query_bs = (1 << 22) // settings[1]
        faiss.cvar.distance_compute_min_k_reservoir = K if selection == "reservoir" else 2 * K
        index = faiss.IndexFlatL2(base.shape[1])
        index.add(base)

        def ask(part: np.ndarray) -> np.ndarray:
            faiss.omp_set_num_threads(core_count() // callers)
            return index.search(part, K + 1)[1]

        with ThreadPoolExecutor(callers) as pool:
            return np.concatenate(list(pool.map(ask, np.array_split(queries, callers))))

    trial = partial(flat, x[: (1 << 23) // x.shape[1]], x[: 2048 * core_count()])
    timings = []
    # One single-threaded caller a core can beat faiss's own threads. A short trial misjudges which does.
    for callers in {1, core_count()}:
        choices = product([callers], (1024, 4096), ("heap", "reservoir"))
        choice = min(choices, key=lambda settings: seconds(partial(trial, settings)))
        start = time.perf_counter()
        indices = flat(x, x, choice)
        timings.append((time.perf_counter() - start, choice))
    taken, best = min(timings)
    blas = [pool for pool in threadpool_info() if pool["user_api"] == "blas" and "faiss" in pool["filepath"]]
    kernels = ", ".join(pool.get("architecture", pool["internal_api"]) for pool in blas)
    settings = f"BLAS {kernels}, {best[0]} callers, blocks of {best[1]}, {best[2]}"
    return taken, indices, f"faiss {faiss.__version__} ({settings})"


def traced_search(x: np.ndarray, device: str) -> tuple[Neighbors, float]:
    """The answer, and the most memory that was allocated beyond it. The kernels allocate none themselves."""
    tracemalloc.start()
    found = search(x, K, device=device)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return found, peak - found.indices.nbytes - found.distances.nbytes


def update_seconds(x: np.ndarray, found: Neighbors, device: str) -> float:
    """The last 1% of the rows are new."""
    old = len(x) - len(x) // 100
    earlier = Earlier(search(x[:old], K, device=device), np.r_[:old, np.full(len(x) - old, -1)])
    step = partial(self_search, x, K, "l2", device, earlier=earlier)
    if not all(map(np.array_equal, step(), found)):
        raise SystemExit("The update differs from the full search.")
    return min(seconds(step) for _ in range(2))


def check(x: np.ndarray, found: Neighbors) -> None:
    for row in np.linspace(0, len(x) - 1, 5, dtype=int):
        query = x[row].astype(np.float64)
        parts = np.array_split(x, len(x) // 1000 + 1)
        distances = np.concatenate([np.linalg.norm(part - query, axis=1) for part in parts])
        distances[row] = np.inf
        if not np.array_equal(np.argsort(distances, kind="stable")[:K], found.indices[row]):
            raise SystemExit(f"Row {row} differs from a float64 brute force.")


def run(x: np.ndarray, options: argparse.Namespace) -> None:
    search(x[:5000], K, device=options.device)  # loads the compiled kernels
    answers, start = [], time.process_time()
    ours = seconds(lambda: answers.append(traced_search(x, options.device)))
    rows: list[tuple[str, object]] = [("first search, CPU seconds", time.process_time() - start)]
    found, working = answers[0]
    check(x, found)
    if not options.once:
        ours = min(ours, seconds(lambda: search(x, K, device=options.device)))
    rows.append(("search, seconds", ours))
    rows.append(("working memory, MiB", round(working / MIB)))
    rows.append(("its limit, MiB", round(1024 + len(x) * (2048 + x.shape[1]) / MIB)))
    if not options.once:
        updating = update_seconds(x, found, options.device)
        rows += [("update at 1% new rows, seconds", updating), ("update / search", updating / ours)]
    if options.peer:
        theirs, indices, settings = faiss_search(x)
        shared = (indices[:2000, :, None] == found.indices[:2000, None, :]).any(axis=1).mean()
        rows += [
            (f"{settings}, seconds", theirs),
            ("faiss / search", theirs / ours),
            ("faiss's recall", shared),
        ]
    screen = getattr(best_instruction_set(), "name", "float32") if options.device == "cpu" else options.device
    show(f"{len(x):,} × {x.shape[1]}, k = {K}, {screen}", ("measure", "value"), rows)


def main() -> None:
    arguments = parser(__doc__, data=False)
    arguments.add_argument("--data", default=os.environ.get("SHARDMILL_DATA"), help="see docs/benchmarks.md")
    arguments.add_argument(
        "--synthetic", type=int, nargs="?", const=60_000, metavar="ROWS", help="use no data"
    )
    arguments.add_argument("--widths", type=int, nargs="+", choices=(384, 2048), default=(384, 2048))
    arguments.add_argument("--device", default="cpu")
    arguments.add_argument("--no-peer", dest="peer", action="store_false", help="leave faiss out")
    arguments.add_argument("--once", action="store_true", help="one search, and no update")
    options = arguments.parse_args()
    if options.synthetic:
        x = synthetic(options.synthetic, 384)
    elif options.data:
        x = np.load(os.path.join(options.data, "cifar10", "dinov2_small_112.npy")).astype(np.float32)
    else:
        arguments.error("give --data or --synthetic")
    for width in options.widths:
        run(x if width == x.shape[1] else widened(x[: len(x) // 2], width), options)


if __name__ == "__main__":
    main()
