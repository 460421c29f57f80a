"""Turning images into vectors."""

import functools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from shardmill.embed.devices import device_name, pick_device
from shardmill.embed.engine_factory import Model
from shardmill.embed.engines import CoreEngine, Engine
from shardmill.embed.precision import Resolved, engine_for
from shardmill.embed.preprocessing import prepare
from shardmill.samples.features import FeatureSpec

# A quarter of the pixels of 224, and a whole number of patches of 14 or 16.
QUICK_SIZE = 112


@dataclass(frozen=True)
class Embedder:
    """Uses every core or GPU by itself. Calls from several threads share them."""

    spec: FeatureSpec
    resolved: Resolved
    engine: Engine
    device_name: str
    notes: tuple[str, ...] = ()  # sentences for the run's summary

    def embed(self, images: Iterable[bytes], progress: Callable[[int], None] | None = None) -> np.ndarray:
        """float32 (n, dim) in order, with a row of NaN for an image that doesn't decode.

        `progress` is called in the caller's thread with the number of images finished since its last call.
        """
        return np.fromiter(self.rows(images, progress), np.dtype((np.float32, (self.resolved.dim,))))

    def rows(
        self, images: Iterable[bytes], progress: Callable[[int], None] | None = None
    ) -> Iterator[np.ndarray]:
        """The rows of `embed` as they come. The engine works ahead, so a long stream never drains it."""
        failed = np.full(self.resolved.dim, np.nan, np.float32)
        for row in self.engine.rows(functools.partial(prepare, spec=self.spec), images):
            if progress:
                progress(1)
            yield failed if row is None else row


def load(spec: FeatureSpec, resolved: Resolved, device: str) -> Embedder:
    """The model loads once a process, and specs that differ only in `flip` share it."""
    model = Model.of(spec, resolved.revision)
    device = pick_device(device, resolved.precision)
    engine = engine_for(model, resolved.precision, device)
    on_torch = isinstance(engine, CoreEngine) and engine.in_torch
    by_choice = spec.preprocessing == "native" or spec.precision not in ("auto", "fp32")
    if on_torch and not by_choice and (reason := model.export_failure()):
        note = (
            f"The model {spec.model} could not be exported to ONNX ({reason}), so it runs in torch without "
            "int8, which is much slower on a CPU; for speed, choose another model or use a GPU."
        )
        return Embedder(spec, resolved, engine, device_name(device), (note,))
    return Embedder(spec, resolved, engine, device_name(device))


def quicker_setting(spec: FeatureSpec) -> str | None:
    """A `--set` that would embed markedly faster, if there is one."""
    if spec.preprocessing != "whole":
        return None
    changes = ["--set embed.precision=auto"] if spec.precision == "fp32" else []
    if spec.size**2 >= 2 * QUICK_SIZE**2:
        changes.append(f"--set embed.size={QUICK_SIZE}")
    return " ".join(changes) or None
