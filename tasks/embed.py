"""The embed stage: find the misses, embed them in parts, and index all the vectors in table order."""

import hashlib
import time
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardmill import embed as embedding
from shardmill.guard import FAILURE_COLUMNS, check_failures, check_something_is_left
from shardmill.preflight.needs import needs_main_features
from shardmill.recipe.stages import OwnFeatures
from shardmill.samples.features import FeatureSpec
from shardmill.samples.pixels import IMAGE_COLUMNS, read_images
from shardmill.samples.schema import with_columns
from shardmill.store.keys import key_of, table_key
from shardmill.store.results import Result
from shardmill.tasks.execution.executor import Executor
from shardmill.tasks.execution.gpu_pool import Reply, Request, if_stored, on_gpu_pool
from shardmill.tasks.execution.gpus import gpu_task
from shardmill.tasks.execution.progress import Work
from shardmill.tasks.execution.streams import Stream, run_stream, streams_of
from shardmill.tasks.support import vectors
from shardmill.tasks.support.caching import Outcome, WouldComputeError, save_layer
from shardmill.tasks.support.captions import compute_caption_vectors
from shardmill.tasks.support.parts import Part, cut_into_parts, folders_of
from shardmill.tasks.support.public import advance, stage_task
from shardmill.tasks.support.samples import Samples
from shardmill.tasks.support.stages import stage
from shardmill.tasks.support.state import Run, RunState
from shardmill.tasks.support.table import (
    VECTORS,
    StoredTable,
    distinct_images,
    fail_without_vector,
    first_row_of_each_image,
    vector_rows,
)

_PART_BYTES = 256 << 20


@stage_task("embed")
def embed(samples: Samples) -> Samples:
    """Give each distinct image a vector, if anything in the recipe needs one."""
    return Samples(advance("embed", samples))


@stage("embed")
def _embed(state: RunState, executor: Executor) -> RunState:
    state.require("ingest", "tasks.embed")
    recipe = state.run.recipe
    if state.vectors or not needs_main_features(recipe):
        return state
    if not state.unread:
        check_something_is_left(state.table.load("split", "status", "reason"))
    found, reply = get_vectors(executor, state.table, recipe.embedding.spec, main=True)
    if state.unread:
        raise WouldComputeError
    table = with_vectors(executor, state.table, found)
    check_failures(table.load(*FAILURE_COLUMNS), state.listing.summary["sources"], recipe)
    return replace(state, table=table, vectors=found, graphs_from_pool=reply.graphs if reply else None)


def get_vectors(
    executor: Executor, table: StoredTable, spec: FeatureSpec, *, main: bool = False
) -> tuple[Result, Reply | None]:
    """The vectors of the kept samples, from the store, this machine, the cluster or the GPU pool."""
    run = executor.run
    if not run.dry and (run.recipe.compute.gpu_deployment or executor.cluster):
        if found := if_stored(executor, lambda trial: compute_vectors(trial, table, spec, main=main)):
            return found, None
        if run.recipe.compute.gpu_deployment:
            reply = on_gpu_pool(executor, Request(run, table, spec, main))
            assert reply.vectors
            return reply.vectors, reply
    return compute_vectors(executor, table, spec, main=main), None


def compute_vectors(executor: Executor, table: StoredTable, spec: FeatureSpec, *, main: bool) -> Result:
    run = executor.run
    if spec.preprocessing == "text":
        return compute_caption_vectors(executor, table, spec)
    if main and (own := run.recipe.embedding.own_features):
        return executor.take(_match_own_vectors(run, table, own))
    # The plan may have to try the model, so it runs on the kind of worker that will embed.
    plan: EmbedPlan = executor.on_gpu(plan_embedding, table=table, spec=spec)
    missing = sum(part.size for part in plan.parts)
    if plan.resolved is None or (run.dry and missing):
        executor.take(Outcome(None, computed=missing))
        raise WouldComputeError
    quicker = embedding.quicker_setting(spec) if main and missing else None
    work = Work(
        "embed", missing, f"Ctrl-C keeps the parts that are done; {quicker or 'a GPU'} would be quicker."
    )
    with streams_of(executor, plan.parts) as streams:
        arguments = [{"part": stream, "spec": spec, "stored": plan.resolved} for stream in streams]
        executor.map(embed_part, arguments, 1, work, gpu=True)
    images = distinct_images(table, "sha256", "black_level", "white_level")
    places = vectors.model_segments(run.store, spec, plan.resolved, images)
    return executor.take(vectors.index_vectors(run, places, images["sha256"], (spec, plan.resolved)))


