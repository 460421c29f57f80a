"""The user's transform: calling it, seeding it, and making a batch of its results."""

import contextlib
import random
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch.utils.data import default_collate

Transform = Callable[[Image.Image], Any]


def apply_transform(transform: Callable[..., Any], *arguments: Any, sample: object) -> Any:
    """A StopIteration becomes an error, since every loop above would take it for the end of the epoch."""
    try:
        return transform(*arguments)
    except StopIteration as error:
        raise RuntimeError(f"The transform raised StopIteration at sample {sample}.") from error


def seed_generators(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.default_generator.manual_seed(seed)


@contextlib.contextmanager
def generators_restored() -> Iterator[None]:
    """Without workers, a transform shares the global generators with the training loop."""
    states = random.getstate(), np.random.get_state(), torch.get_rng_state()
    try:
        yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])
        torch.set_rng_state(states[2])


def collate(results: list[Any]) -> Any:
    """Stacked when all the results have one shape, else listed. A PIL image becomes a uint8 tensor."""
    shapes: list[list[Any]] = [[] for _ in results]
    results = list(map(_with_tensors, results, shapes))
    return default_collate(results) if all(one == shapes[0] for one in shapes) else results


def _with_tensors(value: Any, shapes: list[Any]) -> Any:
    """Also adds the shape of each leaf to `shapes`."""
    if isinstance(value, Mapping):
        inner = {key: _with_tensors(item, shapes) for key, item in value.items()}
        return value if all(inner[key] is value[key] for key in inner) else inner
    if isinstance(value, list | tuple):
        items = [_with_tensors(item, shapes) for item in value]
        return value._make(items) if hasattr(value, "_make") else type(value)(items)
    if isinstance(value, Image.Image):
        value = torch.from_numpy(np.atleast_3d(np.array(value))).permute(2, 0, 1)
    shapes.append(getattr(value, "shape", None))
    return value
