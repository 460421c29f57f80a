"""What goes of the downloads: those whose grace period is over, and further copies of the same bytes."""

import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardmill.store.compaction import Folder, used_bytes
from shardmill.store.gc.duplicates import ORIGINAL, find_duplicates
from shardmill.store.gc.grace import DOWNLOADS, Grace, apply_grace
from shardmill.store.gc.plan import Plan, written_at
from shardmill.store.gc.usage import Usage, in_segments, is_among, needed_rows, uses_of
from shardmill.store.history import PACKS, PACKS_FORMAT
from shardmill.store.objects import Store
from shardmill.store.ownership import Objects, candidate_units, proven_units
from shardmill.store.results import MARKER, read_marker
from shardmill.store.segments import SPAN, origin_of
from shardmill.store.versions import newer_format

_COLUMNS = pa.schema([*((name, pa.string()) for name in ("key", "sha256", "resized_from")), (ORIGINAL, SPAN)])


def refuse_newer_packs(store: Store, originals: Objects) -> None:
    """Datasets share the originals, and only the release that wrote a version knows which ones it needs."""
    for path in originals:
        if (pack := re.fullmatch(rf"{PACKS}/([0-9]+)/[^/]+\.pack", path)) and int(pack[1]) > PACKS_FORMAT:
            raise newer_format(store.uri(f"{PACKS}/{pack[1]}"), int(pack[1]), PACKS_FORMAT)


def choose_downloads(plan: Plan, originals: Objects, kept: list[Usage], released: list[Usage]) -> None:
    """An image is needed by its content, whatever URL it is stored under."""
    units, used = candidate_units(originals), uses_of(kept)
    folder = plan.open_segments(
        {unit: own for unit, own in units.items() if unit.startswith(f"{PACKS}/{PACKS_FORMAT}/")}
    )
    rows = pa.concat_tables([_COLUMNS.empty_table(), folder.rows()], promote_options="permissive")
    stored = np.asarray(rows["sha256"].is_valid(), bool)
    downloaders = [usage for usage in kept if any(path.startswith(PACKS) for path in usage.uses)]
    needed = _with_larger(rows, stored & needed_rows(downloaders, rows["sha256"], rows["segment"]))
    times = np.array([written_at(name, units[name]) for name in folder.indexes], float)
    fetched = times.repeat(np.array([len(index) for index in folder.indexes.values()], int))
    images = pa.table([rows["sha256"], rows["segment"], fetched], schema=DOWNLOADS).filter(stored & ~needed)

    files = _unused_files(
        plan.store, {unit: own for unit, own in units.items() if not unit.startswith(PACKS)}, used
    )
    files |= {name: units[name] for name in folder.corrupt if origin_of(name) not in used}
    places = [item if item in units else item.rpartition("/")[0] for item in files]
    listed = pa.table(
        [list(files), places, [written_at(place, units[place]) for place in places]], schema=DOWNLOADS
    )

    grace = apply_grace(plan, pa.concat_tables([images, listed]), [*kept, *released])
    stay, held = (is_among(listed["item"], items) for items in grace)
    for objects, stays, is_held in zip(files.values(), stay, held, strict=True):
        plan.files |= {} if stays else objects
        plan.held_bytes += sum(info.size for info in objects.values()) if is_held else 0

    # A failure keeps its URL from being tried again, and an opted-out original from being used.
    old = {
        origin_of(name) for name, time in zip(folder.indexes, times, strict=True) if plan.is_abandoned(time)
    }
    abandoned = in_segments(rows["segment"], (old | uses_of(released)) - used)
    failures = ~stored & (~abandoned | is_among(rows["key"], rows["key"].filter(stored)))
    remaining = failures | _with_larger(rows, needed | is_among(rows["sha256"], grace.spared))
    # No pack is copied just to be rid of a failure.
    remaining |= ~stored & is_among(rows["segment"], pc.unique(rows["segment"].filter(remaining)))
    if (merge := find_duplicates(folder, rows, remaining)).heirs:
        plan.merge, remaining = merge, remaining & ~merge.rows
    plan.keep_rows(folder, remaining, units)
    plan.held_bytes += _held_bytes(folder, rows, remaining, needed, grace)


def _with_larger(rows: pa.Table, kept: np.ndarray) -> np.ndarray:
    """These rows, and the originals that they were resized from, which no URL may give again."""
    while (more := is_among(rows["sha256"], rows["resized_from"].filter(kept).drop_null()) & ~kept).any():
        kept = kept | more
    return kept


def _unused_files(store: Store, units: dict[str, Objects], used: set[str]) -> dict[str, Objects]:
    """Fetched tables and archives that no version uses, and the earlier contents of changed ones."""
    unused = {}
    suspects = {unit: own for unit, own in units.items() if unit not in used or len(own) > 2}
    for unit, own in proven_units(store, suspects).items():
        if unit not in used:
            unused[unit] = own
        elif marker := read_marker(store, unit):
            current = {f"{unit}/{MARKER}", *map(marker[0].path, marker[0].hashes)}
            unused |= {path: {path: info} for path, info in own.items() if path not in current}
    return unused


def _held_bytes(
    folder: Folder, rows: pa.Table, remaining: np.ndarray, needed: np.ndarray, grace: Grace
) -> int:
    held = remaining & ~needed & _with_larger(rows, is_among(rows["sha256"], grace.held))
    return sum(
        used_bytes(folder.indexes[name].filter(own)) for name, own in folder.split(held).items() if own.any()
    )
