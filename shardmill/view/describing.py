"""What the page is told of a sample."""

import math
from collections.abc import Callable, Iterable
from itertools import zip_longest
from typing import Any

import numpy as np
import pyarrow as pa

from shardmill.report.wording import clip
from shardmill.samples.codes import equals
from shardmill.samples.objects import objects_by_rows
from shardmill.samples.rows import pick
from shardmill.samples.schema import OBJECTS as OBJECTS_SCHEMA
from shardmill.store.files import redact
from shardmill.store.versions import OBJECTS, Version
from shardmill.view.lazy import once
from shardmill.view.originals import was_never_read
from shardmill.view.review import Review
from shardmill.view.table import own_columns, rows_of

_ON_CARD = [
    *("id", "source", "split", "label", "labels", "width", "height", "status", "flags"),
    *("suggested_label", "duplicate_of", "sha256", "mask_sha256", "reason"),
]
_CAPTIONS = ("captions", "caption_scores", "bad_captions")
# These have places of their own beside the list of columns, or only point at something.
_NOT_LISTED = (*_CAPTIONS, "reason", "status", "flags", "label", "labels", "width", "height", "image")
_COPIES = 24
_LONGEST_VALUE = 2000


class Describer:
    def __init__(self, version: Version, samples: pa.Table, review: Review) -> None:
        self._version, self._samples, self._review = version, samples, review
        self._ours = own_columns(samples)
        self._objects = once(self._read_objects)

    def cards(self, rows: Iterable[int], values: Iterable[float] | None = None) -> list[dict[str, Any]]:
        """`values` are what the samples are sorted by."""
        rows, marks = list(rows), self._review.marks()
        cards: list[dict[str, Any]] = pick(self._ours.select(_ON_CARD), np.array(rows, np.int64)).to_pylist()
        matches = iter(rows_of(self._samples, [one["duplicate_of"] for one in cards if one["duplicate_of"]]))
        for row, card, value in zip(
            rows, cards, [math.nan] * len(rows) if values is None else values, strict=True
        ):
            match = next(matches) if card["duplicate_of"] else -1
            has_picture = card.pop("sha256") is not None or was_never_read(card)
            card.update(
                row=row,
                name=clip(card.pop("source").rstrip("/").rpartition("/")[2], 60),
                label=card["label"] or ", ".join(card["labels"] or []),
                suggested_label=card["suggested_label"] if card["suggested_label"] != card["label"] else None,
                flags=card["flags"] or [],
                read=has_picture,
                masked=card.pop("mask_sha256") is not None,
                decidable=bool(self._review.decidable[row]),
                match=match if match >= 0 else None,
                mark=(mark := marks.get(row)) and mark._asdict(),
                value=float(value) if math.isfinite(value) else None,
            )
            del card["labels"]
        return cards

    def details(self, row: int) -> dict[str, Any]:
        """Its card, and all else that the version says of it. `copies` name it as their match."""
        (card,), samples = self.cards([row]), self._samples
        copies = np.flatnonzero(equals(samples["duplicate_of"], card["id"]))
        cells = ((name, samples[name][row]) for name in samples.column_names if name not in _NOT_LISTED)
        return card | {
            "captions": self._captions(row),
            "columns": [(name, _text(cell)) for name, cell in cells if cell.is_valid],
            "copies": self.cards(copies[:_COPIES].tolist()),
            "embedded": samples["image"][row].is_valid,
            "copy_count": len(copies),
            "objects": self.objects([row], OBJECTS_SCHEMA.names[2:])[0],
        }

    def objects(self, rows: list[int], columns: list[str]) -> list[list[dict[str, Any]]]:
        """For each sample, in the pixels of its original."""
        ids = [self._samples["id"][row].as_py() for row in rows]
        found: dict[str, list[dict[str, Any]]] = {id: [] for id in ids}
        for one in self._objects()(np.array(rows, np.int64)).select(["id", *columns]).to_pylist():
            found[one.pop("id")].append(one)
        return [found[id] for id in ids]

    def _captions(self, row: int) -> list[dict[str, Any]]:
        """Its own, then those that the audit dropped."""
        texts, scores, bad = (self._ours[name][row].as_py() or [] for name in _CAPTIONS)
        own = [(text, score, False) for text, score in zip_longest(texts, scores[: len(texts)])]
        gone = [(one["text"], one["score"], True) for one in bad if one["text"] not in texts]
        return [
            {
                "text": text,
                "score": score if score is not None and math.isfinite(score) else None,
                "dropped": dropped,
            }
            for text, score, dropped in own + gone
        ]

    def _read_objects(self) -> Callable[[np.ndarray], pa.Table]:
        listed = OBJECTS in self._version.manifest["files"]
        return objects_by_rows(
            self._version.table(OBJECTS) if listed else OBJECTS_SCHEMA.empty_table(), self._samples
        )


def _text(cell: pa.Scalar) -> str:
    if pa.types.is_floating(cell.type):
        return f"{cell.as_py():.6g}"
    # Python's own types hold neither nanoseconds nor every year.
    value = cell.cast(pa.string()) if pa.types.is_temporal(cell.type) else cell
    return clip(redact(str(value.as_py())[: 2 * _LONGEST_VALUE]), _LONGEST_VALUE)
