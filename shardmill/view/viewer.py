"""A version, and what each of the page's requests gets."""

import functools
import json
from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow as pa

from shardmill.dataset import Dataset
from shardmill.errors import InputError
from shardmill.images import ImageError, probe
from shardmill.store.versions import Version
from shardmill.view import pages, rendering
from shardmill.view.describing import Describer
from shardmill.view.featuremap import Atlas
from shardmill.view.lazy import once
from shardmill.view.originals import Found, Originals
from shardmill.view.output import Output
from shardmill.view.queries import Queries, Query, first
from shardmill.view.rendering import File
from shardmill.view.review import Review
from shardmill.view.search import Search
from shardmill.view.table import own_columns, row_of

_LARGEST_THUMBNAIL = 1024
_HTML = "text/html; charset=utf-8"


class Viewer:
    """A request names samples by their rows in the table. An answer is a File, or what JSON can hold."""

    def __init__(self, version: Version, published: pa.Table, decisions: str | None) -> None:
        dataset = Dataset(version)
        dataset.samples = published
        self.version, self.samples = version, own_columns(published)
        self.review = Review(version, self.samples, decisions)
        self._search = Search(dataset)
        self._atlas = Atlas(self.samples, version.classes, self._search)
        self._queries = Queries(published, self.review, self._search, self._atlas)
        self._describer = Describer(version, published, self.review)
        self._output = Output(version, self.samples)
        self._originals = Originals(version, self.samples, self._output)
        self._best = functools.lru_cache(4)(self._image)

        static = pages.static_files()
        front = once(lambda: pages.front_page(version, published, self.review.destination))
        overview = once(lambda: pages.overview(version, self.samples))
        self.gets: dict[str, Callable[[Query], Any]] = {
            **{name: functools.partial(lambda file, _: file, file) for name, file in static.items()},
            "": lambda _: File(front().encode(errors="replace"), _HTML),
            "overview": lambda _: {"html": overview()},
            "map": self._map,
            "rows": self._rows,
            "counts": self._queries.counts,
            "cards": self._cards,
            "boxes": lambda query: self._describer.objects(self._named_rows(query), ["label", "bbox"]),
            "sample": self._sample,
            "origin": self._origin,
            "neighbors": self._neighbors,
            "differences": self._differences,
            "picture": self._picture,
            "mask": lambda query: rendering.mask_overlay(self._mask(query), _side(query)),
            "mask-legend": lambda query: rendering.mask_legend(self._mask(query)),
            "upload": lambda query: rendering.thumbnail(self._search.uploaded(first(query, "name")), 128),
            "decisions": lambda _: self.review.refresh(),
        }
        self.posts: dict[str, Callable[[Query, bytes], Any]] = {
            "decide": self._decide,
            "undo": lambda query, _: self.review.undo(first(query, "change")),
            "upload": lambda _, body: {"name": self._search.upload(body)},
        }

    def prepare(self) -> None:
        """Do now what the first screen would wait for."""
        self._output.index()
        self._queries.counts({})

    def _rows(self, query: Query) -> File:
        """All that match, so that the page's order and selection stay as they are while it decides."""
        if "decision" in query:
            self.review.refresh()
        return File(self._queries.rows(query).astype("<i4").tobytes(), "application/octet-stream")

    def _cards(self, query: Query) -> list[dict[str, Any]]:
        rows, values = self._named_rows(query), self._queries.values(query)
        return self._located(self._describer.cards(rows, None if values is None else values[rows]))

    def _located(self, cards: list[dict[str, Any]]) -> list[dict[str, Any]]:
        """Their pictures will be asked for next."""
        self._output.locate(
            [row for card in cards for row in (card["row"], card["match"]) if row is not None]
        )
        return cards

    def _sample(self, query: Query) -> dict[str, Any]:
        row = row_of(self.samples, first(query, "id")) if "id" in query else self._named_rows(query, 1)[0]
        sample = self._describer.details(row)
        if sample["read"] and sample["width"] is None:
            try:
                sample["width"], sample["height"] = probe(self._best(row).data)[1:3]
            except (ImageError, FileNotFoundError):
                sample["read"] = False
        return sample

    def _neighbors(self, query: Query) -> list[dict[str, Any]]:
        nearest = self._search.neighbors(self._named_rows(query, 1)[0])
        return self._located(self._describer.cards(nearest, nearest.values()))

    def _map(self, _: Query) -> dict[str, Any] | None:
        if (drawn := self._atlas.drawn()) is None:
            return None
        self._output.locate(drawn.rows[drawn.pictured].tolist())
        return pages.map_section(self.version, self.samples, drawn)

    def _picture(self, query: Query) -> File:
        (row,) = self._named_rows(query, 1)
        if side := _side(query):
            return rendering.thumbnail(self._image(row, side).data, side)
        return rendering.whole(self._best(row).data)

    def _origin(self, query: Query) -> dict[str, Any]:
        found = self._best(self._named_rows(query, 1)[0])
        return {"origin": found.origin, "size": probe(found.data)[1:3]}

    def _differences(self, query: Query) -> dict[str, Any]:
        from shardmill.view.pairs import differences

        found = [self._best(row) for row in self._named_rows(query, 2)]
        return differences(*(one.data for one in found)) | {"origins": [one.origin for one in found]}

    def _image(self, row: int, side: int | None = None) -> Found:
        if (found := self._originals.image(row, side)) is None:
            raise FileNotFoundError(
                "Its picture is in no output and not in the store, and its source is gone or has changed."
            )
        return found

    def _mask(self, query: Query) -> bytes:
        if (data := self._originals.mask(self._named_rows(query, 1)[0])) is None:
            raise FileNotFoundError("Its mask is in no output, and its source is gone or has changed.")
        return data

    def _decide(self, query: Query, body: bytes) -> dict[str, Any]:
        try:
            rows = np.array(json.loads(body), np.int64).ravel()
        except (ValueError, TypeError, OverflowError, RecursionError):
            raise InputError("A decision needs a list of rows.") from None
        return self.review.decide(
            np.unique(self._checked(rows)), first(query, "decision"), first(query, "label")
        )

    def _named_rows(self, query: Query, count: int | None = None) -> list[int]:
        words = first(query, "row").split(",")
        if not all(word.isdecimal() and len(word) < 12 for word in words) or count not in (None, len(words)):
            raise InputError(f"The request needs {count or 'some'} numbers in `row`.")
        return list(self._checked(np.array(list(map(int, words)))).tolist())

    def _checked(self, rows: np.ndarray) -> np.ndarray:
        if ((rows < 0) | (rows >= len(self.samples))).any():
            raise InputError(f"This version has only {len(self.samples):,} samples.")
        return rows


def _side(query: Query) -> int | None:
    side = first(query, "side")[:9]
    return min(max(int(side), 16), _LARGEST_THUMBNAIL) if side.isdecimal() else None
