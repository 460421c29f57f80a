"""What the store knows of each row of the sample table."""

from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardmill.ingest import indexes
from shardmill.ingest.indexes import as_mask, rows_for, scatter
from shardmill.ingest.originals import current_rows
from shardmill.ingest.tokens import name_urls
from shardmill.recipe.stages import Download
from shardmill.store import tombstones
from shardmill.store.objects import Store
from shardmill.store.urls import url_keys


class Known(NamedTuple):
    """Each member but `originals` has one entry for each row of the sample table."""

    wanted: np.ndarray  # kept so far, and without a tombstone
    tombstoned: np.ndarray
    is_download: np.ndarray
    identity: pa.Array
    tokens: pa.Table  # from `name_urls`
    key: pa.Array  # the stamp, or the key of the original
    fetched: pa.Table  # from `originals`
    measured: pa.Table  # from `cache`
    originals: pa.Table  # the current row of each key in the store


def look_up(samples: pa.Table, store: Store, download: Download) -> Known:
    kept = as_mask(pc.equal(samples["status"], "kept"))
    web = indexes.is_web(samples["uri"])
    is_download = kept & web
    stamps = pc.if_else(kept & ~web, samples["stamp"], None).combine_chunks()
    if is_download.any():
        originals = current_rows(store)
    else:
        originals = indexes.ORIGINALS.append(pa.field("segment", pa.string())).empty_table()
    # Rows that a filter left out also show which URLs differ.
    stored = originals["key"].filter(originals["sha256"].is_valid())
    names, tokens = name_urls(store, samples["uri"].filter(web), stored, download.resize)
    names, tokens = names.filter(kept[web]), scatter(tokens.filter(kept[web]), is_download)
    keys = scatter(url_keys(names, download.resize), is_download)
    fetched = rows_for(originals, "key", keys)
    measured = indexes.cache(store).lookup(pc.coalesce(fetched["sha256"], stamps))

    gone = tombstones.load(store)
    tombstoned = _among(pc.coalesce(fetched["sha256"], measured["sha256"]), gone.sha256s)
    if gone.url_keys:
        tombstoned |= _among(keys, gone.url_keys)
        # The first release hashed the whole URL.
        whole = url_keys(samples["uri"].filter(is_download), download.resize)
        tombstoned[is_download] |= _among(url_keys(names), gone.url_keys) | _among(whole, gone.url_keys)
    return Known(
        kept & ~tombstoned,
        tombstoned,
        is_download,
        scatter(names, is_download),
        tokens,
        pc.coalesce(keys, stamps),
        fetched,
        measured,
        originals,
    )


def _among(values: pa.Array | pa.ChunkedArray, members: frozenset[str]) -> np.ndarray:
    return np.array(as_mask(pc.is_in(values, pa.array(members, pa.string()))))
