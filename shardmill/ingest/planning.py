"""Which rows still need work, cut into parts."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardmill.cores import core_count
from shardmill.ingest import indexes
from shardmill.ingest.failures import MAY_LIFT
from shardmill.ingest.indexes import TERMS, as_mask, first_rows, pack_locators, signatures, spread
from shardmill.ingest.lookup import look_up
from shardmill.ingest.originals import largest_stored
from shardmill.recipe.stages import Download
from shardmill.store.locators import Locator
from shardmill.store.objects import Store
from shardmill.store.tombstones import FORGOTTEN
from shardmill.store.urls import url_keys

# One host's URLs stay in one part, and so on one machine, up to this many times the part size.
_LONGEST_HOST_RUN = 50
_MOST_DOWNLOAD_PARTS = 32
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
        that is under another key. `allowed`: it meets the options. `enough`: it is large enough.
        """
        rows = self._work.take(np.searchsorted(self._misses, part))
        return rows.append_column("part_size", pa.repeat(self._part_size, len(part)))


def plan(samples: pa.Table, store: Store, download: Download, *, part_size: int, refresh: bool) -> Plan:
    """Find the misses, each distinct file or URL once. It reads no image and writes nothing."""
    known = look_up(samples, store, download)
    fetched, is_download = known.fetched, known.is_download & known.wanted
    has_own = as_mask(fetched["sha256"].is_valid())
    resigned = _is_resigned(fetched, samples["uri"])
    unsettled = is_download & (refresh | resigned | ~_is_settled(fetched, download))

    # A URL without an original under its own key, or with too small a one, may have another.
    lacking = is_download & ~(has_own & _is_enough(fetched, download))
    urls = samples["uri"].filter(lacking).combine_chunks()
    largest = largest_stored(known.originals, urls, known.identity.filter(lacking), store)
    has_other = np.zeros(len(samples), bool)
    has_other[lacking] = as_mask(largest["sha256"].is_valid()) & (
        ~has_own[lacking] | _is_enough(largest, download)
    )
    has_other &= unsettled | ~_is_refused(fetched)

    unmeasured = refresh | ~as_mask(pc.invert(known.measured["again"]))
    readable = known.wanted & (~is_download | has_own)
    misses = np.flatnonzero(unsettled | has_other | (readable & unmeasured))
    # Of one URL's signatures, one that hasn't failed goes first.
    misses = misses[np.argsort(~resigned[misses], kind="stable")]
    misses = np.sort(misses[first_rows(known.key.take(misses))])

    own, other, is_download = fetched.take(misses), has_other[misses], is_download[misses]
    places = np.where(other, len(own) + np.cumsum(lacking)[misses] - 1, np.arange(len(own)))
    stored = pa.concat_tables([own, largest]).take(places)
    allowed, enough = _meets_terms(stored, download), _is_enough(stored, download)
    fetch = np.where(other, refresh | ~(allowed & enough), unsettled[misses])
    parts = _cut_by_host(misses[fetch], samples["uri"].take(misses[fetch]), part_size)
    parts += [misses[~fetch][start : start + part_size] for start in range(0, (~fetch).sum(), part_size)]

    listed = samples.select(["source", *Locator._fields]).take(misses)
    locators = pack_locators(stored, store)
    work = {name: pc.if_else(is_download, values, listed[name]) for name, values in locators.items()}
    work |= {name: stored[name] for name in ("sha256", "received", "resize", "allow_private", "obey_robots")}
    work |= {
        "source": listed["source"],
        "key": known.key.take(misses),
        "url": pc.if_else(is_download, listed["uri"], None),
        "url_key": spread(url_keys(known.identity.take(misses[is_download])), is_download),
        "fetch": fetch,
        "copy": other,
        "allowed": allowed,
        "enough": enough,
        "again": own["again"],
        "failed_since": own["failed_since"],
    }
    # In one chunk, because taking from many joins them first, and would do so for each part.
    table = pa.table(work).combine_chunks()
    return Plan(parts, int(known.wanted.sum()) - len(misses), misses, table, part_size)


def _is_settled(fetched: pa.Table, download: Download) -> np.ndarray:
    """Which URLs have an outcome that these options would give too, and that is not worth another try."""
    final = as_mask(pc.invert(fetched["again"])) & ~as_mask(pc.less(fetched["refused_by"], indexes.VERSION))
    # The first release gave up on these at once.
    undated = pc.and_(
        fetched["failed_since"].is_null(), pc.match_substring_regex(fetched["reason"], MAY_LIFT)
    )
    return final & ~as_mask(undated) & _meets_terms(fetched, download)


def _is_refused(fetched: pa.Table) -> np.ndarray:
    """Which URLs an option or a takedown keeps out, whatever is stored of them."""
    by_option = np.any([as_mask(fetched[option].is_valid()) for option in TERMS.names], axis=0)
    return (by_option & as_mask(fetched["reason"].is_valid())) | as_mask(
        pc.equal(fetched["reason"], FORGOTTEN)
    )


def _meets_terms(fetched: pa.Table, download: Download) -> np.ndarray:
    meets = ~as_mask(pc.greater(fetched["received"], download.max_bytes))
    for option in TERMS.names:
        meets &= ~as_mask(pc.not_equal(fetched[option], getattr(download, option)))
    return meets


def _is_enough(stored: pa.Table, download: Download) -> np.ndarray:
    """Which originals have all the pixels that a download would keep."""
    if download.resize is None:
        return as_mask(stored["resize"].is_null())
    return ~as_mask(pc.less(stored["resize"], download.resize))


def _is_resigned(fetched: pa.Table, urls: pa.ChunkedArray) -> np.ndarray:
    """Which URLs failed under another signature than they have now."""
    failed = np.array(as_mask(fetched["signature"].is_valid()))
    failed[failed] = as_mask(
        pc.not_equal(fetched["signature"].filter(failed), signatures(urls.filter(failed)))
    )
    return failed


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
