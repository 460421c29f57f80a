"""The captioning output: a vocabulary, labels, and the fc and att stores of grid features."""

import io
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from shardmill.formats.base import Part, Rows, Writer
from shardmill.formats.captioning_labels import caption_tokens, image_ids, remove_labels, write_labels
from shardmill.formats.lmdbdict_file import read_lmdbdict, write_lmdbdict
from shardmill.formats.removal import Removal
from shardmill.recipe.research_outputs import CaptioningOutput
from shardmill.samples.blocks import blocks
from shardmill.samples.features import FeatureSpec
from shardmill.store.hdf5 import open_hdf5
from shardmill.threads import thread_map

_GRID = "grid"
_STORES = {"att": ".npz", "fc": ".npy"}
_IMAGES_A_PART = 2000
# A ResNet's 14 by 14 grid is 1.6 MB an image.
_IMAGES_AT_ONCE = 32


class CaptioningWriter(Writer[CaptioningOutput]):
    @staticmethod
    def features(options: CaptioningOutput, main: FeatureSpec) -> Mapping[str, FeatureSpec]:
        if options.features == "none":
            return {}
        spec = FeatureSpec(
            options.model, preprocessing="native", grid=options.att_size, precision=options.precision
        )
        return {_GRID: spec}

    def plan(self, samples: pa.Table) -> list[Part]:
        if not len(samples):
            return []
        caption_tokens(samples)
        ids, rows = image_ids(samples), np.arange(len(samples))
        parts = [Part("labels", rows)]
        if self.options.features != "none":
            # Only a directory can be written in pieces.
            size = _IMAGES_A_PART if self.options.features == "dir" else len(rows)
            for number, block in enumerate(blocks(len(rows), size)):
                parts.append(Part(f"features-{number:06d}", rows[block], {"ids": ids[block].tolist()}))
        return parts

    def write(self, details: dict[str, Any], rows: Rows, folder: Path) -> pa.Table:
        name, options = self.dataset.name, self.options
        if "ids" in details:
            self._write_features([str(id) for id in details["ids"]], rows, folder)
        else:
            order = np.repeat(np.arange(len(rows.samples)), rows.samples["repeat"].to_numpy())
            paths = folder / f"{name}.json", folder / f"{name}_label.h5"
            write_labels(rows.samples, order, *paths, options.max_length, options.word_count_threshold)
        return pa.table({"images": [len(rows.samples)]})

    def remove(self, removal: Removal) -> set[str]:
        name, kind = self.dataset.name, self.options.features
        gone = np.repeat(removal.gone, removal.samples["repeat"].to_numpy())
        with (
            removal.file(f"{name}.json") as json_path,
            removal.file(f"{name}_label.h5") as label_path,
            removal.writing() as folder,
        ):
            keys = {str(id) for id in remove_labels(json_path, label_path, gone, folder)}
        if kind == "dir":
            return {f"{name}_{store}/{key}{ext}" for store, ext in _STORES.items() for key in keys}
        for store in _STORES if kind != "none" else ():
            with removal.file(file := f"{name}_{store}.{kind}") as path, removal.writing() as folder:
                _copy_store(path, folder / file, keys)
        return set()

    def _write_features(self, keys: list[str], rows: Rows, folder: Path) -> None:
        side, kind = self.options.att_size, self.options.features
        channels = rows.vectors(_GRID, slice(0, 1)).shape[1] // (1 + side * side)
        with tempfile.TemporaryFile(dir=folder) as file:
            # The means wait here, so that the grids are read once.
            means = np.memmap(file, np.float32, "w+", shape=(len(keys), channels))

            def grids() -> Iterator[np.ndarray]:
                for block in blocks(len(keys), _IMAGES_AT_ONCE):
                    vectors = rows.vectors(_GRID, block)
                    means[block] = vectors[:, :channels]
                    yield from vectors[:, channels:].reshape(-1, side, side, channels)

            arrays: dict[str, Iterable[np.ndarray]] = {"att": grids(), "fc": np.asarray(means)}
            for store, ext in _STORES.items():
                write_store(folder / f"{self.dataset.name}_{store}", kind, ext, keys, arrays[store])


def write_store(stem: Path, kind: str, ext: str, keys: list[str], arrays: Iterable[np.ndarray]) -> None:
    """Write a directory, `<stem>.lmdb` or `<stem>.h5`. The first two hold files of type `ext`."""
    if kind == "h5":
        with open_hdf5(f"{stem}.h5", "w") as file:
            for key, array in zip(keys, arrays, strict=True):
                file.create_dataset(key, data=array, track_times=False)
        return
    entries = zip(keys, thread_map(_to_npy if ext == ".npy" else _to_npz, arrays), strict=True)
    if kind == "lmdb":
        write_lmdbdict(Path(f"{stem}.lmdb"), entries)
        return
    stem.mkdir()
    for key, data in entries:
        (stem / f"{key}{ext}").write_bytes(data)


def _copy_store(old: Path, new: Path, without: set[str]) -> None:
    """Into a new file, because HDF5 and LMDB leave the bytes of what is deleted in place."""
    if old.suffix == ".lmdb":
        write_lmdbdict(new, (item for item in read_lmdbdict(old) if item[0] not in without))
        return
    with open_hdf5(old, "r") as file:
        keys = [key for key in file if key not in without]
        write_store(new.with_suffix(""), "h5", "", keys, (file[key][()] for key in keys))


def _to_npy(array: np.ndarray) -> bytes:
    np.save(file := io.BytesIO(), array)
    return file.getvalue()


def _to_npz(array: np.ndarray) -> bytes:
    np.savez_compressed(file := io.BytesIO(), feat=array)
    return file.getvalue()
