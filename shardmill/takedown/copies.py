"""Copies that only their pixels give away: those that no audit compared, and those in other datasets."""

import contextlib
import hashlib
from collections.abc import Iterator

import numpy as np
import pyarrow as pa
from PIL import Image

from shardmill.images import ImageError, decode
from shardmill.images.thumbnails import GRAY_SIDE
from shardmill.samples.blocks import blocks
from shardmill.samples.codes import places
from shardmill.store.tombstones import Tombstones
from shardmill.takedown.catalog import Catalog
from shardmill.takedown.pictures import at_source, in_outputs, records_by_hash

_THUMBNAILS_AT_ONCE = 1 << 15


def pictures_of(catalog: Catalog, sha256s: set[str]) -> Iterator[tuple[str, Image.Image]]:
    """Each image that is still to be had: its original where possible, else an output's copy."""
    for sha256, data in _bytes_of(catalog, sha256s):
        with contextlib.suppress(ImageError):
            yield sha256, decode(data)


def hashes_in_outputs(catalog: Catalog, sha256s: set[str]) -> set[str]:
    """The hashes that these images have in a dataset whose source is another dataset's output."""
    found: set[str] = set()
    for version in catalog.versions:
        rows = catalog.rows(version)
        if len(ids := rows["id"].filter(places(rows["sha256"], list(sha256s)) >= 0)):
            found.update(hashlib.sha256(data).hexdigest() for data in in_outputs(version, ids))
    return found


def same_pictures(catalog: Catalog, tombstones: Tombstones) -> set[str]:
    """The store's other images that ingest would refuse from now on."""
    if not tombstones.fingerprints:
        return set()
    candidates: set[str] = set()
    for block in blocks(len(catalog.thumbnails), _THUMBNAILS_AT_ONCE):
        rows = catalog.thumbnails[block].select(["sha256", "segment", "gray"]).drop_null()
        grays = records_by_hash(catalog.store, rows, rows["sha256"], "gray")
        flat = np.frombuffer(b"".join(filter(None, grays)), np.uint8)
        close = tombstones.may_match(flat.reshape(-1, GRAY_SIDE, GRAY_SIDE))
        candidates.update(
            rows["sha256"].filter([gray is not None for gray in grays]).filter(close).to_pylist()
        )
    pictures = pictures_of(catalog, candidates - tombstones.sha256s)
    return {sha256 for sha256, picture in pictures if tombstones.matches(picture)}


def _bytes_of(catalog: Catalog, sha256s: set[str]) -> Iterator[tuple[str, bytes]]:
    wanted = set(sha256s)
    originals = catalog.originals.filter(places(catalog.originals["sha256"], list(wanted)) >= 0)
    for sha256 in originals["sha256"].unique().to_pylist():
        if data := records_by_hash(catalog.store, originals, pa.chunked_array([[sha256]]), "original")[0]:
            wanted.remove(sha256)
            yield sha256, data
    for version in catalog.versions if wanted else ():
        rows = catalog.rows(version)
        for row in rows.filter(places(rows["sha256"], list(wanted)) >= 0).to_pylist():
            if row["sha256"] not in wanted:
                continue
            stored = in_outputs(version, pa.chunked_array([[row["id"]]]))
            if data := at_source(row["source"], row["sha256"]) or max(stored, key=len, default=None):
                wanted.remove(row["sha256"])
                yield row["sha256"], data
