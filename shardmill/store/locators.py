"""The one batched read: bytes by (URI, offset, length), in order, in few requests and bounded memory."""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import NamedTuple

from shardmill.store.files import filesystem, is_local, local_path

_WINDOW_BYTES = 128 << 20
_GUESSED_FILE_BYTES = 512 << 10
# Fetching a gap this long costs less than another request.
_BRIDGED_GAP = 1 << 20
_REQUEST_BYTES = 32 << 20
_CONNECTIONS = 32


class Locator(NamedTuple):
    """A byte range of a file or, without an offset, the whole file (`length` is then only a hint)."""

    uri: str
    offset: int | None = None
    length: int | None = None


def read_locators(locators: Iterable[Locator]) -> Iterator[bytes | OSError]:
    """Yield each locator's bytes. A missing file, or an unreadable whole one, yields its error.

    Any other failure is raised: it may pass, and says nothing against the pack or archive that was read.
    """
    for local, run in itertools.groupby(locators, lambda locator: is_local(locator.uri)):
        if local:
            yield from map(_read_local, run)
        else:
            for window in _windows(run):
                yield from _read_remote(window)


def _read_local(locator: Locator) -> bytes | OSError:
    try:
        with open(local_path(locator.uri), "rb") as file:
            if locator.offset is None:
                return file.read()
            file.seek(locator.offset)
            return file.read(locator.length)
    except OSError as error:
        if locator.offset is None or isinstance(error, FileNotFoundError):
            return error
        raise


def _windows(locators: Iterable[Locator]) -> Iterator[list[Locator]]:
    window, size = [], 0
    for locator in locators:
        window.append(locator)
        size += _GUESSED_FILE_BYTES if locator.length is None else locator.length
        if size >= _WINDOW_BYTES:
            yield window
            window, size = [], 0
    if window:
        yield window


@dataclass
class _Request:
    uri: str
    start: int | None
    end: int | None
    slots: list[int]


def _plan_requests(window: list[Locator]) -> list[_Request]:
    requests = []
    ranges = defaultdict(list)
    for slot, (uri, offset, length) in enumerate(window):
        if offset is None:
            requests.append(_Request(uri, None, None, [slot]))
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
        fs, path = filesystem(request.uri)
        try:
            data = fs.cat_file(path, start=request.start, end=request.end)
        except (FileNotFoundError, PermissionError) as error:
            if request.start is not None and isinstance(error, PermissionError):
                raise
            for slot in request.slots:
                found[slot] = error
            return
        for slot in request.slots:
            _, offset, length = window[slot]
            skip = (offset or 0) - (request.start or 0)
            found[slot] = data if offset is None else data[skip : skip + (length or 0)]

    with ThreadPoolExecutor(_CONNECTIONS) as pool:
        list(pool.map(fetch, _plan_requests(window)))
    return found
