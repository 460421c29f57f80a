"""A new version: a published one without some samples, made from nothing but its own files."""

import functools
import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pydantic import TypeAdapter

from shardmill.errors import DamagedError
from shardmill.formats import writer_class
from shardmill.formats.base import Dataset
from shardmill.formats.index import INDEX
from shardmill.formats.removal import Removal, checked_file
from shardmill.knn import search
from shardmill.recipe.outputs import Output
from shardmill.report import ReportInputs, render_report
from shardmill.samples.codes import equals, numbers, places, tally
from shardmill.samples.schema import OBJECTS as OBJECTS_SCHEMA
from shardmill.samples.schema import STATUSES, from_published, with_columns
from shardmill.store.carrying import Donor, read_parts, save_parts, save_stamps
from shardmill.store.history import History
from shardmill.store.keys import key_of
from shardmill.store.publishing import Target
from shardmill.store.tables import to_parquet
from shardmill.store.tombstones import FORGOTTEN
from shardmill.store.versions import (
    MANIFEST,
    NEIGHBORS,
    OBJECTS,
    REPORT,
    SAMPLES,
    TEXT_SEARCH,
    Entries,
    Version,
)
from shardmill.takedown.graph import read_graph, remove_images, remove_vectors
from shardmill.takedown.pictures import previews
from shardmill.threads import thread_map

# All that a forgotten row still says. A user's column may hold a caption or the vector itself.
_REMEMBERED = ("id", "source", "source_name", "position", "split", "label", "labels")
_COPIES_AT_ONCE = 16


def write_without(history: History, old: Version, ids: list[str]) -> Version:
    """Store `old` without these samples. Neither `latest` nor `old` is touched."""
    name = key_of("forget", old.version, sorted(ids))[:16]
    target = Target(history.store, history.folder(name), None)
    if record := history.record(old.version):
        history.save_record(name, record)
    if (made := history.open(name)) and target.has(made.files, target.sizes()):
        return made

    before = old.table()
    gone = places(before["id"], ids) >= 0
    objects = old.table(OBJECTS) if OBJECTS in old.files else OBJECTS_SCHEMA.empty_table()
    entries: Entries = {}
    intact = Donor(history, old.version).stamped()
    for format in old.outputs:
        entries |= _write_output(target, old, format, from_published(before), objects, gone)
    _hand_on_parts(history, old, target, entries, intact)

    samples, notes = _blanked(before, gone), [*old.manifest.get("notes", []), _note(old, len(ids))]
    with history.store.scratch() as scratch:
        if OBJECTS in old.files:
            (scratch / OBJECTS).write_bytes(to_parquet(objects.filter(places(objects["id"], ids) < 0)))
        if NEIGHBORS in old.files:
            exact = "graph" not in old.manifest.get("recall", {})
            with checked_file(old, NEIGHBORS) as path:
                remove_images(path, scratch / NEIGHBORS, _images_of(before, gone), exact=exact)
        if TEXT_SEARCH in old.files:
            with checked_file(old, TEXT_SEARCH) as path:
                remove_vectors(path, scratch / TEXT_SEARCH, _images_of(before, gone))
        (scratch / SAMPLES).write_bytes(to_parquet(samples))
        (scratch / REPORT).write_bytes(_report(history, old, name, samples, notes, scratch).encode())
        entries |= target.add(scratch)

    counts = tally(samples["status"])
    manifest = old.manifest | {
        "version": name,
        "previous": old.version,
        "counts": {status: counts[status] for status in STATUSES if status in counts},
        "splits": tally(samples["split"].filter(equals(samples["status"], "kept"))),
        "files": dict(sorted(entries.items())),
        "notes": notes,
    }
    history.store.write(f"{target.folder}/{MANIFEST}", json.dumps(manifest, indent=1).encode())
    return Version(history.store.uri(target.folder), manifest)


def _note(old: Version, count: int) -> str:
    return f"Made from version {old.version} by shardmill forget, which took out {count:,} of its samples."


