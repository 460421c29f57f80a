"""The grace period of downloads: since when each has been unused, remembered after its versions are gone."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardmill.store.gc.plan import DAY, DOWNLOADS_DAYS, Plan, no_later
from shardmill.store.gc.usage import Usage, in_segments, is_among
from shardmill.store.history import RECORDS
from shardmill.store.objects import Store
from shardmill.store.tables import from_parquet, to_parquet

_UNUSED = f"{RECORDS}/.unused-downloads.parquet"
# An `item` is an image's SHA-256, or the path of a fetched table or archive.
_SCHEMA = pa.schema([("item", pa.string()), ("dataset", pa.string()), ("since", pa.float64())])
# Unused downloads, each with the segment or result that holds it.
DOWNLOADS = pa.schema([("item", pa.string()), ("unit", pa.string()), ("fetched", pa.float64())])
# The dataset of a download that no published version is known to have used.
_UNPUBLISHED = ""


class Grace(NamedTuple):
    """The items that must stay, and those of them that only this policy's grace period keeps."""

    spared: pa.ChunkedArray
    held: pa.ChunkedArray


def apply_grace(plan: Plan, downloads: pa.Table, usages: Sequence[Usage]) -> Grace:
    policy, remembered = plan.policy, read_unused(plan.store)
    if len(remembered):
        written = no_later(np.inf, plan.store.list(RECORDS).get(_UNUSED))
        remembered = remembered.set_column(2, "since", pc.min_element_wise(remembered["since"], written))
    unused = _unused_since(downloads, usages, remembered)
    items, datasets, age = unused["item"], unused["dataset"], plan.now - unused["since"].to_numpy()
    unpublished = np.asarray(pc.equal(datasets, _UNPUBLISHED), bool)
    protected = unpublished & (age < policy.unfinished_days * DAY)
    if policy.dataset is not None:
        # One dataset's policy must not cut short another's, and unpublished downloads may be anyone's.
        theirs = np.asarray(pc.not_equal(datasets, policy.dataset), bool)
        protected |= np.where(unpublished, age < DOWNLOADS_DAYS * DAY, theirs)
    # With no grace at all, a clock that is a little ahead holds nothing back.
    held = (age.clip(0) < policy.downloads_days * DAY) & ~is_among(items, items.filter(protected))
    grace = Grace(items.filter(protected | held), items.filter(held))
    plan.unused = unused.filter(~unpublished)
    plan.still_unused = plan.unused.filter(is_among(plan.unused["item"], grace.spared))
    plan.held_until = plan.now - age[held].min() + policy.downloads_days * DAY if held.any() else None
    return grace


def read_unused(store: Store) -> pa.Table:
    """If the list is lost, grace periods start again."""
    try:
        return from_parquet(store.read(_UNUSED) or b"", _SCHEMA.names).cast(_SCHEMA).drop_null()
    except (pa.ArrowException, OSError, ValueError):
        return _SCHEMA.empty_table()


def write_unused(store: Store, unused: pa.Table) -> None:
    if len(unused):
        store.write_durably(_UNUSED, to_parquet(unused))
    else:
        store.delete(_UNUSED)


def _unused_since(downloads: pa.Table, usages: Sequence[Usage], remembered: pa.Table) -> pa.Table:
    """When each dataset last used each of the downloads."""
    items = pc.unique(downloads["item"])
    places = np.asarray(pc.index_in(downloads["item"], value_set=items), np.intp)
    fetched, never = np.zeros(len(items)), np.full(len(items), -np.inf)
    np.maximum.at(fetched, places, downloads["fetched"].to_numpy())
    since: dict[str, np.ndarray] = defaultdict(lambda: never)
    for dataset in pc.unique(remembered["dataset"]).to_pylist():
        own = remembered.filter(pc.equal(remembered["dataset"], dataset))
        since[dataset] = own["since"].take(pc.index_in(items, own["item"])).fill_null(-np.inf).to_numpy()

    def stored_in(usage: Usage) -> np.ndarray:
        return np.bincount(places[in_segments(downloads["unit"], usage.uses)], minlength=len(items)) > 0

    def note(usage: Usage, used: np.ndarray) -> None:
        times = np.where(used, np.maximum(usage.until, fetched), never)
        since[usage.dataset] = np.maximum(since[usage.dataset], times)

    def latest() -> np.ndarray:
        return np.maximum.reduce([never, *since.values()])

    for usage in (usage for usage in usages if not usage.kept):
        if usage.hashes is None:
            note(usage, stored_in(usage))
        else:
            note(usage, is_among(items, usage.hashes) | is_among(items, pa.array(usage.uses, pa.string())))
    # Versions that are gone without a trace may have used the rest, no later than those that share its pack.
    unknown = latest() == never
    for usage in usages if unknown.any() else ():
        note(usage, unknown & stored_in(usage))
    since[_UNPUBLISHED] = np.where(fetched > latest(), fetched, never)
    tables = [
        pa.table([items, pa.repeat(dataset, len(items)), times], schema=_SCHEMA).filter(times > never)
        for dataset, times in sorted(since.items())
    ]
    return pa.concat_tables(tables)
