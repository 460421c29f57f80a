"""URLs with a password or a signature, which Prefect must never be given.

Where a recipe leaves the process, each becomes a reference to an environment variable, such as
`env://SHARDMILL_SECRET_PHOTOS_SOURCES_0_URI`. A user may write such a reference too.
"""

import os
import re
from collections.abc import Callable, Collection
from typing import Any, TypeVar

from pydantic import BaseModel, SerializationInfo, SerializerFunctionWrapHandler

from shardmill.errors import InputError
from shardmill.store.files import is_local, redact_within

Model = TypeVar("Model", bound=BaseModel)

SCHEME = "env://"
# A recipe from elsewhere must not be able to read any other variable.
PREFIX = "SHARDMILL_SECRET_"


def has_secret(text: str) -> bool:
    return bool(redact_within(text) != text)


def variable_for(name: str, key: str) -> str:
    """The variable for a dotted key of the recipe with that name."""
    return PREFIX + re.sub("[^A-Z0-9]", "_", f"{name}.{key}".upper())


def as_references(recipe: BaseModel, dump: SerializerFunctionWrapHandler, info: SerializationInfo) -> Any:
    """The recipe's JSON serializer. Prefect dumps a flow's arguments `by_alias`, which nothing else does."""
    if not info.by_alias:
        return dump(recipe)
    variables = {value: name for name, value in os.environ.items() if name.startswith(PREFIX)}

    def hide(key: str, text: str) -> str:
        if text in variables and not is_local(text):
            return SCHEME + variables[text]
        return SCHEME + variable_for(getattr(recipe, "name", ""), key) if has_secret(text) else text

    return map_texts(dump(recipe), hide)


def exported(recipe: Model) -> Model:
    """The recipe with references, whose variables are now set for this process and its children."""

    def export(key: str, text: str) -> str:
        if not has_secret(text):
            return text
        variable = variable_for(getattr(recipe, "name", ""), key)
        while os.environ.setdefault(variable, text) != text:  # a-b and a_b spell the same variable
            variable += "_"
        return SCHEME + variable

    return recipe.model_validate(map_texts(recipe.model_dump(), export))


def resolved(recipe: Model, only: Collection[str] | None = None) -> Model:
    """The recipe with the URL of each reference, or of those under the top-level keys in `only`."""

    def resolve(key: str, text: str) -> str:
        if not text.startswith(SCHEME) or (only is not None and key.partition(".")[0] not in only):
            return text
        variable = text.removeprefix(SCHEME)
        if not re.fullmatch(rf"{PREFIX}\w+", variable):
            raise InputError(f"{key}: after {SCHEME}, name a variable that starts with {PREFIX}.")
        if is_local(url := os.environ.get(variable, "").strip()):
            problem = "holds no URL" if url else "is not set"
            raise InputError(f"{key}: {variable} {problem} where this run runs; set it to the whole URL.")
        return url

    return recipe.model_validate(map_texts(recipe.model_dump(), resolve))


def map_texts(node: Any, change: Callable[[str, str], str], key: str = "") -> Any:
    """A plain value in which `change` has replaced each text, given its dotted key."""
    if isinstance(node, str):
        return change(key[1:], node)
    if isinstance(node, dict):
        return {step: map_texts(inner, change, f"{key}.{step}") for step, inner in node.items()}
    if isinstance(node, list | tuple):
        return [map_texts(inner, change, f"{key}.{step}") for step, inner in enumerate(node)]
    return node
