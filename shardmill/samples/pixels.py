"""The image bytes and thumbnails of rows of the sample table."""

import hashlib
import os
from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardmill.errors import ShardmillError
from shardmill.images.deep import with_levels
from shardmill.images.limits import MAX_FILE_BYTES
from shardmill.images.masks import standard_mask
from shardmill.samples.masks import mask_files
from shardmill.store.files import is_local, local_path
from shardmill.store.locators import Locator, read_locators
from shardmill.store.objects import Store
from shardmill.store.segments import read_matrix, read_records
from shardmill.threads import thread_map

# What `read_images` needs of a table.
IMAGE_COLUMNS = ["source", "uri", "offset", "length", "stamp", "sha256", "black_level", "white_level"]


class ImagesChangedError(ShardmillError):
    """Images are gone, or are no longer the bytes that ingest saw. `rows` says where they were."""

    def __init__(self, rows: pa.Table) -> None:
        super().__init__(rows)
        self.rows = rows

    def __str__(self) -> str:
        others = f" (and {len(self.rows) - 1} more)" if len(self.rows) > 1 else ""
        return f"{self.rows['source'][0]}{others} changed during the run; run again when the source is still."


def locators(samples: pa.Table) -> Iterator[Locator]:
    return map(Locator, *(samples[name].to_pylist() for name in Locator._fields))


def picture_keys(samples: pa.Table) -> pa.ChunkedArray:
    """What to cache by: the SHA-256, and for a deep image its levels too."""
    if samples["white_level"].null_count == len(samples):
        return samples["sha256"]
    levels = (samples[name].cast(pa.string()) for name in ("black_level", "white_level"))
    return pc.coalesce(pc.binary_join_element_wise(samples["sha256"], *levels, ":"), samples["sha256"])


def read_images(samples: pa.Table) -> Iterator[bytes]:
    """The bytes of ingested samples, in order, each checked against its hash, and with its levels."""
    images = _read_checked(samples.select(IMAGE_COLUMNS))
    if samples["white_level"].null_count == len(samples):
        return images
    return map(with_levels, images, samples["black_level"].to_pylist(), samples["white_level"].to_pylist())


def read_masks(samples: pa.Table, colors: Sequence[str]) -> Iterator[bytes | None]:
    """Each sample's mask as an upright grey PNG, or None. `colors` are the dataset's `mask_colors`."""
    hashes, codes = samples["mask_sha256"], [int(color[1:], 16) for color in colors]
    files = mask_files(samples).append_column("sha256", hashes).append_column("mask_sha256", hashes)
    found = _read_checked(files.filter(hashes.is_valid()))
    pairs = (
        (orientation and next(found), orientation) for orientation in samples["mask_orientation"].to_pylist()
    )
    return thread_map(lambda pair: pair[0] and standard_mask(*pair, codes), pairs)


def _read_checked(files: pa.Table) -> Iterator[bytes]:
    changed = []
    hashes = files["sha256"].to_pylist()
    for row, data in enumerate(read_locators(locators(files))):
        if isinstance(data, OSError) or hashlib.sha256(data).hexdigest() != hashes[row]:
            changed.append(row)
        elif not changed:
            yield data
    # Reading on past the first lets one retry repair them all.
    if changed:
        raise ImagesChangedError(files.take(changed))


def read_source(locator: Locator, sha256: str | None = None) -> bytes | None:
    """A plain file on a disk or on S3, or None if it is gone or does not have this hash.

    Anyone may have written the table that names it, and only ingest checks where a URL leads.
    """
    if is_local(uri := locator.uri or ""):
        path = local_path(uri)
        if not os.path.isfile(path) or (locator.length or os.path.getsize(path)) > MAX_FILE_BYTES:
            return None
    elif not uri.startswith("s3://"):
        return None
    (data,) = read_locators([locator])
    return data if isinstance(data, bytes) and sha256 in (None, hashlib.sha256(data).hexdigest()) else None


def read_grays(store: Store, samples: pa.Table) -> np.ndarray:
    """The square grey thumbnails of ingested samples: uint8, of shape (rows, side, side)."""
    flat = read_matrix(store, samples["segment"], samples["gray"], np.uint8)
    side = round(flat.shape[1] ** 0.5)
    return flat.reshape(len(samples), side, side)


def read_previews(store: Store, samples: pa.Table) -> Iterator[bytes]:
    """The small colour JPEGs of ingested samples."""
    return read_records(store, samples["segment"], samples["preview"])
