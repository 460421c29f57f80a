"""The options of select."""

from typing import Literal, Self

from pydantic import Field, model_validator

from shardmill.recipe.base import Options


class Filters(Options):
    """Limits that an image must meet. None is set by default."""

    min_side: int | None = Field(default=None, ge=1)
    """The fewest pixels on the shorter side."""
    max_aspect: float | None = Field(default=None, ge=1)
    """The largest ratio of the longer side to the shorter."""
    blurry: bool = False
    """Drop images that are blurred all over, even as thumbnails."""
    blank: bool = False
    """Drop images of one colour."""


class Select(Options):
    """Which of the remaining samples to keep. By default, all."""

    where: str | None = Field(default=None, min_length=1)
    """A SQL condition that samples of every split must meet."""
    per_class: int | None = Field(default=None, ge=1)
    """Samples of each class."""
    total: int | None = Field(default=None, ge=1)
    """Samples in all, as evenly over classes as they allow. Without labels, rare kinds are favoured."""
    fraction: float | None = Field(default=None, gt=0, le=1)
    """A share of what the audit left, in the same proportions."""
    clusters: int | None = Field(default=None, ge=1)
    """For data without labels: how many clusters stand in for classes, each with an equal share."""
    balance_by: str | None = Field(default=None, min_length=1)
    """What stands in for classes: a column, a SQL expression, `cluster`, or `captions` for their words."""
    strategy: Literal["representative", "random", "first", "top", "novel"] = "representative"
    """How to choose within a class. `novel` finds what to label next."""
    by: str | None = Field(default=None, min_length=1)
    """For `top`: the column of numbers whose highest values are kept."""
    short: Literal["keep", "oversample", "error"] = "keep"
    """For a class with too few samples."""
    apply_to: list[str] = ["train"]
    """The splits to filter and select from. `where` acts on all."""
    seed: int = Field(default=0, ge=0)
    """The seed of every random choice."""
    filters: Filters = Filters()
    """Limits on size, shape and quality, applied before balancing."""

    @model_validator(mode="after")
    def _one_size(self) -> Self:
        if sum(size is not None for size in (self.per_class, self.total, self.fraction)) > 1:
            raise ValueError("give only one of per_class, total and fraction")
        return self

    @model_validator(mode="after")
    def _top_has_a_column(self) -> Self:
        if self.strategy == "top" and not self.by:
            raise ValueError("strategy top needs by, the column to rank samples by")
        if self.by and self.strategy != "top":
            raise ValueError("by needs strategy: top")
        return self

    @model_validator(mode="after")
    def _choices_have_a_size(self) -> Self:
        choice = "balance_by" if self.balance_by else f"strategy {self.strategy}"
        if (self.balance_by or self.strategy in ("top", "novel")) and not self.has_size:
            raise ValueError(f"{choice} needs one of per_class, total and fraction")
        if self.balances_by("captions") and self.short == "oversample":
            raise ValueError("short: oversample would repeat the sample of every rare word; leave it out")
        return self

    def balances_by(self, name: str) -> bool:
        return (self.balance_by or "").strip().lower() == name

    @property
    def has_size(self) -> bool:
        return bool(self.per_class or self.total or self.fraction)

    @property
    def needs_features(self) -> bool:
        by_clusters = self.clusters is not None or self.balances_by("cluster")
        return self.has_size and (self.strategy in ("representative", "novel") or by_clusters)

    @property
    def names_columns(self) -> bool:
        return bool(self.where or self.by or self.balance_by)
