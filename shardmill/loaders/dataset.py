"""A published split as a map-style Dataset, for a DataLoader of the user's own."""

import os
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset

from shardmill.images import decode
from shardmill.images.deep import with_levels
from shardmill.loaders.catalog import Catalog, Catalogued, Where
from shardmill.loaders.masks import mask_in_view, whole_view
from shardmill.loaders.options import column_names
from shardmill.loaders.ranks import agreed, follows_latest
from shardmill.loaders.reading import Reader, Record
from shardmill.loaders.retrying import open_with_retries
from shardmill.loaders.transforms import Transform, apply_transform
from shardmill.loaders.workers import decoding
from shardmill.samples.schema import TRAIN


class ShardDataset(Catalogued, Dataset):
    """The samples of a split, in their stored order.

    An item is a dict of `image` (an RGB picture, or what `transform` makes of it), `label` and `id`, with
    `captions`, `labels`, `boxes`, `box_labels`, `mask` and `features` where the dataset has them.
    The arguments are ShardLoader's.
    """

    def __init__(
        self,
        uri: str | os.PathLike[str],
        split: str = TRAIN,
        *,
        transform: Transform | None = None,
        format: str | None = None,
        where: Where | None = None,
        columns: Sequence[str] = (),
        masks: bool = True,
        ignore_index: int | None = None,
        cache_size: int | str = "20GB",
    ) -> None:
        version = open_with_retries(uri)
        if follows_latest(os.fspath(uri), version):
            version = agreed(version)
        self.transform = transform
        self._catalog = Catalog(version, split, format, where, column_names(columns), masks, ignore_index)
        self._reader = Reader(version.uri, cache_size)
        # Random access would turn over a cache that can't hold the whole output.
        output = f"{self._catalog.format}/"
        size = sum(file["bytes"] for path, file in version.files.items() if path.startswith(output))
        self._caches = self._reader.cache is not None and size <= self._reader.cache.limit

    def __len__(self) -> int:
        return len(self._catalog)

    def read(self, index: int) -> bytes:
        """An item's image as it is stored."""
        rows = self._rows(index)
        data, levels = self._read(rows, "image"), self._catalog.levels(rows)
        return with_levels(data, levels[0][0], levels[1][0]) if levels else data

    def __getitem__(self, index: int) -> dict[str, Any]:
        catalog, rows = self._catalog, self._rows(index)
        (record,) = catalog.records(rows)
        with decoding(record):
            picture = decode(self.read(index))
        if self.transform is not None:
            picture = apply_transform(self.transform, picture, sample=record.id)
        item = {
            "image": picture,
            "label": int(catalog.labels[rows[0]]),
            "id": record.id,
            **{name: values[0] for name, values in catalog.notes(rows).items()},
            **catalog.columns.item(rows),
        }
        if "labels" in item:
            item["labels"] = torch.from_numpy(item["labels"])
        if "features" in catalog.places:
            item["features"] = torch.frombuffer(bytearray(self._read(rows, "features")), dtype=torch.float32)
        if catalog.has_boxes:
            item["boxes"], item["box_labels"] = map(torch.from_numpy, catalog.boxes(rows[0]))
        for source in catalog.masks(rows):
            width, height = catalog.sizes[rows[0]].tolist()
            content = self._read(rows, "mask") if isinstance(source, Record) else source
            with decoding(record):
                mask = mask_in_view(content, whole_view(width, height), (height, width), catalog.ignore_index)
            item["mask"] = torch.from_numpy(mask.astype(np.int64))
        return item

    def _rows(self, index: int) -> np.ndarray:
        return np.array([range(len(self))[index]])

    def _read(self, rows: np.ndarray, kind: str) -> bytes:
        (record,) = self._catalog.records(rows, kind)
        if self._caches:
            self._reader.fetch(record.piece)
        return self._reader.read(record)
