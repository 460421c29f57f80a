"""HDF5 files that one task has to itself."""

from pathlib import Path
from typing import BinaryIO, Literal

import h5py


def open_hdf5(path: Path | str | BinaryIO, mode: Literal["r", "r+", "w"]) -> h5py.File:
    """Without HDF5's lock, which Lustre and some NFS mounts refuse, and which a forked child would keep."""
    return h5py.File(path, mode, locking=False)
