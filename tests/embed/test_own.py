import hashlib

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from shardmill.embed.precomputed.vectors import own_vectors
from shardmill.errors import InputError
from shardmill.samples.schema import LISTED, conform, sample_ids

KEYS = ["cat/a.jpg", "cat/b.jpg", "dog/café.jpg", "dog/d.png"]
VECTORS = np.arange(12, dtype=np.float32).reshape(4, 3) + 1


def listing(keys=KEYS, **columns):
    own = {
        "id": sample_ids("photos", keys),
        "key": keys,
        "source": [f"/data/photos/{key}" for key in keys],
        "split": ["train"] * len(keys),
        "sha256": [hashlib.sha256(str(row).encode()).hexdigest() for row in range(len(keys))],
    }
    return conform(pa.table(own | columns), LISTED)


def found(samples, uri=None, **options):
    matrix, rows = own_vectors(samples, uri=uri and str(uri), **options)
    assert rows.dtype == np.int64
    return [None if row < 0 else matrix[row].tolist() for row in rows]


def npy(folder, keys, vectors=VECTORS, encoding="utf-8"):
    np.save(folder / "vectors.npy", vectors)
    (folder / "vectors.txt").write_bytes("\r\n".join([*keys, ""]).encode(encoding))
    return folder / "vectors.npy"


@given(order=st.permutations(range(4)), count=st.integers(1, 4))
def test_any_order_and_any_subset_is_matched_by_key(tmp_path_factory, order, count):
    chosen = order[:count]
    path = npy(tmp_path_factory.mktemp("own"), [KEYS[row] for row in chosen], VECTORS[chosen])
    assert found(listing(), path) == [VECTORS[row].tolist() if row in chosen else None for row in range(4)]


@pytest.mark.parametrize(
    "keys",
    [
        [f"/data/photos/{key}" for key in KEYS],
        [f"photos/{key}" for key in KEYS],
        [f"./{key}" for key in KEYS],
        ["D:\\work\\images\\" + key.replace("/", "\\") for key in KEYS],
        ["a.jpg", "b.jpg", "cafe\u0301.jpg", "d.png"],
        ["a", "b", "café", "d"],
        listing()["id"].to_pylist(),
        listing()["sha256"].to_pylist(),
    ],
)
def test_keys_as_people_write_them(tmp_path, keys):
    assert found(listing(), npy(tmp_path, keys[::-1], VECTORS[::-1])) == VECTORS.tolist()


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_a_keys_file_as_people_save_it(tmp_path, encoding):
    assert found(listing(), npy(tmp_path, KEYS, encoding=encoding), keys="vectors.txt") == VECTORS.tolist()


def test_a_name_that_fits_two_pictures_matches_neither(tmp_path):
    samples = listing(["cat/1.jpg", "dog/1.jpg", "dog/2.jpg"])
    assert found(samples, npy(tmp_path, ["1.jpg", "2.jpg"], VECTORS[:2])) == [None, None, VECTORS[1].tolist()]


def test_a_npy_file_stays_on_disk_and_its_keys_may_be_a_second_one(tmp_path):
    np.save(tmp_path / "vectors.npy", VECTORS.astype(np.float16))
    np.save(tmp_path / "ids.npy", [40, 30, 20, 10])
    samples = listing(source_id=[10, 20, 30, 40])
    matrix, rows = own_vectors(samples, uri=str(tmp_path / "vectors.npy"), keys="ids.npy")
    assert not matrix.flags.owndata
    assert rows.tolist() == [3, 2, 1, 0]


def test_without_keys_rows_follow_the_listing_if_the_counts_agree(tmp_path):
    np.save(tmp_path / "vectors.npy", VECTORS)
    assert found(listing(), tmp_path / "vectors.npy") == VECTORS.tolist()
    with pytest.raises(InputError, match="4 vectors and no keys, but 3 samples"):
        found(listing(KEYS[:3]), tmp_path / "vectors.npy")


@pytest.mark.parametrize("compression", [None, "gzip"])
def test_hdf5(tmp_path, compression):
    with h5py.File(path := tmp_path / "vectors.h5", "w") as file:
        file.create_dataset("clip/vectors", data=VECTORS[::-1], compression=compression)
        file["paths"], file["labels"] = KEYS[::-1], ["dog", "dog", "cat", "cat"]
    assert found(listing(), path) == VECTORS.tolist()
    with h5py.File(path, "a") as file:
        file["other"] = -VECTORS
    with pytest.raises(InputError, match=r"set embed\.features\.column to one of: clip/vectors, other"):
        found(listing(), path)
    assert found(listing(), path, column="/clip/vectors", keys="paths") == VECTORS.tolist()


def test_parquet_joined_on_a_column_of_the_source(tmp_path):
    table = pa.table({"sku": [9, 8, 7, 6], "embedding": [VECTORS[3], None, VECTORS[1], VECTORS[0]]})
    pq.write_table(table, tmp_path / "vectors.parquet")
    samples = listing(**{"user.sku": ["6", "7", "8", "9"]})
    expected = [*VECTORS[:2].tolist(), None, VECTORS[3].tolist()]
    assert found(samples, tmp_path / "vectors.parquet", keys="sku") == expected


@pytest.mark.parametrize(
    "cells",
    [
        [[1, 2.5], None, [3], [-4, 0.5]],
        ["[1, 2.5]", "n/a", "1 2 3", "[-4.\n 5e-1]"],
    ],
)
def test_a_column_of_the_source_spares_the_run_its_bad_cells(cells):
    samples = listing(**{"user.embedding": cells})
    assert found(samples, column="embedding") == [[1, 2.5], None, None, [-4, 0.5]]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (KEYS[:3], "has 4 vectors but 3 keys"),
        (["w", "x", "y", "z"], "the first is 'w', and a sample's key looks like 'cat/a.jpg'"),
        ([*KEYS[:3], KEYS[0]], "different vectors for 'cat/a.jpg'"),
    ],
)
def test_keys_that_do_not_fit(tmp_path, keys, message):
    with pytest.raises(InputError, match=message):
        found(listing(), npy(tmp_path, keys))


@pytest.mark.parametrize("content", [None, b"", b"PAR1 cut", b"\x89HDF\r\n\x1a\n cut", b"1,2,3"])
def test_a_missing_or_damaged_file_is_named(tmp_path, content):
    if content is not None:
        (tmp_path / "vectors.bin").write_bytes(content)
    with pytest.raises(InputError, match=r"vectors\.bin can't be read"):
        found(listing(), tmp_path / "vectors.bin")


@pytest.mark.parametrize(
    ("column", "message"),
    [("vector", "there is no 'vector'"), ("price", "holds double"), ("note", "holds no list")],
)
def test_a_column_that_holds_no_vectors(column, message):
    with pytest.raises(InputError, match=message):
        found(listing(**{"user.price": [1.5] * 4, "user.note": ["red"] * 4}), column=column)
