"""Splits: one spelling for each, and shares carved from train by a seeded hash."""

import hashlib
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardmill.samples.schema import AVOID, TRAIN
from shardmill.sources.files.entries import each

FOLDER_SPLITS = (TRAIN, "training", "val", "valid", "validation", "test", "testing")
_SPELLINGS = {"valid": "val", "validation": "val", "restval": TRAIN, "training": TRAIN, "testing": "test"}
# Ordinary words too, so they count for less: `test-dev` is a test split.
_OTHER_SPLITS = {
    **dict.fromkeys(("dev", "devel", "development", "eval", "evaluation"), "val"),
    **dict.fromkeys(("holdout", "heldout"), "test"),
    **dict.fromkeys(("unlabeled", "unlabelled"), "unlabeled"),
    "extra": "extra",
    "trainval": TRAIN,
}
_SPLIT_FOLDER = re.compile(
    rf"({'|'.join([*FOLDER_SPLITS, *_OTHER_SPLITS])})([ _-]?(\d+|set|data|split|dev|images|imgs))*"
)
NO_SPLIT = "its source assigns other samples to splits, and this one to none"


def split_name(word: str) -> str:
    word = unicodedata.normalize("NFKC", word).strip().lower().rstrip(".")
    return _SPELLINGS.get(word, word)


def is_split_name(word: str) -> bool:
    """A split names files and folders in the outputs."""
    name = split_name(word)
    return name != AVOID and bool(re.fullmatch(r"\w[\w.+-]{0,63}", name))


def is_wanted(split: str, only: list[str] | None) -> bool:
    return only is None or split_name(split) in map(split_name, only)


def split_in_path(path: str) -> str | None:
    """The split that a name such as `train-000.tar` or `test/0.parquet` tells."""
    words = re.findall("[a-z]+", path.lower())
    usual = (split_name(word) for word in reversed(words) if word in FOLDER_SPLITS)
    return next(usual, None) or next(filter(None, map(_OTHER_SPLITS.get, reversed(words))), None)


def split_of(name: str) -> str | None:
    """The split that a whole name stands for, such as `Valid`, `eval`, `test1` or `train_images`."""
    found = _SPLIT_FOLDER.fullmatch(name.lower())
    return _OTHER_SPLITS.get(found[1], split_name(found[1])) if found else None


def name_splits(names: Iterable[str]) -> dict[str, str]:
    """The split of each of one source's names. Two sets for evaluation, as `dev` and `eval`, stay apart."""
    words: dict[str, str] = {}
    for name in sorted(names, key=lambda name: (name.lower() not in FOLDER_SPLITS, name.lower())):
        own = name.lower().replace(" ", "_")
        split = split_of(name) or split_in_path(name) or own
        taken = split != TRAIN and split in map(split_name, words.values())
        words[name] = own if taken or own in FOLDER_SPLITS else split
    return words


def twin_splits(folders: set[str]) -> dict[str, str]:
    """The splits of folders whose names differ in that word alone, such as seg_train and seg_test."""
    by_rest: dict[tuple[str, ...], dict[str, str]] = defaultdict(dict)
    for folder in sorted(folders):
        if split := split_in_path(folder):
            words = re.split("([a-z]+)", folder.lower())
            by_rest[tuple(word for word in words if word not in FOLDER_SPLITS)][folder] = split
    twins = max(by_rest.values(), key=len, default={})
    splits = set(twins.values())
    return twins if TRAIN in splits and len(splits) > 1 and 2 * len(twins) >= len(folders) else {}


def carve(samples: pa.Table, shares: dict[str, float], seed: int) -> pa.ChunkedArray:
    """Each sample's split. It depends on its own group or id alone, so it never moves as data is added."""
    prefix = f"{seed}\0"
    digests = b"".join(
        hashlib.blake2b((prefix + name).encode(), digest_size=8).digest()
        for name in each(pc.coalesce(samples["group"], samples["id"]))
    )
    draws = np.frombuffer(digests, "<u8") / 2.0**64
    splits = samples["split"]
    # val grows from one end and the others from the other, so that adding test moves nothing out of val.
    ceiling = 1.0
    for name, share in sorted(((split_name(name), share) for name, share in shares.items()), key=_test_first):
        if name == "val":
            drawn = draws < share
        else:
            drawn = (draws >= ceiling - share) & (draws < ceiling)
            ceiling -= share
        splits = pc.if_else(pc.and_(pc.equal(splits, TRAIN), drawn), name, splits)
    return splits


def _test_first(share: tuple[str, float]) -> tuple[bool, str]:
    return share[0] != "test", share[0]
