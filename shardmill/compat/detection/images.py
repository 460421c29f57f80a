"""A dataset's pictures by index, from the files that its annotations name or from a shardmill dataset."""

from collections.abc import Iterator, Sequence
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from PIL import Image

from shardmill.compat.pictures import Picture, check_readable, listing_order, read_pictures, to_picture
from shardmill.loaders import ShardDataset
from shardmill.samples.pixels import locators
from shardmill.sources.annotated import samples_table, with_images
from shardmill.sources.trees import Tree
from shardmill.store.versions import Version

# What undoes each EXIF orientation that swaps the axes.
_BACK_TO_STORED = {
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_90,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_270,
}


class ImageFiles:
    def __init__(self, tree: Tree, names: list[str]) -> None:
        found = with_images(samples_table([{"key": name} for name in names]), tree)
        check_readable(found)
        self._files = found.select(["source", "uri", "offset", "length"]).combine_chunks()

    def read(self, indices: Sequence[int]) -> Iterator[Picture]:
        chosen = self._files.take(list(indices))
        return read_pictures(list(locators(chosen)), chosen["source"].to_pylist())


class StoredImages:
    def __init__(self, version: Version, split: str) -> None:
        self._shards = ShardDataset(version.uri, split)
        self._rows = listing_order(version, self._shards)
        self.samples = self._shards.samples.take(self._rows)

    def named(self, ids: list[str]) -> Self:
        """Index i now stands for the sample `ids[i]`."""
        self._rows = np.asarray(pc.index_in(pa.array(ids, pa.string()), self._shards.samples["id"]))
        return self

    def read(self, indices: Sequence[int]) -> Iterator[Picture]:
        for row in self._rows[list(indices)].tolist():
            yield to_picture(self._shards.read(row), f"The sample {self._shards.samples['id'][row]}")


def as_annotated(picture: Picture, size: tuple[int, int]) -> Image.Image:
    """With a landscape size for a portrait picture, or the reverse, boxes were drawn on stored pixels."""
    image = picture.image
    if picture.orientation in _BACK_TO_STORED and (size[0] - size[1]) * (image.width - image.height) < 0:
        return image.transpose(_BACK_TO_STORED[picture.orientation])
    return image
