"""Running a part's downloads on the one event loop, client and pool of decoders that all parts share."""

import asyncio
import concurrent.futures
import functools
import gc
import itertools
import threading
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

import pyarrow as pa

from shardmill.cores import core_count
from shardmill.ingest.client import Client
from shardmill.ingest.decoders import Decoders, Receive
from shardmill.ingest.failures import Failure
from shardmill.ingest.planning import host_names
from shardmill.recipe.stages import Download

_PROGRESS_SECONDS = 0.1
# More objects than the requests in flight hold.
_YOUNG_OBJECTS = 50_000


class _Runner:
    def __init__(self, options: Download) -> None:
        self._options = options
        self._client: Client | None = None
        self.loop = asyncio.new_event_loop()
        self._decoders = Decoders(self.loop, core_count())
        # Name look-ups block a thread each, and a list may have a new host in every row.
        self.loop.set_default_executor(
            concurrent.futures.ThreadPoolExecutor(options.connections, "shardmill-resolve")
        )
        self._thread = threading.Thread(target=self.loop.run_forever, name="shardmill-download", daemon=True)
        self._thread.start()

    def close(self) -> None:
        asyncio.run_coroutine_threadsafe(self._wind_down(), self.loop).result()
        self._decoders.close()
        self.loop.call_soon_threadsafe(self.loop.stop)
        self._thread.join()
        self.loop.close()

    async def _wind_down(self) -> None:
        left = asyncio.all_tasks() - {asyncio.current_task()}
        for task in left:
            task.cancel()
        await asyncio.gather(*left, return_exceptions=True)
        if self._client:
            await self._client.close()

    async def run(self, urls: list[str], hosts: list[str], receive: Receive, done: list[int]) -> None:
        self._client = client = self._client or Client(self._options)

        async def download(row: int) -> None:
            hand_over = functools.partial(self._decoders.hand_over, receive, row)
            try:
                await client.fetch(urls[row], hand_over)
            except Failure as failure:
                await hand_over(failure)
            done[0] += 1

        async def work() -> None:
            for rows in lanes:
                while rows:
                    await download(rows.popleft())

        # Twice as many as may be connected, so that those who wait out a back-off leave no slot idle.
        lanes = _lanes(hosts, 2 * self._options.per_host)
        try:
            async with asyncio.TaskGroup() as workers:
                for _ in range(min(len(urls), 2 * self._options.connections)):
                    workers.create_task(work())
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None


def _lanes(hosts: list[str], per_host: int) -> Iterator[deque[int]]:
    """Each host's queue of rows, once for each worker that may serve it, so that no host takes them all."""
    queues: dict[str, deque[int]] = defaultdict(deque)
    for row, host in enumerate(hosts):
        queues[host].append(row)
    shares = ([rows] * min(len(rows), per_host) for rows in queues.values())
    return (rows for batch in itertools.zip_longest(*shares) for rows in batch if rows)


_lock = threading.Lock()
_runners: dict[str, _Runner] = {}
_users: Counter[str] = Counter()
_while_downloading = ExitStack()


def _collect_rarely() -> None:
    """Requests leave no cycles, but outlive Python's young collections, and so set off full ones."""
    young, *older = gc.get_threshold()
    _while_downloading.callback(gc.set_threshold, young, *older)
    gc.set_threshold(young and max(young, _YOUNG_OBJECTS), *older)


@contextmanager
def _shared_runner(options: Download) -> Iterator[_Runner]:
    key = options.model_dump_json()
    with _lock:
        runner = _runners[key] = _runners.get(key) or _Runner(options)
        if not _users:
            _collect_rarely()
        _users[key] += 1
    try:
        yield runner
    finally:
        with _lock:
            _users[key] -= 1
            if not _users[key]:
                del _users[key]
                if not _users:
                    _while_downloading.close()
                _runners.pop(key).close()


def download_all(
    urls: pa.ChunkedArray, options: Download, receive: Receive, progress: Callable[[int], None]
) -> None:
    """Give each URL's outcome to `receive`. `progress` is called on this thread, and may raise to cancel."""
    done, reported = [0], 0
    with _shared_runner(options) as runner:
        work = runner.run(urls.to_pylist(), host_names(urls).to_pylist(), receive, done)
        future = asyncio.run_coroutine_threadsafe(work, runner.loop)
        try:
            finished = False
            while not finished:
                finished = bool(concurrent.futures.wait([future], _PROGRESS_SECONDS).done)
                count = done[0]
                progress(count - reported)
                reported = count
            future.result()
        finally:
            future.cancel()
