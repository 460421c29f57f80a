"""The image bytes and thumbnails of rows of the sample table."""

import hashlib
from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from shardmill.errors import ShardmillError
from shardmill.store.locators import Locator, read_locators
from shardmill.store.objects import Store
from shardmill.store.segments import read_matrix, read_records

# What `read_images` needs of a table.
IMAGE_COLUMNS = ["source", "uri", "offset", "length", "stamp", "sha256"]


class ImagesChangedError(ShardmillError):
    """Images are gone, or are no longer the bytes that ingest saw. `rows` has their IMAGE_COLUMNS."""

    def __init__(self, rows: pa.Table) -> None:
        super().__init__(rows)
        self.rows = rows

    def __str__(self) -> str:
        others = f" (and {len(self.rows) - 1} more)" if len(self.rows) > 1 else ""
        return f"{self.rows['source'][0]}{others} changed during the run; run again when the source is still."


def locators(samples: pa.Table) -> Iterator[Locator]:
    return map(Locator, *(samples[name].to_pylist() for name in Locator._fields))


def read_images(samples: pa.Table) -> Iterator[bytes]:
    """The bytes of ingested samples, in order, each checked against its hash."""
    changed = []
    hashes = samples["sha256"].to_pylist()
    for row, data in enumerate(read_locators(locators(samples))):
        if isinstance(data, OSError) or hashlib.sha256(data).hexdigest() != hashes[row]:
            changed.append(row)
        elif not changed:
            yield data
    # Reading on past the first lets one more run mend them all.
    if changed:
        raise ImagesChangedError(samples.select(IMAGE_COLUMNS).take(changed))


def read_grays(store: Store, samples: pa.Table) -> np.ndarray:
    """The square grey thumbnails of ingested samples: uint8, of shape (rows, side, side)."""
    flat = read_matrix(store, samples["segment"], samples["gray"], np.uint8)
    side = round(flat.shape[1] ** 0.5)
    return flat.reshape(len(samples), side, side)


def read_previews(store: Store, samples: pa.Table) -> Iterator[bytes]:
    """The small colour JPEGs of ingested samples."""
    return read_records(store, samples["segment"], samples["preview"])
