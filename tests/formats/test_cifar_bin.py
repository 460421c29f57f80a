import numpy as np
import pytest
from PIL import Image

from shardmill.errors import InputError
from support.pictures import encoded, picture
from support.research import write_output

OUTPUT = {"format": "cifar_bin"}


def sample(number, label, **columns):
    return {"data": encoded(picture(number, (32, 32)), "PNG"), "label": label} | columns


def record(label, number):
    return bytes([label]) + b"".join(band.tobytes() for band in picture(number, (32, 32)).split())


def test_records_go_class_by_class_in_source_order(tmp_path):
    samples = [
        sample(0, "ant"),
        sample(1, "zebra"),
        sample(2, "ant", split="test"),
        sample(3, "zebra", status="unselected"),
        sample(4, "zebra", repeat=2),
    ]
    folder = write_output(tmp_path / "out", samples, OUTPUT, classes=["zebra", "ant"])
    assert (folder / "train_data.bin").read_bytes() == record(0, 1) + record(0, 4) * 2 + record(1, 0)
    assert (folder / "test_data.bin").read_bytes() == record(1, 2)


def test_other_sizes_give_their_centre_square(tmp_path):
    pixels = np.zeros((64, 192, 3), np.uint8)
    pixels[:, 56:136] = (10, 20, 30)
    samples = [{"data": encoded(Image.fromarray(pixels), "PNG"), "label": "a"}]
    written = (write_output(tmp_path / "out", samples, OUTPUT) / "train_data.bin").read_bytes()
    assert written == b"\0" + bytes([10] * 1024 + [20] * 1024 + [30] * 1024)


def test_256_classes_fit_and_257_do_not(tmp_path):
    classes = [str(number) for number in range(256)]
    folder = write_output(tmp_path / "fits", [sample(0, "255")], OUTPUT, classes=classes)
    assert (folder / "train_data.bin").read_bytes() == record(255, 0)
    with pytest.raises(InputError, match="at most 256 classes, and there are 257"):
        write_output(tmp_path / "out", [sample(0, "0")], OUTPUT, classes=[*classes, "more"])


def test_an_unlabelled_image_is_named(tmp_path):
    with pytest.raises(InputError, match=r"1\.jpg is the first of 1 without"):
        write_output(tmp_path / "out", [sample(0, "a"), sample(1, None)], OUTPUT)
