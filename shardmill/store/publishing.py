"""Putting files into a version's folder, and putting back the ones that a published version lost."""

from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from shardmill.errors import ShardmillError
from shardmill.store.objects import Store, file_sha256

Entries = dict[str, dict[str, Any]]


@dataclass(frozen=True)
class Target:
    """A version's folder. Once it is published, `repairs` has the recorded hash of each file it lost."""

    store: Store
    folder: str
    repairs: dict[str, str] | None

    def add(self, scratch: Path, prefix: str = "", *, repeatable: bool = True) -> Entries:
        """Store a scratch folder's files, and return the manifest's entries for them.

        Where a file is there already with other bytes, a repeatable one was damaged and is replaced.
        Any other is another run's, and stays.
        """
        made = {
            prefix + path.relative_to(scratch).as_posix(): path
            for path in scratch.rglob("*")
            if path.is_file()
        }
        names = sorted(made)
        with ThreadPoolExecutor(1 if self.store.is_local else 8) as pool:
            return dict(
                zip(names, pool.map(lambda name: self._add(name, made[name], repeatable), names), strict=True)
            )

    def has(self, entries: Entries, sizes: Mapping[str, int]) -> bool:
        """Whether these files need no writing, given the sizes of what the folder holds."""
        if self.repairs is not None:
            return self.repairs.keys().isdisjoint(entries)
        return all(sizes.get(name) == entry["bytes"] for name, entry in entries.items())

    def sizes(self) -> dict[str, int]:
        return {
            path[len(self.folder) + 1 :]: info.size for path, info in self.store.list(self.folder).items()
        }

    def _add(self, name: str, made: Path, repeatable: bool) -> dict[str, Any]:
        path = f"{self.folder}/{name}"
        entry = {"sha256": file_sha256(made), "bytes": made.stat().st_size}
        if self.repairs is not None:
            if name in self.repairs:
                if entry["sha256"] != self.repairs[name]:
                    raise ShardmillError(
                        f"{self.store.uri(path)} is lost, and can't be rebuilt here with its recorded hash; "
                        "restore it from a copy, or delete the version's folder and run again."
                    )
                self.store.write(path, made)
        elif not self.store.create(path, made) and (stored := self.store.measure(path)) != entry:
            if not repeatable:
                return stored
            self.store.write(path, made)
        return entry
