"""Parquet shards with Image and ClassLabel columns, as `datasets.load_dataset` opens them."""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from shardmill.formats.base import Rows
from shardmill.formats.general import (
    MASK_MEMBER,
    GeneralWriter,
    Places,
    Sample,
    mapped,
    place_in,
    write_dataset_card,
)
from shardmill.formats.index import Place
from shardmill.formats.pictures import EXTENSIONS, stored_objects
from shardmill.formats.records import objects_by_id
from shardmill.recipe.outputs import HuggingFaceOutput
from shardmill.samples.schema import OBJECTS

_IMAGE = pa.struct([("bytes", pa.binary()), ("path", pa.string())])
_OBJECTS = pa.list_(pa.struct([field for field in OBJECTS if field.name != "id"]))
_FEATURES_LEAF = "features.list.element"
# A reader holds a whole row group.
_GROUP_BYTES = 16 << 20
_GROUP_ROWS = 1000


class HuggingFaceWriter(GeneralWriter[HuggingFaceOutput]):
    suffix = ".parquet"
    lists_classes = True

    def store(
        self, details: dict[str, Any], rows: Rows, samples: Iterator[Sample], path: Path
    ) -> list[Places]:
        tables = self._row_groups(details["layout"], rows, samples)
        first = next(tables)
        features: dict[str, Any] = {"image": {"_type": "Image"}}
        if has_masks := details["layout"]["masks"]:
            features["mask"] = {"_type": "Image"}
        if "label" in first.column_names:
            features["label"] = {"names": self.dataset.classes, "_type": "ClassLabel"}
        schema = first.schema.with_metadata({"huggingface": json.dumps({"info": {"features": features}})})
        # Plain, uncompressed values in pages that end with a row: the index points straight at them.
        with pq.ParquetWriter(
            path,
            schema,
            compression="none",
            use_dictionary=False,
            write_statistics=["id"],
            write_page_index=True,
        ) as writer:
            writer.write_table(first)
            for table in tables:
                writer.write_table(table)
        return list(_places(path, has_masks))

    def describe(self, info: dict[str, Any], folder: Path) -> None:
        super().describe(info, folder)
        write_dataset_card(info, folder)

    def _row_groups(
        self, layout: dict[str, Any], rows: Rows, samples: Iterator[Sample]
    ) -> Iterator[pa.Table]:
        objects = objects_by_id(stored_objects(rows, self.options))
        start = 0
        for group in _groups(samples):
            own = rows.samples.slice(start, len(group))
            start += len(group)
            images = [
                {
                    "bytes": one.image,
                    "path": f"{one.key}.{EXTENSIONS.get(one.record['format'], one.record['format'])}",
                }
                for one in group
            ]
            columns = {"image": pa.array(images, _IMAGE)}
            if layout["masks"]:
                columns["mask"] = pa.array(
                    [{"bytes": one.mask, "path": f"{one.key}.{MASK_MEMBER}"} for one in group], _IMAGE
                )
            if layout["labelled"]:
                columns["label"] = pa.array([one.label for one in group], pa.int64())
            columns["id"] = own["id"]
            for side in ("width", "height"):
                columns[side] = pa.array([one.record[side] for one in group], pa.int32())
            columns |= {name: own[name].fill_null([]) for name in layout["lists"]}
            if layout["group"]:
                columns["group"] = own["group"]
            if layout["objects"]:
                columns["objects"] = pa.array([objects[one.record["id"]] for one in group], _OBJECTS)
            if self.options.features:
                columns["features"] = pa.array([one.vector for one in group], pa.list_(pa.float32()))
            columns |= {
                name: own[column].cast(_loadable(own[column].type)) for column, name, _ in layout["columns"]
            }
            yield pa.table(columns).combine_chunks()


def _loadable(kind: pa.DataType) -> pa.DataType:
    """`datasets` refuses a file with a map or an extension type, so those become the lists that they hold."""
    if isinstance(kind, pa.BaseExtensionType):
        return _loadable(kind.storage_type)
    if pa.types.is_map(kind):
        return pa.list_(_loadable(pa.struct([kind.key_field, kind.item_field])))
    if pa.types.is_struct(kind):
        return pa.struct([field.with_type(_loadable(field.type)) for field in kind])
    if pa.types.is_list(kind):
        return pa.list_(kind.value_field.with_type(_loadable(kind.value_type)))
    return kind


def _groups(samples: Iterator[Sample]) -> Iterator[list[Sample]]:
    group, size = [], 0
    for sample in samples:
        group.append(sample)
        size += len(sample.image)
        if size >= _GROUP_BYTES or len(group) == _GROUP_ROWS:
            yield group
            group, size = [], 0
    if group:
        yield group


def _places(path: Path, has_masks: bool) -> Iterator[Places]:
    with pq.ParquetFile(path) as file, mapped(path) as whole:

        def find(values: list[bytes], start: int) -> Iterator[Place]:
            for value in values:
                yield (place := place_in(whole, value, path.name, start))
                start = place.offset + place.length

        for number in range(file.num_row_groups):
            group = file.metadata.row_group(number)
            # Backwards, so that ours win over a user's column that is named like one of their leaves.
            leaves = map(group.column, reversed(range(group.num_columns)))
            starts = {leaf.path_in_schema: leaf.data_page_offset for leaf in leaves}
            names = ["image", "mask"] if has_masks else ["image"]
            table = file.read_row_group(number, [*names, "features"])
            images, *masks = (
                find(table[name].combine_chunks().field("bytes").to_pylist(), starts[f"{name}.bytes"])
                for name in names
            )
            vectors: Iterable[Place | None] = [None] * len(table)
            if _FEATURES_LEAF in starts:
                values = [np.asarray(vector, "<f4").tobytes() for vector in table["features"].to_numpy()]
                vectors = find(values, starts[_FEATURES_LEAF])
            yield from zip(images, vectors, *masks, strict=True)
