"""Features in, neighbours out: .npy and HDF5 files."""

import time
from dataclasses import dataclass
from pathlib import Path
from tokenize import TokenError
from typing import BinaryIO

import h5py
import numpy as np

from shardmill.errors import InputError
from shardmill.knn.arrays import as_matrix
from shardmill.knn.graph import Exact, search_named
from shardmill.knn.job import Graph, Progress
from shardmill.store.files import writing
from shardmill.store.hdf5 import open_hdf5


@dataclass(frozen=True)
class FileSearch:
    """What `search_file` did. `queries` counts the answers, and `rows` the vectors that were searched.

    `recall` is the measured one of an approximate search, and None for an exact one.
    """

    out: str
    rows: int
    dimensions: int
    queries: int
    k: int
    metric: str
    seconds: float
    recall: float | None


def search_file(
    features: Path | str,
    *,
    k: int = 50,
    metric: str = "l2",
    queries: Path | str | None = None,
    dataset: str | None = None,
    device: str = "auto",
    exact: Exact = True,
    out: Path | str | None = None,
    progress: Progress | None = None,
) -> FileSearch:
    """Search a file of features, and write the answer to `out`: by default `<features>.neighbors.h5`."""
    features = Path(features)
    # One name serves both files. It is an error only if neither has a use for it.
    in_queries = queries is not None and _has_dataset(queries, dataset)
    x = open_features(features, None if in_queries and not _has_dataset(features, dataset) else dataset)
    asked = None if queries is None else open_features(queries, dataset if in_queries else None)
    out = Path(out) if out is not None else features.with_suffix(".neighbors.h5")
    if out.exists() and any(out.samefile(source) for source in (features, queries) if source is not None):
        raise InputError(f"{out} is also an input; choose another file to write to.")
    with writing(str(out)) as path, path.open("w+b") as file:
        start = time.perf_counter()
        graph = search_named(x, str(features), asked, str(queries), k, metric, device, exact, progress)
        seconds = time.perf_counter() - start
        _write_neighbors(file, graph, metric)
    answers = len(graph.found.indices)
    return FileSearch(str(out), len(x), x.shape[1], answers, k, metric, round(seconds, 3), graph.recall)


def open_features(path: Path | str, dataset: str | None = None) -> np.ndarray:
    """The matrix in a .npy or HDF5 file, memory-mapped. `dataset` picks one of an HDF5 file's several."""
    path = Path(path)
    if not path.is_file():
        raise InputError(f"{path} is not a file; name a .npy or HDF5 file of features.")
    try:
        if h5py.is_hdf5(path):
            return _open_hdf5(path, dataset)
        array = np.lib.format.open_memmap(path, mode="r")
    except InputError:
        raise
    except (OSError, ValueError, EOFError, SyntaxError, TokenError) as error:
        raise InputError(f"{path} can't be read as a .npy or HDF5 file of numbers ({error}).") from error
    if dataset is not None:
        raise InputError(f"{path} is a .npy file, which has no dataset {dataset!r}; leave the name out.")
    return as_matrix(array, str(path))


def _write_neighbors(stream: BinaryIO, graph: Graph, metric: str) -> None:
    with open_hdf5(stream, "w") as file:
        file.attrs["metric"] = metric
        if graph.recall is not None:
            file.attrs["recall"] = graph.recall
        for name, values in graph.found._asdict().items():
            file.create_dataset(name, data=values, track_times=False)


def _open_hdf5(path: Path, name: str | None) -> np.ndarray:
    with h5py.File(path, "r") as file:
        dataset = _choose_dataset(file, path, name)
        offset = dataset.id.get_offset() if dataset.id.get_storage_size() and dataset.ndim == 2 else None
        stored_as_is = dataset.id.get_type() == h5py.h5t.py_create(dataset.dtype)
        # An external link leads to another file, so the offset is into that one.
        if offset is not None and stored_as_is and dataset.dtype.kind in "biuf":
            dataset = np.memmap(dataset.file.filename, dataset.dtype, "r", offset, dataset.shape)
        return as_matrix(dataset, str(path))


def _has_dataset(path: Path | str, name: str | None) -> bool:
    try:
        with h5py.File(path, "r") as file:
            return bool(name) and name in file
    except OSError:
        return False


def _choose_dataset(file: h5py.File, path: Path, name: str | None) -> h5py.Dataset:
    if name and isinstance(file.get(name), h5py.Dataset):
        return file[name]
    matrices: list[str] = []

    def note(key: str, item: object) -> None:
        if isinstance(item, h5py.Dataset) and item.ndim == 2 and item.dtype.kind in "biuf":
            matrices.append(key)

    file.visititems(note)
    if not matrices:
        raise InputError(f"{path} holds no matrix of numbers; features need one vector a row.")
    if name is None and len(matrices) == 1:
        return file[matrices[0]]
    problem = "holds several matrices" if name is None else f"has no dataset {name!r}"
    raise InputError(f"{path} {problem}; choose one of {', '.join(matrices[:20])} with --dataset.")
