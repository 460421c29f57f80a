"""The publish stage: the table, the graph, the report, the manifest, and last the `latest` pointer."""

import json
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardmill.errors import DamagedError
from shardmill.samples.blocks import copy_rows, row_blocks
from shardmill.samples.changes import COMPARED_COLUMNS
from shardmill.samples.pixels import read_previews
from shardmill.samples.schema import STATUSES, published_table
from shardmill.store import files
from shardmill.store.history import History, Record
from shardmill.store.publishing import Entries, describes_version
from shardmill.store.results import Result
from shardmill.store.tables import to_parquet
from shardmill.store.versions import FORMAT_VERSION, MANIFEST, NEIGHBORS, OBJECTS, REPORT, SAMPLES, Version
from shardmill.tasks.neighbors import Graphs, mapped, mapped_neighbors
from shardmill.tasks.support.caching import Run, Step, stage_task
from shardmill.tasks.support.naming import Named, Selection
from shardmill.tasks.support.table import kept
from shardmill.tasks.write import ENTRIES

_VALUES_AT_ONCE = 1 << 22


@dataclass(frozen=True)
class Provenance:
    """What the flow learnt on its way here."""

    listed_at: float
    uses: list[str]
    notes: list[str]


@dataclass(frozen=True)
class Published:
    """`is_new` says that this run made the version, or moved `latest` to it."""

    uri: str
    counts: dict[str, int]
    splits: dict[str, int]
    is_new: bool


@stage_task("publish", "publish")
def publish_version(
    run: Run,
    selection: Selection,
    graphs: Graphs | None,
    named: Named,
    outputs: list[Result],
    provenance: Provenance,
) -> Step[Published]:
    history, repairs = History(run.store, run.recipe.name), named.target.repairs
    # The record comes first, so that gc never sees a version without knowing what it needs.
    uses, listed = [*provenance.uses, f"cache/write/{named.version}"], selection.listing.summary
    history.save_record(
        named.version, Record(provenance.listed_at, uses, listed["classes"], listed["sources"])
    )
    version = history.open(named.version)
    if version is None:
        previous = history.latest()
        story = {"previous": previous if previous != named.version else None, "notes": provenance.notes}
        table, entries = _describe(run, selection, graphs, named, story)
        for output in outputs:
            entries.update(json.loads(output.read(ENTRIES)))
        if repairs is not None or not named.target.has(entries, named.target.sizes()):
            raise DamagedError(run.store.url, f"lost files of {named.target.folder} before it was published")
        version = _commit(history, named, _manifest(run, selection, named, table, entries) | story)
    elif lost := list(filter(describes_version, repairs or ())):
        _, entries = _describe(run, selection, graphs, named, version.manifest)
        # The report may compare with a version that is gone, and the table may name a folder that moved.
        if (now := version.files | {path: entries[path] for path in lost}) != version.files:
            run.store.write(f"{named.target.folder}/{MANIFEST}", _encoded(version.manifest | {"files": now}))
    moved = history.advance(named.version)
    published = Published(version.uri, version.manifest["counts"], version.manifest["splits"], moved)
    cached = repairs == {} and not moved
    notes = [f"Rebuilt {len(repairs):,} lost or damaged files of this version."] if repairs else []
    if not moved and (latest := history.latest()) != named.version:
        notes.append(f"latest stays at {latest}, which another run made from a newer listing.")
    return Step(published, cached, 0 if cached else named.kept, named.kept if cached else 0, notes=notes)


def _encoded(manifest: dict[str, Any]) -> bytes:
    return json.dumps(manifest, indent=1).encode()


def _commit(history: History, named: Named, manifest: dict[str, Any]) -> Version:
    path, content = f"{named.target.folder}/{MANIFEST}", _encoded(manifest)
    if not history.store.create(path, content):
        if theirs := history.open(named.version):
            return theirs
        history.store.write(path, content)  # what was there was damaged
    return Version(history.store.uri(named.target.folder), manifest)


def _describe(
    run: Run, selection: Selection, graphs: Graphs | None, named: Named, story: dict[str, Any]
) -> tuple[pa.Table, Entries]:
    """Store the files that describe the version. `story` has its `previous` version and its `notes`."""
    from shardmill.report import ReportInputs, render_report

    table, objects = selection.load()
    with run.store.scratch() as scratch, ExitStack() as stack:
        (scratch / SAMPLES).write_bytes(to_parquet(published_table(table)))
        if len(objects):
            (scratch / OBJECTS).write_bytes(to_parquet(objects))
        features = stack.enter_context(mapped(graphs.matrix)) if graphs else None
        graph = stack.enter_context(mapped_neighbors(graphs.graph)) if graphs else None
        if features is not None and graph is not None and selection.samples.vectors:
            attributes = selection.samples.vectors.summary["attributes"] | {
                "metric": run.recipe.neighbors.metric
            }
            _write_neighbors(scratch / NEIGHBORS, {"features": features, **graph._asdict()}, attributes)
        inputs = ReportInputs(
            name=run.recipe.name,
            version=named.version,
            samples=table,
            classes=selection.listing.summary["classes"],
            notes=story["notes"],
            features=features,
            neighbor_indices=None if graph is None else graph.indices,
            previews=lambda rows: read_previews(run.store, rows),
            previous=_previous_table(run, story["previous"]),
        )
        (scratch / REPORT).write_bytes(render_report(inputs).encode())
        return table, named.target.add(scratch)


def _previous_table(run: Run, name: str | None) -> tuple[str, pa.Table] | None:
    version = History(run.store, run.recipe.name).open(name)
    try:
        return (version.version, version.table(columns=list(COMPARED_COLUMNS))) if version else None
    except DamagedError:
        return None


def _write_neighbors(path: Path, arrays: dict[str, np.ndarray], attributes: dict[str, str]) -> None:
    from shardmill.store.hdf5 import open_hdf5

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
            dataset = file.create_dataset(name, values.shape, types[name], track_times=False)
            for part in parts if values.size else ():
                dataset[part] = copy_rows(values, part).astype(types[name])


def _manifest(
    run: Run, selection: Selection, named: Named, table: pa.Table, entries: Entries
) -> dict[str, Any]:
    recipe = files.redact_within(run.recipe.model_dump(mode="json", exclude={"compute"}))
    counts = _tally(table["status"])
    return {
        "format_version": FORMAT_VERSION,
        "name": run.recipe.name,
        "version": named.version,
        "recipe": recipe,
        **{name: selection.listing.summary[name] for name in ("classes", "categories", "sources")},
        "counts": {status: counts[status] for status in STATUSES if status in counts},
        "splits": _tally(kept(table.select(["status", "split"]))["split"]),
        "outputs": {output["format"]: output for output in recipe["outputs"]},
        "files": dict(sorted(entries.items())),
    }


def _tally(column: pa.ChunkedArray) -> dict[str, int]:
    return {row["values"]: row["counts"] for row in pc.value_counts(column).to_pylist()}
