"""A version's neighbors.h5 or text_search.h5: a vector for each distinct image, and searches among them."""

import json
import os
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING

import h5py
import numpy as np

from shardmill.errors import DamagedError, InputError
from shardmill.knn import Neighbors
from shardmill.knn.files import open_features
from shardmill.knn.job import no_neighbors
from shardmill.samples.blocks import blocks, copy_rows, in_threads
from shardmill.samples.features import FeatureSpec
from shardmill.samples.vectors import unit_rows
from shardmill.store import files
from shardmill.store.hdf5 import read_rows
from shardmill.store.objects import file_sha256
from shardmill.store.versions import NEIGHBORS, Version

if TYPE_CHECKING:
    from shardmill.embed import Embedder

_ROWS_AT_ONCE = 4096


class Vectors:
    """Images are known by their number, the `image` of samples.parquet, which is −1 for none.

    A remote file is downloaded once, and removed with this object.
    """

    def __init__(self, version: Version, name: str = NEIGHBORS) -> None:
        if name not in version.files:
            raise InputError(f"{version.uri} has no features; name `embed` in its recipe and run it again.")
        self._uri, self._sha256 = version.file_uri(name), version.files[name]["sha256"]
        self._verified = False
        copy, owner = ExitStack(), os.getpid()
        weakref.finalize(self, lambda: copy.close() if os.getpid() == owner else None)
        try:
            self._path = copy.enter_context(files.local_copy(self._uri))
        except FileNotFoundError as error:
            raise DamagedError(self._uri, "is missing; run the recipe again to rebuild it.") from error
        with self._opened() as file:
            self.metric, self._attributes = str(file.attrs["metric"]), dict(file.attrs)
            self._k = file["indices"].shape[1] if name == NEIGHBORS else 0
            self._features = open_features(self._path, "features")

    def __len__(self) -> int:
        return len(self._features)

    def take(self, images: np.ndarray) -> np.ndarray:
        self._verify()
        found = np.full((len(images), self._features.shape[1]), np.nan, np.float32)
        known = np.flatnonzero(images >= 0)
        for start in range(0, len(known), _ROWS_AT_ONCE):
            rows = known[start : start + _ROWS_AT_ONCE]
            found[rows] = copy_rows(self._features, images[rows])
        return found

    def graph(self, images: np.ndarray) -> Neighbors:
        self._verify()
        found, known = no_neighbors(len(images), self._k), images >= 0
        with self._opened() as file:
            for name, values in found._asdict().items() if self._k else ():
                values[known] = read_rows(file[name], images[known])
        return found

    def nearest(self, query: int | bytes, images: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
        """The places in `images` of those nearest to a stored image or a new one, and their distances."""
        distances = np.full(len(self), np.inf)
        if isinstance(query, int):
            with self._opened() as file:
                stored = file["indices"][query]
                distances[stored[stored >= 0]] = file["distances"][query][stored >= 0]
            distances[query] = 0
        if np.isfinite(distances[images]).sum() < min(count, len(images)):
            vector = self._features[query] if isinstance(query, int) else self._model.embed([query])[0]
            distances = self._distances(np.asarray(vector, np.float32), self.metric)
        return _closest(distances[images], count)

    @property
    def reads_text(self) -> bool:
        """Whether the vectors are those of a CLIP or a SigLIP."""
        from shardmill.embed.models.towers import reads_text
        from shardmill.recipe.stages import DEFAULT_MODEL

        model = json.loads(self._attributes.get("spec", "{}")).get("model", DEFAULT_MODEL)
        return model != DEFAULT_MODEL and reads_text(model)

    def nearest_to_text(self, text: str, images: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
        """Like `nearest`, and always by cosine."""
        from shardmill.embed import Resolved
        from shardmill.embed.text.encoding import embed_phrases

        spec, resolved = (json.loads(self._attributes[name]) for name in ("spec", "resolved"))
        (query,) = embed_phrases(FeatureSpec(**spec), Resolved(**resolved), "auto", [text])
        if np.isnan(query).any():
            raise InputError(f"The model {spec['model']} can't read {text!r}; search in English.")
        return _closest(self._distances(query, "cosine")[images], count)

    def _distances(self, query: np.ndarray, metric: str) -> np.ndarray:
        """To every image, a block at a time. By cosine, a blank vector is at infinity."""

        def to_block(rows: slice) -> np.ndarray:
            vectors = copy_rows(self._features, rows).astype(np.float64)
            if metric == "l2":
                return np.linalg.norm(vectors - query, axis=1)
            cosines = unit_rows(vectors) @ unit_rows(query[None].astype(np.float64))[0]
            return np.where(vectors.any(1), (1 - cosines).clip(0), np.inf)

        return np.concatenate(in_threads(to_block, blocks(len(self), _ROWS_AT_ONCE)))

    @cached_property
    def _model(self) -> "Embedder":
        from shardmill import embed

        if "spec" not in self._attributes:
            raise InputError(
                "This dataset has your own vectors, so no model can embed a new image; "
                "search by a sample's id."
            )
        resolved = embed.Resolved(**json.loads(self._attributes["resolved"]))
        if not embed.can_run(resolved, "auto"):
            # Every precision stays close to fp32, which is close enough for a search.
            resolved = replace(resolved, precision="fp32")
        return embed.load(FeatureSpec(**json.loads(self._attributes["spec"])), resolved, "auto")

    def _verify(self) -> None:
        """Before stored values are handed out. A search, which may read one row, doesn't wait for this."""
        if not self._verified and file_sha256(self._path) != self._sha256:
            raise DamagedError(self._uri, "is corrupt; delete it and run the recipe again to rebuild it.")
        self._verified = True

    @contextmanager
    def _opened(self) -> Iterator[h5py.File]:
        try:
            with h5py.File(self._path, "r") as file:
                yield file
        except (OSError, KeyError) as error:
            problem = f"can't be read ({error}); run the recipe again to rebuild it."
            raise DamagedError(self._uri, problem) from error


def _closest(distances: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    places = np.flatnonzero(np.isfinite(distances))
    places = places[np.argsort(distances[places], kind="stable")[:count]]
    return places, distances[places]
