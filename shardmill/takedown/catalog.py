"""What a store holds, as far as a takedown must know."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardmill.errors import DamagedError, ShardmillError
from shardmill.ingest import indexes
from shardmill.ingest.tokens import is_ambiguous
from shardmill.samples.codes import places
from shardmill.sources.files.archives import ARCHIVE_SUFFIX
from shardmill.store.history import PINS, History
from shardmill.store.objects import Store
from shardmill.store.ownership import owned_versions
from shardmill.store.urls import identities
from shardmill.store.versions import Version

_COLUMNS = ["id", "source", "sha256", "status", "reason", "flags", "duplicate_of"]
_MEMBER = rf"({ARCHIVE_SUFFIX}|\.parquet)[/?]"


@dataclass(frozen=True)
class Entry:
    """A version's folder. Without `version` it is unfinished or corrupt, and may hold anything."""

    history: History
    name: str
    version: Version | None = field(compare=False)
    is_latest: bool
    is_pinned: bool

    def __str__(self) -> str:
        return f"{self.history.name}/{self.name}"


class Catalog:
    def __init__(self, store: Store) -> None:
        self.store = store
        self.originals = indexes.originals(store).rows()
        self.thumbnails = indexes.cache(store).rows()
        self.entries = list(self._entries())
        self.versions = [entry.version for entry in self.entries if entry.version]
        # A small store is read once, and a large one is never all in memory.
        self._rows = functools.lru_cache(4)(self._read_rows)

    def rows(self, version: Version) -> pa.Table:
        """A version's samples. `url` is a download's identity, where that stands for one image alone."""
        return self._rows(self.versions.index(version))

    def _entries(self) -> Iterator[Entry]:
        pins = self.store.list(PINS)
        for dataset, versions in sorted(owned_versions(self.store).items()):
            history = History(self.store, dataset)
            latest = history.latest()
            for name in sorted(name for name, objects in versions.items() if objects):
                entry = Entry(
                    history, name, _readable(history, name), name == latest, history.pin_path(name) in pins
                )
                if not entry.version and (entry.is_latest or entry.is_pinned):
                    raise ShardmillError(
                        f"{self.store.uri(history.folder(name))} is corrupt, so it can't be searched, and "
                        "nothing was deleted; run its recipe again or delete the folder, then forget again."
                    )
                yield entry

    def _read_rows(self, number: int) -> pa.Table:
        rows = self.versions[number].table(columns=_COLUMNS)
        # An archive's member has a URL too, and its place in the archive may later be another image's.
        is_member = np.asarray(pc.match_substring_regex(rows["source"], _MEMBER, ignore_case=True))
        is_download = ~is_member | (places(rows["sha256"], self.originals["sha256"].drop_null()) >= 0)
        urls = identities(pc.if_else(is_download & indexes.is_web(rows["source"]), rows["source"], None))
        # Where a secret was all that told URLs apart, the published ones are alike.
        counts = pa.table({"url": urls, "sha256": rows["sha256"]}).drop_null().group_by("url")
        counts = counts.aggregate([("sha256", "count_distinct")])
        shared = counts.filter(pc.greater(counts["sha256_count_distinct"], 1))["url"]
        vague = pc.or_(pc.match_substring(urls, "=***"), places(urls, shared) >= 0)
        vague = pc.or_(vague, is_ambiguous(self.store, urls))
        return rows.append_column("url", pc.if_else(vague, None, urls))


def _readable(history: History, name: str) -> Version | None:
    version = history.open(name)
    try:
        return version if version and version.table(columns=["id"]) is not None else None
    except DamagedError:
        return None
