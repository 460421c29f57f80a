"""One sentence for what is wrong with a recipe."""

import difflib
import reprlib
from collections.abc import Iterator
from typing import Any, get_args

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from shardmill.recipe.model import Recipe
from shardmill.store.files import redact

_TAGS = ("kind", "format")
_MOST_PROBLEMS = 3
_END_LENGTH = 200


def explain(error: ValidationError) -> str:
    # A value that fits no member of a union fails once for each; the deepest failure says the most.
    by_field: dict[str, str] = {}
    for detail in sorted(error.errors(), key=lambda detail: -len(detail["loc"])):
        field, keys = _follow(detail["loc"])
        if not any(other == field or other.startswith(f"{field}.") for other in by_field):
            by_field[field] = _describe(detail, field or "the recipe", keys)
        if len(by_field) == _MOST_PROBLEMS:
            break
    return "; ".join(map(shortened, by_field.values()))


def shortened(text: str) -> str:
    """Fit for a message: without secrets, and without the middle of anything very long."""
    text = redact(text)
    return text if len(text) <= 2 * _END_LENGTH else f"{text[:_END_LENGTH]}…{text[-_END_LENGTH:]}"


def _describe(detail: ErrorDetails, field: str, keys: list[str]) -> str:
    context = detail.get("ctx", {})
    match detail["type"]:
        case "extra_forbidden":
            return f"unknown key {field}, {_suggest(str(detail['loc'][-1]), keys)}"
        case "missing":
            return f"{field} is required"
        case "union_tag_not_found":
            return f"{field} needs a {context['discriminator']}"
        case "union_tag_invalid":
            choices = context["expected_tags"].replace("'", "").split(", ")
            tag = context["discriminator"].strip("'")
            return f"{field} has the unknown {tag} {context['tag']!r}, {_suggest(context['tag'], choices)}"
        case "value_error":
            return f"{field}: {context['error']}"
        case "model_type" | "model_attributes_type" | "dict_type":
            return f"{field} is {reprlib.repr(detail['input'])}, but must be a mapping of keys to values"
        case "string_pattern_mismatch" if field == "name":
            return f"name is {detail['input']!r}; use only letters, digits, dots, dashes and underscores"
    message = detail["msg"]
    return f"{field} is {reprlib.repr(detail['input'])}, but {message[0].lower()}{message[1:]}"


def _suggest(word: str, choices: list[str]) -> str:
    if close := difflib.get_close_matches(word.lower(), choices, n=1):
        return f"did you mean {close[0]}?"
    return f"the choices are {', '.join(choices)}"


def _follow(location: tuple[int | str, ...]) -> tuple[str, list[str]]:
    """The dotted key of an error's location, and the keys that are allowed beside it."""
    models: list[type[BaseModel]] = [Recipe]
    path, keys = [], []
    for step in location:
        tagged = [model for model in models if step in map(_default_of(model), _TAGS)]
        names_a_type = isinstance(step, str) and ("[" in step or step in ("str", "OwnFeatures"))
        if tagged and len(models) > 1:
            models = tagged
        elif not names_a_type:
            path.append(str(step))
            if isinstance(step, str):
                fields = {name: field for model in models for name, field in model.model_fields.items()}
                keys = list(fields)
                models = list(_models_in(fields[step].annotation)) if step in fields else []
    return ".".join(path), keys


def _default_of(model: type[BaseModel]) -> Any:
    return lambda name: getattr(model.model_fields.get(name), "default", None)


def _models_in(annotation: Any) -> Iterator[type[BaseModel]]:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        yield annotation
    for inner in get_args(annotation):
        yield from _models_in(inner)
