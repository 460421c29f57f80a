"""The addresses at which what looks like a credential names the image, as in `/image.jpg?token=…`.

A list shows that by holding two of them. A later list may hold only one, so the store remembers their hashes.
The files are a stored format, and are never collected.
"""

import contextlib

import pyarrow as pa
import pyarrow.compute as pc

from shardmill.store.history import RECORDS
from shardmill.store.keys import table_key
from shardmill.store.objects import Store
from shardmill.store.tables import from_parquet, to_parquet
from shardmill.store.urls import identities, url_keys

FOLDER = f"{RECORDS}/.ambiguous-urls"


def identities_in(store: Store, urls: pa.Array | pa.ChunkedArray) -> pa.Array:
    """The identities of a list, given what it and all earlier lists have shown."""

    def with_earlier(guesses: list[str], shown: set[str]) -> set[str]:
        names = pa.array(guesses, pa.string())
        earlier = set(names.filter(is_ambiguous(store, names)).to_pylist())
        if new := sorted(shown - earlier):
            table = pa.table({"url_key": url_keys(pa.array(new))})
            store.write_durably(f"{FOLDER}/{table_key(table)}.parquet", to_parquet(table))
        return shown | earlier

    return identities(urls, with_earlier)


def is_ambiguous(store: Store, names: pa.Array) -> pa.Array:
    """Which of these identities stand for several images. They may be null."""
    if not len(known := _load(store)):
        return pa.repeat(False, len(names))
    return pc.is_in(url_keys(names.fill_null("")), known)


def _load(store: Store) -> pa.Array:
    chunks: list[pa.Array] = []
    for path in store.list(FOLDER):
        with contextlib.suppress(pa.ArrowException, ValueError):
            chunks += from_parquet(store.read(path) or b"", ["url_key"])["url_key"].chunks
    return pa.chunked_array(chunks, pa.string()).combine_chunks()
