"""Pascal VOC: an XML file of boxes for each image, in the official layout or beside the images."""

import re
from functools import partial
from itertools import chain
from posixpath import basename, dirname, join, splitext
from typing import Any, NamedTuple
from xml.etree import ElementTree

import pyarrow as pa
import pyarrow.compute as pc

from shardmill.errors import InputError
from shardmill.recipe.sources import VocSource
from shardmill.samples.schema import TRAIN, with_columns
from shardmill.sources.files.entries import Entry, read_entries, try_entries
from shardmill.sources.files.images import are_images, find_images
from shardmill.sources.files.opener import Opener
from shardmill.sources.files.trees import ArchiveTree, Tree
from shardmill.sources.files.unpack_cache import Packer
from shardmill.sources.folders import read_layout
from shardmill.sources.mask_folders import without_masks
from shardmill.sources.masks import pair_masks
from shardmill.sources.names import AMBIGUOUS, match_names, stem_of
from shardmill.sources.readers.annotation_files import (
    ROW_OBJECTS,
    SEVERAL_FIT,
    Oddities,
    classes_in_picture,
    frame,
    samples_table,
)
from shardmill.sources.result import Found, counted
from shardmill.sources.splits import SPLIT_NAME, UNASSIGNED, name_splits, split_name
from shardmill.sources.tables.values import numbers, whole_number
from shardmill.store import files
from shardmill.store.keys import key_of

IMAGE_SET = rf"(?i)(^|/){SPLIT_NAME}\.txt$"
_MASKS = r"(?i)(^|/)SegmentationClass/"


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
    if not (annotations or tree.matching(_MASKS)):
        raise InputError(f"{tree.source} holds no XML annotations; name the folder that holds Annotations.")
    pictures = tree.files.filter(are_images(tree.files)).sort_by("key")
    rest, masks = pictures, pictures.filter(pc.match_substring_regex(pictures["key"], _MASKS))
    if source.masks:
        rest, masks = without_masks(pictures, source.masks, source.uri, opener)
    names = voc_images(rest["key"]).to_pylist()
    sets = _image_sets(tree.matching(IMAGE_SET))
    inputs = ["voc", 3, key_of(names, [entry.stamp for entry in chain(annotations, *sets)])]
    found = opener.remember(inputs, partial(_read, names, annotations, sets))
    located = find_images(tree, found.samples["key"])
    columns = dict(zip(located.column_names, located.columns, strict=True))
    samples = with_columns(
        found.samples, columns | {"reason": pc.coalesce(found.samples["reason"], located["reason"])}
    )
    if len(masks):
        samples, _, notes = pair_masks(samples, masks, required=False)
        found.notes += notes
    if (others := len(pictures) - len(names) - len(masks)) > 0:
        found.notes.append(
            f"Skipped {counted(others, 'picture')} in {tree.source}, neither its images nor their masks."
        )
    # As in COCO, a key is the name within the folder of images.
    found.samples = with_columns(
        samples, {"key": pc.replace_substring_regex(samples["key"], "^JPEGImages/", "")}
    )
    return found


def voc_images(pictures: pa.Array | pa.ChunkedArray) -> pa.Array | pa.ChunkedArray:
    """Beside JPEGImages, the other pictures are masks or previews."""
    official = pictures.filter(pc.match_substring_regex(pictures, "(?i)(^|/)JPEGImages/"))
    masks = pc.match_substring_regex(pictures, "(?i)(^|/)Segmentation(Class|Object)/")
    return official if len(official) else pictures.filter(pc.invert(masks))


def _image_sets(lists: list[Entry]) -> list[list[Entry]]:
    """Each task has splits of its own. Those for boxes come first, and those for masks place the rest."""
    tasks = (
        [entry for entry in lists if dirname(entry.key).lower().endswith(folder)]
        for folder in ("imagesets/main", "imagesets/segmentation")
    )
    return list(filter(None, tasks)) or [lists]


def _voc_root(tree: Tree) -> Tree:
    tree = tree.unwrapped() if isinstance(tree, ArchiveTree) else tree
    starts = pc.extract_regex(tree.files["key"], "^(?P<start>(?:.*/)?)Annotations/").drop_null()
    folders = pc.unique(pc.struct_field(starts, "start")).to_pylist()
    return tree.under(folders[0][:-1]) if len(folders) == 1 and folders[0] else tree


def match_xml(annotations: list[str], images: list[str]) -> list[int]:
    return match_names([splitext(key)[0] for key in annotations], images)


