"""Per-image caches: append-only segments, each a pack of records and a Parquet index written last."""

import time
import uuid
import zlib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardmill.errors import DamagedError
from shardmill.store.locators import Locator, read_locators
from shardmill.store.objects import Store
from shardmill.store.tables import from_parquet, to_parquet

INDEX = ".index.parquet"
PACK = ".pack"
# The type of an index column that points at a record in the segment's pack.
SPAN = pa.struct([("offset", pa.int64()), ("length", pa.int64()), ("crc", pa.uint32())])


class SegmentWriter:
    """One segment in the making. Nothing is visible until `commit`."""

    def __init__(self, store: Store, name: str, schema: pa.Schema, pack: BinaryIO) -> None:
        self.name = name
        self._store = store
        self._schema = schema
        self._pack = pack

    def add(self, record: bytes) -> dict[str, int]:
        """Append a record to the pack, and return the value for a SPAN column."""
        offset = self._pack.tell()
        self._pack.write(record)
        return {"offset": offset, "length": len(record), "crc": zlib.crc32(record)}

    def commit(self, index: pa.Table) -> None:
        size = self._pack.tell()
        self._pack.close()
        if size:
            self._store.write(self.name + PACK, Path(self._pack.name))
        index = index.cast(self._schema).replace_schema_metadata({"pack_bytes": str(size)})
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
        with self.store.scratch() as scratch, (scratch / "pack").open("wb") as pack:
            yield SegmentWriter(self.store, name, self.schema, pack)

    def lookup(self, keys: pa.Array | pa.ChunkedArray) -> pa.Table:
        """One row a key, from the newest segment that has it, plus that `segment`. A miss is all null."""
        sizes = {path: info.size for path, info in self.store.list(self.folder).items()}
        names = sorted((path.removesuffix(INDEX) for path in sizes if path.endswith(INDEX)), reverse=True)
        with ThreadPoolExecutor(1 if self.store.is_local else 16) as pool:
            indexes = pool.map(lambda name: self._read_index(name, sizes.get(name + PACK, 0)), names)
            empty = self.schema.append(pa.field("segment", pa.string())).empty_table()
            known = pa.concat_tables([empty, *(index for index in indexes if index is not None)])
        return known.take(pc.index_in(keys, value_set=known["key"]))

    def _read_index(self, name: str, pack_bytes: int) -> pa.Table | None:
        data = self.store.read(name + INDEX)
        try:
            index = from_parquet(data or b"")
            if int((index.schema.metadata or {})[b"pack_bytes"]) != pack_bytes:
                return None
            index.validate(full=True)
            index = index.cast(self.schema)
        except (pa.ArrowException, OSError, ValueError, KeyError):
            return None  # A damaged segment is a miss, and its rows are computed again.
        return index.append_column("segment", pa.repeat(name, len(index)))


def read_records(store: Store, segments: pa.ChunkedArray, spans: pa.ChunkedArray) -> Iterator[bytes]:
    """The records that rows of `lookup` point at, in order. Raises DamagedError for a bad one."""
    offsets, lengths, crcs = (pc.struct_field(spans, name).to_pylist() for name in SPAN.names)
    names = segments.to_pylist()
    packs = {name: store.uri(name + PACK) for name in set(names)}
    uris = [packs[name] for name in names]
    for uri, crc, record in zip(uris, crcs, read_locators(map(Locator, uris, offsets, lengths)), strict=True):
        if isinstance(record, OSError) or zlib.crc32(record) != crc:
            raise DamagedError(uri, "is missing or has a record that fails its checksum")
        yield record


def read_matrix(store: Store, segments: pa.ChunkedArray, spans: pa.ChunkedArray, dtype: type) -> np.ndarray:
    """Records of one length, as the rows of a matrix."""
    flat: np.ndarray = np.frombuffer(bytearray().join(read_records(store, segments, spans)), dtype)
    return flat.reshape(len(spans), -1 if len(spans) else 0)
