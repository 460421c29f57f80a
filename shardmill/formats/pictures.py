"""The images that an output stores: as they came, unless its options or a reader's limits say otherwise."""

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardmill import images
from shardmill.formats.base import Rows
from shardmill.images.masks import IGNORE, decode_mask, encode_mask, resize_mask
from shardmill.recipe.outputs import ImageOutput
from shardmill.samples.objects import scale_objects
from shardmill.threads import thread_map

EXTENSIONS = {"jpeg": "jpg", "png": "png", "webp": "webp"}
_PHOTO_FORMATS = ["jpeg", "mpo", "heif", "heic", "avif"]
_ENCODED_BYTES_PER_PIXEL = {"jpeg": 0.45, "webp": 0.35, "png": 1.7}


def stored_shapes(samples: pa.Table, options: ImageOutput) -> pa.Table:
    """Each stored image's `width`, `height`, `format` and rough `bytes`, and whether it is `encoded` anew."""
    width, height = (samples[side].to_numpy() for side in ("width", "height"))
    shorter = np.minimum(width, height)
    scale = np.minimum(1, options.resize / shorter) if options.resize else np.ones(len(samples))
    width, height = (np.rint(side * scale).astype(np.int32) for side in (width, height))
    encoded = (scale < 1) | ~samples["plain"].to_numpy() | bool(options.encode)

    came_as = samples["format"]
    if options.encode:
        target = pa.scalar("jpeg" if options.encode == "jpg" else options.encode)
    else:
        lossless = pc.if_else(pc.equal(came_as, "webp"), "webp", "png")
        target = pc.if_else(pc.is_in(came_as, pa.array(_PHOTO_FORMATS)), "jpeg", lossless)
    if samples["depth"].null_count < len(samples) and options.encode in (None, "png"):
        # A deep image keeps its bytes if it can, and else its depth.
        deep = np.asarray(samples["depth"].is_valid())
        changed = (scale < 1) | (samples["orientation"].to_numpy() != 1)
        if options.encode or options.strip_metadata:
            changed |= pc.not_equal(came_as, "png").to_numpy()
        encoded = np.where(deep, changed, encoded)
        target = pc.if_else(deep, pc.if_else(pc.equal(samples["depth"], "uint16"), "png", "tiff"), target)
    if options.strip_metadata:
        # Stripping turns any other format into PNG.
        came_as = pc.if_else(pc.is_in(came_as, pa.array(list(EXTENSIONS))), came_as, "png")
    formats = pc.if_else(encoded, target, came_as)

    size = samples["bytes"].to_numpy().astype(np.float64)
    for name, rate in _ENCODED_BYTES_PER_PIXEL.items():
        size = np.where(encoded & pc.equal(formats, name).to_numpy(), rate * width * height, size)
    return pa.table({"width": width, "height": height, "format": formats, "encoded": encoded, "bytes": size})


def stored_images(rows: Rows, options: ImageOutput) -> Iterator[bytes]:
    """The bytes to store for each of the rows, in order."""
    shapes = stored_shapes(rows.samples, options)
    if rows.converted or not (options.strip_metadata or pc.any(shapes["encoded"]).as_py()):
        yield from rows.images()
        return

    def convert(data: bytes, shape: dict[str, Any]) -> bytes:
        if shape["encoded"]:
            size = shape["width"], shape["height"]
            return images.reencode(data, size=size, format=shape["format"], quality=options.quality)
        return images.strip_metadata(data) if options.strip_metadata else data

    yield from thread_map(lambda pair: convert(*pair), zip(rows.images(), shapes.to_pylist(), strict=True))


def stored_masks(rows: Rows, options: ImageOutput) -> Iterator[bytes]:
    """A mask of each stored image's size. A sample that has none gets one that is all IGNORE."""
    shapes = stored_shapes(rows.samples, options)

    def convert(data: bytes | None, width: int, height: int) -> bytes:
        if data is None:
            return _ignored(width, height)
        if images.probe(data)[1:3] == (width, height):
            return data
        return encode_mask(resize_mask(decode_mask(data), width, height))

    masks = zip(rows.masks(), shapes["width"].to_pylist(), shapes["height"].to_pylist(), strict=True)
    return thread_map(lambda mask: convert(*mask), masks)


@functools.lru_cache(64)
def _ignored(width: int, height: int) -> bytes:
    return encode_mask(np.full((height, width), IGNORE, np.uint8))


def stored_objects(rows: Rows, options: ImageOutput) -> pa.Table:
    """The rows' objects, in the pixels of the stored images."""
    if not options.resize or not len(rows.objects):
        return rows.objects
    _, first = np.unique(rows.samples["id"].to_numpy(), return_index=True)
    samples = rows.samples.take(first)
    shapes = stored_shapes(samples, options)
    return scale_objects(rows.objects, samples, shapes["width"].to_numpy(), shapes["height"].to_numpy())
