"""What a report is made from."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

# Gives a small JPEG for each of some ingested rows of the sample table, in order, or None where it has none.
Previews = Callable[[pa.Table], Iterator[bytes | None]]
# A sample's id or path, the decision, the label and the reason.
DecisionLine = tuple[str, str, str | None, str | None]


@dataclass(frozen=True)
class ReportInputs:
    """`features` and `neighbor_indices` have a row for each value of the samples' `image` column."""

    name: str
    version: str
    samples: pa.Table
    classes: list[str]
    notes: list[str]
    features: np.ndarray | None
    neighbor_indices: np.ndarray | None
    previews: Previews
    # The last version's name and its whole samples.parquet.
    previous: tuple[str, pa.Table] | None
    # The objects of the last version and of this one.
    objects: tuple[pa.Table | None, pa.Table | None] = (None, None)
    # The decisions file, which may also decide on samples that are missing today. None if it is not at hand.
    decisions: Sequence[DecisionLine] | None = None
