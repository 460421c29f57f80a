"""The one batched read: bytes by (URI, offset, length), in order, in few requests and bounded memory."""

import itertools
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from io import SEEK_END, FileIO
from typing import NamedTuple

from shardmill.store import s3
from shardmill.store.files import is_local, local_path, read_remote

_WINDOW_BYTES = 128 << 20
_LOCAL_WINDOW_BYTES = 32 << 20
_READERS = 8
_TIMED_READS = 8
_SLOW_READ_SECONDS = 6e-5
_GUESSED_FILE_BYTES = 512 << 10
# What a locator and its request weigh, however short the range.
_LEAST_BYTES = 2 << 10
# Fetching a gap this long costs less than another request.
_BRIDGED_GAP = 1 << 20
_REQUEST_BYTES = 32 << 20
_CONNECTIONS = 32
_OPEN_PACKS = 8
_LONGEST_HINT = 64 << 20
# S3's refusals that are about one object. The others, such as an expired token, are about them all.
_REFUSED_OBJECT = (None, "AccessDenied", "403", "InvalidObjectState")


class Locator(NamedTuple):
    """A byte range of a file or, without an offset, the whole file (`length` is then only a hint)."""

    uri: str
    offset: int | None = None
    length: int | None = None


def read_locators(locators: Iterable[Locator]) -> Iterator[bytes | OSError]:
    """Yield each locator's bytes. A missing file, or an unreadable whole one, yields its error.

    A range that passes the end of its file comes back short. Any other failure is raised: it may be
    transient, and says nothing against the pack or archive that was read.
    """
    for local, run in itertools.groupby(locators, lambda locator: is_local(locator.uri)):
        for window in _windows(run, _LOCAL_WINDOW_BYTES if local else _WINDOW_BYTES):
            yield from _read_ahead(window) if local else _read_remote(window)


def _read_ahead(window: list[Locator]) -> Iterator[bytes | OSError]:
    """Several at once where reads wait, as on a cold disk or a network mount. Elsewhere threads only cost."""
    timed, rest = window[:_TIMED_READS], window[_TIMED_READS:]
    waited, largest, start = 0.0, 0, time.perf_counter()
    for data in _read_local(timed):
        waited += time.perf_counter() - start
        largest = max(largest, len(data) if isinstance(data, bytes) else 0)
        yield data
        start = time.perf_counter()
    # The window guessed the size of each file that came without one.
    overfull = largest * sum(locator.length is None for locator in rest) > 2 * _LOCAL_WINDOW_BYTES
    if overfull or waited < _TIMED_READS * _SLOW_READ_SECONDS:
        yield from _read_local(rest)
        return
    size = len(rest) // (4 * _READERS) + 1
    chunks = (rest[at : at + size] for at in range(0, len(rest), size))
    with ThreadPoolExecutor(_READERS) as pool:
        for found in pool.map(lambda chunk: list(_read_local(chunk, most_open=1)), chunks):
            yield from found


def _read_local(locators: Iterable[Locator], most_open: int = _OPEN_PACKS) -> Iterator[bytes | OSError]:
    """Few system calls, since each hands Python's lock to another thread."""
    packs: dict[str, tuple[FileIO, int]] = {}  # each with its size
    try:
        for uri, offset, length in locators:
            if offset is None:
                yield _read_file(local_path(uri), length)
                continue
            if uri not in packs:
                if len(packs) == most_open:
                    packs.pop(next(iter(packs)))[0].close()
                try:
                    pack = FileIO(local_path(uri))
                except FileNotFoundError as error:
                    yield error
                    continue
                packs[uri] = pack, pack.seek(0, SEEK_END)
            pack, size = packs[uri]
            yield _read_range(pack, min(offset, size), min(length or 0, size - offset))
    finally:
        for pack, _ in packs.values():
            pack.close()


def _read_range(file: FileIO, offset: int, length: int) -> bytes:
    file.seek(offset)
    data = b""
    while len(data) < length and (more := file.read(length - len(data))):  # one read stops at 2 GiB
        data += more
    return data


def _read_file(path: str, hint: int | None) -> bytes | OSError:
    try:
        with FileIO(path) as file:
            data = file.read(hint + 1) if hint is not None and hint < _LONGEST_HINT else b""
            return data if data and len(data) == hint else data + file.readall()
    except OSError as error:
        return error


def _windows(locators: Iterable[Locator], limit: int) -> Iterator[list[Locator]]:
    window, size = [], 0
    for locator in locators:
        window.append(locator)
        size += _GUESSED_FILE_BYTES if locator.length is None else max(locator.length, _LEAST_BYTES)
        if size >= limit:
            yield window
            window, size = [], 0
    if window:
        yield window


@dataclass
class _Request:
    uri: str
    start: int
    end: int | None  # None: the whole file
    slots: list[int]


def _plan_requests(window: list[Locator]) -> list[_Request]:
    requests = []
    ranges = defaultdict(list)
    for slot, (uri, offset, length) in enumerate(window):
        if offset is None:
            requests.append(_Request(uri, 0, None, [slot]))
        elif length:
            ranges[uri].append((offset, offset + length, slot))
    for uri, spans in ranges.items():
        first = last = -_BRIDGED_GAP - 1
        for start, end, slot in sorted(spans):
            if start - last > _BRIDGED_GAP or end - first > _REQUEST_BYTES:
                first, last = start, end
                requests.append(_Request(uri, start, end, []))
            requests[-1].end = last = max(last, end)
            requests[-1].slots.append(slot)
    return requests


def _read_remote(window: list[Locator]) -> list[bytes | OSError]:
    found: list[bytes | OSError] = [b""] * len(window)

    def fetch(request: _Request) -> None:
        try:
            data = read_remote(request.uri, request.start, request.end)
        except (FileNotFoundError, PermissionError) as error:
            own_fault = request.end is None and s3.error_code(error) in _REFUSED_OBJECT
            if isinstance(error, PermissionError) and not own_fault:
                raise
            for slot in request.slots:
                found[slot] = error
            return
        for slot in request.slots:
            _, offset, length = window[slot]
            skip = (offset or 0) - request.start
            found[slot] = data if offset is None else data[skip : skip + (length or 0)]

    with ThreadPoolExecutor(_CONNECTIONS) as pool:
        list(pool.map(fetch, _plan_requests(window)))
    return found
