"""Where vectors are kept: one folder of segments for each model, preprocessing and named precision.

The folder of `precision: auto` is named for its first machine's choice. Others add rows in their own.
"""

import dataclasses
import json

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardmill import embed
from shardmill.errors import DamagedError
from shardmill.samples.features import FeatureSpec
from shardmill.store.keys import key_of, table_key
from shardmill.store.objects import Store
from shardmill.store.results import Result, find_result, save_result
from shardmill.store.segments import SPAN, Segments
from shardmill.tasks.support.caching import Outcome, save_unless_cached
from shardmill.tasks.support.state import Run
from shardmill.tasks.support.table import VECTORS

_INDEX = pa.schema(
    [("key", pa.string()), ("vector", SPAN), ("usable", pa.bool_()), ("precision", pa.string())]
)


def spec_identity(spec: FeatureSpec) -> dict[str, object]:
    """The spec without the place where its weights happen to lie."""
    return dataclasses.asdict(spec) | {"model": embed.model_identity(spec.model), "version": embed.VERSION}


def resolution_folder(spec: FeatureSpec) -> str:
    return f"cache/resolved/{key_of(spec_identity(spec))}"


def stored_resolution(store: Store, spec: FeatureSpec) -> embed.Resolved | None:
    found = find_result(store, resolution_folder(spec))
    return embed.Resolved(**found.summary) if found else None


def save_resolution(store: Store, spec: FeatureSpec, resolved: embed.Resolved) -> None:
    save_result(store, resolution_folder(spec), {}, dataclasses.asdict(resolved))


def model_segments(
    store: Store, spec: FeatureSpec, resolved: embed.Resolved, images: pa.Table
) -> list[tuple[Segments, np.ndarray]]:
    """Where these images' vectors belong, with the rows of each place. Each pair of levels has its own."""
    space, places = spec_identity(spec) | dataclasses.asdict(resolved), []
    black, white = (np.asarray(images[name]) for name in ("black_level", "white_level"))
    if (plain := np.isnan(white)).any() or not len(images):
        places.append((segments_of(store, key_of(space)), np.flatnonzero(plain)))
    for levels in np.unique(np.stack([black[~plain], white[~plain]], axis=1), axis=0).tolist():
        rows = np.flatnonzero((black == levels[0]) & (white == levels[1]))
        places.append((segments_of(store, key_of(space, levels)), rows))
    return places


def look_up(places: list[tuple[Segments, np.ndarray]], hashes: pa.ChunkedArray) -> pa.Table:
    if len(places) == 1:
        return places[0][0].lookup(hashes)
    found = pa.concat_tables(segments.lookup(hashes.take(rows)) for segments, rows in places)
    return found.take(np.argsort(np.concatenate([rows for _, rows in places])))


def segments_of(store: Store, space: str) -> Segments:
    return Segments(store, f"cache/embed/{space}", _INDEX)


def append_vectors(
    segments: Segments, hashes: pa.ChunkedArray, matrix: np.ndarray, precision: str | None = None
) -> None:
    matrix = np.ascontiguousarray(matrix, np.float32)
    usable = np.isfinite(matrix).all(axis=1) & matrix.any(axis=1)
    with segments.append() as writer:
        spans = pa.array([writer.add(row.tobytes()) for row in matrix], SPAN)
        precisions = pa.repeat(precision, len(spans))
        writer.commit(pa.table({"key": hashes, "vector": spans, "usable": usable, "precision": precisions}))


def index_vectors(
    run: Run,
    places: list[tuple[Segments, np.ndarray]],
    hashes: pa.ChunkedArray,
    model: tuple[FeatureSpec, embed.Resolved] | None = None,
) -> Outcome[Result]:
    """Store where each usable vector is. The summary's `content` is a key for their values, in order."""
    found = look_up(places, hashes)
    if found["key"].null_count:
        raise DamagedError(run.store.url, "lost vectors during the run")
    uses = pc.unique(found["segment"]).drop_null().to_pylist()
    attributes, notes = _described(*model, found["precision"]) if model else ({}, [])
    found = found.filter(found["usable"]).rename_columns({"key": "sha256"})
    found = found.drop_columns(["usable", "precision"])
    values = pa.table({"sha256": found["sha256"], "crc": pc.struct_field(found["vector"], "crc")})
    summary = {
        "content": key_of(*(segments.folder for segments, _ in places), table_key(values)),
        "attributes": {name: json.dumps(value) for name, value in attributes.items()},
    }
    stored = save_unless_cached(
        run, f"vectors/{key_of(table_key(found), summary)}", {VECTORS: found}, summary
    )
    return dataclasses.replace(stored, uses=[*stored.uses, *uses], notes=notes)


def _described(
    spec: FeatureSpec, first: embed.Resolved, precisions: pa.ChunkedArray
) -> tuple[dict[str, object], list[str]]:
    """The vectors' attributes, which name the commonest precision, and a note if there are several."""
    counts = precisions.fill_null(first.precision).value_counts().to_pylist()
    counts.sort(key=lambda each: (-each["counts"], each["values"]))
    resolved = dataclasses.replace(first, precision=counts[0]["values"]) if counts else first
    shares = " and ".join(f"{each['counts']:,} in {each['values']}" for each in counts)
    notes = [f"The vectors come from more than one kind of machine: {shares}."] if len(counts) > 1 else []
    return {"spec": dataclasses.asdict(spec), "resolved": dataclasses.asdict(resolved)}, notes
