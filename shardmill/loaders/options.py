"""Checks of the values that users give a loader."""

import contextlib
from numbers import Integral
from typing import Any

import numpy as np

from shardmill.errors import InputError


def whole_number(value: Any, name: str, least: int = 1) -> int:
    if not isinstance(value, Integral) or isinstance(value, bool) or int(value) < least:
        raise InputError(f"{name} is {value!r}; give a whole number, {least} or more.")
    return int(value)


def by_channel(values: Any, name: str) -> tuple[float, ...]:
    with contextlib.suppress(TypeError, ValueError):
        if (found := np.asarray(values, np.float64)).shape == (3,) and np.isfinite(found).all():
            return tuple(found.tolist())
    raise InputError(f"{name} is {values!r}; give three numbers, for red, green and blue.")
