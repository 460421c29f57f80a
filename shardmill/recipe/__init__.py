"""The options of a run, as pydantic models."""

from shardmill.recipe.model import Recipe
from shardmill.recipe.outputs import FormatPlugin
from shardmill.recipe.sources import SourcePlugin

__all__ = ["FormatPlugin", "Recipe", "SourcePlugin"]
