"""What goes of the cache: results and segments that no version uses, and the rows of images that none has."""

from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from shardmill.store.gc.plan import Plan, written_at
from shardmill.store.gc.usage import Usage, in_segments, needed_rows, uses_of
from shardmill.store.objects import SCRATCH
from shardmill.store.ownership import Objects, candidate_units, proven_units
from shardmill.store.segments import INDEX, origin_of, parse_segment

# It spares the lease that a starting run is writing.
_SCRATCH_SECONDS = 3600


def choose_cache(plan: Plan, kept: list[Usage], released: list[Usage]) -> None:
    """What a deleted version used goes at once. What no version used waits for a run to take it up."""
    needed, freed = uses_of(kept), uses_of(released)
    unused: dict[str, Objects] = {}
    folders: dict[str, dict[str, Objects]] = defaultdict(dict)
    for unit, objects in candidate_units(plan.store.list("cache")).items():
        owners, written = set(_lineage(origin_of(unit))), written_at(unit, objects)
        is_old = plan.now - written >= _SCRATCH_SECONDS if SCRATCH in owners else plan.is_abandoned(written)
        if needed.isdisjoint(owners) and (owners & freed or is_old):
            unused[unit] = objects
        elif parse_segment(unit + INDEX):
            folders[unit.rpartition("/")[0]][unit] = objects
    for objects in proven_units(plan.store, unused).values():
        plan.files |= objects
    for path, units in folders.items() if released or not plan.policy.quick else ():
        # Vectors are keyed by their image's hash.
        _choose_rows(plan, units, "key" if path.startswith("cache/embed/") else "sha256", kept, released)


def _choose_rows(
    plan: Plan, units: dict[str, Objects], column: str, kept: list[Usage], released: list[Usage]
) -> None:
    """Rows that name no image in `column` stay or go with their segment."""
    folder = plan.open_segments(units)
    if column not in (rows := folder.rows()).column_names:
        return
    hashes, segments = rows[column], rows["segment"]
    if (dead := np.asarray(hashes.is_valid(), bool) & ~needed_rows(kept, hashes, segments)).any():
        old = {origin_of(name) for name, own in units.items() if plan.is_abandoned(written_at(name, own))}
        dead &= needed_rows(released, hashes, segments) | in_segments(segments, old)
        plan.keep_rows(folder, ~dead, units)


def _lineage(path: str) -> Iterator[str]:
    while "/" in path:
        yield path
        path = path.rsplit("/", 1)[0]