def _read(images: list[str], annotations: list[Entry], sets: list[list[Entry]], _: Packer) -> Found:
    oddities = Oddities()
    parsed = [_parsed(entry, data) for entry, data in zip(annotations, try_entries(annotations), strict=True)]
    samples: dict[str, dict[str, Any]] = {key: {"labels": [] if annotations else None} for key in images}
    boxes: dict[str, list[dict[str, Any]]] = {}
    for entry, own, place in zip(annotations, parsed, _owners(annotations, parsed, images), strict=True):
        key = images[place] if place >= 0 else entry.key
        if isinstance(own, InputError):
            samples[key] = {"reason": str(own)}
        elif place == AMBIGUOUS:
            samples[key] = {"reason": SEVERAL_FIT}
        else:
            key = key if place >= 0 else _expected_image(entry.key)
            boxes[key] = _objects(own, entry.source, oddities)
            labels = [box["label"] for box in boxes[key]]
            samples[key] = frame(own.width, own.height) | classes_in_picture(labels)
    _add_folders(samples, boxes)
    _add_splits(samples, sets[0])
    for task in sets[1:]:
        placed: dict[str, dict[str, Any]] = {key: {} for key in samples}
        _add_splits(placed, task)
        for key, sample in samples.items():
            sample["split"] = sample.get("split") or placed[key].get("split")
    keys = sorted(samples)
    records = [samples[key] | {"key": key} for key in keys]
    objects = [box | {"row": row} for row, key in enumerate(keys) for box in boxes.get(key, [])]
    return Found(samples_table(records), pa.Table.from_pylist(objects, ROW_OBJECTS), notes=oddities.notes())


def _parsed(entry: Entry, data: bytes | InputError) -> VocAnnotation | InputError:
    try:
        return data if isinstance(data, InputError) else parse_voc(data, entry.source)
    except InputError as error:
        return error


def _owners(
    annotations: list[Entry], parsed: list[VocAnnotation | InputError], images: list[str]
) -> list[int]:
    """A file's own name counts before the one inside it, which renaming leaves behind."""
    places = match_xml([entry.key for entry in annotations], images)
    inside = {
        at: join(dirname(annotations[at].key), re.split(r"[/\\]", own.filename)[-1])
        for at, own in enumerate(parsed)
        if places[at] < 0 and isinstance(own, VocAnnotation) and own.filename
    }
    taken = set(places)
    for at, place in zip(inside, match_names(list(inside.values()), images) if inside else (), strict=True):
        if place >= 0 and place not in taken:
            places[at] = place
            taken.add(place)
    return places


def _expected_image(annotation: str) -> str:
    return splitext(re.sub("(^|(?<=/))Annotations/", "JPEGImages/", annotation))[0] + ".jpg"


def _add_folders(samples: dict[str, dict[str, Any]], boxes: dict[str, list[dict[str, Any]]]) -> None:
    """Splits from folders and, where those are named as the objects are, a class for images without XML."""
    layout = read_layout(pa.array(samples, pa.string()))
    classes = {box["label"] for own in boxes.values() for box in own}
    named = any(basename(folder) in classes for folder in layout.folders)
    for (key, sample), row in zip(samples.items(), layout.rows.to_pylist(), strict=True):
        sample["split"] = layout.splits[row]
        folder = basename(layout.folders[row])
        label = folder if folder in classes else layout.labels[row]
        if named and label and key not in boxes:
            sample |= classes_in_picture([label])


def _add_splits(samples: dict[str, dict[str, Any]], sets: list[Entry]) -> None:
    """A list that holds an image out counts before one that trains on it."""
    words = name_splits({splitext(entry.name)[0] for entry in sets})
    keys = list(samples)
    splits: dict[str, str] = {}
    for entry, data in zip(sets, read_entries(sets), strict=True):
        split, official = words[splitext(entry.name)[0]], entry.key.lower().rfind("imagesets/")
        start = entry.key[: max(official, 0)]
        lines = filter(None, map(str.strip, files.to_text(data).splitlines()))
        names = [start + line.removesuffix(".xml") for line in lines]
        if max(places := match_names(names, keys), default=0) < 0:  # each line goes on after the name
            names = [name.split()[0] for name in names]
            places = match_names(names, keys)
        for name, place in zip(names, places, strict=True):
            if split == UNASSIGNED or (place < 0 and official < 0):
                continue
            key = keys[place] if place >= 0 else f"{start}JPEGImages/{stem_of(name[len(start) :])}.jpg"
            if split_name(splits.get(key, TRAIN)) == TRAIN:
                splits[key] = split
    for key, split in splits.items():
        sample = samples.setdefault(key, {})
        if split_name(split) != TRAIN or not sample.get("split"):
            sample["split"] = split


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
