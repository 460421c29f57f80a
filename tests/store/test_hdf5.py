"""Compressed matrices, and HDF5 files that two runs store under one name."""

import numpy as np
import pytest

from shardmill.store.hdf5 import open_hdf5, packed_rows, read_rows
from shardmill.store.objects import Store
from shardmill.store.publishing import Target


def write(path, values):
    with open_hdf5(path, "w") as file:
        file.create_dataset("indices", data=values, **packed_rows(values.shape))


@pytest.mark.parametrize("shape", [(1000, 50), (3, 2), (1, 0)])
def test_any_rows_of_a_packed_matrix_come_back(tmp_path, shape):
    rng = np.random.default_rng(0)
    write(path := tmp_path / "a.h5", values := rng.integers(shape[0], size=shape))
    assert path.stat().st_size < values.nbytes / 3 + 5000
    with open_hdf5(path, "r") as file:
        for count in (0, 1, 2000):
            rows = rng.integers(shape[0], size=count)
            assert np.array_equal(read_rows(file["indices"], rows), values[rows])


def test_another_runs_graph_stays_whatever_its_size_unless_it_is_cut_off(tmp_path):
    target = Target(store := Store(str(tmp_path)), "version", None)

    def add(largest):
        with store.scratch() as scratch:
            write(scratch / "neighbors.h5", np.arange(5000).reshape(-1, 50) % largest)
            return target.add(scratch)["neighbors.h5"]

    theirs = add(3000)
    assert add(2) == theirs == store.measure("version/neighbors.h5")
    store.write("version/neighbors.h5", store.read("version/neighbors.h5")[:-10])
    assert add(2) == store.measure("version/neighbors.h5") != theirs
