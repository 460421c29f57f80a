"""Threads that take outcomes from the event loop in batches, which spares both sides a wake-up for each."""

import asyncio
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from shardmill.ingest.answers import Body
from shardmill.ingest.failures import Failure

_BATCH = 16

Outcome = Body | Failure
# It gets row numbers with their outcomes, on one of the threads.
Receive = Callable[[list[tuple[int, Outcome]]], None]


class _Job(NamedTuple):
    receive: Receive
    row: int
    outcome: Outcome
    done: asyncio.Future[None]


class Decoders:
    def __init__(self, loop: asyncio.AbstractEventLoop, threads: int) -> None:
        self._loop = loop
        self._threads = threads
        self._pool = ThreadPoolExecutor(threads, "shardmill-decode")
        self._jobs: deque[_Job] = deque()
        self._working = 0  # Only the loop's thread touches it.

    def hand_over(self, receive: Receive, row: int, outcome: Outcome) -> asyncio.Future[None]:
        done = self._loop.create_future()
        self._jobs.append(_Job(receive, row, outcome, done))
        self._wake()
        return done

    def close(self) -> None:
        self._jobs.clear()
        self._pool.shutdown()

    def _wake(self) -> None:
        if self._jobs and self._working < self._threads:
            self._working += 1
            self._pool.submit(self._work)

    def _rest(self) -> None:
        self._working -= 1
        self._wake()  # A job may have come since the thread last looked.

    def _work(self) -> None:
        while batches := self._take():
            for receive, jobs in batches.items():
                failure = None
                try:
                    receive([(job.row, job.outcome) for job in jobs])
                except Exception as error:
                    failure = error
                self._loop.call_soon_threadsafe(_finish, jobs, failure)
        self._loop.call_soon_threadsafe(self._rest)

    def _take(self) -> dict[Receive, list[_Job]]:
        """This thread's share of what waits, by part."""
        batches: dict[Receive, list[_Job]] = {}
        for _ in range(min(_BATCH, len(self._jobs) // self._threads + 1)):
            try:
                job = self._jobs.popleft()
            except IndexError:
                break
            batches.setdefault(job.receive, []).append(job)
        return batches


def _finish(jobs: list[_Job], failure: Exception | None) -> None:
    for job in jobs:
        if job.done.cancelled():
            continue
        if failure:
            job.done.set_exception(failure)
        else:
            job.done.set_result(None)
