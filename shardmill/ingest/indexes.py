"""What ingest remembers, and how rows of the sample table find it.

`originals` has the outcome of each URL, and the bytes that came. `cache` has what was measured of
each image, under a file's stamp or a download's SHA-256, so it can be built again without the network.

Originals are not a cache: their layout, columns and keys are a stored format, named by the folder. A release
that needs another writes it to a new folder, and goes on reading this one.
"""

import hashlib
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardmill.images import thumbnails
from shardmill.recipe.stages import Download
from shardmill.samples.schema import INGESTED
from shardmill.store.history import PACKS, PACKS_FORMAT
from shardmill.store.objects import Store
from shardmill.store.segments import PACK, SPAN, Segments

# Raise it when the decoder, or anything that is recorded of an image, changes.
VERSION = 1

# `again` marks a failure that a later run tries once more.
_FAILURE = [("reason", pa.string()), ("again", pa.bool_())]
MEASURES = [field for field in INGESTED if field.name not in ("segment", "image")]
_CACHE = pa.schema([("key", pa.string()), *_FAILURE, *MEASURES])
# Where one of these is not null, the outcome stands only while the option has that value.
TERMS = pa.schema([("allow_private", pa.bool_()), ("obey_robots", pa.bool_()), ("max_bytes", pa.int64())])
_ORIGINALS = pa.schema(
    [
        ("key", pa.string()),
        *_FAILURE,
        *TERMS,
        ("refused_by", pa.int32()),  # the VERSION that could not decode it, since a later one may
        ("original", SPAN),
        ("sha256", pa.string()),
        ("received", pa.int64()),  # bytes, before any shrinking
    ]
)
_ROWS_AT_ONCE = 1 << 16


def cache(store: Store) -> Segments:
    return Segments(store, f"cache/ingest/{VERSION}.{thumbnails.VERSION}", _CACHE)


def originals(store: Store) -> Segments:
    return Segments(store, f"{PACKS}/{PACKS_FORMAT}", _ORIGINALS)


class Known(NamedTuple):
    """Each member has one entry for each row of the sample table."""

    wanted: np.ndarray
    is_download: np.ndarray
    key: pa.Array  # the stamp, or the hash of the URL
    fetched: pa.Table  # from `originals`
    measured: pa.Table  # from `cache`


def look_up(samples: pa.Table, store: Store, download: Download) -> Known:
    wanted = as_mask(pc.equal(samples["status"], "kept"))
    web = is_web(samples["uri"])
    is_download = wanted & web
    stamps = pc.if_else(wanted & ~web, samples["stamp"], None).combine_chunks()
    url_keys = _spread(_url_keys(samples["uri"].filter(is_download), download.resize), is_download)
    if is_download.any():
        fetched = originals(store).lookup(url_keys)
    else:
        fields = _ORIGINALS.append(pa.field("segment", pa.string()))
        fetched = pa.table({field.name: pa.nulls(len(samples), field.type) for field in fields})
    measured = cache(store).lookup(pc.coalesce(fetched["sha256"], stamps))
    return Known(wanted, is_download, pc.coalesce(url_keys, stamps), fetched, measured)


def stands(fetched: pa.Table, download: Download) -> np.ndarray:
    """Which URLs have an outcome that these options would give too, and that is not worth another try."""
    standing = as_mask(pc.invert(fetched["again"])) & ~as_mask(pc.less(fetched["refused_by"], VERSION))
    for option in TERMS.names:
        standing = standing & ~as_mask(pc.not_equal(fetched[option], getattr(download, option)))
    return standing & ~as_mask(pc.greater(fetched["received"], download.max_bytes))


def pack_locators(fetched: pa.Table, store: Store) -> dict[str, pa.ChunkedArray]:
    """The locator columns of stored originals. They are null where there is none."""
    segments = pc.if_else(fetched["sha256"].is_valid(), fetched["segment"], None)
    return {
        "uri": pc.binary_join_element_wise(store.uri(""), segments, PACK, ""),
        "offset": pc.struct_field(fetched["original"], "offset"),
        "length": pc.struct_field(fetched["original"], "length"),
    }


def is_web(uris: pa.ChunkedArray) -> np.ndarray:
    return as_mask(pc.match_substring_regex(uris, "^https?://", ignore_case=True))


def as_mask(values: pa.Array | pa.ChunkedArray) -> np.ndarray:
    """Booleans for NumPy, with null as false."""
    return values.fill_null(False).to_numpy(zero_copy_only=False)


def _spread(values: pa.Array, mask: np.ndarray) -> pa.Array:
    """The values at the true places of the mask, and null elsewhere."""
    return values.take(pa.array(np.cumsum(mask) - 1, mask=~mask))


def _url_keys(urls: pa.ChunkedArray, resize: int | None) -> pa.Array:
    """Hashes, because a URL may hold a password or a signature."""
    suffix = f"\0{resize}".encode()
    encoded = urls.cast(pa.binary())
    slices = (encoded.slice(start, _ROWS_AT_ONCE).to_pylist() for start in range(0, len(urls), _ROWS_AT_ONCE))
    chunks = ([hashlib.blake2b(url + suffix, digest_size=16).hexdigest() for url in some] for some in slices)
    return pa.chunked_array([pa.array(keys) for keys in chunks], pa.string()).combine_chunks()
