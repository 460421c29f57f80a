"""Measuring images that are at hand: files, and stored originals."""

import contextlib
import hashlib
import os
from collections.abc import Callable, Iterator

import pyarrow as pa

from shardmill.images import ImageError
from shardmill.images.limits import check_file_bytes
from shardmill.ingest.measuring import measure_all
from shardmill.ingest.recorder import Recorder, Row
from shardmill.samples.pixels import locators
from shardmill.store.files import is_local, local_path
from shardmill.store.locators import Locator, read_locators


def read_rows(rows: pa.Table, recorder: Recorder, progress: Callable[[int], None]) -> pa.Table:
    """Measure files and stored originals. Returns the rows whose original is damaged."""
    keys, stored_hashes = rows["key"].to_pylist(), rows["sha256"].to_pylist()
    allowed: dict[int, Locator] = {}
    damaged = []

    def record(row: int, measured: Row) -> None:
        recorder.add(measured={"key": stored_hashes[row] or keys[row]} | measured)
        progress(1)

    def readable() -> Iterator[tuple[int, bytes]]:
        for row, data in zip(allowed, read_locators(allowed.values()), strict=True):
            if stored_hashes[row] and _sha256(data) != stored_hashes[row]:
                damaged.append(row)
            elif isinstance(data, OSError):
                record(row, {"reason": _why_unread(data), "again": True})
            else:
                yield row, data

    for row, locator in enumerate(locators(rows)):
        try:
            check_file_bytes(_size(locator))
            allowed[row] = locator
        except ImageError as error:
            record(row, {"reason": str(error)})
    for row, measured in measure_all(readable()):
        record(row, measured)
    return rows.take(pa.array(damaged, pa.int64()))


def _size(locator: Locator) -> int:
    if locator.length is None and is_local(locator.uri):
        with contextlib.suppress(OSError):
            return os.path.getsize(local_path(locator.uri))
    return locator.length or 0


def _sha256(data: bytes | OSError) -> str | None:
    return None if isinstance(data, OSError) else hashlib.sha256(data).hexdigest()


def _why_unread(error: OSError) -> str:
    if isinstance(error, FileNotFoundError):
        return "the file does not exist"
    # A remote error's own text may quote a signed request.
    return f"the file can't be read: {os.strerror(error.errno) if error.errno else type(error).__name__}"
