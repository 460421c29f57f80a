"""A published dataset in Python: its table, images, vectors and neighbours."""

import hashlib
import io
import os
from collections.abc import Iterable
from functools import cached_property
from numbers import Integral
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from PIL import Image, ImageOps

from shardmill.errors import InputError
from shardmill.formats.index import checked, indexed_format, read_index
from shardmill.images import ImageError, decode
from shardmill.images.deep import with_levels
from shardmill.knn import Neighbors
from shardmill.samples.codes import equals, numbers, places
from shardmill.samples.pixels import read_source
from shardmill.samples.rows import rows_of_images
from shardmill.samples.schema import AVOID
from shardmill.similar import Vectors
from shardmill.store import files
from shardmill.store.locators import Locator, read_locators
from shardmill.store.versions import NEIGHBORS, TEXT_SEARCH, Version, open_version

Query: TypeAlias = str | os.PathLike[str] | bytes | Image.Image

_MATCH_FIELDS = ("id", "source", "split", "label", "status", "sha256")


def open_dataset(uri: str | os.PathLike[str]) -> "Dataset":
    """Open a version's folder, or a dataset's folder for its latest version, on a disk or on S3."""
    return Dataset(open_version(uri))


class Dataset:
    """One version of a dataset. Each of its files is read when it is first needed."""

    def __init__(self, version: Version) -> None:
        self._version = version
        self.uri, self.name, self.version = version.uri, version.name, version.version
        self.classes = version.classes

    def __repr__(self) -> str:
        return f"open_dataset({files.redact(self.uri)!r})"

    def __reduce__(self) -> tuple[Any, ...]:
        return Dataset, (self._version,)

    @cached_property
    def samples(self) -> pa.Table:
        """samples.parquet: a row for everything that was listed, kept or not."""
        return self._version.table()

    @property
    def metric(self) -> str:
        """What the distances are: `cosine` or `l2`."""
        return self._vectors.metric

    def image(self, id: str) -> Image.Image:
        """A sample's picture, upright and in RGB."""
        data, row = self.read(id), self.samples.slice(self._row(id), 1).to_pylist()[0]
        return decode(with_levels(data, row.get("black_level"), row.get("white_level")))

    def read(self, id: str) -> bytes:
        """A sample's image file: as an output stores it, or else from its source, if that is unchanged."""
        sample = self._describe(self._row(id))
        if sample["sha256"] is None:
            raise InputError(
                f"The sample {id} was never read (its status is {sample['status']}), so it has no image."
            )
        data = self._from_output(sample) or read_source(Locator(sample["source"]), sample["sha256"])
        if data is None:
            raise InputError(
                f"The sample {id} is in no output, and {sample['source']} is a URL, is gone or has changed."
            )
        return data

    def features(self, ids: str | Iterable[str] | None = None) -> np.ndarray:
        """A float32 vector for each id, or for each row of `samples`. One that was not embedded is NaN."""
        found = self._vectors.take(self._images[self._rows(ids)])
        return found[0] if isinstance(ids, str) else found

    def neighbors(self, ids: str | Iterable[str] | None = None) -> Neighbors:
        """The stored graph, for each id or each row: rows of `samples` and their distances, nearest first.

        Identical files count once, as the one that was kept. A missing neighbour is −1, at infinity.
        """
        indices, distances = self._vectors.graph(self._images[self._rows(ids)])
        rows, row_of = rows_of_images(self.samples), np.full(len(self._vectors) + 1, -1)
        row_of[: len(rows)] = rows
        found = Neighbors(row_of[indices], distances)
        return Neighbors(found.indices[0], distances[0]) if isinstance(ids, str) else found

    @property
    def searches_text(self) -> bool:
        """Whether `similar(text=...)` can answer. It loads no model."""
        try:
            return self._text_vectors is not None
        except InputError:
            return False

    def similar(
        self, id_or_image: Query | None = None, count: int = 10, *, text: str | None = None
    ) -> list[dict[str, Any]]:
        """The nearest samples, kept or not, each with its `distance`.

        The query is a sample's id, an image's path or URI, its bytes, or a PIL image; or else a `text`.
        """
        if not isinstance(count, Integral) or count < 1:
            raise InputError(f"The count is {count!r}; ask for at least 1 match.")
        if (id_or_image is None) == (text is None):
            raise InputError("Search either by an image or a sample's id, or by a text, such as 'a dog'.")
        candidates = (self._images >= 0) & ~equals(self.samples["split"], AVOID)
        rows, distances = (
            self._near_text(text, candidates, int(count))
            if id_or_image is None
            else self._near_image(id_or_image, candidates, int(count))
        )
        return [
            self._describe(row) | {"distance": distance}
            for row, distance in zip(rows.tolist(), distances.tolist(), strict=True)
        ]

    def _near_text(self, text: object, candidates: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
        if not (isinstance(text, str) and text.strip()):
            raise InputError(f"The text is {text!r}; give some words, such as 'a dog on a sofa'.")
        rows = np.flatnonzero(candidates)
        nearest, distances = self._text_vectors.nearest_to_text(text, self._images[rows], count)
        return rows[nearest], distances

    def _near_image(
        self, id_or_image: Query, candidates: np.ndarray, count: int
    ) -> tuple[np.ndarray, np.ndarray]:
        vectors, images, row = self._vectors, self._images, self._find(id_or_image)
        query: int | bytes
        if row >= 0:
            query, candidates[row] = int(images[row]), False
            if query < 0:
                raise InputError(
                    f"The sample {self._describe(row)['id']} could not be read, or was filtered out first, "
                    "so it has no features; name another."
                )
        else:
            data = read_query(id_or_image)
            known = int(
                images[equals(self.samples["sha256"], hashlib.sha256(data).hexdigest())].max(initial=-1)
            )
            query = data if known < 0 else known
        rows = np.flatnonzero(candidates)
        nearest, distances = vectors.nearest(query, images[rows], count)
        return rows[nearest], distances

    @cached_property
    def _text_vectors(self) -> Vectors:
        if TEXT_SEARCH in self._version.files:
            return Vectors(self._version, TEXT_SEARCH)
        if NEIGHBORS in self._version.files and self._vectors.reads_text:
            return self._vectors
        raise InputError(
            f"{self.name} has no vectors that a text can be compared with; run its recipe with "
            "--set embed.model=google/siglip-base-patch16-224 or, if it has captions, "
            "--set audit.captions=flag."
        )

    @cached_property
    def _vectors(self) -> Vectors:
        return Vectors(self._version)

    @cached_property
    def _images(self) -> np.ndarray:
        """Each sample's row among the vectors, or −1."""
        return numbers(self.samples["image"])

    @cached_property
    def _index(self) -> tuple[str, pa.Table] | None:
        try:
            format = indexed_format(self._version)
        except InputError:  # no output has an index, so the sources must serve
            return None
        return format, read_index(self._version, format)

    def _find(self, id: object) -> int:
        return pc.index(self.samples["id"], id).as_py() if isinstance(id, str) and id.isascii() else -1

    def _row(self, id: object) -> int:
        if (row := self._find(_plain(id))) < 0:
            raise InputError(f"{self.name} has no sample {id!r}; its ids are in `samples`.")
        return row

    def _rows(self, ids: str | Iterable[str] | None) -> np.ndarray:
        if ids is None:
            return np.arange(len(self.samples))
        wanted = (
            [_plain(id) for id in ids] if isinstance(ids, Iterable) and not isinstance(ids, str) else [ids]
        )
        rows = places(pa.array(map(str, wanted), pa.string()), self.samples["id"].combine_chunks())
        for missing in np.flatnonzero(rows < 0):
            self._row(wanted[missing])
        return rows

    def _describe(self, row: int) -> dict[str, Any]:
        sample = {name: self.samples[name][row].as_py() for name in _MATCH_FIELDS}
        several = ", ".join(self.samples["labels"][row].as_py() or [])
        return sample | {"label": sample["label"] or several or None}

    def _from_output(self, sample: dict[str, Any]) -> bytes | None:
        if self._index is None:
            return None
        format, index = self._index
        id = sample["id"]
        if sample["status"] != "kept":  # an identical file may have been
            same = equals(self.samples["sha256"], sample["sha256"]) & equals(self.samples["status"], "kept")
            id = self.samples["id"][int(same.argmax())].as_py() if same.any() else id
        if (row := pc.index(index["id"], id).as_py()) < 0:
            return None
        (place,) = index.slice(row, 1).to_pylist()
        uri = self._version.file_uri(f"{format}/{place['file']}")
        (data,) = read_locators([Locator(uri, place["offset"], place["length"])])
        return checked(data, place["crc32"], uri, id)


def vectors_of(dataset: Dataset) -> Vectors:
    """For the viewer, which reads vectors by `image`, from the copy that the dataset searches."""
    return dataset._vectors


def read_query(image: Query) -> bytes:
    """The bytes of an image that is known to decode."""
    shown = files.redact(os.fspath(image)) if isinstance(image, str | os.PathLike) else "The image"
    try:
        data = _encoded(image)
        decode(data, at_least=(1, 1))
    except ImageError as error:
        raise InputError(f"{shown} gives no picture ({error}); name another image.") from error
    except OSError as error:
        raise InputError(
            f"{shown} is neither an image file nor the id of a sample; samples.parquet lists the ids."
        ) from error
    return data


def _encoded(image: Query) -> bytes:
    if isinstance(image, str | os.PathLike):
        return files.read_bytes(files.absolute(image))
    if isinstance(image, bytes | bytearray):
        return bytes(image)
    if not isinstance(image, Image.Image):
        raise InputError(
            f"The query is of type {type(image).__name__}; give a sample's id, a path, bytes or a PIL image."
        )
    # Lossless, so that the one decoder treats its colours and depth as it would a file's.
    file, is_png = io.BytesIO(), image.mode in ("1", "L", "LA", "P", "RGB", "RGBA")
    ImageOps.exif_transpose(image).save(file, "PNG" if is_png else "TIFF")
    return file.getvalue()


def _plain(id: Any) -> Any:
    return id.as_py() if isinstance(id, pa.Scalar) else id
