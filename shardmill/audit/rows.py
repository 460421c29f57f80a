"""The sample table as arrays of numbers."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardmill.samples.codes import encode, equals, numbers, whole
from shardmill.samples.schema import AVOID, TRAIN

INPUT_COLUMNS = [
    *("id", "split", "label", "labels", "group", "status", "reason"),
    *("bytes", "format", "width", "height", "image"),
]


@dataclass(frozen=True)
class Rows:
    """Each array has an item for every row of the table. Codes are −1 where the table has null."""

    live: np.ndarray  # still kept, and with an image to judge
    image: np.ndarray
    split: np.ndarray
    train: np.ndarray
    avoid: np.ndarray
    label: np.ndarray
    classes: pa.Array
    annotation: np.ndarray  # the label, or the set of labels of a picture with several
    group: np.ndarray
    pixels: np.ndarray
    lossless: np.ndarray
    size: np.ndarray

    def __len__(self) -> int:
        return len(self.live)


def read_rows(samples: pa.Table) -> Rows:
    split = samples["split"].fill_null(TRAIN)
    live = equals(samples["status"], "kept") & (numbers(samples["image"]) >= 0)
    label, classes = encode(samples["label"])
    return Rows(
        live=live,
        image=numbers(samples["image"]),
        split=encode(split)[0],
        train=live & equals(split, TRAIN),
        avoid=live & equals(split, AVOID),
        label=label,
        classes=classes,
        annotation=_annotations(label, len(classes), whole(samples["labels"])),
        group=encode(samples["group"])[0],
        pixels=numbers(samples["width"]).astype(np.float64) * numbers(samples["height"]),
        lossless=pc.is_in(samples["format"], pa.array(["png", "tiff", "bmp"])).to_numpy(),
        size=numbers(samples["bytes"]),
    )


def _annotations(label: np.ndarray, classes: int, labels: pa.Array) -> np.ndarray:
    codes, names = encode(pc.list_flatten(labels))
    if not len(names):
        return label
    # A sum of one random number for each class tells sets apart, in whatever order they are listed.
    sums = np.zeros(len(label), np.uint64)
    tokens = np.random.default_rng(0).integers(1, 2**63, len(names), np.uint64)
    np.add.at(sums, pc.list_parent_indices(labels).to_numpy(), tokens[codes])
    return np.where((label < 0) & (sums > 0), classes + encode(pa.array(sums))[0], label)
