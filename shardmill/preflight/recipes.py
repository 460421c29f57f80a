"""A recipe from whatever a user names: a model, a mapping, a file, or data to recognise."""

import os
import re
from collections.abc import Mapping, Sequence
from typing import Any

from shardmill.errors import InputError
from shardmill.recipe import Recipe
from shardmill.recipe.loading import make_recipe, parse_recipe, read_recipe
from shardmill.store import files
from shardmill.store.objects import open_store

RecipeLike = Recipe | Mapping[str, Any] | str | os.PathLike[str]


def load_recipe(
    given: RecipeLike, overrides: Sequence[str] = (), store: str | os.PathLike[str] | None = None
) -> Recipe:
    store = os.fspath(store) if store else None
    if isinstance(given, Recipe):
        return make_recipe(given.model_dump(), overrides, store)
    if isinstance(given, Mapping):
        return make_recipe(given, overrides, store)
    uri = files.absolute(given)
    if uri.lower().endswith((".yaml", ".yml")):
        return read_recipe(uri, overrides, store)
    is_json = uri.lower().endswith(".json") and not os.path.isdir(uri)
    if is_json and re.search(r'"sources"\s*:', text := files.read_text(uri)):
        return parse_recipe(text, uri, overrides, store)
    if files.is_local(uri) and not os.path.exists(uri):
        raise InputError(f"{uri} does not exist; name a recipe file or a folder of images.")
    from shardmill.sources import name_for, recognise

    return make_recipe(
        {"name": name_for(uri), "sources": recognise(uri, open_store(store))}, overrides, store
    )
