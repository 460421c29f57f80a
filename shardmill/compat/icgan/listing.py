"""The images that the original takes for each kind of dataset, in its order, with its integer labels.

Each listing is a table of `sources.entries.ENTRIES` and `label`.
"""

import re
from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardmill.compat.class_folders import in_class_folders
from shardmill.compat.files import local_file
from shardmill.errors import InputError
from shardmill.samples.schema import with_columns
from shardmill.sources.files.images import IMAGE_SUFFIXES
from shardmill.sources.files.opener import open_tree
from shardmill.sources.readers.coco import parse_coco
from shardmill.store import files

COCO_OBJECTS = range(3, 9)
COCO_LEAST_AREA = 0.02
COCO_VAL_IMAGES = 1024

_LONGTAIL_LINE = re.compile(r"[^/]+/(.+?)\s+(\d{1,18})")


def list_classes(data_root: str, imagenet_split: str | None) -> pa.Table:
    """Class folders and their files, sorted. The label is the folder's position."""
    root = files.absolute(_split_folder(data_root, imagenet_split) if imagenet_split else data_root)
    found = in_class_folders(open_tree(root), IMAGE_SUFFIXES)
    classes = sorted({*found["class"].unique().to_pylist(), *_visible_folders(root)})
    return with_columns(found, {"label": pc.index_in(found["class"], pa.array(classes))})


def list_longtail(data_root: str, split: str, list_uri: str) -> pa.Table:
    """The images of an ImageNet-LT list, whose lines hold a path and a label."""
    if not list_uri:
        name = f"ImageNet_LT_{split}.txt"
        places = [files.join(folder, name) for folder in (data_root, ".", "BigGAN_PyTorch/imagenet_lt")]
        if not (list_uri := next(filter(files.exists, places), "")):
            raise InputError(
                files.redact(f"{name} is not in {data_root}; put it there, or give --longtail_list.")
            )
    paths, labels = [], []
    for number, line in enumerate(files.read_text(list_uri).splitlines(), 1):
        if match := _LONGTAIL_LINE.fullmatch(line.strip()):
            paths.append(match[1])
            labels.append(int(match[2]))
        elif line.strip():
            raise InputError(
                f"Line {number} of {files.redact(list_uri)} is not a path and an integer label; "
                "write it as train/n01440764/1.JPEG 0."
            )
    if not paths:
        raise InputError(f"{files.redact(list_uri)} lists no images; check the file.")
    return with_columns(open_tree(_split_folder(data_root, split)).find(paths), {"label": labels})


def list_coco_stuff(data_root: str, split: str, instance_json: str, stuff_json: str) -> pa.Table:
    """The images with a stuff annotation and 3 to 8 large objects. Each has the label 0."""
    if not (instance_json and stuff_json):
        raise InputError(
            "--which_dataset coco needs both --instance_json and --stuff_json; name the two files."
        )
    name = files.redact(instance_json)
    try:
        instances = parse_coco(local_file(instance_json).read_bytes(), name)
        areas = {image["id"]: image["width"] * image["height"] for image in instances["images"]}
        paths = {image["id"]: str(image["file_name"]) for image in instances["images"]}
        counts = Counter(_large_objects(instances, areas, split))
        name = files.redact(stuff_json)
        stuff = parse_coco(local_file(stuff_json).read_bytes(), name)
        counts.update(_large_objects(stuff, areas, split))
    except InputError:
        raise
    except (KeyError, TypeError, ValueError, ZeroDivisionError) as error:
        raise InputError(f"{name} lacks a field or an id that COCO requires ({error}); fix it.") from error
    with_stuff = {annotation["image_id"] for annotation in stuff["annotations"]}
    kept = [path for id, path in paths.items() if id in with_stuff and counts[id] in COCO_OBJECTS]
    chosen = {"train": kept, "val": kept[:COCO_VAL_IMAGES], "test": kept[COCO_VAL_IMAGES:]}[split]
    if not chosen:
        raise InputError(
            f"{files.redact(instance_json)} leaves no image for {split}: {len(kept)} have stuff and 3 to 8 "
            f"large objects, and test takes those after the first {COCO_VAL_IMAGES:,}; check --split."
        )
    return with_columns(open_tree(data_root).find(chosen), {"label": np.zeros(len(chosen), np.int64)})


def _split_folder(data_root: str, split: str) -> str:
    return files.join(data_root, "train" if split == "train" else "val")


def _visible_folders(root: str) -> list[str]:
    """A class folder without images still takes a label. What tools leave behind does not."""
    fs, path = files.filesystem(root)
    if not fs.isdir(path):
        return []
    inside = [info["name"] for info in fs.ls(path, detail=True) if info["type"] == "directory"]
    names = [name[len(path) :].strip("/") for name in inside]
    return [name for name in names if name[:1].isalnum() and name not in ("lost+found", "shardmill-store")]


def _large_objects(document: dict[str, Any], areas: dict[Any, float], split: str) -> Iterator[Any]:
    """The image id of each object that counts."""
    others = {category["id"] for category in document["categories"] if category["name"] == "other"}
    for annotation in document["annotations"]:
        _, _, width, height = annotation["bbox"]
        large = width * height / areas.get(annotation["image_id"], np.inf) > COCO_LEAST_AREA
        crowd = split == "train" and annotation.get("iscrowd") == 1
        if large and not crowd and annotation["category_id"] not in others:
            yield annotation["image_id"]
