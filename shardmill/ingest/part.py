"""One part's work: read or download, hash, decode once, record."""

import contextlib
import hashlib
import os
from collections.abc import Callable, Iterator
from typing import IO, Literal

import pyarrow as pa

from shardmill.images import ImageError, probe, reencode
from shardmill.images.limits import check_file_bytes
from shardmill.ingest.failures import Failure
from shardmill.ingest.indexes import as_mask
from shardmill.ingest.measuring import measure_all, start_decoders
from shardmill.ingest.recorder import Recorder, Row
from shardmill.recipe.stages import Download
from shardmill.samples.pixels import locators
from shardmill.store.files import is_local, local_path
from shardmill.store.locators import Locator, read_locators
from shardmill.store.objects import Store

_SHRUNK_QUALITY = 92
# A drawing or a screenshot stays lossless when it is shrunk.
_SHRUNK_FORMATS: dict[str, Literal["png", "webp"]] = {"png": "png", "gif": "png", "webp": "webp"}


def ingest_part(rows: pa.Table, store: Store, download: Download, progress: Callable[[int], None]) -> None:
    """Ingest the rows that `Plan.rows` gave. `progress` gets increments, 0 too, and may raise to cancel."""
    fetch = as_mask(rows["fetch"])
    with Recorder(store, rows["part_size"][0].as_py()) as recorder:
        damaged = _read(rows.filter(~fetch), recorder, progress)
        if len(downloads := pa.concat_tables([rows.filter(fetch), damaged])):
            start_decoders(len(downloads))
            from shardmill.ingest.runner import download_all

            download_all(downloads["url"], download, _Receiver(downloads, download, recorder), progress)


def _read(rows: pa.Table, recorder: Recorder, progress: Callable[[int], None]) -> pa.Table:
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


class _Receiver:
    """Records the outcomes of a part's URLs. Several threads call it at once."""

    def __init__(self, rows: pa.Table, download: Download, recorder: Recorder) -> None:
        self._rows = rows
        self._keys = rows["key"].to_pylist()
        self._download = download
        self._recorder = recorder
        # What came past a lifted check is fetched again when the check is back.
        self._terms = {
            "allow_private": True if download.allow_private else None,
            "obey_robots": None if download.obey_robots else False,
        }

    def __call__(self, outcomes: list[tuple[int, IO[bytes] | Failure]]) -> None:
        for (row, fetched), measured in measure_all(self._bodies(outcomes)):
            if "reason" in measured:
                self._fail(row, Failure(measured["reason"], again="again" in measured))
                continue
            fetched |= {"key": self._keys[row], "sha256": measured["sha256"]} | self._terms
            self._recorder.add(fetched=fetched, measured={"key": measured["sha256"]} | measured)

    def _bodies(
        self, outcomes: list[tuple[int, IO[bytes] | Failure]]
    ) -> Iterator[tuple[tuple[int, Row], bytes]]:
        for row, outcome in outcomes:
            if isinstance(outcome, Failure):
                self._fail(row, outcome)
                continue
            received = outcome.read()
            try:
                data = _shrunk(received, self._download.resize) if self._download.resize else received
            except ImageError as error:
                self._fail(row, Failure(str(error)))
            else:
                yield (row, {"original": data, "received": len(received)}), data

    def _fail(self, row: int, failure: Failure) -> None:
        one = self._rows.slice(row, 1)
        stored, settled = one["sha256"][0].as_py(), one["settled"][0].as_py()
        # A stored original outlives its URL. Only an opt-out or a newly strict option takes it out.
        forbidden = failure.option == "obey_robots" or (failure.option and not settled)
        if stored and not forbidden and not len(_read(one, self._recorder, lambda count: None)):
            return
        terms = {failure.option: getattr(self._download, failure.option)} if failure.option else {}
        self._recorder.add(
            fetched={"key": self._keys[row], "reason": failure.reason, "again": failure.again} | terms
        )


def _shrunk(data: bytes, shorter_side: int) -> bytes:
    found = probe(data)
    scale = shorter_side / min(found.width, found.height)
    if scale >= 1:
        return data
    size = (round(found.width * scale), round(found.height * scale))
    return reencode(
        data, size=size, format=_SHRUNK_FORMATS.get(found.format, "jpeg"), quality=_SHRUNK_QUALITY
    )
