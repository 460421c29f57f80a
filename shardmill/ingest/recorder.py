"""Writing a part's outcomes into segments, from any thread."""

import threading
import time
from contextlib import ExitStack
from typing import Any

import pyarrow as pa

from shardmill.ingest import indexes, tokens
from shardmill.store.objects import Store
from shardmill.store.segments import Segments, SegmentWriter

# A long part commits as it goes, which bounds its scratch space and what a kill can lose.
SEGMENT_BYTES = 256 << 20
SEGMENT_SECONDS = 60

# An index row. A bytes value goes into the pack, and the row gets its span.
Row = dict[str, Any]


class _Batch:
    """The segments in the making."""

    def __init__(self, store: Store, cache: Segments) -> None:
        self.size = self.count = 0
        self.started = time.monotonic()
        self.scratch = ExitStack()
        # Originals commit first: after a kill in between, the cache is rebuilt from them.
        self._folders = (indexes.originals(store), cache, tokens.answers(store))
        self._open: dict[str, tuple[SegmentWriter, list[Row]]] = {}

    def add(self, *rows: Row | None) -> None:
        self.count += 1
        for segments, row in zip(self._folders, rows, strict=True):
            if row is not None:
                self._append(segments, row)

    def _append(self, segments: Segments, row: Row) -> None:
        if segments.folder not in self._open:
            self._open[segments.folder] = self.scratch.enter_context(segments.append()), []
        writer, rows = self._open[segments.folder]
        spans = {name: writer.add(value) for name, value in row.items() if isinstance(value, bytes)}
        self.size += sum(span["length"] for span in spans.values())
        rows.append({"again": False} | row | spans)

    def is_due(self, rows: int) -> bool:
        late = time.monotonic() - self.started >= SEGMENT_SECONDS
        return late or self.size >= SEGMENT_BYTES or self.count >= rows

    def commit(self) -> None:
        with self.scratch:
            for segments in self._folders:
                if segments.folder in self._open:
                    writer, rows = self._open[segments.folder]
                    writer.commit(pa.Table.from_pylist(rows, segments.schema))


class Recorder:
    """Leaving the block commits what is left. After an error, that and any later rows are dropped."""

    def __init__(self, store: Store, segment_rows: int, cache: Segments | None = None) -> None:
        self._store = store
        self._cache = cache or indexes.cache(store)
        self._segment_rows = segment_rows
        self._lock = threading.Lock()
        self._batch: _Batch | None = _Batch(store, self._cache)

    def __enter__(self) -> "Recorder":
        return self

    def add(
        self, *, fetched: Row | None = None, measured: Row | None = None, answer: Row | None = None
    ) -> None:
        with self._lock:
            if (batch := self._batch) is None:
                return
            batch.add(fetched, measured, answer)
            if not batch.is_due(self._segment_rows):
                return
            self._batch = _Batch(self._store, self._cache)
        batch.commit()

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        with self._lock:
            batch, self._batch = self._batch, None
        if batch and error_type is None:
            batch.commit()
        elif batch:
            batch.scratch.close()
