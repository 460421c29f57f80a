"""The options of the audit."""

from typing import Literal

from shardmill.recipe.base import Location, NameOrLocation, Options
from shardmill.recipe.sources import Source

Action = Literal["drop", "flag", "ignore"]
DEFAULT_TEXT_MODEL = "google/siglip-base-patch16-224"
NO_MODEL = "none"


class Audit(Options):
    """What to look for, and whether to drop it, flag it or ignore it."""

    duplicates: Action = "drop"
    """Copies within a split: identical files, and those proven to be the same picture."""
    leaks: Action = "drop"
    """Training images that have a copy in another split, or in `avoid`."""
    lookalikes: Action | None = None
    """Bursts, video frames, watermarked copies and other mere resemblances.

    By default `flag`, or `ignore` where `duplicates` and `leaks` both are.
    """
    labels: Action = "flag"
    """Labels that are probably wrong."""
    outliers: Action = "flag"
    """Images unlike all the others."""
    captions: Action = "ignore"
    """Captions that don't fit their picture, file names and boilerplate. It loads a large model."""
    caption_model: NameOrLocation | None = None
    """A CLIP or SigLIP, or `none`. By default `embed.model` if it is one, else SigLIP's base model."""
    apply_to: list[str] | None = None
    """The splits in which `drop` acts; elsewhere it flags. By default train and the splits carved from it."""
    avoid: list[Source] = []
    """Other data, such as a benchmark, that training images must not copy."""
    decisions: Location | None = None
    """A CSV of id, decision (keep, drop or relabel) and label, which overrules the audit."""

    @property
    def lookalike_action(self) -> Action:
        return self.lookalikes or ("ignore" if self.duplicates == self.leaks == "ignore" else "flag")

    @property
    def scores_captions(self) -> bool:
        return self.captions != "ignore" and self.caption_model != NO_MODEL

    @property
    def compares_images(self) -> bool:
        return {self.duplicates, self.leaks, self.lookalike_action} != {"ignore"}

    @property
    def needs_features(self) -> bool:
        return self.compares_images or {self.labels, self.outliers} != {"ignore"}
