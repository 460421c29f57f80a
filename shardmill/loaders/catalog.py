"""What a loader knows of a split without reading an image: its samples, where they lie, and their notes."""

import hashlib
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardmill.errors import InputError
from shardmill.formats.index import indexed_format, read_index
from shardmill.formats.sharding import copy_numbers
from shardmill.images.masks import IGNORE
from shardmill.loaders.columns import Columns
from shardmill.loaders.masks import OUTLINE_COLUMNS, Outlines
from shardmill.loaders.options import whole_number
from shardmill.loaders.reading import Piece, Record
from shardmill.loaders.retrying import with_retries
from shardmill.samples import codes
from shardmill.samples.where import matches
from shardmill.store.versions import OBJECTS, SAMPLES, Version

Where: TypeAlias = str | pc.Expression | Mapping[str, Any]

# The order is drawn from blocks, so saved states rest on these.
_BLOCK_BYTES = 4 << 20
_FEWEST_BLOCKS = 64
_LEVELS = ("black_level", "white_level")
# torch's own default, for a dataset in which 255 is a class.
_SPARE_IGNORE_INDEX = -100


class Places(NamedTuple):
    """For each row: the piece that holds its bytes, their offset in the file, their length and checksum."""

    pieces: np.ndarray
    offsets: np.ndarray
    lengths: np.ndarray
    crc32s: np.ndarray


