"""What ingest and the neighbours stage would store for a table of any size, made up in place of real images.

Of the rows, 3% repeat a file, 1% are edited copies, 2% are in val, 5% have a random label, and 0.2% failed.
The first images are more edits of one picture than a list of neighbours holds.
"""

import hashlib
import io
from collections.abc import Iterator
from pathlib import Path

import deflate
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
from PIL import Image

from shardmill.images.thumbnails import GRAY_SIDE, PREVIEW_SIDE, make_thumbnails
from shardmill.samples import schema
from shardmill.samples.blocks import blocks
from shardmill.samples.codes import members, sentence
from shardmill.store.objects import Store
from shardmill.store.results import Result, save_result
from shardmill.store.segments import PACK, SPAN
from shardmill.store.versions import SAMPLES
from shardmill.tasks.support.arrays import MATRIX, QUERIES
from shardmill.tasks.support.state import Graphs
from shardmill.tasks.support.table import StoredTable

K = 50
_COPY_EVERY = 100
_FAMILY = K + 1
# A multiple of _COPY_EVERY, so that a copy is made with its original, which is the image before it.
_AT_ONCE = 10_000
# The grey thumbnails are all distinct. Few previews and files are ever read, so images share these.
_PREVIEWS = 997
_SEGMENT = "cache/thumbnails/00000000000000000000-00000000"


