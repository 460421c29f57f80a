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
from shardmill.store.spool import BLOCK_BYTES, Spool, current_spool

# A start, an end, and a place in the window.
_Span = tuple[int, int, int]

_WINDOW_BYTES = 128 << 20
_LOCAL_WINDOW_BYTES = 32 << 20
_READERS = 8
_TIMED_READS = 8
_SLOW_READ_SECONDS = 6e-5
_GUESSED_FILE_BYTES = 512 << 10
# What a locator and its request weigh, however short the range.
_LEAST_BYTES = 2 << 10
# Longer gaps would be quicker to fetch than to skip, but every part of a stage would fetch them again.
_BRIDGED_GAP = 16 << 10
_REQUEST_BYTES = 32 << 20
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
    # It is one block of the spool, and a slot may go on in the next.
    spooled: bool = False


def _plan_requests(window: list[Locator], spool: Spool | None) -> list[_Request]:
    requests = []
    ranges = defaultdict(list)
    for slot, (uri, offset, length) in enumerate(window):
        if offset is None:
            requests.append(_Request(uri, 0, None, [slot]))
        elif length:
            ranges[uri].append((offset, offset + length, slot))
    for uri, spans in ranges.items():
        spans.sort()
        if spool and (spool.has(uri) or _is_scattered(spans)):
            blocks, spans = _in_blocks(spool, uri, spans)
            requests += blocks
        first = last = -_BRIDGED_GAP - 1
        for start, end, slot in spans:
            if start - last > _BRIDGED_GAP or end - first > _REQUEST_BYTES:
                first, last = start, end
                requests.append(_Request(uri, start, end, []))
            requests[-1].end = last = max(last, end)
            requests[-1].slots.append(slot)
    return requests


def _is_scattered(spans: list[_Span]) -> bool:
    """Whether these are one part's share of a pack: close together, with what other parts want in between."""
    stretch = spans[-1][1] - spans[0][0]
    wanted = sum(end - start for start, end, _ in spans)
    return len(spans) > 1 and wanted < 0.9 * stretch and stretch <= len(spans) * BLOCK_BYTES


def _in_blocks(spool: Spool, uri: str, spans: list[_Span]) -> tuple[list[_Request], list[_Span]]:
    """A request for each block that the spool has room for, and the spans that it has none for."""
    slots, others = defaultdict(list), []
    for start, end, slot in spans:
        numbers = range(start // BLOCK_BYTES, (end - 1) // BLOCK_BYTES + 1)
        if spool.admit(uri, numbers):
            for number in numbers:
                slots[number].append(slot)
        else:
            others.append((start, end, slot))
    blocks = [
        _Request(uri, number * BLOCK_BYTES, (number + 1) * BLOCK_BYTES, own, spooled=True)
        for number, own in sorted(slots.items())
    ]
    return blocks, others


def _read_remote(window: list[Locator]) -> list[bytes | OSError]:
    spool = current_spool() if any(locator.offset is not None for locator in window) else None

    def fetch(request: _Request) -> list[bytes] | OSError:
        starts = [(window[slot].offset or 0) - request.start for slot in request.slots]
        spans = [
            (max(start, 0), start + (window[slot].length or 0))
            for start, slot in zip(starts, request.slots, strict=True)
        ]
        try:
            if spool and request.spooled:
                return spool.read(request.uri, request.start // BLOCK_BYTES, spans)
            data = read_remote(request.uri, request.start, request.end)
        except (FileNotFoundError, PermissionError) as error:
            own_fault = request.end is None and s3.error_code(error) in _REFUSED_OBJECT
            if isinstance(error, PermissionError) and not own_fault:
                raise
            return error
        return [data] if request.end is None else [data[start:end] for start, end in spans]

    found: list[bytes | OSError] = [b""] * len(window)
    requests = _plan_requests(window, spool)
    with ThreadPoolExecutor(s3.CONNECTIONS) as pool:
        for request, pieces in zip(requests, pool.map(fetch, requests), strict=True):
            for place, slot in enumerate(request.slots):
                if isinstance(so_far := found[slot], bytes):
                    found[slot] = pieces if isinstance(pieces, OSError) else so_far + pieces[place]
    return found
