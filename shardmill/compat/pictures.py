"""Where the EfficientViT and detection front ends get pictures: files, or a shardmill dataset."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc
from PIL import Image

from shardmill.errors import InputError
from shardmill.images import ImageError
from shardmill.images.decoder import decode_and_probe
from shardmill.loaders import ShardDataset
from shardmill.loaders.ranks import agreed, follows_latest
from shardmill.samples.pixels import locators
from shardmill.store import files
from shardmill.store.locators import Locator, read_locators
from shardmill.store.versions import LATEST, MANIFEST, Version, open_version


class Picture(NamedTuple):
    """An upright RGB picture, and the EXIF orientation that it was stored with."""

    image: Image.Image
    orientation: int


# Names to pictures, in one batched read.
Read = Callable[[Sequence[str]], Iterator[Picture]]


def published_version(uri: str) -> Version | None:
    """The version that a location stands for, the same on every rank, or None if it is no dataset."""
    uri = files.absolute(uri)
    if not any(files.exists(files.join(uri, name)) for name in (MANIFEST, LATEST)):
        return None
    version = open_version(uri)
    return agreed(version) if follows_latest(uri, version) else version


def evaluation_split(version: Version) -> str | None:
    return next((split for split in ("val", "test") if version.manifest["splits"].get(split)), None)


class StoredPictures:
    """A published split's pictures by id. `samples` has its rows, as their sources listed them."""

    def __init__(self, version: Version, split: str) -> None:
        self._shards = ShardDataset(version.uri, split)
        ids = self._shards.samples["id"]
        self._rows = {id: row for row, id in enumerate(ids.to_pylist())}
        listed = version.table(columns=["id"])["id"]
        self.samples = self._shards.samples.take(pc.sort_indices(pc.index_in(ids, listed)))

    def __call__(self, ids: Sequence[str]) -> Iterator[Picture]:
        return (_to_picture(self._shards.read(self._rows[id]), f"The sample {id}") for id in ids)


class FilePictures:
    """The pictures of a tree's entries, by their `source`."""

    def __init__(self, entries: pa.Table) -> None:
        # Fail now on a file that the tree could not find, and not hours into training.
        if len(bad := entries.filter(entries["reason"].is_valid())):
            others = f", nor can {len(bad) - 1:,} more" if len(bad) > 1 else ""
            raise InputError(
                f"{bad['source'][0]} can't be read ({bad['reason'][0]}){others}; check the path."
            )
        # Only the likes of an archive's members need more than their names.
        unusual = pc.or_(entries["offset"].is_valid(), pc.not_equal(entries["uri"], entries["source"]))
        entries = entries.filter(unusual)
        self._members = dict(zip(entries["source"].to_pylist(), locators(entries), strict=True))

    def __call__(self, names: Sequence[str]) -> Iterator[Picture]:
        found = read_locators([self._members.get(name) or Locator(name) for name in names])
        return map(_to_picture, found, names)


def _to_picture(data: bytes | OSError, name: str) -> Picture:
    if isinstance(data, OSError):
        raise InputError(
            files.redact(f"{name} can't be read ({data}); restore it, or leave it out.")
        ) from data
    try:
        image, probe = decode_and_probe(data)
    except ImageError as error:
        raise InputError(
            files.redact(f"{name} gives no picture ({error}); replace it, or leave it out.")
        ) from error
    return Picture(image, probe.orientation)