class MadeUp:
    def __init__(self, rows: int, classes: int, width: int) -> None:
        self._rng = rng = np.random.default_rng(0)
        self._classes, self._width = classes, width
        fate = rng.random(rows)
        fate[0] = 1
        self._failed, new = fate < 0.002, fate >= 0.032
        seen = new.cumsum()
        self._image = np.where(new, seen - 1, rng.integers(seen)).astype(np.int32)
        self.images = int(seen[-1])
        self._is_copy = np.arange(self.images) % _COPY_EVERY == _COPY_EVERY - 1
        self._origin = np.arange(self.images, dtype=np.int32) - self._is_copy
        self._origin[:_FAMILY] = 0
        self._class = rng.integers(classes, size=self.images, dtype=np.int32)[self._origin]
        self._held_out = rng.random(self.images) < 0.02

    def write_csv(self, path: Path) -> None:
        rows = len(self._image)
        slips = self._rng.random(rows) < 0.05
        label = np.where(slips, self._rng.integers(self._classes, size=rows), self._class[self._image])
        table = {
            "url": sentence("https://images.example.com/photos/2024/", np.arange(rows) + 10**9, ".jpg"),
            "label": sentence("class ", label),
            "split": pc.if_else(self._held_out[self._image], "val", "train"),
        }
        pyarrow.csv.write_csv(pa.table(table), path)

    def ingested(self, store: Store, listing: Result) -> StoredTable:
        image, rows = pa.array(self._image, mask=self._failed), len(self._image)
        side = pa.array(np.where(self._is_copy, 320, 640)).take(image)
        columns = {
            "status": pc.if_else(self._failed, "failed", "kept"),
            "reason": pc.if_else(self._failed, "HTTP 404", None),
            **{name: column.take(image) for name, column in self._write_files(store).items()},
            **dict.fromkeys(("width", "height", "bytes"), side),
            "format": pa.repeat("jpeg", rows),
            **dict.fromkeys(("sharpness", "contrast"), pa.repeat(0.95, rows)),
            "segment": pa.repeat(_SEGMENT, rows),
            **{name: spans.take(image) for name, spans in self._write_thumbnails(store).items()},
            "image": image,
        }
        table = schema.conform(schema.with_columns(listing.table(SAMPLES), columns), schema.INGESTED)
        return StoredTable(save_result(store, "cache/ingest/made-up", {SAMPLES: table}))

    def graphs(self, store: Store) -> Graphs:
        """An image's neighbours are its copy, if it has one, and random training images of its class."""
        every, held_out = np.arange(self.images), np.flatnonzero(self._held_out)
        results = {
            "matrix": {MATRIX: (self.images, self._features())},
            "graph": self._neighbors(every),
            "to-train": self._neighbors(held_out) | {QUERIES: (len(held_out), iter([held_out]))},
        }
        saved = []
        for name, arrays in results.items():
            with store.scratch() as scratch:
                paths = {file: _write_array(scratch / file, *array) for file, array in arrays.items()}
                saved.append(save_result(store, f"cache/neighbors/{name}", paths))
        return Graphs(*saved)

    def _write_files(self, store: Store) -> dict[str, pa.Array]:
        """Where each image's file is. A copy is its original at half the size."""
        files = []
        for noise in self._rng.integers(256, size=(_PREVIEWS, 48, 64, 3), dtype=np.uint8):
            original = Image.fromarray(noise).resize((640, 480))
            for picture in (original, original.reduce(2)):
                picture.save(file := io.BytesIO(), "JPEG")
                files.append(file.getvalue())
        store.write("cache/files", b"".join(files))
        lengths = np.array(list(map(len, files)))
        columns = {
            "uri": [store.uri("cache/files")] * len(files),
            "offset": lengths.cumsum() - lengths,
            "length": lengths,
            "sha256": [hashlib.sha256(file).hexdigest() for file in files],
        }
        chosen = 2 * (self._origin % _PREVIEWS) + self._is_copy
        return {name: pa.array(values).take(chosen) for name, values in columns.items()}

    def _write_thumbnails(self, store: Store) -> dict[str, pa.Array]:
        noise = self._rng.integers(256, size=(_PREVIEWS, 12, 12, 3), dtype=np.uint8)
        previews = [
            make_thumbnails(Image.fromarray(one).resize((PREVIEW_SIDE,) * 2)).preview for one in noise
        ]
        lengths = np.r_[list(map(len, previews)), np.full(self.images, GRAY_SIDE**2)]
        crcs = [np.fromiter(map(deflate.crc32, previews), np.uint32)]
        with store.scratch() as scratch:
            with (scratch / "pack").open("wb") as pack:
                pack.writelines(previews)
                for grays in self._grays():
                    pack.write(grays.data)
                    crcs.append(np.fromiter(map(deflate.crc32, grays), np.uint32))
            store.write(_SEGMENT + PACK, scratch / "pack")
        spans = pa.StructArray.from_arrays(
            [lengths.cumsum() - lengths, lengths, np.concatenate(crcs)], fields=list(SPAN)
        )
        return {"gray": spans[_PREVIEWS:], "preview": spans.take(self._origin % _PREVIEWS)}

    def _grays(self) -> Iterator[np.ndarray]:
        """Smooth noise. A copy is darker, and shifted by a pixel."""
        enlarge = np.asarray(Image.fromarray(np.eye(12, dtype=np.float32)).resize((12, GRAY_SIDE)))
        for part in blocks(self.images, _AT_ONCE):
            noise = self._rng.random((part.stop - part.start, 12, 12), np.float32) * 160 + 48
            grays = (enlarge @ noise @ enlarge.T).astype(np.uint8)
            copies = np.flatnonzero(self._is_copy[part])
            grays[copies] = np.roll(grays[copies - 1], 1, 2) * 0.8
            if not part.start:
                grays[:_FAMILY] = grays[0] * np.linspace(1, 0.8, _FAMILY)[:, None, None]
            yield grays.reshape(len(grays), -1)

    def _features(self) -> Iterator[np.ndarray]:
        centres = self._rng.random((self._classes, self._width), np.float32) - 1
        for part in blocks(self.images, _AT_ONCE):
            features = self._rng.random((part.stop - part.start, self._width), np.float32)
            copies = np.flatnonzero(self._is_copy[part])
            features[copies] = 0.9 * features[copies - 1] + 0.1 * features[copies]
            if not part.start:
                features[:_FAMILY] = 0.9 * features[0] + 0.1 * features[:_FAMILY]
            features += centres[self._class[part]]
            yield features

    def _neighbors(self, images: np.ndarray) -> dict[str, tuple[int, Iterator[np.ndarray]]]:
        train = np.flatnonzero(~self._held_out)
        classes = [train[own] for own in members(self._class[train], self._classes)]
        listed, sizes = np.concatenate(classes), np.array(list(map(len, classes)))
        twin, copies = np.full(self.images, -1), np.flatnonzero(self._is_copy)
        twin[copies], twin[copies - 1] = copies - 1, copies

        def indices(own: np.ndarray) -> np.ndarray:
            size, start = (values[self._class[own], None] for values in (sizes, sizes.cumsum() - sizes))
            near = listed[start + (self._rng.integers(size) + np.arange(K + 1)) % size]
            near = np.where(near[:, :K] == own[:, None], near[:, K:], near[:, :K])
            near[:, 0] = np.where(twin[own] >= 0, twin[own], near[:, 0])
            near[own < _FAMILY] = (own[own < _FAMILY, None] + 1 + np.arange(K)) % _FAMILY
            return near

        def distances(own: np.ndarray) -> np.ndarray:
            return self._rng.lognormal(-1, 0.1, (len(own), 1)) * np.linspace(0.8, 1.2, K)

        parts = [images[part] for part in blocks(len(images), _AT_ONCE)]
        return {f"{make.__name__}.npy": (len(images), map(make, parts)) for make in (indices, distances)}


def _write_array(path: Path, rows: int, parts: Iterator[np.ndarray]) -> Path:
    with path.open("wb") as file:
        for part in parts:
            if not file.tell():
                header = {"descr": part.dtype.str, "fortran_order": False, "shape": (rows, *part.shape[1:])}
                np.lib.format.write_array_header_1_0(file, header)
            file.write(part.data)
    return path
