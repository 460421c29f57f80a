"""Checks of the values that users give a loader."""

import contextlib
from collections.abc import Collection, Sequence
from numbers import Integral
from typing import Any

import numpy as np

from shardmill.errors import InputError


def whole_number(value: Any, name: str, least: int = 1) -> int:
    if not isinstance(value, Integral) or isinstance(value, bool) or int(value) < least:
        raise InputError(f"{name} is {value!r}; give a whole number, {least} or more.")
    return int(value)


def image_shape(size: Any, name: str) -> tuple[int, int]:
    """A height and a width, from those or from a side."""
    size = size.tolist() if isinstance(size, np.ndarray) else size
    height, width = size if isinstance(size, Sequence) and len(size) == 2 else (size, size)
    return whole_number(height, name), whole_number(width, name)


def bucket_shapes(buckets: Any) -> tuple[tuple[int, int], ...]:
    """Sorted, so that the order of the list changes nothing."""
    with contextlib.suppress(TypeError, InputError):
        if (pairs := list(buckets)) and all(len(pair) == 2 for pair in pairs):
            return tuple(sorted({image_shape(pair, "buckets") for pair in pairs}))
    raise InputError(
        f"buckets is {buckets!r}; give a list of (height, width) in pixels, such as [(448, 576), (512, 512)]."
    )


def by_channel(values: Any, name: str) -> tuple[float, ...]:
    with contextlib.suppress(TypeError, ValueError):
        if (found := np.asarray(values, np.float64)).shape == (3,) and np.isfinite(found).all():
            return tuple(found.tolist())
    raise InputError(f"{name} is {values!r}; give three numbers, for red, green and blue.")


def column_names(columns: Any) -> tuple[str, ...]:
    names = () if columns is None else (columns,) if isinstance(columns, str) else columns
    if not isinstance(names, Collection) or not all(isinstance(name, str) for name in names):
        raise InputError(f"columns is {columns!r}; give a list of names from samples.parquet.")
    return tuple(dict.fromkeys(names))
