"""The layouts of other code bases, without a sample."""

import json
from pathlib import Path

import numpy as np
import pytest

from shardmill.compat.captioning import HybridLoader
from shardmill.errors import InputError
from shardmill.store.history import history_of
from shardmill.takedown.versions import write_without
from support.research import contents, datasets
from support.traces import find_traces, vector_traces
from support.versions import labelled, publish, sample_id, vector_of

GONE = [2, 7, 8]


def samples():
    """All of val goes, and so does an oversampled image."""
    rows = labelled(7) + labelled(2, split="val", start=7)
    rows = [
        row | {"captions": ["a dog", "a cat"][: 1 + number % 2], "source_id": number}
        for number, row in enumerate(rows)
    ]
    rows[2]["repeat"] = rows[5]["repeat"] = 2
    return rows


def old_new_and_fresh(tmp_path, output):
    old = publish(tmp_path / "old", samples(), [output])
    new = write_without(history_of(old), old, list(map(sample_id, GONE)))
    left = [row | {"status": "filtered"} if number in GONE else row for number, row in enumerate(samples())]
    return (
        Path(version.uri, output["format"])
        for version in (old, new, publish(tmp_path / "fresh", left, [output]))
    )


@pytest.mark.parametrize(
    "output",
    [
        {"format": "cifar_bin"},
        {"format": "captioning", "features": "dir", "att_size": 1, "word_count_threshold": 0},
        {"format": "captioning", "features": "none", "word_count_threshold": 0},
    ],
)
def test_the_files_are_as_if_the_samples_had_never_been_kept(tmp_path, output):
    _, new, fresh = old_new_and_fresh(tmp_path, output)
    assert contents(new) == contents(fresh)


def test_icgan_has_the_rows_and_neighbours_of_what_stays(tmp_path):
    output = {"format": "icgan", "resolution": 8, "k_nn": 1, "chunk_size": 3, "compression": True}
    _, new, fresh = old_new_and_fresh(tmp_path, output)
    assert contents(new).keys() == contents(fresh).keys()
    for name in contents(fresh):
        np.testing.assert_equal(datasets(new / name), datasets(fresh / name))


@pytest.mark.parametrize("kind", ["lmdb", "h5"])
def test_captioning_stores_keep_no_byte_of_a_grid(tmp_path, kind):
    old, new, _ = old_new_and_fresh(tmp_path, {"format": "captioning", "features": kind, "att_size": 1})
    traces = vector_traces(vector_of(sample_id(2))[:4])
    assert find_traces(old, traces)
    assert not find_traces(new, traces)
    ids = [image["id"] for image in json.loads((new / "pets.json").read_text())["images"]]
    assert ids == [0, 1, 3, 4, 5, 5, 6]
    means, grids = (
        HybridLoader(f"{new}/pets_fc.{kind}", ".npy"),
        HybridLoader(f"{new}/pets_att.{kind}", ".npz"),
    )
    for id in ids:
        assert np.array_equal(np.r_[means.get(str(id)), grids.get(str(id)).ravel()], vector_of(sample_id(id)))


def test_icgan_refuses_a_split_that_would_be_too_small_for_its_neighbours(tmp_path):
    old = publish(tmp_path, samples(), [{"format": "icgan", "resolution": 8, "k_nn": 1}])
    with pytest.raises(InputError, match="k_nn is 1"):
        write_without(history_of(old), old, [sample_id(7)])
