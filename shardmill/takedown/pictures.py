"""The pictures of a published version's samples, from wherever they still are."""

import contextlib
from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from shardmill.errors import DamagedError, InputError
from shardmill.formats.index import INDEX, read_index, read_kept, read_places
from shardmill.images.measures import measure
from shardmill.ingest import indexes
from shardmill.samples.codes import equals, places
from shardmill.samples.pixels import read_source
from shardmill.store import files
from shardmill.store.locators import Locator
from shardmill.store.objects import Store
from shardmill.store.segments import read_records
from shardmill.store.versions import Version
from shardmill.threads import thread_map


def records_by_hash(store: Store, rows: pa.Table, hashes: pa.ChunkedArray, column: str) -> list[bytes | None]:
    """For each SHA-256, its record in a column of segments' `rows`, or None."""
    rows = rows.select(["sha256", "segment", column]).drop_null()
    at = places(hashes, rows["sha256"].combine_chunks())
    hits, found = rows.take(at[at >= 0]), {}
    with contextlib.suppress(DamagedError):
        records = read_records(store, hits["segment"], hits[column])
        for place, record in zip(np.flatnonzero(at >= 0).tolist(), records, strict=True):
            found[place] = record
    return list(map(found.get, range(len(hashes))))


def previews(store: Store, version: Version, samples: pa.Table) -> Iterator[bytes | None]:
    """Each sample's thumbnail for the report: from the cache, else made from an output, else None."""
    found = records_by_hash(store, indexes.cache(store).rows(), samples["sha256"], "preview")
    missing = [row for row in np.flatnonzero(equals(samples["status"], "kept")) if found[row] is None]
    with contextlib.suppress(InputError):  # no output has an index
        stored = read_kept(version, [samples["id"][row].as_py() for row in missing]) if missing else ()
        for row, measured in zip(missing, thread_map(lambda data: measure([data]), stored), strict=True):
            found[row] = measured[0].get("preview")
    return iter(found)


def in_outputs(version: Version, ids: pa.ChunkedArray) -> Iterator[bytes]:
    """These samples as each output stored them, which may be resized or encoded anew."""
    for format in version.outputs:
        if f"{format}/{INDEX}" in version.manifest["files"]:
            with contextlib.suppress(DamagedError):
                index = read_index(version, format)
                yield from read_places(version, format, index.filter(places(index["id"], ids) >= 0))


def read_file(uri: str, sha256: str | None = None) -> bytes | None:
    """No file that can't be read stops a takedown."""
    with contextlib.suppress(OSError, ValueError):
        return read_source(Locator(uri), sha256)
    return None


def at_source(source: str, sha256: str) -> bytes | None:
    """A sample's file, if it is on this machine and unchanged. A takedown waits for no source's server."""
    return read_file(source, sha256) if files.is_local(source) else None
