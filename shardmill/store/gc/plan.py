"""Deciding what gc frees. Nothing here changes the store."""

import re
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardmill.store.compaction import Folder, open_folder, pack_bytes, used_bytes
from shardmill.store.gc import grace
from shardmill.store.gc.duplicates import ORIGINAL, Merge, find_duplicates, with_rows
from shardmill.store.gc.usage import DAY, Usage, in_segments, is_among, needed_rows, origins
from shardmill.store.history import ORIGINALS, PACKS, PACKS_FORMAT, PINS, RECORDS, History
from shardmill.store.objects import SCRATCH, Store
from shardmill.store.ownership import Objects, candidate_units, owned_versions, proven_units
from shardmill.store.results import MARKER, read_marker
from shardmill.store.segments import INDEX, SPAN, origin_of, parse_segment
from shardmill.store.versions import MANIFEST, newer_format
from shardmill.store.walking import ObjectInfo

DOWNLOADS_DAYS = 30
# It spares the lease that a starting run is writing.
_SCRATCH_SECONDS = 3600
# Archives and images often give all files one date long past.
_EARLIEST_REAL_TIME = 1.7e9
_DOWNLOADS = pa.schema([("item", pa.string()), ("unit", pa.string()), ("fetched", pa.float64())])


@dataclass(frozen=True)
class Policy:
    keep_last: int
    keep_days: float
    # How long the work of a run that never published waits for the next run to take it up.
    unfinished_days: float
    # Only this dataset loses versions and downloads. By default, all do.
    dataset: str | None = None
    downloads_days: float = DOWNLOADS_DAYS


@dataclass
class Plan:
    versions: list[str] = field(default_factory=list)
    files: Objects = field(default_factory=dict)
    records: Objects = field(default_factory=dict)
    # The rows that each compacted segment keeps.
    rewrites: dict[str, pa.Table] = field(default_factory=dict)
    merge: Merge | None = None
    # Folders whose segments the records may know by older names.
    repaired: set[str] = field(default_factory=set)
    # The list of unused downloads, before and after the expired ones go. None leaves it as it is.
    unused: pa.Table | None = None
    still_unused: pa.Table | None = None
    held_bytes: int = 0
    held_until: float | None = None


def find_garbage(store: Store, policy: Policy, running: list[str]) -> Plan:
    search, originals = _Search(store, policy, running), store.list(ORIGINALS)
    for path in originals:
        # Datasets share the originals, and only the release that wrote a version knows which ones it needs.
        if (pack := re.fullmatch(rf"{PACKS}/([0-9]+)/[^/]+\.pack", path)) and int(pack[1]) > PACKS_FORMAT:
            raise newer_format(store.uri(f"{PACKS}/{pack[1]}"), int(pack[1]), PACKS_FORMAT)
    for name, versions in owned_versions(store).items():
        search.versions(History(store, name), versions)
    if not running:
        search.cache(candidate_units(store.list("cache")))
        if not search.lacks_record:
            search.downloads(candidate_units(originals))
    return search.plan


