"""A shardmill dataset as a source: what its outputs wrote as plain columns gets its meaning back."""

from dataclasses import replace
from functools import partial
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from shardmill.samples.codes import whole
from shardmill.samples.masks import MASK_FILE
from shardmill.samples.schema import USER_PREFIX, with_columns
from shardmill.sources.files.entries import each
from shardmill.sources.files.trees import ArchiveTree, Tree
from shardmill.sources.readers.annotation_files import ROW_OBJECTS, Oddities, frame
from shardmill.sources.readers.coco_shapes import shapes_of
from shardmill.sources.result import Found
from shardmill.sources.tables.columns import text_lists
from shardmill.sources.tables.values import parse_json
from shardmill.store.versions import LATEST, MANIFEST, Version, open_version

_WIDTH, _HEIGHT, _LABELS, _OBJECTS = (USER_PREFIX + name for name in ("width", "height", "labels", "objects"))
_ID = f"{USER_PREFIX}id"
# The new version works these out again.
_OURS = (_WIDTH, _HEIGHT, _LABELS, _OBJECTS, f"{USER_PREFIX}format", f"{USER_PREFIX}features")


def version_in(tree: Tree, uri: str) -> Version | None:
    """The version that a dataset's or a version's folder stands for."""
    published = not isinstance(tree, ArchiveTree) and (tree.entry(MANIFEST).uri or tree.entry(LATEST).uri)
    return open_version(uri) if published else None


def restored(found: Found, version: Version) -> Found:
    samples, objects, oddities = found.samples, None, Oddities()
    if _LABELS in samples.column_names:
        samples = with_columns(samples, {"labels": text_lists(samples[_LABELS])})
    if _OBJECTS in samples.column_names:
        objects = pa.Table.from_pylist(_objects(samples, oddities), ROW_OBJECTS)
    if MASK_FILE in samples.column_names:
        # A sample that had no mask was given one that is all "ignore".
        known = version.table(columns=["id", "mask_sha256"])
        bare = pc.is_in(samples[_ID], whole(known["id"].filter(known["mask_sha256"].is_null())))
        samples = with_columns(samples, {MASK_FILE: pc.if_else(bare, None, samples[MASK_FILE])})
    return replace(
        found,
        samples=samples.drop_columns([name for name in _OURS if name in samples.column_names]),
        objects=objects,
        classes=version.classes,
        categories=version.manifest["categories"],
        notes=found.notes + oddities.notes(),
    )


def _objects(samples: pa.Table, oddities: Oddities) -> list[dict[str, Any]]:
    """They were written for the stored image. A tar holds them as JSON text, and Parquet as lists."""
    objects = []
    columns = (each(samples[name]) for name in ("source", _WIDTH, _HEIGHT, _OBJECTS))
    for row, (source, width, height, written) in enumerate(zip(*columns, strict=True)):
        for record in parse_json(written.encode(), source) if isinstance(written, str) else written or []:
            if record.get("rle"):  # checked again, as pycocotools trusts a mask's counts
                mask = {"segmentation": {"size": [height, width], "counts": record["rle"]}}
                shapes = shapes_of(mask, frame(width, height), partial(oddities.add, example=source))
                record["rle"] = shapes.get("rle")
            objects.append(record | {"row": row})
    return objects
