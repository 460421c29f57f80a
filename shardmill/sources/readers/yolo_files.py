"""The files of a YOLO dataset: its description, its class names, and each image's label file."""

import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from posixpath import basename, dirname, join, splitext
from typing import Any

import yaml

from shardmill.errors import InputError
from shardmill.sources.files.entries import Entry, from_table, try_entries
from shardmill.sources.files.images import IMAGE_NAME
from shardmill.sources.files.trees import ArchiveTree, Tree
from shardmill.sources.readers.yolo_lines import label_lines, line_numbers
from shardmill.sources.splits import split_in_path, split_of
from shardmill.sources.tables.values import whole_number
from shardmill.store import files

is_names_file = re.compile(r"(?i)\.(names|labels)$|(^|/)(class(es|_?names)|labels|names)\.txt$").search
is_image = re.compile(f"(?i){IMAGE_NAME}").search
_is_description_name = re.compile(r"(?i)\.(ya?ml|data)$").search
_IMAGE_FOLDER = re.compile(r"(?is)^(.*/)?(?:jpeg)?images/")
_MOST_DESCRIPTION_BYTES = 1 << 20
_MOST_CLASSES = 1 << 20
_MOST_PEEKS = 24


@dataclass
class Description:
    """What data.yaml, or Darknet's .data file, says. Paths are as written."""

    splits: dict[str, list[str]] = field(default_factory=dict)  # folders, or lists of images
    names: list[str] = field(default_factory=list)
    names_file: str = ""
    path: str = ""
    keypoints: tuple[int, int] | None = None


def read_description(entry: Entry) -> Description:
    """Raises InputError for a file that is none."""
    if (entry.length or 0) > _MOST_DESCRIPTION_BYTES:
        raise InputError(f"{entry.source} is too large for a YOLO description; name the data.yaml.")
    text = files.to_text(entry.read())
    try:
        if entry.name.lower().endswith(".data"):
            fields: Any = dict(re.findall(r"(?m)^[ \t]*(\w+)[ \t]*=[ \t]*(.*\S)", text.replace("\r", "\n")))
        else:
            # Every value stays text, or the classes `no` and `007` would be False and 7.
            fields = yaml.load(text.replace("\t", "  ").replace("\xa0", " "), yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError) as error:
        problem = " ".join(str(error).split())[:200]
        raise InputError(f"{entry.source} is not valid YAML ({problem}); fix it.") from error
    fields = {key.strip().lower(): value for key, value in fields.items()} if isinstance(fields, dict) else {}
    names = fields.get("names")
    described = Description(
        splits={key: paths for key in fields if split_of(key) and (paths := _texts(fields[key]))},
        names=_names(names, entry.source),
        names_file="".join(_texts(names)) if isinstance(names, str) else "",
        path="".join(_texts(fields.get("path"))[:1]),
    )
    described.splits.pop("eval", None)  # Darknet's name for a metric
    count = whole_number(fields.get("nc", fields.get("classes"))) or 0
    if "sources" in fields or not (described.names or (described.splits and (names or count))):
        raise InputError(f"{entry.source} is not a YOLO description; give it `names`, `train` and `val`.")
    if not names and count <= _MOST_CLASSES:
        described.names = list(map(str, range(count)))
    shape = [whole_number(value) or 0 for value in _texts(fields.get("kpt_shape"))]
    if len(shape) == 2 and shape[1] in (2, 3):
        described.keypoints = shape[0], shape[1]
    return described


def _texts(value: object) -> list[str]:
    values = (one.strip() for one in (value if isinstance(value, list) else [value]) if isinstance(one, str))
    return [one for one in values if one.lower() not in ("", "~", "null", "none")]


def _names(given: object, where: str) -> list[str]:
    if not isinstance(given, list | dict):
        return []
    pairs = given.items() if isinstance(given, dict) else enumerate(given)
    names: dict[int, str] = {}
    for key, name in pairs:
        number = whole_number(key)
        if number is None or not 0 <= number < _MOST_CLASSES or not isinstance(name, str):
            raise InputError(f"{where} has names that are not numbered classes; write names: [cat, dog].")
        names[number] = name.strip()
    return [names.get(number) or str(number) for number in range(max(names, default=-1) + 1)]


