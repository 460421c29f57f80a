"""One part's work: read or download, hash, decode once, record."""

import contextlib
import hashlib
import os
from collections.abc import Callable
from typing import IO, Literal

import pyarrow as pa

from shardmill.images import ImageError, probe, reencode
from shardmill.images.decoder import decode_and_probe
from shardmill.images.limits import check_file_bytes
from shardmill.images.thumbnails import DECODE_SIDE, make_thumbnails
from shardmill.ingest.failures import Failure
from shardmill.ingest.indexes import as_mask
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
    with Recorder(store) as recorder:
        damaged = _read(rows.filter(~fetch), recorder, progress)
        if len(downloads := pa.concat_tables([rows.filter(fetch), damaged])):
            from shardmill.ingest.runner import download_all

            def receive(row: int, outcome: IO[bytes] | Failure) -> None:
                _record_download(downloads, row, keys[row], outcome, download, recorder)

            keys = downloads["key"].to_pylist()
            download_all(downloads["url"], download, receive, progress)


def _measure(data: bytes) -> Row:
    picture, found = decode_and_probe(data, at_least=(DECODE_SIDE, DECODE_SIDE))
    identity = {"sha256": hashlib.sha256(data).hexdigest(), "bytes": len(data)}
    return identity | found._asdict() | make_thumbnails(picture)._asdict()


def _measure_or_fail(data: bytes | OSError) -> Row:
    if isinstance(data, FileNotFoundError):
        return {"reason": "the file does not exist", "again": True}
    if isinstance(data, OSError):
        # A remote error's own text may quote a signed request.
        cause = os.strerror(data.errno) if data.errno else type(data).__name__
        return {"reason": f"the file can't be read: {cause}", "again": True}
    try:
        return _measure(data)
    except ImageError as error:
        return {"reason": str(error)}


def _size(locator: Locator) -> int:
    if locator.length is None and is_local(locator.uri):
        with contextlib.suppress(OSError):
            return os.path.getsize(local_path(locator.uri))
    return locator.length or 0


def _read(rows: pa.Table, recorder: Recorder, progress: Callable[[int], None]) -> pa.Table:
    """Measure files and stored originals. Returns the rows whose original is damaged."""
    keys, stored_hashes = rows["key"].to_pylist(), rows["sha256"].to_pylist()
    allowed = {}
    for row, locator in enumerate(locators(rows)):
        try:
            check_file_bytes(_size(locator))
            allowed[row] = locator
        except ImageError as error:
            recorder.add(measured={"key": keys[row], "reason": str(error)})
            progress(1)
    damaged = []
    for row, data in zip(allowed, read_locators(allowed.values()), strict=True):
        if stored_hashes[row] and not _is_intact(data, stored_hashes[row]):
            damaged.append(row)
            continue
        recorder.add(measured={"key": stored_hashes[row] or keys[row]} | _measure_or_fail(data))
        progress(1)
    return rows.take(pa.array(damaged, pa.int64()))


def _is_intact(data: bytes | OSError, sha256: str) -> bool:
    return isinstance(data, bytes) and hashlib.sha256(data).hexdigest() == sha256


def _shrunk(data: bytes, shorter_side: int) -> bytes:
    found = probe(data)
    scale = shorter_side / min(found.width, found.height)
    if scale >= 1:
        return data
    size = (round(found.width * scale), round(found.height * scale))
    return reencode(
        data, size=size, format=_SHRUNK_FORMATS.get(found.format, "jpeg"), quality=_SHRUNK_QUALITY
    )


def _record_download(
    rows: pa.Table, row: int, key: str, outcome: IO[bytes] | Failure, download: Download, recorder: Recorder
) -> None:
    if isinstance(outcome, Failure):
        _record_failure(rows.slice(row, 1), outcome, download, recorder)
        return
    received = outcome.read()
    try:
        data = _shrunk(received, download.resize) if download.resize else received
        measured = _measure(data)
    except ImageError as error:
        _record_failure(rows.slice(row, 1), Failure(str(error)), download, recorder)
        return
    fetched = {
        "key": key,
        "original": data,
        "sha256": measured["sha256"],
        "received": len(received),
        # What came past a lifted check is fetched again when the check is back.
        "allow_private": True if download.allow_private else None,
        "obey_robots": None if download.obey_robots else False,
    }
    recorder.add(fetched=fetched, measured={"key": measured["sha256"]} | measured)


def _record_failure(one: pa.Table, failure: Failure, download: Download, recorder: Recorder) -> None:
    (row,) = one.to_pylist()
    # A stored original outlives its URL. Only an opt-out or a newly strict option takes it out.
    forbidden = failure.option == "obey_robots" or (failure.option and not row["settled"])
    if row["sha256"] and not forbidden:
        (data,) = read_locators(locators(one))
        if _is_intact(data, row["sha256"]):
            recorder.add(measured={"key": row["sha256"]} | _measure_or_fail(data))
            return
    terms = {failure.option: getattr(download, failure.option)} if failure.option else {}
    recorder.add(fetched={"key": row["key"], "reason": failure.reason, "again": failure.again} | terms)
