"""What the page shows of each sample, in a bounded number of bytes."""

import base64
import io
from collections.abc import Iterable
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from markupsafe import Markup
from PIL import Image

from shardmill.report.inputs import Previews
from shardmill.report.user_columns import value_text
from shardmill.samples.rows import pick
from shardmill.samples.schema import user_columns
from shardmill.store.files import redact

# With the limits on each section's samples, this holds any page under 15 MB.
_PREVIEW_BYTES = 4500
_SHOWN = [
    *("id", "source", "key", "split", "label", "labels", "captions", "width", "height", "status", "reason"),
    *("flags", "duplicate_score", "label_score", "suggested_label", "outlier_score", "decision"),
    *("suggested_confidence", "caption_score", "bad_captions"),
]
_USER_COLUMNS = 4


def read_cards(samples: pa.Table, rows: Iterable[int], previews: Previews) -> dict[int, dict[str, Any]]:
    """The fields of these rows, each with a `picture` unless it failed, from one read of previews."""
    distinct = sorted(set(rows))
    table = pick(samples, np.array(distinct, np.int64))
    # Steps add their columns last.
    theirs = dict(list(user_columns(samples).items())[-_USER_COLUMNS:])
    cards = table.select([*_SHOWN, *theirs]).to_pylist()
    for card, preview in zip(cards, previews_or_none(table, previews), strict=True):
        card["picture"] = preview and _data_url(preview)
        card["columns"] = {
            name: redact(value_text(card[column])[:1000])
            for column, name in theirs.items()
            if card[column] not in (None, "")
        }
        card["name"] = card["key"] or card["source"] or card["id"]
        card["shown_label"] = card["label"] or ", ".join(card["labels"] or [])
    return dict(zip(distinct, cards, strict=True))


def previews_or_none(table: pa.Table, previews: Previews) -> list[bytes | None]:
    """A sample that failed has no preview."""
    has_one = pc.and_(pc.is_valid(table["sha256"]), pc.not_equal(table["status"], "failed"))
    pictured = table.filter(has_one)
    read = iter(previews(pictured) if len(pictured) else ())
    return [next(read) if wanted else None for wanted in has_one.to_pylist()]


def _data_url(jpeg: bytes) -> Markup:
    if len(jpeg) > _PREVIEW_BYTES:
        picture = Image.open(io.BytesIO(jpeg))
        side = max(picture.size)
        while len(jpeg) > _PREVIEW_BYTES:
            picture.thumbnail((side, side))
            smaller = io.BytesIO()
            picture.save(smaller, "JPEG", quality=60, optimize=True)
            jpeg, side = smaller.getvalue(), side * 4 // 5
    return Markup("data:image/jpeg;base64," + base64.b64encode(jpeg).decode())
