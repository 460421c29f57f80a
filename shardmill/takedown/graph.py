"""A version's `neighbors.h5` without some of its images."""

from pathlib import Path

import numpy as np

from shardmill.knn import search
from shardmill.knn.files import open_features
from shardmill.samples.blocks import copy_rows, row_blocks
from shardmill.store.hdf5 import open_hdf5


def remove_images(old_path: Path, new_path: Path, images: np.ndarray, *, exact: bool = True) -> None:
    """Write the file without these rows. The others close up. `exact` says whether its graph is."""
    with open_hdf5(old_path, "r") as old:
        stay = np.ones(len(old["features"]), bool)
        stay[images] = False
        numbers, count = np.where(stay, np.cumsum(stay) - 1, -1), int(stay.sum())
        k, stale = max(0, min(old["indices"].shape[1], count - 1)), np.zeros(count, bool)
        widths = {"features": old["features"].shape[1], "indices": k, "distances": k}
        with open_hdf5(new_path, "w") as new:
            new.attrs.update(old.attrs)
            for name, width in widths.items():
                dataset = new.create_dataset(name, (count, width), old[name].dtype, track_times=False)
                for block in row_blocks(len(stay), width) if width else ():
                    if not len(rows := numbers[block][stay[block]]):
                        continue
                    values = old[name][block][stay[block], :width]
                    if name == "indices":
                        values = np.where(values < 0, -1, numbers[values])
                        stale[rows] = (values < 0).any(axis=1)
                    dataset[rows[0] : rows[-1] + 1] = values
        metric = str(old.attrs["metric"])
    if stale.any():
        _search_again(new_path, np.flatnonzero(stale), k, metric, exact)


def remove_vectors(old_path: Path, new_path: Path, images: np.ndarray) -> None:
    """The same for `text_search.h5`, which has no graph."""
    with open_hdf5(old_path, "r") as old, open_hdf5(new_path, "w") as new:
        features, stay = old["features"], np.delete(np.arange(len(old["features"])), images)
        new.attrs.update(old.attrs)
        shape = (len(stay), features.shape[1])
        dataset = new.create_dataset("features", shape, features.dtype, track_times=False)
        for block in row_blocks(*shape):
            rows = stay[block]
            dataset[block] = features[rows[0] : rows[-1] + 1][rows - rows[0]]


def read_graph(path: Path) -> tuple[np.ndarray | None, np.ndarray | None]:
    """The features and the indices, memory-mapped. An empty one is None."""
    with open_hdf5(path, "r") as file:
        sizes = {name: file[name].size for name in ("features", "indices")}
    features, indices = (open_features(path, name) if size else None for name, size in sizes.items())
    return features, indices


def _search_again(path: Path, rows: np.ndarray, k: int, metric: str, exact: bool) -> None:
    """Fill the lists that lost a neighbour."""
    features = open_features(path, "features")
    found = search(features, k + 1, copy_rows(features, rows), metric, exact=exact)
    # A row finds itself, though not always first where vectors are equal.
    others = np.argsort(found.indices == rows[:, None], axis=1, kind="stable")[:, :k]
    with open_hdf5(path, "r+") as file:
        for name in ("indices", "distances"):
            file[name][rows] = np.take_along_axis(getattr(found, name), others, axis=1)
