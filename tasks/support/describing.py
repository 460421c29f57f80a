"""The files beside a version's manifest: its tables, its graph and its report."""

import json
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from shardmill.audit import read_decisions
from shardmill.errors import DamagedError
from shardmill.samples.blocks import copy_rows, row_blocks
from shardmill.samples.codes import numbers
from shardmill.samples.pixels import read_previews
from shardmill.samples.schema import published_table
from shardmill.samples.vectors import unit_rows
from shardmill.store.history import History
from shardmill.store.results import Result
from shardmill.store.segments import read_matrix
from shardmill.store.tables import to_parquet
from shardmill.store.versions import NEIGHBORS, OBJECTS, REPORT, SAMPLES, TEXT_SEARCH, Entries
from shardmill.tasks.support.arrays import mapped, mapped_neighbors
from shardmill.tasks.support.naming import final_table
from shardmill.tasks.support.state import Run, RunState, Written
from shardmill.tasks.support.table import VECTORS, vector_rows

_VALUES_AT_ONCE = 1 << 22


def describe(state: RunState, written: Written, story: dict[str, Any]) -> tuple[pa.Table, Entries]:
    """Store the files that describe the version. `story` has its `previous` version and its `notes`."""
    from shardmill.report import ReportInputs, render_report

    run, graphs = state.run, state.graphs
    table, objects = final_table(state, written.carried)
    previous, previous_objects = _previous_tables(run, story["previous"])
    with run.store.scratch() as scratch, ExitStack() as stack:
        (scratch / SAMPLES).write_bytes(to_parquet(published_table(table)))
        if len(objects):
            (scratch / OBJECTS).write_bytes(to_parquet(objects))
        features = stack.enter_context(mapped(graphs.matrix)) if graphs else None
        graph = stack.enter_context(mapped_neighbors(graphs.graph)) if graphs else None
        if features is not None and graph is not None and state.vectors:
            attributes = state.vectors.summary["attributes"] | {"metric": run.recipe.neighbors.metric}
            _write_neighbors(scratch / NEIGHBORS, {"features": features, **graph._asdict()}, attributes)
        if state.text_search and not (graphs and state.text_search == state.vectors):
            _write_text_search(scratch / TEXT_SEARCH, table, state.text_search)
        inputs = ReportInputs(
            name=run.recipe.name,
            version=written.version,
            samples=table,
            classes=state.listing.summary["classes"],
            notes=story["notes"],
            features=features,
            neighbor_indices=None if graph is None else graph.indices,
            previews=lambda rows: read_previews(run.store, rows),
            previous=previous,
            decisions=_decision_lines(state),
            objects=(previous_objects, objects),
        )
        (scratch / REPORT).write_bytes(render_report(inputs).encode())
        return table, written.target.add(scratch)


def _decision_lines(state: RunState) -> list[tuple[str, str, str | None, str | None]] | None:
    if not ((uri := state.run.recipe.audit.decisions) and "select" in state.trail):
        return None
    return [(line.sample, line.decision, line.label, line.reason) for line in read_decisions(uri).lines]


def _previous_tables(run: Run, name: str | None) -> tuple[tuple[str, pa.Table] | None, pa.Table | None]:
    """A version's name with its samples, and its objects."""
    if version := History(run.store, run.recipe.name).open(name):
        with suppress(DamagedError):
            objects = version.table(OBJECTS) if OBJECTS in version.files else None
            return (version.version, version.table()), objects
    return None, None


def _write_neighbors(path: Path, arrays: dict[str, np.ndarray], attributes: dict[str, str]) -> None:
    from shardmill.store.hdf5 import open_hdf5, packed_rows

    features = arrays["features"]
    parts = row_blocks(len(features), features.shape[1], _VALUES_AT_ONCE)
    # Half precision is enough for a model's vectors, but a user's own may be of any scale.
    fits_half = "spec" in attributes and all(
        np.abs(copy_rows(features, part)).max() < np.finfo(np.float16).max for part in parts
    )
    types = {"features": "f2" if fits_half else "f4", "indices": "i8", "distances": "f4"}
    with open_hdf5(path, "w") as file:
        file.attrs.update(attributes)
        for name, values in arrays.items():
            # The features are mapped by their readers, so they stay as they are.
            packing = {} if name == "features" else packed_rows(values.shape)
            dataset = file.create_dataset(name, values.shape, types[name], track_times=False, **packing)
            for part in parts if values.size else ():
                dataset[part] = copy_rows(values, part).astype(types[name])


def _write_text_search(path: Path, table: pa.Table, vectors: Result) -> None:
    """A row for each `image` of the table: of length 1, or zero for one that the audit had dropped before."""
    from shardmill.store.hdf5 import open_hdf5

    index, images = vectors.table(VECTORS).combine_chunks(), numbers(table["image"])
    rows = np.full(images.max() + 1, -1)
    rows[images[images >= 0]] = numbers(vector_rows(table, index))[images >= 0]
    width = json.loads(vectors.summary["attributes"]["resolved"])["dim"]
    with open_hdf5(path, "w") as file:
        file.attrs.update(vectors.summary["attributes"] | {"metric": "cosine"})
        features = file.create_dataset("features", (len(rows), width), "f2", track_times=False)
        for part in row_blocks(len(rows), width, _VALUES_AT_ONCE):
            block, known = np.zeros((len(rows[part]), width), np.float16), rows[part] >= 0
            if len(own := index.take(rows[part][known])):
                block[known] = unit_rows(
                    read_matrix(vectors.store, own["segment"], own["vector"], np.float32)
                )
            features[part] = block