def read_names(data: bytes) -> list[str]:
    """A class a line. A blank line among them keeps its number."""
    lines = files.to_text(data).strip().splitlines()
    return [line.strip() or str(number) for number, line in enumerate(lines)]


def is_yolo_description(entry: Entry) -> bool:
    if not _is_description_name(entry.key):
        return False
    try:
        read_description(entry)
    except InputError:
        return False
    return True


def descriptions(tree: Tree, keys: Iterable[str]) -> list[str]:
    """The descriptions nearest the root. A damaged data.yaml is one, so that its error is shown."""
    named = sorted(filter(_is_description_name, keys), key=lambda key: (key.count("/"), key))[:_MOST_PEEKS]
    found = [key for key in named if is_yolo_description(tree.entry(key))]
    found = found or [key for key in named if basename(key).lower() == "data.yaml"]
    return [key for key in found if key.count("/") == found[0].count("/")]


def split_lists(keys: Iterable[str]) -> list[str]:
    """Text files that are named for a split, as train.txt and train2017.txt."""
    near = (key for key in keys if key.count("/") <= 1 and key.lower().endswith(".txt"))
    return [key for key in near if split_of(splitext(basename(key))[0])]


def label_files(images: list[str], texts: Iterable[str]) -> dict[str, str]:
    """Each image's label file: where YOLO looks for it, else the only one of its name and split."""
    by_stem = {splitext(key)[0]: key for key in texts}
    found = {}
    for image in images:
        stem = splitext(image)[0]
        for place in (_IMAGE_FOLDER.sub(r"\1labels/", stem), stem, image):
            if place in by_stem:
                found[image] = by_stem[place]
                break
    taken = set(found.values())
    if left := [key for key in by_stem.values() if key not in taken and not is_names_file(key)]:
        bare = [image for image in images if image not in found]
        by_split = any(map(split_in_path, set(map(dirname, left))))  # splits may reuse names
        others = _unique(left, by_split)
        found |= {image: others[name] for name, image in _unique(bare, by_split).items() if name in others}
    return found


def _unique(keys: list[str], by_split: bool) -> dict[object, str]:
    splits = {folder: by_split and split_in_path(folder) for folder in set(map(dirname, keys))}
    names = [(splits[dirname(key)], splitext(basename(key))[0]) for key in keys]
    counts = Counter(names)
    return {name: key for name, key in zip(names, keys, strict=True) if counts[name] == 1}


def yolo_reading(tree: Tree, keys: list[str]) -> tuple[dict[str, Any], list[str]] | None:
    """If a tree is a YOLO dataset: its source's options, and the files besides images that it uses."""
    texts = [key for key in keys if key.lower().endswith(".txt")]
    labels = sorted(set(label_files(list(filter(is_image, keys)), texts).values())) if texts else []
    if not labels:
        return None
    # Many may be empty, as those of background images are.
    entries = [entry for entry in from_table(tree.find(labels[:: len(labels) // 1000 + 1])) if entry.length]
    peeked = (
        data for data in try_entries(entries[:: len(entries) // _MOST_PEEKS + 1]) if isinstance(data, bytes)
    )
    lines = [line for data in peeked for _, line in label_lines(data)[:_MOST_PEEKS]]
    described = descriptions(tree, keys)
    if 2 * sum(line_numbers(line) is not None for line in lines) < max(len(lines), not described):
        return None
    folders = set(map(dirname, labels))
    used = [key for key in texts if dirname(key) in folders or "/labels/" in f"/{key}"]
    used += [*described, *filter(is_names_file, keys)]
    wrapper = tree.wrapper() if isinstance(tree, ArchiveTree) else None
    for start in {join(folder, "") for folder in [wrapper or "", *map(dirname, described)]}:
        used += [
            start + key for key in split_lists(key[len(start) :] for key in texts if key.startswith(start))
        ]
    return {"kind": "yolo", "uri": ""}, sorted(set(used))
