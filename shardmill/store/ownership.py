"""Which files shardmill can show that it wrote. Nothing else is ever deleted.

A store may share its folder with anything: `originals`, `cache` and `datasets` are common names.
"""

import contextlib
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping

from shardmill.store.history import DATASETS, RECORDS, History
from shardmill.store.objects import SCRATCH, Store
from shardmill.store.results import MARKER, read_marker
from shardmill.store.segments import INDEX, parse_segment
from shardmill.store.versions import MANIFEST
from shardmill.store.walking import ObjectInfo
from shardmill.threads import thread_map

Objects = dict[str, ObjectInfo]

_VERSION = "[0-9a-f]{16}"
_SCRATCH = re.compile(rf"({SCRATCH}/(?:(?:probe-)?[0-9a-f]{{32}}$|shardmill-[a-z0-9_]{{8}}(?=/)))")
_RESULT_FILE = re.compile(
    rf"((?:cache/[^/]+|originals/files)/[0-9a-f]{{16,64}}(?:/[^/]+){{0,2}})/(?:{MARKER}|[0-9a-f]{{16}}-[^/]+)"
)
# What the built-in formats call their files. It stands in for a manifest that is not there.
_VERSION_FILE = r"""
    dataset\.json | (samples|objects)\.parquet | (neighbors|text_search)\.h5 | report\.html
    | (webdataset|hdf5|lmdb|huggingface|folder|coco|yolo)/(
        _index\.parquet | _info\.json | README\.md | data\.yaml
        | [^/]+-[0-9]{6}\.(tar|h5|lmdb|parquet|jsonl|npy|f32)
        | .+/[0-9a-f]{24}(-[0-9]+)?\.[a-z]+
        | annotations/(instances|captions|person_keypoints)_[^/]+\.json)
    | cifar_bin/[^/]+_data\.bin
    | icgan/[^/]+_(xy|feats_[^/]+)\.hdf5
    | captioning/NAME(\.json | _label\.h5 | _(att|fc)(\.h5|\.lmdb|/[0-9]+\.np[yz]))"""


def candidate_units(objects: Mapping[str, ObjectInfo]) -> dict[str, Objects]:
    """The objects that have names like ours, by what they stay or go with: a result, a segment or scratch."""
    units: dict[str, Objects] = defaultdict(dict)
    for path, info in objects.items():
        if segment := parse_segment(path):
            units[segment.name][path] = info
        elif found := _SCRATCH.match(path) or _RESULT_FILE.fullmatch(path):
            units[found[1]][path] = info
    return dict(units)


def proven_units(store: Store, units: Mapping[str, Objects]) -> dict[str, Objects]:
    """Which candidates are ours. A segment's or scratch file's name is proof, and a result's is not."""

    def prove(unit: str) -> Objects:
        by_name = unit.startswith(f"{SCRATCH}/") or parse_segment(unit + INDEX)
        return units[unit] if by_name else _result_files(store, unit, units[unit])

    proven = thread_map(prove, units, 1 if store.is_local else 16)
    return {unit: own for unit, own in zip(units, proven, strict=True) if own}


def owned_units(store: Store, folder: str) -> dict[str, Objects]:
    """The results, segments and scratch that shardmill wrote under a folder of `cache` or `originals`."""
    return proven_units(store, candidate_units(store.list(folder)))


def _result_files(store: Store, folder: str, objects: Objects) -> Objects:
    """The marker names them. Without one, a file's name must start with the hash of its content."""
    marker, found = f"{folder}/{MARKER}", read_marker(store, folder)

    def is_ours(path: str) -> bool:
        digest, name = path.rpartition("/")[2].split("-", 1)
        if found:
            return name in found[0].hashes
        with contextlib.suppress(FileNotFoundError):
            return bool(store.measure(path)["sha256"].startswith(digest))
        return False

    own = {path: info for path, info in objects.items() if path != marker and is_ours(path)}
    return own | {marker: objects[marker]} if marker in objects and (found or own) else own


def discard_cached(store: Store, uri: str) -> bool:
    """Delete a corrupt cache object. False, and nothing is deleted, if the URI names anything else."""
    path = store.path_of(uri) or ""
    if not path.startswith("cache/"):
        return False
    if not parse_segment(path):
        if not (found := _RESULT_FILE.fullmatch(path)):
            return False
        marker = read_marker(store, found[1])
        if marker is None:
            return True  # the result is a cache miss as it is
        if path not in (f"{found[1]}/{MARKER}", *map(marker[0].path, marker[0].hashes)):
            return path.rpartition("/")[2][17:] in marker[0].hashes  # one that a later run superseded
    store.delete(path)
    return True


def owned_versions(store: Store) -> dict[str, dict[str, Objects]]:
    """The files of each version, finished or not, by dataset. A version that has only a record has none."""
    folders: dict[tuple[str, str], Objects] = defaultdict(dict)
    for path, info in store.list(DATASETS).items():
        if found := re.match(rf"{DATASETS}/([^/]+)/({_VERSION})/", path):
            folders[found[1], found[2]][path] = info
        elif found := re.fullmatch(rf"{DATASETS}/([^/]+)/([^/]+)/{re.escape(MANIFEST)}", path):
            History(store, found[1]).open(
                found[2]
            )  # raises for a newer format, which may name versions otherwise
    for path in store.list(RECORDS):
        if found := re.fullmatch(rf"{RECORDS}/([^/]+)/({_VERSION})\.json", path):
            folders.setdefault((found[1], found[2]), {})
    datasets: dict[str, dict[str, Objects]] = defaultdict(dict)
    for (name, version), objects in folders.items():
        if (own := _version_files(History(store, name), version, objects)) is not None:
            datasets[name][version] = own
    return dict(datasets)


def _version_files(history: History, version: str, objects: Objects) -> Objects | None:
    """None when nothing shows that shardmill ever began this version."""
    store, start = history.store, len(history.folder(version)) + 1
    if published := history.open(version):
        if published.version != version:  # a user's copy
            return None
        names = {MANIFEST, *published.files}
        return {path: info for path, info in objects.items() if path[start:] in names}
    parts = owned_units(store, history.parts_folder(version))
    if not (parts or history.record(version)):
        return None
    markers = filter(None, (read_marker(store, part) for part in parts))
    names = {name for result, _ in markers for name in result.summary.get("files", ())}
    pattern = re.compile(_VERSION_FILE.replace("NAME", re.escape(history.name)), re.VERBOSE)
    return {
        path: info
        for path, info in objects.items()
        if path[start:] in names or pattern.fullmatch(path[start:])
    }


def delete_units(store: Store, paths: Iterable[str]) -> None:
    """Markers go first: without one the rest is invisible, so a kill leaves nothing half there."""
    paths = list(paths)
    markers = {path for path in paths if path.endswith((f"/{MANIFEST}", f"/{MARKER}", INDEX))}
    store.delete(*markers)
    store.delete(*(path for path in paths if path not in markers))
    # The two top levels stay, because other runs may be about to write there.
    store.remove_emptied_folders(paths, keep_levels=2)


def delete_version(history: History, version: str) -> None:
    """The record goes last, since it lets gc finish the job after a kill."""
    store = history.store
    delete_units(store, _version_files(history, version, store.list(history.folder(version))) or ())
    store.delete(history.unannounced_path(version), history.record_path(version))
