"""A saved place in an epoch. It is a stored format: every later release resumes it at the same sample."""

from collections.abc import Mapping
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np

from shardmill.errors import InputError
from shardmill.store.versions import newer_format

# It stands for the order too. A release with another order keeps this one for the states that name it.
FORMAT_VERSION = 1

_FIX = "give the dict that ShardLoader.state_dict returned."
_REMEDIES = {
    "version": "open that version, or the folder of a dataset that still has it.",
    "selection": "give the loader the same `where` and `weights`.",
}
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
    epoch: int
    position: int

    def saved(self) -> dict[str, Any]:
        return {"format_version": FORMAT_VERSION} | self._asdict()

    def check_same_order(self, ours: "State") -> None:
        for name, saved in self._asdict().items():
            if name not in ("epoch", "position") and saved != getattr(ours, name):
                raise InputError(
                    f"The state has {name} {saved!r}, but this loader has {getattr(ours, name)!r}; "
                    + _REMEDIES.get(name, f"give the loader the same {name}.")
                )


def read_state(saved: object) -> State:
    if not isinstance(saved, Mapping):
        raise InputError(f"The state is a {type(saved).__name__}; {_FIX}")
    if (number := _field(saved, "format_version", int)) > FORMAT_VERSION:
        raise newer_format("The state", number, FORMAT_VERSION)
    return State(*(_field(saved, name, kind) for name, kind in State.__annotations__.items()))


def _field(saved: Mapping[Any, Any], name: str, kind: type) -> Any:
    if name not in saved:
        raise InputError(f"The state has no {name}; {_FIX}")
    value = saved[name]
    if isinstance(value, bool | np.bool_):
        fits = kind is bool
    elif isinstance(value, Integral):
        fits = kind is int and 0 <= int(value) < _LARGEST_NUMBER
    else:
        fits = kind is str and isinstance(value, str) and len(value) <= _LONGEST_NAME
    if not fits:
        raise InputError(f"The state's {name} is not {_KINDS[kind]}; {_FIX}")
    return kind(value)
