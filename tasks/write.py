"""The write stage: for each output, plan its parts, write them, and finish it."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa

from shardmill.cores import core_count
from shardmill.errors import DamagedError
from shardmill.formats import writer_class
from shardmill.formats.base import Dataset, Rows, Writer
from shardmill.guard import check_failures, check_something_is_left
from shardmill.knn import search
from shardmill.preflight.needs import carried_specs, output_specs
from shardmill.recipe.outputs import Output
from shardmill.samples.objects import objects_by_rows
from shardmill.samples.pixels import read_images, read_masks
from shardmill.samples.schema import with_columns
from shardmill.store.history import History
from shardmill.store.publishing import Target
from shardmill.store.results import MARKER, Result, find_result, save_result
from shardmill.store.segments import read_matrix
from shardmill.store.versions import OBJECTS, SAMPLES
from shardmill.tasks.embed import get_vectors
from shardmill.tasks.execution.executor import Executor
from shardmill.tasks.execution.meters import meter
from shardmill.tasks.execution.progress import Work
from shardmill.tasks.execution.retries import part_task
from shardmill.tasks.support.caching import (
    Outcome,
)
from shardmill.tasks.support.guarding import check_losses
from shardmill.tasks.support.naming import Carried, final_table, name_version
from shardmill.tasks.support.public import advance, stage_task
from shardmill.tasks.support.samples import Samples
from shardmill.tasks.support.stages import stage
from shardmill.tasks.support.state import Run, RunState, Written
from shardmill.tasks.support.table import VECTORS, kept, vector_rows

ENTRIES = "entries.json"
_WRITTEN = "written.parquet"
_DETAILS = "details.json"


@dataclass(frozen=True)
class ShardPart:
    """`inputs` is what a task needs to write the part. It is None when an earlier run wrote it."""

    name: str
    folder: str
    size: int
    inputs: Result | None

    def __str__(self) -> str:
        return self.name


def _writer(run: Run, output: Output, listing: Result) -> Writer[Any]:
    listed = listing.summary
    dataset = Dataset(run.recipe.name, listed["classes"], listed["categories"], listed["objects"] > 0)
    return writer_class(output.format)(output, dataset)


def _cache_folder(run: Run, written: Written, output: Output) -> str:
    return f"{History(run.store, run.recipe.name).parts_folder(written.version)}/{output.format}"


@stage_task("write")
def write(samples: Samples) -> Samples:
    """Write the outputs into the version's folder, unless too much of the latest version is lost."""
    return Samples(advance("write", samples))


@stage("write")
def _write(state: RunState, executor: Executor) -> RunState:
    state.require("ingest", "tasks.write")
    carried = _carried_vectors(state, executor)
    table, objects = final_table(state, carried)
    check_failures(table, state.listing.summary["sources"], state.run.recipe)
    check_something_is_left(table)
    written = name_version(state, carried, table, objects)
    executor.ledger.remember([], check_losses(state, table, objects, written.version))
    repairs, outputs = written.target.repairs, []
    if state.run.dry:
        executor.ledger.count("write", **{"reused" if repairs == {} else "computed": written.kept})
        return replace(state, written=written)
    table = kept(table).combine_chunks()
    for output in state.run.recipe.outputs:
        if repairs is None or any(path.startswith(f"{output.format}/") for path in repairs):
            outputs.append(_write_output(executor, state, written, output, table, objects))
        else:
            executor.take(Outcome(None, cached=True, reused=written.kept))
    return replace(state, written=replace(written, outputs=outputs))


def _carried_vectors(state: RunState, executor: Executor) -> Carried:
    """The vectors of each spec that an output declares."""
    recipe, carried = state.run.recipe, []
    specs = carried_specs(recipe)
    if recipe.embedding.spec in specs:
        state.require("embed", "An output with features")
    if set(specs) - {recipe.embedding.spec}:
        # Refuse samples that an output can't hold, before hours go into that output's own features.
        table = final_table(state, [])[0]
        check_something_is_left(table)
        for output in recipe.outputs:
            _writer(state.run, output, state.listing).plan(kept(table))
    with executor.counting_as("embed"):
        for spec in specs:
            main = state.vectors if spec == recipe.embedding.spec else None
            carried.append((spec, main or get_vectors(executor, state.table, spec)[0]))
    return carried


