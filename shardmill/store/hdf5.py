"""HDF5 files that one task has to itself."""

from pathlib import Path
from typing import Any, BinaryIO, Literal

import h5py
import numpy as np

_CHUNK_ROWS = 256


def open_hdf5(path: Path | str | BinaryIO, mode: Literal["r", "r+", "w"]) -> h5py.File:
    """Without HDF5's lock, which Lustre and some NFS mounts refuse, and which a forked child would keep."""
    return h5py.File(path, mode, locking=False)


def packed_rows(shape: tuple[int, ...]) -> dict[str, Any]:
    """`create_dataset`'s options to compress a matrix, by the filters that every HDF5 reader has."""
    chunks = min(shape[0], _CHUNK_ROWS), shape[1]
    return (
        {"chunks": chunks, "shuffle": True, "compression": "gzip", "compression_opts": 1}
        if all(chunks)
        else {}
    )


def read_rows(matrix: h5py.Dataset, rows: np.ndarray) -> np.ndarray:
    """These rows, in any order. Only the chunks that hold them are read, and each once."""
    found, order = np.empty((len(rows), matrix.shape[1]), matrix.dtype), np.argsort(rows)
    for places in np.split(order, np.flatnonzero(np.diff(rows[order] // _CHUNK_ROWS)) + 1):
        if len(own := rows[places]):
            found[places] = matrix[own[0] : own[-1] + 1][own - own[0]]
    return found
