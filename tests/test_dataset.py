import pickle

import numpy as np
import pytest

import shardmill
from shardmill.errors import DamagedError, InputError
from shardmill.images import decode
from support.vectors import LINE, with_features
from support.versions import labelled, publish, sample_id

ROWS = labelled(8)
# The table's order is not the vectors'. It starts with a sample that failed, and a copy of a later one.
FAILED = ROWS[0] | {"status": "failed", "image": None, "sha256": None}
SAMPLES = [FAILED, ROWS[2] | {"image": 2, "status": "duplicate"}]
SAMPLES += [ROWS[image] | {"image": image} for image in range(7, -1, -1)]
SAMPLES[2]["status"] = "unselected"
IMAGES = [sample["image"] for sample in SAMPLES]


@pytest.fixture
def dataset(tmp_path):
    return shardmill.open_dataset(with_features(publish(tmp_path, SAMPLES), LINE))


@pytest.mark.parametrize("store", ["tmp_path", "bucket"])
def test_the_table_images_and_vectors_line_up(request, store):
    store = request.getfixturevalue(store)
    with_features(publish(store, SAMPLES), LINE)
    dataset = shardmill.open_dataset(f"{store}/datasets/pets")
    ids = dataset.samples["id"].to_pylist()
    assert ids == list(map(sample_id, range(10))) and dataset.classes == ["cat", "dog", "eel"]
    features = dataset.features()
    assert features.dtype == np.float32 and np.isnan(features[0]).all()
    assert np.array_equal(features[1:], LINE[IMAGES[1:]])
    assert np.array_equal(dataset.features([ids[9], ids[2], ids[9]]), LINE[[0, 7, 0]])
    assert np.array_equal(dataset.features(dataset.samples["id"][3:5]), LINE[[6, 5]])
    assert np.array_equal(dataset.features(ids[4]), LINE[5]) and dataset.features([]).shape == (0, 2)
    for row in (1, 5):
        assert dataset.image(ids[row]) == decode(SAMPLES[row]["data"])
    nearest = pickle.loads(pickle.dumps(dataset)).similar(ids[6], count=3)
    assert [(ids.index(one["id"]), one["distance"]) for one in nearest] == [(1, 5), (7, 5), (5, 7)]
    assert dataset.similar(SAMPLES[6]["data"], 1)[0]["id"] == ids[6]


def test_neighbors_are_rows_of_the_table(dataset):
    indices, distances = dataset.neighbors()
    assert indices[0].tolist() == [-1, -1] and np.isinf(distances[0]).all()
    assert indices[6].tolist() == [7, 5] == dataset.neighbors(sample_id(6)).indices.tolist()
    features = dataset.features()
    assert np.allclose(np.linalg.norm(features[indices[1:]] - features[1:, None], axis=2), distances[1:])


def test_what_is_not_there_is_named(dataset, tmp_path):
    for call, message in [
        (lambda: dataset.image("nothing"), "no sample 'nothing'"),
        (lambda: dataset.features([sample_id(1), 3]), "no sample 3"),
        (lambda: dataset.image(sample_id(0)), "never read .its status is failed"),
        (lambda: dataset.image(sample_id(2)), "in no output, and 2.jpg"),
        (lambda: dataset.similar(np.zeros(2)), "ndarray"),
        (lambda: shardmill.open_dataset(publish(tmp_path / "bare", ROWS[:1]).uri).features(), "no features"),
    ]:
        with pytest.raises(InputError, match=message):
            call()


def test_a_changed_vector_is_not_handed_out(dataset):
    with open(f"{dataset.uri}/neighbors.h5", "r+b") as file:
        file.seek(file.read().index(LINE.astype(np.float16).tobytes()))
        file.write(b"\1")
    with pytest.raises(DamagedError, match=r"neighbors\.h5 is corrupt"):
        dataset.features()
