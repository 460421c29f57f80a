"""Pascal VOC: an XML file of boxes for each image, in the official layout or beside the images."""

import re
from functools import partial
from posixpath import splitext
from typing import Any, NamedTuple
from xml.etree import ElementTree

import pyarrow as pa
import pyarrow.compute as pc

from shardmill.errors import InputError
from shardmill.recipe.sources import VocSource
from shardmill.samples.schema import with_columns
from shardmill.sources.files.entries import Entry, from_table, read_entries, try_entries
from shardmill.sources.files.images import are_images
from shardmill.sources.files.opener import Opener
from shardmill.sources.files.trees import ArchiveTree, Tree
from shardmill.sources.files.unpack_cache import Packer
from shardmill.sources.readers.annotation_files import (
    ROW_OBJECTS,
    Oddities,
    classes_in_picture,
    frame,
    samples_table,
    with_images,
)
from shardmill.sources.result import Found
from shardmill.sources.splits import FOLDER_SPLITS
from shardmill.sources.tables.values import numbers, whole_number
from shardmill.store import files
from shardmill.store.keys import key_of

_ROLE_FOLDER = re.compile(r"(?i)(^|(?<=/))(jpegimages|images|annotations|xmls?|labels)/")
_IMAGE_SET = r"(^|/)ImageSets/Main/(train|val|test)\.txt$"


class VocObject(NamedTuple):
    name: str
    box: tuple[float, ...] | None  # xmin, ymin, xmax, ymax as written: 1-based and inclusive
    difficult: bool


class VocAnnotation(NamedTuple):
    filename: str
    width: int | None
    height: int | None
    objects: list[VocObject]


def parse_voc(data: bytes, name: str) -> VocAnnotation:
    text = files.to_text(data).lstrip()
    try:
        if "<!ENTITY" in text or "<!ATTLIST" in text:  # either is copied wherever it applies
            raise ElementTree.ParseError("it declares entities or attributes")
        root = ElementTree.fromstring(text)
        if _tag(root) != "annotation":
            raise ElementTree.ParseError(f"it starts with <{root.tag}>")
    except (ElementTree.ParseError, ValueError) as error:
        raise InputError(f"{name} is not a VOC annotation ({error}); fix it, or export it again.") from error
    for element in root.iter():
        element.tag = _tag(element)
    objects = []
    for element in root.findall("object"):
        box = numbers([_field(element, f"bndbox/{side}") for side in ("xmin", "ymin", "xmax", "ymax")])
        difficult = _field(element, "difficult").lower() in ("1", "true")
        objects.append(VocObject(_field(element, "name"), tuple(box) if box else None, difficult))
    width, height = (_side(_field(root, f"size/{side}")) for side in ("width", "height"))
    return VocAnnotation(_field(root, "filename"), width, height, objects)


def _side(text: str) -> int | None:
    return whole_number(found[0]) if (found := numbers([text])) else None


def _tag(element: ElementTree.Element) -> str:
    return element.tag.rpartition("}")[2].lower()


def _field(element: ElementTree.Element, path: str) -> str:
    return (element.findtext(path) or "").strip()


def list_voc(source: VocSource, opener: Opener) -> Found:
    tree = _voc_root(opener.tree(source.uri, source.sha256))
    annotations = tree.matching(r"\.xml$")
    if not annotations:
        raise InputError(f"{tree.source} holds no XML annotations; name the folder that holds Annotations.")
    # Beside JPEGImages, the other pictures are segmentation masks.
    official = tree.matching(r"(^|/)JPEGImages/")
    images = (
        tree.files.filter(pc.is_in(tree.files["key"], pa.array(e.key for e in official)))
        if official
        else tree.files
    )
    names = [entry.key for entry in from_table(images.filter(are_images(images)).sort_by("key"))]
    sets = tree.matching(_IMAGE_SET)
    inputs = ["voc", key_of(names, [entry.stamp for entry in annotations + sets])]
    found = opener.remember(inputs, partial(_read, names, annotations, sets))
    samples = with_images(found.samples, tree)
    # As in COCO, a key is the name within the folder of images.
    found.samples = with_columns(
        samples, {"key": pc.replace_substring_regex(samples["key"], "^JPEGImages/", "")}
    )
    return found


