"""COCO's JSON, VOC's XML and a shardmill dataset's objects, as tables that forked workers can share."""

import warnings
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from shardmill.errors import InputError
from shardmill.formats.coco import coco_annotation, coco_categories
from shardmill.formats.records import objects_by_id
from shardmill.samples.objects import objects_of
from shardmill.samples.schema import OBJECTS
from shardmill.sources.files.entries import from_table, read_entries
from shardmill.sources.files.trees import Tree
from shardmill.sources.readers.annotation_files import Oddities, frame
from shardmill.sources.readers.coco import parse_coco
from shardmill.sources.readers.coco_shapes import shapes_of
from shardmill.sources.readers.voc import parse_voc
from shardmill.sources.tables.values import numbers
from shardmill.store import files, versions

_SHAPES = [OBJECTS.field(name) for name in ("bbox", "iscrowd", "difficult", "polygons", "rle", "keypoints")]
# `image` is a row of the images, and `label` counts from 1.
_OBJECTS = pa.schema([("image", pa.int64()), ("label", pa.int64()), *_SHAPES])


class Annotations(NamedTuple):
    images: list[dict[str, Any]]  # each with id, file_name, width and height
    objects: pa.Table


def read_coco(uri: str) -> dict[str, Any]:
    name = files.redact(uri)
    try:
        return parse_coco(files.read_bytes(files.absolute(uri)), name)
    except OSError as error:
        problem = "does not exist" if isinstance(error, FileNotFoundError) else "can't be read"
        raise InputError(f"{name} {problem}; name a COCO JSON file.") from error


def published_coco(version: versions.Version, samples: pa.Table) -> dict[str, Any]:
    """A COCO document for rows of samples.parquet, with images numbered from 1 and named by their ids."""
    if versions.OBJECTS not in version.files:
        raise InputError(f"{version.uri} has no boxes; name a dataset made from a coco or voc source.")
    categories = coco_categories(version.classes, version.manifest.get("categories") or [])
    category_ids = {category["name"]: category["id"] for category in categories}
    objects = objects_by_id(objects_of(version.table(versions.OBJECTS), samples))
    images: list[dict[str, Any]] = []
    annotations: list[dict[str, Any]] = []
    for number, sample in enumerate(samples.select(["id", "width", "height"]).to_pylist(), 1):
        images.append(sample | {"id": number, "file_name": sample["id"]})
        for found in objects[sample["id"]]:
            annotations.append(
                coco_annotation(found, len(annotations) + 1, images[-1], category_ids[found["label"]])
            )
    return {"info": {}, "images": images, "annotations": annotations, "categories": categories}


def coco_annotations(document: dict[str, Any], name: str) -> Annotations:
    """Images sorted by id, with categories numbered in the document's order."""

    def malformed(problem: str) -> InputError:
        return InputError(f"{name} has {problem}; fix it, or export it again.")

    images = document["images"]
    for section in ("images", "categories"):
        ids = [record.get("id") for record in document[section]]
        if set(map(type, ids)) not in (set(), {int}, {str}) or len(set(ids)) < len(ids):
            raise malformed(f"{section} whose ids are missing, repeated, or both numbers and text")
    for image in images:
        if not (frame(image.get("width"), image.get("height")) and isinstance(image.get("file_name"), str)):
            raise malformed(f"no file_name, width or height for the image {image['id']}")
    images = sorted(images, key=lambda image: image["id"])
    frames = [frame(image["width"], image["height"]) for image in images]
    images = [
        image | {"width": sides["drawn_width"], "height": sides["drawn_height"]}
        for image, sides in zip(images, frames, strict=True)
    ]
    rows = {str(image["id"]): row for row, image in enumerate(images)}
    labels = {str(category["id"]): label for label, category in enumerate(document["categories"], 1)}

    oddities, objects = Oddities(), []
    for annotation in document["annotations"]:
        which = f"annotation {annotation.get('id')}"
        report = partial(oddities.add, example=f"{which} in {name}")
        if (row := rows.get(str(annotation.get("image_id")))) is None:
            report("Annotations left out because their image is not listed")
            continue
        if (label := labels.get(str(annotation.get("category_id")))) is None:
            raise malformed(f"{which}, whose category_id is not among the categories")
        shapes = shapes_of(annotation, frames[row], report)
        if "bbox" not in shapes:
            if len(numbers(annotation.get("bbox")) or []) != 4:
                raise malformed(f"{which}, whose bbox is not four numbers")
            report("Annotations left out because their box has a negative size")
            continue
        crowd = annotation.get("iscrowd") in (1, "1")
        objects.append(shapes | {"image": row, "label": label, "iscrowd": crowd})
    for note in oddities.notes():
        warnings.warn(note, stacklevel=3)
    return Annotations(images, pa.Table.from_pylist(objects, _OBJECTS).sort_by("image"))


def voc_annotations(tree: Tree, split: str, labels: dict[str, int]) -> Annotations:
    """The images of one of the `ImageSets/Main` lists, in its order."""
    ids = files.to_text(tree.entry(f"ImageSets/Main/{split}.txt").read()).splitlines()
    ids = [id.strip() for id in ids if id.strip()]
    entries = from_table(tree.find([f"Annotations/{id}.xml" for id in ids]))
    images, objects = [], []
    for row, (id, entry, data) in enumerate(zip(ids, entries, read_entries(entries), strict=True)):
        parsed = parse_voc(data, entry.source)
        if not frame(parsed.width, parsed.height) or any(found.box is None for found in parsed.objects):
            raise InputError(f"{entry.source} lacks the image's size or an object's box; fix it.")
        images.append(
            {"id": id, "file_name": f"JPEGImages/{id}.jpg", "width": parsed.width, "height": parsed.height}
        )
        for name, box, difficult in parsed.objects:
            if name.lower() not in labels:
                raise InputError(f"{entry.source} has the class {name!r}; add it to CLASSES in a subclass.")
            # VOC counts pixels from 1, and includes the last.
            near, far = np.reshape(box or (), (2, 2))
            bbox = [*(near - 1), *(far - near + 1)]
            objects.append(
                {"image": row, "label": labels[name.lower()], "bbox": bbox, "difficult": difficult}
            )
    return Annotations(images, pa.Table.from_pylist(objects, _OBJECTS))
