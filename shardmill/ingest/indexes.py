"""What ingest remembers.

`originals` has the outcome of each URL, and the bytes that came. `cache` has what was measured of
each image, under a file's stamp or a download's SHA-256, so it can be built again without the network.

Originals are not a cache: their layout, columns and keys are a stored format, named by the folder. A release
that needs another writes it to a new folder, and goes on reading this one.
"""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardmill.images import thumbnails
from shardmill.images.masks import VERSION as MASKS_VERSION
from shardmill.samples.schema import INGESTED
from shardmill.store.history import PACKS, PACKS_FORMAT
from shardmill.store.objects import Store
from shardmill.store.segments import PACK, SPAN, Segments
from shardmill.store.urls import url_keys

# Raise it when the decoder, or anything that is recorded of an image, changes.
VERSION = 1

# `again` marks a failure that a later run tries once more.
_FAILURE = [("reason", pa.string()), ("again", pa.bool_())]
_THUMBNAILS = [INGESTED.field(name) for name in ("sharpness", "contrast", "gray", "preview")]
_FACTS = ("sha256", "bytes", "width", "height", "format", "orientation", "plain", "depth")
MEASURES = [*map(INGESTED.field, _FACTS), *_THUMBNAILS]
# `low` and `high` bound a deep image's values. The first release wrote neither, nor `depth`.
_CACHE = pa.schema(
    [("key", pa.string()), *_FAILURE, *MEASURES, ("low", pa.float64()), ("high", pa.float64())]
)
_SCALED = pa.schema([("key", pa.string()), *_FAILURE, INGESTED.field("sha256"), *_THUMBNAILS])
_MASKS = pa.schema(
    [
        ("key", pa.string()),
        *_FAILURE,
        *map(INGESTED.field, ("mask_sha256", "width", "height", "orientation")),
        ("colored", pa.bool_()),
        ("jpeg", pa.bool_()),
        ("values", pa.list_(pa.int64())),
    ]
)
# Where one of these is not null, the outcome stands only while the option has that value.
TERMS = pa.schema([("allow_private", pa.bool_()), ("obey_robots", pa.bool_()), ("max_bytes", pa.int64())])
ORIGINALS = pa.schema(
    [
        ("key", pa.string()),  # hashes the URL's identity and `download.resize`
        *_FAILURE,
        *TERMS,
        ("refused_by", pa.int32()),  # the VERSION that could not decode it, since a later one may
        ("original", SPAN),
        ("sha256", pa.string()),
        ("received", pa.int64()),  # bytes, before any shrinking
        # The first release wrote none of these.
        ("url", pa.string()),  # hashes the identity alone
        (
            "resize",
            pa.int32(),
        ),  # the shorter side that the original was shrunk to, or null if it is as received
        ("resized_from", pa.string()),  # the SHA-256 of the stored original that it was made from
        ("earlier_resize", pa.int32()),  # and the `resize` of that one
        ("signature", pa.string()),  # a short hash of the whole URL, as it was when it failed
        ("failed_since", pa.int64()),  # in seconds of Unix time
    ]
)


def cache(store: Store) -> Segments:
    return Segments(store, f"cache/ingest/{VERSION}.{thumbnails.VERSION}", _CACHE)


def scaled_thumbnails(store: Store) -> Segments:
    """Deep images' thumbnails under their source's levels, by `pixels.picture_keys`."""
    return Segments(store, f"cache/scaled/{VERSION}.{thumbnails.VERSION}", _SCALED)


def masks(store: Store) -> Segments:
    """What was measured of each mask, under its file's stamp."""
    return Segments(store, f"cache/masks/{VERSION}.{MASKS_VERSION}", _MASKS)


def originals(store: Store) -> Segments:
    return Segments(store, f"{PACKS}/{PACKS_FORMAT}", ORIGINALS)


def pack_locators(fetched: pa.Table, store: Store) -> dict[str, pa.ChunkedArray]:
    """The locator columns of stored originals. They are null where there is none."""
    segments = pc.if_else(fetched["sha256"].is_valid(), fetched["segment"], None)
    return {
        "uri": pc.binary_join_element_wise(store.uri(""), segments, PACK, ""),
        "offset": pc.struct_field(fetched["original"], "offset"),
        "length": pc.struct_field(fetched["original"], "length"),
    }


def signatures(urls: pa.Array | pa.ChunkedArray) -> pa.Array:
    """Enough of each whole URL's hash to see that it was signed again."""
    return pc.utf8_slice_codeunits(url_keys(urls), 0, 8)


def is_web(uris: pa.ChunkedArray) -> np.ndarray:
    return as_mask(pc.match_substring_regex(uris, "^https?://", ignore_case=True))


def as_mask(values: pa.Array | pa.ChunkedArray) -> np.ndarray:
    """Booleans for NumPy, with null as false."""
    return values.fill_null(False).to_numpy(zero_copy_only=False)


def first_rows(values: pa.Array | pa.ChunkedArray) -> np.ndarray:
    """The number of the first row of each distinct value, in order."""
    chunks = pc.dictionary_encode(pa.table([values], [""])[0], null_encoding="encode").chunks
    codes = np.concatenate([[-1], *(chunk.indices for chunk in chunks)])
    # Codes are given out in order of first appearance.
    return np.flatnonzero(np.diff(np.maximum.accumulate(codes)))


def rows_for(table: pa.Table, column: str, values: pa.Array | pa.ChunkedArray) -> pa.Table:
    """The first row that has each value in a column. A miss is all null."""
    return table.take(pc.index_in(values, value_set=table[column], skip_nulls=True))


def scatter(values: pa.Array, mask: np.ndarray) -> pa.Array:
    """The values at the true places of the mask, and null elsewhere."""
    return values.take(pa.array(np.cumsum(mask) - 1, mask=~mask))
