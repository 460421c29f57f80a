"""Feature stores: a directory, LMDB, HDF5 or a .pth dictionary, here or on S3. None can run code."""

import os
import threading
import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import h5py
import numpy as np
import torch

from shardmill.compat.captioning.arrays import CORRUPTION, from_npy, from_npz
from shardmill.compat.files import local_file
from shardmill.errors import InputError
from shardmill.extras import require_extra
from shardmill.store import files
from shardmill.store.locators import Locator, read_locators

if TYPE_CHECKING:
    import lmdb

# A whole .npy or .npz file, an array, or None for a key that the store lacks.
Entry = bytes | np.ndarray | None
Reader = Callable[[Sequence[str]], Iterator[Entry]]

_opening = threading.RLock()
# lmdb refuses a second open of one path in a process, or in its forks, so stores share the first.
_environments: dict[tuple[str, int], "lmdb.Environment"] = {}
_users: Counter[tuple[str, int]] = Counter()


class MissingFeatureError(InputError, KeyError):
    def __str__(self) -> str:
        return str(self.args[0])


class HybridLoader:
    """One store of arrays by image id. The path's ending selects its kind, and it opens on first use.

    `ext` is `.npy` or `.npz`: the files that a directory or LMDB holds. With `in_memory`, each entry is
    kept, still compressed, after its first read.
    """

    def __init__(self, db_path: str | os.PathLike[str], ext: str, in_memory: bool = False) -> None:
        self.db_path = os.fspath(db_path)
        self.ext = ext
        self.in_memory = in_memory
        self._kept: dict[str, Entry] = {}
        self._reader: Reader | None = None

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_reader": None}

    def get(self, key: str) -> np.ndarray:
        """The array of one image, which is the caller's to change."""
        (array,) = self.find([str(key)])
        if array is None:
            raise self.missing(key)
        return array.copy()

    def find(self, keys: Sequence[str]) -> Iterator[np.ndarray | None]:
        """Each key's array, or None where the store has none. The arrays may be shared: don't change them."""
        for key, entry in zip(keys, self._entries(keys), strict=True):
            if isinstance(entry, bytes):
                try:
                    entry = from_npy(entry) if self.ext == ".npy" else from_npz(entry)
                except CORRUPTION as error:
                    raise _corrupt(self.name(key), error) from error
            yield entry

    def name(self, key: str) -> str:
        """What messages call an entry."""
        whole = self._opener() is not None
        return files.redact(f"{key} in {self.db_path}" if whole else self._file(key))

    def missing(self, key: str) -> MissingFeatureError:
        return MissingFeatureError(f"{self.name(key)} does not exist; extract that image's features.")

    def _entries(self, keys: Sequence[str]) -> Iterator[Entry]:
        if not self.in_memory:
            return self._read(keys)
        new = [key for key in keys if key not in self._kept]
        self._kept.update(zip(new, self._read(new), strict=True))
        return (self._kept[key] for key in keys)

    def _read(self, keys: Sequence[str]) -> Iterator[Entry]:
        opener = self._opener()
        if opener is None:
            return self._read_files(keys)
        with _opening:
            self._reader = self._reader or opener(self.db_path.rstrip("/"))
        return self._reader(keys)

    def _opener(self) -> Callable[[str], Reader] | None:
        path = self.db_path.rstrip("/")
        return next((opener for ending, opener in _OPENERS.items() if path.endswith(ending)), None)

    def _file(self, key: str) -> str:
        return files.join(self.db_path or ".", key + self.ext)

    def _read_files(self, keys: Sequence[str]) -> Iterator[Entry]:
        for key, data in zip(keys, read_locators(Locator(self._file(key)) for key in keys), strict=True):
            if isinstance(data, OSError) and not isinstance(data, FileNotFoundError):
                raise InputError(f"{self.name(key)} can't be read ({data}); check the path.") from data
            yield None if isinstance(data, OSError) else data


def _corrupt(name: str, problem: object) -> InputError:
    return InputError(files.redact(f"{name} is damaged ({problem}); write the features again."))


def _open_lmdb(uri: str) -> Reader:
    require_extra("lmdb", f"Reading {files.redact(uri)}")
    import lmdb

    inner = files.join(uri, "data.mdb")
    path = os.path.realpath(local_file(inner if files.exists(inner) else uri))
    file = path, os.stat(path).st_ino

    def read(keys: Sequence[str]) -> Iterator[Entry]:
        for key in keys:
            try:
                with environment.begin() as transaction:
                    entry = transaction.get(key.encode())
            except lmdb.Error as error:
                raise _corrupt(uri, error) from error
            yield entry

    _users[file] += 1
    weakref.finalize(read, _release_lmdb, file).atexit = False
    try:
        environment = _environments[file] = _environments.get(file) or lmdb.open(
            path, subdir=False, readonly=True, lock=False, max_spare_txns=0
        )
    except lmdb.Error as error:
        raise InputError(files.redact(f"{uri} can't be opened as LMDB ({error}); check the file.")) from error
    # Reading past the end of a memory map would kill the process.
    if os.path.getsize(path) < (environment.info()["last_pgno"] + 1) * environment.stat()["psize"]:
        raise _corrupt(uri, "it is cut off")
    return read


def _release_lmdb(file: tuple[str, int]) -> None:
    with _opening:
        _users[file] -= 1
        if not _users[file] and file in _environments:
            _environments.pop(file).close()


def _open_hdf5(uri: str) -> Reader:
    try:
        file = h5py.File(local_file(uri), "r")
    except OSError as error:
        raise _corrupt(uri, error) from error

    def read(keys: Sequence[str]) -> Iterator[Entry]:
        for key in keys:
            try:
                entry = np.asarray(file[key][()], np.float32) if key in file else None
            except (OSError, KeyError, RuntimeError, TypeError, ValueError) as error:
                raise _corrupt(f"{key} in {uri}", error) from error
            yield entry

    return read


def _open_pth(uri: str) -> Reader:
    path = local_file(uri)
    rebuild = np.empty(0).__reduce__()[0]
    allowed: list[Any] = [(rebuild, f"numpy.{core}.multiarray._reconstruct") for core in ("core", "_core")]
    allowed += [np.ndarray, np.dtype, *{type(np.dtype(code)) for code in "efdbhilqBHILQ"}]
    try:
        with torch.serialization.safe_globals(allowed):
            saved = torch.load(path, map_location="cpu", weights_only=True)
        if not isinstance(saved, Mapping):
            raise TypeError("not a dictionary")
        arrays = {
            str(key): value.detach().float().numpy()
            if torch.is_tensor(value)
            else np.asarray(value, np.float32)
            for key, value in saved.items()
        }
    except Exception as error:  # A damaged pickle or archive can raise anything.
        raise InputError(
            f"{files.redact(uri)} is damaged, or holds more than arrays and tensors; "
            "use torch.save on a dictionary from image id to array."
        ) from error
    return lambda keys: map(arrays.get, keys)


_OPENERS = {".lmdb": _open_lmdb, ".pth": _open_pth, "h5": _open_hdf5, ".hdf5": _open_hdf5}
