"""What the fixture in tests/release was made from. It is the tests' truth, so it must never change."""

from typing import NamedTuple

import numpy as np

BUCKET = "s3://example"
SIDE = 16
CLASSES = ["cat", "dog", "owl"]
FORMATS = ["webdataset", "hdf5", "lmdb", "huggingface", "folder", "coco"]


class Sample(NamedTuple):
    seed: int
    split: str
    label: str | None
    captions: tuple[str, ...] = ()
    boxes: tuple[tuple[str, int, int, int, int], ...] = ()  # class, x, y, width, height
    status: str = "kept"


# By file name. Those without boxes were downloaded.
SAMPLES = {
    "a.png": Sample(1, "train", "cat", ("a cat",)),
    "b.png": Sample(2, "train", "dog", ("un café noir",)),
    "c.png": Sample(3, "train", "owl"),
    "d.png": Sample(4, "train", "dog"),
    "e.png": Sample(5, "val", "cat"),
    "f.png": Sample(6, "train", None),
    "copy.png": Sample(3, "train", "owl", status="duplicate"),
    "dropped.png": Sample(7, "train", "owl", status="filtered"),
    "gone.png": Sample(8, "train", "cat", status="failed"),
    "1.png": Sample(9, "train", None, ("two pets", "a pair"), (("cat", 1, 2, 6, 5), ("dog", 8, 8, 4, 7))),
    "2.png": Sample(10, "train", None, ("one pet",), (("dog", 0, 3, 9, 9),)),
}


def pixels(seed):
    """Noise by plain arithmetic, which no library's upgrade can change."""
    steps = np.arange(SIDE * SIDE * 3, dtype=np.int64) + 1000 * seed
    return (steps * steps * (2 * seed + 1) % 65521 % 256).astype(np.uint8).reshape(SIDE, SIDE, 3)


def vector(seed):
    """On a parabola, so that no two distances from the first are equal."""
    return np.array([seed, seed * seed / 8, 1], np.float32)
