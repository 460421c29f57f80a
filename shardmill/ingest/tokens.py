"""Which picture each token gave, at addresses such as `1.jpg?token=…`.

A site's own token may be a credential, or may select the picture, and only a download can tell. So a new
token is requested, and one that gives its address's picture again shares that original. The segments hold
only hashes, are a stored format, and are never collected.
"""

import pyarrow as pa
import pyarrow.compute as pc

from shardmill.ingest.indexes import as_mask, rows_for, scatter
from shardmill.ingest.reuse import is_placeholder
from shardmill.store import ambiguous_urls
from shardmill.store.history import RECORDS
from shardmill.store.objects import Store
from shardmill.store.segments import Segments
from shardmill.store.urls import split_tokens, url_keys

_SCHEMA = pa.schema(
    [
        ("key", pa.string()),  # hashes the URL with its token
        ("address", pa.string()),  # and without
        ("picture", pa.string()),  # the SHA-256 of what came
        ("name", pa.string()),  # what its originals have for an identity: the `key` that gave it first
    ]
)


def answers(store: Store) -> Segments:
    return Segments(store, f"{RECORDS}/.tokens", _SCHEMA)


def name_urls(
    store: Store, urls: pa.ChunkedArray, stored: pa.ChunkedArray, resize: int | None
) -> tuple[pa.Array, pa.Table]:
    """The identity that each URL's originals are stored under, and a row on its token.

    `stored` are the keys that have an original. `address` is null without a token, and where a list has shown
    that tokens select the picture. `name` is null until the token has given a picture. Till then it may be
    `assumed` to give the `last_picture`, if several tokens gave that one and none gave another.
    """
    whole, bare = split_tokens(urls)
    has_token = as_mask(bare.is_valid())
    tokens, addresses = (scatter(url_keys(texts.filter(has_token)), has_token) for texts in (whole, bare))
    log = _SCHEMA.empty_table()
    if has_token.any():
        selecting = ambiguous_urls.learn(store, addresses, tokens)
        addresses = pc.if_else(selecting, None, addresses)
        log = _without_placeholders(answers(store).rows(), stored, resize)
    own, newest = rows_for(log, "key", tokens)["name"], rows_for(log, "address", addresses)
    counts = _counts(log)
    proven = pc.and_(
        pc.greater(counts["key_count_distinct"], 1), pc.equal(counts["picture_count_distinct"], 1)
    )
    assumed = pc.and_(own.is_null(), pc.is_in(addresses, counts["address"].filter(proven)))
    names = pc.coalesce(own, pc.if_else(assumed, newest["name"], tokens), whole)
    facts = {"token": tokens, "address": addresses, "name": own, "assumed": assumed}
    facts |= {"last_picture": newest["picture"], "last_name": newest["name"]}
    return names.combine_chunks(), pa.table(facts)


def is_ambiguous(store: Store, bare: pa.Array) -> pa.Array:
    """At which of these URLs, given without their tokens, a token selects the picture. They may be null."""
    counts = _counts(answers(store).rows())
    several = counts["address"].filter(pc.greater(counts["picture_count_distinct"], 1))
    if not len(known := pa.concat_arrays([ambiguous_urls.load(store), several.combine_chunks()])):
        return pa.repeat(False, len(bare))
    return pc.is_in(url_keys(bare.fill_null("")), known)


def identities_of(store: Store, whole: pa.Array, bare: pa.Array) -> pa.Array:
    """The identities under which these URLs, and those with any token at these addresses, have originals."""
    log, tokens = answers(store).rows(), url_keys(whole)
    own = pc.or_(pc.is_in(log["key"], tokens), pc.is_in(log["address"], url_keys(bare)))
    return pa.concat_arrays([tokens, pc.unique(log["name"].filter(own))])


def _counts(log: pa.Table) -> pa.Table:
    return log.group_by("address").aggregate([("key", "count_distinct"), ("picture", "count_distinct")])


def _without_placeholders(log: pa.Table, stored: pa.ChunkedArray, resize: int | None) -> pa.Table:
    """A host's placeholder says nothing of a token, while the picture that it replaced is at hand."""
    dropped = is_placeholder(pa.table({"key": log["address"], "sha256": log["picture"]}))
    earlier = rows_for(log.filter(~dropped), "address", log["address"].filter(dropped))["name"]
    dropped[dropped] = as_mask(pc.is_in(url_keys(earlier, resize), stored))
    return log.filter(~dropped)
