"""Runs pieces of a search on threads. The kernels and BLAS release the GIL."""

import threading
from collections.abc import Callable, Iterable, Sized
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from typing import TypeVar

from shardmill.cores import core_count

Piece = TypeVar("Piece")
_TICK_SECONDS = 0.1
_worker = threading.local()


class StoppedError(Exception):
    """Ends a worker whose search has failed or was interrupted."""


def checkpoint() -> None:
    """Long pieces call this between steps, so that Ctrl-C is prompt."""
    if hasattr(_worker, "stop") and _worker.stop.is_set():
        raise StoppedError


def run_all(
    work: Callable[[Piece], None], pieces: Iterable[Piece], tick: Callable[[], None] | None = None
) -> None:
    """Start the pieces in order, and call `tick` on the caller's thread while they run."""
    if tick is None and isinstance(pieces, Sized) and len(pieces) <= 1:
        for piece in pieces:
            work(piece)
        return
    queue, lock, stop = iter(pieces), threading.Lock(), threading.Event()

    def drain() -> None:
        _worker.stop = stop
        while not stop.is_set():
            with lock:
                piece = next(queue, None)
            if piece is None:
                return
            work(piece)

    with ThreadPoolExecutor(core_count(), "knn") as pool:
        try:
            running = {pool.submit(drain) for _ in range(core_count())}
            while running:
                done, running = wait(running, _TICK_SECONDS, FIRST_EXCEPTION)
                for future in done:
                    future.result()
                if tick is not None:
                    tick()
        finally:
            stop.set()
