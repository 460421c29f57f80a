"""The mark that lets a recipe run a function."""

import sys
from collections.abc import Callable
from typing import Any, TypeVar

from shardmill.steps.code import code_digest

F = TypeVar("F", bound=Callable[..., Any])
# The attribute holds the digest of the code as it was imported, which a later edit of the file leaves alone.
MARK = "__shardmill_step__"


def step(function: F) -> F:
    """Mark a function as a step. It takes a batch and its options, and returns a dict of columns."""
    setattr(function, MARK, code_digest(sys.modules.get(function.__module__), function))
    return function
