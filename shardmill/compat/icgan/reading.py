"""Opening IC-GAN's files, here or on S3, with errors that name them."""

import os
from typing import Any

import h5py
import numpy as np

from shardmill.compat.files import local_file
from shardmill.errors import InputError
from shardmill.store import files

# Each dataset's number of axes, and the kinds of number that it may hold.
_LAYOUT = {
    "imgs": (4, "u"),
    "labels": (1, "iu"),
    "feats": (2, "f"),
    "feats_hflip": (2, "f"),
    "sample_nns": (2, "iu"),
    "sample_nns_radius": (1, "f"),
}


class Hdf5File:
    """A file that stays open, once in each process. `command` is what writes it."""

    def __init__(self, folder: str, name: str, command: str) -> None:
        uri = files.join(folder, name)
        self.name = files.redact(uri)
        self._fix = f"`shardmill icgan {command}` writes it"
        self._path = local_file(uri, self._fix)
        self._pid: int | None = None
        self._datasets: dict[str, h5py.Dataset] = {}

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_pid": None, "_datasets": {}}

    def dataset(self, key: str, rows: int | None = None) -> h5py.Dataset:
        """A dataset, checked against the format and against the `rows` of the other files."""
        if self._pid != os.getpid():
            self._pid, self._datasets = os.getpid(), {}
        if key not in self._datasets:
            self._datasets[key] = self._open(key)
        dataset = self._datasets[key]
        if rows is not None and len(dataset) != rows:
            raise self.malformed(f"has {len(dataset):,} rows of {key} for {rows:,} images")
        return dataset

    def read(self, key: str, rows: int | slice) -> np.ndarray:
        try:
            return self.dataset(key)[rows]
        except OSError as error:
            raise self.malformed(f"is damaged ({error})") from error

    def malformed(self, problem: str) -> InputError:
        return InputError(f"{self.name} {problem}; {self._fix}.")

    def _open(self, key: str) -> h5py.Dataset:
        try:
            # Without a chunk cache, HDF5 reads one row of an uncompressed chunk, not all of them.
            dataset = h5py.File(self._path, "r", rdcc_nbytes=0).get(key)
        except OSError as error:
            raise self.malformed(f"is not a valid HDF5 file ({error})") from error
        if not isinstance(dataset, h5py.Dataset):
            flag = " (that needs --feature_augmentation)" if key == "feats_hflip" else ""
            raise self.malformed(f"has no dataset {key}{flag}")
        axes, kinds = _LAYOUT[key]
        if dataset.ndim != axes or dataset.dtype.kind not in kinds or not dataset.size:
            raise self.malformed(f"has {key} of shape {dataset.shape} and type {dataset.dtype}")
        return dataset
