"""Parquet files from users, which may be damaged or made to fill memory."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

import pyarrow as pa
import pyarrow.parquet as pq

from shardmill.errors import InputError
from shardmill.sources.limits import MAX_PARQUET_EXPANSION, Allowance, check_columns

_ROWS_AT_ONCE = 1024
# What listing a row takes, however little it holds.
_ROW_BYTES = 256


def read_columns(file: pq.ParquetFile, columns: list[str], name: str, size: int) -> pa.Table:
    """Some columns of a file of `size` bytes."""
    check_columns(name, len(columns))
    if twice := [column for column, count in Counter(file.schema_arrow.names).items() if count > 1]:
        raise InputError(f"{name} has two columns named {twice[0]!r}; rename one.")
    allowance, batches = Allowance.of(name, size, MAX_PARQUET_EXPANSION), []
    for batch in file.iter_batches(_ROWS_AT_ONCE, columns=columns, use_threads=False):
        allowance.spend(batch.get_total_buffer_size() + _ROW_BYTES * len(batch))
        batch.validate(full=True)
        batches.append(batch)
    table = pa.Table.from_batches(batches) if batches else file.schema_arrow.empty_table()
    return table.select(columns).combine_chunks()


@contextmanager
def parquet_errors(name: str) -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, UnicodeError, OSError) as error:
        # Arrow reports bad data as an OSError without a number; a full disk has one.
        if isinstance(error, OSError) and error.errno is not None:
            raise
        problem = str(error).strip().partition("\n")[0]
        raise InputError(
            f"{name} is not a whole Parquet file ({problem}); fetch or write it again."
        ) from error


def holds_bytes(kind: pa.DataType) -> bool:
    if pa.types.is_struct(kind):
        return kind.get_field_index("bytes") >= 0 and holds_bytes(kind.field("bytes").type)
    return kind in (pa.binary(), pa.large_binary(), pa.binary_view())
