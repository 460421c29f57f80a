"""IC-GAN's three HDF5 files: their names, and the writing of each. Only the row number links them."""

import itertools
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import h5py
import numpy as np
from PIL import Image

from shardmill.errors import InputError
from shardmill.images import decode
from shardmill.samples.blocks import row_blocks
from shardmill.samples.features import FeatureSpec
from shardmill.store.hdf5 import open_hdf5

IMAGENET = ("imagenet", "imagenet_lt")
NETWORK_SIZE = 224
FEATURES, FLIPPED = "feats", "feats_hflip"

_PREFIXES = {"imagenet": "ILSVRC", "imagenet_lt": "ILSVRC", "coco": "COCO"}
_SPLIT_SUFFIXES = {"train": "", "val": "_val", "test": "_val_test"}
# HDF5 refuses a chunk of 4 GiB.
_LARGEST_CHUNK_BYTES = (1 << 32) - 1

# (matrix, k, metric) to the indices and distances of each row's k nearest other rows.
Search = Callable[[np.ndarray, int, str], tuple[np.ndarray, np.ndarray]]


@dataclass(frozen=True)
class Names:
    """The files of one split."""

    which_dataset: str
    resolution: int
    split: str
    extractor: str
    backbone: str
    # ImageNet-LT is evaluated on ImageNet's own files, so a reader may say otherwise.
    longtail: bool | None = None

    @property
    def stem(self) -> str:
        prefix = _PREFIXES.get(self.which_dataset, self.which_dataset)
        longtail = self.which_dataset == "imagenet_lt" if self.longtail is None else self.longtail
        suffix = _SPLIT_SUFFIXES.get(self.split, f"_{self.split}")
        return f"{prefix}{self.resolution}{'longtail' if longtail else ''}{suffix}"

    @property
    def images(self) -> str:
        return f"{self.stem}_xy.hdf5"

    @property
    def features(self) -> str:
        return f"{self.stem}_feats_{self.extractor}_{self.backbone}.hdf5"

    def neighbors(self, k: int) -> str:
        return f"{self.features.removesuffix('.hdf5')}_nn_k{k}.hdf5"


@dataclass(frozen=True)
class Chunking:
    rows: int
    compression: bool


def feature_specs(
    model: str, resolution: int, crop: bool, flipped: bool, precision: str
) -> dict[str, FeatureSpec]:
    """What each dataset of the features file holds."""
    return {
        name: FeatureSpec(
            model,
            NETWORK_SIZE,
            "crop_via" if crop else "whole_via",
            via=resolution,
            flip=name == FLIPPED,
            precision=precision,
        )
        for name in ([FEATURES, FLIPPED] if flipped else [FEATURES])
    }


def square(data: bytes, resolution: int, crop: bool) -> Image.Image:
    """The picture that is stored: the centre square, or without `crop` the whole, resized bilinearly."""
    picture = decode(data)
    if crop:
        side = min(picture.size)
        left, top = (round((length - side) / 2) for length in picture.size)
        picture = picture.crop((left, top, left + side, top + side))
    return picture.resize((resolution, resolution), Image.Resampling.BILINEAR)


class RowWriter:
    """Appends rows to an HDF5 file's datasets a whole chunk at a time, so that each is compressed once."""

    def __init__(self, file: h5py.File, most_rows: int, chunking: Chunking) -> None:
        self._file = file
        self._most_rows = most_rows
        self._chunking = chunking
        self._waiting: dict[str, np.ndarray] = {}
        self._filled: dict[str, int] = {}

    def add_images(self, pictures: Iterable[Image.Image], labels: Iterable[int]) -> None:
        for picture, label in zip(pictures, labels, strict=True):
            self.add("imgs", np.asarray(picture).transpose(2, 0, 1)[None])
            self.add("labels", np.array([label], np.int64))

    def add_features(self, name: str, vectors: np.ndarray) -> None:
        self.add(name, vectors.astype(np.float64))

    def add_neighbors(self, indices: np.ndarray, distances: np.ndarray) -> None:
        self.add("sample_nns", indices.astype(np.int64, copy=False))
        self.add("sample_nns_radius", distances[:, -1].astype(np.float32).astype(np.float64))

    def flush(self) -> None:
        for name in self._waiting:
            self._write_waiting(name)

    def add(self, name: str, rows: np.ndarray) -> None:
        if name not in self._waiting:
            self._create(name, rows[0])
        chunk = self._waiting[name]
        while len(rows):
            start = self._filled[name]
            taken, rows = rows[: len(chunk) - start], rows[len(chunk) - start :]
            chunk[start : start + len(taken)] = taken
            self._filled[name] += len(taken)
            if self._filled[name] == len(chunk):
                self._write_waiting(name)

    def _create(self, name: str, row: np.ndarray) -> None:
        chunk = (min(self._chunking.rows, self._most_rows, _LARGEST_CHUNK_BYTES // row.nbytes), *row.shape)
        self._file.create_dataset(
            name,
            (0, *row.shape),
            row.dtype,
            maxshape=(self._most_rows, *row.shape),
            chunks=chunk,
            compression="lzf" if self._chunking.compression else None,
            track_times=False,
        )
        self._waiting[name], self._filled[name] = np.empty(chunk, row.dtype), 0

    def _write_waiting(self, name: str) -> None:
        dataset, start = self._file[name], len(self._file[name])
        dataset.resize(start + self._filled[name], axis=0)
        dataset[start:] = self._waiting[name][: self._filled[name]]
        self._filled[name] = 0


@contextmanager
def create(path: Path, most_rows: int, chunking: Chunking) -> Iterator[RowWriter]:
    with open_hdf5(path, "w") as file:
        rows = RowWriter(file, most_rows, chunking)
        yield rows
        rows.flush()


def checked_unit_rows(features: h5py.Dataset | np.ndarray, name: str, out: np.ndarray) -> np.ndarray:
    """Fill `out` with the rows of `features`, normalised in float64. Errors call the file `name`."""
    bad: list[int] = []
    for block in row_blocks(len(features), features.shape[1], 1 << 22):
        try:
            vectors = features[block].astype(np.float64, copy=False)
        except OSError as error:
            raise InputError(f"{name} is damaged ({error}); extract the features again.") from error
        norms = np.linalg.norm(vectors, axis=1, keepdims=True)
        usable = np.isfinite(norms) & (norms > 0)
        bad.extend(block.start + np.flatnonzero(~usable))
        out[block] = vectors / np.where(usable, norms, 1)
    if bad:
        listed = ", ".join(map(str, itertools.islice(bad, 5))) + ", ..." * (len(bad) > 5)
        raise InputError(
            f"{name} has features that are zero, NaN or infinite (rows {listed}); extract them again."
        )
    return out


def check_k(k: int, count: int, name: str) -> None:
    if not 1 <= k < count:
        raise InputError(
            f"k_nn is {k}, but {name} has {count} images, and none is its own neighbour; "
            + (f"choose a k_nn from 1 to {count - 1}." if count > 1 else "add more images.")
        )


def find_neighbors(
    features: h5py.Dataset, name: str, k: int, search: Search, scratch: Path | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Each row's k nearest others among the unit vectors, and their distances."""
    check_k(k, len(features), name)
    with tempfile.TemporaryFile(dir=scratch) as file:
        units = np.memmap(file, np.float32, "w+", shape=features.shape)
        return search(checked_unit_rows(features, name, units), k, "l2")
