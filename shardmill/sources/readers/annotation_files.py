"""What the sources with annotation files share."""

from collections import Counter
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardmill.errors import InputError
from shardmill.samples.codes import replace
from shardmill.samples.schema import LISTED, OBJECTS, with_columns
from shardmill.sources.files.entries import ESCAPES, MISSING, Entry
from shardmill.sources.files.images import IMAGE_NAME, find_images
from shardmill.sources.files.opener import Opener
from shardmill.sources.files.trees import Tree, WebTree
from shardmill.sources.folders import folders_of
from shardmill.sources.names import AMBIGUOUS, match_names
from shardmill.sources.tables.values import whole_number

ROW_OBJECTS = pa.schema([("row", pa.int64()), *list(OBJECTS)[1:]])
SEVERAL_FIT = "its path leads nowhere, and its name fits no one image alone"
_PROBES = 32


class Oddities:
    """Counts what was wrong in annotations, and keeps one example of each kind, for the summary."""

    def __init__(self) -> None:
        self._counts: Counter[str] = Counter()
        self._examples: dict[str, str] = {}

    def add(self, what: str, example: str) -> None:
        self._counts[what] += 1
        self._examples.setdefault(what, example)

    def notes(self) -> list[str]:
        return [f"{what}: {count:,}, such as {self._examples[what]}." for what, count in self._counts.items()]


def samples_table(records: list[dict[str, Any]]) -> pa.Table:
    """Records that hold some of the listing's columns."""
    names = {"key", "reason"}.union(*records)
    return pa.Table.from_pylist(records, pa.schema(field for field in LISTED if field.name in names))


def frame(width: object, height: object) -> dict[str, int]:
    """The frame that objects were drawn in, if both sides are given."""
    sides = whole_number(width) or 0, whole_number(height) or 0
    return (
        dict(zip(("drawn_width", "drawn_height"), sides, strict=True))
        if 0 < min(sides) <= max(sides) < 2**31
        else {}
    )


def classes_in_picture(labels: list[str]) -> dict[str, Any]:
    distinct = list(dict.fromkeys(labels))
    return {"label": distinct[0] if len(distinct) == 1 else None, "labels": distinct}


def annotation_file(uri: str, opener: Opener) -> Entry:
    """A JSON file, or the only one in a folder or an archive."""
    opened = opener.open(uri)
    if isinstance(opened, Entry):
        return opened
    entries = opened.matching(r"\.json$")
    if len(entries) != 1:
        example = f", such as {entries[0].source}" if entries else ""
        raise InputError(f"{opened.source} holds {len(entries)} JSON files; name the one to read{example}.")
    return entries[0]


def with_images(samples: pa.Table, tree: Tree) -> pa.Table:
    """Samples with the locators of the images that their keys name. A reason that they have stands."""
    keys = samples["key"]
    tree = _image_folder(tree, keys)
    found = _by_name(find_images(tree, keys), tree)
    columns = {name: found[name] for name in found.column_names}
    return with_columns(samples, columns | {"reason": pc.coalesce(samples["reason"], found["reason"])})


def _by_name(found: pa.Table, tree: Tree) -> pa.Table:
    """A path from another machine still finds its image, if only one has that name."""
    folders = folders_of(found["key"])
    # Where others are found in its folder, the path is right and the file is missing.
    astray = pc.invert(pc.is_in(folders, folders.filter(found["uri"].is_valid().combine_chunks())))
    lost = np.flatnonzero(
        np.asarray(pc.and_(astray, pc.is_in(found["reason"], pa.array([MISSING, ESCAPES]))))
    )
    if not len(lost) or isinstance(tree, WebTree):
        return found
    images = tree.keys.filter(pc.match_substring_regex(tree.keys, IMAGE_NAME, ignore_case=True))
    places = np.array(match_names(found["key"].to_pylist(), images.to_pylist()))[lost]
    matched = tree.find(images.take(places[places >= 0]))
    matched = with_columns(matched, {"key": found["key"].take(lost[places >= 0])})
    order = np.arange(len(found))
    order[lost[places >= 0]] = len(found) + np.arange(len(matched))
    found = pa.concat_tables([found, matched]).take(order)
    reasons = replace(found["reason"], lost[places == AMBIGUOUS], SEVERAL_FIT)
    return with_columns(found, {"reason": reasons})


def _image_folder(tree: Tree, keys: pa.ChunkedArray) -> Tree:
    """The tree or, when the images aren't there, the sub-folder that has them, as val2017.zip's does."""
    probes = keys.take(list(range(0, len(keys), len(keys) // _PROBES + 1))) if len(keys) else keys
    if (
        isinstance(tree, WebTree)
        or not len(keys)
        or (found := tree.find(probes))["uri"].null_count < len(probes)
    ):
        return tree
    folders: Counter[str] = Counter()
    for key in found["key"].to_pylist():
        holders = tree.files["key"].filter(pc.ends_with(tree.files["key"], f"/{key}"))
        folders.update(sorted(holder[: -len(key) - 1] for holder in holders.to_pylist()))
    ranked = folders.most_common(2)
    if len(ranked) == 2 and ranked[0][1] == ranked[1][1]:
        raise InputError(
            f"{tree.source} has the images in both {ranked[0][0]} and {ranked[1][0]}; name one as uri."
        )
    return tree.under(ranked[0][0]) if ranked else tree
