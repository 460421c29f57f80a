"""Columns of samples.parquet, as values of a batch or an item."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from shardmill.errors import InputError

# A batch has these columns without being asked.
_ALWAYS_GIVEN = ("id", "label", "labels", "captions")


class Columns:
    """Numbers and booleans become tensors, with NaN for a null. Any other column gives lists."""

    def __init__(self, table: pa.Table, names: Sequence[str], taken: Sequence[str]) -> None:
        self._columns: dict[str, np.ndarray | pa.Array] = {}
        for name in names:
            if name not in table.column_names:
                raise InputError(
                    f"columns names {name!r}, which the samples lack; "
                    f"choose from {', '.join(table.column_names)}."
                )
            if name in taken:
                raise InputError(
                    f"columns names {name!r}, which is one of a batch's own keys; read it from `samples`."
                )
            if name not in _ALWAYS_GIVEN:
                self._columns[name] = _values(table[name].combine_chunks())

    def batch(self, rows: np.ndarray) -> dict[str, Any]:
        return {
            name: torch.from_numpy(values[rows])
            if isinstance(values, np.ndarray)
            else values.take(rows).to_pylist()
            for name, values in self._columns.items()
        }

    def item(self, rows: np.ndarray) -> dict[str, Any]:
        return {
            name: values[0].item() if isinstance(values, torch.Tensor) else values[0]
            for name, values in self.batch(rows).items()
        }


def _values(column: pa.Array) -> np.ndarray | pa.Array:
    if pa.types.is_floating(column.type):
        return column.cast(pa.float32()).to_numpy(zero_copy_only=False)
    if pa.types.is_integer(column.type) or pa.types.is_boolean(column.type):
        if column.null_count:
            return column.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
        values = column.to_numpy(zero_copy_only=False)
        return values if values.dtype in (np.bool_, np.uint64) else values.astype(np.int64)
    return column
