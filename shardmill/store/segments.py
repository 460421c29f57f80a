"""Per-image caches: append-only segments, each a pack of records and a Parquet index written last."""

import itertools
import re
import time
import uuid
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, NamedTuple

import deflate
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardmill.errors import DamagedError
from shardmill.store.bundles import read_bundle
from shardmill.store.locators import Locator, read_locators
from shardmill.store.objects import Store
from shardmill.store.tables import from_parquet, to_parquet

INDEX = ".index.parquet"
PACK = ".pack"
# The type of an index column that points at a record in the segment's pack.
SPAN = pa.struct([("offset", pa.int64()), ("length", pa.int64()), ("crc", pa.uint32())])
_RECORDS_AT_ONCE = 1 << 16
_BRIDGED_GAP = 8 << 10
_RUN_BYTES = 1 << 20
# The folder, the time of writing, a random part and, once compacted, how often.
_FILE = re.compile(
    r"(((?:cache/[^/]+(?:/[^/]+)?|originals/packs/[0-9]+)/([0-9]{20})-[0-9a-f]{8})(?:-[0-9]{6})?)"
    rf"(?:{re.escape(INDEX)}|{re.escape(PACK)})"
)


class SegmentName(NamedTuple):
    """`origin` is the name before any compaction, and `written` the time at which its rows were stored."""

    name: str
    origin: str
    written: float


def parse_segment(path: str) -> SegmentName | None:
    """The segment that an index or a pack belongs to, or None for any other file."""
    found = _FILE.fullmatch(path)
    return SegmentName(found[1], found[2], int(found[3]) / 1e9) if found else None


def origin_of(name: str) -> str:
    """A segment's name before any compaction. Any other path comes back as it is."""
    return segment.origin if (segment := parse_segment(name + INDEX)) else name


def next_name(name: str) -> str:
    """The name that compaction gives: it sorts after this one, and before every later segment."""
    folder, _, last = name.rpartition("/")
    written, random, *count = last.split("-")
    return f"{folder}/{written}-{random}-{int(count[0] if count else 0) + 1:06d}"


def read_index(store: Store, name: str, pack_bytes: int, schema: pa.Schema | None = None) -> pa.Table | None:
    """A segment's index, or None if it or the size of its pack is wrong.

    `schema` picks and types the columns. One that an earlier release did not write is null.
    """
    return _parse_index(store.read(name + INDEX), pack_bytes, schema)


def _parse_index(data: bytes | None, pack_bytes: int, schema: pa.Schema | None) -> pa.Table | None:
    try:
        index = from_parquet(data or b"", schema.names if schema else None)
        if int((index.schema.metadata or {})[b"pack_bytes"]) == pack_bytes and "key" in index.column_names:
            index.validate(full=True)
            if schema is None or index.schema == schema:
                return index
            columns = dict(zip(index.column_names, index.columns, strict=True))
            return pa.table({name: columns.get(name, pa.nulls(len(index))) for name in schema.names}).cast(
                schema
            )
    except (pa.ArrowException, OSError, ValueError, KeyError):
        pass
    return None


class SegmentWriter:
    """One segment in the making. Nothing is visible until `commit`."""

    def __init__(self, store: Store, name: str, schema: pa.Schema, pack: BinaryIO) -> None:
        self.name = name
        self._store = store
        self._schema = schema
        self._pack = pack
        self._size = 0

    def add(self, record: bytes) -> dict[str, int]:
        """Append a record to the pack, and return the value for a SPAN column."""
        offset = self._size
        self._size += self._pack.write(record)
        return {"offset": offset, "length": len(record), "crc": deflate.crc32(record)}

    def commit(self, index: pa.Table) -> None:
        self._pack.close()
        if self._size:
            self._store.write(self.name + PACK, Path(self._pack.name))
        index = index.cast(self._schema).replace_schema_metadata({"pack_bytes": str(self._size)})
        self._store.write(self.name + INDEX, to_parquet(index))


