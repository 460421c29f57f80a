"""`shardmill knn`, and the files that it reads and writes."""

import json

import h5py
import numpy as np
import pytest

from shardmill.cli.knn import knn
from shardmill.errors import InputError
from shardmill.knn import search
from shardmill.knn.files import open_features, search_file
from support.knn import assert_same, clustered

X = clustered(80, 6)


def read(path):
    with h5py.File(path) as file:
        return file["indices"][:], file["distances"][:]


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("x.npy", X)
    with h5py.File("two.h5", "w") as file:
        file["train/features"], file["test"], file["labels"] = X, X[:9] + 1, np.arange(80)
    return tmp_path


def test_the_command_writes_the_answer_beside_its_input(folder, capsys):
    knn(folder / "x.npy", k=4, metric="cosine", json=True)
    summary = json.loads(capsys.readouterr().out)
    assert (summary["out"], summary["rows"], summary["k"]) == (str(folder / "x.neighbors.h5"), 80, 4)
    assert_same(read(summary["out"]), search(X, 4, metric="cosine"))


def test_queries_may_be_in_another_kind_of_file(folder, capsys):
    knn(folder / "two.h5", k=3, dataset="test", queries=folder / "x.npy", out=folder / "new" / "found.h5")
    assert "80 queries" in capsys.readouterr().out
    assert_same(read("new/found.h5"), search(X[:9] + 1, 3, X))


def test_the_dataset_may_name_the_queries(folder):
    done = search_file("x.npy", k=3, queries="two.h5", dataset="test")
    assert_same(read(done.out), search(X, 3, X[:9] + 1))


@pytest.mark.parametrize("options", [{}, {"compression": "gzip"}, {"dtype": ">f8"}], ids=str)
@pytest.mark.parametrize("userblock", [0, 1024])
def test_the_only_matrix_of_an_hdf5_file_is_found(tmp_path, options, userblock):
    with h5py.File(tmp_path / "x.hdf5", "w", userblock_size=userblock) as file:
        file["labels"] = np.arange(80)
        file.create_dataset("deep/feats", data=X, **options)
    np.testing.assert_array_equal(open_features(tmp_path / "x.hdf5"), X)


def test_linked_and_unwritten_datasets_are_read(folder):
    with h5py.File("links.h5", "w", userblock_size=512) as file:
        file["linked"] = h5py.ExternalLink("two.h5", "train/features")
        file.create_dataset("blank", (4, 2), "f4", fillvalue=7)
    np.testing.assert_array_equal(open_features("links.h5", "linked"), X)
    np.testing.assert_array_equal(open_features("links.h5", "blank"), np.full((4, 2), 7))


@pytest.mark.parametrize(
    ("features", "options", "message"),
    [
        ("missing.npy", {}, "missing.npy is not a file"),
        ("empty.npy", {}, "empty.npy can't be read"),
        ("cut.npy", {}, "cut.npy can't be read"),
        ("header.npy", {}, "header.npy can't be read"),
        ("cut.h5", {}, "cut.h5 can't be read"),
        ("objects.npy", {}, "objects.npy can't be read"),
        ("bundle.npz", {}, "bundle.npz can't be read"),
        ("nan.npy", {}, "nan.npy has NaN or infinity in row 1"),
        ("two.h5", {}, "choose one of test, train/features"),
        ("two.h5", {"dataset": "train"}, "no dataset 'train'"),
        ("two.h5", {"dataset": "labels"}, r"shape \(80,\)"),
        ("x.npy", {"dataset": "a"}, "no dataset 'a'"),
        ("x.npy", {"k": 80}, "at most 79: x.npy has 80 rows"),
        ("x.npy", {"out": "x.npy"}, "also an input"),
        ("x.npy", {"out": "."}, "is a folder"),
        ("x.npy", {"out": "two.h5/a.h5"}, "can't be written"),
    ],
)
def test_bad_input_is_named_and_leaves_no_file(folder, features, options, message):
    (folder / "empty.npy").touch()
    (folder / "cut.npy").write_bytes((folder / "x.npy").read_bytes()[:300])
    (folder / "header.npy").write_bytes((folder / "x.npy").read_bytes().replace(b"}", b"(", 1))
    (folder / "cut.h5").write_bytes((folder / "two.h5").read_bytes()[:900])
    np.save("objects.npy", np.array([[{}]]))
    np.savez("bundle.npz", X)
    np.save("nan.npy", [[0], [np.nan], [1]])
    before = {path: path.read_bytes() for path in folder.iterdir()}
    with pytest.raises(InputError, match=message):
        search_file(features, **{"k": 1, **options})
    assert {path: path.read_bytes() for path in folder.iterdir()} == before


def test_the_same_answer_gives_the_same_bytes(tmp_path):
    np.save(tmp_path / "x.npy", X)
    for name in ("a.h5", "b.h5"):
        search_file(tmp_path / "x.npy", k=3, out=tmp_path / name)
    assert (tmp_path / "a.h5").read_bytes() == (tmp_path / "b.h5").read_bytes()
