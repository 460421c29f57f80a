"""Several parts as one task, so that reading, computing and saving overlap and a device never drains."""

import contextlib
import contextvars
import functools
import itertools
import uuid
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence, Sized
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Generic, TypeVar

import pyarrow as pa

from shardmill.store.objects import SCRATCH, Store
from shardmill.tasks.execution.executor import Executor
from shardmill.tasks.execution.meters import meter
from shardmill.tasks.execution.retries import is_transient
from shardmill.tasks.support.parts import Part

T = TypeVar("T")
Item = TypeVar("Item", bound=Sized)
# On Ray, a task shows progress only as it ends.
_MOST_PARTS = 512
# The reader stays a window of `read_locators` ahead, in handfuls.
_HANDFUL_BYTES, _HANDFUL, _HANDFULS_AHEAD = 4 << 20, 128, 40
_UNSAVED_PARTS = 2


@dataclass(frozen=True)
class Stream:
    """Parts in a row. The file `bookmark` counts those that are saved, so a retry goes on from there."""

    parts: tuple[Part, ...]
    bookmark: str | None

    def __str__(self) -> str:
        first, last = self.parts[0], self.parts[-1]
        return str(first) if first is last else f"parts {first.number} to {last.number} of {last.of}"

    @property
    def size(self) -> int:
        return sum(part.size for part in self.parts)


@contextlib.contextmanager
def streams_of(executor: Executor, parts: Sequence[Part]) -> Iterator[list[Stream]]:
    """As few as fill every GPU equally. A cluster's CPU tasks overlap one another, and take a part each."""
    cluster, workers = executor.cluster, 1
    if cluster and parts:
        workers = cluster.searchers() if "num_gpus" in cluster.needs(gpu=True) else len(parts)
    count = min(len(parts), workers * -(-len(parts) // (workers * _MOST_PARTS)))
    groups = [tuple(parts[n * len(parts) // count : (n + 1) * len(parts) // count]) for n in range(count)]
    streams = [Stream(group, f"{SCRATCH}/{uuid.uuid4().hex}" if group[1:] else None) for group in groups]
    try:
        yield streams
    finally:
        if bookmarks := [stream.bookmark for stream in streams if stream.bookmark]:
            with contextlib.suppress(OSError):  # gc takes what is left
                executor.run.store.delete(*bookmarks)


def run_stream(
    store: Store,
    stream: Stream,
    read: Callable[[pa.Table], Iterable[Item]],
    compute: Callable[[Iterable[Item]], Iterator[T]],
    save: Callable[[pa.Table, list[T]], None],
) -> None:
    """`compute` answers each item that is `read` of the parts. `save` gets each part's table and answers."""
    while True:
        saved = _saved_parts(store, stream)
        try:
            return _run_from(saved, store, stream, read, compute, save)
        except Exception as error:
            # Hours of work may meet many passing faults, so a try that saved a part uses up no retry.
            if not is_transient(error) or _saved_parts(store, stream) == saved:
                raise


def _saved_parts(store: Store, stream: Stream) -> int:
    return int((stream.bookmark and store.read(stream.bookmark)) or 0)


def _run_from(
    saved: int,
    store: Store,
    stream: Stream,
    read: Callable[[pa.Table], Iterable[Item]],
    compute: Callable[[Iterable[Item]], Iterator[T]],
    save: Callable[[pa.Table, list[T]], None],
) -> None:
    progress = meter().counter(str(stream))
    progress(sum(part.size for part in stream.parts[:saved]))
    saving: deque[Future[None]] = deque()

    def finish(count: int, table: pa.Table, rows: list[T], before: Future[None] | None) -> None:
        if before:
            before.result()  # the bookmark must not pass a part that failed
        save(table, rows)
        if stream.bookmark and count < len(stream.parts):
            store.write(stream.bookmark, str(count).encode())

    with _Reader(stream.parts[saved:], read) as reader, ThreadPoolExecutor(1, "shardmill-save") as saver:
        found = compute(reader.items())
        for count, part in enumerate(stream.parts[saved:], saved + 1):
            rows = []
            for row in itertools.islice(found, part.size):
                rows.append(row)
                progress(1)
            if len(rows) < part.size:
                break
            before = saving[-1] if saving else None
            saving.append(saver.submit(_in_context(finish), count, reader.tables.popleft(), rows, before))
            if len(saving) > _UNSAVED_PARTS:
                saving.popleft().result()
    for future in saving:
        future.result()
    if reader.error:
        raise reader.error


class _Reader(Generic[Item]):
    """Reads ahead on a thread. An error ends the items early, so that the parts before it are finished."""

    def __init__(self, parts: Sequence[Part], read: Callable[[pa.Table], Iterable[Item]]) -> None:
        self.tables: deque[pa.Table] = deque()
        self.error: Exception | None = None
        self._source = self._read(parts, read)
        self._pool = ThreadPoolExecutor(1, "shardmill-read")

    def __enter__(self) -> "_Reader[Item]":
        return self

    def __exit__(self, *error: object) -> None:
        self._pool.shutdown(wait=False, cancel_futures=True)

    def items(self) -> Iterator[Item]:
        take = _in_context(self._handful)
        ahead = deque(self._pool.submit(take) for _ in range(_HANDFULS_AHEAD))
        while handful := ahead.popleft().result():
            ahead.append(self._pool.submit(take))
            yield from handful

    def _read(self, parts: Sequence[Part], read: Callable[[pa.Table], Iterable[Item]]) -> Iterator[Item]:
        try:
            for part in parts:
                self.tables.append(table := part.table())
                yield from read(table)
        except Exception as error:
            self.error = error

    def _handful(self) -> list[Item]:
        handful, size = [], 0
        for data in itertools.islice(self._source, _HANDFUL):
            handful.append(data)
            if (size := size + len(data)) >= _HANDFUL_BYTES:
                break
        return handful


def _in_context(function: Callable[..., T]) -> Callable[..., T]:
    """For one other thread, which then still knows the task that it works for."""
    return functools.partial(contextvars.copy_context().run, function)
