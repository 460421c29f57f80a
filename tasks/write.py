"""The write stage: for each output, plan its parts, take over or write each of them, and finish it."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa

from shardmill import ingest
from shardmill.cores import core_count
from shardmill.errors import DamagedError
from shardmill.formats import writer_class
from shardmill.formats.base import Dataset, Part, Rows, Writer
from shardmill.formats.general import GeneralWriter
from shardmill.formats.reuse import earlier_layout, layout_key, part_inputs, part_key
from shardmill.guard import check_failures, check_something_is_left
from shardmill.preflight.needs import carried_specs, output_specs
from shardmill.recipe.outputs import ImageOutput, Output
from shardmill.samples.codes import some
from shardmill.samples.objects import objects_by_rows
from shardmill.samples.pixels import read_images, read_masks
from shardmill.samples.schema import with_columns
from shardmill.store.carrying import FINISH, WrittenPart, read_parts, save_parts, save_stamps
from shardmill.store.history import History
from shardmill.store.objects import Store
from shardmill.store.publishing import Target
from shardmill.store.results import MARKER, Result, find_result, save_result
from shardmill.store.segments import read_matrix
from shardmill.store.tables import from_parquet
from shardmill.store.versions import OBJECTS, SAMPLES
from shardmill.tasks.embed import get_vectors
from shardmill.tasks.execution.executor import Executor
from shardmill.tasks.execution.meters import meter
from shardmill.tasks.execution.progress import Work
from shardmill.tasks.execution.retries import part_task
from shardmill.tasks.output_graphs import output_graphs
from shardmill.tasks.support.caching import Outcome
from shardmill.tasks.support.dry_runs import about_written
from shardmill.tasks.support.graphs import read_graph
from shardmill.tasks.support.guarding import check_losses
from shardmill.tasks.support.naming import Carried, final_table, name_version
from shardmill.tasks.support.public import advance, stage_task
from shardmill.tasks.support.samples import Samples
from shardmill.tasks.support.stages import stage
from shardmill.tasks.support.state import Run, RunState, Written
from shardmill.tasks.support.table import VECTORS, kept, vector_rows
from shardmill.threads import thread_map

_CARRIED = "carried"
_WRITTEN = "written.parquet"
_DETAILS = "details.json"


@dataclass(frozen=True)
class ShardPart:
    """`folder` is where its task says what it wrote."""

    name: str
    folder: str
    size: int

    def __str__(self) -> str:
        return self.name


def _writer(run: Run, output: Output, listing: Result) -> Writer[Any]:
    listed = listing.summary
    dataset = Dataset(run.recipe.name, listed["classes"], listed["categories"], listed["objects"] > 0)
    return writer_class(output.format)(output, dataset)


def _history(run: Run) -> History:
    return History(run.store, run.recipe.name)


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
    samples = kept(table).combine_chunks()
    plans = _appended_plans(state, samples)
    written = name_version(
        state, carried, table, objects, [layout_key(own, samples) for own in plans.values()]
    )
    executor.ledger.remember([], check_losses(state, table, objects, written.version))
    target, outputs = written.target, []
    stamps: dict[str, str] = {}
    # None: all of its files are to be written.
    repairs = None if target.refresh else target.repairs
    if state.run.dry:
        count = 0 if repairs == {} else about_written(state, written.kept)
        executor.ledger.count("write", computed=count, reused=written.kept - count)
        return replace(state, written=written)
    for output in state.run.recipe.outputs:
        if repairs is None or any(path.startswith(f"{output.format}/") for path in repairs):
            plan = plans.get(output.format)
            parts, own = _write_output(executor, state, written, output, plan, (samples, objects))
            outputs.append(parts)
            stamps |= own
        else:
            executor.take(Outcome(None, cached=True, reused=written.kept))
    if repairs is None:
        save_stamps(_history(state.run), written.version, stamps)
    if target.donor and (damaged := target.donor.damaged()):
        note = (
            f"Version {target.donor.version} has lost or changed files, so this one took them from the "
            f"sources: {some(damaged, 3)}."
        )
        executor.ledger.remember([], [note])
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


def _appended_plans(state: RunState, table: pa.Table) -> dict[str, list[Part]]:
    """The parts of each output that appends, by format. They follow from the latest version's."""
    run = state.run
    plans: dict[str, list[Part]] = {}
    for output in run.recipe.outputs:
        if isinstance(output, ImageOutput) and output.append:
            writer = _writer(run, output, state.listing)
            assert isinstance(writer, GeneralWriter)
            plans[output.format] = writer.plan(table, earlier_layout(_history(run), output))
    return plans


