"""Finding a URL's stored originals, whichever `download.resize` they were stored under."""

from collections.abc import Iterable

import pyarrow as pa
import pyarrow.compute as pc

from shardmill.ingest import indexes, legacy, tokens
from shardmill.ingest.indexes import as_mask, first_rows, rows_for
from shardmill.ingest.reuse import is_placeholder
from shardmill.store.objects import Store
from shardmill.store.urls import identity, url_keys


def current_rows(store: Store) -> pa.Table:
    """The row that counts for each key, newest first."""
    rows = indexes.originals(store).rows()
    newest = first_rows(rows["key"])
    if len(newest) == len(rows):
        return rows
    rows = rows.filter(~is_placeholder(rows))
    return rows.take(first_rows(rows["key"]))


def largest_stored(rows: pa.Table, urls: pa.Array, names: pa.Array, store: Store) -> pa.Table:
    """For each URL, whose identity is in `names`, the row of `current_rows` with its largest original."""
    if not (len(rows) and len(urls)):
        return rows.take(pa.nulls(len(urls), pa.int64()))
    keys = url_keys(names)
    rows = _rows_of(rows, urls, names, keys, store)
    latest = rows_for(rows, "url", rows["url"])
    # An opt-out holds at every size.
    opted_out = as_mask(pc.and_(latest["sha256"].is_null(), latest["obey_robots"]))
    rows = rows.filter(as_mask(rows["sha256"].is_valid()) & ~opted_out)
    # Once a URL has given other bytes, its earlier originals are out of date.
    rows = rows.filter(pc.equal(rows["received"], rows_for(rows, "url", rows["url"])["received"]))
    by_size = pc.array_sort_indices(rows["resize"], order="descending", null_placement="at_start")
    return rows_for(rows.take(by_size), "url", keys)


def originals_of(store: Store, urls: Iterable[str] = (), sha256s: Iterable[str] = ()) -> pa.Table:
    """Every row of the index for these URLs and images, at any size, superseded ones too."""
    rows, typed, hashes = indexes.originals(store).rows(), list(urls), set(sha256s)
    likely, sure = (
        pa.array([identity(url, guess=guess) for url in typed], pa.string()) for guess in (True, False)
    )
    bare = pc.if_else(tokens.is_ambiguous(store, likely), sure, likely)
    names = pa.concat_arrays([bare, sure])
    keys = _rows_of(rows, pa.array(typed * 2, pa.string()), names, url_keys(names), store)["key"]
    with_token = pc.is_in(rows["url"], tokens.url_keys_of(store, sure, bare))
    found = as_mask(pc.is_in(rows["key"], keys)) | as_mask(with_token)
    while True:
        for column in ("sha256", "resized_from"):
            found |= as_mask(pc.is_in(rows[column], pa.array(hashes, pa.string())))
        some = rows.filter(found)
        linked = {*some["sha256"].to_pylist(), *some["resized_from"].to_pylist()} - {None}
        if linked <= hashes:
            return some
        hashes |= linked


def _rows_of(rows: pa.Table, urls: pa.Array, names: pa.Array, keys: pa.Array, store: Store) -> pa.Table:
    """The rows of these URLs at any size, newest first. Each has its `url` and `resize`."""
    found = rows.filter(pc.is_in(rows["url"], keys))
    earlier = rows.filter(rows["url"].is_null())
    if not (len(earlier) and len(urls)):
        return found
    found = pa.concat_tables(
        [found, legacy.origins_of(earlier, found), legacy.rows_of(earlier, urls, names, keys, store)]
    )
    return found.sort_by([("segment", "descending")])
