"""The sample table. It has a row for everything that was listed, and each stage adds its columns."""

import hashlib
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardmill.store.segments import SPAN

TRAIN = "train"
# The split of the samples that `audit.avoid` lists: compared against, and never written.
AVOID = "avoid"
STATUSES = (
    *("kept", "failed", "filtered"),
    *("duplicate", "leak", "mislabeled", "outlier", "lookalike", "miscaptioned"),
    "unselected",
)
# The user's own columns travel under this prefix, so that no name of theirs can meet one of ours.
USER_PREFIX = "user."

_TEXTS = pa.list_(pa.string())
BAD_CAPTION = pa.struct([("text", pa.string()), ("score", pa.float32()), ("reason", pa.string())])

LISTED = pa.schema(
    [
        ("id", pa.string()),
        ("source", pa.string()),  # the path, URL or key to show, without secrets
        ("source_name", pa.string()),
        ("key", pa.string()),  # relative to its source
        ("position", pa.int64()),  # the row number in its source
        ("split", pa.string()),
        ("label", pa.string()),  # null when unlabelled, or when there are several
        ("labels", _TEXTS),  # every class in the picture, for multi-label data
        ("captions", _TEXTS),
        ("tokens", pa.list_(_TEXTS)),  # each caption's words, where the source has them
        ("group", pa.string()),
        ("source_id", pa.int64()),  # the source's own number for the image, such as COCO's
        ("source_split", pa.string()),  # the source's own word, such as restval
        ("drawn_width", pa.int32()),  # the frame that the objects were drawn in
        ("drawn_height", pa.int32()),
        ("uri", pa.string()),  # uri, offset and length: a store.locators.Locator, or a URL to download
        ("offset", pa.int64()),
        ("length", pa.int64()),
        ("stamp", pa.string()),  # changes whenever the bytes at the location may have
        ("status", pa.string()),  # kept, until a stage says otherwise
        ("reason", pa.string()),
    ]
)

# Null for a failed sample. Ingest also points the locator of a downloaded sample at its pack.
INGESTED = pa.schema(
    [
        ("sha256", pa.string()),
        ("bytes", pa.int64()),
        ("width", pa.int32()),  # as displayed
        ("height", pa.int32()),
        ("format", pa.string()),  # by content, in lower case: jpeg, png, webp and so on
        ("orientation", pa.int8()),  # EXIF's 1 to 8
        ("plain", pa.bool_()),  # whether an ordinary reader shows these bytes as the decoder does
        ("depth", pa.string()),  # null for 8 bits, else the type of its values, such as uint16
        ("black_level", pa.float64()),  # the values of a deep image that are shown as 0 and 255
        ("white_level", pa.float64()),
        ("mask_source", pa.string()),
        ("mask_sha256", pa.string()),  # null without a mask
        ("mask_orientation", pa.int8()),  # its image's, if the mask was drawn on the stored pixels
        ("sharpness", pa.float32()),
        ("contrast", pa.float32()),
        ("segment", pa.string()),  # where the two thumbnails are
        ("gray", SPAN),
        ("preview", SPAN),
        ("image", pa.int32()),  # the number of its SHA-256 among the distinct ones, in table order
    ]
)

# The audit also sets status and reason.
AUDITED = pa.schema(
    [
        ("flags", _TEXTS),
        ("duplicate_of", pa.string()),
        ("duplicate_score", pa.float32()),
        ("label_score", pa.float32()),
        ("suggested_label", pa.string()),
        ("suggested_confidence", pa.float32()),
        ("outlier_score", pa.float32()),
        ("caption_score", pa.float32()),  # of its most suspect caption
        ("caption_scores", pa.list_(pa.float32())),  # one for each of `captions`
        ("bad_captions", pa.list_(BAD_CAPTION)),  # whether they were dropped or only flagged
    ]
)

# Select also sets status, reason and, for a decision to relabel, label and labels.
SELECTED = pa.schema(
    [
        ("repeat", pa.int32()),  # how often the sample is written: 0 unless kept
        ("decision", pa.string()),  # a reviewer's: keep, drop or relabel
        ("cluster", pa.int32()),  # where clusters stood in for classes
    ]
)