def _write_output(
    executor: Executor,
    state: RunState,
    written: Written,
    output: Output,
    plan: list[Part] | None,
    tables: tuple[pa.Table, pa.Table],
) -> tuple[Result, dict[str, str]]:
    """Returns the output's parts, and the stamps of the files that it wrote or checked."""
    run, target, (table, objects) = executor.run, written.target, tables
    writer, colors = _writer(run, output, state.listing), state.table.base.summary.get("mask_colors", [])
    for name, spec in output_specs(run.recipe, output).items():
        vectors = dict(written.carried)[spec].table(VECTORS)
        vectors = vectors.take(vector_rows(table, vectors)).combine_chunks()
        table = with_columns(table, {f"{column}.{name}": vectors[column] for column in ("segment", "vector")})
    inputs, objects_of = part_inputs(table), objects_by_rows(objects, table)
    parts = {
        part_key(writer, part, inputs.take(part.rows), objects_of(part.rows), colors, ingest.VERSION): part
        for part in plan or writer.plan(table)
    }
    folder = f"{_history(run).parts_folder(written.version)}/{output.format}"
    folders = {key: f"{folder}/{number:06d}" for number, key in enumerate(parts)}
    done = {} if target.refresh else _resumed(target, folder, folders)
    taken = _taken_over(run, written, output, parts.keys() - done.keys())
    stamps = target.stamps({name for part in taken.values() for name in part.files})
    done |= taken
    executor.take(Outcome(None, reused=sum(len(parts[key].rows) for key in done)))

    missing, tasks, declared = [key for key in parts if key not in done], [], []
    for key in missing:
        rows, details = parts[key].rows, json.dumps(parts[key].details).encode()
        contents = {SAMPLES: table.take(rows), OBJECTS: objects_of(rows), _DETAILS: details}
        stored = save_result(run.store, f"{folders[key]}-inputs", contents)
        tasks.append({"part": ShardPart(parts[key].name, folders[key], len(rows)), "inputs": stored})
        declared.append((writer.graph(parts[key].details), stored))
    graphs = output_graphs(executor, state, declared)
    shared = {"listing": state.listing, "target": target, "output": output, "colors": colors}
    executor.map(
        write_part,
        [shared | task | {"graph": graph} for task, graph in zip(tasks, graphs, strict=True)],
        run.recipe.compute.workers or min(core_count(), 16),
        Work(f"write {output.format}", sum(len(parts[key].rows) for key in missing)),
    )
    made = _stored_parts(run.store, {key: folders[key] for key in missing})
    if lost := [key for key in missing if key not in made]:
        raise DamagedError(run.store.uri(f"{folders[lost[0]]}/{MARKER}"), "is missing")
    done |= made
    with run.store.scratch() as scratch:
        writer.finish([from_parquet(done[key].table) for key in parts], scratch)
        made[FINISH] = WrittenPart(target.add(scratch, f"{output.format}/"), b"")
    stamps |= target.stamps({name for part in made.values() for name in part.files})
    every = {key: done[key] for key in parts} | made
    return save_parts(_history(run), written.version, output.format, every), stamps


def _stored_parts(store: Store, folders: dict[str, str]) -> dict[str, WrittenPart]:
    """Those of these parts that a task has written, by key."""

    def read(folder: str) -> WrittenPart | None:
        result = find_result(store, folder)
        return WrittenPart(result.summary["files"], result.read(_WRITTEN)) if result else None

    found = thread_map(read, folders.values(), 1 if store.is_local else 16)
    return {key: part for key, part in zip(folders, found, strict=True) if part}


def _resumed(target: Target, folder: str, folders: dict[str, str]) -> dict[str, WrittenPart]:
    """The parts that an earlier run wrote of this same version."""
    cached = target.store.list(folder)
    parts = _stored_parts(
        target.store, {key: own for key, own in folders.items() if f"{own}/{MARKER}" in cached}
    )
    found = target.found() if parts else {}
    return {key: part for key, part in parts.items() if target.still_has(part.files, found)}


def _taken_over(run: Run, written: Written, output: Output, keys: set[str]) -> dict[str, WrittenPart]:
    """Those of these parts that the latest version has too. Their files are linked or copied from there."""
    target, history = written.target, _history(run)
    if target.refresh or not (target.donor or target.repairs):
        return {}
    # A version that is being repaired still has most of its own.
    known = read_parts(history, target.donor.version if target.donor else written.version, output.format)
    parts = {key: part for key, part in known.items() if key in keys}
    entries = {name: entry for part in parts.values() for name, entry in part.files.items()}
    if not (target.donor and entries):
        return {key: part for key, part in parts.items() if target.has(part.files, {})}
    # First, so that gc and `forget` know whose the files are if the run is killed.
    folder = f"{history.parts_folder(written.version)}/{output.format}/{_CARRIED}"
    save_result(run.store, folder, {}, {"files": sorted(entries)})
    in_place = target.carry(entries)
    return {key: part for key, part in parts.items() if in_place >= part.files.keys()}


@part_task("write {output.format}: {part}")
def write_part(
    run: Run,
    listing: Result,
    target: Target,
    output: Output,
    part: ShardPart,
    inputs: Result,
    colors: list[str],
    graph: Result | None,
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

    neighbors = read_graph(graph) if graph else None
    rows = Rows(
        samples, inputs.table(OBJECTS), images, vectors, neighbors, masks=lambda: read_masks(samples, colors)
    )
    with run.store.scratch() as scratch:
        written = _writer(run, output, listing).write(json.loads(inputs.read(_DETAILS)), rows, scratch)
        entries = target.add(scratch, f"{output.format}/")
    save_result(run.store, part.folder, {_WRITTEN: written}, {"files": entries})
    return Outcome(None, computed=part.size)
