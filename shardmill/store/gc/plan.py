"""What gc is asked to keep, and what it has decided to free."""

from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa

from shardmill.store.compaction import Folder, open_folder, pack_bytes, used_bytes
from shardmill.store.gc.duplicates import Merge, with_rows
from shardmill.store.objects import Store
from shardmill.store.ownership import Objects
from shardmill.store.segments import INDEX, PACK, origin_of, parse_segment
from shardmill.store.walking import ObjectInfo

DAY = 86_400
DOWNLOADS_DAYS = 30
# Archives and container images often give all files one date long past.
_EARLIEST_REAL_TIME = 1.7e9


@dataclass(frozen=True)
class Policy:
    keep_last: int
    keep_days: float
    # How long the work of a run that never published waits for the next run to take it up.
    unfinished_days: float
    # Only this dataset loses versions and downloads. By default, all do.
    dataset: str | None = None
    downloads_days: float = DOWNLOADS_DAYS
    # Compact the cache only when a version goes, which spares an unchanged run the reading of its indexes.
    quick: bool = False


@dataclass
class Plan:
    """Making it changes nothing in the store."""

    store: Store
    policy: Policy
    now: float
    versions: list[str] = field(default_factory=list)
    files: Objects = field(default_factory=dict)
    records: Objects = field(default_factory=dict)
    # The rows that each compacted segment keeps, and the bytes that this saves, by file.
    rewrites: dict[str, pa.Table] = field(default_factory=dict)
    savings: dict[str, int] = field(default_factory=dict)
    merge: Merge | None = None
    # Folders whose segments the records may know by older names.
    repaired: set[str] = field(default_factory=set)
    # The list of unused downloads, before and after the expired ones go. None leaves it as it is.
    unused: pa.Table | None = None
    still_unused: pa.Table | None = None
    held_bytes: int = 0
    held_until: float | None = None

    def is_abandoned(self, written: float) -> bool:
        """Whether work of this time has waited long enough for a run to publish it."""
        return self.now - written >= self.policy.unfinished_days * DAY

    def open_segments(self, units: dict[str, Objects]) -> Folder:
        """These segments of one folder. What a killed compaction left of them goes."""
        folder = open_folder(self.store, {path: info for own in units.values() for path, info in own.items()})
        for name in folder.replaced:
            self.files |= units[name]
        self.repaired |= {name.rpartition("/")[0] for name in folder.indexes if name != origin_of(name)}
        return folder

    def keep_rows(self, folder: Folder, kept: np.ndarray, units: dict[str, Objects]) -> None:
        """Compact a folder down to these of its rows."""
        moved, heirs = (self.merge.moved, self.merge.heirs) if self.merge else ({}, {})
        for name, stays in folder.split(kept).items():
            if len(stays) and stays.all():
                continue
            index = folder.indexes[name].filter(stays)
            self.repaired.add(name.rpartition("/")[0])
            # A segment whose rows move can't be deleted until they have.
            if not len(index) and heirs.get(name, set()).isdisjoint(moved):
                self.files |= units[name]
                continue
            self.rewrites[name] = with_rows(index, moved[name]) if name in moved else index
            if saved := pack_bytes(index) - used_bytes(index):
                self.savings[name + PACK] = saved
            else:
                self.savings[name + INDEX] = max(1, round(units[name][name + INDEX].size * (~stays).mean()))


def written_at(unit: str, objects: Objects) -> float:
    """When a result or a segment was stored. Compaction renews a segment's files, but not its name's time."""
    if segment := parse_segment(unit + INDEX):
        return min(no_later(segment.written, info) for info in objects.values())
    return max((info.modified for info in objects.values()), default=0.0)


def no_later(claimed: float, file: ObjectInfo | None) -> float:
    """A time that a file gives can't be later than its writing, whatever its writer's clock said."""
    return min(claimed, file.modified) if file and file.modified > _EARLIEST_REAL_TIME else claimed
