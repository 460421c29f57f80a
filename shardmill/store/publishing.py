"""Putting files into a version's folder, and putting back the ones that a published version lost."""

from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pyarrow as pa

from shardmill.errors import DamagedError, ShardmillError
from shardmill.store.objects import Store, file_sha256
from shardmill.store.tables import from_parquet
from shardmill.store.versions import MANIFEST, parse_manifest
from shardmill.store.walking import objects_under

Entries = dict[str, dict[str, Any]]


@dataclass(frozen=True)
class Target:
    """A version's folder. Once it is published, `repairs` has the recorded hash of each file it lost."""

    store: Store
    folder: str
    repairs: dict[str, str] | None

    def add(self, scratch: Path, prefix: str = "") -> Entries:
        """Store a scratch folder's files where they are absent, and return the manifest's entries.

        An output's files, under its `prefix`, always come out the same. The files that describe the version
        hold scores and locations, so another run's may differ and be just as good.
        """
        made = sorted(objects_under(str(scratch)))
        with ThreadPoolExecutor(8) as pool:
            each = map if self.store.is_local else pool.map
            entries = each(
                lambda found: self._add(prefix + found[0], scratch / found[0], found[1].size), made
            )
            return {prefix + name: entry for (name, _), entry in zip(made, entries, strict=True)}

    def has(self, entries: Entries, sizes: Mapping[str, int]) -> bool:
        """Whether these files need no writing, given the sizes of what the folder holds."""
        if self.repairs is not None:
            return self.repairs.keys().isdisjoint(entries)
        return all(sizes.get(name) == entry["bytes"] for name, entry in entries.items())

    def sizes(self) -> dict[str, int]:
        return {path: info.size for path, info in objects_under(self.store.uri(self.folder))}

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
        elif not self.store.create(path, made) and (stored := self.store.measure(path)) != entry:
            if describes_version(name) and self._is_complete(path, stored["bytes"], entry["bytes"]):
                return stored
            if self._is_published():
                raise DamagedError(self.store.url, f"got {self.folder} from another run meanwhile")
            self.store.write(path, made)
        return entry

    def _is_complete(self, path: str, size: int, our_size: int) -> bool:
        if path.endswith(".html"):
            return (self.store.read(path) or b"").rstrip().endswith(b"</html>")
        if not path.endswith(".parquet"):
            return size == our_size
        try:
            from_parquet(self.store.read(path) or b"")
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
