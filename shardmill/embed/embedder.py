"""Settling what a spec means on this machine, and turning images into vectors."""

import dataclasses
import functools
import threading
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import numpy as np
from PIL import Image

from shardmill.embed.devices import fast_precisions, pick_device
from shardmill.embed.engines import Engine, open_engine
from shardmill.embed.files import current_revision
from shardmill.embed.pictures import fit, prepare
from shardmill.errors import InputError
from shardmill.samples.features import FeatureSpec

VERSION = 1

_loading = threading.RLock()


@dataclass(frozen=True)
class Resolved:
    """What a spec leaves open. Vectors are comparable only if this is equal too."""

    revision: str
    precision: str
    dim: int


@dataclass(frozen=True)
class Embedder:
    spec: FeatureSpec
    resolved: Resolved
    engine: Engine

    def embed(self, images: Iterable[bytes], progress: Callable[[int], None] | None = None) -> np.ndarray:
        """float32 (n, dim) in order, with a row of NaN for an image that doesn't decode.

        `progress` is called in the caller's thread with the number of images finished since its last call.
        """
        failed = np.full(self.resolved.dim, np.nan, np.float32)

        def rows() -> Iterator[np.ndarray]:
            for row in self.engine.rows(functools.partial(prepare, spec=self.spec), images):
                yield failed if row is None else row
                if progress:
                    progress(1)

        return np.fromiter(rows(), np.dtype((np.float32, (self.resolved.dim,))))


def resolve(spec: FeatureSpec, device: str) -> Resolved:
    revision = current_revision(spec.model)
    precision = "fp32" if spec.precision in ("auto", "int8") else spec.precision
    engine = _engine(spec, revision, precision, pick_device(device, precision))
    (row,) = engine.rows(functools.partial(fit, spec=spec), [Image.new("RGB", (64, 64))])
    return Resolved(revision, precision, np.size(row))


def can_run(resolved: Resolved, device: str) -> bool:
    """Whether `device` has the hardware to add vectors to those of an earlier run."""
    concrete = pick_device(device, resolved.precision if device == "auto" else "fp32")
    return resolved.precision in ("fp32", *fast_precisions(concrete))


def load(spec: FeatureSpec, resolved: Resolved, device: str) -> Embedder:
    """The model loads once a process, and specs that differ only in `flip` share it."""
    engine = _engine(spec, resolved.revision, resolved.precision, pick_device(device, resolved.precision))
    return Embedder(spec, resolved, engine)


def quicker_setting(spec: FeatureSpec) -> str | None:
    """A `--set` that would embed markedly faster, if there is one."""
    if spec.preprocessing != "whole":
        return None
    return "--set embed.size=112" if spec.size >= 160 else None


_open_once = functools.cache(open_engine)


def _engine(spec: FeatureSpec, revision: str, precision: str, device: str) -> Engine:
    with _loading:
        engine = _open_once(
            dataclasses.replace(spec, flip=False, precision="auto"), revision, precision, device
        )
    if engine is None:
        raise InputError(f"Model '{spec.model}' has no {precision} form: use precision 'auto'.")
    return engine
