"""Recognising a forgotten image, or a copy of one, before anything of it is stored."""

import numpy as np

from shardmill.images import ImageError, decode
from shardmill.images.thumbnails import GRAY_SIDE
from shardmill.ingest.recorder import Row
from shardmill.store.fingerprints import Fingerprint, fingerprint
from shardmill.store.tombstones import Tombstones


def fingerprint_of(data: bytes) -> Fingerprint:
    return fingerprint(data, decode(data))


def is_forgotten(measured: Row, data: bytes, tombstones: Tombstones) -> bool:
    """`data` is the image before any shrinking, where its detail tells it from look-alikes."""
    if measured["sha256"] in tombstones.sha256s:
        return True
    if not tombstones.fingerprints:
        return False
    gray = np.frombuffer(measured["gray"], np.uint8).reshape(1, GRAY_SIDE, GRAY_SIDE)
    try:
        return bool(tombstones.may_match(gray)[0]) and tombstones.matches(fingerprint_of(data))
    except ImageError:
        return False