def _blanked(samples: pa.Table, gone: np.ndarray) -> pa.Table:
    rows = pa.array(np.arange(len(samples)), mask=gone)
    columns = {name: _taken(samples[name], rows) for name in samples.column_names if name not in _REMEMBERED}
    for name, value in {"status": "filtered", "reason": FORGOTTEN, "repeat": 0, "flags": []}.items():
        columns[name] = pc.if_else(gone, pa.scalar(value, samples[name].type), samples[name])
    images = numbers(columns["image"])
    closed_up = images - np.searchsorted(_images_of(samples, gone), images)
    return with_columns(samples, columns | {"image": pa.array(closed_up, pa.int32(), mask=images < 0)})


def _images_of(samples: pa.Table, gone: np.ndarray) -> np.ndarray:
    return np.unique(samples["image"].filter(gone).drop_null().to_numpy())


def _taken(column: pa.ChunkedArray, rows: pa.Array) -> pa.ChunkedArray:
    """A dictionary would keep the values that no row uses any more."""
    if pa.types.is_dictionary(column.type):
        return column.cast(column.type.value_type).take(rows).dictionary_encode()
    return column.take(rows)


def _write_output(
    target: Target, old: Version, format: str, samples: pa.Table, objects: pa.Table, gone: np.ndarray
) -> Entries:
    entries: Entries = {}

    @contextmanager
    def writing() -> Iterator[Path]:
        with target.store.scratch() as scratch:
            yield scratch
            entries.update(target.add(scratch, f"{format}/"))

    kept, dropped = equals(samples["status"], "kept"), set()
    removal = Removal(old, format, samples.filter(kept), objects, gone[kept], writing, _neighbors)
    if removal.gone.any():
        dataset = Dataset(old.name, old.classes, old.manifest["categories"], OBJECTS in old.files)
        writer = writer_class(format)(TypeAdapter(Output).validate_python(old.outputs[format]), dataset)
        dropped = writer.remove(removal)
    same = [
        path for name in removal.names if name not in dropped and (path := f"{format}/{name}") not in entries
    ]
    _copy(History(target.store, old.name), old, target, same)
    return entries | {path: old.manifest["files"][path] for path in same}


def _neighbors(matrix: np.ndarray, k: int, metric: str) -> tuple[np.ndarray, np.ndarray]:
    return search(matrix, k, metric=metric)


def _copy(history: History, old: Version, target: Target, paths: list[str]) -> None:
    """Unchecked, since damage elsewhere must not hold a takedown up. The next run and `verify` find it."""
    store, folder = history.store, history.folder(old.version)
    found, present = store.list(folder), target.found()
    store.delete(*(f"{target.folder}/{path}" for path in paths if path in present))

    def copy(path: str) -> None:
        source = f"{folder}/{path}"
        if source not in found or not store.copy(source, f"{target.folder}/{path}", found[source]):
            raise DamagedError(store.uri(source), "is missing or is being changed; run the recipe again.")

    for _ in thread_map(copy, paths, _COPIES_AT_ONCE):
        pass


def _hand_on_parts(
    history: History, old: Version, target: Target, entries: Entries, intact: set[str]
) -> None:
    """Spare the next run the parts that stayed as they were, which hold nothing of the images."""
    name, before = target.folder.rpartition("/")[2], old.files
    same = {path for path, entry in entries.items() if before.get(path) == entry}
    # Where there is an index, a part that loses a sample also loses or changes a file.
    for format in (format for format in old.outputs if f"{format}/{INDEX}" in before):
        parts = read_parts(history, old.version, format)
        save_parts(
            history,
            name,
            format,
            {key: part for key, part in parts.items() if part.files and same >= part.files.keys()},
        )
    save_stamps(history, name, target.stamps(same & intact))


def _report(
    history: History, old: Version, name: str, published: pa.Table, notes: list[str], folder: Path
) -> str:
    # A sample's key isn't published, and the end of its source is much the same.
    keys = pc.replace_substring_regex(published["source"], r"^.*/([^/]*/[^/]*)$", r"\1")
    path = folder / NEIGHBORS
    features, indices = read_graph(path) if path.exists() else (None, None)
    return render_report(
        ReportInputs(
            name=old.name,
            version=name,
            samples=with_columns(from_published(published), {"key": keys}),
            classes=old.classes,
            notes=notes,
            features=features,
            neighbor_indices=indices,
            previews=functools.partial(previews, history.store, old),
            previous=(old.version, old.table()),
        )
    )
