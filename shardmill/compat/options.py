"""Checks of the values that users' options objects hold."""

from numbers import Integral
from typing import Any

from shardmill.errors import InputError


def whole_number(value: Any, name: str, least: int = 1) -> int:
    if not isinstance(value, Integral) or int(value) < least:
        raise InputError(f"{name} is {value!r}; use a whole number of at least {least}.")
    return int(value)
