"""Making a plan of what to free, and carrying it out."""

import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

import pyarrow as pa

from shardmill.errors import InputError
from shardmill.store import files
from shardmill.store.compaction import repair_records, rewrite, used_bytes
from shardmill.store.disk import no_space_error
from shardmill.store.gc import grace
from shardmill.store.gc.cache import choose_cache
from shardmill.store.gc.downloads import choose_downloads, refuse_newer_packs
from shardmill.store.gc.duplicates import merge_duplicates
from shardmill.store.gc.plan import Plan, Policy
from shardmill.store.gc.versions import choose_versions
from shardmill.store.history import DATASETS, ORIGINALS, RECORDS
from shardmill.store.leases import announce
from shardmill.store.objects import SCRATCH, Store
from shardmill.store.ownership import delete_units
from shardmill.store.segments import INDEX, PACK
from shardmill.store.walking import freed_bytes

_LAST_PRINTABLE_TIME = 2**37


@dataclass
class Garbage:
    """What can go, or went. `versions` are named dataset/version, and `running` flows held gc back."""

    versions: list[str]
    running: list[str]
    # The bytes of each deleted file, and those cut from each compacted pack.
    sizes: dict[str, int]
    # Downloads that only their grace period keeps, and when the last of them can go.
    held_bytes: int
    held_until: float | None
    # Bytes that stay in packs because the disk had no room to rewrite them.
    postponed: dict[str, int] = field(default_factory=dict)

    def last_held_day(self) -> str | None:
        if not (self.held_bytes and self.held_until):
            return None
        return time.strftime("%Y-%m-%d", time.localtime(min(self.held_until, _LAST_PRINTABLE_TIME)))

    def bytes_under(self, folder: str) -> int:
        return sum(size for path, size in self.sizes.items() if path.startswith(f"{folder}/"))

    def bytes_by_folder(self) -> dict[str, int]:
        folders = [*(f"{DATASETS}/{version}" for version in self.versions), "cache", ORIGINALS, RECORDS]
        return {folder: size for folder in folders if (size := self.bytes_under(folder))}


def check_store(store: Store, dataset: str | None) -> None:
    if not any(files.exists(store.uri(path)) for path in (RECORDS, "cache/list", f"{ORIGINALS}/packs")):
        raise InputError(f"{store.url} is not a shardmill store; name one with --store.")
    if dataset is not None and ("/" in dataset or not files.exists(store.uri(f"{RECORDS}/{dataset}"))):
        raise InputError(f"{store.url} has no dataset {dataset!r}; give --dataset a recipe's name.")


def collect(store: Store, policy: Policy, *, delete: bool) -> Garbage:
    """Find the garbage and, with `delete`, free it. Runs that start meanwhile wait."""
    with announce(store, "gc") as lease:
        running = sorted(set(lease.others("run")))
        plan = _plan(store, policy, running)
        sizes = freed_bytes(plan.files | plan.records) | plan.savings
        garbage = Garbage(plan.versions, running, sizes, plan.held_bytes, plan.held_until)
        if delete:
            _free(store, plan, garbage)
        return garbage


def _plan(store: Store, policy: Policy, running: list[str]) -> Plan:
    plan, originals = Plan(store, policy, time.time()), store.list(ORIGINALS)
    refuse_newer_packs(store, originals)
    usages = choose_versions(plan, running)
    kept, released = ([usage for usage in usages if usage.kept == wanted] for wanted in (True, False))
    if not running:
        choose_cache(plan, kept, released)
        if not any(usage.lacks_record for usage in kept):
            choose_downloads(plan, originals, kept, released)
    return plan


def _free(store: Store, plan: Plan, garbage: Garbage) -> None:
    """Whatever needs room is tried again, or left to the next gc, so that a full disk stops no deletion."""
    stored = grace.read_unused(store)

    def remember(unused: pa.Table | None) -> None:
        nonlocal stored
        if unused is not None and not unused.equals(stored):
            grace.write_unused(store, unused)
            stored = unused

    _if_room(remember, plan.unused)
    delete_units(store, plan.files)
    # Until the grace periods are stored, the records of the deleted versions stand in for them.
    if _if_room(remember, plan.unused):
        delete_units(store, plan.records)
    else:
        garbage.sizes = {path: size for path, size in garbage.sizes.items() if path not in plan.records}
    for name in _compact(store, plan):
        path = name + PACK if name + PACK in plan.savings else name + INDEX
        garbage.postponed[path] = garbage.sizes.pop(path)
    _if_room(repair_records, store, *plan.repaired)
    if not garbage.postponed:
        _if_room(remember, plan.still_unused)
    if not garbage.running:
        emptied = (path for path in garbage.sizes if not path.startswith(f"{SCRATCH}/"))
        store.remove_emptied_folders(emptied, keep_levels=1)


def _compact(store: Store, plan: Plan) -> list[str]:
    """The smallest first, since each makes room for the next. Returns the segments that found none."""
    merged = plan.merge.moved.keys() | plan.merge.heirs.keys() if plan.merge else set()

    def rewrite_all(names: Iterable[str]) -> list[str]:
        by_size = sorted(names, key=lambda name: used_bytes(plan.rewrites[name]))
        return [name for name in by_size if not _if_room(rewrite, store, name, plan.rewrites[name])]

    postponed, waiting = rewrite_all(plan.rewrites.keys() - merged), plan.rewrites.keys() & merged
    if plan.merge and not _if_room(merge_duplicates, store, plan.merge):
        return [*postponed, *waiting]
    return rewrite_all([*postponed, *waiting])


def _if_room(action: Callable[..., None], *arguments: object) -> bool:
    try:
        action(*arguments)
    except OSError as error:
        if no_space_error(error) is None:
            raise
        return False
    return True
