"""Carrying a takedown out, in an order that any kill leaves consistent and the same command finishes."""

from collections.abc import Sequence

from shardmill.errors import InputError, ShardmillError
from shardmill.store import tombstones
from shardmill.store.compaction import compact
from shardmill.store.disk import explain_full_disk
from shardmill.store.history import PACKS
from shardmill.store.leases import announce
from shardmill.store.ownership import delete_units, delete_version
from shardmill.store.tombstones import Tombstones
from shardmill.store.versions import LATEST, MANIFEST, Version
from shardmill.takedown.catalog import Entry
from shardmill.takedown.planning import Plan, plan_takedown
from shardmill.takedown.versions import write_without


def forget(dataset: str, names: Sequence[str], agreed: Plan) -> dict[Entry, Version]:
    """Do what `agreed` says, and return each successor by the version that it replaces."""
    with explain_full_disk(agreed.store.url), announce(agreed.store, "gc") as lease:
        if running := sorted(set(lease.others("run"))) or ["gc"] * bool(lease.others("gc")):
            raise ShardmillError(
                f"A run of {', '.join(running)} is in progress, so nothing was deleted; "
                "forget again when it has ended."
            )
        # Runs went on while the user was being asked.
        plan = plan_takedown(dataset, names)
        if not plan.images.sha256s <= agreed.images.sha256s:
            raise ShardmillError("A run has added copies meanwhile, so nothing was deleted; forget again.")
        successors = _write_successors(plan)
        if plan.new_tombstones != Tombstones():
            tombstones.add(plan.store, plan.new_tombstones)
        for old, new in successors.items():
            _take_over(old, new)
        _inherit_downloads(plan)
        # The versions go last, since they say which results and archives hold the images.
        for folder in plan.segments:
            compact(plan.store, folder, plan.is_forgotten)
        delete_units(plan.store, [*plan.results, *plan.archives])
        reused = {(old.history, new.version) for old, new in successors.items()}
        for entry in (*plan.holding, *plan.unfinished):
            if (entry.history, entry.name) not in reused:
                _delete(entry, successors)
        return successors


def _write_successors(plan: Plan) -> dict[Entry, Version]:
    successors = {}
    for entry in plan.replaced:
        assert entry.version
        try:
            successors[entry] = write_without(
                entry.history, entry.version, plan.holding[entry]["id"].to_pylist()
            )
        except (ShardmillError, FileNotFoundError) as error:
            way_out = "take its pin away" if not entry.is_latest else "publish a version that can be"
            kind = InputError if isinstance(error, InputError) else ShardmillError
            raise kind(
                f"{entry} can't be rebuilt without the image, so nothing was deleted; {way_out}, then "
                f"forget again. The cause: {error}"
            ) from error
    return successors


def _take_over(old: Entry, new: Version) -> None:
    history = old.history
    if old.is_pinned:
        history.store.write(pin := history.pin_path(new.version), b"")
        history.store.flush(
            pin, *(f"{history.folder(new.version)}/{path}" for path in (*new.files, MANIFEST))
        )
    if old.is_latest and not history.advance(new.version) and history.latest() != new.version:
        raise ShardmillError(f"Another run has moved {history.name}'s latest meanwhile; forget again.")


def _inherit_downloads(plan: Plan) -> None:
    """gc gives a download its grace period only while some record names it."""
    for history in {entry.history for entry in plan.holding}:
        records = (history.record(entry.name) for entry in plan.holding if entry.history == history)
        packs = [path for record in records if record for path in record.uses if path.startswith(f"{PACKS}/")]
        if (latest := history.latest()) and (record := history.record(latest)):
            history.write_record(latest, record._replace(uses=sorted({*record.uses, *packs})))


def _delete(entry: Entry, successors: dict[Entry, Version]) -> None:
    history = entry.history
    if entry.is_latest and entry not in successors:
        history.store.delete(history.folder(LATEST))
    history.store.delete(history.pin_path(entry.name))
    # Unlike gc, the manifest goes last: after a kill, it alone may show that the other files are ours.
    if version := history.open(entry.name):
        delete_units(history.store, [f"{history.folder(entry.name)}/{path}" for path in version.files])
    delete_version(history, entry.name)
