"""A sample's image and mask, from wherever they still are. Nothing is downloaded from the web."""

import functools
import hashlib
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from shardmill.errors import DamagedError, InputError
from shardmill.images.deep import with_levels
from shardmill.images.masks import standard_mask
from shardmill.samples.codes import places
from shardmill.samples.masks import MASK_FILE
from shardmill.samples.pixels import read_source
from shardmill.store import files
from shardmill.store.history import PACKS, PACKS_FORMAT, History, history_of
from shardmill.store.locators import Locator
from shardmill.store.results import find_result
from shardmill.store.segments import SPAN, Segments, read_records
from shardmill.store.tombstones import FORGOTTEN
from shardmill.store.versions import SAMPLES, Version
from shardmill.view.lazy import once
from shardmill.view.output import Output


class Found(NamedTuple):
    """`origin` is original, output, thumbnail, or unread for a source's file that no run has seen."""

    data: bytes
    origin: str


class _Lookup(NamedTuple):
    """A table, and each sample's row in it or −1."""

    table: pa.Table
    rows: np.ndarray

    def of(self, row: int) -> pa.Table | None:
        return self.table.slice(int(self.rows[row]), 1) if self.rows[row] >= 0 else None


class _Records:
    """One column's records in a folder of the store's segments, by the samples' rows."""

    def __init__(self, history: History | None, samples: pa.Table, folder: str, column: str) -> None:
        schema = pa.schema({"key": pa.string(), "sha256": pa.string(), column: SPAN})
        self._segments = Segments(history.store, folder, schema) if history else None
        self._samples, self._column = samples, column
        self._lookup = once(self._read_lookup)

    def read(self, row: int) -> bytes | None:
        known = self._lookup
        with suppress(DamagedError):
            return self._record(row)
        # A run or a gc may have rewritten the segment since, under another name.
        if self._lookup is known:
            self._lookup = once(self._read_lookup)
        return self._record(row)

    def _record(self, row: int) -> bytes | None:
        if not (self._segments and (found := self._lookup().of(row))):
            return None
        return next(read_records(self._segments.store, *found.columns))

    def _read_lookup(self) -> _Lookup:
        assert self._segments
        rows = self._segments.rows().drop_columns("key").drop_null()
        found = places(self._samples["sha256"], rows["sha256"].combine_chunks())
        return _Lookup(rows.select(["segment", self._column]), found)


class Originals:
    """Each index is read when it is first needed."""

    def __init__(self, version: Version, samples: pa.Table, output: Output) -> None:
        self._version, self._samples, self._output = version, samples, output
        history = history_of(version)
        # An exported version has no store around it.
        self._history = history if history.store.uri(history.folder(version.version)) == version.uri else None
        self._ingested = once(self._read_ingested)
        self._downloads = _Records(self._history, samples, f"{PACKS}/{PACKS_FORMAT}", "original")
        self._thumbnails = _Records(self._history, samples, "cache/ingest", "preview")

    def image(self, row: int, side: int | None = None) -> Found | None:
        """The best copy, or the nearest one that has a longer side of `side`."""
        sample = self._sample(row, "source", "sha256", "width", "height", "black_level", "white_level")
        if sample["sha256"] is None:
            unread = was_never_read(self._sample(row, "source", "status", "reason"))
            return Found(data, "unread") if unread and (data := _read(Locator(sample["source"]))) else None
        stored = functools.cache(lambda: self._output.image(row))
        ways: list[tuple[str, Callable[[], Any]]] = [
            ("original", lambda: _if_intact(stored(), sample["sha256"])),
            ("original", lambda: _read(Locator(sample["source"]), sample["sha256"])),
            ("original", lambda: files.is_web(sample["source"]) and self._downloads.read(row)),
            ("original", lambda: self._as_ingested(row, sample["sha256"])),
            ("output", stored),
            ("thumbnail", lambda: self._thumbnails.read(row)),
        ]
        if side and self._output.side(row) >= min(side, max(sample["width"], sample["height"])):
            ways.insert(0, ways.pop(-2))
        failure = None
        for origin, read in ways:
            try:
                if data := read():
                    return Found(with_levels(data, sample["black_level"], sample["white_level"]), origin)
            except Exception as error:  # such as a bucket that is out of reach; another way may serve
                failure = error
        if failure:
            raise failure
        return None

    def mask(self, row: int) -> bytes | None:
        """As an upright grey image of its values."""
        sample = self._sample(row, "mask_source", "mask_sha256")
        if sample["mask_sha256"] is None:
            return None
        with suppress(DamagedError):
            if data := self._output.mask(row):
                return data
        locator, orientation = Locator(sample["mask_source"]), 1
        if (ingested := self._ingested()) and (found := ingested.of(row)):
            (facts,) = found.to_pylist()
            orientation = facts.get("mask_orientation") or 1
            if (file := facts.get(MASK_FILE)) and file["uri"]:
                locator = Locator(*(file[name] for name in Locator._fields))
        colors = [int(color[1:], 16) for color in self._version.manifest.get("mask_colors", [])]
        data = _read(locator, sample["mask_sha256"])
        return data and standard_mask(data, orientation, colors)

    def _sample(self, row: int, *names: str) -> dict[str, Any]:
        return {name: self._samples[name][row].as_py() for name in names}

    def _read_ingested(self) -> _Lookup | None:
        """The table that the run ingested, which alone knows where an archive's members lie."""
        record = self._history and self._history.record(self._version.version)
        for folder in record.uses if record else ():
            assert self._history
            if folder.startswith("cache/ingested/") and (found := find_result(self._history.store, folder)):
                with suppress(DamagedError):
                    columns = ["id", *Locator._fields, MASK_FILE, "mask_orientation"]
                    table = found.table(SAMPLES, columns)
                    return _Lookup(table.drop_columns("id"), places(self._samples["id"], table["id"]))
        return None

    def _as_ingested(self, row: int, sha256: str) -> bytes | None:
        if not ((ingested := self._ingested()) and (found := ingested.of(row))):
            return None
        return _read(Locator(*(found[name][0].as_py() for name in Locator._fields)), sha256)


def was_never_read(sample: dict[str, Any]) -> bool:
    """Whether a sample without a hash was merely filtered out before ingest, and its file may be shown."""
    return (
        sample["status"] == "filtered"
        and sample["reason"] != FORGOTTEN
        and not files.is_web(sample["source"])
    )


def _if_intact(data: bytes | None, sha256: str) -> bytes | None:
    return data if data and hashlib.sha256(data).hexdigest() == sha256 else None


def _read(locator: Locator, sha256: str | None = None) -> bytes | None:
    with suppress(InputError, PermissionError):
        return read_source(locator, sha256)
    return None
