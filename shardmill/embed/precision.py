"""Settling what a spec leaves open, by fixed rules and never by a timing."""

import json
from dataclasses import dataclass

import numpy as np

from shardmill.embed.devices import PRECISIONS, fast_precisions, pick_device
from shardmill.embed.engine_factory import Model, shared_engine
from shardmill.embed.engines import Engine
from shardmill.embed.machine_cache import cached, is_cached
from shardmill.embed.models.files import current_revision
from shardmill.embed.probes import trial_pixels
from shardmill.errors import InputError
from shardmill.samples.features import FeatureSpec

# The promise is a mean cosine of 0.99 on the user's pictures, which may fare a little worse than the probes.
LEAST_COSINE = 0.992


@dataclass(frozen=True)
class Resolved:
    """Vectors of one spec are comparable if their revision is equal. Each precision stays close to fp32."""

    revision: str
    precision: str
    dim: int


def resolve(spec: FeatureSpec, device: str, stored: Resolved | None = None) -> Resolved:
    """Pin the revision and the precision. The first call on a machine downloads and tries the model.

    To add to `stored` vectors, their revision is kept, and their precision if the device is fast at it.
    """
    if spec.precision not in PRECISIONS:
        raise InputError(f"precision '{spec.precision}' is unknown: use one of {', '.join(PRECISIONS)}.")
    device = pick_device(device, spec.precision)
    model = Model.of(spec, stored.revision if stored else current_revision(spec.model))
    candidates = _candidates(spec, device)
    if stored and stored.precision in (candidates[:-1] or candidates):
        return stored
    verdict = cached(
        "json", model.key(device, candidates), lambda: _first_faithful(model, candidates, device)
    )
    return Resolved(model.revision, *json.loads(verdict))


def is_resolved(spec: FeatureSpec, device: str) -> bool:
    """Whether this machine has tried the model on a concrete device."""
    return is_cached(
        "json", Model.of(spec, current_revision(spec.model)).key(device, _candidates(spec, device))
    )


def _candidates(spec: FeatureSpec, device: str) -> tuple[str, ...]:
    if spec.precision != "auto":
        return (spec.precision,)
    # The other kinds reproduce another code base's features, value for value.
    return (*fast_precisions(device), "fp32") if spec.preprocessing in ("whole", "text") else ("fp32",)


def can_run(resolved: Resolved, device: str) -> bool:
    """Whether `device` has the hardware for an earlier run's precision."""
    concrete = pick_device(device, resolved.precision if device == "auto" else "fp32")
    return resolved.precision in ("fp32", *fast_precisions(concrete))


def engine_for(model: Model, precision: str, device: str) -> Engine:
    if engine := shared_engine(model, precision, device):
        return engine
    raise InputError(f"Model '{model.spec.model}' has no {precision} form here: use precision 'auto'.")


def _first_faithful(model: Model, candidates: tuple[str, ...], device: str) -> bytes:
    """JSON of the precision and the rows' length. The last candidate is taken untested."""
    *trials, last = candidates
    if trials:
        probes = trial_pixels(model.spec)
        reference = _vectors(model.open("fp32", device), probes)
        for precision in trials:
            if _mean_cosine(reference, _vectors(model.open(precision, device), probes)) >= LEAST_COSINE:
                return json.dumps([precision, reference.shape[1]]).encode()
    row = _vectors(engine_for(model, last, device), trial_pixels(model.spec, 1))
    return json.dumps([last, row.size]).encode()


def _vectors(engine: Engine | None, probes: list[np.ndarray]) -> np.ndarray:
    """NaN, which passes no test, if the model has no such engine."""
    return np.array(list(engine.rows(np.asarray, probes)) if engine else [[np.nan]], np.float64)


def _mean_cosine(first: np.ndarray, second: np.ndarray) -> float:
    with np.errstate(all="ignore"):
        lengths = np.linalg.norm(first, axis=1) * np.linalg.norm(second, axis=1)
        return float(np.mean((first * second).sum(1) / lengths))