def _voc_root(tree: Tree) -> Tree:
    tree = tree.unwrapped() if isinstance(tree, ArchiveTree) else tree
    starts = pc.extract_regex(tree.files["key"], "^(?P<start>(?:.*/)?)Annotations/").drop_null()
    folders = pc.unique(pc.struct_field(starts, "start")).to_pylist()
    return tree.under(folders[0][:-1]) if len(folders) == 1 and folders[0] else tree


def _stem(key: str) -> str:
    """What an image's path and its annotation's have in common."""
    return splitext(_ROLE_FOLDER.sub("", key))[0]


def _read(images: list[str], annotations: list[Entry], sets: list[Entry], _: Packer) -> Found:
    by_stem = {_stem(key): key for key in reversed(images)}
    samples: dict[str, dict[str, Any]] = {key: {"labels": []} for key in images}
    boxes: dict[str, list[dict[str, Any]]] = {}
    oddities = Oddities()
    annotated = set(map(_stem, (entry.key for entry in annotations)))
    for entry, data in zip(annotations, try_entries(annotations), strict=True):
        key = by_stem.get(_stem(entry.key))
        try:
            if isinstance(data, InputError):
                raise data
            parsed = parse_voc(data, entry.source)
        except InputError as error:
            samples[key or entry.key] = {"reason": str(error)}
            continue
        named = _stem(f"{entry.key.rpartition('/')[0]}/{parsed.filename}".lstrip("/"))
        key = key or (by_stem.get(named) if named not in annotated else None) or _expected_image(entry.key)
        boxes[key] = _objects(parsed, entry.source, oddities)
        samples[key] = frame(parsed.width, parsed.height) | classes_in_picture(
            [box["label"] for box in boxes[key]]
        )
    splits = _splits(sets)
    listed = set(map(_stem, samples))
    for stem in splits.keys() - listed:
        samples[f"JPEGImages/{stem}.jpg"] = {}
    keys = sorted(samples)
    records = [
        samples[key] | {"key": key, "split": splits.get(_stem(key)) or _folder_split(key)} for key in keys
    ]
    objects = [box | {"row": row} for row, key in enumerate(keys) for box in boxes.get(key, [])]
    return Found(samples_table(records), pa.Table.from_pylist(objects, ROW_OBJECTS), notes=oddities.notes())


def _expected_image(annotation: str) -> str:
    return splitext(re.sub("(^|(?<=/))Annotations/", "JPEGImages/", annotation))[0] + ".jpg"


def _folder_split(key: str) -> str | None:
    return next((folder for folder in key.lower().split("/")[:-1] if folder in FOLDER_SPLITS), None)


def _splits(sets: list[Entry]) -> dict[str, str]:
    splits = {}
    for entry, data in zip(sets, read_entries(sets), strict=True):
        start = entry.key[: entry.key.lower().rindex("imagesets/")]
        for line in filter(None, map(str.strip, files.to_text(data).splitlines())):
            splits[start + re.sub(r"(?i)\.(jpe?g|png|xml)$", "", line)] = splitext(entry.name)[0]
    return splits


def _objects(parsed: VocAnnotation, name: str, oddities: Oddities) -> list[dict[str, Any]]:
    objects = []
    for label, box, difficult in parsed.objects:
        if not label or box is None or box[2] < box[0] or box[3] < box[1]:
            oddities.add("Objects left out because they have no name or no usable box", f"one in {name}")
            continue
        # Some tools count from 0, and would put a box at -1.
        x, y = max(box[0] - 1, 0), max(box[1] - 1, 0)
        width, height = max(box[2] - x, 0), max(box[3] - y, 0)
        bbox = [x, y, width, height]
        objects.append(
            {"label": label, "bbox": bbox, "area": width * height, "iscrowd": False, "difficult": difficult}
        )
    return objects
