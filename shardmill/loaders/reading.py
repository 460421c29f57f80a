"""A record's bytes, checked: from a disk, or from a remote store through this machine's cache."""

import contextlib
import os
from typing import NamedTuple

import fsspec

from shardmill.formats.index import checked, intact
from shardmill.loaders.cache import PieceCache
from shardmill.store import files

_ATTEMPTS = 5


class Piece(NamedTuple):
    """The part of a file that one request fetches. `sha256` is the whole file's."""

    uri: str
    sha256: str
    start: int
    end: int

    @property
    def name(self) -> str:
        return f"{self.sha256}-{self.start}-{self.end}"


class Record(NamedTuple):
    id: str
    piece: Piece
    offset: int
    length: int
    crc32: int


class Reader:
    """Holds no open file, and connects anew in each process."""

    def __init__(self, uri: str, cache_size: int | str) -> None:
        self.cache = None if files.is_local(uri) else PieceCache(files.machine_cache() / "shards", cache_size)
        self._uri = uri
        self._connected: tuple[int, fsspec.AbstractFileSystem] | None = None

    def __getstate__(self) -> dict[str, object]:
        return self.__dict__ | {"_connected": None}

    def read(self, record: Record) -> bytes:
        piece, offset, length = record.piece, record.offset, record.length
        data: bytes | OSError
        if self.cache is None:
            data = _read_file(files.local_path(piece.uri), offset, length)
            return checked(data, record.crc32, piece.uri, record.id)
        data = _read_file(self.cache.path(piece.name), offset - piece.start, length)
        if isinstance(data, bytes):
            if intact(data, record.crc32):
                return data
            self.cache.discard(piece.name)
        # Only the record is fetched, so that a cache that is too small can't multiply the traffic.
        try:
            data = self._download(piece.uri, offset, offset + length)
        except OSError as error:
            data = error
        return checked(data, record.crc32, piece.uri, record.id)

    def fetch(self, piece: Piece) -> None:
        """Bring a piece into the cache. If that fails, `read` tries again, and can name the sample."""
        if self.cache and piece.end - piece.start <= self.cache.limit:
            with contextlib.suppress(OSError):
                self.cache.fill(piece.name, lambda: self._download(piece.uri, piece.start, piece.end))

    def connect(self) -> fsspec.AbstractFileSystem:
        if self._connected is None or self._connected[0] != os.getpid():
            self._connected = os.getpid(), files.filesystem(self._uri)[0]
        return self._connected[1]

    def _download(self, uri: str, start: int, end: int) -> bytes:
        import stamina

        @stamina.retry(on=_may_pass, attempts=_ATTEMPTS, timeout=None, wait_initial=0.2, wait_jitter=0.2)
        def download() -> bytes:
            return self.connect().cat_file(uri, start=start, end=end)

        try:
            return download()
        except OSError:
            raise
        except Exception as error:  # Each file system's client has errors of its own.
            raise OSError(str(error)) from error


def _may_pass(error: BaseException) -> bool:
    return isinstance(error, Exception) and not isinstance(error, FileNotFoundError | PermissionError)


def _read_file(path: str, offset: int, length: int) -> bytes | OSError:
    try:
        with open(path, "rb", buffering=0) as file:
            file.seek(offset)
            return file.read(length)
    except OSError as error:
        return error
