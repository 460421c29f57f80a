"""What differs between the kept samples of two versions."""

from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

# What `compare` needs of samples.parquet.
COMPARED_COLUMNS = ["id", "source", "sha256", "split", "label", "labels", "status", "reason"]


class Changes(NamedTuple):
    """Each table has `id`, `source`, `split` and `label`, then the columns named below.

    Several labels are joined by commas. One sample can be relabelled, moved and changed at once.
    """

    added: pa.Table  # old_status: null when it was not listed
    removed: pa.Table  # status and reason in the new version: null when it is no longer listed
    relabelled: pa.Table  # old_label
    moved: pa.Table  # old_split
    changed: pa.Table  # old_sha256, sha256


def compare(old: pa.Table, new: pa.Table) -> Changes:
    """Match two sample tables by id. Only samples that either version keeps count."""
    old, new = _comparable(old), _comparable(new)
    old_kept, new_kept = (table.filter(pc.equal(table["status"], "kept")) for table in (old, new))
    shown = ["id", "source", "split", "label"]

    before = _rows_for(new_kept, old)
    stayed = pc.equal(before["status"], "kept").fill_null(False)
    added = new_kept.select(shown).append_column("old_status", before["status"]).filter(pc.invert(stayed))

    after = _rows_for(old_kept, new)
    removed = (
        old_kept.select(shown)
        .append_column("status", after["status"])
        .append_column("reason", after["reason"])
        .filter(pc.not_equal(after["status"], "kept").fill_null(True))
    )

    def differing(column: str, also: list[str]) -> pa.Table:
        was, now = before[column], new_kept[column]
        differs = pc.coalesce(pc.not_equal(was, now), pc.xor(pc.is_null(was), pc.is_null(now)))
        table = new_kept.select(shown + also).add_column(len(shown), f"old_{column}", was)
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


def _rows_for(wanted: pa.Table, table: pa.Table) -> pa.Table:
    """The row of `table` with each wanted id, or a row of nulls."""
    return table.drop_columns(["id", "source"]).take(pc.index_in(wanted["id"], value_set=table["id"]))
