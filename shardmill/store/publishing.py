"""Putting files into a version's folder, and putting back the ones that a published version lost."""

import itertools
from collections.abc import Collection, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import pyarrow as pa

from shardmill.errors import DamagedError, ShardmillError
from shardmill.store import disk, files
from shardmill.store.carrying import Donor, stamp_of
from shardmill.store.objects import Store, file_sha256
from shardmill.store.tables import from_parquet
from shardmill.store.versions import MANIFEST, Entries, parse_manifest
from shardmill.store.walking import ObjectInfo, objects_under
from shardmill.threads import thread_map

_CARRIED_AT_ONCE = 16


@dataclass(frozen=True)
class Target:
    """A version's folder. Once it is published, `repairs` has the recorded hash of each file it lost.

    A file that the `donor` has is linked or copied from there. `refresh` replaces even intact files.
    """

    store: Store
    folder: str
    repairs: dict[str, str] | None
    donor: Donor | None = None
    refresh: bool = False

    def add(self, scratch: Path, prefix: str = "") -> Entries:
        """Store a scratch folder's files where they are absent, and return the manifest's entries.

        An output's files, under its `prefix`, always come out the same. The files that describe the version
        hold scores and locations, so another run's may differ and be just as good.
        """
        made = sorted(objects_under(str(scratch)))
        # A copy on S3 would replace what another run has published.
        target = replace(self, donor=None) if self.donor and self._is_published() else self
        with ThreadPoolExecutor(8) as pool:
            each = map if self.store.is_local else pool.map
            entries = each(
                lambda found: target._add(prefix + found[0], scratch / found[0], found[1].size), made
            )
            return {prefix + name: entry for (name, _), entry in zip(made, entries, strict=True)}

    def carry(self, entries: Entries) -> set[str]:
        """Take files over from the donor without making them. Returns those that are in place now."""
        if not (entries and (donor := self.donor)):
            return set()
        # On S3, copying again costs less than reading what a stopped run left.
        present = self.found() if self.store.is_local or self._is_published() else {}
        stamped = donor.stamped()

        def take(name: str) -> bool:
            path = f"{self.folder}/{name}"
            if name in present:
                return self.store.measure(path) == entries[name]
            return donor.give(name, entries[name], path)

        # Linking takes less than handing it to a thread.
        quick = entries.keys() & stamped - present.keys() if self.store.is_local else set()
        slow = [name for name in entries if name not in quick]
        return {*filter(take, quick), *itertools.compress(slow, thread_map(take, slow, _CARRIED_AT_ONCE))}

    def has(self, entries: Entries, sizes: Mapping[str, int]) -> bool:
        """Whether these files need no writing, given the sizes of what the folder holds."""
        if self.repairs is not None:
            return self.repairs.keys().isdisjoint(entries)
        return all(sizes.get(name) == entry["bytes"] for name, entry in entries.items())

    def still_has(self, entries: Entries, found: Mapping[str, ObjectInfo]) -> bool:
        """Like `has`, for an earlier run's files. A linked one may have been edited under its other name."""
        own = {name: found[name] for name in entries if name in found}
        linked = [name for name, info in own.items() if info.links > 1 and self.repairs is None]
        return self.has(entries, {name: info.size for name, info in own.items()}) and all(
            self.store.measure(f"{self.folder}/{name}") == entries[name] for name in linked
        )

    def sizes(self) -> dict[str, int]:
        return {path: info.size for path, info in self.found().items()}

    def found(self) -> dict[str, ObjectInfo]:
        return dict(objects_under(self.store.uri(self.folder)))

    def stamps(self, names: Collection[str]) -> dict[str, str]:
        """For files that were just written or checked."""
        return {name: stamp_of(info) for name, info in self.found().items() if name in names} if names else {}

    def _add(self, name: str, made: Path, size: int) -> dict[str, Any]:
        path = f"{self.folder}/{name}"
        entry: dict[str, Any] = {"sha256": file_sha256(made), "bytes": size}
        if self.repairs is not None:
            if name in self.repairs:
                if entry["sha256"] != self.repairs[name] and not describes_version(name):
                    raise ShardmillError(
                        f"{self.store.uri(path)} is lost, and can't be rebuilt here with its recorded hash; "
                        "restore it from a copy, or delete the version's folder and run again."
                    )
                self.store.write(path, made)
                self.store.flush(path)
            elif self.refresh and not describes_version(name) and self.store.measure(path) == entry:
                # First, so that no power cut takes a good file.
                disk.flush([str(made)])
                self.store.write(path, made)
        elif not (self._takes_over(name, entry) or self.store.create(path, made)):
            if (stored := self.store.measure(path)) == entry and not self.refresh:
                return entry
            if describes_version(name) and self._is_complete(path):
                return stored
            if stored != entry and self._is_published():
                raise DamagedError(self.store.url, f"got {self.folder} from another run meanwhile")
            self.store.write(path, made)
        return entry

    def _takes_over(self, name: str, entry: dict[str, Any]) -> bool:
        if not (self.donor and self.donor.has(entry)):
            return False
        path = f"{self.folder}/{name}"
        is_anothers = describes_version(name) and files.exists(self.store.uri(path))
        return not is_anothers and self.donor.give(name, entry, path)

    def _is_complete(self, path: str) -> bool:
        if path.endswith(".html"):
            return (self.store.read(path) or b"").rstrip().endswith(b"</html>")
        try:
            if path.endswith(".parquet"):
                from_parquet(self.store.read(path) or b"")
            else:
                from shardmill.store.hdf5 import open_hdf5

                # HDF5 refuses a file that is shorter than its header says.
                with files.local_copy(self.store.uri(path)) as copy:
                    open_hdf5(copy, "r").close()
        except (pa.ArrowException, OSError):
            return False
        return True

    def _is_published(self) -> bool:
        try:
            parse_manifest(self.store.read(f"{self.folder}/{MANIFEST}") or b"", self.folder)
        except DamagedError:
            return False
        return True


def describes_version(name: str) -> bool:
    """Whether a file is one of those beside the manifest, rather than part of an output."""
    return "/" not in name
