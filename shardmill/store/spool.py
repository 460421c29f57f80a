"""Blocks of remote packs, kept on this machine's disk while a stage's parts each read a little of them."""

import contextlib
import os
import shutil
import tempfile
import threading
from collections.abc import Iterator

from shardmill.store.files import read_remote

BLOCK_BYTES = 1 << 20
# A container's disk may be limited to far less than it shows as free.
_MOST_BYTES = 4 << 30


class Spool:
    """Nothing is evicted: every part passes over all the packs, so what went would be asked for next."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._room = min(_MOST_BYTES, shutil.disk_usage(tempfile.gettempdir()).free // 4) // BLOCK_BYTES
        # By URI and number: each block's place in the file, and the lock of whoever fetches it.
        self._slots: dict[str, dict[int, tuple[int, threading.Lock]]] = {}
        self._lengths: dict[int, int] = {}
        self._used = 0
        self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115 (it has no name, and goes with the spool)

    def has(self, uri: str) -> bool:
        return uri in self._slots

    def admit(self, uri: str, numbers: range) -> bool:
        """Make room for these blocks, if there is any left."""
        with self._lock:
            new = [number for number in numbers if number not in self._slots.get(uri, ())]
            if self._used + len(new) > self._room:
                return False
            for number in new:
                self._slots.setdefault(uri, {})[number] = self._used * BLOCK_BYTES, threading.Lock()
                self._used += 1
            return True

    def read(self, uri: str, number: int, spans: list[tuple[int, int]]) -> list[bytes]:
        """These starts and ends within an admitted block. Only the first caller fetches it."""
        place, lock = self._slots[uri][number]
        with lock:
            if place not in self._lengths:
                block = read_remote(uri, number * BLOCK_BYTES, (number + 1) * BLOCK_BYTES)
                with contextlib.suppress(OSError):  # on a full disk, the next caller fetches it again
                    if os.pwrite(self._file.fileno(), block, place) == len(block):
                        self._lengths[place] = len(block)
                return [block[start:end] for start, end in spans]
        length, file = self._lengths[place], self._file.fileno()
        return [os.pread(file, max(0, min(end, length) - start), place + start) for start, end in spans]

    def __del__(self) -> None:
        with contextlib.suppress(AttributeError):
            self._file.close()


class _Shared:
    lock = threading.Lock()
    users = 0
    spool: Spool | None = None


@contextlib.contextmanager
def spooling() -> Iterator[None]:
    """Let all of this process's threads share what they read, for as long as any such block lasts."""
    with _Shared.lock:
        _Shared.users += 1
    try:
        yield
    finally:
        with _Shared.lock:
            _Shared.users -= 1
            # Even if others go on: this stage may have failed on a file that changed, and will try again.
            _Shared.spool = None


def current_spool() -> Spool | None:
    with _Shared.lock:
        if _Shared.users and not _Shared.spool:
            _Shared.spool = Spool()
        return _Shared.spool


def _forget_the_parent() -> None:
    _Shared.lock, _Shared.users, _Shared.spool = threading.Lock(), 0, None


os.register_at_fork(after_in_child=_forget_the_parent)
