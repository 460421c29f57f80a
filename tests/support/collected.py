"""Stores for gc's tests: real tables, packs and records, with no flow."""

import hashlib
import time

import pyarrow as pa

from shardmill.store.history import History, Record
from shardmill.store.segments import SPAN, Segments, read_records
from support.pictures import encoded, picture
from support.versions import publish

DAY = 86_400
IMAGES = [encoded(picture(number, (64, 48))) for number in range(8)]
_TEXT = pa.string()
_FOLDERS = {
    "originals/packs/1": [("key", _TEXT), ("sha256", _TEXT), ("original", SPAN), ("resized_from", _TEXT)],
    "cache/ingest/1.1": [("key", _TEXT), ("sha256", _TEXT), ("preview", SPAN)],
    f"cache/embed/{'e' * 32}": [("key", _TEXT), ("vector", SPAN)],
}


def sha256(number):
    return hashlib.sha256(IMAGES[number]).hexdigest()


def traces(number):
    """An image's original, thumbnail and vector."""
    return {"original": IMAGES[number], "preview": b"preview %d." % number, "vector": b"vector %d." % number}


def segments_of(store):
    return [Segments(store, folder, pa.schema(fields)) for folder, fields in _FOLDERS.items()]


def append(segments, rows):
    with segments.append() as writer:
        spans = [field.name for field in segments.schema if field.type == SPAN]
        rows = [row | {name: writer.add(row[name]) for name in spans if name in row} for row in rows]
        writer.commit(pa.Table.from_pylist(rows, segments.schema))
    return writer.name


def ingest(store, numbers, signature=""):
    """Store what is not stored of these images, and return the segments that hold them."""
    uses = []
    for segments in segments_of(store):
        by_url = segments.folder.startswith("originals")
        keys = [f"url {number}{signature}" if by_url else sha256(number) for number in numbers]
        found = segments.lookup(pa.array(keys))["segment"].to_pylist()
        new = [
            {"key": key, "sha256": sha256(number)} | traces(number)
            for key, number, segment in zip(keys, numbers, found, strict=True)
            if not segment
        ]
        uses += [*filter(None, found), *([append(segments, new)] if new else [])]
    return uses


def run(store, numbers, *, name="pets", uses=None, signature="", outputs=({"format": "webdataset"},)):
    """Publish a version of these images, and return its name."""
    uses = ingest(store, numbers, signature) if uses is None else uses
    samples = [{"data": IMAGES[number], "label": "cat"} for number in numbers]
    version = publish(store.url, samples, outputs, name=name).version
    History(store, name).save_record(version, Record(time.time(), uses, [], {}))
    return version


def contents(store):
    return {
        path: store.read(path)
        for folder in ("datasets", "originals", "cache", "records", "leases", "pins")
        for path in store.list(folder)
    }


def left_of(store, number):
    """Which of an image's traces are anywhere in the packs."""
    packs = b"".join(data for path, data in contents(store).items() if path.endswith(".pack"))
    return {kind for kind, data in traces(number).items() if data in packs}


def downloaded(store, *keys):
    """What a run would find for these URLs."""
    found = segments_of(store)[0].lookup(pa.array(keys))
    return list(read_records(store, found["segment"], found["original"]))
