"""A saved place in an epoch. It is a stored format: every later release resumes it at the same sample."""

from collections.abc import Mapping
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np

from shardmill.errors import InputError
from shardmill.loaders.buckets import Shape
from shardmill.store.versions import newer_format

# It stands for the order too. A release with another order keeps this one for the states that name it.
FORMAT_VERSION = 1

_FIX = "give the dict that ShardLoader.state_dict returned."
_REMEDIES = {
    "version": "open that version, or the folder of a dataset that still has it.",
    "buckets": "give the loader the same `buckets`, or begin an epoch with set_epoch and load no state.",
    "selection": "give the loader the same `where` and `weights`.",
}
_REQUIRED = {"version": str, "split": str, "format": str, "seed": int, "shuffle": bool, "selection": str}
_KINDS = {int: "a whole number, 0 or more", str: "a name", bool: "true or false"}
# Far past any real value, and short enough to quote in a message.
_LARGEST_NUMBER, _LONGEST_NAME = 10**200, 255


class State(NamedTuple):
    version: str
    split: str
    format: str
    seed: int
    shuffle: bool
    selection: str
    buckets: list[Shape] | None
    epoch: int
    # How many samples each bucket has delivered.
    positions: tuple[int, ...]

    def saved(self) -> dict[str, Any]:
        saved = {"format_version": FORMAT_VERSION} | {name: getattr(self, name) for name in _REQUIRED}
        saved |= {"epoch": self.epoch, "position": sum(self.positions)}
        if self.buckets is None:
            return saved
        return saved | {"buckets": list(map(list, self.buckets)), "bucket_positions": list(self.positions)}

    def check_same_order(self, ours: "State") -> None:
        # Buckets come first, since other buckets make another selection too.
        for name in ("buckets", *_REQUIRED):
            if (saved := getattr(self, name)) != getattr(ours, name):
                raise InputError(
                    f"The state has {name} {saved!r}, but this loader has {getattr(ours, name)!r}; "
                    + _REMEDIES.get(name, f"give the loader the same {name}.")
                )


def read_state(saved: object) -> State:
    if not isinstance(saved, Mapping):
        raise InputError(f"The state is a {type(saved).__name__}; {_FIX}")
    if (number := _field(saved, "format_version", int)) > FORMAT_VERSION:
        raise newer_format("The state", number, FORMAT_VERSION)
    fields = {name: _field(saved, name, kind) for name, kind in (_REQUIRED | {"epoch": int}).items()}
    position = _field(saved, "position", int)
    if "buckets" not in saved:
        return State(**fields, buckets=None, positions=(position,))
    pairs = saved["buckets"]
    if not isinstance(pairs, list | tuple) or not pairs:
        raise InputError(f"The state's buckets is not a list of heights and widths; {_FIX}")
    buckets = [(height, width) for height, width in (_numbers(pair, "buckets", 2) for pair in pairs)]
    positions = _numbers(saved.get("bucket_positions"), "bucket_positions", len(buckets))
    if sum(positions) != position:
        raise InputError(f"The state's bucket_positions do not add up to its position; {_FIX}")
    return State(**fields, buckets=buckets, positions=positions)


def _numbers(values: object, name: str, count: int) -> tuple[int, ...]:
    if not isinstance(values, list | tuple) or len(values) != count:
        raise InputError(f"The state's {name} lacks a list of {count} numbers; {_FIX}")
    return tuple(_checked(value, name, int) for value in values)


def _field(saved: Mapping[Any, Any], name: str, kind: type) -> Any:
    if name not in saved:
        raise InputError(f"The state has no {name}; {_FIX}")
    return _checked(saved[name], name, kind)


def _checked(value: Any, name: str, kind: type) -> Any:
    if isinstance(value, bool | np.bool_):
        fits = kind is bool
    elif isinstance(value, Integral):
        fits = kind is int and 0 <= int(value) < _LARGEST_NUMBER
    else:
        fits = kind is str and isinstance(value, str) and len(value) <= _LONGEST_NAME
    if not fits:
        raise InputError(f"The state's {name} is not {_KINDS[kind]}; {_FIX}")
    return kind(value)
