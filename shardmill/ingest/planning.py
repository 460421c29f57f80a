"""Which rows still need work, cut into parts."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardmill.cores import core_count
from shardmill.ingest.indexes import as_mask, look_up, pack_locators, stands
from shardmill.recipe.stages import Download
from shardmill.store.locators import Locator
from shardmill.store.objects import Store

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
        """What `ingest_part` needs to know about one of the parts."""
        rows = self._work.take(np.searchsorted(self._misses, part))
        return rows.append_column("part_size", pa.repeat(self._part_size, len(part)))


def plan(samples: pa.Table, store: Store, download: Download, *, part_size: int, refresh: bool) -> Plan:
    """Find the misses, each distinct file or URL once. It reads no image and writes nothing."""
    known = look_up(samples, store, download)
    settled = stands(known.fetched, download)
    fetch = known.is_download & (refresh | ~settled)
    readable = (known.wanted & ~known.is_download) | as_mask(known.fetched["sha256"].is_valid())
    read = readable & (refresh | ~as_mask(pc.invert(known.measured["again"])))

    misses = np.flatnonzero(fetch | read)
    distinct = pc.dictionary_encode(known.key.take(misses), null_encoding="encode").indices.to_numpy()
    misses = np.sort(misses[np.unique(distinct, return_index=True)[1]])
    reads, fetches = misses[~fetch[misses]], misses[fetch[misses]]
    parts = _cut_by_host(fetches, samples["uri"].take(fetches), part_size)
    parts += [reads[start : start + part_size] for start in range(0, len(reads), part_size)]

    missed = np.zeros(len(samples), bool)
    missed[misses] = True
    listed = samples.select(["source", *Locator._fields]).filter(missed)
    fetched, is_download = known.fetched.filter(missed), known.is_download[misses]
    locators = pack_locators(fetched, store)
    work = {name: pc.if_else(is_download, values, listed[name]) for name, values in locators.items()}
    work |= {
        "source": listed["source"],
        "key": known.key.filter(missed),
        "url": pc.if_else(is_download, listed["uri"], None),
        "sha256": fetched["sha256"],  # of the stored original, which the locator then points at
        "fetch": fetch[misses],
        "settled": settled[misses],
    }
    # In one chunk, because taking from many joins them first, and would do so for each part.
    table = pa.table(work).combine_chunks()
    return Plan(parts, int(known.wanted.sum()) - len(misses), misses, table, part_size)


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
