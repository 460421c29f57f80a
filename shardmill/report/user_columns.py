"""The columns that the user's sources and steps added: a summary of each that holds numbers."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from shardmill.samples.cells import holds_numbers, is_text, to_numbers
from shardmill.samples.codes import equals
from shardmill.samples.schema import user_columns

_MOST = 40
_BINS = 24


@dataclass(frozen=True)
class Summary:
    """Of the finite values. The histograms span them, for all samples and for the kept."""

    name: str
    count: int
    lowest: float
    median: float
    highest: float
    kept_median: float | None
    histogram: np.ndarray
    kept_histogram: np.ndarray


def summaries(samples: pa.Table) -> list[Summary]:
    """Of the last columns, because steps add theirs after the sources'."""
    kept, found = equals(samples["status"], "kept"), []
    for column, name in reversed(user_columns(samples).items()):
        values = _numbers(samples[column], name)
        if values is None or not (finite := np.isfinite(values)).any():
            continue
        every, own = values[finite], values[finite & kept]
        low, high = float(every.min()), float(every.max())
        # Halved, so that the span of the largest floats is finite.
        bins = np.minimum((every / 2 - low / 2) / (high / 2 - low / 2 or 1) * _BINS, _BINS - 1).astype(int)
        histograms = (np.bincount(part, minlength=_BINS) for part in (bins, bins[kept[finite]]))
        kept_median = float(np.median(own)) if len(own) else None
        found.append(Summary(name, len(every), low, float(np.median(every)), high, kept_median, *histograms))
        if len(found) == _MOST:
            break
    return found[::-1]


def _numbers(column: pa.ChunkedArray, name: str) -> np.ndarray | None:
    # The first cells show most columns of words for what they are.
    if is_text(column.type) and holds_numbers(column.slice(0, 100)) and holds_numbers(column):
        column = to_numbers(column, name)
    if not (pa.types.is_integer(column.type) or pa.types.is_floating(column.type)):
        return None
    return np.asarray(column.cast(pa.float64(), safe=False).fill_null(np.nan))


def value_text(value: object) -> str:
    if isinstance(value, float):
        return f"{value:,.0f}" if 1000 <= abs(value) < 1e15 else f"{value:.4g}"
    return str(value)
