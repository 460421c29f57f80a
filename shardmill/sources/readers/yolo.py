"""YOLO: a text file of boxes or polygons for each image, described by data.yaml or Darknet's files."""

from dataclasses import replace
from functools import partial
from posixpath import basename, dirname, splitext
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from shardmill.errors import InputError
from shardmill.recipe.sources import YoloSource
from shardmill.samples.codes import some
from shardmill.samples.schema import with_columns
from shardmill.sources.files.entries import Entry, from_table, read_entries, try_entries
from shardmill.sources.files.images import are_images
from shardmill.sources.files.opener import Opener, below, parent_of
from shardmill.sources.files.trees import ArchiveTree, Tree
from shardmill.sources.files.unpack_cache import Packer
from shardmill.sources.readers.annotation_files import (
    ROW_OBJECTS,
    Oddities,
    classes_in_picture,
    samples_table,
)
from shardmill.sources.readers.yolo_files import (
    Description,
    descriptions,
    is_image,
    is_names_file,
    label_files,
    read_description,
    read_names,
    split_lists,
)
from shardmill.sources.readers.yolo_lines import label_lines, line_numbers, parse_line
from shardmill.sources.readers.yolo_paths import Endings, dataset_root, folder_splits, listed_splits
from shardmill.sources.result import Found, counted
from shardmill.sources.splits import split_in_path
from shardmill.store.keys import key_of
from shardmill.store.versions import LATEST, MANIFEST, open_version

# Listing reads no image, so objects are drawn in a frame of 1 by 1, which ingest scales to the picture.
UNIT_FRAME = {"drawn_width": 1, "drawn_height": 1}


def list_yolo(source: YoloSource, opener: Opener) -> Found:
    tree, described = _open(source, opener)
    entries = tree.files.sort_by("key")
    images = entries["key"].filter(are_images(entries)).to_pylist()
    keys = entries["key"].to_pylist()
    texts = [key for key in keys if key.lower().endswith(".txt")]
    labels = label_files(images, texts)
    if not labels:
        raise InputError(
            f"{tree.source} holds no label file that is named for an image; name the folder that holds "
            "images and labels, or its data.yaml."
        )
    taken = set(labels.values())
    others = [key for key in keys if key not in taken]
    notes: list[str] = []
    places = described.splits or {splitext(basename(key))[0]: [key] for key in split_lists(others)}
    splits = listed_splits(places, tree, images, notes) if places else folder_splits(images)
    if not described.names:
        described = replace(described, names=_class_names(described.names_file, tree, others))

    folders = set(map(dirname, taken))
    lists = {basename(path) for paths in places.values() for path in paths}
    spare = (key for key in set(texts) - taken if basename(key) not in lists and not is_names_file(key))
    orphans = _label_like(
        tree, sorted(key for key in spare if dirname(key) in folders or "/labels/" in f"/{key}")
    )
    listed = sorted({*images, *splits})
    wanted = from_table(tree.find([labels[key] for key in listed if key in labels]))
    inputs = [listed, labels, [entry.stamp for entry in wanted], described.names, described.keypoints]
    found = opener.remember(["yolo", key_of(*inputs)], partial(_read, listed, labels, wanted, described))

    located = tree.find(listed)
    columns = {name: located[name] for name in located.column_names}
    columns["reason"] = pc.coalesce(located["reason"], found.samples["reason"])
    columns["split"] = pa.array(map(splits.get, listed), pa.string())
    found.samples = with_columns(found.samples, columns)
    if bare := [key for key in images if key not in labels and (key in splits or not splits)]:
        notes.append(f"Kept {counted(len(bare), 'image')} without a label file, as background: {some(bare)}.")
    if orphans:
        lost = [
            {"key": entry.key, "source": entry.source, "reason": "the label file has no image"}
            | {"split": split_in_path(dirname(entry.key)) if splits else None}
            for entry in orphans
        ]
        found.samples = pa.concat_tables([found.samples, samples_table(lost)], promote_options="permissive")
    found.notes += notes
    return found


def _open(source: YoloSource, opener: Opener) -> tuple[Tree, Description]:
    """The dataset's root, and its description if it has one."""
    opened = opener.open(source.uri, source.sha256)
    if isinstance(opened, Entry):
        described, tree = read_description(opened), opener.tree(parent_of(source.uri))
        return dataset_root(tree, described), described
    tree = opened.unwrapped() if isinstance(opened, ArchiveTree) else opened
    if not isinstance(tree, ArchiveTree) and (tree.entry(MANIFEST).uri or tree.entry(LATEST).uri):
        tree = opener.tree(open_version(source.uri).file_uri("yolo"))
    found = descriptions(tree, tree.files["key"].to_pylist())
    each = [read_description(tree.entry(key)) for key in found]
    if any(other != each[0] for other in each):
        raise InputError(
            f"{tree.source} has several YOLO descriptions ({some(found)}); name one, as in "
            f"uri: {below(tree.source, found[0])}."
        )
    if not each:
        return tree, Description()
    folder = dirname(found[0])
    # Darknet keeps its .data file in a folder of its own, such as cfg.
    holds_images = folder and any(map(is_image, tree.under(folder).files["key"].to_pylist()))
    return dataset_root(tree.under(folder) if holds_images else tree, each[0]), each[0]


def _class_names(named: str, tree: Tree, keys: list[str]) -> list[str]:
    found = [key] if named and (key := Endings(keys).find(named)) else list(filter(is_names_file, keys))
    lists = [read_names(data) for data in read_entries(from_table(tree.find(found)))] if found else []
    longest = max(lists, key=len, default=[])
    if any(names != longest[: len(names)] for names in lists):
        raise InputError(
            f"{tree.source} has lists of classes that differ ({some(found)}); give each folder a source of "
            "its own, or add a data.yaml with the names."
        )
    return longest


def _label_like(tree: Tree, keys: list[str]) -> list[Entry]:
    """Those that hold objects, as a README among them does not."""
    entries = from_table(tree.find(keys)) if keys else []
    return [
        entry
        for entry, data in zip(entries, try_entries(entries), strict=True)
        if isinstance(data, bytes) and any(line_numbers(line) for _, line in label_lines(data))
    ]


def _read(
    images: list[str], labels: dict[str, str], entries: list[Entry], described: Description, _: Packer
) -> Found:
    contents = zip(entries, try_entries(entries), strict=True)
    samples: list[dict[str, Any]] = []
    objects: list[dict[str, Any]] = []
    oddities = Oddities()
    for row, key in enumerate(images):
        entry, data = next(contents) if key in labels else (None, b"")
        if isinstance(data, InputError):
            samples.append({"key": key, "reason": str(data)})
            continue
        own, reason = [], None
        for number, line in label_lines(data):
            try:
                own.append(parse_line(line, described.names, described.keypoints) | {"row": row})
            except ValueError as error:
                where = f"line {number} of {entry and entry.source}"
                oddities.add(f"Label lines left out because {error}", where)
                reason = reason or f"none of its label lines can be used, as {error} ({where})"
        # Without any of its objects, the image would pass for background.
        record = {"key": key, "reason": None if own else reason} | UNIT_FRAME
        samples.append(record | classes_in_picture([str(one["label"]) for one in own]))
        objects += own
    highest = -1 if described.names else max((int(one["label"]) for one in objects), default=-1)
    classes = described.names or list(map(str, range(highest + 1)))
    table = pa.Table.from_pylist(objects, ROW_OBJECTS)
    return Found(samples_table(samples), table, classes, notes=oddities.notes())
