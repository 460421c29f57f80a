"""What differs between the kept samples of two versions."""

from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardmill.samples.codes import equals, places

# What `compare` needs of samples.parquet.
COMPARED_COLUMNS = ["id", "source", "sha256", "split", "label", "labels", "status", "reason"]


class Changes(NamedTuple):
    """Each table has `id`, `source`, `split` and `label`, then the columns named below.

    Several labels are joined by commas. One sample can be relabeled, moved and changed at once.
    """

    added: pa.Table  # old_status: null when it was not listed
    removed: pa.Table  # status and reason in the new version: null when it is no longer listed
    relabeled: pa.Table  # old_label
    moved: pa.Table  # old_split
    changed: pa.Table  # old_sha256, sha256


def compare(old: pa.Table, new: pa.Table) -> Changes:
    """Match two sample tables by id. Only samples that either version keeps count."""
    old, new = _comparable(old), _comparable(new)
    shown = ["id", "source", "split", "label"]
    # Each row's number in the other table, or −1. Only rows that changed are copied whole.
    before, after = places(new["id"], old["id"]), np.full(len(old), -1)
    after[before[before >= 0]] = np.flatnonzero(before >= 0)
    was_kept, is_kept = (np.append(equals(table["status"], "kept"), False) for table in (old, new))
    stayed = is_kept[:-1] & was_kept[before]
    came, went = is_kept[:-1] & ~stayed, was_kept[:-1] & ~is_kept[after]

    added = new.select(shown).filter(came).append_column("old_status", _at(old["status"], before[came]))
    removed = old.select(shown).filter(went)
    for column in ("status", "reason"):
        removed = removed.append_column(column, _at(new[column], after[went]))

    def differing(column: str, also: list[str]) -> pa.Table:
        was, now = _at(old[column], np.where(stayed, before, -1)), new[column]
        differs = pc.coalesce(pc.not_equal(was, now), pc.xor(pc.is_null(was), pc.is_null(now)))
        table = new.select(shown + also).add_column(len(shown), f"old_{column}", was)
        return table.filter(pc.and_(stayed, differs))

    return Changes(
        added, removed, differing("label", []), differing("split", []), differing("sha256", ["sha256"])
    )


def _comparable(samples: pa.Table) -> pa.Table:
    columns = {name: samples[name] for name in COMPARED_COLUMNS if name != "labels"}
    several = pc.if_else(
        pc.greater(pc.list_value_length(samples["labels"]), 0), pc.binary_join(samples["labels"], ", "), None
    )
    return pa.table(columns | {"label": pc.coalesce(samples["label"], several)})


def _at(column: pa.ChunkedArray, rows: np.ndarray) -> pa.ChunkedArray:
    """The values in these rows, and null for −1."""
    return column.take(pa.array(rows, mask=rows < 0))