def with_vectors(executor: Executor, table: StoredTable, found: Result) -> StoredTable:
    """From here on, the `image` column counts the rows of the vectors."""
    samples = table.load("sha256", "status", "reason")
    image = vector_rows(samples, found.table(VECTORS, ["sha256"]))
    columns = with_columns(fail_without_vector(samples, image).drop_columns("sha256"), {"image": image})
    return table.under(executor.take(save_layer(executor.run, columns)))


@dataclass(frozen=True)
class EmbedPlan:
    """`resolved` is None only in a dry run that would have had to load the model to learn it."""

    resolved: embedding.Resolved | None
    parts: list[Part]


@gpu_task("embed: find new images")
def plan_embedding(run: Run, table: StoredTable, spec: FeatureSpec) -> Outcome[EmbedPlan]:
    images = misses = distinct_images(table, *IMAGE_COLUMNS)
    resolved, refresh = vectors.stored_resolution(run.store, spec), "embed" in run.refresh
    start = time.perf_counter()
    if len(images) and not run.dry and (refresh or not resolved):
        newest = embedding.resolve(spec, run.recipe.embedding.device)
        # The store's other datasets keep their vectors, unless the model itself has changed.
        if not resolved or resolved.revision != newest.revision:
            vectors.save_resolution(run.store, spec, resolved := newest)
    setup_seconds = time.perf_counter() - start
    if resolved and not refresh:
        misses = _misses(run, images, spec, resolved)
    parts = cut_into_parts(run, misses, max(1, _PART_BYTES // (4 * resolved.dim)) if resolved else None)
    uses = [vectors.resolution_folder(spec), *folders_of(parts)]
    return Outcome(EmbedPlan(resolved, parts), not parts, 0, len(images) - len(misses), setup_seconds, uses)


def _misses(run: Run, images: pa.Table, spec: FeatureSpec, resolved: embedding.Resolved) -> pa.Table:
    found = vectors.look_up(vectors.model_segments(run.store, spec, resolved, images), images["sha256"])
    return images.filter(pc.is_null(found["key"]))


@gpu_task("embed: {part}")
def embed_part(run: Run, part: Stream, spec: FeatureSpec, stored: embedding.Resolved) -> Outcome[None]:
    """Each machine embeds in a precision that it is fast at, and adds to the same vectors."""
    start, device = time.perf_counter(), run.recipe.embedding.device
    embedder = embedding.load(spec, embedding.resolve(spec, device, stored), device)
    setup_seconds, precision = time.perf_counter() - start, embedder.resolved.precision

    def save(images: pa.Table, found: list[np.ndarray]) -> None:
        matrix = np.stack(found)
        for segments, rows in vectors.model_segments(run.store, spec, stored, images):
            vectors.append_vectors(segments, images["sha256"].take(rows), matrix[rows], precision)

    run_stream(run.store, part, read_images, embedder.rows, save)
    notes = [f"Embedded with {spec.model} on {embedder.device_name}, in {precision}.", *embedder.notes]
    return Outcome(None, computed=part.size, setup_seconds=setup_seconds, notes=notes)


def _match_own_vectors(run: Run, stored: StoredTable, own: OwnFeatures) -> Outcome[Result]:
    table = stored.so_far()
    matrix, rows = embedding.own_vectors(table, uri=own.uri, column=own.column, keys=own.key)
    is_kept = pc.equal(table["status"], "kept").to_numpy()
    has_vector = np.flatnonzero((rows >= 0) & is_kept)
    chosen = has_vector[first_row_of_each_image(table.select(["image"]).take(has_vector))]
    hashes, rows = table["sha256"].take(chosen), rows[chosen]
    step = max(1, _PART_BYTES // (4 * matrix.shape[1]))
    blocks = [slice(start, start + step) for start in range(0, len(rows), step)]
    digests = [
        hashlib.sha256(np.ascontiguousarray(matrix[rows[block]], np.float32).data).hexdigest()
        for block in blocks
    ]
    segments = vectors.segments_of(run.store, key_of(table_key(pa.table({"sha256": hashes})), digests))
    new = "embed" in run.refresh or segments.lookup(hashes)["key"].null_count > 0
    for block in blocks if new else ():
        vectors.append_vectors(segments, hashes[block], matrix[rows[block]])
    places = [(segments, np.arange(len(hashes)))]
    return replace(vectors.index_vectors(run, places, hashes), cached=not new, reused=len(rows))
