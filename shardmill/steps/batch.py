"""What a step is given."""

from collections.abc import Callable
from functools import cached_property
from typing import TYPE_CHECKING, TypeVar

import numpy as np
import pyarrow as pa

from shardmill.samples.pixels import read_images
from shardmill.samples.schema import user_columns
from shardmill.store.objects import Store
from shardmill.store.segments import read_matrix
from shardmill.threads import thread_map

if TYPE_CHECKING:
    from PIL.Image import Image

T = TypeVar("T")
# Scores and row numbers are left out: they depend on the other samples, so no result could be kept.
ROW_COLUMNS = (
    *("id", "source", "sha256", "split", "label", "width", "height", "status"),
    *("source_name", "labels", "captions", "group"),
)


class ReadError(BaseException):
    """Carries a fault of the store past the step's own `except Exception`, since no sample is to blame."""


class FeaturesNeededError(BaseException):
    """The step asked for vectors, and the run has none yet."""


def rows_for_steps(samples: pa.Table) -> pa.Table:
    theirs = user_columns(samples)
    return samples.select([*ROW_COLUMNS, *theirs]).rename_columns([*ROW_COLUMNS, *theirs.values()])


class Batch:
    """Some samples. Each attribute is read when it is first asked for, in the same order as the others."""

    def __init__(self, store: Store, samples: pa.Table) -> None:
        self._store = store
        self._samples = samples

    def __len__(self) -> int:
        return len(self._samples)

    @cached_property
    def rows(self) -> pa.Table:
        """The samples' own columns, with those of the source and of earlier steps."""
        return rows_for_steps(self._samples)

    @cached_property
    def images(self) -> "list[Image]":
        """In RGB, at full size, as they are displayed."""
        from shardmill.images import decode

        return list(thread_map(decode, _read(lambda: list(read_images(self._samples)))))

    @cached_property
    def features(self) -> np.ndarray:
        """The vectors of the recipe's `embed`, as float32."""
        if "vector" not in self._samples.column_names:
            raise FeaturesNeededError
        segments, spans = self._samples["segment"], self._samples["vector"]
        return _read(lambda: read_matrix(self._store, segments, spans, np.float32))


def _read(action: Callable[[], T]) -> T:
    try:
        return action()
    except Exception as error:
        raise ReadError from error
