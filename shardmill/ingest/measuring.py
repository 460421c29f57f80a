"""Measuring images in worker processes, one a core.

Threads would spend much of their time waiting for the interpreter's lock, and a codec that crashes
on a file would end the run. `multiprocessing` is no use here: it runs the user's script again. loky
costs a quarter more CPU on the small batches that downloads come in.
"""

import atexit
import contextlib
import errno
import io
import os
import pickle
import subprocess
import sys
import threading
import time
from collections.abc import Iterable, Iterator
from typing import IO, TypeVar, cast

from PIL import Image

from shardmill.cores import core_count
from shardmill.errors import ShardmillError
from shardmill.ingest.recorder import Row
from shardmill.ingest.shortages import shortage_error

IDLE_SECONDS = 20
_BATCH_IMAGES = 64
_BATCH_BYTES = 2 << 20
_PIPE_BYTES = 512 << 10
_PHOTO_SIZE = (4000, 3000)
_PROGRAM = "shardmill.images.measures"

T = TypeVar("T")


class _Worker:
    def __init__(self) -> None:
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-m", _PROGRAM],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path)), "OPENBLAS_NUM_THREADS": "1"},
        )
        self.last_used = time.monotonic()
        self._ready = False
        self._requests = cast(IO[bytes], self.process.stdin)
        self._answers = cast(IO[bytes], self.process.stdout)
        if sys.platform == "linux":
            import fcntl

            # A batch then crosses in a few writes. A quota may refuse it, which costs only speed.
            with contextlib.suppress(OSError):
                fcntl.fcntl(self._requests, fcntl.F_SETPIPE_SZ, _PIPE_BYTES)

    def _wait_until_ready(self) -> None:
        try:
            pickle.load(self._answers)
        except (EOFError, pickle.UnpicklingError):
            raise ShardmillError(
                f"The image decoder did not start; `python -m {_PROGRAM}` shows why."
            ) from None
        self._ready = True

    def ask(self, images: list[bytes]) -> list[Row]:
        if not self._ready:
            self._wait_until_ready()
        pickle.dump(images, self._requests, pickle.HIGHEST_PROTOCOL)
        self._requests.flush()
        rows: list[Row] = pickle.load(self._answers)
        self.last_used = time.monotonic()
        return rows

    def stop(self) -> None:
        self.process.kill()
        with contextlib.suppress(OSError), self.process:
            pass  # Leaving the block closes the pipes and reaps the process.


class _Pool:
    """Workers start when they are needed, and stop when they have been idle for a while."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.idle: list[_Worker] = []
        self._started: list[_Worker] = []
        self._slots = threading.Semaphore(core_count())
        self._lock = threading.Lock()

    def start(self, count: int) -> None:
        with self._lock:
            running = sum(worker.process.poll() is None for worker in self._started)
            self.idle += [self._new_worker() for _ in range(min(count, core_count()) - running)]

    def ask(self, images: list[bytes]) -> list[Row] | None:
        """The images' rows, or None if the worker died on them."""
        with self._slots:
            with self._lock:
                worker = self.idle.pop() if self.idle else None
                if worker is None or worker.process.poll() is not None:
                    worker = self._new_worker()
            try:
                rows = worker.ask(images)
            except BaseException as error:
                worker.stop()
                if isinstance(error, OSError | EOFError | pickle.UnpicklingError):
                    return None
                raise
            with self._lock:
                self.idle.append(worker)
            return rows

    def _new_worker(self) -> _Worker:
        self._started.append(worker := _Worker())
        threading.Thread(target=self._retire, args=(worker,), daemon=True).start()
        return worker

    def _retire(self, worker: _Worker) -> None:
        while worker.process.poll() is None:
            time.sleep(IDLE_SECONDS / 4)
            with self._lock:
                if worker in self.idle and time.monotonic() - worker.last_used > IDLE_SECONDS:
                    self.idle.remove(worker)
                    break
        worker.stop()
        with self._lock:
            self._started.remove(worker)

    def close(self) -> None:
        with self._lock:
            while self.idle:
                self.idle.pop().stop()


_pool = _Pool()
atexit.register(_pool.close)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_pool.reset)


def start_decoders(count: int) -> None:
    """Let so many workers, at most one a core, get through their imports while the caller does other work."""
    _pool.start(count)


def measure_all(images: Iterable[tuple[T, bytes]]) -> Iterator[tuple[T, Row]]:
    """Each image's tag and cache row. The row has a `reason` if the image does not decode."""
    batch: list[tuple[T, bytes]] = []
    size = 0
    for image in images:
        batch.append(image)
        size += len(image[1])
        if len(batch) == _BATCH_IMAGES or size >= _BATCH_BYTES:
            yield from _measure_batch(batch)
            batch, size = [], 0
    if batch:
        yield from _measure_batch(batch)


def _measure_batch(batch: list[tuple[T, bytes]]) -> Iterator[tuple[T, Row]]:
    rows = _pool.ask([data for _, data in batch])
    if rows is None:
        # One at a time, so that only the image that kills a worker fails.
        rows = [_measure_alone(data) for _, data in batch]
    return zip((tag for tag, _ in batch), rows, strict=True)


def _measure_alone(data: bytes) -> Row:
    if rows := _pool.ask([data]):
        return rows[0]
    # The image is to blame only if an ordinary one of a photo's size can be decoded.
    ordinary = io.BytesIO()
    Image.new("1", _PHOTO_SIZE).save(ordinary, "PNG")
    if _pool.ask([ordinary.getvalue()]) is None:
        raise shortage_error(OSError(errno.ENOMEM, "the decoder died"))
    return {"reason": "the decoder crashed or ran out of memory", "again": True}
