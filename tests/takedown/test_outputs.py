"""An output without a sample is the output that would have been written without it."""

import json
from pathlib import Path

import h5py
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shardmill.errors import ShardmillError
from shardmill.formats import read_kept
from shardmill.knn import search
from shardmill.store.history import history_of
from shardmill.store.integrity import verify
from shardmill.takedown import forget, plan_takedown
from shardmill.takedown.graph import remove_images
from shardmill.takedown.versions import write_without
from support.pictures import encoded, picture
from support.vectors import LINE, with_features
from support.versions import GENERAL_FORMATS, labelled, output, publish, sample_id

BOX = {"label": "dog", "bbox": [8.0, 4.0, 32.0, 24.0], "polygons": [[8.0, 4.0, 40.0, 4.0, 40.0, 28.0]]}


def without(version, *numbers):
    new = write_without(history_of(version), version, list(map(sample_id, numbers)))
    assert verify(new) == {}
    return new


def output_files(version):
    """Of the outputs' files, but for those with a fingerprint."""
    paths = (path for path in version.files if "/" in path and not path.endswith(("_info.json", "README.md")))
    # A list's items are named otherwise once they have been through Parquet.
    return {path: version.table(path) if path.endswith(".parquet") else version.files[path] for path in paths}


def rich_samples(kind):
    samples = labelled(9) + labelled(2, split="val", start=9)
    for number, sample in enumerate(samples):
        sample |= {
            "data": encoded(picture(number), kind),
            "source_id": 100 + number,
            "captions": [f"no {number}"],
        }
        sample |= {
            "user.key": number / 2,
            "user.label": [number],
            "objects": [BOX | {"object_id": number + 1}],
        }
    samples[2]["repeat"], samples[3]["repeat"], samples[4]["user.key"] = 2, 3, None
    return samples


@pytest.mark.parametrize("format", [*GENERAL_FORMATS, "coco", "yolo"])
@pytest.mark.parametrize(("kind", "options"), [("JPEG", {"resize": 30, "features": True}), ("PNG", {})])
def test_each_file_is_as_if_the_samples_had_never_been_kept(tmp_path, format, kind, options):
    samples, gone = rich_samples(kind), [2, 9, 10]
    old = publish(tmp_path / "old", samples, [output(format, **options)])
    for number in gone:
        samples[number] |= {"status": "filtered", "repeat": 0}
    fresh = publish(tmp_path / "fresh", samples, [output(format, **options)])
    new, expected = output_files(without(old, *gone)), output_files(fresh)
    assert new.keys() == expected.keys()
    # Further copies of an image keep the ids that they were given.
    assert {path for path in new if new[path] != expected[path]} <= {
        f"coco/annotations/{kind}_train.json" for kind in ("instances", "captions")
    }


def test_coco_keeps_the_ids_of_all_that_stays(tmp_path):
    old = publish(tmp_path, rich_samples("JPEG"), [output("coco")])
    new = without(old, 2)
    for kind in ("instances", "captions"):
        before, after = (
            json.loads(Path(v.uri, f"coco/annotations/{kind}_train.json").read_text()) for v in (old, new)
        )
        gone = {image["id"] for image in before["images"] if image["file_name"].startswith(sample_id(2))}
        assert len(gone) == 2
        assert after["images"] == [image for image in before["images"] if image["id"] not in gone]
        assert after["annotations"] == [one for one in before["annotations"] if one["image_id"] not in gone]


def test_only_the_shard_that_loses_a_sample_changes(tmp_path):
    samples = labelled(40)
    old = publish(tmp_path, samples, [output("webdataset", shard_size="40KB")])
    new = without(old, 7)
    tars = [path for path in old.files if path.endswith(".tar")]
    assert len(tars) > 3
    assert sum(old.files[path] != new.files[path] for path in tars) == 1
    left = [number for number in range(40) if number != 7]
    assert list(read_kept(new, map(sample_id, left))) == [samples[number]["data"] for number in left]
    before, after = (json.loads(Path(v.uri, "webdataset/_info.json").read_text()) for v in (old, new))
    assert after["splits"]["train"]["num_samples"] == 39
    assert after["fingerprint"] != before["fingerprint"]


def test_all_records_change_when_the_only_blank_of_a_column_goes(tmp_path):
    samples = [sample | {"user.price": number or None} for number, sample in enumerate(labelled(30))]
    new = without(without(publish(tmp_path, samples, [output("hdf5", shard_size="10KB")]), 0), 1)
    prices = []
    for path in Path(new.uri, "hdf5").glob("*.h5"):
        with h5py.File(path) as shard:
            prices += [json.loads(record)["price"] for record in shard["records"]]
    assert sorted(prices) == list(range(2, 30))


@pytest.mark.parametrize("damage", [Path.unlink, lambda path: path.write_bytes(bytes(path.stat().st_size))])
def test_a_corrupt_latest_stops_it_before_anything_is_deleted(tmp_path, damage):
    old = publish(tmp_path, labelled(5))
    damage(Path(old.uri, "webdataset/train-000000.tar"))
    before = {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
    with pytest.raises(ShardmillError, match=r"can't be rebuilt.*nothing was deleted.*train-000000\.tar"):
        forget(old.uri, [sample_id(1)], plan_takedown(old.uri, [sample_id(1)]))
    assert {path: path.read_bytes() for path in before} == before
    assert not (tmp_path / "tombstones").exists()


@pytest.mark.parametrize("recall", [{"to_train": 0.99}, {"graph": 0.96}])
def test_lists_are_filled_exactly_unless_the_graph_is_approximate(tmp_path, monkeypatch, recall):
    old, asked = publish(tmp_path, labelled(8)), []
    old.manifest["recall"] = recall
    with_features(old, LINE)
    monkeypatch.setattr(
        "shardmill.takedown.graph.search",
        lambda *args, exact: asked.append(exact) or search(*args, exact=exact),
    )
    with h5py.File(without(old, 3).file_uri("neighbors.h5")) as file:
        assert np.array_equal(file["indices"], search(np.delete(LINE, 3, 0), 2).indices)
    assert asked == ["graph" not in recall]


@settings(max_examples=25)
@given(st.integers(2, 14), st.integers(1, 6), st.sampled_from(["l2", "cosine"]), st.data())
def test_the_graph_is_that_of_the_images_that_stay(tmp_path_factory, count, k, metric, data):
    folder, features = (
        tmp_path_factory.mktemp("graph"),
        np.random.default_rng(count).normal(size=(count, 4)).astype("f4"),
    )
    gone = sorted(data.draw(st.sets(st.integers(0, count - 1), min_size=1, max_size=count - 1)))
    found = search(features, min(k, count - 1), metric=metric)
    with h5py.File(folder / "old.h5", "w") as file:
        file.attrs["metric"] = metric
        file.update(features=features, indices=found.indices, distances=found.distances.astype("f4"))
    remove_images(folder / "old.h5", folder / "new.h5", np.array(gone))
    left = np.delete(features, gone, 0)
    with h5py.File(folder / "new.h5") as file:
        assert np.array_equal(file["features"], left)
        assert file["indices"].shape == (len(left), min(k, len(left) - 1))
        if len(left) > 1:
            expected = search(left, min(k, len(left) - 1), metric=metric)
            assert np.array_equal(file["indices"], expected.indices)
            np.testing.assert_allclose(file["distances"], expected.distances, rtol=1e-6)
