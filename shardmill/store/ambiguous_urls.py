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

FOLDER = f"{RECORDS}/.ambiguous-urls"


def learn(store: Store, addresses: pa.Array, tokens: pa.Array) -> pa.Array:
    """Which of a list's hashed addresses have had several tokens in it, or in an earlier list."""
    pairs = pa.table({"url_key": addresses, "token": tokens}).drop_null()
    counts = pairs.group_by("url_key").aggregate([("token", "count_distinct")])
    shown, earlier = counts.filter(pc.greater(counts["token_count_distinct"], 1)), load(store)
    new = shown.select(["url_key"]).filter(pc.invert(pc.is_in(shown["url_key"], earlier))).sort_by("url_key")
    if len(new):
        store.write_durably(f"{FOLDER}/{table_key(new)}.parquet", to_parquet(new))
    return pc.is_in(addresses, pa.concat_arrays([earlier, new["url_key"].combine_chunks()]))


def load(store: Store) -> pa.Array:
    chunks: list[pa.Array] = []
    for path in store.list(FOLDER):
        with contextlib.suppress(pa.ArrowException, ValueError):
            chunks += from_parquet(store.read(path) or b"", ["url_key"])["url_key"].chunks
    return pa.chunked_array(chunks, pa.string()).combine_chunks()
