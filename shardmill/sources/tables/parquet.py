"""Parquet files from users, which may be damaged or made to fill memory."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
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
    table = table.select(columns).combine_chunks()
    for column in columns:
        try:
            for chunk in table[column].chunks:
                _try_times(chunk)
        except (OverflowError, ValueError, LookupError) as error:
            raise InputError(
                f"{name} has a date or time in its column {column[:80]!r} that can't be read "
                f"({str(error)[:80]}); save that column as text, or remove it."
            ) from error
    return table


def _try_times(values: pa.Array) -> None:
    """Parquet has years, zones and nanoseconds that Python lacks. They would end the run as it writes."""
    kind = values.type
    if pa.types.is_struct(kind):
        for field in values.flatten():
            _try_times(field)
    elif pa.types.is_nested(kind):
        _try_times(values.values)
    elif pa.types.is_temporal(kind) and len(values := values.drop_null()):
        ticks = np.asarray(values.view(pa.int64() if kind.bit_width == 64 else pa.int32()))
        values.take([ticks.argmin(), ticks.argmax(), (ticks % 1000).argmax()]).to_pylist()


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
            f"{name} is not a valid Parquet file ({problem}); fetch or write it again."
        ) from error


def holds_bytes(kind: pa.DataType) -> bool:
    if pa.types.is_struct(kind):
        return kind.get_field_index("bytes") >= 0 and holds_bytes(kind.field("bytes").type)
    return kind in (pa.binary(), pa.large_binary(), pa.binary_view())
