"""An image's copies: those that the audit found, and those that only their pixels give away."""

import contextlib
import hashlib
from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardmill.audit.proof import Match, compare
from shardmill.images import ImageError
from shardmill.images.thumbnails import GRAY_SIDE
from shardmill.ingest.screening import fingerprint_of
from shardmill.samples.blocks import blocks
from shardmill.samples.codes import places
from shardmill.store.fingerprints import Fingerprint
from shardmill.store.tombstones import Tombstones
from shardmill.store.versions import Version
from shardmill.takedown.catalog import Catalog
from shardmill.takedown.pictures import at_source, in_outputs, records_by_hash

_THUMBNAILS_AT_ONCE = 1 << 15


def audited_copies(catalog: Catalog, version: Version, found: pa.Table) -> pa.Table:
    """The rows that the audit linked to these as the same picture, in either direction."""
    rows = catalog.rows(version)
    linked = pc.and_(rows["duplicate_of"].is_valid(), rows["sha256"].is_valid())
    touching = (places(rows["id"], found["id"]) >= 0) | (places(rows["duplicate_of"], found["id"]) >= 0)
    own = rows.filter(pc.and_(linked, touching))
    partners = rows.take(pc.index_in(own["duplicate_of"], rows["id"].combine_chunks()))
    # The first release called any close match a duplicate, and knew no lookalikes.
    proves = "lookalikes" in version.manifest.get("recipe", {}).get("audit", {})
    ids = []
    for row, partner in zip(own.to_pylist(), partners.to_pylist(), strict=True):
        flags = set(row["flags"] or ())
        if flags.isdisjoint({"duplicate", "leak"}) or not partner["sha256"]:
            continue
        # A row with both flags names only one of its two matches.
        if (proves and "lookalike" not in flags) or not _differ(catalog, row["sha256"], partner["sha256"]):
            ids += [row["id"], partner["id"]]
    return rows.filter(places(rows["id"], ids) >= 0)


def _differ(catalog: Catalog, first: str, second: str) -> bool:
    """Whether the two can still be read, and prove to be different pictures."""
    found = [data for _, data in _bytes_of(catalog, {first, second})] if first != second else []
    return len(found) == 2 and compare(*sorted(found)).match == Match.DIFFERENT


def fingerprints_of(catalog: Catalog, sha256s: set[str]) -> Iterator[tuple[str, Fingerprint]]:
    """Each image that is still to be had: its original where possible, else an output's copy."""
    for sha256, data in _bytes_of(catalog, sha256s):
        with contextlib.suppress(ImageError):
            yield sha256, fingerprint_of(data)


def hashes_in_outputs(catalog: Catalog, sha256s: set[str]) -> set[str]:
    """The hashes that these images have in a dataset whose source is another dataset's output."""
    found: set[str] = set()
    for version in catalog.versions:
        rows = catalog.rows(version)
        if len(ids := rows["id"].filter(places(rows["sha256"], list(sha256s)) >= 0)):
            found.update(hashlib.sha256(data).hexdigest() for data in in_outputs(version, ids))
    return found


def same_pictures(catalog: Catalog, own: Sequence[Fingerprint], known: set[str]) -> set[str]:
    """The images that ingest would refuse from now on, beside the `known` ones."""
    tombstones = Tombstones.of(pictures=own)
    close = fingerprints_of(catalog, _close_to(catalog, tombstones) - known)
    return {sha256 for sha256, found in close if tombstones.matches(found)}


def _close_to(catalog: Catalog, tombstones: Tombstones) -> set[str]:
    if not tombstones:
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
    return candidates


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
