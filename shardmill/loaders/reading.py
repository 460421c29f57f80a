"""A record's bytes, checked: from a disk, or from a remote store through this machine's cache."""

from typing import NamedTuple

from shardmill.formats.index import checked, intact
from shardmill.loaders.cache import PieceCache
from shardmill.loaders.retrying import with_retries
from shardmill.store import files, s3

# A reply that only trickles is never silent for long enough to time out by itself.
_LEAST_TIMEOUT = 30
_SLOWEST_BYTES_A_SECOND = 30_000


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
    """Holds no open file or connection, so it survives a fork."""

    def __init__(self, uri: str, cache_size: int | str) -> None:
        self.cache = None if files.is_local(uri) else PieceCache(files.machine_cache() / "shards", cache_size)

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
            data = with_retries(lambda: _download(piece.uri, offset, offset + length), piece.uri)
        except OSError as error:
            data = error
        return checked(data, record.crc32, piece.uri, record.id)

    def fetch(self, piece: Piece) -> None:
        """Bring a piece into the cache, through any outage."""
        with_retries(lambda: self.fetch_once(piece), piece.uri)

    def fetch_once(self, piece: Piece) -> None:
        """Raises only what is transient. After any other failure `read` tries, and can name the sample."""
        if self.cache and piece.end - piece.start <= self.cache.limit:
            try:
                self.cache.fill(piece.name, lambda: _download(piece.uri, piece.start, piece.end))
            except OSError as error:
                if s3.is_transient(error):
                    raise


def _download(uri: str, start: int, end: int) -> bytes:
    try:
        with s3.single_attempt():
            return files.read_remote(
                uri, start, end, _LEAST_TIMEOUT + (end - start) / _SLOWEST_BYTES_A_SECOND
            )
    except OSError:
        raise
    except Exception as error:  # Each file system's client has errors of its own.
        raise OSError(str(error) or "the request timed out") from error


def _read_file(path: str, offset: int, length: int) -> bytes | OSError:
    try:
        with open(path, "rb", buffering=0) as file:
            file.seek(offset)
            return file.read(length)
    except OSError as error:
        return error
