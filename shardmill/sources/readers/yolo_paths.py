"""Where a YOLO description's paths lead. They were often written on another machine."""

import os
import re
from collections.abc import Callable, Iterable
from posixpath import basename, dirname

from shardmill.errors import InputError
from shardmill.samples.codes import some
from shardmill.samples.schema import TRAIN
from shardmill.sources.files.disk import FolderTree
from shardmill.sources.files.trees import Tree
from shardmill.sources.readers.yolo_files import Description
from shardmill.sources.readers.yolo_lines import label_lines
from shardmill.sources.splits import name_splits, split_name, split_of


def dataset_root(tree: Tree, described: Description) -> Tree:
    """The description's folder, unless its paths lead to another one on this machine."""
    if not isinstance(tree, FolderTree):
        return tree
    paths = [path.replace("\\", "/") for own in described.splits.values() for path in own]
    for start in ("", os.path.expanduser(described.path.replace("\\", "/")), ".."):
        # Darknet's data/obj.data names data/train.txt, which lies beside it.
        if start == ".." and _existing(tree.root, map(basename, paths), os.path.isfile):
            break
        start = os.path.normpath(os.path.join(tree.root, start))
        # Roboflow writes ../train/images for what lies beside its data.yaml.
        places = _existing(start, (path.removeprefix("../") for path in paths)) or _existing(start, paths)
        if not all(f"{place}/".startswith(f"{start}/") for place in places):
            start = os.path.commonpath([_above_images(place) for place in places])
        if places:
            return tree if start in (tree.root, "/") else FolderTree(start, tree.store)
    return tree


def _existing(start: str, paths: Iterable[str], exists: Callable[[str], bool] = os.path.exists) -> list[str]:
    return list(filter(exists, (os.path.normpath(os.path.join(start, path)) for path in paths)))


def _above_images(place: str) -> str:
    """The folder that holds the labels too."""
    return dirname(place) if os.path.isfile(place) else re.sub(r"(?i)/(jpeg)?images(/[^/]*)?$", "", place)


def _tail(path: str, known: set[str]) -> str | None:
    """The longest end of a path that is known. Its start is often a folder of another machine."""
    parts = [part for part in path.replace("\\", "/").split("/") if part not in ("", ".")]
    tails = ("/".join(parts[start:]) for start in range(len(parts) or 1))
    return next((tail for tail in tails if tail in known), None)


class Endings:
    """Finds the one key that a path names, though each may start with folders that the other lacks."""

    def __init__(self, keys: list[str]) -> None:
        self._keys = set(keys)
        self._longer: dict[str, str | None] = {}
        for key in keys:
            parts = key.split("/")
            for tail in ("/".join(parts[start:]) for start in range(1, len(parts))):
                self._longer[tail] = None if tail in self._longer else key
        self._known = self._keys | self._longer.keys()

    def find(self, path: str) -> str | None:
        tail = _tail(path, self._known)
        key = tail if tail is None or tail in self._keys else self._longer[tail]
        # test/images, if it is missing, is not train/images.
        splits = {_last_split(one) for one in (path, key or "")}
        return key if len(splits - {None}) < 2 else None


def _last_split(path: str) -> str | None:
    return next(filter(None, map(split_of, reversed(re.split(r"[/\\]", path)[-3:]))), None)


def listed_splits(
    places: dict[str, list[str]], tree: Tree, images: list[str], notes: list[str]
) -> dict[str, str]:
    """The split of each image, from the folders and lists of each split. A missing image keeps its path."""
    folders = set()
    for folder in set(map(dirname, images)):
        parts = folder.split("/")
        folders |= {"/".join(parts[:end]) for end in range(len(parts) + 1)}
    lists = [entry.key for entry in tree.matching(r"\.txt$") if "/labels/" not in f"/{entry.key}"]
    by_place, by_image = Endings([*folders, *lists]), None
    members: dict[str, list[str]] = {}
    for name, split in name_splits(places).items():
        own: list[str] = []
        for path in places[name]:
            if (place := by_place.find(path)) is None:
                notes.append(f"{tree.source} has no {path}, which its description names for {name}.")
                continue
            if place in folders:
                own += [key for key in images if not place or key.startswith(f"{place}/")]
                continue
            by_image = by_image or Endings(images)
            lines = (line.strip() for _, line in label_lines(tree.entry(place).read()))
            own += [by_image.find(line.strip('"')) or line for line in lines]
        if twin := next((other for other in members if own and set(members[other]) == set(own)), None):
            notes.append(f"The {name} images of {tree.source} are its {twin} images, and stay in {twin}.")
        elif own:
            members[split] = own
    if not members:
        raise InputError(
            f"{tree.source} holds none of the folders or lists that its description names "
            f"({some([path for own in places.values() for path in own])}); correct their paths there."
        )
    # An image that is listed for training and for evaluation is kept out of training.
    order = sorted(members, key=lambda split: split_name(split) != TRAIN)
    # A description often leaves out the test folder.
    named = set(map(split_name, members))
    unlisted = {
        key: split for key, split in folder_splits(images).items() if split_name(split) not in {*named, TRAIN}
    }
    return unlisted | {key: split for split in order for key in members[split]}


def folder_splits(images: list[str]) -> dict[str, str]:
    words = {folder: next(filter(split_of, folder.split("/")), None) for folder in set(map(dirname, images))}
    splits = name_splits(set(filter(None, words.values())))
    return {key: splits[word] for key in images if (word := words[dirname(key)])}
