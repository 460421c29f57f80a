"""A recipe from whatever a user names: a model, a mapping, a table, a file, or data to recognise."""

import atexit
import os
import re
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from typing import Any

from shardmill.errors import InputError
from shardmill.recipe import Recipe
from shardmill.recipe.loading import make_recipe, parse_recipe, read_recipe
from shardmill.sources import name_for, recognise, tables_as_files
from shardmill.sources.files.disk import local_entry
from shardmill.sources.readers.yolo_files import is_yolo_description
from shardmill.store import files
from shardmill.store.objects import open_store

RecipeLike = Recipe | Mapping[str, Any] | str | os.PathLike[str]

# A user's own flow may list its sources again at any time, so the files of its tables last until exit.
_table_files = ExitStack()
atexit.register(_table_files.close)


def load_recipe(
    given: RecipeLike, overrides: Sequence[str] = (), store: str | os.PathLike[str] | None = None
) -> Recipe:
    store = os.fspath(store) if store else None
    given = _table_files.enter_context(tables_as_files(given))
    if isinstance(given, Recipe):
        return make_recipe(given.model_dump(), overrides, store)
    if isinstance(given, Mapping):
        return make_recipe(given, overrides, store)
    uri = files.absolute(given)
    if uri.lower().endswith((".yaml", ".yml")) and not _is_yolo(uri):
        return read_recipe(uri, overrides, store)
    is_json = uri.lower().endswith(".json") and not os.path.isdir(uri)
    if is_json and re.search(r'"sources"\s*:', text := files.read_text(uri)):
        return parse_recipe(text, uri, overrides, store)
    if files.is_local(uri) and not os.path.exists(uri):
        raise InputError(f"{uri} does not exist; name a recipe file or a folder of images.")
    return make_recipe(
        {"name": name_for(uri), "sources": recognise(uri, open_store(store))}, overrides, store
    )


def _is_yolo(uri: str) -> bool:
    """YOLO's data.yaml describes data, and is no recipe."""
    return files.is_local(uri) and is_yolo_description(local_entry(uri, os.path.basename(uri)))
