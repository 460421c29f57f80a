"""The sample table as arrays of numbers."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardmill.samples.codes import encode, equals, numbers, places, whole
from shardmill.samples.evaluation import is_for_evaluation, is_for_testing
from shardmill.samples.schema import AVOID, TRAIN

INPUT_COLUMNS = [
    *("id", "split", "label", "labels", "group", "captions", "tokens", "status", "reason"),
    *("bytes", "format", "width", "height", "image", "mask_sha256"),
]
LOSSLESS = ("png", "tiff", "bmp")


class Tier(IntEnum):
    """Of copies in two splits, the one in the lower tier gives way."""

    POOL = 0  # unlabelled, beside a labelled train
    TRAIN = 1
    OTHER = 2
    VALIDATION = 3
    TEST = 4
    WHOLE = 5  # of a split in which nothing is dropped


@dataclass(frozen=True)
class Rows:
    """Each array has an item for every row of the table. Codes are −1 where the table has null."""

    live: np.ndarray  # still kept, and with an image to judge
    image: np.ndarray
    split: np.ndarray
    train: np.ndarray
    avoid: np.ndarray
    droppable: np.ndarray  # in a split where `drop` acts
    tier: np.ndarray
    captioned: np.ndarray
    label: np.ndarray
    classes: pa.Array
    annotation: np.ndarray  # the label, or the set of labels of a picture with several
    group: np.ndarray
    pixels: np.ndarray
    shorter_side: np.ndarray
    lossless: np.ndarray
    size: np.ndarray

    def __len__(self) -> int:
        return len(self.live)


def read_rows(samples: pa.Table, apply_to: Sequence[str] = (TRAIN,), carved: Sequence[str] = ()) -> Rows:
    split = samples["split"].fill_null(TRAIN)
    live = equals(samples["status"], "kept") & (numbers(samples["image"]) >= 0)
    label, classes = encode(samples["label"])
    annotation = _annotations(label, len(classes), whole(samples["labels"]))
    captioned = numbers(pc.list_value_length(samples["captions"])) > 0
    codes, names = encode(split)
    width, height = numbers(samples["width"]), numbers(samples["height"])
    return Rows(
        live=live,
        image=numbers(samples["image"]),
        split=codes,
        train=live & equals(split, TRAIN),
        avoid=live & equals(split, AVOID),
        droppable=live & (places(split, list(apply_to)) >= 0),
        tier=_tiers(codes, names.to_pylist(), (annotation >= 0) | captioned, apply_to, carved),
        captioned=captioned,
        label=label,
        classes=classes,
        annotation=annotation,
        group=encode(samples["group"])[0],
        pixels=width.astype(np.float64) * height,
        shorter_side=np.minimum(width, height),
        lossless=pc.is_in(samples["format"], pa.array(LOSSLESS)).to_numpy(),
        size=numbers(samples["bytes"]),
    )


def _tiers(
    split: np.ndarray, names: list[str], annotated: np.ndarray, apply_to: Sequence[str], carved: Sequence[str]
) -> np.ndarray:
    def by_name(name: str) -> Tier:
        if name == TRAIN:
            return Tier.TRAIN
        if is_for_testing(name):
            return Tier.TEST
        return Tier.VALIDATION if is_for_evaluation(name) else Tier.OTHER

    tiers = [by_name(name) if name in (TRAIN, *apply_to) else Tier.WHOLE for name in names]
    tier = np.array(tiers, np.int8)[split]
    if annotated[tier == Tier.TRAIN].any():
        may_pool = np.array([by_name(name) == Tier.OTHER or name in carved for name in names], bool)
        tier[may_pool[split] & ~annotated] = Tier.POOL
    return tier


def _annotations(label: np.ndarray, classes: int, labels: pa.Array) -> np.ndarray:
    codes, names = encode(pc.list_flatten(labels))
    if not len(names):
        return label
    # A sum of one random number for each class tells sets apart, in whatever order they are listed.
    sums = np.zeros(len(label), np.uint64)
    tokens = np.random.default_rng(0).integers(1, 2**63, len(names), np.uint64)
    np.add.at(sums, pc.list_parent_indices(labels).to_numpy(), tokens[codes])
    return np.where((label < 0) & (sums > 0), classes + encode(pa.array(sums))[0], label)
