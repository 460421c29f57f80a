"""The write stage: for each output, plan its parts, write them, and finish it."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from shardmill.errors import DamagedError
from shardmill.formats import writer_class
from shardmill.formats.base import Dataset, Rows, Writer
from shardmill.knn import search
from shardmill.preflight.needs import output_specs
from shardmill.recipe.outputs import Output
from shardmill.samples.objects import objects_by_rows
from shardmill.samples.pixels import read_images
from shardmill.samples.schema import with_columns
from shardmill.store.results import MARKER, Result, find_result, save_result
from shardmill.store.segments import read_matrix
from shardmill.store.versions import OBJECTS, SAMPLES
from shardmill.tasks.execution.meters import meter
from shardmill.tasks.support.caching import Run, Step, stage_task
from shardmill.tasks.support.naming import Named, Selection
from shardmill.tasks.support.table import VECTORS, Samples, kept, vector_rows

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


def _cache_folder(named: Named, output: Output) -> str:
    return f"cache/write/{named.version}/{output.format}"


@stage_task("write", "write: check the outputs")
def check_outputs(run: Run, samples: Samples, listing: Result) -> Step[None]:
    """Refuse samples that an output can't hold, before hours go into that output's own features."""
    table = kept(samples.load())
    for output in run.recipe.outputs if len(table) else ():
        _writer(run, output, listing).plan(table)
    return Step(None, cached=True)


@stage_task("write", "write {output.format}: plan")
def plan_output(run: Run, selection: Selection, named: Named, output: Output) -> Step[list[ShardPart]]:
    table, objects = selection.load()
    table = kept(table)
    for name, spec in output_specs(run.recipe, output).items():
        vectors = dict(selection.carried)[spec].table(VECTORS)
        vectors = vectors.take(vector_rows(table, vectors))
        table = with_columns(table, {f"{column}.{name}": vectors[column] for column in ("segment", "vector")})
    table, sizes, parts = table.combine_chunks(), named.target.sizes(), []
    objects_of = objects_by_rows(objects, table)
    for number, part in enumerate(_writer(run, output, selection.listing).plan(table)):
        folder, inputs = f"{_cache_folder(named, output)}/{number:06d}", None
        earlier = find_result(run.store, folder)
        if not (earlier and named.target.has(earlier.summary["files"], sizes)):
            samples = table.take(part.rows)
            contents = {
                SAMPLES: samples,
                OBJECTS: objects_of(part.rows),
                _DETAILS: json.dumps(part.details).encode(),
            }
            inputs = save_result(run.store, f"{folder}-inputs", contents)
        parts.append(ShardPart(part.name, folder, len(part.rows), inputs))
    reused = sum(part.size for part in parts if part.inputs is None)
    return Step(parts, cached=all(part.inputs is None for part in parts), reused=reused)


@stage_task("write", "write {output.format}: {part}")
def write_part(
    run: Run, listing: Result, named: Named, output: Output, part: ShardPart, inputs: Result
) -> Step[None]:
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

    rows = Rows(samples, inputs.table(OBJECTS), images, vectors, neighbors)
    with run.store.scratch() as scratch:
        written = _writer(run, output, listing).write(json.loads(inputs.read(_DETAILS)), rows, scratch)
        entries = named.target.add(scratch, f"{output.format}/")
    save_result(run.store, part.folder, {_WRITTEN: written}, {"files": entries})
    return Step(None, computed=part.size)


@stage_task("write", "write {output.format}: index")
def finish_output(
    run: Run, listing: Result, named: Named, output: Output, parts: list[ShardPart]
) -> Step[Result]:
    entries, written = {}, []
    for part in parts:
        if (result := find_result(run.store, part.folder)) is None:
            raise DamagedError(run.store.uri(f"{part.folder}/{MARKER}"), "is missing")
        entries.update(result.summary["files"])
        written.append(result.table(_WRITTEN))
    with run.store.scratch() as scratch:
        _writer(run, output, listing).finish(written, scratch)
        entries.update(named.target.add(scratch, f"{output.format}/"))
    folder = _cache_folder(named, output)
    return Step(save_result(run.store, f"{folder}/all", {ENTRIES: json.dumps(entries).encode()}))


@stage_task("write", "write {output.format}")
def reuse_output(run: Run, named: Named, output: Output) -> Step[None]:
    return Step(None, cached=True, reused=named.kept)
