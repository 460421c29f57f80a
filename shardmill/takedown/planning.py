"""What a takedown would delete and publish. Nothing here writes."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from shardmill.errors import InputError
from shardmill.samples.codes import equals, places
from shardmill.store import files, tombstones
from shardmill.store.compaction import Compacted, compact, segment_folders
from shardmill.store.history import DATASETS, RECORDS, History
from shardmill.store.objects import Store
from shardmill.store.tombstones import Tombstones
from shardmill.store.urls import url_keys
from shardmill.store.versions import LATEST, MANIFEST, open_version
from shardmill.store.walking import ObjectInfo
from shardmill.takedown import copies, results
from shardmill.takedown.catalog import Catalog, Entry
from shardmill.takedown.matching import Images, add_copies, find_named, name_key

_IN_A_STORE = re.compile(
    rf"(.*)/{DATASETS}/([^/]+)(?:/(?:{LATEST}|[0-9a-f]{{16}}(?:/{re.escape(MANIFEST)})?))?"
).fullmatch


@dataclass(frozen=True)
class Plan:
    store: Store
    # All that the store must be without, earlier takedowns included, so that one that was killed is finished.
    images: Images
    new_tombstones: Tombstones
    # Each version that holds one of the images, with those rows of its table.
    holding: dict[Entry, pa.Table]
    # Those of them that get a successor: the latest and the pinned, unless they keep nothing else.
    replaced: list[Entry]
    # What runs that never published left. Nothing says what they hold.
    unfinished: list[Entry]
    segments: dict[str, Compacted]
    results: dict[str, ObjectInfo]
    archives: dict[str, ObjectInfo]

    def is_forgotten(self, rows: pa.Table) -> pa.Array:
        """Which rows of any segment's index go. Their image's hash is their `sha256` or their `key`."""
        values = [*self.images.sha256s, *self.images.keys]
        columns = {"key", "sha256"}.intersection(rows.column_names)
        return pa.array(np.any([places(rows[name], values) >= 0 for name in columns], axis=0))


def open_history(dataset: str) -> History:
    """From the path alone, because a takedown may have deleted the version that it names."""
    uri = files.absolute(dataset)
    for spelling in (uri, os.path.realpath(uri) if files.is_local(uri) else uri):
        if found := _IN_A_STORE(spelling):
            history = History(Store(found[1]), found[2])
            marks = (history.folder(LATEST), f"{RECORDS}/{history.name}", tombstones.FOLDER)
            if any(files.exists(history.store.uri(path)) for path in marks):
                return history
    raise InputError(
        f"{open_version(uri).uri} is a copy outside any store; forget the image in "
        "<store>/datasets/<name>, then export that again."
    )


def plan_takedown(dataset: str, names: Sequence[str]) -> Plan:
    """`names` are ids, paths, URLs and SHA-256s. Raises InputError if one of them matches nothing."""
    if not names or not all(name.strip() for name in names):
        raise InputError("Name each image to forget by its id, path, URL or SHA-256.")
    history = open_history(dataset)
    store = history.store
    catalog, earlier = Catalog(store), tombstones.load(store)
    images = find_named(catalog, history.name, names, earlier)
    images.sha256s |= earlier.sha256s
    new = _with_copies(catalog, images, earlier)
    keys = {*images.keys, *url_keys(pa.array(images.urls, pa.string())).to_pylist()}
    keys |= {name_key(history.name, name) for name in names}
    new = replace(new, url_keys=frozenset(keys - earlier.url_keys))

    rows = {entry: images.rows_in(catalog, entry.version) for entry in catalog.entries if entry.version}
    holding = {entry: found for entry, found in rows.items() if len(found)}
    plan = Plan(
        store,
        images,
        new,
        holding,
        replaced=[entry for entry, found in holding.items() if _gets_a_successor(catalog, entry, found)],
        unfinished=[entry for entry in catalog.entries if not entry.version],
        segments={},
        results=results.cached_results(store, rows.keys() - holding.keys(), holding),
        archives=results.archives(
            store, {entry: set(found["source"].to_pylist()) for entry, found in holding.items()}
        ),
    )
    for folder in segment_folders(store):
        if any(found := compact(store, folder, plan.is_forgotten, delete=False)):
            plan.segments[folder] = found
    return plan


def _with_copies(catalog: Catalog, images: Images, earlier: Tombstones) -> Tombstones:
    """Add every copy to `images`, and return tombstones for those that have none yet."""
    add_copies(catalog, images)
    new = images.sha256s - earlier.sha256s
    images.sha256s |= copies.hashes_in_outputs(catalog, new)
    own = tuple(found for _, found in copies.fingerprints_of(catalog, new))
    # A copy's fingerprint is not taken, so that small differences can't add up along a chain.
    images.sha256s |= copies.same_pictures(catalog, own, images.sha256s)
    add_copies(catalog, images)
    return Tombstones(frozenset(images.sha256s - earlier.sha256s), fingerprints=own)


def _gets_a_successor(catalog: Catalog, entry: Entry, rows: pa.Table) -> bool:
    if not (entry.version and (entry.is_latest or entry.is_pinned)):
        return False
    return bool(
        equals(rows["status"], "kept").sum() < equals(catalog.rows(entry.version)["status"], "kept").sum()
    )
