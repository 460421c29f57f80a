"""Checking the shape of stored JSON, which damage or an edit may have changed."""

import json
from typing import Any


def load_json(data: bytes | None) -> Any:
    """The value, or None for a file that is missing or is not JSON."""
    try:
        return json.loads(data or b"")
    except (ValueError, RecursionError):
        return None


def fits(value: Any, shape: Any) -> bool:
    """A shape is a type, a test, `[shape]`, `{test of each key: shape}` or `{name of a field: shape}`."""
    if isinstance(shape, type):
        return type(value) is shape
    if isinstance(shape, list):
        return type(value) is list and all(fits(item, shape[0]) for item in value)
    if not isinstance(shape, dict):
        return bool(shape(value))
    return type(value) is dict and all(
        fits(value.get(key), inner)
        if isinstance(key, str)
        else all(fits(name, key) and fits(item, inner) for name, item in value.items())
        for key, inner in shape.items()
    )


def is_count(value: object) -> bool:
    return type(value) is int and 0 <= value < 2**53


def is_text(value: object) -> bool:
    """JSON can spell half of a surrogate pair, which no file name, table or terminal takes."""
    return type(value) is str and (value.isascii() or value.encode(errors="replace").decode() == value)
