"""Turns whatever holds the vectors into a NumPy matrix whose rows can be read in any order."""

import math
import sys
import tempfile
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from shardmill.errors import InputError
from shardmill.samples.blocks import row_blocks

# A converted copy above this size goes to a temporary file.
COPY_BYTES = 256 << 20


def as_matrix(x: Any, name: str) -> np.ndarray:
    """`x` itself where its rows are contiguous, native numbers; otherwise a copy that is."""
    x = _as_array(x, name)
    if len(x.shape) != 2 or x.shape[1] == 0:
        raise InputError(f"{name} has shape {tuple(x.shape)}; it must be a matrix with one vector a row.")
    if x.dtype.kind not in "biuf":
        raise InputError(f"{name} holds {x.dtype} values; it must hold real numbers.")
    dtype = np.dtype(np.float64) if x.dtype.itemsize > 8 else x.dtype.newbyteorder("=")
    if isinstance(x, np.ndarray) and x.dtype == dtype and x.strides[1] == dtype.itemsize:
        return np.asarray(x)
    copy = spilling(x.shape, dtype, COPY_BYTES)
    for block in row_blocks(*x.shape):
        copy[block] = x[block]
    return copy


def spilling(shape: tuple[int, ...], dtype: DTypeLike, most_bytes: int) -> np.ndarray:
    """An empty array: in memory up to `most_bytes`, and beyond that in a temporary file."""
    if math.prod(shape) * np.dtype(dtype).itemsize <= most_bytes:
        return np.empty(shape, dtype)
    with tempfile.TemporaryFile() as file:
        return np.asarray(np.memmap(file, dtype, "w+", shape=shape))


def _as_array(x: Any, name: str) -> Any:
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(x, torch.Tensor):
        # NumPy has no bfloat16 or float8, and float32 holds both exactly.
        narrow = x.is_floating_point() and x.dtype not in (torch.float16, torch.float32, torch.float64)
        return (x.cpu().float() if narrow else x).numpy(force=True)
    if isinstance(getattr(x, "dtype", None), np.dtype) and hasattr(x, "shape"):
        return x
    try:
        return np.asarray(x)
    except ValueError as error:
        raise InputError(f"{name} must be a matrix whose rows all have the same length.") from error
