"""What a new version may take over from the latest: its intact files, and the parts that they make up.

A file counts as intact while it has the stamp that it had when it was written or checked: its ETag on S3, and
on a disk its ctime, which no edit can set back. Any other file is hashed first. Stamps and parts are cached.
"""

import contextlib
import functools
import json
import uuid
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import pyarrow as pa

from shardmill.errors import DamagedError
from shardmill.store.history import History
from shardmill.store.results import Result, find_result, save_result
from shardmill.store.versions import Entries
from shardmill.store.walking import ObjectInfo, objects_under

# Stands for the files that a writer's `finish` made.
FINISH = ""
_PARTS = "parts.parquet"
_STAMPS = "stamps.parquet"


class WrittenPart(NamedTuple):
    """A part's files, and as Parquet the table that its writer returned."""

    files: Entries
    table: bytes


def save_parts(history: History, version: str, format: str, parts: Mapping[str, WrittenPart]) -> Result:
    """Remember an output's parts, each under the key of all that went into it."""
    columns = {
        "key": list(parts),
        "files": pa.array((json.dumps(part.files) for part in parts.values()), pa.large_string()),
        "table": pa.array((part.table for part in parts.values()), pa.large_binary()),
    }
    return save_result(
        history.store, f"{history.parts_folder(version)}/{format}/all", {_PARTS: pa.table(columns)}
    )


def read_parts(history: History, version: str, format: str) -> dict[str, WrittenPart]:
    rows = _cached_rows(history, f"{history.parts_folder(version)}/{format}/all", _PARTS)
    return {row["key"]: WrittenPart(json.loads(row["files"]), row["table"]) for row in rows}


def files_of(parts: Result) -> Entries:
    """The manifest's entries for an output that `save_parts` stored."""
    texts = parts.table(_PARTS, ["files"])["files"].to_pylist()
    return {name: entry for text in texts for name, entry in json.loads(text).items()}


def _cached_rows(history: History, folder: str, name: str) -> list[dict[str, Any]]:
    if (result := find_result(history.store, folder)) and name in result.hashes:
        with contextlib.suppress(DamagedError):
            return list(result.table(name).to_pylist())
    return []


def stamp_of(info: ObjectInfo) -> str:
    return f"{info.size} {info.modified} {info.etag or info.changed}"


def save_stamps(history: History, version: str, stamps: Mapping[str, str]) -> None:
    folder = f"{history.parts_folder(version)}/stamps"
    save_result(
        history.store, folder, {_STAMPS: pa.table({"file": list(stamps), "stamp": list(stamps.values())})}
    )


def _stamped(history: History, version: str, found: Mapping[str, ObjectInfo]) -> set[str]:
    rows = _cached_rows(history, f"{history.parts_folder(version)}/stamps", _STAMPS)
    return {
        row["file"] for row in rows if row["file"] in found and stamp_of(found[row["file"]]) == row["stamp"]
    }


def _files_in(history: History, version: str) -> dict[str, ObjectInfo]:
    return dict(objects_under(history.store.uri(history.folder(version))))


@contextlib.contextmanager
def keeping_stamps(history: History, version: str) -> Iterator[None]:
    """For a block that deletes other versions: losing a hard link changes a file's ctime too."""
    before = _files_in(history, version) if history.store.is_local else {}
    intact = _stamped(history, version, before) if any(info.links > 1 for info in before.values()) else set()
    yield
    after = _files_in(history, version) if intact else {}
    if any(name in after and after[name].links != before[name].links for name in intact):
        stamps = {
            name: stamp_of(now)
            for name in sorted(intact & after.keys())
            if (now := after[name]) == before[name] or _only_lost_links(before[name], now)
        }
        with contextlib.suppress(OSError):  # the next run hashes the files instead
            save_stamps(history, version, stamps)


def _only_lost_links(before: ObjectInfo, now: ObjectInfo) -> bool:
    return now.links < before.links and now._replace(links=before.links, changed=before.changed) == before


@dataclass(frozen=True)
class Donor:
    """A published version. It is small enough to hand to each task, and each process looks at it once."""

    history: History
    version: str
    # What was seen of the files holds for one run only.
    _visit: str = field(default_factory=lambda: uuid.uuid4().hex)

    def has(self, entry: dict[str, Any]) -> bool:
        return entry["sha256"] in _survey(self).by_hash

    def give(self, name: str, entry: dict[str, Any], path: str) -> bool:
        """Link or copy an intact file with the entry's bytes to a free path of the store, if there is one."""
        seen, store = _survey(self), self.history.store
        own = name if seen.entries.get(name) == entry else seen.by_hash.get(entry["sha256"])
        if own is None or own in seen.damaged or own in seen.refused:
            return False
        source = f"{self.history.folder(self.version)}/{own}"
        try:
            if own in seen.found and (own in seen.intact or store.measure(source) == entry):
                seen.intact.add(own)
                return store.copy(source, path, seen.found[own])
        except FileNotFoundError:
            pass
        except OSError:  # such as a file in Glacier, or a server that can't copy
            seen.refused.add(own)
            return False
        seen.damaged.add(own)
        return False

    def stamped(self) -> set[str]:
        """The files that are known to be intact."""
        return _survey(self).intact

    def damaged(self) -> list[str]:
        """The files that this process asked for, and found missing or changed."""
        return sorted(_survey(self).damaged)

    def bytes_shared(self, entries: Entries) -> int:
        seen = _survey(self)
        good = seen.by_hash.keys() - {seen.entries[name]["sha256"] for name in seen.damaged | seen.refused}
        return sum(entry["bytes"] for entry in entries.values() if entry["sha256"] in good)


class _Survey(NamedTuple):
    entries: Entries
    by_hash: dict[str, str]
    found: dict[str, ObjectInfo]
    intact: set[str]
    damaged: set[str]
    refused: set[str]


@functools.lru_cache(2)
def _survey(donor: Donor) -> _Survey:
    version = donor.history.open(donor.version)
    entries, found = version.files if version else {}, _files_in(donor.history, donor.version)
    by_hash = {entry["sha256"]: name for name, entry in entries.items()}
    return _Survey(entries, by_hash, found, _stamped(donor.history, donor.version, found), set(), set())
