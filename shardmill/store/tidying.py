"""What keeps the next night as cheap as this one. It only ever touches the cache."""

import contextlib
from collections import defaultdict

import numpy as np

from shardmill.errors import ShardmillError
from shardmill.store.bundles import renew_bundle
from shardmill.store.compaction import first_rows, merge, open_folder
from shardmill.store.growth import objects_of
from shardmill.store.history import ORIGINALS, PINS, RECORDS, History, Record
from shardmill.store.leases import announce
from shardmill.store.objects import Store
from shardmill.store.ownership import candidate_units, delete_units, proven_units
from shardmill.store.segments import INDEX, PACK, origin_of, parse_segment
from shardmill.store.tiers import MOST_SMALL, to_merge
from shardmill.store.versions import Version
from shardmill.threads import thread_map

# The results that have a row for every image, so that each night makes them anew.
_OF_ALL_IMAGES = tuple(
    f"cache/{stage}/"
    for stage in ("list", "ingested", "parts", "vectors", "columns", "neighbors", "audit", "select", "write")
)
_SMALL_SEGMENT_BYTES = 8 << 20
_MERGED_AT_ONCE_BYTES = 256 << 20

_Records = dict[tuple[History, str], Record]


def tidy_after(history: History, version: Version) -> int:
    """Call it once a version is the latest and its run has given up its lease. Returns the bytes freed.

    While another run or a gc is at work, it is left to a later night.
    """
    store, record, freed = history.store, history.record(version.version), 0
    # The version is published all the same.
    with contextlib.suppress(ShardmillError, OSError):
        outdated = _outdated(history, version, record) if record else set()
        crowded = _crowded_folders(record) if record and not store.is_local else {}
        if not (outdated or crowded):
            return 0
        with announce(store, "gc") as lease:
            if lease.others("run") or lease.others("gc"):
                return 0
            lasting = _lasting_records(store)
            freed = _delete_results(store, outdated.difference(*(own.uses for own in lasting.values())))
            for folder, used in crowded.items():
                if folder.startswith(f"{ORIGINALS}/"):
                    listed = store.list(folder).items()
                    renew_bundle(store, folder, {path: info for path, info in listed if path.endswith(INDEX)})
                else:
                    _merge_small(store, folder, used, lasting)
    return freed


def _outdated(history: History, version: Version, record: Record) -> set[str]:
    """What only the night before used, where the same recipe appends night after night."""
    if not any(options.get("append") for options in version.outputs.values()):
        return set()
    previous = history.open(version.manifest.get("previous"))
    if not previous or previous.manifest.get("recipe") != version.manifest["recipe"]:
        return set()
    earlier = history.record(previous.version) or record
    return {used for used in {*earlier.uses} - {*record.uses} if used.startswith(_OF_ALL_IMAGES)}


def _crowded_folders(record: Record) -> dict[str, set[str]]:
    """The folders of which a version uses many segments, with their origins. Each is a request a run."""
    folders = defaultdict(set)
    for used in record.uses:
        if parse_segment(used + INDEX):
            folders[used.rpartition("/")[0]].add(origin_of(used))
    return {folder: names for folder, names in folders.items() if len(names) > MOST_SMALL}


def _lasting_records(store: Store) -> _Records:
    """Those of every dataset's latest and pinned versions."""
    names = {path.split("/")[1] for path in store.list(RECORDS) if path.count("/") == 2}
    pins = [path.split("/")[1:] for path in store.list(PINS) if path.count("/") == 2]

    def read(name: str, pinned: str = "") -> tuple[tuple[History, str], Record | None]:
        history = History(store, name)
        return (history, version := pinned or history.latest() or ""), history.record(version)

    found = thread_map(lambda place: read(*place), [*([name] for name in names), *pins], 16)
    return {place: record for place, record in found if record}


def _delete_results(store: Store, folders: set[str]) -> int:
    units = proven_units(store, candidate_units(objects_of(store, folders)))
    objects = {path: info for own in units.values() for path, info in own.items()}
    delete_units(store, objects)
    return sum(info.size for info in objects.values())


def _merge_small(store: Store, path: str, used: set[str], lasting: _Records) -> None:
    objects = {name: info for name, info in store.list(path).items() if name.rpartition("/")[0] == path}
    sizes = {unit: sum(info.size for info in own.values()) for unit, own in candidate_units(objects).items()}
    small = [name for name, size in sizes.items() if size < _SMALL_SEGMENT_BYTES and origin_of(name) in used]
    if len(small) <= MOST_SMALL:
        return
    folder = open_folder(store, objects)
    keys = folder.rows()["key"]
    # A row that a later one has replaced must not come back in a newer segment.
    current = folder.split(first_rows(keys) == np.arange(len(keys)))
    alike = defaultdict(list)
    for name in filter(folder.indexes.__contains__, small):
        alike[folder.indexes[name].schema.remove_metadata()].append(name)
    for names in alike.values():
        own = np.array([sizes[name] for name in names])
        chosen = to_merge(own)
        if old := {names[at] for at in chosen[np.cumsum(own[chosen]) <= _MERGED_AT_ONCE_BYTES]}:
            new = merge(store, {name: folder.indexes[name].filter(current[name]) for name in sorted(old)})
            for (history, version), record in lasting.items():
                if not old.isdisjoint(record.uses):
                    lasting[history, version] = record._replace(uses=sorted({*record.uses, new} - old))
                    history.write_record(version, lasting[history, version])
            delete_units(store, [name + suffix for name in old for suffix in (INDEX, PACK)])