COLUMNS = pa.unify_schemas([LISTED, INGESTED, AUDITED, SELECTED])

# `image` stays last: in a samples.parquet of any release, the columns after it are the user's.
PUBLISHED = (
    *("id", "source", "sha256", "split", "label", "width", "height", "status", "reason"),
    *AUDITED.names,
    *("source_name", "position", "labels", "captions", "group", "repeat", "decision", "cluster"),
    *("black_level", "white_level", "mask_source", "mask_sha256", "image"),
)

OBJECTS = pa.schema(
    [
        ("id", pa.string()),  # the sample's
        ("object_id", pa.int64()),
        ("label", pa.string()),
        ("bbox", pa.list_(pa.float64())),  # x, y, width, height
        ("area", pa.float64()),
        ("iscrowd", pa.bool_()),
        ("difficult", pa.bool_()),
        ("polygons", pa.list_(pa.list_(pa.float64()))),
        ("rle", pa.string()),  # COCO's compressed counts, at the picture's size
        ("keypoints", pa.list_(pa.float64())),  # x, y, visibility, repeated
    ]
)


def sample_ids(source_name: str, keys: Iterable[str]) -> pa.Array:
    """Ids from the source's name and each relative key: never from its root, content or position."""
    prefix = f"{source_name}\0"
    return pa.array(
        (hashlib.blake2b((prefix + key).encode(), digest_size=12).hexdigest() for key in keys), pa.string()
    )


def conform(table: pa.Table, schema: pa.Schema) -> pa.Table:
    """The table with all of the schema's columns, typed and first. Missing ones are null."""
    columns = {
        field.name: table[field.name].cast(field.type)
        if field.name in table.column_names
        else pa.nulls(len(table), field.type)
        for field in schema
    }
    return pa.table(columns | {name: table[name] for name in table.column_names if name not in columns})


def with_columns(table: pa.Table, columns: Mapping[str, Any]) -> pa.Table:
    """The table with these columns replaced or added."""
    return pa.table(dict(zip(table.column_names, table.columns, strict=True)) | dict(columns))


def with_whole_labels(table: pa.Table) -> pa.Table:
    """Where some samples have `labels`, a sample with only a `label` lists it there too."""
    if table["labels"].null_count == len(table):
        return table
    offsets = np.arange(len(table) + 1, dtype=np.int32)
    sole = pa.ListArray.from_arrays(offsets, table["label"].combine_chunks()).cast(table["labels"].type)
    lacking = pc.and_(table["labels"].is_null(), table["label"].is_valid())
    return with_columns(table, {"labels": pc.if_else(lacking, sole, table["labels"])})


def user_columns(table: pa.Table, taken: Iterable[str] = ()) -> dict[str, str]:
    """The name that each of the user's columns is published under, by its name in the table."""
    used = {*PUBLISHED, *taken}
    theirs = [name.removeprefix(USER_PREFIX) for name in table.column_names if name.startswith(USER_PREFIX)]
    published: dict[str, str] = {}
    for own in theirs:
        name = own
        while name in used or (name != own and name in theirs):
            name = f"user_{name}"
        used.add(name)
        published[USER_PREFIX + own] = name
    return published


def published_table(table: pa.Table) -> pa.Table:
    """The columns of samples.parquet. Those of a stage that has not run are null."""
    theirs = user_columns(table)
    table = conform(table, pa.schema(map(COLUMNS.field, PUBLISHED)))
    return table.select([*PUBLISHED, *theirs]).rename_columns([*PUBLISHED, *theirs.values()])


def from_published(table: pa.Table) -> pa.Table:
    """A whole samples.parquet of any release as a sample table, with null for what it lacks."""
    ours = table.column_names.index("image") + 1
    theirs = [USER_PREFIX + name for name in table.column_names[ours:]]
    return conform(table.rename_columns([*table.column_names[:ours], *theirs]), COLUMNS)
