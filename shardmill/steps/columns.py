"""Values from a user's code as columns of the table."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from shardmill.errors import InputError
from shardmill.samples.schema import PUBLISHED
from shardmill.store.tables import to_parquet


def own_column(maker: str, name: Any, values: Any, length: int) -> pa.ChunkedArray:
    """`values` is a list, or an array of NumPy, torch, pandas or Arrow."""
    if not (isinstance(name, str) and name.strip()) or name.lower() in PUBLISHED:
        raise InputError(f"{maker} gives a column {name!r}, a name that is taken or no text; rename it.")
    try:
        if isinstance(values, str | bytes | Mapping):
            raise TypeError(f"it is a {type(values).__name__}, not a list")
        # `squeeze()` makes a bare number of a batch of one.
        column = _as_arrow([values] if length == 1 and _is_scalar(values) else values)
        to_parquet(pa.table({name: column[:0]}))  # not every Arrow type can be stored
    except (pa.ArrowException, TypeError, ValueError, OverflowError) as error:
        raise InputError(f"{maker} gives {name} as values that no column can hold ({error}).") from None
    if len(column) != length:
        raise InputError(
            f"{maker} gives {len(column):,} values of {name} for {length:,} rows; give one each."
        )
    return column


def _is_scalar(values: Any) -> bool:
    return isinstance(values, int | float) or getattr(values, "ndim", None) == 0


def _as_arrow(values: Any) -> pa.ChunkedArray:
    if isinstance(values, pa.ChunkedArray):
        values = values.combine_chunks()
    if hasattr(values, "detach"):  # torch, perhaps on a GPU and in a half precision
        values = values.detach().cpu()
        values = (values.float() if values.is_floating_point() and values.itemsize < 4 else values).numpy()
    if isinstance(values, np.ndarray) and values.dtype != object:
        values = values.astype(np.float32) if values.dtype == np.float16 else values
        values = values if values.ndim == 1 else list(values) if values.ndim == 2 else values.tolist()
    elif not (isinstance(values, pa.Array) or hasattr(values, "iloc")):
        values = [each.tolist() if hasattr(each, "tolist") else each for each in values]
    column = pa.array(values)
    column = column.dictionary_decode() if pa.types.is_dictionary(column.type) else column
    column = column.cast(pa.string()) if pa.types.is_string_view(column.type) else column
    return column if isinstance(column, pa.ChunkedArray) else pa.chunked_array([column])


def stacked(maker: str, tables: list[pa.Table]) -> pa.Table:
    """Batches may differ in their types, such as integers in one and fractions in the next."""
    try:
        return pa.concat_tables(tables, promote_options="permissive")
    except pa.ArrowException as error:
        raise InputError(f"{maker} gives a column one type here and another there ({error}).") from None
