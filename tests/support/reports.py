"""Sample tables and report inputs, made from a few fields a row."""

import pyarrow as pa

from shardmill.report import ReportInputs
from shardmill.samples.schema import COLUMNS, USER_PREFIX, with_columns
from support.pictures import encoded, picture


def sample_table(rows):
    """Row n is a kept training cat with id `s<n>` and its own image, but for the fields given."""
    full = []
    for number, row in enumerate(rows):
        status = row.get("status", "kept")
        plain = {"id": f"s{number}", "source": f"/photos/{number}.jpg", "key": f"{number}.jpg"}
        plain |= {"split": "train", "label": "cat", "status": status, "repeat": int(status == "kept")}
        if status != "failed":
            plain |= {"sha256": f"hash{number}", "image": number, "width": 64, "height": 48, "flags": []}
        full.append(plain | row)
    theirs = dict.fromkeys(name for row in full for name in row if name.startswith(USER_PREFIX))
    columns = {name: [row.get(name) for row in full] for name in theirs}
    return with_columns(pa.Table.from_pylist(full, COLUMNS), columns)


def previews(rows):
    return (encoded(picture(image)) for image in rows["image"].to_pylist())


def report_inputs(samples, **given):
    plain = {"name": "pets", "version": "v2", "classes": ["cat", "dog"], "notes": [], "previews": previews}
    absent = {"features": None, "neighbor_indices": None, "previous": None}
    return ReportInputs(samples=samples, **(plain | absent | given))
