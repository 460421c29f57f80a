"""A remote store's arrays and tables on this machine, which spares each stage of a run the download.

They last for one run, so the next one sees any damage in the store.
"""

import contextlib
import hashlib
import os
import tempfile
import threading
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from shardmill.store import files

_MOST_BYTES_IN_MEMORY = 128 << 20


@dataclass(eq=False)
class _Copies:
    # Arrays, each named by its SHA-256.
    folder: Path
    # By URI and hash, the least recently used first.
    contents: dict[tuple[str, str], bytes] = field(default_factory=dict)
    size: int = 0
    lock: threading.Lock = field(default_factory=threading.Lock)


# One for each run in this process.
_runs: list[_Copies] = []
os.register_at_fork(after_in_child=_runs.clear)  # another thread may have held a lock


@contextlib.contextmanager
def keeping_copies() -> Iterator[None]:
    with tempfile.TemporaryDirectory(prefix="shardmill-", ignore_cleanup_errors=True) as folder:
        _runs.append(copies := _Copies(Path(folder)))
        try:
            yield
        finally:
            _runs.remove(copies)


def keep(path: Path, sha256: str) -> None:
    """For a file in the temp folder that was just checked or stored."""
    for copies in _runs[-1:] if path.suffix == ".npy" else ():
        with contextlib.suppress(OSError):
            os.link(path, copies.folder / sha256)


@contextlib.contextmanager
def kept(sha256: str) -> Iterator[Path | None]:
    """Under a name of its own, since the run that kept it may end meanwhile."""
    with tempfile.TemporaryDirectory(prefix="shardmill-") as own:
        for copies in list(_runs):
            with contextlib.suppress(OSError):
                os.link(copies.folder / sha256, Path(own, sha256))
        yield next(Path(own).iterdir(), None)


def keep_bytes(uri: str, sha256: str, data: bytes) -> None:
    """For an object that was just checked or stored."""
    if files.is_local(uri) or len(data) > _MOST_BYTES_IN_MEMORY:
        return
    for copies in _runs[-1:]:
        with copies.lock:
            copies.size += len(data) - len(copies.contents.pop((uri, sha256), b""))
            copies.contents[uri, sha256] = data
            while copies.size > _MOST_BYTES_IN_MEMORY:
                copies.size -= len(copies.contents.pop(next(iter(copies.contents))))


def read_checked(uri: str, sha256: str) -> bytes | None:
    """A file's bytes, or None if they have another hash. Raises FileNotFoundError when it is not there."""
    data = next(filter(None, (copies.contents.get((uri, sha256)) for copies in list(_runs))), None)
    if data is None:
        data = files.read_bytes(uri)
        if hashlib.sha256(data).hexdigest() != sha256:
            return None
    keep_bytes(uri, sha256, data)
    return data
