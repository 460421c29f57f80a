"""Downloads that are stored more than once: every key stays, and the bytes stay once."""

from collections import defaultdict
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardmill.errors import DamagedError
from shardmill.store.compaction import Folder, first_rows, pack_bytes, used_bytes
from shardmill.store.history import all_records
from shardmill.store.objects import Store
from shardmill.store.segments import INDEX, origin_of, read_records
from shardmill.store.tables import to_parquet

ORIGINAL = "original"
# A pack is not copied to save less than this share of it.
_WORTH_REWRITING = 0.1


class Merge(NamedTuple):
    """The `rows` can leave their segments once those that are `moved` have joined the newest copy's."""

    rows: np.ndarray
    # Index rows that point at that copy, and the index that they join, by its segment.
    moved: dict[str, pa.Table]
    indexes: dict[str, pa.Table]
    # For each segment that loses rows, the segments that have their bytes.
    heirs: dict[str, set[str]]


def find_duplicates(folder: Folder, rows: pa.Table, kept: np.ndarray) -> Merge:
    """Among the `kept` ones of the folder's `rows`."""
    numbers, newest = np.arange(len(rows)), first_rows(rows["sha256"])
    segments = first_rows(rows["segment"])
    copies = kept & np.asarray(rows["sha256"].is_valid()) & kept[newest] & (segments[newest] != segments)
    if not copies.any():
        return Merge(copies, {}, {}, {})
    keys = first_rows(rows["key"])
    _, firsts, pairs = np.unique(
        keys.astype(np.int64) * len(rows) + newest, return_index=True, return_inverse=True
    )
    # A superseded row can't move: in a newer segment it might take precedence again.
    current, repeated = keys == numbers, firsts[pairs] != numbers
    copies &= current | repeated
    stays = folder.split(kept)
    for name, own in folder.split(copies).items():  # views into `copies`
        index = folder.indexes[name]
        if own.any() and stays[name].all():
            own &= used_bytes(index.filter(~own)) <= (1 - _WORTH_REWRITING) * pack_bytes(index)

    moved, heirs = {}, defaultdict(set)
    for segment in np.unique(segments[newest[copies]]):
        name, own = rows["segment"][segment].as_py(), copies & (segments[newest] == segment)
        if not _is_intact(folder.store, rows.take(np.unique(newest[own]))):
            copies &= ~own
            continue
        for loser in pc.unique(rows["segment"].filter(own)).to_pylist():
            heirs[loser].add(name)
        if (moving := own & current).any():
            table = rows.filter(moving).drop_columns("segment")
            spans = rows[ORIGINAL].take(newest[moving])
            moved[name] = table.set_column(table.column_names.index(ORIGINAL), ORIGINAL, spans)
    return Merge(copies, moved, {name: folder.indexes[name] for name in moved}, dict(heirs))


def _is_intact(store: Store, rows: pa.Table) -> bool:
    try:
        for _ in read_records(store, rows["segment"], rows[ORIGINAL]):
            pass
    except DamagedError:
        return False
    return True


def with_rows(index: pa.Table, added: pa.Table) -> pa.Table:
    return pa.concat_tables([index, added], promote_options="permissive").replace_schema_metadata(
        index.schema.metadata
    )


def merge_duplicates(store: Store, merge: Merge) -> None:
    """Only adds rows and uses, so a kill does no harm."""
    heirs = {origin_of(name): names for name, names in merge.heirs.items()}
    for name, moved in merge.moved.items():
        store.write_durably(name + INDEX, to_parquet(with_rows(merge.indexes[name], moved)))
    for history, version, record in all_records(store) if heirs else ():
        if added := {heir for used in record.uses for heir in heirs.get(origin_of(used), ())} - {
            *record.uses
        }:
            history.write_record(version, record._replace(uses=sorted({*record.uses, *added})))
