"""Splits: one spelling for each, and shares carved from train by a seeded hash."""

import hashlib
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable
from itertools import chain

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
SPLIT_WORD = f"(?:{'|'.join([*FOLDER_SPLITS, *_OTHER_SPLITS])})"
SPLIT_NAME = rf"({SPLIT_WORD})(?:[ _-]?(?:\d|set|data|split|dev|images|imgs|list|files))*"
_SPLIT_FOLDER = re.compile(SPLIT_NAME)
# The split of the samples that are left out because their source gives them none.
UNASSIGNED = "unassigned"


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
    return split_of(_split_word(path))


def _split_word(path: str) -> str:
    words = re.findall("[a-z]+", path.lower())[::-1]
    usual = chain((word for word in words if word in FOLDER_SPLITS), filter(is_usual_split, words))
    return next(chain(usual, (word for word in words if word in _OTHER_SPLITS)), "")


def splits_of_files(paths: Iterable[str]) -> dict[str, str | None]:
    """As `split_in_path`, but dev.json and eval.json stay apart, as such folders do."""
    words = {path: _split_word(path) for path in paths}
    apart = name_splits({word for word in words.values() if split_of(word) == "val"})
    return {
        path: split_name(apart[word]) if word in apart else split_of(word) for path, word in words.items()
    }


def split_of(name: str) -> str | None:
    """The split that a whole name stands for, such as `Valid`, `eval`, `test1` or `train_images`."""
    found = _SPLIT_FOLDER.fullmatch(name.lower())
    return _OTHER_SPLITS.get(found[1], split_name(found[1])) if found else None


def is_usual_split(name: str) -> bool:
    found = _SPLIT_FOLDER.fullmatch(name.lower())
    return bool(found and found[1] in FOLDER_SPLITS)


def name_splits(names: Iterable[str]) -> dict[str, str]:
    """The split of each of one source's names. Two sets for evaluation, as `dev` and `eval`, stay apart."""
    words: dict[str, str] = {}
    for name in sorted(names, key=lambda name: (name.lower() not in FOLDER_SPLITS, name.lower())):
        own = name.lower().replace(" ", "_")
        split = split_of(name) or split_in_path(name) or own
        taken = set(map(split_name, words.values()))
        if own.startswith("trainval") and TRAIN in taken:
            split = UNASSIGNED  # it repeats train and val
        elif own in FOLDER_SPLITS or (split != TRAIN and split in taken):
            split = own
        words[name] = next((words[other] for other in words if other.lower() == name.lower()), split)
    return words


def twin_splits(folders: set[str]) -> dict[str, tuple[str, str | None]]:
    """Folders whose names differ in their split alone, as seg_train and seg_test do, each with that word.

    Where there are several such families, as with cats_train and dogs_train, the rest is each one's class.
    """
    families: dict[str, dict[str, str]] = defaultdict(dict)
    for folder in sorted(folders):
        if found := re.fullmatch(rf"(?is)(.*[^a-z]|)({SPLIT_WORD})([^a-z].*|)", folder):
            families[f"{found[1]}{found[3]}".strip(" _-.")][folder] = found[2].lower()
    splits = {rest: set(map(split_of, family.values())) for rest, family in families.items()}
    twins = [rest for rest in families if TRAIN in splits[rest] and len(splits[rest]) > 1]
    marks = {
        folder: (word, rest if len(twins) > 1 else None)
        for rest in twins
        for folder, word in families[rest].items()
    }
    return marks if 2 * len(marks) >= len(folders) else {}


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
