"""What a step is given."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, TypeVar

import numpy as np
import pyarrow as pa

from shardmill.embed import Resolved
from shardmill.embed.models.towers import token_count
from shardmill.embed.text.encoding import embed_phrases
from shardmill.samples.features import FeatureSpec
from shardmill.samples.pixels import read_images
from shardmill.samples.schema import user_columns
from shardmill.samples.vectors import unit_rows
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


class VectorsNeededError(BaseException):
    """The step asked for a model's vectors, which it was not given yet. "" is the recipe's CLIP or SigLIP."""

    def __init__(self, model: str) -> None:
        self.model = model


@dataclass(frozen=True)
class StepModel:
    """A model that a step asked for. The samples have `segment.NAME` and `vector.NAME` for its vectors."""

    spec: FeatureSpec
    resolved: Resolved
    device: str


def rows_for_steps(samples: pa.Table) -> pa.Table:
    theirs = user_columns(samples)
    return samples.select([*ROW_COLUMNS, *theirs]).rename_columns([*ROW_COLUMNS, *theirs.values()])


class Batch:
    """Some samples. Each attribute is read when it is first asked for, in the same order as the others."""

    def __init__(self, store: Store, samples: pa.Table, models: Mapping[str, StepModel]) -> None:
        self._store = store
        self._models = models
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
        return self._matrix("")

    def vectors(self, model: str | None = None) -> np.ndarray:
        """Any image model's vectors, of length 1, from the store's cache. By default the CLIP or SigLIP's."""
        self._model(model)
        return unit_rows(self._matrix(f".{model or ''}"))

    def text_vectors(self, texts: Iterable[str], model: str | None = None) -> np.ndarray:
        """A vector of length 1 for each text, to compare with `vectors(model)`. NaN if it is unreadable."""
        if model and model not in self._models:
            token_count(model)  # before all the images are embedded by a model that reads no text
        found, texts = self._model(model), [texts] if isinstance(texts, str) else list(texts)
        return embed_phrases(found.spec, found.resolved, found.device, texts)

    def _model(self, model: str | None) -> StepModel:
        if (name := str(model or "")) not in self._models:
            raise VectorsNeededError(name)
        return self._models[name]

    def _matrix(self, suffix: str) -> np.ndarray:
        segments, spans = self._samples[f"segment{suffix}"], self._samples[f"vector{suffix}"]
        if spans.null_count:
            raise ValueError("the model gave the image no vector, or one that is zero or not finite")
        return _read(lambda: read_matrix(self._store, segments, spans, np.float32))


def _read(action: Callable[[], T]) -> T:
    try:
        return action()
    except Exception as error:
        raise ReadError from error
