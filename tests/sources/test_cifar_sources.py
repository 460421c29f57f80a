import io
import os
import pickle

import numpy as np
import pytest
from PIL import Image

from shardmill.errors import InputError
from shardmill.sources.readers.cifar_batches import parse_cifar_batch
from support.sources import cifar_batch, cifar_pixels, contents, rows, tar_bytes, write_files


def pixels(listing):
    return np.stack(
        [np.asarray(Image.open(io.BytesIO(png))).transpose(2, 0, 1).ravel() for png in contents(listing)]
    )


def test_python_and_binary_batches_give_the_same_lossless_samples(list_, data):
    labels = {"data_batch_2": [1], "data_batch_10": [0], "data_batch_1": [2, 0], "test_batch": [1]}
    python = {f"cifar/{name}": cifar_batch(labels[name], len(name)) for name in labels}
    python["cifar/batches.meta"] = pickle.dumps({b"label_names": [b"z", b"y", b"x"]}, 2)
    binary = {f"bin/{name}.bin": cifar_batch(labels[name], len(name), binary=True) for name in labels}
    write_files(
        data, binary | {"bin/batches.meta.txt": "z\r\ny\r\nx\r\n\r\n", "c.tar.gz": tar_bytes(python, "gz")}
    )
    one, other = (list_({"kind": "cifar", "uri": data / name}) for name in ("c.tar.gz", "bin"))
    assert one.classes == other.classes == ["z", "y", "x"]
    assert rows(one, "label", "split") == [*((label, "train") for label in "xzyz"), ("y", "test")]
    assert rows(one, "id", "label", "split") == rows(other, "id", "label", "split")
    assert (pixels(one) == pixels(other)).all()
    assert (pixels(one)[:2] == cifar_pixels(2, len("data_batch_1"))).all()


@pytest.mark.parametrize("name", ["train", "train.bin"])
def test_cifar_100_has_fine_and_coarse_labels(list_, data, name):
    meta = pickle.dumps({"fine_label_names": ["a", "b", "c"], "coarse_label_names": ["A", "B"]})
    write_files(data, {name: cifar_batch([2, 0], binary="." in name, coarse=[1, 1]), "meta": meta})
    source = {"kind": "cifar", "uri": data / name}
    assert rows(list_(source), "label") == ["c", "a"]
    assert rows(list_(source | {"labels": "coarse"}), "label") == ["B", "B"]


def test_without_names_a_label_keeps_its_number(list_, data):
    write_files(data, {"data_batch_1": cifar_batch([3, 11]), "mine.bin": cifar_batch([2], binary=True)})
    official = list_({"kind": "cifar", "uri": data / "data_batch_1", "split": "val"})
    assert rows(official, "label", "split", "status") == [("cat", "val", "kept"), (None, "val", "failed")]
    assert list_({"kind": "cifar", "uri": data / "mine.bin"}).classes == ["0", "1", "2"]


@pytest.mark.parametrize("protocol", range(2, 6))
@pytest.mark.parametrize("labels", [np.array([4, 5]), [np.int64(4), np.uint8(5)], np.array([4, 5], ">i4")])
def test_batches_that_numpy_pickled_today(protocol, labels):
    data = pickle.dumps({"data": np.asfortranarray(cifar_pixels(2)), "labels": labels}, protocol)
    batch = parse_cifar_batch(data, "b")
    assert batch.labels.tolist() == [4, 5]
    assert (batch.pixels == cifar_pixels(2)).all()


def test_a_pickle_cannot_run_code(tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    with pytest.raises(InputError, match=r"batch is not a CIFAR file .*mkdir"):
        parse_cifar_batch(pickle.dumps({"data": Trap()}), "batch")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("b.bin", cifar_batch([1, 2], binary=True)[:-1]),
        ("b", cifar_batch([1, 2])[:-20]),
        ("b", pickle.dumps({"data": cifar_pixels(2), "labels": [1]})),
        ("b", pickle.dumps({"data": np.array([None]), "labels": [1]})),
        ("b", b"\x80\x02Nr\xff\xff\xff\x7f."),
    ],
    ids=["cut binary", "cut pickle", "too few labels", "objects", "huge memo"],
)
def test_a_malformed_batch_is_named(name, content):
    with pytest.raises(InputError, match=f"{name} is not a CIFAR file"):
        parse_cifar_batch(content, name)


def test_python_2_batches(list_, golden_dir):
    listing = list_({"kind": "cifar", "uri": golden_dir / "executorch_cifar"})
    records = np.fromfile(golden_dir / "executorch_cifar/train_data.bin", np.uint8).reshape(-1, 3073)
    assert len(listing.samples) == 59
    assert (pixels(listing)[rows(listing, "label").index("airplane")] == records[0, 1:]).all()
