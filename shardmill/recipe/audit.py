"""The options of the audit."""

from typing import Literal

from shardmill.recipe.base import Location, Options
from shardmill.recipe.sources import Source

Action = Literal["drop", "flag", "ignore"]


class Audit(Options):
    """What to look for, and whether to drop it, flag it or ignore it."""

    duplicates: Action = "drop"
    """Identical files and edited copies within a split."""
    leaks: Action = "drop"
    """Training images that have a copy in another split, or in `avoid`."""
    labels: Action = "flag"
    """Labels that are probably wrong."""
    outliers: Action = "flag"
    """Images unlike all the others."""
    avoid: list[Source] = []
    """Other data, such as a benchmark, that training images must not copy."""
    decisions: Location | None = None
    """A CSV of id, decision (keep, drop or relabel) and label, which overrules the audit."""

    @property
    def needs_features(self) -> bool:
        return {self.duplicates, self.leaks, self.labels, self.outliers} != {"ignore"}
