"""Sample tables and report inputs, made from a few fields a row."""

import pyarrow as pa

from shardmill.report import ReportInputs
from shardmill.samples.schema import AUDITED, INGESTED, LISTED, SELECTED
from support.pictures import encoded, picture

SCHEMA = pa.unify_schemas([LISTED, INGESTED, AUDITED, SELECTED])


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
    return pa.Table.from_pylist(full, SCHEMA)


def previews(rows):
    return (encoded(picture(image)) for image in rows["image"].to_pylist())


def report_inputs(samples, **given):
    plain = {"name": "pets", "version": "v2", "classes": ["cat", "dog"], "notes": [], "previews": previews}
    absent = {"features": None, "neighbor_indices": None, "previous": None}
    return ReportInputs(samples=samples, **(plain | absent | given))
