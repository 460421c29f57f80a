"""COCO's JSON: boxes, polygon and RLE masks, keypoints and captions, from one file or several."""

from collections import defaultdict
from functools import partial
from typing import Any

import pyarrow as pa

from shardmill.errors import InputError
from shardmill.recipe.sources import CocoSource
from shardmill.samples.objects import LICENSE
from shardmill.samples.schema import with_columns
from shardmill.sources.files.entries import Entry, to_table
from shardmill.sources.files.opener import Opener
from shardmill.sources.readers.annotation_files import (
    ROW_OBJECTS,
    Oddities,
    annotation_file,
    classes_in_picture,
    frame,
    samples_table,
    with_images,
)
from shardmill.sources.readers.coco_shapes import shapes_of
from shardmill.sources.result import Found
from shardmill.sources.tables.values import as_text, is_regular, parse_json, whole_number

_SECTIONS = ("images", "annotations", "categories")
_License = tuple[int | None, str | None, str | None]


def parse_coco(data: bytes, name: str) -> dict[str, Any]:
    """The document, with `images`, `annotations` and `categories` as lists of objects."""
    document = parse_json(data, name)
    if not isinstance(document, dict) or not isinstance(document.get("images"), list):
        raise InputError(f"{name} is not a COCO file: it has no list of images; name the annotation file.")
    for section in _SECTIONS:
        records = document[section] = document.get(section) or []
        if not isinstance(records, list) or not all(isinstance(record, dict) for record in records):
            raise InputError(f"{name} is not a COCO file: its {section} are not a list of objects; fix it.")
    return document


def list_coco(source: CocoSource, opener: Opener) -> Found:
    tree = opener.root(source.uri, source.sha256)
    uris = [source.annotations] if isinstance(source.annotations, str) else source.annotations
    entries = [annotation_file(uri, opener) for uri in uris]
    found = read_coco(entries, opener)
    found.samples = with_images(found.samples, tree)
    return found


def read_coco(entries: list[Entry], opener: Opener) -> Found:
    """What the files say, before any image is looked for."""
    return opener.remember(["coco", 2, [entry.stamp for entry in entries]], lambda _: _read(entries))


def _read(entries: list[Entry]) -> Found:
    merged = _Merged()
    for entry in entries:
        merged.add(parse_coco(entry.read(), entry.source), entry.source)
    return merged.found()


def _identity(value: object) -> object:
    """Ids match whether a tool wrote 7, 7.0 or "7"."""
    return (
        value if type(value) is int else as_text(value) if (number := whole_number(value)) is None else number
    )


def _licenses(document: dict[str, Any]) -> dict[int | None, _License]:
    listed = document.get("licenses")
    records = [record for record in listed if isinstance(record, dict)] if isinstance(listed, list) else []
    found = (
        (whole_number(one.get("id")), as_text(one.get("name")), as_text(one.get("url"))) for one in records
    )
    return {license[0]: license for license in found}


class _Merged:
    """Files about the same images: instances, keypoints, captions."""

    def __init__(self) -> None:
        self.samples: list[dict[str, Any]] = []
        self.objects: list[dict[str, Any]] = []
        self.categories: dict[str, dict[str, Any]] = {}
        self.licenses: dict[int, _License] = {}
        self.tags: dict[int, list[str]] = defaultdict(list)  # classes of whole pictures
        self.oddities = Oddities()
        self._row_of_key: dict[str, int] = {}

    def add(self, document: dict[str, Any], name: str) -> None:
        names = {_identity(record.get("id")): self._category(record) for record in document["categories"]}
        rows: dict[object, int] = {}
        licenses = _licenses(document)
        for image in document["images"]:
            row = self._image(image)
            if (number := whole_number(image.get("license"))) is not None:
                self.licenses.setdefault(row, licenses.get(number) or (number, None, None))
            if rows.setdefault(_identity(image.get("id")), row) != row and "id" in image:
                for twin in (row, rows[_identity(image["id"])]):
                    self.samples[twin]["reason"] = f"two images have the id {as_text(image['id'])}"
        # The keypoints file repeats the people of the instances file, under the same ids.
        earlier = {(old["row"], old["object_id"], old["label"], *old["bbox"]): old for old in self.objects}
        for annotation in document["annotations"]:
            report = partial(self._report, annotation, name)
            if (owner := rows.get(_identity(annotation.get("image_id")))) is None:
                report("Annotations left out because their image is not listed")
            elif "caption" in annotation and "category_id" not in annotation:
                if caption := (as_text(annotation["caption"]) or "").strip():
                    self.samples[owner].setdefault("captions", []).append(caption)
            elif (category := _identity(annotation.get("category_id"))) is None:
                report("Annotations left out because they have no category")
            else:
                if category not in names:
                    report("Categories that are not listed, and so are named by their id")
                    names[category] = self._category({"id": category})
                shapes = shapes_of(annotation, self.samples[owner], report)
                if not any(map(annotation.get, ("bbox", "segmentation", "keypoints"))):
                    self.tags[owner].append(names[category])
                    continue
                if "bbox" not in shapes:
                    report("Annotations left out because they have no usable box, mask or keypoints")
                    continue
                identity = owner, whole_number(annotation.get("id")), names[category]
                if old := earlier.get((*identity, *shapes["bbox"])):
                    old |= shapes | old
                else:
                    crowd = annotation.get("iscrowd") in (1, "1", "true", "True")
                    shapes |= zip(("row", "object_id", "label"), identity, strict=True)
                    self.objects.append(shapes | {"iscrowd": crowd, "difficult": False})

    def found(self) -> Found:
        labels = defaultdict(list)
        for record in self.objects:
            labels[record["row"]].append(record["label"])
        if self.categories:
            for row, sample in enumerate(self.samples):
                sample |= classes_in_picture(labels[row] + self.tags[row])
        objects = pa.Table.from_pylist(self.objects, ROW_OBJECTS).sort_by("row")
        categories = list(self.categories.values())
        samples = samples_table(self.samples)
        if self.licenses:
            table = to_table((self.licenses.get(row, (None,) * 3) for row in range(len(samples))), LICENSE)
            samples = with_columns(samples, dict(zip(LICENSE.names, table.columns, strict=True)))
        return Found(samples, objects, list(self.categories), categories, self.oddities.notes())

    def _report(self, annotation: dict[str, Any], name: str, what: str) -> None:
        self.oddities.add(what, f"annotation {as_text(annotation.get('id')) or 'without an id'} in {name}")

    def _category(self, record: dict[str, Any]) -> str:
        name = (as_text(record.get("name")) or "").strip() or str(_identity(record.get("id")))
        number = whole_number(record.get("id"))
        own = {field: value if is_regular([value]) else as_text(value) for field, value in record.items()}
        own |= {"id": len(self.categories) + 1 if number is None else number, "name": name}
        self.categories[name] = own | self.categories.get(name, {})
        return name

    def _image(self, image: dict[str, Any]) -> int:
        # LVIS gives only a URL, whose last two parts are the path in COCO's folder.
        by_url = "/".join((as_text(image.get("coco_url")) or "").split("/")[-2:])
        key = (as_text(image.get("file_name")) or "").strip() or by_url
        if not key or key not in self._row_of_key:
            self._row_of_key[key] = len(self.samples)
            reason = None if key else f"image {as_text(image.get('id'))} has no file_name"
            self.samples.append({"key": key, "source_id": whole_number(image.get("id")), "reason": reason})
        row = self._row_of_key[key]
        self.samples[row] = frame(image.get("width"), image.get("height")) | self.samples[row]
        return row
