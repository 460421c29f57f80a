"""The options of a user's steps."""

import os
import re
from typing import Any, Self

from pydantic import JsonValue, ValidationInfo, field_validator, model_validator

from shardmill.recipe.base import Anchor, Location, Options
from shardmill.store import files


class Step(Options):
    """A function that is marked with `@shardmill.step`."""

    use: str
    """module:function. The module is installed, or lies beside the recipe."""
    options: dict[str, JsonValue] = {}
    """The function's keyword arguments."""
    folder: Location | None = None
    """Where to look first. By default the recipe's folder, else the working directory."""

    @model_validator(mode="before")
    @classmethod
    def _name_alone(cls, given: Any) -> Any:
        return {"use": given} if isinstance(given, str) or callable(given) else given

    @field_validator("use", mode="before")
    @classmethod
    def _names_a_function(cls, use: Any) -> Any:
        if callable(use):
            use = f"{use.__module__}:{getattr(use, '__qualname__', '')}"
        if not (isinstance(use, str) and re.fullmatch(r"\w+(\.\w+)*:\w+", use.strip())):
            raise ValueError("name a top-level function as module:function, such as quality:sharpness")
        return use.strip()

    @model_validator(mode="after")
    def _beside_the_recipe(self, info: ValidationInfo) -> Self:
        if not self.folder and isinstance(anchor := info.context, Anchor):
            self.folder = anchor.folder if anchor.folder and files.is_local(anchor.folder) else os.getcwd()
        return self
