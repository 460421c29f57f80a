"""Which rows still need work, cut into parts."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardmill.cores import core_count
from shardmill.ingest.indexes import as_mask, first_rows, pack_locators, rows_for, scatter
from shardmill.ingest.lookup import Known, look_up
from shardmill.ingest.originals import largest_stored
from shardmill.ingest.reuse import is_enough, is_refused, is_resigned, is_settled, meets_terms
from shardmill.recipe.stages import Download
from shardmill.store.locators import Locator
from shardmill.store.objects import Store
from shardmill.store.urls import url_keys

# One host's URLs stay in one part, and so on one machine, up to this many times the part size.
_LONGEST_HOST_RUN = 50
_MOST_DOWNLOAD_PARTS = 32
# Up to this many new tokens are requested in a run although their addresses have proved to ignore tokens.
_FEW_TOKENS = 100
_DEEP_FORMATS = ("png", "tiff", "ppm", "jpeg2000")
_HOST = r"^[^/]*//(?:[^/?#]*@)?(?P<host>\[[^\]]*\]|[^/?#:]*)"


@dataclass(frozen=True)
class Plan:
    """`parts` holds row numbers of the sample table. `reused` counts the rows that need no work."""

    parts: list[np.ndarray]
    reused: int
    _misses: np.ndarray
    _work: pa.Table  # a row for each of the misses
    _part_size: int

    def rows(self, part: np.ndarray) -> pa.Table:
        """What `ingest_part` needs to know about one of the parts. Only `url` may hold a secret.

        A download's locator, `sha256`, `received`, `resize` and terms are those of a stored original. `copy`:
        that is under another key. `allowed`: it meets the options. `enough`: it is large enough. The
        columns of `name_urls` follow, and `last_sha256`, of a usable original of `last_picture`.
        """
        rows = self._work.take(np.searchsorted(self._misses, part))
        return rows.append_column("part_size", pa.repeat(self._part_size, len(part)))


def plan(samples: pa.Table, store: Store, download: Download, *, part_size: int, refresh: bool) -> Plan:
    """Find the misses, each distinct file or URL once. It reads no image and writes nothing."""
    known = look_up(samples, store, download)
    resigned = is_resigned(known.fetched, samples["uri"])
    assumed, proven = (known.wanted & as_mask(known.tokens[name]) for name in ("assumed", "proven"))
    # A failure has its own rules for another try.
    assumed &= as_mask(known.fetched["reason"].is_null())
    asked = refresh | (assumed & (~proven | (proven.sum() <= _FEW_TOKENS)))
    unsettled = known.is_download & (asked | resigned | ~is_settled(known.fetched, download))
    substitutes, places = _substitutes(known, samples["uri"], store, download)
    copy = (places >= 0) & (unsettled | ~is_refused(known.fetched))
    readable = ~known.is_download | as_mask(known.fetched["sha256"].is_valid())
    unmeasured = readable & (
        refresh | ~as_mask(pc.invert(known.measured["again"])) | _may_be_deep(known.measured)
    )

    misses = np.flatnonzero(known.wanted & (unsettled | copy | unmeasured))
    # Of one URL's signatures, one that hasn't failed goes first.
    misses = misses[np.argsort(~resigned[misses], kind="stable")]
    misses = np.sort(misses[first_rows(known.key.take(misses))])

    own, copy, is_download = known.fetched.take(misses), copy[misses], known.is_download[misses]
    places = np.where(copy, len(own) + places[misses], np.arange(len(own)))
    stored = pa.concat_tables([own, substitutes]).take(places)
    allowed, enough = meets_terms(stored, download), is_enough(stored, download)
    fetch = np.where(copy, asked[misses] | ~(allowed & enough), unsettled[misses])
    reads, fetches = misses[~fetch], misses[fetch]
    parts = _cut_by_host(fetches, samples["uri"].take(fetches), part_size)
    parts += [reads[start : start + part_size] for start in range(0, len(reads), part_size)]

    listed, keys = samples.select(["source", *Locator._fields]).take(misses), known.key.take(misses)
    # Without a resize, a URL's own key is that of its original.
    plain = (
        url_keys(known.identity.take(misses[is_download])) if download.resize else keys.filter(is_download)
    )
    locators = pack_locators(stored, store)
    work = {name: pc.if_else(is_download, values, listed[name]) for name, values in locators.items()}
    work |= {name: stored[name] for name in ("sha256", "received", "resize", "allow_private", "obey_robots")}
    work |= {name: own[name] for name in ("again", "failed_since")}
    work |= {"fetch": fetch, "copy": copy, "allowed": allowed, "enough": enough}
    work |= {
        "source": listed["source"],
        "key": keys,
        "url": pc.if_else(is_download, listed["uri"], None),
        "url_key": scatter(plain, is_download),
    }
    tokens = known.tokens.take(misses)
    work |= {name: tokens[name] for name in tokens.column_names}
    # One that is not to be fetched is fetched only if its original is corrupt.
    work["last_sha256"] = pc.if_else(fetch, _usable(known.originals, tokens["last_key"], download), None)
    # In one chunk, because taking from many joins them first, and would do so for each part.
    table = pa.table(work).combine_chunks()
    return Plan(parts, int(known.wanted.sum()) - len(misses), misses, table, part_size)


def _usable(originals: pa.Table, keys: pa.ChunkedArray, download: Download) -> pa.ChunkedArray:
    """The SHA-256 of each key's original, if it has one that needs no download."""
    found = rows_for(originals if keys.null_count < len(keys) else originals[:0], "key", keys)
    return pc.if_else(is_settled(found, download), found["sha256"], None)


