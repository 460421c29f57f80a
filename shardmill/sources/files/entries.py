"""A file, wherever it lies: on a disk, on S3, or as a byte range of an archive or a pack."""

import hashlib
import io
import itertools
import posixpath
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, BinaryIO, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from shardmill.errors import InputError
from shardmill.sources.limits import MAX_PARSED_BYTES
from shardmill.store import files
from shardmill.store.locators import Locator, read_locators

ENTRIES = pa.schema(
    [
        ("key", pa.string()),
        ("source", pa.string()),
        ("uri", pa.string()),
        ("offset", pa.int64()),
        ("length", pa.int64()),
        ("stamp", pa.string()),
        ("reason", pa.string()),
    ]
)
MISSING = "the file is missing"
ESCAPES = "its path leaves the source's root"
# For each folder whose files are made only if one is read, the call that makes them.
ON_DEMAND: dict[str, Callable[[], object]] = {}

_ROWS_AT_ONCE = 1 << 16
# So few that rows are freed before the garbage collector walks them, which would double the time.
_YOUNG_ROWS = 512
_READ_AHEAD = 8 << 20
_DRIVE = re.compile(r"[A-Za-z]:/")


class Entry(NamedTuple):
    """One row of ENTRIES. With a `reason`, the file can't be read and has no locator."""

    key: str
    source: str
    uri: str | None = None
    offset: int | None = None
    length: int | None = None
    stamp: str | None = None
    reason: str | None = None

    @property
    def name(self) -> str:
        return self.key.rsplit("/", 1)[-1]

    @property
    def locator(self) -> Locator:
        if self.uri is None:
            raise _absent(self)
        if ON_DEMAND and (make := ON_DEMAND.pop(posixpath.dirname(self.uri), None)):
            make()
        return Locator(self.uri, self.offset, self.length)

    def read(self) -> bytes:
        return next(read_entries([self]))

    @contextmanager
    def open(self) -> Iterator[BinaryIO]:
        """A seekable file, for containers that are too large to hold."""
        fs, path = files.filesystem(self.locator.uri)
        try:
            file = fs.open(path, "rb", block_size=_READ_AHEAD)
        except (FileNotFoundError, PermissionError) as error:
            raise _unreadable(self, error) from error
        with file:
            whole = self.offset is None
            yield file if whole else io.BufferedReader(_Window(file, self.offset or 0, self.length or 0))


class _Window(io.RawIOBase):
    def __init__(self, file: BinaryIO, start: int, length: int) -> None:
        self._file, self._start, self._length, self._position = file, start, length, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = max(0, (0, self._position, self._length)[whence] + offset)
        return self._position

    def readinto(self, buffer: Any) -> int:
        self._file.seek(self._start + self._position)
        data = self._file.read(max(0, min(len(buffer), self._length - self._position)))
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)


def read_entries(entries: list[Entry]) -> Iterator[bytes]:
    """The whole of each table or annotation file, in few requests."""
    for data in try_entries(entries):
        if isinstance(data, InputError):
            raise data
        yield data


def try_entries(entries: list[Entry]) -> Iterator[bytes | InputError]:
    """Like `read_entries`, but a file that can't be read yields its error, and the others are still read."""
    contents = read_locators(entry.locator for entry in entries if not _refusal(entry))
    for entry in entries:
        data = _refusal(entry) or next(contents)
        yield _unreadable(entry, data) if isinstance(data, OSError) else data


def _refusal(entry: Entry) -> InputError | None:
    if entry.uri is None:
        return _absent(entry)
    if (entry.length or 0) > MAX_PARSED_BYTES:
        return InputError(
            f"{entry.source} exceeds the limit of {MAX_PARSED_BYTES >> 30} GiB for a table or an annotation "
            "file; split it."
        )
    return None


def _absent(entry: Entry) -> InputError:
    return InputError(f"{entry.source} can't be read ({entry.reason}); check the path.")


def _unreadable(entry: Entry, error: OSError) -> InputError:
    return InputError(f"{entry.source} can't be read ({error.strerror or error}); check its permissions.")


def to_table(rows: Iterable[Sequence[Any]], schema: pa.Schema = ENTRIES) -> pa.Table:
    waiting = iter(rows)
    batches = []
    while batch := list(itertools.islice(waiting, _YOUNG_ROWS)):
        batches.append(pa.record_batch(list(zip(*batch, strict=True)), schema=schema))
    return pa.Table.from_batches(batches, schema).combine_chunks()


def from_table(table: pa.Table) -> list[Entry]:
    return list(map(Entry, *(table[name].to_pylist() for name in ENTRIES.names)))


def each(column: pa.Array | pa.ChunkedArray) -> Iterator[Any]:
    """A column's values, without holding all of them as Python objects."""
    for start in range(0, len(column), _ROWS_AT_ONCE):
        yield from column.slice(start, _ROWS_AT_ONCE).to_pylist()


def shared_folder(keys: pa.Array | pa.ChunkedArray) -> str:
    """The deepest folder that holds every key: empty, or ending in a slash."""
    first, last = ((key or "").split("/")[:-1] for key in pc.min_max(keys).as_py().values())
    shared = itertools.takewhile(lambda pair: pair[0] == pair[1], zip(first, last, strict=False))
    return "".join(f"{name}/" for name, _ in shared)


def stamp_of(text: str) -> str:
    return hashlib.blake2b(text.encode(errors="surrogateescape"), digest_size=10).hexdigest()


def printable(name: str) -> str:
    """A file's name as valid text: bytes that aren't UTF-8 are spelled as escapes."""
    return name if name.isascii() else name.encode(errors="surrogateescape").decode(errors="backslashreplace")


def inside(path: str) -> str | None:
    """A relative path in its plain form, or None if it would leave its root."""
    path = posixpath.normpath(path.replace("\\", "/"))
    escapes = path == ".." or path.startswith(("/", "../")) or _DRIVE.match(path) or "\0" in path
    return None if escapes else path
