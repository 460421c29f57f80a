"""A recipe's options as a function's arguments. In a recipe file they are all text."""

import inspect
import re
from collections.abc import Callable, Mapping
from typing import Any

from pydantic import PydanticUserError, TypeAdapter, ValidationError

from shardmill.errors import InputError
from shardmill.recipe.base import Anchor

_NUMBER = re.compile(r"-?(0|[1-9]\d*)(?P<decimals>(\.\d+)?([eE][-+]?\d+)?)")


def typed_options(
    name: str, function: Callable[..., Any], given: Mapping[str, Any], folder: str | None = None
) -> dict[str, Any]:
    """Each option takes the type of its parameter's annotation, else of its default, else what it spells."""
    try:
        signature = inspect.signature(function, eval_str=True)
    except NameError:  # an annotation that is imported only for type checkers
        signature = inspect.signature(function)
    try:
        signature.bind(None, **given)
    except TypeError as error:
        known = ", ".join(list(signature.parameters)[1:]) or "none"
        raise InputError(f"The step {name}: {error}; after the batch, its options are: {known}.") from None
    others = next((each for each in signature.parameters.values() if each.kind is each.VAR_KEYWORD), None)
    named, options = dict(list(signature.parameters.items())[1:]), {}
    for key, value in given.items():
        try:
            options[key] = _typed(value, named.get(key, others), Anchor(folder))
        except ValidationError as error:
            problem = error.errors()[0]["msg"]
            raise InputError(f"The step {name} can't take {value!r} for {key} ({problem}).") from None
    return options


def _typed(value: Any, parameter: Any, anchor: Anchor) -> Any:
    annotation, default = parameter.annotation, parameter.default
    if annotation is parameter.empty or isinstance(annotation, str) or annotation is Any:
        if isinstance(default, str) or value is None:
            return value
        value = _spelt(value)
        annotation = {bool: bool, int: int | float, float: float}.get(type(default), Any)
    try:
        return TypeAdapter(annotation).validate_python(value, context=anchor)
    except PydanticUserError:  # a class that only the function knows how to make
        return _spelt(value)


def _spelt(value: Any) -> Any:
    """Numbers and truth values, but 007 stays text."""
    if isinstance(value, dict):
        return {key: _spelt(inner) for key, inner in value.items()}
    if isinstance(value, list):
        return list(map(_spelt, value))
    if isinstance(value, str) and (number := _NUMBER.fullmatch(value)):
        return float(value) if number["decimals"] else int(value)
    return {"true": True, "false": False}.get(value.lower(), value) if isinstance(value, str) else value
