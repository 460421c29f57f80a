import pytest

from shardmill.compat.cifar import BalancedCIFARDataset
from shardmill.compat.detection import COCODataset
from shardmill.compat.efficientvit.datasets import train_and_test
from shardmill.compat.files import local_file
from shardmill.store import files
from support.pictures import image_folder
from support.sources import cifar_batch, coco_source


def test_a_stop_iteration_in_a_transform_is_an_error(tmp_path):
    def stop(*_):
        raise StopIteration

    (tmp_path / "a.bin").write_bytes(cifar_batch([0, 1], binary=True))
    coco = coco_source(tmp_path)
    for split in ("train", "val"):
        image_folder(tmp_path / split, {"cat": 1})
    folder, _ = train_and_test(str(tmp_path))
    folder.transform = stop
    for dataset in (
        BalancedCIFARDataset(tmp_path / "a.bin", stop),
        COCODataset(str(coco["annotations"]), str(coco["uri"]), False, stop),
        folder,
    ):
        with pytest.raises(RuntimeError, match="raised StopIteration"):
            dataset[0]


def test_a_new_revision_replaces_the_machines_copy_and_nothing_else(bucket):
    fs, path = files.filesystem(uri := f"{bucket}/a.h5")
    fs.pipe_file(path, b"one")
    first = local_file(uri)
    (mine := first.with_name("notes.txt")).write_text("mine")
    fs.pipe_file(path, b"other")
    assert local_file(uri).read_bytes() == b"other"
    assert not first.exists() and mine.read_text() == "mine"
