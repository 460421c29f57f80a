"""Where the EfficientViT and detection front ends get pictures: files, or a shardmill dataset."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from PIL import Image

from shardmill.errors import InputError
from shardmill.images import ImageError
from shardmill.images.decoder import decode_and_probe
from shardmill.loaders import ShardDataset
from shardmill.loaders.ranks import agreed, follows_latest
from shardmill.store import files
from shardmill.store.locators import Locator, read_locators
from shardmill.store.versions import LATEST, MANIFEST, Version, open_version


class Picture(NamedTuple):
    """An upright RGB picture, and the EXIF orientation that it was stored with."""

    image: Image.Image
    orientation: int


def published_version(uri: str) -> Version | None:
    """The version that a location stands for, the same on every rank, or None if it is no dataset."""
    uri = files.absolute(uri)
    if not any(files.exists(files.join(uri, name)) for name in (MANIFEST, LATEST)):
        return None
    version = open_version(uri)
    return agreed(version) if follows_latest(uri, version) else version


def evaluation_split(version: Version) -> str | None:
    return next((split for split in ("val", "test") if version.manifest["splits"].get(split)), None)


def listing_order(version: Version, shards: ShardDataset) -> np.ndarray:
    """The items of a shuffled split, in the order in which their sources listed them."""
    listed = version.table(columns=["id"])["id"]
    return np.argsort(np.asarray(pc.index_in(shards.samples["id"], listed)), kind="stable")


def check_readable(entries: pa.Table) -> None:
    """Fail now on a file that a tree could not find, and not hours into training."""
    if len(bad := entries.filter(entries["reason"].is_valid())):
        others = f", nor can {len(bad) - 1:,} more" if len(bad) > 1 else ""
        raise InputError(f"{bad['source'][0]} can't be read ({bad['reason'][0]}){others}; check the path.")


def read_pictures(locators: Sequence[Locator], names: Sequence[str]) -> Iterator[Picture]:
    return map(to_picture, read_locators(locators), names)


def to_picture(data: bytes | OSError, name: str) -> Picture:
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
