"""Which picture each token gave, at addresses such as `1.jpg?token=…`.

A site's own token may be a credential, or may select the picture, and only a download can tell. So a new
token is requested, and one that gives its address's picture again shares that original. The segments hold
only hashes, are a stored format, and are never collected.
"""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardmill.ingest.indexes import as_mask, rows_for, scatter
from shardmill.ingest.reuse import is_placeholder
from shardmill.store import ambiguous_urls
from shardmill.store.bundles import renew_bundle
from shardmill.store.history import RECORDS
from shardmill.store.objects import Store
from shardmill.store.segments import Segments
from shardmill.store.urls import split_tokens, url_keys

_FOLDER = f"{RECORDS}/.tokens"
_SCHEMA = pa.schema(
    [
        ("key", pa.string()),  # hashes the URL with its token
        ("address", pa.string()),  # and without
        ("picture", pa.string()),  # the SHA-256 of what came, or of the last picture if the URL was dead
        # Where its originals are: `address` for the first picture, else the `key` that gave it first.
        ("name", pa.string()),
    ]
)


def answers(store: Store) -> Segments:
    return Segments(store, _FOLDER, _SCHEMA)


def bundle_answers(store: Store) -> None:
    """Each night with a new token leaves a segment, even if nothing is published, and each is a request."""
    if not store.is_local:
        renew_bundle(store, _FOLDER, store.list(_FOLDER))


def name_urls(
    store: Store, urls: pa.ChunkedArray, stored: pa.ChunkedArray, resize: int | None
) -> tuple[pa.Array, pa.Table]:
    """The identity that each URL's originals are stored under, and a row on its token.

    `stored` are the keys that have an original. `address` is null without a token, and where a list has shown
    that tokens select the picture. `name` is null for a new token. That is `assumed` to give the
    `last_picture` while its address has had no other, and this is `proven` once several tokens agree.
    """
    whole, bare = split_tokens(urls)
    has_token = as_mask(bare.is_valid())
    tokens, addresses = _keys(whole, has_token), _keys(bare, has_token)

    def identities(names: pa.ChunkedArray) -> pa.Array:
        """An address's first picture is stored under the URL without its token, like a signed URL's."""
        return pc.coalesce(bare.take(pc.index_in(names, addresses, skip_nulls=True)), names).combine_chunks()

    log, shared = _SCHEMA.empty_table(), addresses
    if has_token.any():
        selecting = ambiguous_urls.learn(store, addresses, tokens)
        # The first release stored each token's picture under the whole URL.
        is_legacy = pc.is_in(_keys(urls, has_token, resize), stored, skip_nulls=True)
        tokens = pc.if_else(is_legacy, None, tokens)
        shared = pc.if_else(pc.or_(selecting, is_legacy), None, addresses)
        log = answers(store).rows()
        # A host's placeholder says nothing of a token, while the picture that it replaced is at hand.
        dropped = is_placeholder(pa.table({"key": log["address"], "sha256": log["picture"]}))
        earlier = rows_for(log.filter(~dropped), "address", log["address"].filter(dropped))["name"]
        dropped[dropped] = as_mask(pc.is_in(url_keys(identities(earlier), resize), stored))
        log = log.filter(~dropped)
    own, newest = rows_for(log, "key", tokens)["name"], rows_for(log, "address", shared)
    counts, has_address = rows_for(_counts(log), "address", shared), as_mask(shared.is_valid())
    assumed = has_address & as_mask(own.is_null()) & ~as_mask(pc.greater(counts["picture_count_distinct"], 1))
    last_name = pc.coalesce(newest["name"], shared)
    last = identities(last_name)
    facts = {
        "token": tokens,
        "address": shared,
        "name": own,
        "assumed": assumed,
        "proven": assumed & as_mask(pc.greater(counts["key_count_distinct"], 1)),
        "last_picture": newest["picture"],
        "last_name": last_name,
        "last_key": _keys(last, has_address, resize),
        "last_url": _keys(last, has_address),
    }
    return pc.coalesce(identities(own), pc.if_else(assumed, last, tokens), whole), pa.table(facts)


def is_ambiguous(store: Store, bare: pa.Array) -> pa.Array:
    """At which of these URLs, given without their tokens, a token selects the picture. They may be null."""
    counts = _counts(answers(store).rows())
    several = counts["address"].filter(pc.greater(counts["picture_count_distinct"], 1))
    if not len(known := pa.concat_arrays([ambiguous_urls.load(store), several.combine_chunks()])):
        return pa.repeat(False, len(bare))
    return pc.is_in(url_keys(bare.fill_null("")), known)


def url_keys_of(store: Store, whole: pa.Array, bare: pa.Array) -> pa.Array:
    """The `url` of the originals of these URLs, and of those with any token at these addresses."""
    log, tokens = answers(store).rows(), url_keys(whole)
    log = log.filter(pc.or_(pc.is_in(log["key"], tokens), pc.is_in(log["address"], url_keys(bare))))
    found = pc.if_else(pc.equal(log["name"], log["address"]), log["address"], url_keys(log["name"]))
    return pa.concat_arrays([url_keys(tokens), pc.unique(found)])


def _keys(texts: pa.Array | pa.ChunkedArray, wanted: np.ndarray, resize: int | None = None) -> pa.Array:
    return scatter(url_keys(texts.filter(wanted), resize), wanted)


def _counts(log: pa.Table) -> pa.Table:
    return log.group_by("address").aggregate([("key", "count_distinct"), ("picture", "count_distinct")])
