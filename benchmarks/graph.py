"""The near-linear graph beside its fastest peers and the exact search, with its growth and an update."""

import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TypeVar

import numpy as np
from common import parser, show
from graph_data import features
from graph_peers import PEERS, PEERS_AT_A_MILLION, RECALL, K, Truth

from shardmill.knn import graph, search
from shardmill.knn.incremental import Earlier

T = TypeVar("T")
SAMPLED_ROWS = 3000
EXACT_ROWS = 100_000
HEADER = ("way", "seconds", "× ours", "recall@10", f"recall@{K}", "copies found")


def timed(work: Callable[[], T]) -> tuple[float, T]:
    start = time.perf_counter()
    result = work()
    return time.perf_counter() - start, result


def unit(x: np.ndarray) -> np.ndarray:
    x /= np.sqrt(np.einsum("ij,ij->i", x, x))[:, None]
    return x


def truth_of(x: np.ndarray, pairs: np.ndarray | None = None) -> Truth:
    rows = np.random.default_rng(7).choice(len(x), SAMPLED_ROWS, replace=False)
    copies = rows[:0] if pairs is None else pairs[:, 0]
    return Truth(rows, graph.search_rows(x, rows, K, "cosine", "cpu").indices, copies)


def compare(x: np.ndarray, pairs: np.ndarray | None, peers: list[Callable]) -> float:
    """Show ours beside the peers, and return our seconds."""
    truth = truth_of(x, pairs)
    ours, found = timed(partial(search, x, K, metric="cosine", device="cpu", exact=False))
    if len(x) <= EXACT_ROWS:
        ours = min(ours, timed(partial(search, x, K, metric="cosine", device="cpu", exact=False))[0])

    def row(taken: float, lists: np.ndarray, name: str) -> tuple:
        copies = "" if pairs is None else f"{(lists[pairs[:, 0]] == pairs[:, 1:]).any(axis=1).mean():.4f}"
        return name, taken, taken / ours, *(truth.recall(lists[truth.rows], at) for at in (10, K)), copies

    rows = [row(ours, found.indices, "shardmill, exact=False")]
    del found
    rows += [row(*peer(x, truth)) for peer in peers]
    rows.append(exact_row(x, ours))
    show(f"{len(x):,} × {x.shape[1]}, k = {K}", HEADER, rows)
    return ours


def exact_row(x: np.ndarray, ours: float) -> tuple:
    """Beyond EXACT_ROWS, its time is a·n + b·n², fitted to two smaller searches."""
    if len(x) <= EXACT_ROWS:
        taken = timed(partial(search, x, K, metric="cosine", device="cpu"))[0]
        return "shardmill, exact", taken, taken / ours, "", "", ""
    sizes = np.array([EXACT_ROWS // 2, 3 * EXACT_ROWS // 2], float)
    times = [timed(partial(search, x[: int(size)], K, metric="cosine", device="cpu"))[0] for size in sizes]
    taken = float(np.linalg.solve(np.stack([sizes, sizes**2], axis=1), times) @ [len(x), len(x) ** 2])
    return (
        f"shardmill, exact: extrapolated from {sizes[0]:,.0f} and {sizes[1]:,.0f} rows",
        taken,
        taken / ours,
        "",
        "",
        "",
    )


def nights(x: np.ndarray, count: int) -> None:
    """Each night the oldest 1% of the rows go, and as many come."""
    step = len(x) // (100 + count)
    size, earlier, rows = 100 * step, None, []
    for night in range(count + 1):
        now = x[night * step : night * step + size]
        taken, built = timed(partial(_build, now, earlier))
        numbers = np.r_[step:size, np.full(step, -1)]
        earlier = Earlier(built.found, numbers, cells=built.cells, spare=built.spare)
        if night in (0, 1, count // 2, count):
            truth = truth_of(now)
            recalls = [truth.recall(built.found.indices[truth.rows], at) for at in (10, K)]
            rows.append((night, taken, built.recall, *recalls, built.cells.changed))
    header = (
        "night",
        "seconds",
        "its own measure",
        "recall@10",
        f"recall@{K}",
        "changes since the cells were made",
    )
    show(f"{size:,} rows, of which 1% go and 1% come each night", header, rows)


def _build(x: np.ndarray, earlier: Earlier | None) -> graph.Graph:
    return graph.answer(graph.self_job(x, K, "cosine"), "cpu", earlier=earlier, recall=RECALL, updatable=True)


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("--cache", type=Path, default=Path(tempfile.gettempdir(), "shardmill-graph"))
    arguments.add_argument(
        "--rows", type=int, default=1_000_000, help="the larger size; the other is a tenth"
    )
    arguments.add_argument("--no-peer", dest="peer", action="store_false", help="leave the peers out")
    arguments.add_argument("--pooled", action="store_true", help="CIFAR-10's 60,000 pooled features instead")
    arguments.add_argument("--nights", type=int, default=0, help="time so many updates instead")
    options = arguments.parse_args()
    peers = PEERS if options.peer else []

    def load(rows: int) -> tuple[np.ndarray, np.ndarray | None]:
        if options.pooled:
            return unit(np.load(options.data / "cifar10" / "dinov2_small_112.npy").astype(np.float32)), None
        x, pairs = features(options.data, options.cache, rows)
        return unit(x), pairs

    search(load(20_000)[0][:20_000], K, device="cpu", exact=False)  # loads the compiled kernels
    if options.nights:
        nights(load(options.rows)[0], options.nights)
        return
    smaller = compare(*load(options.rows // 10), peers)
    if not options.pooled:
        larger = compare(*load(options.rows), PEERS_AT_A_MILLION if options.peer else [])
        print(f"Ten times the rows take {larger / smaller:.1f} times as long.")


if __name__ == "__main__":
    main()
