"""Rows of the originals' index from the first release.

Their key hashes the whole URL, signature included, with `download.resize`, and they say nothing else of
either. The versions that were published from them have both.
"""

import contextlib

import pyarrow as pa
import pyarrow.compute as pc

from shardmill.errors import DamagedError
from shardmill.ingest.indexes import rows_for
from shardmill.samples.schema import with_columns
from shardmill.store.history import ORIGINALS, all_records
from shardmill.store.objects import Store
from shardmill.store.urls import identities, url_keys
from shardmill.store.versions import Version


def rows_of(rows: pa.Table, urls: pa.Array, names: pa.Array, keys: pa.Array, store: Store) -> pa.Table:
    """Those of these URLs, with `url` and `resize` filled in. `keys` hash `names`, the URLs' identities."""
    resizes, latest = _published(store)
    signed = pc.not_equal(urls, names)
    found = [
        _named(rows_for(rows, "key", url_keys(texts, resize)), own_keys, pa.repeat(resize, len(own_keys)))
        for resize in resizes
        for texts, own_keys in ((urls, keys), (names.filter(signed), keys.filter(signed)))
    ]
    if signed.true_count:
        found += [_signed_before(rows, keys.filter(signed), version) for version in latest]
    return pa.concat_tables(found)


def origins_of(rows: pa.Table, resized: pa.Table) -> pa.Table:
    """Those that later rows were made from. This link outlasts the versions and the signatures."""
    return _named(
        rows_for(rows, "sha256", resized["resized_from"]), resized["url"], resized["earlier_resize"]
    )


def _published(store: Store) -> tuple[set[int | None], list[Version]]:
    """Each `download.resize` that a version was made with, and the latest versions that have downloads."""
    resizes: set[int | None] = {None}
    latest = []
    for history, name, record in all_records(store):
        if any(path.startswith(f"{ORIGINALS}/") for path in record.uses) and (version := history.open(name)):
            resizes.add(version.manifest.get("recipe", {}).get("download", {}).get("resize"))
            latest += [version] if history.latest() == name else []
    return resizes, latest


def _signed_before(rows: pa.Table, keys: pa.Array, version: Version) -> pa.Table:
    """The rows of URLs that the version listed under another signature."""
    with contextlib.suppress(DamagedError):
        table = version.table(columns=["source", "sha256", "width", "height"])
        table = table.filter(pc.is_in(table["sha256"], rows["sha256"], skip_nulls=True))
        table = with_columns(table, {"url": url_keys(identities(table["source"]))})
        # A source shows no secret, so several images may share one.
        others = pc.not_equal(table["sha256"], rows_for(table, "url", table["url"])["sha256"])
        table = table.filter(pc.invert(pc.is_in(table["url"], table["url"].filter(others))))
        table = table.filter(pc.is_in(table["url"], keys))
        sides = pc.min_element_wise(table["width"], table["height"])
        return _named(rows_for(rows, "sha256", table["sha256"]), table["url"], sides)
    return rows.slice(0, 0)


def _named(rows: pa.Table, keys: pa.Array, resizes: pa.Array) -> pa.Table:
    shrunk = pc.not_equal(rows["received"], pc.struct_field(rows["original"], "length"))
    columns = {"url": keys, "resize": pc.if_else(shrunk, resizes.cast(pa.int32()), None)}
    return with_columns(rows, columns).filter(rows["key"].is_valid())
