"""`<split>/<id>.<extension>` and `annotations/instances_<split>.json`, as pycocotools reads them."""

import itertools
import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardmill.formats.base import Rows
from shardmill.formats.general import GeneralWriter, OptionsT, Places, Sample, write_mask_file
from shardmill.formats.index import Place
from shardmill.formats.pictures import EXTENSIONS, stored_objects
from shardmill.formats.records import to_json
from shardmill.formats.removal import Removal
from shardmill.recipe.outputs import CocoOutput
from shardmill.samples.objects import LICENSE

# What `write` hands to `finish` beside the index's own columns.
_CARRIED = ["source_id", "captions", "objects", "license"]


def coco_categories(classes: list[str], categories: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """The source's own records, then one with a free id for each other class."""
    known = {category["name"] for category in categories}
    free = itertools.count(max((category["id"] for category in categories), default=0) + 1)
    return [*categories, *({"id": next(free), "name": name} for name in classes if name not in known)]


def coco_annotation(
    found: dict[str, Any], id: int, image: dict[str, Any], category_id: int
) -> dict[str, Any]:
    """A row of the objects table, as an annotation of an image."""
    box = found["bbox"]
    annotation = {"id": id, "image_id": image["id"], "category_id": category_id, "bbox": box}
    annotation["area"] = box[2] * box[3] if found["area"] is None else found["area"]
    annotation["iscrowd"] = int(bool(found["iscrowd"]))
    annotation["segmentation"] = found["polygons"] or []
    if found["rle"] is not None:
        annotation["segmentation"] = {"size": [image["height"], image["width"]], "counts": found["rle"]}
    if found["keypoints"]:
        annotation["keypoints"] = [int(value) if value % 1 == 0 else value for value in found["keypoints"]]
        annotation["num_keypoints"] = sum(visibility > 0 for visibility in found["keypoints"][2::3])
    if found["difficult"]:
        annotation["difficult"] = 1
    return annotation


class LooseImagesWriter(GeneralWriter[OptionsT]):
    """All of the output but its annotations."""

    suffix = ""

    def store(
        self, details: dict[str, Any], rows: Rows, samples: Iterator[Sample], path: Path
    ) -> list[Places]:
        (path.parent / details["stem"]).mkdir(exist_ok=True)
        places: list[Places] = []
        for sample in samples:
            name = f"{details['stem']}/{sample.key}.{EXTENSIONS.get(sample.record['format'], 'jpg')}"
            (path.parent / name).write_bytes(sample.image)
            vector = None
            if sample.vector is not None:
                with path.with_suffix(".f32").open("ab") as vectors:
                    vector = Place.of(sample.vector.tobytes(), f"{path.name}.f32", vectors.tell())
                    vectors.write(sample.vector.tobytes())
            places.append(
                (
                    Place.of(sample.image, name, 0),
                    vector,
                    write_mask_file(sample, path.parent, details["stem"]),
                )
            )
        return places


class CocoWriter(LooseImagesWriter[CocoOutput]):
    version = 3

    def write(self, details: dict[str, Any], rows: Rows, folder: Path) -> pa.Table:
        index = super().write(details, rows, folder)
        ids, objects = rows.samples["id"], stored_objects(rows, self.options)
        # An oversampled image's objects are filed under its first row.
        owners = np.asarray(pc.index_in(objects["id"], ids))
        offsets = pa.array(np.searchsorted(np.sort(owners), np.arange(len(ids) + 1)), pa.int32())
        by_owner = objects.take(np.argsort(owners, kind="stable")).to_struct_array().combine_chunks()
        lists = pa.ListArray.from_arrays(offsets, by_owner).take(pc.index_in(ids, ids))
        carried = rows.samples["source_id"], rows.samples["captions"], lists, _licenses(rows.samples)
        for name, column in zip(_CARRIED, carried, strict=True):
            index = index.append_column(name, column)
        return index

    def finish(self, written: list[pa.Table], folder: Path) -> None:
        super().finish([part.drop_columns(_CARRIED) for part in written], folder)
        (folder / "annotations").mkdir(exist_ok=True)
        for _, parts in itertools.groupby(written, lambda part: part["split"][0].as_py()):
            # By key, an image comes before its further copies, and so keeps its own id.
            table = pa.concat_tables(parts).sort_by("key")
            table = table.append_column("image_id", pa.array(_distinct(table["source_id"], least=0)))
            self._write_split(table.sort_by("image_id"), folder / "annotations")

    def remove(self, removal: Removal) -> set[str]:
        """The JSON is edited, so that every other image and annotation keeps its id."""
        dropped = LooseImagesWriter(self.options, self.dataset).remove(removal)
        gone = set(removal.samples["id"].filter(removal.gone).to_pylist())
        for name in removal.names:
            if not (name.startswith("annotations/") and name.endswith(".json")):
                continue
            with removal.file(name) as path:
                head = json.loads(path.read_bytes())
            images = [one for one in head["images"] if re.split("[-.]", one["file_name"])[0] not in gone]
            if len(images) == len(head["images"]):
                continue
            dropped.add(name)
            left, annotations = {image["id"] for image in images}, head.pop("annotations")
            if images:
                with removal.writing() as folder:
                    (folder / "annotations").mkdir()
                    kept = (one for one in annotations if one["image_id"] in left)
                    _dump(folder / name, head | {"images": images}, kept)
        return dropped

    def _write_split(self, table: pa.Table, folder: Path) -> None:
        stem = table["file"][0].as_py().partition("/")[0]
        categories = coco_categories(self.dataset.classes, self.dataset.categories)
        category_ids = {category["name"]: category["id"] for category in categories}
        licenses = _numbered_licenses(table["license"])
        images = [
            {"id": row["image_id"], "file_name": row["file"].partition("/")[2]}
            | {"width": row["width"], "height": row["height"]}
            | ({"label": self.dataset.classes[row["label"]]} if row["label"] >= 0 else {})
            | ({"license": licenses[row["license"]]["id"]} if row["license"] else {})
            for row in table.select(["image_id", "file", "width", "height", "label", "license"]).to_pylist()
        ]
        lists = table["objects"].combine_chunks()
        objects = pa.Table.from_struct_array(lists.flatten())
        objects = objects.append_column("owner", pc.list_parent_indices(lists))
        # Evaluation takes an annotation id of 0 for "no match".
        objects = objects.append_column("number", pa.array(_distinct(objects["object_id"], least=1)))

        def annotations(chosen: pa.Table) -> Iterator[dict[str, Any]]:
            for batch in chosen.to_batches(4096):
                for found in batch.to_pylist():
                    image, category_id = images[found["owner"]], category_ids[found["label"]]
                    yield coco_annotation(found, found["number"], image, category_id)

        head = {
            "info": {"description": self.dataset.name},
            "licenses": list(licenses.values()),
            "images": images,
        }
        marked = objects.filter(objects["keypoints"].is_valid())
        if len(marked):
            names = set(marked["label"].unique().to_pylist())
            own = {"categories": [category for category in categories if category["name"] in names]}
            _dump(folder / f"person_keypoints_{stem}.json", head | own, annotations(marked))
        if len(marked) < len(objects):
            # Readers expect keypoints on every annotation of a file or on none.
            objects = objects.drop_columns("keypoints").append_column("keypoints", pa.nulls(len(objects)))
        _dump(folder / f"instances_{stem}.json", head | {"categories": categories}, annotations(objects))

        if len(pc.list_flatten(table["captions"])):
            texts = zip(images, table["captions"].to_pylist(), strict=True)
            captions = (
                {"image_id": image["id"], "caption": text} for image, own in texts for text in own or []
            )
            numbered = ({"id": number} | caption for number, caption in enumerate(captions, 1))
            _dump(folder / f"captions_{stem}.json", head, numbered)


def _licenses(samples: pa.Table) -> pa.Array:
    """Each image's licence as JSON text, where it has one. A table may have given the columns any type."""
    columns = [
        samples[name].to_pylist() if name in samples.column_names else [None] * len(samples)
        for name in LICENSE.names
    ]
    found = (["" if value is None else str(value) for value in row] for row in zip(*columns, strict=True))
    return pa.array((to_json(row) if any(row) else None for row in found), pa.string())


def _numbered_licenses(texts: pa.ChunkedArray) -> dict[str, dict[str, Any]]:
    """COCO's record for each of `_licenses`' texts, in the order of their ids."""
    given = {text: json.loads(text) for text in sorted(texts.unique().drop_null().to_pylist())}
    own_ids = [int(id) if id.isdecimal() and len(id) < 18 else None for id, _, _ in given.values()]
    ids = _distinct(pa.array(own_ids, pa.int64()), least=0).tolist()
    return {
        text: {"id": id, "name": name, "url": url}
        for id, (text, (_, name, url)) in sorted(zip(ids, given.items(), strict=True))
    }


def _distinct(given: pa.ChunkedArray, least: int) -> np.ndarray:
    """The source's ids. One that is missing, too low or taken gives way to a new one."""
    ids = given.fill_null(least - 1).to_numpy().copy()
    usable = np.zeros(len(ids), bool)
    usable[np.unique(ids, return_index=True)[1]] = True
    usable &= ids >= least
    ids[~usable] = ids.max(initial=0) + 1 + np.arange((~usable).sum())
    return ids


def _dump(path: Path, head: dict[str, Any], annotations: Iterable[dict[str, Any]]) -> None:
    """Annotations go out one at a time: all of COCO's, as Python objects, take gigabytes."""
    with path.open("w", encoding="ascii") as file:
        file.write(to_json(head | {"annotations": []}).removesuffix("]}"))
        file.writelines(("," if place else "") + to_json(one) for place, one in enumerate(annotations))
        file.write("]}")