@dataclass(frozen=True)
class Segments:
    """The segments in one folder of the store. `schema` is their index's, with a string `key` column."""

    store: Store
    folder: str
    schema: pa.Schema

    @contextmanager
    def append(self) -> Iterator[SegmentWriter]:
        name = f"{self.folder}/{time.time_ns():020d}-{uuid.uuid4().hex[:8]}"
        with self.store.scratch() as scratch, (scratch / "pack").open("wb", buffering=_RUN_BYTES) as pack:
            yield SegmentWriter(self.store, name, self.schema, pack)

    def lookup(self, keys: pa.Array | pa.ChunkedArray) -> pa.Table:
        """One row a key, from the newest segment that has it, plus that `segment`. A miss is all null."""
        known, names, owners = self._read_indexes()
        rows = pc.index_in(keys, value_set=known["key"])
        return known.take(rows).append_column("segment", names.take(owners.take(rows)))

    def rows(self) -> pa.Table:
        """Every row, superseded ones too, from the newest segment to the oldest, plus its `segment`."""
        known, names, owners = self._read_indexes()
        return known.append_column("segment", names.take(owners))

    def _read_indexes(self) -> tuple[pa.Table, pa.Array, pa.Array]:
        """All rows, the segments' names, and each row's place among those."""
        objects = self.store.list(self.folder)
        names = sorted((path.removesuffix(INDEX) for path in objects if path.endswith(INDEX)), reverse=True)
        bundled = read_bundle(self.store, self.folder, objects)

        def read(name: str) -> pa.Table:
            """A corrupt segment is empty, so its rows are computed again."""
            size = objects[name + PACK].size if name + PACK in objects else 0
            index = _parse_index(
                bundled.get(name + INDEX) or self.store.read(name + INDEX), size, self.schema
            )
            return self.schema.empty_table() if index is None else index

        with ThreadPoolExecutor(1 if self.store.is_local else 16) as pool:
            indexes = list(pool.map(read, names))
        known = pa.concat_tables([self.schema.empty_table(), *indexes])
        owners = pa.array(np.repeat(np.arange(len(names)), list(map(len, indexes))))
        return known, pa.array(names, pa.string()), owners


def read_records(store: Store, segments: pa.ChunkedArray, spans: pa.ChunkedArray) -> Iterator[bytes]:
    """The records that rows of `lookup` point at, in order. Raises DamagedError for a bad one."""
    for start in range(0, len(spans), _RECORDS_AT_ONCE):
        block = slice(start, start + _RECORDS_AT_ONCE)
        yield from _read_runs(store, segments[block], spans[block])


def _read_runs(store: Store, segments: pa.ChunkedArray, spans: pa.ChunkedArray) -> Iterator[bytes]:
    """Records that follow one another closely in a pack are read as one range."""
    names = pc.unique(segments)
    uris = [store.uri(name + PACK) for name in names.to_pylist()]
    packs = np.asarray(pc.index_in(segments, names))
    offsets, lengths, crcs = (np.asarray(pc.struct_field(spans, name)) for name in SPAN.names)
    ends = offsets + lengths
    gaps = offsets[1:] - ends[:-1]
    apart = (np.diff(packs) != 0) | (gaps < 0) | (gaps > _BRIDGED_GAP) | (np.diff(offsets // _RUN_BYTES) != 0)
    firsts = np.flatnonzero(np.r_[True, apart])
    counts = np.diff(firsts, append=len(packs))
    starts, run_uris = offsets[firsts], [uris[pack] for pack in packs[firsts].tolist()]
    runs = read_locators(
        map(Locator, run_uris, starts.tolist(), (ends[firsts + counts - 1] - starts).tolist())
    )
    skipped = np.repeat(starts, counts)
    places = zip((offsets - skipped).tolist(), (ends - skipped).tolist(), crcs.tolist(), strict=True)
    for uri, count, run in zip(run_uris, counts.tolist(), runs, strict=True):
        for start, end, crc in itertools.islice(places, count):
            if isinstance(run, OSError) or deflate.crc32(record := run[start:end]) != crc:
                raise DamagedError(uri, "is missing or has a record that fails its checksum")
            yield record


def read_matrix(store: Store, segments: pa.ChunkedArray, spans: pa.ChunkedArray, dtype: type) -> np.ndarray:
    """Records of one length, as the rows of a matrix."""
    flat = bytearray()
    for record in read_records(store, segments, spans):
        flat += record
    return np.frombuffer(flat, dtype).reshape(len(spans), -1 if len(spans) else 0)
