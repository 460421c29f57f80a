"""Memory for batches, used again once the last tensor on it is gone.

A batch of detection images takes tens of megabytes, and the kernel needs longer to hand out fresh pages than
decoding and resizing need to fill them.
"""

import math
import os
import weakref
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch.utils.data import get_worker_info

# A buffer's first byte is 1 while it is lent. The rest of the header keeps the tensor aligned.
_HEADER = 64
_REMEMBERED = 8


@dataclass(frozen=True)
class Loan:
    """Part of a buffer. It arrives in another process as a tensor, whose end frees the buffer."""

    buffer: torch.Tensor
    shape: tuple[int, ...]
    dtype: torch.dtype

    def __reduce__(self) -> tuple[Any, ...]:
        return _take, (self.buffer, self.shape, self.dtype)

    def to_fill(self) -> torch.Tensor:
        return _body(self.buffer, self.shape, self.dtype).view(self.dtype).view(self.shape)

    def hand_over(self) -> Any:
        """What to put into the batch, once it is filled."""
        return self if get_worker_info() else _take(self.buffer, self.shape, self.dtype)


@dataclass
class Buffers:
    """One process's buffers. A batch that the caller keeps is never written to again."""

    _known: list[torch.Tensor] = field(default_factory=list)

    def lend(self, shape: tuple[int, ...], dtype: torch.dtype) -> Loan:
        size = _HEADER + math.prod(shape) * dtype.itemsize
        free = (place for place, known in enumerate(self._known) if not known[0])
        place = max(free, key=lambda place: len(self._known[place]), default=None)
        buffer = None if place is None else self._known.pop(place)
        if buffer is None or len(buffer) < size:
            buffer = torch.empty(size, dtype=torch.uint8)
            if get_worker_info():
                buffer.share_memory_()
        buffer[0] = 1
        self._known = [*self._known, buffer][-_REMEMBERED:]
        return Loan(buffer, shape, dtype)


def _body(buffer: torch.Tensor, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    return buffer[_HEADER : _HEADER + math.prod(shape) * dtype.itemsize]


def _take(buffer: torch.Tensor, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    # torch keeps this array alive for as long as any view of the tensor lives.
    array = _body(buffer, shape, dtype).numpy()
    weakref.finalize(array, _give_back, buffer.numpy(), os.getpid())
    return torch.from_numpy(array).view(dtype).view(shape)


def _give_back(buffer: np.ndarray, borrower: int) -> None:
    # A forked child has a copy of the batch, but the loan is its parent's.
    if os.getpid() == borrower:
        buffer[0] = 0
