"""The recipe: the YAML file, the flow's parameter and the UI's form."""

from collections import Counter
from typing import Annotated

from pydantic import (
    Field,
    SerializationInfo,
    SerializerFunctionWrapHandler,
    field_validator,
    model_serializer,
)

from shardmill.recipe.audit import Audit
from shardmill.recipe.base import NAME_PATTERN, Location, Options
from shardmill.recipe.compute import Compute
from shardmill.recipe.outputs import Output, WebDatasetOutput
from shardmill.recipe.secrets import as_references
from shardmill.recipe.select import Select
from shardmill.recipe.sources import Source
from shardmill.recipe.stages import Download, Embed, Neighbors
from shardmill.recipe.steps import Step


class Recipe(Options):
    """How raw images become a dataset."""

    name: str = Field(pattern=NAME_PATTERN)
    """Letters, digits, dots, dashes and underscores."""
    sources: list[Source] = Field(min_length=1)
    """Where the images come from."""
    classes: list[str] | None = None
    """The classes, in index order. By default, the source's order, else sorted."""
    splits: dict[str, Annotated[float, Field(gt=0, lt=1)]] = {}
    """Shares of train to carve off, such as {val: 0.1}."""
    split_seed: int = 0
    """The seed of the hash that carves splits."""
    download: Download = Download()
    embed: Embed | None = None
    """Left out, the default model runs only if something needs features."""
    neighbors: Neighbors = Neighbors()
    audit: Audit = Audit()
    steps: list[Step] = []
    """Your own functions, which add columns after the audit."""
    select: Select = Select()
    outputs: list[Output] = Field([WebDatasetOutput()], min_length=1)
    """The formats to write."""
    store: Location | None = None
    """Where results go. By default SHARDMILL_STORE, else ./shardmill-store."""
    max_failed: float = Field(0.5, ge=0, le=1)
    """The largest share of a source's images that may fail."""
    max_shrink: float = Field(0.1, ge=0, le=1)
    """The largest share that a source or a split may lose since the latest version."""
    max_dropped: float = Field(0.5, ge=0, le=1)
    """The largest share of a split that the audit may drop, identical files aside."""
    keep_last: int | None = Field(None, ge=1)
    """After each run, delete all but this many versions, and the cache that only they used."""
    keep_days: float = Field(0, ge=0)
    """With keep_last, also keep versions younger than this."""
    keep_downloads_days: float = Field(30, ge=0)
    """With keep_last, how long an unused download stays."""
    compute: Compute = Compute()

    @model_serializer(mode="wrap", when_used="json")
    def _for_prefect(self, dump: SerializerFunctionWrapHandler, info: SerializationInfo):  # type: ignore[no-untyped-def]
        # A return type would replace the recipe's schema.
        return as_references(self, dump, info)

    @property
    def embedding(self) -> Embed:
        return self.embed or Embed()

    @field_validator("classes")
    @classmethod
    def _classes_differ(cls, classes: list[str] | None) -> list[str] | None:
        if classes and len(set(classes)) < len(classes):
            twice = Counter(classes).most_common(1)[0][0]
            raise ValueError(f"{twice!r} is listed twice; list each class once")
        return classes

    @field_validator("splits")
    @classmethod
    def _train_remains(cls, splits: dict[str, float]) -> dict[str, float]:
        if "train" in splits or sum(splits.values()) >= 1:
            raise ValueError(
                "name only the splits to carve from train, with shares that add up to less than 1"
            )
        return splits

    @field_validator("outputs")
    @classmethod
    def _formats_differ(cls, outputs: list[Output]) -> list[Output]:
        if len({output.format for output in outputs}) < len(outputs):
            raise ValueError("each format has one folder in a version; list each format once")
        return outputs
