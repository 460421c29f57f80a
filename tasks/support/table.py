"""The sample table in the store: a base, with the columns of later stages laid over it."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardmill.samples.schema import AUDITED, INGESTED, PUBLISHED, SELECTED, user_columns, with_columns
from shardmill.store.results import Result
from shardmill.store.versions import SAMPLES

COLUMNS = "columns.parquet"
VECTORS = "vectors.parquet"
_OF_STAGES = {field.name: field.type for field in (*INGESTED, *AUDITED, *SELECTED)}


@dataclass(frozen=True)
class StoredTable:
    """Each layer has a row for each row of the base."""

    base: Result
    layers: tuple[Result, ...] = ()

    def under(self, layer: Result) -> "StoredTable":
        return StoredTable(self.base, (*self.layers, layer.only(COLUMNS)))

    def so_far(self, *names: str) -> pa.Table:
        """Those of these columns, or of all, that the stages so far have made."""
        wanted = list(dict.fromkeys([*names, "status"])) if names else None
        table = self.base.table(SAMPLES, wanted)
        for layer in self.layers:
            columns = layer.table(COLUMNS, wanted)
            table = with_columns(table, dict(zip(columns.column_names, columns.columns, strict=True)))
        return table

    def load(self, *names: str) -> pa.Table:
        """These columns, or all. Those of a stage that has not run are null."""
        table = self.so_far(*names)
        missing = [name for name in names or _OF_STAGES if name not in table.column_names]
        table = with_columns(table, {name: pa.nulls(len(table), _OF_STAGES[name]) for name in missing})
        return table.select(names) if names else table


def under_public_names(samples: pa.Table) -> pa.Table:
    """Those of the columns of samples.parquet that the table has."""
    names = {name: name for name in PUBLISHED if name in samples.column_names} | user_columns(samples)
    return samples.select(list(names)).rename_columns(list(names.values()))


def vector_rows(samples: pa.Table, vectors: pa.Table) -> pa.ChunkedArray:
    return pc.index_in(samples["sha256"], value_set=vectors["sha256"])


def leave_out(samples: pa.Table, rows: pa.ChunkedArray, status: str, reason: str | pa.Array) -> pa.Table:
    """Give those of the marked rows that are still kept another status."""
    return overrule(samples, pc.and_(pc.equal(samples["status"], "kept"), rows), status, reason)


def overrule(samples: pa.Table, rows: pa.ChunkedArray, status: str, reason: str | pa.Array) -> pa.Table:
    """Like `leave_out`, and also for rows that the audit dropped, which a reviewer could bring back."""
    rows = pc.and_not(rows, pc.is_in(samples["status"], pa.array(["failed", "filtered"])))
    changes = {
        name: pc.if_else(rows, new, samples[name]) for name, new in (("status", status), ("reason", reason))
    }
    return with_columns(samples, changes)


def fail_without_vector(samples: pa.Table, rows: pa.ChunkedArray) -> pa.Table:
    return leave_out(samples, pc.is_null(rows), "failed", "has no vector, or one that is zero or not finite")


def kept(samples: pa.Table) -> pa.Table:
    return samples.filter(pc.equal(samples["status"], "kept"))


def first_row_of_each_image(samples: pa.Table) -> np.ndarray:
    """The first row of each distinct image, in the order of their numbers."""
    numbers, rows = np.unique(samples["image"].fill_null(-1).to_numpy(), return_index=True)
    return rows[numbers >= 0]


def distinct_images(table: StoredTable, *columns: str) -> pa.Table:
    """These columns of the first kept sample of each image."""
    samples = kept(table.load("status", "image", *columns))
    return samples.select(columns).take(first_row_of_each_image(samples))