def _write_output(
    executor: Executor, state: RunState, written: Written, output: Output, table: pa.Table, objects: pa.Table
) -> Result:
    run, listing = executor.run, state.listing
    parts = _plan(run, listing, written, output, table, objects)
    unwritten = [part for part in parts if part.inputs]
    executor.take(Outcome(None, reused=sum(part.size for part in parts if not part.inputs)))
    shared: dict[str, Any] = {"listing": listing, "target": written.target, "output": output}
    shared["colors"] = state.table.base.summary.get("mask_colors", [])
    executor.map(
        write_part,
        [shared | {"part": part, "inputs": part.inputs} for part in unwritten],
        run.recipe.compute.workers or min(core_count(), 16),
        Work(f"write {output.format}", sum(part.size for part in unwritten)),
    )
    return _finish(run, listing, written, output, parts)


def _plan(
    run: Run, listing: Result, written: Written, output: Output, table: pa.Table, objects: pa.Table
) -> list[ShardPart]:
    for name, spec in output_specs(run.recipe, output).items():
        vectors = dict(written.carried)[spec].table(VECTORS)
        vectors = vectors.take(vector_rows(table, vectors)).combine_chunks()
        table = with_columns(table, {f"{column}.{name}": vectors[column] for column in ("segment", "vector")})
    sizes, parts, objects_of = written.target.sizes(), [], objects_by_rows(objects, table)
    for number, part in enumerate(_writer(run, output, listing).plan(table)):
        folder, inputs = f"{_cache_folder(run, written, output)}/{number:06d}", None
        earlier = find_result(run.store, folder)
        if not (earlier and written.target.has(earlier.summary["files"], sizes)):
            contents = {
                SAMPLES: table.take(part.rows),
                OBJECTS: objects_of(part.rows),
                _DETAILS: json.dumps(part.details).encode(),
            }
            inputs = save_result(run.store, f"{folder}-inputs", contents)
        parts.append(ShardPart(part.name, folder, len(part.rows), inputs))
    return parts


@part_task("write {output.format}: {part}")
def write_part(
    run: Run,
    listing: Result,
    target: Target,
    output: Output,
    part: ShardPart,
    inputs: Result,
    colors: list[str],
) -> Outcome[None]:
    samples, advance = inputs.table(SAMPLES), meter().counter(str(part))

    def images() -> Iterator[bytes]:
        for data in read_images(samples):
            advance(1)
            yield data

    def vectors(name: str, rows: slice) -> np.ndarray:
        advance(0)
        return read_matrix(
            run.store, samples[f"segment.{name}"][rows], samples[f"vector.{name}"][rows], np.float32
        )

    def neighbors(matrix: np.ndarray, k: int, metric: str) -> tuple[np.ndarray, np.ndarray]:
        # The recipe's GPU may be on another pool, so only its wish for the CPU is passed on.
        return search(
            matrix, k, metric=metric, device="cpu" if run.recipe.embedding.device == "cpu" else "auto"
        )

    rows = Rows(
        samples, inputs.table(OBJECTS), images, vectors, neighbors, masks=lambda: read_masks(samples, colors)
    )
    with run.store.scratch() as scratch:
        written = _writer(run, output, listing).write(json.loads(inputs.read(_DETAILS)), rows, scratch)
        entries = target.add(scratch, f"{output.format}/")
    save_result(run.store, part.folder, {_WRITTEN: written}, {"files": entries})
    return Outcome(None, computed=part.size)


def _finish(run: Run, listing: Result, written: Written, output: Output, parts: list[ShardPart]) -> Result:
    entries, tables = {}, []
    for part in parts:
        if (result := find_result(run.store, part.folder)) is None:
            raise DamagedError(run.store.uri(f"{part.folder}/{MARKER}"), "is missing")
        entries.update(result.summary["files"])
        tables.append(result.table(_WRITTEN))
    with run.store.scratch() as scratch:
        _writer(run, output, listing).finish(tables, scratch)
        entries.update(written.target.add(scratch, f"{output.format}/"))
    folder = _cache_folder(run, written, output)
    return save_result(run.store, f"{folder}/all", {ENTRIES: json.dumps(entries).encode()})
