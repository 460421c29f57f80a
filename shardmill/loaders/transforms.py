"""The user's transform: calling it, seeding it, and making a batch of its results."""

import contextlib
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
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


def collate(results: list[Any], *, shared: bool) -> Any:
    """Stacked when all the results have one shape, else listed. A PIL image becomes a uint8 tensor."""
    shapes: list[list[Any]] = [[] for _ in results]
    results = list(map(_with_tensors, results, shapes))
    if any(one != shapes[0] for one in shapes):
        return results
    return _stacked_in_shared_memory(results) if shared else default_collate(results)


def _stacked_in_shared_memory(values: Sequence[Any]) -> Any:
    """What `default_collate` gives. Moving its result there afterwards would cost a worker about 7%."""
    first = values[0]
    if type(first) in (list, tuple):
        return [_stacked_in_shared_memory(column) for column in zip(*values, strict=True)]
    if type(first) is dict:
        return {key: _stacked_in_shared_memory([value[key] for value in values]) for key in first}
    if isinstance(first, torch.Tensor) and first.layout == torch.strided and not first.requires_grad:
        return torch.stack(tuple(values), out=first.new_empty((len(values), *first.shape)).share_memory_())
    return default_collate(list(values))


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
