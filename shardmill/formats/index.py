"""`_index.parquet`, by which every general format is read.

Tar, HDF5, LMDB and Parquet all keep an image's bytes in one piece. The index says where, so one ranged read
serves each of them, on a disk or on S3, with no handle that a fork could break.
"""

import itertools
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import deflate
import pyarrow as pa
import pyarrow.compute as pc

from shardmill.errors import DamagedError, InputError, ShardmillError
from shardmill.images.limits import MAX_PIXELS
from shardmill.store.files import redact
from shardmill.store.locators import Locator, read_locators
from shardmill.store.versions import MANIFEST, Version

INDEX = "_index.parquet"

_SAMPLE = pa.schema(
    dict.fromkeys(("key", "id", "split", "shard"), pa.string())
    | dict.fromkeys(("label", "width", "height"), pa.int32())
)
_PLACE = [("file", pa.string()), ("offset", pa.int64()), ("length", pa.int64()), ("crc32", pa.uint32())]
IMAGE_PLACE = pa.schema(_PLACE)
# Little-endian float32 values. Only an output that carries features has these columns.
FEATURES_PLACE = pa.schema([(f"features_{name}", kind) for name, kind in _PLACE])
# Only an output of a dataset with mask files has these.
MASK_PLACE = pa.schema([(f"mask_{name}", kind) for name, kind in _PLACE])
PLACES = (IMAGE_PLACE, FEATURES_PLACE, MASK_PLACE)


class Place(NamedTuple):
    """Where some bytes are in a file of the output, and their checksum."""

    file: str
    offset: int
    length: int
    crc32: int

    @classmethod
    def of(cls, data: bytes, file: str, offset: int) -> "Place":
        return cls(file, offset, len(data), deflate.crc32(data))


def indexed_format(version: Version, format: str | None = None) -> str:
    """The output to read: the one that is named, else the version's first with an index."""
    files = version.manifest["files"]
    indexed = [name for name in version.outputs if f"{name}/{INDEX}" in files]
    if not indexed:
        raise InputError(
            f"{version.uri} has no output that can be loaded; add webdataset, hdf5, lmdb, huggingface or "
            "folder to the recipe's outputs."
        )
    if format is not None and format not in indexed:
        raise InputError(f"{version.uri} can't be loaded as {format!r}; choose one of {', '.join(indexed)}.")
    return format or indexed[0]


def read_index(version: Version, format: str) -> pa.Table:
    index = version.table(path := f"{format}/{INDEX}")
    if not _is_sound(index, version, format):
        raise DamagedError(
            version.file_uri(path), f"does not fit {MANIFEST}; delete their version and run the recipe again."
        )
    return index


def _is_sound(index: pa.Table, version: Version, format: str) -> bool:
    """Whether readers can trust its types and ranges. Its hash says only that the manifest names it."""
    places = [IMAGE_PLACE, *(place for place in PLACES[1:] if place.names[0] in index.column_names)]
    for field in itertools.chain(_SAMPLE, *places):
        column = index.schema.get_field_index(field.name)
        if column < 0 or index.field(column).type != field.type or index[column].null_count:
            return False
    try:
        index.validate(full=True)
    except pa.ArrowInvalid:
        return False
    if not _within(index["label"], -1, len(version.classes) - 1):
        return False
    pixels = pc.multiply(index["width"].cast(pa.int64()), index["height"])
    if not (_within(index["width"], 1, MAX_PIXELS) and _within(pixels, 1, MAX_PIXELS)):
        return False
    listed = version.manifest["files"]
    for place in places:
        files, offsets, lengths, _ = (index[name] for name in place.names)
        names = files.unique()
        sizes = pa.array(
            (listed.get(f"{format}/{name}", {}).get("bytes", -1) for name in names.to_pylist()), pa.int64()
        )
        sizes = sizes.take(pc.index_in(files, names))
        if not (_within(offsets, 0, sizes) and _within(lengths, 1, pc.subtract(sizes, offsets))):
            return False
    return True


def _within(values: pa.ChunkedArray, least: int, most: int | pa.ChunkedArray) -> bool:
    return bool(pc.all(pc.and_(pc.greater_equal(values, least), pc.less_equal(values, most))).as_py())


def intact(data: bytes, crc32: int) -> bool:
    return bool(data) and deflate.crc32(data) == crc32


def checked(data: bytes | OSError, crc32: int, uri: str, id: str) -> bytes:
    """The bytes that were read for a sample, if they are the ones that were written."""
    if isinstance(data, FileNotFoundError):
        raise DamagedError(uri, f"is missing, with sample {id}; run the recipe again to rebuild it.")
    if isinstance(data, OSError):
        raise ShardmillError(redact(f"{uri} can't be read at sample {id}: {data}"))
    if not intact(data, crc32):
        raise DamagedError(
            uri, f"is corrupt at sample {id}; delete it and run the recipe again to rebuild it."
        )
    return data


def read_kept(version: Version, ids: Iterable[str]) -> Iterator[bytes]:
    """The stored images of kept samples, in the order of `ids`, from the first output with an index."""
    format = indexed_format(version)
    index = read_index(version, format)
    wanted = pa.array(ids, pa.string())
    rows = pc.index_in(wanted, index["id"].combine_chunks())
    if rows.null_count:
        missing = wanted.filter(rows.is_null())[0]
        raise InputError(
            f"{version.uri} keeps no sample {missing}; samples.parquet lists those that it does."
        )
    return read_places(version, format, index.take(rows))


def read_places(
    version: Version, format: str, index: pa.Table, place: pa.Schema = IMAGE_PLACE
) -> Iterator[bytes]:
    """The images, or the vectors or masks that `place` names, of some rows of an output's index."""
    ids, files, offsets, lengths, crcs = (index[name].to_pylist() for name in ("id", *place.names))
    uris = [version.file_uri(f"{format}/{file}") for file in files]
    return map(checked, read_locators(map(Locator, uris, offsets, lengths)), crcs, uris, ids)