class _Search:
    def __init__(self, store: Store, policy: Policy, running: list[str]) -> None:
        self.plan = Plan()
        # Then nothing says which downloads a kept version needs.
        self.lacks_record = False
        self._store, self._policy, self._running = store, policy, running
        self._now, self._records, self._pins = time.time(), store.list(RECORDS), store.list(PINS)
        self._usages: list[Usage] = []

    def versions(self, history: History, versions: Mapping[str, Objects]) -> None:
        policy, plan = self._policy, self.plan
        records = {version: history.record(version) for version in versions}
        published = [name for name, own in versions.items() if f"{history.folder(name)}/{MANIFEST}" in own]
        reached = {
            version: record.listed_at if (record := records[version]) else _newest(own)
            for version, own in versions.items()
        }
        listed = {
            name: _no_later(reached[name], self._records.get(history.record_path(name))) for name in versions
        }
        last = {history.latest(), *sorted(published, key=reached.__getitem__)[-policy.keep_last :]}
        for version, own in versions.items():
            days = policy.keep_days if version in published else policy.unfinished_days
            kept = (
                version in last
                or history.name in self._running
                or policy.dataset not in (None, history.name)
                or history.pin_path(version) in self._pins
                or (bool(own) and self._now - reached[version] < days * DAY)
            )
            # A version's images were in use until a newer version left them out.
            newer = [listed[other] for other in published if reached[other] > reached[version]]
            until = listed[version] if kept else min(newer, default=self._now)
            record = records[version]
            uses = origins(record.uses if record else ()) | {history.parts_folder(version)}
            self._usages.append(Usage(history.name, history.open(version), kept, until, uses))
            if kept:
                self.lacks_record |= record is None and version in published
                continue
            plan.versions += [f"{history.name}/{version}"] if own else []
            plan.files |= own
            for path in (history.record_path(version), history.unannounced_path(version)):
                # While flows run the cache stays, and the record tells a later gc what to free there.
                if path in self._records and not self._running:
                    plan.records[path] = self._records[path]

    def cache(self, units: Mapping[str, Objects]) -> None:
        used, released = self._uses(kept=True), self._uses(kept=False)
        unused, segments = {}, defaultdict[str, Objects](dict)
        for unit, objects in units.items():
            owners = set(_lineage(origin_of(unit)))
            seconds = _SCRATCH_SECONDS if SCRATCH in owners else self._policy.unfinished_days * DAY
            if used.isdisjoint(owners) and (owners & released or self._age(unit, objects) >= seconds):
                unused[unit] = objects
            elif parse_segment(unit + INDEX):
                segments[unit.rpartition("/")[0]] |= objects
        for objects in proven_units(self._store, unused).values():
            self.plan.files |= objects
        for path, objects in segments.items():
            folder = self._open(objects, units)
            # Vectors are keyed by their image's hash. Rows that name no image stay or go with their segment.
            column = "key" if path.startswith("cache/embed/") else "sha256"
            if not folder.indexes or column not in (rows := folder.rows()).column_names:
                continue
            dead = np.asarray(rows[column].is_valid()) & ~self._needed(rows, column, kept=True)
            if dead.any():
                seconds = self._policy.unfinished_days * DAY
                old = [name for name in folder.indexes if self._age(name, units[name]) >= seconds]
                dead &= self._needed(rows, column, kept=False) | in_segments(rows["segment"], origins(old))
                self._keep(folder, ~dead, units)

    def downloads(self, units: Mapping[str, Objects]) -> None:
        plan, used = self.plan, self._uses(kept=True)
        packs = {unit: own for unit, own in units.items() if unit.startswith(f"{PACKS}/{PACKS_FORMAT}/")}
        folder = self._open({path: info for own in packs.values() for path, info in own.items()}, units)
        rows = _original_rows(folder)
        stored = np.asarray(rows["sha256"].is_valid(), bool)
        downloaders = [usage for usage in self._usages if any(one.startswith(PACKS) for one in usage.uses)]
        needed = needed_rows((usage for usage in downloaders if usage.kept), rows["sha256"], rows["segment"])
        needed = _with_larger(rows, needed & stored)
        written = [self._now - self._age(name, units[name]) for name in folder.indexes]
        fetched = np.repeat(written, list(map(len, folder.indexes.values()))).astype(np.int64).astype(float)
        images = pa.table([rows["sha256"], rows["segment"], fetched], schema=_DOWNLOADS).filter(
            stored & ~needed
        )

        whole = {name: units[name] for name in folder.corrupt if origin_of(name) not in used}
        whole |= self._unused_files({unit: own for unit, own in units.items() if not unit.startswith(PACKS)})
        items = pa.array(whole, pa.string())
        places = [item if item in units else item.rpartition("/")[0] for item in whole]
        times = [int(_newest(units[place])) for place in places]
        spared, held = self._in_grace(
            pa.concat_tables([images, pa.table([items, places, times], schema=_DOWNLOADS)])
        )
        for own, stays, is_held in zip(
            whole.values(), is_among(items, spared), is_among(items, held), strict=True
        ):
            plan.files |= {} if stays else own
            plan.held_bytes += sum(info.size for info in own.values()) if is_held else 0
        if not folder.indexes:
            return

        kept = _with_larger(rows, needed | is_among(rows["sha256"], spared))
        # A failure keeps its URL from being tried again, and an opted-out original from being used.
        old = self._now - fetched >= self._policy.unfinished_days * DAY
        abandoned = ~in_segments(rows["segment"], used) & (
            old | in_segments(rows["segment"], self._uses(kept=False))
        )
        kept |= ~stored & (~abandoned | is_among(rows["key"], rows["key"].filter(stored)))
        merge = find_duplicates(folder, rows, kept)
        if merge.heirs:
            plan.merge = merge
        kept &= ~merge.rows
        self._keep(folder, kept, units, merge)
        without_held = folder.split(kept & (needed | ~_with_larger(rows, is_among(rows["sha256"], held))))
        for name, stays in folder.split(kept).items():
            if (stays != without_held[name]).any():
                index = folder.indexes[name]
                plan.held_bytes += used_bytes(index.filter(stays)) - used_bytes(
                    index.filter(without_held[name])
                )

    def _unused_files(self, units: Mapping[str, Objects]) -> dict[str, Objects]:
        """Fetched tables and archives that no version uses, and the earlier contents of changed ones."""
        used, unused = self._uses(kept=True), {}
        crowded = {unit: own for unit, own in units.items() if unit not in used or len(own) > 2}
        for unit, own in proven_units(self._store, crowded).items():
            if unit not in used:
                unused[unit] = own
            elif marker := read_marker(self._store, unit):
                current = {f"{unit}/{MARKER}", *map(marker[0].path, marker[0].hashes)}
                unused |= {path: {path: info} for path, info in own.items() if path not in current}
        return unused

    def _in_grace(self, downloads: pa.Table) -> tuple[pa.ChunkedArray, pa.ChunkedArray]:
        """The items that must stay, and those of them that only this policy's grace period keeps."""
        policy, plan, remembered = self._policy, self.plan, grace.read_unused(self._store)
        if info := self._records.get(grace.UNUSED):
            since = pc.min_element_wise(remembered["since"], _no_later(np.inf, info))
            remembered = remembered.set_column(2, "since", since)
        unused = grace.unused_since(downloads, self._usages, remembered)
        since, dataset = unused["since"].to_numpy(), unused["dataset"]
        unpublished = np.asarray(pc.equal(dataset, grace.UNPUBLISHED), bool)
        ends = since + policy.downloads_days * DAY
        protected = unpublished & (since + policy.unfinished_days * DAY > self._now)
        if policy.dataset is not None:
            # One dataset's policy must not cut short another's, and unpublished downloads may be anyone's.
            others = ~unpublished & np.asarray(pc.not_equal(dataset, policy.dataset), bool)
            protected |= others | (unpublished & (since + DOWNLOADS_DAYS * DAY > self._now))
        held = (ends > self._now) & ~is_among(unused["item"], unused["item"].filter(protected))
        spared = unused["item"].filter(protected | held)
        plan.unused = unused.filter(~unpublished)
        plan.still_unused = plan.unused.filter(is_among(plan.unused["item"], spared))
        plan.held_until = float(ends[held].max()) if held.any() else None
        return spared, unused["item"].filter(held)

    def _open(self, objects: Objects, units: Mapping[str, Objects]) -> Folder:
        folder = open_folder(self._store, objects)
        for name in folder.replaced:
            self.plan.files |= units[name]
        if any(name != origin_of(name) for name in folder.indexes):
            self.plan.repaired.add(next(iter(folder.indexes)).rpartition("/")[0])
        return folder

    def _keep(
        self, folder: Folder, kept: np.ndarray, units: Mapping[str, Objects], merge: Merge | None = None
    ) -> None:
        """Plan to compact the folder down to these of its rows."""
        moved = merge.moved if merge else {}
        # A segment whose rows move can't be deleted until they have.
        movers = (
            {name for name, heirs in merge.heirs.items() if not heirs.isdisjoint(moved)} if merge else set()
        )
        for name, stays in folder.split(kept).items():
            index = folder.indexes[name].filter(stays)
            if not len(index) and name not in movers:
                self.plan.files |= units[name]
            elif not stays.all() and (name in movers or used_bytes(index) < pack_bytes(index)):
                self.plan.rewrites[name] = with_rows(index, moved[name]) if name in moved else index
            else:
                continue
            self.plan.repaired.add(name.rpartition("/")[0])

    def _uses(self, *, kept: bool) -> set[str]:
        return {used for usage in self._usages if usage.kept == kept for used in usage.uses}

    def _needed(self, rows: pa.Table, column: str, *, kept: bool) -> np.ndarray:
        return needed_rows(
            (usage for usage in self._usages if usage.kept == kept), rows[column], rows["segment"]
        )

    def _age(self, unit: str, objects: Objects) -> float:
        """Compaction renews a segment's files, but not the time in its name."""
        if segment := parse_segment(unit + INDEX):
            return self._now - min(_no_later(segment.written, info) for info in objects.values())
        return self._now - _newest(objects)


def _no_later(claimed: float, file: ObjectInfo | None) -> float:
    """A time that a file gives can't be later than its writing, whatever its writer's clock said."""
    return min(claimed, file.modified) if file and file.modified > _EARLIEST_REAL_TIME else claimed


def _original_rows(folder: Folder) -> pa.Table:
    texts = [(name, pa.string()) for name in ("key", "sha256", "resized_from", "segment")]
    tables = [
        pa.schema([*texts, (ORIGINAL, SPAN)]).empty_table(),
        *([folder.rows()] if folder.indexes else []),
    ]
    return pa.concat_tables(tables, promote_options="permissive")


def _with_larger(rows: pa.Table, kept: np.ndarray) -> np.ndarray:
    """These rows, and the originals that they were resized from, which no URL may give again."""
    while (more := is_among(rows["sha256"], rows["resized_from"].filter(kept).drop_null()) & ~kept).any():
        kept = kept | more
    return kept


def _lineage(path: str) -> Iterator[str]:
    while "/" in path:
        yield path
        path = path.rsplit("/", 1)[0]


def _newest(objects: Objects) -> float:
    return max((info.modified for info in objects.values()), default=0.0)
