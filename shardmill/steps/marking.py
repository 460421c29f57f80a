"""The mark that lets a recipe run a function."""

import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from shardmill.errors import InputError
from shardmill.steps.code import code_digest

F = TypeVar("F", bound=Callable[..., Any])
MARK = "__shardmill_step__"


class Mark(NamedTuple):
    """The module that marked a step, and the digest of its files as it was imported. A notebook has none."""

    module: str
    digest: str | None


def step(function: F) -> F:
    """Mark a function as a step. It takes a batch and its options, and returns a dict of columns."""
    if isinstance(function, type):
        raise InputError(f"A step is a function or an object: score = shardmill.step({function.__name__}()).")
    # Not `function.__module__`: for a partial, an object or a decorator's wrapper, that is another's code.
    frame = sys._getframe(1)
    while frame.f_back and frame.f_locals is not frame.f_globals:
        frame = frame.f_back
    module = frame.f_globals.get("__name__", "")
    marked: Any = functools.partial(function) if inspect.ismethod(function) else function
    setattr(marked, MARK, Mark(module, code_digest(sys.modules.get(module))))
    return marked
