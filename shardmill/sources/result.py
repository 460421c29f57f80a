"""What the reader of each kind of source hands back."""

from dataclasses import dataclass, field
from typing import Any

import pyarrow as pa


@dataclass
class Found:
    """One source's samples, in its natural order.

    `samples` has the columns of `entries.ENTRIES`, and any of `schema.LISTED` and the user's. Its `split`
    holds the source's own words, and a row with a `reason` has failed. A row without a split, where
    others have one, is left out. `objects` has `schema.OBJECTS`' columns, with `row`, the sample's number, in
    place of `id`.
    """

    samples: pa.Table
    objects: pa.Table | None = None
    classes: list[str] = field(default_factory=list)  # only where the source numbers them
    categories: list[dict[str, Any]] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}" + ("" if number == 1 else "es" if noun.endswith("s") else "s")
