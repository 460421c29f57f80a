"""Batches on a device, each copied while the one before it is in use."""

import copy
import dataclasses
from collections.abc import Iterable, Iterator, Mapping, MutableMapping
from typing import Any

import torch


class Prefetcher:
    """Wraps any iterable of batches, and yields them on `device`.

    A batch is a tensor, an object with a `to` method, or any nesting of them in dicts, lists, tuples and
    dataclasses. Everything else in it stays as it is. On CUDA, the next batch is copied on a stream of its
    own. On the CPU, batches pass through untouched.
    """

    def __init__(self, iterable: Iterable[Any], device: str | int | torch.device) -> None:
        self.iterable = iterable
        self.device = torch.device(device)

    def __len__(self) -> int:
        return len(self.iterable)  # type: ignore[arg-type]

    def __iter__(self) -> Iterator[Any]:
        if self.device.type == "cpu":
            return iter(self.iterable)
        if self.device.type == "cuda":
            return self._one_ahead()
        return (_moved(batch, self.device) for batch in self.iterable)

    def _one_ahead(self) -> Iterator[Any]:
        copying = torch.cuda.Stream(self.device)
        waiting: list[Any] = []
        try:
            for batch in self.iterable:
                working = torch.cuda.current_stream(self.device)
                working.wait_stream(copying)
                # The copy may reuse the memory of a batch that queued kernels still read. Waiting for them
                # covers the tensors inside opaque objects too, which `record_stream` could not reach.
                copying.wait_stream(working)
                with torch.cuda.stream(copying):
                    waiting.append(_moved(batch, self.device))
                if len(waiting) > 1:
                    yield waiting.pop(0)
        except Exception:
            # A batch that came before the failure is still the caller's.
            torch.cuda.current_stream(self.device).wait_stream(copying)
            yield from waiting
            raise
        torch.cuda.current_stream(self.device).wait_stream(copying)
        yield from waiting


def _moved(value: Any, device: torch.device) -> Any:
    if isinstance(value, torch.Tensor):
        if device.type != "cuda":
            return value.to(device)
        # Only a copy from pinned memory overlaps with other work.
        pinnable = value.device.type == "cpu" and value.layout == torch.strided
        return (value.pin_memory() if pinnable else value).to(device, non_blocking=True)
    if callable(getattr(value, "to", None)):
        moved = value.to(device)
        return value if moved is None else moved
    if isinstance(value, Mapping):
        moved = copy.copy(value) if isinstance(value, MutableMapping) else {}
        for key, item in value.items():
            moved[key] = _moved(item, device)
        return moved
    if isinstance(value, list | tuple):
        items = [_moved(item, device) for item in value]
        return value._make(items) if hasattr(value, "_make") else type(value)(items)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        moved = copy.copy(value)
        for field in dataclasses.fields(value):
            object.__setattr__(moved, field.name, _moved(getattr(value, field.name), device))
        return moved
    return value
