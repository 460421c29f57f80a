"""The options of a run, as pydantic models."""

from shardmill.recipe.model import Recipe

__all__ = ["Recipe"]
