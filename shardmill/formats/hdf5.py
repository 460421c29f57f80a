"""HDF5 shards: a row for each sample in `images`, `labels`, `ids`, `records`, `features` and `masks`."""

import mmap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from shardmill.formats.base import Rows
from shardmill.formats.general import GeneralWriter, Places, Sample, mapped, place_in
from shardmill.formats.index import Place
from shardmill.formats.records import to_json
from shardmill.recipe.outputs import Hdf5Output
from shardmill.store.hdf5 import open_hdf5

# How the file stores an element of variable length: the bytes are in the heap that starts at `heap`.
_ELEMENT = np.dtype([("length", "<u4"), ("heap", "<u8"), ("number", "<u4")])


class Hdf5Writer(GeneralWriter[Hdf5Output]):
    suffix = ".h5"
    lists_classes = True

    def store(
        self, details: dict[str, Any], rows: Rows, samples: Iterator[Sample], path: Path
    ) -> list[Places]:
        labels, records, vectors = [], [], []
        with open_hdf5(path, "w") as file:
            images = file.create_dataset("images", (len(rows.samples),), h5py.vlen_dtype(np.uint8))
            if details["layout"]["masks"]:
                masks = file.create_dataset("masks", images.shape, images.dtype)
            for row, sample in enumerate(samples):
                images[row] = np.frombuffer(sample.image, np.uint8)
                if sample.mask is not None:
                    masks[row] = np.frombuffer(sample.mask, np.uint8)
                labels.append(sample.label)
                records.append(to_json(sample.record))
                if sample.vector is not None:
                    vectors.append(sample.vector)
            file["labels"] = np.array(labels, np.int64)
            texts = {
                "ids": rows.samples["id"].to_pylist(),
                "records": records,
                "classes": self.dataset.classes,
            }
            for name, values in texts.items():
                # HDF5's strings end at a NUL.
                data = np.array([value.replace("\0", "\ufffd") for value in values], object)
                file.create_dataset(name, data=data, dtype=h5py.string_dtype())
            if vectors:
                file["features"] = np.stack(vectors)
        with open_hdf5(path, "r") as file, mapped(path) as whole:
            places = [_file_places(file["images"], whole, path), _vector_places(file, path)]
            places += [_file_places(file["masks"], whole, path)] if "masks" in file else []
            return list(zip(*places, strict=True))


def _file_places(images: h5py.Dataset, whole: mmap.mmap, path: Path) -> Iterator[Place]:
    start = images.id.get_offset()
    elements = np.frombuffer(whole[start : start + len(images) * _ELEMENT.itemsize], _ELEMENT)
    for row, heap in enumerate(elements["heap"].tolist()):
        yield place_in(whole, images[row].tobytes(), path.name, heap)


def _vector_places(file: h5py.File, path: Path) -> list[Place | None]:
    if "features" not in file:
        return [None] * len(file["images"])
    start = file["features"].id.get_offset()
    return [
        Place.of(vector.tobytes(), path.name, start + row * vector.nbytes)
        for row, vector in enumerate(file["features"][:])
    ]
