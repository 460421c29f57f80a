"""What was taken down, so that no dataset of the store takes it in again.

Each takedown adds one file, which holds hashes and fingerprints, and no picture or URL. The files are a
stored format, named by their folder, and are never collected.
"""

import time
import uuid
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from shardmill.errors import ShardmillError
from shardmill.store.fingerprints import OUTLINE_LIMIT, Fingerprint, outlines, same_picture
from shardmill.store.objects import Store
from shardmill.store.tables import from_parquet, to_parquet

FOLDER = "tombstones/1"
# The reason of a `filtered` row.
FORGOTTEN = "was taken down with shardmill forget, or is a copy of an image that was"
# Stands in the unpack cache for a member of an archive that has a tombstone.
STUB = b"shardmill tombstone"

_SUFFIX = ".tombstones.parquet"
_FINGERPRINT = pa.struct(
    {"shorter_side": pa.int32(), "contrast": pa.float64()}
    | dict.fromkeys(("outline", "color", "encoding"), pa.binary())
    | dict.fromkeys(("sums", "pixels"), pa.list_(pa.binary()))
)
# Each row has one of the three.
_SCHEMA = pa.schema({"sha256": pa.string(), "url_key": pa.string(), "fingerprint": _FINGERPRINT})


@dataclass(frozen=True)
class Tombstones:
    """`url_keys` are from `urls.url_keys`, or are keys of the originals' index."""

    sha256s: frozenset[str] = frozenset()
    url_keys: frozenset[str] = frozenset()
    fingerprints: tuple[Fingerprint, ...] = ()

    @classmethod
    def of(
        cls, sha256s: Iterable[str] = (), url_keys: Iterable[str] = (), pictures: Iterable[Fingerprint] = ()
    ) -> "Tombstones":
        return cls(frozenset(sha256s), frozenset(url_keys), tuple(pictures))

    def __bool__(self) -> bool:
        return bool(self.sha256s or self.url_keys or self.fingerprints)

    def may_match(self, grays: np.ndarray) -> np.ndarray:
        """Which of these square grey thumbnails are close enough to ask `matches` about."""
        close = np.zeros(len(grays), bool)
        if self.fingerprints and len(grays):
            theirs = outlines(grays).astype(np.int16)
            for own in self.fingerprints:
                close |= np.abs(theirs - np.frombuffer(own.outline, np.uint8)).max(axis=1) <= OUTLINE_LIMIT
        return close

    def matches(self, found: Fingerprint) -> bool:
        """Whether a picture is a copy of a forgotten one."""
        return any(same_picture(found, own) for own in self.fingerprints)


def add(store: Store, tombstones: Tombstones) -> None:
    rows = [
        *({"sha256": sha256} for sha256 in sorted(tombstones.sha256s)),
        *({"url_key": key} for key in sorted(tombstones.url_keys)),
        *({"fingerprint": each._asdict()} for each in tombstones.fingerprints),
    ]
    name = f"{time.strftime('%Y%m%dT%H%M%SZ', time.gmtime())}-{uuid.uuid4().hex[:8]}"
    store.write(f"{FOLDER}/{name}{_SUFFIX}", to_parquet(pa.Table.from_pylist(rows, _SCHEMA)))


def load(store: Store) -> Tombstones:
    """All of the store's tombstones."""
    tables = [_read(store, path) for path in store.list(FOLDER) if path.endswith(_SUFFIX)]
    table = pa.concat_tables([_SCHEMA.empty_table(), *tables])
    sha256s, url_keys, fingerprints = (column.drop_null().to_pylist() for column in table.columns)
    return Tombstones(
        frozenset(sha256s), frozenset(url_keys), tuple(Fingerprint(**each) for each in fingerprints)
    )


def _read(store: Store, path: str) -> pa.Table:
    data = store.read(path)
    try:
        return from_parquet(data or b"", _SCHEMA.names).cast(_SCHEMA)
    except (pa.ArrowException, OSError, ValueError):
        # Going on would publish what was taken down.
        raise ShardmillError(
            f"{store.uri(path)} is corrupt; restore it, or delete it and run `shardmill forget` again."
        ) from None