class Catalog:
    """The chosen rows of one output's index. It holds arrays only, so a forked worker shares its memory."""

    def __init__(
        self,
        version: Version,
        split: str,
        format: str | None,
        where: Where | None,
        columns: Sequence[str] = (),
        masks: bool = True,
        ignore_index: int | None = None,
    ) -> None:
        self.version = version
        if ignore_index is None:
            ignore_index = IGNORE if len(version.classes) < IGNORE else _SPARE_IGNORE_INDEX
        self.ignore_index = whole_number(ignore_index, "ignore_index", -(2**31))
        self.format = indexed_format(version, format)
        index = with_retries(lambda: read_index(version, self.format), version.uri)
        in_split = pc.equal(index["split"], split)
        if not pc.any(in_split).as_py():
            splits = ", ".join(index["split"].unique().to_pylist())
            raise InputError(f"{version.uri} has no split {split!r}; choose one of {splits}.")
        index = index.filter(in_split).combine_chunks()
        # Blocks are cut before the filter, so that every filter finds the same pieces in the cache.
        shards, blocks, places = self._lay_out(index, masks)

        self.chosen = np.arange(len(index)) if where is None else self._matching(index["id"], where)
        index = index.select(["id", "label", "width", "height"]).take(self.chosen)
        self.ids = index["id"].combine_chunks()
        self.labels = index["label"].to_numpy().astype(np.int64)
        self.sizes = np.stack([index["width"].to_numpy(), index["height"].to_numpy()], axis=1)
        self.blocks = blocks[self.chosen]
        # An appended shard may hold one night's single class, so an epoch must not go shard by shard.
        self.shards = self.blocks if version.outputs[self.format].get("append") else shards[self.chosen]
        self.places = {name: Places(*(column[self.chosen] for column in one)) for name, one in places.items()}
        self._read_notes(masks)
        keys = ["repeated", *self.places, *(["boxes", "box_labels"] if self.has_boxes else [])]
        keys += ["mask"] * self.has_masks
        self.columns = Columns(self._by_row(self._table()) if columns else pa.table({}), columns, keys)

    def __len__(self) -> int:
        return len(self.ids)

    @cached_property
    def samples(self) -> pa.Table:
        """The line of samples.parquet for each row."""
        return self._by_row(self._table())

    def fingerprint(self, weights: np.ndarray | None, buckets: np.ndarray) -> str:
        """Differs when the same seed would give another order."""
        digest = hashlib.sha256(self.chosen.astype("<i8").tobytes() + self.blocks.astype("<i8").tobytes())
        digest.update(b"" if weights is None else weights.astype("<f8").tobytes())
        # So a release that knows no buckets refuses a state whose order they changed.
        digest.update(buckets.astype("<i4").tobytes() if buckets.any() else b"")
        return digest.hexdigest()[:16]

    def piece(self, number: int) -> Piece:
        file, start, end = self._pieces[number].tolist()
        name = self._files[file].as_py()
        path = f"{self.format}/{name}"
        return Piece(self.version.file_uri(path), self.version.manifest["files"][path]["sha256"], start, end)

    def records(self, rows: np.ndarray, kind: str = "image") -> list[Record]:
        numbers, *others = (column[rows].tolist() for column in self.places[kind])
        pieces = {number: self.piece(number) for number in set(numbers)}
        return list(map(Record, self.ids.take(rows).to_pylist(), map(pieces.get, numbers), *others))

    def notes(self, rows: np.ndarray) -> dict[str, list[Any]]:
        """The `captions` of the rows, and their multi-hot `labels`, where the dataset has them."""
        notes = {
            name: [texts or [] for texts in column.take(rows).to_pylist()]
            for name, column in self._lists.items()
        }
        if "labels" in notes:
            classes = np.array(self.version.classes, object)
            notes["labels"] = [np.isin(classes, names).astype(np.float32) for names in notes["labels"]]
        return notes

    def boxes(self, row: int) -> tuple[np.ndarray, np.ndarray]:
        """A row's boxes as left, top, right and bottom in the stored image's pixels, and their classes."""
        first, last = self._box_spans[row]
        boxes = self._boxes[first:last] * np.tile(self._box_scales[row], 2)
        return boxes, self._box_labels[first:last].copy()

    def levels(self, rows: np.ndarray) -> list[list[float | None]]:
        """The rows' black levels and their white levels, if the dataset has deep images."""
        return [column.take(rows).to_pylist() for column in self._levels]

    def masks(self, rows: np.ndarray) -> list[Record | Outlines | None]:
        """What each row's mask is made from, if the dataset has masks."""
        if not self.has_masks:
            return []
        files = self.records(rows, "mask") if "mask" in self.places else [None] * len(rows)
        return [
            file if self._has_file[row] else self._outlines_of(row)
            for row, file in zip(rows, files, strict=True)
        ]

    def _outlines_of(self, row: int) -> Outlines | None:
        first, last = self._box_spans[row] if self._outlines is not None else (0, 0)
        # Among mask files, a sample with no file and no object says nothing of its pixels.
        if self._outlines is None or (first == last and "mask" in self.places):
            return None
        objects = self._outlines.slice(first, last - first).to_pylist()
        return Outlines(
            self._shown[row].tolist(),
            (self._box_labels[first:last] + 1).tolist(),
            objects,
            self.sizes[row].tolist(),
        )

    def _lay_out(self, index: pa.Table, masks: bool) -> tuple[np.ndarray, np.ndarray, dict[str, Places]]:
        """Cut shards into blocks, and files into pieces that each start with a block's first image."""
        extras = [kind for kind in ("features", "mask") if f"{kind}_file" in index.column_names]
        prefixes = {"image": ""} | {kind: f"{kind}_" for kind in extras}
        names = pa.chunked_array([index[f"{prefix}file"].combine_chunks() for prefix in prefixes.values()])
        self._files = names.unique()
        listed = self.version.manifest["files"]
        file_sizes = np.array([listed[f"{self.format}/{name}"]["bytes"] for name in self._files.to_pylist()])
        bases = np.cumsum(file_sizes) - file_sizes
        # An offset into all the files laid end to end.
        spots = {
            kind: bases[pc.index_in(index[f"{prefix}file"], self._files).to_numpy()]
            + index[f"{prefix}offset"].to_numpy()
            for kind, prefix in prefixes.items()
        }

        shards = index["shard"].combine_chunks().dictionary_encode().indices.to_numpy().astype(np.int64)
        # By the files' sizes, since a small image takes several times its own length in a tar.
        size = max(1, min(_BLOCK_BYTES * len(index) // int(file_sizes.sum()), len(index) // _FEWEST_BLOCKS))
        by_place = np.argsort(spots["image"], kind="stable")
        firsts = copy_numbers(np.bincount(shards)) % size == 0
        blocks = np.empty(len(index), np.int64)
        blocks[by_place] = np.cumsum(firsts) - 1

        cuts = np.union1d(bases, spots["image"][by_place[firsts]])
        files = np.searchsorted(bases, cuts, side="right") - 1
        ends = np.append(cuts[1:], file_sizes.sum())
        self._pieces = np.stack([files, cuts - bases[files], ends - bases[files]], axis=1)
        places = {
            kind: Places(
                np.searchsorted(cuts, spots[kind], side="right") - 1,
                *(index[prefix + name].to_numpy() for name in ("offset", "length", "crc32")),
            )
            for kind, prefix in prefixes.items()
            if masks or kind != "mask"
        }
        return shards, blocks, places

    def _matching(self, ids: pa.ChunkedArray, where: Where) -> np.ndarray:
        table = self._table()
        try:
            if isinstance(where, str):
                table = table.filter(matches(table, where))
            elif isinstance(where, Mapping):
                for column, wanted in where.items():
                    several = isinstance(wanted, Iterable) and not isinstance(wanted, str | bytes)
                    table = table.filter(pc.field(column).isin(list(wanted) if several else [wanted]))
            else:
                table = table.filter(where)
        except (pa.ArrowException, TypeError) as error:
            problem = str(error).split(" in id: ")[0].splitlines()[0]
            columns = ", ".join(table.column_names)
            raise InputError(
                f"`where` does not fit the samples ({problem}); their columns are {columns}."
            ) from error
        chosen = np.flatnonzero(pc.is_in(ids, table["id"].combine_chunks()).to_numpy())
        if not len(chosen):
            raise InputError(f"No sample of this split of {self.version.uri} passes `where`; loosen it.")
        return chosen

    def _table(self, path: str = SAMPLES, columns: list[str] | None = None) -> pa.Table:
        return with_retries(lambda: self.version.table(path, columns), self.version.uri)

    def _by_row(self, table: pa.Table) -> pa.Table:
        return table.take(pc.index_in(self.ids, table["id"].combine_chunks()))

    def _read_notes(self, masks: bool) -> None:
        # The first release wrote none of the last three.
        names = ["id", "labels", "captions", "width", "height", *_LEVELS, "mask_sha256"]
        table = self._table(columns=names)
        lists = [name for name in ("captions", "labels") if pc.max(pc.list_value_length(table[name])).as_py()]
        is_deep = set(_LEVELS) <= set(table.column_names) and table[_LEVELS[1]].null_count < len(table)
        self.has_boxes, self.has_masks = OBJECTS in self.version.manifest["files"], "mask" in self.places
        if lists or is_deep or self.has_boxes or self.has_masks:
            table = self._by_row(table)
        self._lists = {name: table[name].combine_chunks() for name in lists}
        self._levels = [table[name].combine_chunks() for name in _LEVELS if is_deep]
        self._has_file = (
            np.asarray(table["mask_sha256"].is_valid()) if self.has_masks else np.zeros(len(self), bool)
        )
        self._outlines = None
        if not self.has_boxes:
            return
        objects = self._table(OBJECTS, ["id", "label", *(OUTLINE_COLUMNS if masks else ["bbox"])])
        objects = objects.filter(pc.equal(pc.list_value_length(objects["bbox"]), 4))
        # An oversampled image has several rows; its objects are filed under the first.
        owners = codes.places(objects["id"], self.ids)
        by_owner = np.argsort(owners, kind="stable")
        firsts = pc.index_in(self.ids, self.ids).to_numpy()
        self._box_spans = np.stack(
            [np.searchsorted(owners[by_owner], firsts, side) for side in ("left", "right")], 1
        )
        boxes = pc.list_flatten(objects["bbox"]).to_numpy().reshape(-1, 4)[by_owner]
        self._boxes = np.hstack([boxes[:, :2], boxes[:, :2] + boxes[:, 2:]]).astype(np.float32)
        self._box_labels = codes.places(objects["label"], self.version.classes).astype(np.int64)[by_owner]
        shown = np.stack([table["width"].to_numpy(), table["height"].to_numpy()], axis=1)
        self._shown, self._box_scales = shown, (self.sizes / shown).astype(np.float32)
        if masks and (objects["rle"].null_count < len(objects) or len(pc.list_flatten(objects["polygons"]))):
            self._outlines = objects.select(OUTLINE_COLUMNS).take(by_owner).combine_chunks()
            self.has_masks = True


class Catalogued:
    """What both the loader and the dataset show of their catalog."""

    _catalog: Catalog

    @property
    def classes(self) -> list[str]:
        return self._catalog.version.classes

    @property
    def version(self) -> str:
        return self._catalog.version.version

    @property
    def ignore_index(self) -> int:
        """The value of `mask` in padding, and where nothing is known."""
        return self._catalog.ignore_index

    @property
    def samples(self) -> pa.Table:
        """The line of samples.parquet for each sample, in stored order."""
        return self._catalog.samples
