"""Worker processes that run tasks in order, and are replaced when they die.

A DataLoader can't serve here: when a worker dies, its signal handler raises wherever the training loop is.
Each worker has a pipe of its own, so one that is killed in mid-message leaves nothing locked.
"""

import contextlib
import logging
import multiprocessing
import os
import pickle
import queue
import signal
import threading
import traceback
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from itertools import cycle, islice
from multiprocessing.connection import Connection, wait
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch
import torch.multiprocessing  # passes tensors through shared memory

from shardmill.errors import InputError, ShardmillError

JOBS_A_WORKER = 2
_DEATHS_A_TASK = 3
_PARENT_CHECK_SECONDS = 2

_log = logging.getLogger("shardmill.loaders")


class WorkerDiedError(Exception):
    def __init__(self, message: str, tasks: list[Any]) -> None:
        super().__init__(message)
        self.tasks = tasks


def process_context(context: Any) -> Any:
    if isinstance(context, str) and context in multiprocessing.get_all_start_methods():
        return multiprocessing.get_context(context)
    if context is not None and not hasattr(context, "Process"):
        methods = ", ".join(multiprocessing.get_all_start_methods())
        raise InputError(f"multiprocessing_context is {context!r}; choose one of {methods}.")
    return context


class Pool:
    """`run` must give the same result when a task is run again. Without workers, the caller runs it."""

    def __init__(self, run: Callable[[Any], Any], count: int, context: Any) -> None:
        self._run = run
        self._workers = [_Worker(run, context or multiprocessing) for _ in range(count)]

    def map(self, tasks: Iterator[Any]) -> Iterator[Any]:
        """Each task's result, in order. A new map ends the one before it."""
        if not self._workers:
            yield from (self._run(task) for task in tasks)
            return
        for worker in self._workers:
            worker.reset()
        assigned = zip(cycle(self._workers), tasks)
        busy = deque(
            worker.send(task) for worker, task in islice(assigned, JOBS_A_WORKER * len(self._workers))
        )
        while busy:
            result = busy.popleft().result()
            busy.extend(worker.send(task) for worker, task in islice(assigned, 1))
            yield result


class _Worker:
    def __init__(self, run: Callable[[Any], Any], context: Any) -> None:
        self._run, self._context = run, context
        self._tasks: deque[Any] = deque()  # sent, and not answered yet
        self._start()

    def reset(self) -> None:
        """Wait for what an abandoned map sent, since it still writes to shared memory."""
        while self._tasks and self._receive() is not None:
            self._tasks.popleft()
        self._tasks.clear()
        if not self._stop.alive:
            self._start()

    def send(self, task: Any) -> "_Worker":
        self._tasks.append(task)
        self._post(task)
        return self

    def result(self) -> Any:
        deaths = 0
        while (reply := self._receive()) is None:
            deaths += 1
            code = self._process.exitcode
            how = f"was killed by signal {-code}" if code < 0 else f"exited with status {code}"
            if deaths == _DEATHS_A_TASK:
                raise WorkerDiedError(f"A loader worker {how}, {deaths} times in a row.", list(self._tasks))
            _log.warning("A loader worker %s. A new one redoes its batches.", how)
            self._start()
            for task in self._tasks:
                self._post(task)
        self._tasks.popleft()
        result, error = reply
        if error is not None:
            raise error
        return result

    def _start(self) -> None:
        self._pipe, theirs = self._context.Pipe()
        self._process = self._context.Process(target=_serve, args=(self._run, theirs), daemon=True)
        with theirs:
            self._process.start()
        self._stop = weakref.finalize(self, _stop, self._process, self._pipe, os.getpid())

    def _post(self, task: Any) -> None:
        with self._exchange():
            self._pipe.send(task)

    def _receive(self) -> tuple[Any, Exception | None] | None:
        """The next reply, or None from a worker that is dead."""
        if self._stop.alive and self._pipe in wait([self._pipe, self._process.sentinel]):
            with self._exchange():
                return self._pipe.recv()
        self._stop()
        return None

    @contextlib.contextmanager
    def _exchange(self) -> Iterator[None]:
        """After half a message, as Ctrl-C may leave, the pipe is of no more use."""
        try:
            yield
        except (EOFError, OSError):
            self._process.join(1)  # for its own exit status
            self._stop()
        except BaseException:
            self._stop()
            raise


def _stop(process: multiprocessing.Process, pipe: Connection, owner: int) -> None:
    if os.getpid() == owner:
        process.kill()
        process.join()
        pipe.close()


def _serve(run: Callable[[Any], Any], pipe: Connection) -> None:
    """A worker's life. Threads move the messages, so that neither side ever blocks the other's send."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to handle
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    torch.set_num_threads(1)
    tasks: queue.SimpleQueue[Any] = queue.SimpleQueue()
    replies: queue.SimpleQueue[Any] = queue.SimpleQueue()
    threading.Thread(target=_take_tasks, args=(pipe, tasks), daemon=True).start()
    threading.Thread(target=_send_replies, args=(pipe, replies), daemon=True).start()
    while True:
        try:
            replies.put(ForkingPickler.dumps((run(tasks.get()), None)))
        except Exception as error:
            replies.put(ForkingPickler.dumps((None, _portable(error))))


def _take_tasks(pipe: Connection, tasks: queue.SimpleQueue[Any]) -> None:
    # Forked siblings hold the parent's ends of the pipes open, so its death may not close them.
    parent, parent_id = multiprocessing.parent_process(), os.getppid()
    with contextlib.suppress(EOFError, OSError):
        while parent and parent.is_alive() and os.getppid() == parent_id:
            if pipe.poll(_PARENT_CHECK_SECONDS):
                tasks.put(pipe.recv())
    os._exit(0)


def _send_replies(pipe: Connection, replies: queue.SimpleQueue[Any]) -> None:
    with contextlib.suppress(OSError):
        while True:
            pipe.send_bytes(replies.get())


def _portable(error: Exception) -> Exception:
    """The error with its traceback as a note, or a RuntimeError if it would not survive pickling."""
    trace = "In a loader worker:\n" + "".join(traceback.format_exception(error))
    if not isinstance(error, ShardmillError):
        error.add_note(trace)
    try:
        copy: Exception = pickle.loads(pickle.dumps(error))
    except Exception:
        return RuntimeError(trace)
    return copy
