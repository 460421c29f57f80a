"""The samples nearest to one of them, to an uploaded picture or to some words."""

import functools
import hashlib
import threading
from typing import Any

import numpy as np

from shardmill.dataset import Dataset, read_query, vectors_of
from shardmill.errors import InputError
from shardmill.view.table import row_of, rows_of

NEAREST = 1000
_NEIGHBORS = 12
_UPLOADS = 8


class Search:
    KINDS = ("like", "upload", "text")

    def __init__(self, dataset: Dataset) -> None:
        self._dataset = dataset
        # The first search loads the features or a model, which once is enough.
        self._lock = threading.RLock()
        self._uploads: dict[str, bytes] = {}
        self._nearest = functools.lru_cache(32)(self._find)

    def distances(self, kind: str, value: str) -> np.ndarray:
        """For each sample, or NaN beyond the nearest."""
        with self._lock:
            nearest = self._nearest(kind, value)
        found = np.full(len(self._dataset.samples), np.nan)
        found[list(nearest)] = list(nearest.values())
        return found

    def neighbors(self, row: int) -> dict[int, float]:
        with self._lock:
            return self._by_row(self._dataset.similar(self._dataset.samples["id"][row].as_py(), _NEIGHBORS))

    def features(self, images: np.ndarray) -> np.ndarray:
        """By the samples' `image`, which spares the lookup of a million ids."""
        with self._lock:
            vectors = vectors_of(self._dataset)
        return vectors.take(images)

    def upload(self, data: bytes) -> str:
        """The name under which the picture can be searched by. It stays in memory."""
        name, data = hashlib.sha256(data).hexdigest()[:16], read_query(data)
        self._uploads = dict(list(self._uploads.items())[1 - _UPLOADS :]) | {name: data}
        return name

    def uploaded(self, name: str) -> bytes:
        if (data := self._uploads.get(name)) is None:
            raise InputError("The picture of this search is gone; upload it again.")
        return data

    def _find(self, kind: str, value: str) -> dict[int, float]:
        if kind == "text":
            return self._by_row(self._dataset.similar(text=value, count=NEAREST))
        if kind == "upload":
            return self._by_row(self._dataset.similar(self.uploaded(value), NEAREST))
        # First, since `similar` takes for a path whatever is no id.
        row = row_of(self._dataset.samples, value)
        return self._by_row(self._dataset.similar(value, NEAREST - 1)) | {row: -np.inf}

    def _by_row(self, matches: list[dict[str, Any]]) -> dict[int, float]:
        rows = rows_of(self._dataset.samples, [match["id"] for match in matches])
        return {row: match["distance"] for row, match in zip(rows, matches, strict=True)}
