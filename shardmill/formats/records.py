"""The JSON record that travels with each image.

Hugging Face's tar reader takes its schema from the first five samples. So every record of an output has the
same fields with the same types: no null and no empty list, and whatever would need them is text.
"""

import base64
import json
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from shardmill.samples.schema import USER_PREFIX, user_columns

# A user's column with one of these names gets a prefix.
OUR_FIELDS = ("key", "file", "format", "objects", "caption", "features")


def _our_fields(masks: bool) -> tuple[str, ...]:
    return (*OUR_FIELDS, "mask") if masks else OUR_FIELDS


def record_layout(samples: pa.Table, has_objects: bool) -> dict[str, Any]:
    """What all the records of an output hold, as JSON."""
    masks = "mask_sha256" in samples.column_names and samples["mask_sha256"].null_count < len(samples)
    theirs = user_columns(samples, _our_fields(masks))
    return {
        "labelled": samples["label"].null_count < len(samples),
        "lists": [
            name for name in ("labels", "captions") if pc.max(pc.list_value_length(samples[name])).as_py()
        ],
        "group": samples["group"].null_count < len(samples),
        "objects": has_objects,
        "masks": masks,
        # Pairs, since the order of a JSON object's keys may not survive the way to a task.
        "columns": [[column, name, _is_json_scalar(samples[column])] for column, name in theirs.items()],
    }


def published_layout(samples: pa.Table, has_objects: bool) -> dict[str, Any]:
    """The layout of an output whose samples were read back, though a later release may reserve more names."""
    layout = record_layout(samples, has_objects)
    for entry in layout["columns"]:
        if (name := entry[0].removeprefix(USER_PREFIX)) not in _our_fields(layout["masks"]):
            entry[1] = name
    return layout


def _is_json_scalar(column: pa.ChunkedArray) -> bool:
    if column.null_count:
        return False
    if pa.types.is_floating(column.type):
        return bool(pc.all(pc.is_finite(column.cast(pa.float64()))).as_py())
    return bool(pa.types.is_integer(column.type) or pa.types.is_boolean(column.type))


def objects_by_id(objects: pa.Table) -> defaultdict[str, list[dict[str, Any]]]:
    found = defaultdict(list)
    for entry in objects.to_pylist():
        found[entry.pop("id")].append(entry)
    return found


def records(
    layout: dict[str, Any], samples: pa.Table, shapes: pa.Table, objects: pa.Table
) -> Iterator[dict[str, Any]]:
    columns = {"id": samples["id"].to_pylist(), "split": samples["split"].to_pylist()}
    columns |= {name: shapes[name].to_pylist() for name in ("width", "height", "format")}
    for name, wanted in (("label", layout["labelled"]), ("group", layout["group"])):
        if wanted:
            columns[name] = samples[name].fill_null("").to_pylist()
    for name in layout["lists"]:
        columns[name] = [texts or [""] for texts in samples[name].to_pylist()]
    if layout["objects"]:
        found = objects_by_id(objects)
        columns["objects"] = [
            _text(
                [{field: value for field, value in entry.items() if value is not None} for entry in found[id]]
            )
            for id in columns["id"]
        ]
    for column, name, native in layout["columns"]:
        values = samples[column].to_pylist()
        columns[name] = values if native else list(map(_text, values))
    return (dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True))


def _text(value: object) -> str:
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    if isinstance(value, list | dict | bool):
        return to_json(value)
    return "" if value is None else str(value)


to_json = json.JSONEncoder(separators=(",", ":"), default=_text, check_circular=False).encode
