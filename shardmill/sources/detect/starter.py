"""A first recipe for some data, with comments that show what to change."""

import os
import re
from typing import Any, NamedTuple

from shardmill.recipe.loading import make_recipe
from shardmill.samples.schema import TRAIN
from shardmill.sources.detect.kinds import recognise, working_store
from shardmill.sources.detect.readings import flow_yaml
from shardmill.sources.listing import Listing, list_recipe
from shardmill.store import files

_PATH_OPTIONS = ("uri", "root", "annotations", "masks", "metadata")
_REST = """
# What to do with each finding: drop, flag or ignore.
audit: {duplicates: drop, leaks: drop, labels: flag, outliers: flag}

# To balance train, keep so many images of each class. With no size given, all are kept.
# select: {per_class: 100, strategy: representative}

# The model whose features find duplicates, wrong labels and outliers.
# embed: {model: facebook/dinov2-small, size: 224}

# Other formats: folder, hdf5, lmdb, huggingface, coco, yolo, captioning, cifar_bin and icgan.
outputs:
  - {format: webdataset, shard_size: 256MB}

# Where results go. By default SHARDMILL_STORE, else ./shardmill-store.
# store: s3://my-bucket/shardmill
"""


class Starter(NamedTuple):
    text: str
    kinds: list[str]
    listing: Listing


def name_for(uri: str) -> str:
    """A dataset's name, from the last part of its source's path."""
    last = files.absolute(uri).split("?")[0].rsplit("/", 1)[-1]
    last = re.sub(r"(?i)(\.(zip|tar|tgz|gz|bz2|xz|csv|tsv|txt|jsonl?|parquet|bin))+$", "", last)
    return re.sub(r"[^A-Za-z0-9._-]+", "-", last)[:100].strip("._-") or "images"


def starter_recipe(path: str, name: str, folder: str) -> Starter:
    """The text of a recipe that will lie in `folder`. The data is listed, so the recipe is known to work."""
    with working_store(files.absolute(path)) as store:
        sources = recognise(path, store)
        listing = list_recipe(make_recipe({"name": name, "sources": sources}), store, previous_classes=[])
    lines = ["# A shardmill recipe. Relative paths start at this file's folder.", f"name: {flow_yaml(name)}"]
    lines += ["", "# Where the images come from. Several sources, of any kinds, may be listed.", "sources:"]
    for source in sources:
        for place, (option, value) in enumerate(source.items()):
            shown = _relative(value, folder) if option in _PATH_OPTIONS else value
            lines.append(f"  {' ' if place else '-'} {option}: {flow_yaml(shown)}")
    if listing.classes:
        lines += ["", "# A class's index is its place here. Add new classes at the end.", "classes:"]
        lines += [f"  - {flow_yaml(label)}" for label in listing.classes]
    if listing.samples["split"].unique().to_pylist() == [TRAIN]:
        lines += ["", "# To carve shares off train. A sample keeps its split when data is added."]
        lines += ["# splits: {val: 0.1, test: 0.1}"]
    return Starter("\n".join(lines) + "\n" + _REST, sorted({source["kind"] for source in sources}), listing)


def _relative(uri: Any, folder: str) -> Any:
    if isinstance(uri, list):
        return [_relative(each, folder) for each in uri]
    return os.path.relpath(uri, folder) if f"{uri}/".startswith(f"{folder}/") else uri
