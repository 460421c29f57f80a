"""A version's samples.parquet, whichever release wrote it."""

import pyarrow as pa

from shardmill.errors import InputError
from shardmill.samples.rows import rows_with_ids
from shardmill.samples.schema import COLUMNS, PUBLISHED, conform


def own_columns(published: pa.Table) -> pa.Table:
    """Without the user's, and with null for those that its release lacked."""
    ours = published.select(range(published.column_names.index("image") + 1))
    return conform(ours, pa.schema(map(COLUMNS.field, PUBLISHED)))


def rows_of(samples: pa.Table, ids: list[str]) -> list[int]:
    """The row of each id, or −1."""
    return list(rows_with_ids(samples, pa.array(ids, pa.string())).tolist())


def row_of(samples: pa.Table, id: str) -> int:
    if (row := rows_of(samples, [id])[0]) < 0:
        raise InputError(f"This version has no sample {id[:80]!r}.")
    return row