def _may_be_deep(measured: pa.Table) -> np.ndarray:
    """The rows of the first release that may be of deep images, whose range it did not record."""
    return as_mask(
        pc.and_(measured["depth"].is_null(), pc.is_in(measured["format"], pa.array(_DEEP_FORMATS)))
    )


def _substitutes(
    known: Known, urls: pa.ChunkedArray, store: Store, download: Download
) -> tuple[pa.Table, np.ndarray]:
    """Originals under other keys, for URLs that have none or too small a one, and each row's place or -1."""
    has_own = as_mask(known.fetched["sha256"].is_valid())
    lacking = known.is_download & ~(has_own & is_enough(known.fetched, download))
    found = largest_stored(
        known.originals, urls.filter(lacking).combine_chunks(), known.identity.filter(lacking), store
    )
    better = as_mask(found["sha256"].is_valid()) & (~has_own[lacking] | is_enough(found, download))
    places = np.full(len(urls), -1)
    places[lacking] = np.where(better, np.arange(len(found)), -1)
    return found, places


def parts_at_once(plan: Plan, download: Download) -> int:
    """How many parts a machine should run together, to keep its cores and its connections busy."""
    if not pc.any(plan._work["fetch"]).as_py():
        return core_count()
    # A part may hold one slow host. Downloads are decoded in a shared pool, so a part's thread only waits.
    return max(core_count(), min(_MOST_DOWNLOAD_PARTS, 2 * -(-download.connections // download.per_host)))


def host_names(urls: pa.ChunkedArray) -> pa.Array:
    return pc.utf8_lower(pc.struct_field(pc.extract_regex(urls, _HOST), "host")).combine_chunks()


def _cut_by_host(rows: np.ndarray, urls: pa.ChunkedArray, part_size: int) -> list[np.ndarray]:
    """Parts that share no host, so that the per-host limit holds between machines too."""
    if not len(rows):
        return []
    hosts = host_names(urls).dictionary_encode().indices.to_numpy()
    sizes = np.bincount(hosts)
    # The biggest hosts take longest, so they start first.
    rows = rows[np.lexsort((hosts, -sizes[hosts]))]
    ends = np.cumsum(np.sort(sizes)[::-1])
    parts, start = [], 0
    while start < len(rows):
        first_end = ends[np.searchsorted(ends, start, side="right")]
        if first_end - start >= part_size:
            end = min(first_end, start + _LONGEST_HOST_RUN * part_size)
        else:
            end = ends[np.searchsorted(ends, start + part_size, side="right") - 1]
        parts.append(rows[start:end])
        start = end
    return parts
