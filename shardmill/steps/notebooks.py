"""The code of a step that has no file: the function, and the values that it reaches, as they are now."""

import functools
import hashlib
import inspect
import sys
from collections.abc import Iterator
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np

from shardmill.steps.code import is_installed


def notebook_digest(function: Any) -> str:
    return hashlib.sha256("\0".join(_described(function, ())).encode(errors="replace")).hexdigest()


def _described(value: Any, parents: tuple[int, ...]) -> Iterator[str]:
    if id(value) in parents:
        return
    if isinstance(value, np.ndarray) and value.dtype != object:
        yield f"{value.dtype} {value.shape} {hashlib.sha256(value.tobytes()).hexdigest()}"
    elif isinstance(value, set | frozenset):
        yield repr(sorted(map(repr, value)))
    elif (members := _members(value)) is None:
        yield repr(value)
    else:
        yield f"{type(value).__name__} {len(members)}"
        for member in members:
            yield from _described(member, (*parents, id(value)))


def _members(value: Any) -> list[Any] | None:
    """What decides how a value behaves, or None if its repr must do. A library counts by name only."""
    if isinstance(value, dict | list | tuple):
        return list(value.items() if isinstance(value, dict) else value)
    if isinstance(value, CodeType):
        return [value.co_code, value.co_names, value.co_consts]
    if isinstance(value, functools.partial):
        return [value.func, value.args, value.keywords]
    if inspect.ismethod(value):
        return [value.__func__, value.__self__]
    if isinstance(value, FunctionType) and _is_own(value.__globals__.get("__name__")):
        closure = inspect.getclosurevars(value).nonlocals
        return [value.__code__, value.__defaults__, value.__kwdefaults__, closure, _named_globals(value)]
    if isinstance(value, type) and _is_own(value.__module__):
        own = {name: each for name, each in vars(value).items() if callable(each) or name[:2] != "__"}
        return [own, value.__bases__]
    if callable(value) and hasattr(value, "__wrapped__"):
        return [value.__wrapped__]
    if isinstance(value, type | ModuleType) or inspect.isroutine(value):
        return [getattr(value, "__name__", None)]
    if _is_own(type(value).__module__) and hasattr(value, "__dict__"):
        return [type(value), vars(value)]
    return None


def _named_globals(function: FunctionType) -> dict[tuple[str, str], Any]:
    """The globals that it names, and what it names of the user's modules among them."""
    names = list(_names(function.__code__))
    found = {("", name): function.__globals__[name] for name in names if name in function.__globals__}
    for module in list(found.values()):
        if isinstance(module, ModuleType) and _is_own(module.__name__):
            found |= {(module.__name__, name): vars(module)[name] for name in names if name in vars(module)}
    return found


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)


def _is_own(module: str | None) -> bool:
    top = (module or "").partition(".")[0]
    file = getattr(sys.modules.get(module or ""), "__file__", None)
    return not (top == "shardmill" or top in sys.stdlib_module_names or (file and is_installed(Path(file))))
