"""Splits: one spelling for each, and shares carved from train by a seeded hash."""

import hashlib

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardmill.samples.schema import TRAIN
from shardmill.sources.entries import each

FOLDER_SPLITS = (TRAIN, "val", "valid", "validation", "test")
_SPELLINGS = {"valid": "val", "validation": "val", "restval": TRAIN, "training": TRAIN, "testing": "test"}


def split_name(word: str) -> str:
    word = word.strip().lower()
    return _SPELLINGS.get(word, word)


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
