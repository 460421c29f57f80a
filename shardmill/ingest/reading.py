"""Reading images that are at hand: files, and stored originals."""

import contextlib
import hashlib
import os
from collections.abc import Callable, Iterator

import pyarrow as pa

from shardmill.images import ImageError
from shardmill.images.limits import check_file_bytes
from shardmill.ingest.measuring import measure_all
from shardmill.ingest.recorder import Recorder, Row
from shardmill.ingest.screening import is_forgotten
from shardmill.ingest.shortages import is_shortage, shortage_error
from shardmill.samples.pixels import locators
from shardmill.store.files import is_local, local_path
from shardmill.store.locators import Locator, read_locators
from shardmill.store.tombstones import FORGOTTEN, STUB, Tombstones


def measure_files(
    rows: pa.Table, recorder: Recorder, tombstones: Tombstones, progress: Callable[[int], None]
) -> None:
    keys = rows["key"].to_pylist()
    allowed: dict[int, Locator] = {}

    def record(row: int, measured: Row) -> None:
        recorder.add(measured={"key": keys[row]} | measured)
        progress(1)

    def readable() -> Iterator[tuple[tuple[int, bytes], bytes]]:
        for row, data in zip(allowed, read_locators(allowed.values()), strict=True):
            if not isinstance(data, OSError):
                yield (row, data), data
            elif is_shortage(data):
                raise shortage_error(data)
            else:
                record(row, {"reason": why_unread(data), "again": True})

    for row, locator in enumerate(locators(rows)):
        try:
            check_file_bytes(_size(locator))
            allowed[row] = locator
        except ImageError as error:
            record(row, {"reason": str(error)})
    for (row, data), measured in measure_all(readable()):
        gone = data == STUB or ("reason" not in measured and is_forgotten(measured, data, tombstones))
        record(row, {"reason": FORGOTTEN} if gone else measured)


def read_originals(rows: pa.Table) -> Iterator[bytes | None]:
    """Each row's stored original, or None if it is missing or corrupt."""
    for data, sha256 in zip(read_locators(locators(rows)), rows["sha256"].to_pylist(), strict=True):
        yield None if isinstance(data, OSError) or hashlib.sha256(data).hexdigest() != sha256 else data


def _size(locator: Locator) -> int:
    if locator.length is None and is_local(locator.uri):
        with contextlib.suppress(OSError):
            return os.path.getsize(local_path(locator.uri))
    return locator.length or 0


def why_unread(error: OSError) -> str:
    if isinstance(error, FileNotFoundError):
        return "the file does not exist"
    # A remote error's own text may quote a signed request.
    return f"the file can't be read: {os.strerror(error.errno) if error.errno else type(error).__name__}"
