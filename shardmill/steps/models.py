"""An option that names an image model."""

from typing import Any

from shardmill import embed


class Model(str):
    """Annotate a step's option with it: a name on the hub, or a path that starts at the recipe's folder.

    The model is checked before any work, and the step runs again when its `identity` changes.
    """

    @property
    def identity(self) -> str:
        """A hub model's name, or the hash of a local model's content."""
        return embed.model_identity(self)

    @classmethod
    def __get_pydantic_core_schema__(cls, source: Any, handler: Any) -> Any:
        from pydantic_core import core_schema

        from shardmill.recipe.base import NameOrLocation

        return core_schema.no_info_after_validator_function(cls, handler.generate_schema(NameOrLocation))
