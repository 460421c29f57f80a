"""The icgan output: each split's images, features and neighbours, in table order."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardmill.errors import InputError
from shardmill.formats import icgan_files
from shardmill.formats.base import Dataset, Graph, Part, Rows, Writer
from shardmill.formats.icgan_files import FEATURES, FLIPPED, IMAGENET, Chunking, Names
from shardmill.formats.names import safe_names
from shardmill.formats.removal import Removal
from shardmill.recipe.research_outputs import ICGAN_MODEL, IcganOutput
from shardmill.samples.blocks import blocks
from shardmill.samples.codes import places
from shardmill.samples.features import FeatureSpec
from shardmill.store.hdf5 import open_hdf5

_VECTORS_AT_ONCE = 4096


class IcganWriter(Writer[IcganOutput]):
    def __init__(self, options: IcganOutput, dataset: Dataset) -> None:
        super().__init__(options, dataset)
        self._which = options.which_dataset or dataset.name
        self._k = options.k_nn or (50 if self._which in IMAGENET else 5)
        self._chunking = Chunking(options.chunk_size, options.compression)

    @staticmethod
    def features(options: IcganOutput, main: FeatureSpec) -> Mapping[str, FeatureSpec]:
        model = options.model or ICGAN_MODEL
        return icgan_files.feature_specs(
            model, options.resolution, _crops(options), options.feature_augmentation, options.precision
        )

    def plan(self, samples: pa.Table) -> list[Part]:
        if self._which == "coco" and not self.options.which_dataset:
            raise InputError(
                "The icgan output would take the recipe's name, coco, for which IC-GAN does not crop; "
                "set its which_dataset to coco, or to another name."
            )
        order = np.repeat(np.arange(len(samples)), samples["repeat"].to_numpy())
        parts: list[Part] = []
        for split, safe in safe_names(sorted(samples["split"].unique().to_pylist())).items():
            rows = order[pc.equal(samples["split"], split).to_numpy()[order]]
            icgan_files.check_k(self._k, len(rows), f"the split {split!r} of the icgan output")
            stem = self._names(safe).stem
            if any(part.name == f"{stem}_images" for part in parts):
                raise InputError(
                    f"IC-GAN's files for the splits test and val_test would both be {stem}; rename one."
                )
            parts += [
                Part(f"{stem}_{kind}", rows, {"split": safe, "kind": kind}) for kind in ("images", "features")
            ]
        return parts

    def graph(self, details: dict[str, Any]) -> Graph | None:
        name = self._names(details["split"]).features
        return Graph(name, FEATURES, self._k) if details["kind"] == "features" else None

    def write(self, details: dict[str, Any], rows: Rows, folder: Path) -> pa.Table:
        names = self._names(details["split"])
        if details["kind"] == "images":
            self._write_images(rows, folder / names.images)
        else:
            self._write_features(rows, folder / names.features)
            assert rows.neighbors
            self._write_neighbors(names, rows.neighbors, folder)
        return pa.table({"file": sorted(path.name for path in folder.iterdir())})

    def remove(self, removal: Removal) -> set[str]:
        dropped: set[str] = set()
        for part in self.plan(removal.samples):
            names, stay = self._names(part.details["split"]), ~removal.gone[part.rows]
            if stay.all():
                continue
            is_images = part.details["kind"] == "images"
            name = names.images if is_images else names.features
            dropped |= {name, names.neighbors(self._k)}
            if not stay.any():
                continue
            with removal.file(name) as path, open_hdf5(path, "r") as old, removal.writing() as folder:
                with icgan_files.create(folder / name, int(stay.sum()), self._chunking) as new:
                    for dataset, values in old.items():
                        for rows in _rows_that_stay(values, stay):
                            new.add(dataset, rows)
                if not is_images:
                    with open_hdf5(folder / name, "r") as file:
                        found = icgan_files.find_neighbors(
                            file[FEATURES], name, self._k, removal.neighbors, folder
                        )
                    self._write_neighbors(names, found, folder)
        return dropped

    def _write_neighbors(self, names: Names, found: tuple[np.ndarray, np.ndarray], folder: Path) -> None:
        with icgan_files.create(folder / names.neighbors(self._k), len(found[0]), self._chunking) as file:
            file.add_neighbors(*found)

    def _names(self, split: str) -> Names:
        options = self.options
        return Names(
            self._which,
            options.resolution,
            split,
            options.feature_extractor,
            options.backbone_feature_extractor,
        )

    def _write_images(self, rows: Rows, path: Path) -> None:
        labels = places(rows.samples["label"], self.dataset.classes)
        crop = _crops(self.options)
        pictures = (icgan_files.square(data, self.options.resolution, crop) for data in rows.images())
        with icgan_files.create(path, len(labels), self._chunking) as file:
            # The original gives every COCO image the label 0.
            file.add_images(pictures, [0] * len(labels) if self._which == "coco" else labels)

    def _write_features(self, rows: Rows, path: Path) -> None:
        with icgan_files.create(path, len(rows.samples), self._chunking) as file:
            for name in [FEATURES, FLIPPED] if self.options.feature_augmentation else [FEATURES]:
                for block in blocks(len(rows.samples), _VECTORS_AT_ONCE):
                    file.add_features(name, rows.vectors(name, block))


def _rows_that_stay(values: h5py.Dataset, stay: np.ndarray) -> Iterator[np.ndarray]:
    """A chunk at a time, so that each is decompressed once."""
    for block in blocks(len(values), values.chunks[0]):
        if stay[block].any():
            yield values[block][stay[block]]


def _crops(options: IcganOutput) -> bool:
    return options.which_dataset != "coco"
