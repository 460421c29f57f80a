"""The recipes to deploy, and what must be true of them."""

from collections.abc import Iterator, Sequence
from typing import Any

from shardmill.errors import InputError
from shardmill.preflight.recipes import load_recipe
from shardmill.recipe import Recipe
from shardmill.recipe.secrets import SCHEME, has_secret, variable_for
from shardmill.store.files import redact


def load_recipes(given: Sequence[str], overrides: Sequence[str], store: str | None) -> list[Recipe]:
    origins: dict[str, str] = {}
    recipes = [load_recipe(origin, overrides, store) for origin in given]
    for origin, recipe in zip(map(redact, given), recipes, strict=True):
        if recipe.name in origins:
            raise InputError(
                f"{origins[recipe.name]} and {origin} are both named {recipe.name}, and a deployment takes "
                "its recipe's name; rename one."
            )
        origins[recipe.name] = origin
        if recipe.name.endswith(".py"):
            raise InputError(f"{origin}: Prefect cuts .py off a deployment's name; choose another name.")
    return recipes


def refuse_secrets(recipe: Recipe) -> None:
    """For a recipe that will run on other machines, whose environment this one can't set."""
    for key, text in texts_of(recipe):
        if has_secret(text):
            variable = variable_for(recipe.name, key)
            raise InputError(
                f"{recipe.name}: {key} holds a password or a signature, which anyone who opens the UI could "
                f"read; write {SCHEME}{variable} in its place, and set {variable} to the URL in the "
                "worker's environment, or in a Kubernetes secret that --secret names."
            )


def texts_of(recipe: Recipe) -> Iterator[tuple[str, str]]:
    """Every text in a recipe, with its dotted key."""
    return _texts(recipe.model_dump(mode="json"), ())


def _texts(node: Any, steps: tuple[object, ...]) -> Iterator[tuple[str, str]]:
    if isinstance(node, str):
        yield ".".join(map(str, steps)), node
    elif isinstance(node, dict | list):
        for step, inner in node.items() if isinstance(node, dict) else enumerate(node):
            yield from _texts(inner, (*steps, step))
