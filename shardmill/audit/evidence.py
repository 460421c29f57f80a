"""What the audit is given, and what it gives back."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import pyarrow as pa

from shardmill.audit.memo import Kind, Memo

if TYPE_CHECKING:
    from shardmill.knn import Neighbors


@dataclass(frozen=True)
class Evidence:
    """What is known of the distinct images, by the numbers in the table's `image` column."""

    features: np.ndarray
    graph: "Neighbors"
    metric: str
    # Row i holds the nearest training images of evaluation_images[i].
    to_train: "Neighbors"
    evaluation_images: np.ndarray
    grays: Callable[[np.ndarray], np.ndarray]
    previews: Callable[[np.ndarray], Iterator[bytes]]
    # The proof.VERDICT of each pair of images, from their files.
    verdicts: Callable[[np.ndarray, np.ndarray], np.ndarray]
    memo: Memo | None = None

    def recall(
        self, kind: Kind, dtype: np.dtype, measure: Callable[..., np.ndarray], *images: np.ndarray
    ) -> np.ndarray:
        return self.memo.recall(kind, dtype, measure, *images) if self.memo else measure(*images)


class Findings(NamedTuple):
    samples: pa.Table
    notes: list[str]
