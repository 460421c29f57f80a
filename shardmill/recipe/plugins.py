"""Kinds of source and formats that installed packages add through entry points.

A plug-in is imported only when a recipe names it or a form is drawn, so a broken one breaks no other recipe.
"""

import functools
import re
import sys
from contextlib import suppress
from dataclasses import dataclass
from importlib import metadata
from typing import Any, Literal, get_args

from pydantic import BaseModel, GetCoreSchemaHandler, GetJsonSchemaHandler, ValidationError
from pydantic.json_schema import JsonSchemaValue
from pydantic_core import CoreSchema, PydanticKnownError, core_schema

from shardmill.errors import InputError

# A format names a folder of the version, and a kind is part of each id.
_is_name = re.compile(r"[a-z][a-z0-9_-]{0,63}").fullmatch


@dataclass(frozen=True)
class Plugins:
    """Annotates a union of option models, tagged by `key`, and adds the models of an entry point group."""

    group: str
    key: str
    base: type[BaseModel]
    builtin: Any

    def names(self) -> list[str]:
        """Ours, then the installed ones."""
        return list(dict.fromkeys([*self._builtin_names(), *sorted(entry.name for entry in self._entries())]))

    def load(self, name: str) -> Any:
        """The model of an installed plug-in."""
        entry, *others = (entry for entry in self._entries() if entry.name == name)
        where = f"The {self.key} {name!r} comes from the package {_package(entry)}"
        if others:
            raise InputError(f"{where}, and also from {_package(others[0])}; uninstall one")
        try:
            model = entry.load()
        except (Exception, SystemExit) as error:
            raise InputError(
                f"{where}, which can't be imported ({type(error).__name__}: {error}); fix or reinstall it"
            ) from error
        if not (isinstance(model, type) and issubclass(model, self.base)):
            raise InputError(f"{where}, but {entry.value} is no subclass of {self.base.__name__}")
        if missing := sorted(model.__abstractmethods__):
            raise InputError(f"{where}, but {entry.value} has no method {missing[0]}")
        tag = model.model_fields.get(self.key)
        if tag is None or (tag.annotation, tag.default) != (Literal[name], name):
            raise InputError(f'{where}, but {entry.value} lacks `{self.key}: Literal["{name}"] = "{name}"`')
        if not _is_name(name):
            raise InputError(f"{where}; name it with lower-case letters, digits, dashes and underscores")
        return model

    def __get_pydantic_core_schema__(self, source: Any, handler: GetCoreSchemaHandler) -> CoreSchema:
        return core_schema.with_info_wrap_validator_function(
            self._validate, handler(source), serialization=core_schema.simple_ser_schema("any")
        )

    def __get_pydantic_json_schema__(self, schema: Any, handler: GetJsonSchemaHandler) -> JsonSchemaValue:
        union = handler(schema["schema"])
        for name in self.names()[len(self._builtin_names()) :]:
            with suppress(Exception):  # a recipe that uses it gets the error
                choice = handler(self.load(name).__pydantic_core_schema__)
                handler.resolve_ref_schema(choice).setdefault("description", "From an installed package.")
                union["oneOf"].append(choice)
                union["discriminator"]["mapping"][name] = choice["$ref"]
        return union

    def _validate(self, given: Any, builtin: Any, info: core_schema.ValidationInfo) -> Any:
        name = given.get(self.key) if isinstance(given, dict) else getattr(given, self.key, None)
        if not isinstance(name, str) or name in self._builtin_names():
            return builtin(given)
        if name not in self.names():
            expected = ", ".join(map(repr, self.names()))
            context = {"discriminator": repr(self.key), "tag": name, "expected_tags": expected}
            raise PydanticKnownError("union_tag_invalid", context)
        model = self.load(name)
        try:
            return model.model_validate(given, context=info.context)
        except ValidationError as error:
            for detail in error.errors():
                if detail["type"] == "extra_forbidden" and len(detail["loc"]) == 1:
                    known = ", ".join(model.model_fields)
                    raise ValueError(f"unknown key {detail['loc'][0]}, the choices are {known}") from None
            raise

    def _builtin_names(self) -> list[str]:
        return [model.model_fields[self.key].default for model in get_args(self.builtin)]

    def _entries(self) -> metadata.EntryPoints:
        return _installed(tuple(sys.path)).select(group=self.group)


@functools.lru_cache(1)
def _installed(path: tuple[str, ...]) -> Any:
    """Looking takes a read of every package's metadata, so it is done again only for another path."""
    return metadata.entry_points()


def _package(entry: metadata.EntryPoint) -> str:
    return entry.dist.name if entry.dist else entry.module
